"""Matmuls in 8-bit floats, with delayed scaling (Micikevicius et al., 2022, arXiv 2209.05433).

A weight is scaled once a step by its amax, its largest absolute value. Activations and gradients
are scaled by the amax of recent steps, so that no matmul waits for a pass over its input.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.kernels.weight import Weight
from jaxllm.parallel.mesh import WEIGHT_AXES

FORWARD_DTYPE = jnp.float8_e4m3fn
BACKWARD_DTYPE = jnp.float8_e5m2


class Quantized(NamedTuple):
    values: Array
    scale: Array


class Operand(NamedTuple):
    """A quantized weight, in both layouts because cuBLAS contracts only the last axis."""

    values: Float[Array, "*layers fan_in fan_out"]
    transposed: Float[Array, "*layers fan_out fan_in"]
    scale: Float[Array, "*layers 1 1"]
    input_amax: Float[Array, "*layers"] | None = None
    gradient_amax: Float[Array, "*layers"] | None = None


def quantize_operand(weight: Weight, expected_amax: Float[Array, "*layers 2"] | None) -> Operand:
    """Quantizes this device's shard of `weight`, with a scale that all shards have in common.

    Args:
        weight: [*layers, fan_in, fan_out].
        expected_amax: the amax of the matmul's input and of its output's gradient in recent steps,
            or None for the LM head, which needs no history.
    """
    # In float32, because XLA can abort on a `pmax` in a lower precision.
    amax = jnp.abs(weight.value).max((-2, -1), keepdims=True).astype(jnp.float32)
    if weight.sharded_axis is not None:
        amax = jax.lax.pmax(amax, WEIGHT_AXES)
    values, scale = quantize(weight.value, amax, FORWARD_DTYPE)
    if expected_amax is None:
        return Operand(values, values.mT, scale)
    return Operand(values, values.mT, scale, *jnp.unstack(expected_amax, axis=-1))


def quantize(x: Array, amax: Array, dtype: Any) -> Quantized:
    """Scales `x` into the range of `dtype`. Values above `amax` may saturate.

    The scale is a power of two: bfloat16 represents it exactly, and in that dtype cuBLAS applies
    it within the matmul. It is 1 while `amax` is 0, as before the first step.
    """
    dtype_max = float(jnp.finfo(dtype).max)
    _, exponent = jnp.frexp(amax.astype(jnp.float32) / dtype_max)
    scale = jnp.where(amax > 0, jnp.ldexp(jnp.float32(1), exponent), 1)
    return Quantized(jnp.clip(x / scale, -dtype_max, dtype_max).astype(dtype), scale)


def multiply_quantized(
    lhs: Quantized, rhs: Quantized, contracted_axes: tuple[int, int], dtype: Any
) -> Array:
    """Multiplies first and scales afterwards: XLA maps that pattern to cuBLAS's fp8 kernels.

    Args:
        lhs: a matrix.
        rhs: a matrix.
        contracted_axes: the axis of `lhs` and the axis of `rhs` to sum over.
        dtype: of the result.
    """
    lhs_axis, rhs_axis = contracted_axes
    dimensions = (((lhs_axis,), (rhs_axis,)), ((), ()))
    product = jax.lax.dot_general(lhs.values, rhs.values, dimensions, preferred_element_type=dtype)
    return product * (lhs.scale * rhs.scale).reshape(()).astype(dtype)


@jax.custom_vjp
def matmul(x: Float[Array, "tokens fan_in"], weight: Weight) -> Float[Array, "tokens fan_out"]:
    """The weight's `Gradient` also reports the amax of `x` and of the output's gradient."""
    return _run_forward(x, weight)[0]


def _run_forward(x: Array, weight: Weight) -> tuple[Array, tuple[Quantized, Array, Weight]]:
    fp8_x = quantize(x, weight.fp8.input_amax, FORWARD_DTYPE)
    input_amax = jnp.abs(x).max()
    fp8_weight = Quantized(weight.gather(weight.fp8.transposed, transposed=True), weight.fp8.scale)
    return multiply_quantized(fp8_x, fp8_weight, (1, 1), x.dtype), (fp8_x, input_amax, weight)


def _run_backward(
    residuals: tuple[Quantized, Array, Weight], cotangent: Array
) -> tuple[Array, Weight]:
    fp8_x, input_amax, weight = residuals
    fp8_cotangent = quantize(cotangent, weight.fp8.gradient_amax, BACKWARD_DTYPE)
    amax = jnp.stack([input_amax, jnp.abs(cotangent).max()]).astype(jnp.float32)
    fp8_weight = Quantized(weight.gather(weight.fp8.values), weight.fp8.scale)
    d_x = multiply_quantized(fp8_cotangent, fp8_weight, (1, 1), cotangent.dtype)
    d_weight = multiply_quantized(fp8_x, fp8_cotangent, (0, 0), jnp.float32)
    return d_x, weight.make_cotangent(d_weight, amax)


matmul.defvjp(_run_forward, _run_backward)
