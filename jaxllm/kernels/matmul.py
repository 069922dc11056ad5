"""The product of activations and a weight matrix."""

import dataclasses
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.kernels import fp8
from jaxllm.kernels.weight import Weight, to_weight
from jaxllm.parallel.mesh import TENSOR
from jaxllm.parallel.sharding import get_auto_axes

Inputs = Float[Array, "*tokens fan_in"]
Outputs = Float[Array, "*tokens fan_out"]
Matrix = Float[Array, "fan_in fan_out"]


def matmul(x: Inputs, weight: Matrix | Weight) -> Outputs:
    """Computes `x @ weight`, with a float32 gradient for `weight`.

    Args:
        x: [*tokens, fan_in].
        weight: [fan_in, fan_out]. A `Weight` may be sharded, or quantized to fp8 or nf4.

    Returns:
        [*tokens, fan_out] in the dtype of `x`.
    """
    weight = to_weight(weight, x.dtype)
    if weight.fp8:
        return fp8.matmul(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)
    return _multiply_by_weight(x, weight)


def contract(subscripts: str, lhs: Array, rhs: Array) -> Array:
    """An einsum whose result has the dtype of `lhs`."""
    # Older XLA uses a CPU's bfloat16 instructions only if the result is float32.
    result_dtype = jnp.float32 if jax.default_backend() == "cpu" else None
    return jnp.einsum(subscripts, lhs, rhs, preferred_element_type=result_dtype).astype(lhs.dtype)


def sum_outer_products(lhs: Inputs, rhs: Outputs) -> Matrix:
    """Computes `lhs.T @ rhs` over all tokens in float32, which is the gradient of a weight."""
    lhs = lhs.reshape(-1, lhs.shape[-1])
    rhs = rhs.reshape(-1, rhs.shape[-1])
    if jax.default_backend() != "cpu":
        return jnp.matmul(lhs.T, rhs, preferred_element_type=jnp.float32)
    # XLA's fast CPU matmul needs a transposed copy of one operand, and often copies the larger one.
    if lhs.shape[1] > rhs.shape[1]:
        return jax.lax.optimization_barrier(sum_outer_products(rhs, lhs)).T
    return jnp.matmul(jax.lax.optimization_barrier(lhs.T), rhs, preferred_element_type=jnp.float32)


@jax.custom_vjp
def multiply_batched(lhs: Float[Array, "*batch m k"], rhs: Float[Array, "*batch k n"]) -> Array:
    """Computes `lhs @ rhs` in float32, with gradients in the layouts that are fast on a CPU."""
    return jnp.matmul(lhs, rhs, preferred_element_type=jnp.float32)


def _run_batched_backward(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    lhs, rhs = residuals
    cotangent = cotangent.astype(lhs.dtype)
    d_rhs = jnp.vectorize(sum_outer_products, signature="(t,i),(t,o)->(i,o)")(lhs, cotangent)
    d_lhs = contract("...to,...io->...ti", cotangent, rhs)
    return d_lhs, d_rhs.astype(rhs.dtype)


multiply_batched.defvjp(
    lambda lhs, rhs: (multiply_batched(lhs, rhs), (lhs, rhs)), _run_batched_backward
)


@jax.custom_vjp
def _multiply_by_weight(x: Inputs, weight: Weight) -> Outputs:
    matrix, x = weight.get_matrix(x, x.shape[-1])
    return contract("...i,io->...o", x, matrix)


def _run_weight_backward(
    residuals: tuple[Inputs, Weight], cotangent: Outputs
) -> tuple[Inputs, Weight]:
    """XLA fuses the accumulation of the float32 gradient over micro-batches into the matmul."""
    x, weight = residuals
    if weight.sharded_axis is not None:
        # Without the barrier, XLA would keep each gathered matrix alive from the forward pass.
        weight = dataclasses.replace(weight, value=jax.lax.optimization_barrier(weight.value))
    matrix, cotangent = weight.get_matrix(cotangent, x.shape[-1])
    d_x = contract("...o,io->...i", cotangent, matrix)
    return d_x, weight.make_cotangent(sum_outer_products(x, cotangent))


_multiply_by_weight.defvjp(
    lambda x, weight: (_multiply_by_weight(x, weight), (x, weight)), _run_weight_backward
)


def materialize_array(x: Array) -> Array:
    """Stops the GPU compiler from recomputing `x` in each kernel that reads it."""
    return jax.lax.optimization_barrier(x) if jax.default_backend() == "gpu" else x


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def fan_out_input(x: Array, consumer_count: int) -> list[Array]:
    """Returns `x` once for each matmul that reads it. They accumulate its gradient in place."""
    return [x] * consumer_count


def _sum_cotangents(consumer_count: int, _: None, cotangents: list[Array]) -> tuple[Array]:
    if TENSOR in get_auto_axes():
        # They are partial sums, which the compiler must be free to add before it scatters them.
        return (reduce(jnp.add, cotangents),)
    return (reduce(lambda total, cotangent: materialize_array(cotangent + total), cotangents),)


fan_out_input.defvjp(lambda x, consumer_count: ([x] * consumer_count, None), _sum_cotangents)
