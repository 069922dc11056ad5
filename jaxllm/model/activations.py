"""Activations that XLA recomputes in the backward pass, where it stores those of `jax.nn`.

`jax.nn.sigmoid` lowers to more operations than XLA duplicates across fusions. With it, each MLP
keeps one more array of `intermediate_size` features for each token.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-x))


# The automatic derivative would be NaN where exp(-x) overflows.
sigmoid.defjvps(lambda tangent, output, x: tangent * (output * (1 - output)))


def silu(x: Array) -> Array:
    return x * sigmoid(x)
