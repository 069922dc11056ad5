"""A parameter within a train step: its value has a low precision, and its gradient is float32."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxllm.kernels import nf4
from jaxllm.parallel.mesh import WEIGHT_AXES


class Gradient(NamedTuple):
    """The results of the backward pass for one weight.

    Attributes:
        total: the float32 gradient, or None if the weight is frozen.
        amax: in fp8 training, the amax of the matmul's input and of its output's gradient.
        embedding_lookup: the second gradient of a tied embedding matrix. It is separate, so that
            both are accumulated in place.
    """

    total: Array | None
    amax: Array | None = None
    embedding_lookup: Array | None = None

    def add(self, other: Self) -> Self:
        total = jax.tree.map(jnp.add, self.total, other.total)
        if other.embedding_lookup is not None:
            total = total + other.embedding_lookup
        return type(self)(total, jax.tree.map(jnp.maximum, self.amax, other.amax))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A parameter whose gradient is independent of the dtype of its value.

    Attributes:
        value: the parameter, or this device's shard of it.
        grad_placeholder: zeros that are never read. Differentiating with respect to them gives the
            `Gradient`.
        fp8: the `fp8.Operand`, in fp8 training.
        sharded_axis: the negative index of the dimension that is sharded along `WEIGHT_AXES`.
        padding_rows: the number of rows of zeros at the end of an embedding matrix.
        softcap: of an LM head, the bound on its logits.
    """

    value: Array
    grad_placeholder: Gradient = Gradient(None)  # noqa: RUF009
    fp8: Any = None
    sharded_axis: int | None = dataclasses.field(default=None, metadata={"static": True})
    padding_rows: int = dataclasses.field(default=0, metadata={"static": True})
    softcap: float | None = dataclasses.field(default=None, metadata={"static": True})

    def gather(self, shard: Array, transposed: bool = False) -> Array:
        """All-gathers an array that is sharded like `value`, or like its transpose."""
        if self.sharded_axis is None:
            return shard
        axis = -3 - self.sharded_axis if transposed else self.sharded_axis  # swaps -1 and -2
        return jax.lax.all_gather(shard, WEIGHT_AXES, axis=shard.ndim + axis, tiled=True)

    def get_matrix(self, activation: Array, fan_in: int) -> tuple[Array, Array]:
        """Gathers the matrix, and converts it to the dtype of `activation`.

        A barrier delays the conversion until `activation` exists. Otherwise XLA would convert the
        matrices of all layers at once and keep them.

        Returns:
            The matrix, and the activation that the caller must multiply it with.
        """
        if self.value.dtype == activation.dtype:
            return self.gather(self.value), activation
        shard, activation = jax.lax.optimization_barrier((self.value, activation))
        matrix = self.gather(shard)
        if matrix.dtype == nf4.PACKED_DTYPE:
            matrix = nf4.unpack(matrix, fan_in)
        return matrix.astype(activation.dtype), activation

    def reduce_scatter(self, gradient: Array) -> Array:
        """Returns this device's shard of the sum over the devices that shard the weight."""
        if self.sharded_axis is None:
            return gradient
        axis = gradient.ndim + self.sharded_axis
        return jax.lax.psum_scatter(gradient, WEIGHT_AXES, scatter_dimension=axis, tiled=True)

    def make_cotangent(self, gradient: Array, amax: Array | None = None) -> Self:
        """Builds what a custom backward rule returns for this weight.

        Args:
            gradient: this device's float32 gradient of the gathered weight.
            amax: the value of `Gradient.amax`, in fp8 training.
        """
        is_frozen = self.grad_placeholder.total is None
        total = None if is_frozen else self.reduce_scatter(gradient)
        result = jax.tree.map(jnp.zeros_like, self.grad_placeholder)._replace(total=total)
        if amax is not None:
            result = result._replace(amax=amax)
        return dataclasses.replace(jax.tree.map(lambda _: None, self), grad_placeholder=result)


def to_weight(weight: Weight | Array, dtype: Any) -> Weight:
    """Wraps an array, which then serves as its gradient's placeholder too."""
    if isinstance(weight, Weight):
        return weight
    if weight.dtype == nf4.PACKED_DTYPE:
        return Weight(weight)
    return Weight(jax.lax.stop_gradient(weight).astype(dtype), Gradient(weight.astype(jnp.float32)))


def to_array(weight: Weight | Array) -> Array:
    """Returns the gathered weight with its padding, in float32.

    The compiler removes the cast wherever the result is cast back.
    """
    if not isinstance(weight, Weight):
        return weight
    lookup_placeholder = weight.grad_placeholder.embedding_lookup
    if lookup_placeholder is not None:
        weight = dataclasses.replace(weight, grad_placeholder=Gradient(lookup_placeholder))
    return _gather_in_float32(weight)


@jax.custom_vjp
def _gather_in_float32(weight: Weight) -> Array:
    return weight.gather(weight.value).astype(jnp.float32)


_gather_in_float32.defvjp(
    lambda weight: (_gather_in_float32(weight), weight),
    lambda weight, gradient: (weight.make_cotangent(gradient),),
)
