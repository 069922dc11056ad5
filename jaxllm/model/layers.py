"""Basic modules. A module only declares its parameters, and `ModelSpec` supplies their values."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxllm.config import ModelConfig
from jaxllm.kernels.matmul import matmul
from jaxllm.kernels.weight import Weight, to_array
from jaxllm.model.traits import Traits
from jaxllm.parallel.sharding import constrain_sharding

# A "gating" parameter, such as a router's matrix, is small and is used in float32.
Role = Literal["embedding", "matrix", "gating", "norm", "bias", "head", "adapter"]
Hidden = Float[Array, "batch seq hidden"]
TokenIds = Int[Array, "batch seq"]
INIT_STD = 0.02


def declare_param(role: Role, *, mean: float = 0.0, std: float = 0.0, **sizes: int) -> nnx.Param:
    """Declares a parameter without allocating it.

    Args:
        role: Decides its weight decay, its optimizer, its muP scaling and its compute type.
        mean: The mean of its normally distributed initial values.
        std: Their standard deviation.
        **sizes: The size of each logical axis, in order. The axes `vocab`, `width` (the residual
            stream), `heads`, `mlp` and `expert` are sharded, and any other is replicated.

    Returns:
        A parameter that holds only a shape and a type.
    """
    abstract_value = jax.ShapeDtypeStruct(tuple(sizes.values()), jnp.float32)
    return nnx.Param(abstract_value, role=role, axes=tuple(sizes), init_mean_and_std=(mean, std))


def read_param(param: nnx.Param) -> Array:
    """Returns a parameter's value as an array, also where a train step holds a `Weight`."""
    return to_array(param.get_value())


class Linear(nnx.Module):
    """A linear layer with a `[fan_in, fan_out]` weight, after an optional axis of experts."""

    def __init__(self, std: float, has_bias: bool = False, /, **sizes: int) -> None:
        self.weight = declare_param("matrix", mean=0.0, std=std, **sizes)
        *expert_axes, _, output_axis = sizes.items()
        bias_sizes = dict([*expert_axes, output_axis])
        self.bias = declare_param("bias", mean=0.0, std=0.0, **bias_sizes) if has_bias else None

    def get_matrix(self) -> Array:
        return read_param(self.weight)

    def __call__(
        self, x: Float[Array, "... fan_in"], shared_input_layer: "Linear | None" = None
    ) -> Float[Array, "... fan_out"]:
        """Applies the layer.

        Args:
            x: The input, `[..., fan_in]`.
            shared_input_layer: A layer with the same input. In fp8 this layer takes its input
                scale, so that the input is quantized only once.

        Returns:
            The output, `[..., fan_out]`.
        """
        weight = self.weight.get_value()
        if shared_input_layer and isinstance(weight, Weight) and weight.fp8:
            input_amax = shared_input_layer.weight.get_value().fp8.input_amax
            weight = dataclasses.replace(weight, fp8=weight.fp8._replace(input_amax=input_amax))
        input_axis, output_axis = self.weight.axes
        y = matmul(_constrain_features(x, input_axis), weight)
        y = _constrain_features(y, output_axis)
        if self.bias is None:
            return y
        return (y + read_param(self.bias)).astype(y.dtype)


def _constrain_features(x: Array, feature_axis: str) -> Array:
    """Keeps heads and MLP features on the device that holds their weights."""
    if feature_axis == "width":
        return x
    inner_axes = [None] * (x.ndim - 2)
    return constrain_sharding(x, "batch", *inner_axes, feature_axis)


def build_projection(config: ModelConfig, traits: Traits, name: str, /, **sizes: int) -> Linear:
    """Builds one of a layer's linear projections.

    A projection into the residual stream has smaller initial values, which keeps the stream's
    variance independent of the depth.

    Args:
        config: The model's config.
        traits: The family's traits.
        name: The projection's name, which is looked up in `traits.biased`.
        **sizes: The weight's logical axes, as for `declare_param`. The output axis is the last.
    """
    std = INIT_STD
    output_axis = list(sizes)[-1]
    if output_axis == "width":
        std /= (2 * config.num_layers) ** 0.5
    return Linear(std, name in traits.biased, **sizes)


class RMSNorm(nnx.Module):
    """Root mean square normalization in float32, with a gain of `offset` plus the weight."""

    def __init__(self, size: int, eps: float, offset: float = 0.0) -> None:
        self.weight = declare_param("norm", mean=1 - offset, features=size)
        self.size = size
        self.eps = eps
        self.offset = offset

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        float32_x = x.astype(jnp.float32)
        mean_square = jnp.mean(float32_x * float32_x, axis=-1, keepdims=True)
        scale = jax.lax.rsqrt(mean_square + self.eps)
        gain = read_param(self.weight)
        if self.offset:
            gain = gain + self.offset
        return (float32_x * scale * gain).astype(x.dtype)


class LayerNorm(RMSNorm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps)
        self.bias = declare_param("bias", features=size)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        float32_x = x.astype(jnp.float32)
        centered = float32_x - float32_x.mean(axis=-1, keepdims=True)
        normalized = super().__call__(centered)
        return (normalized + read_param(self.bias)).astype(x.dtype)


def build_norm(config: ModelConfig, traits: Traits, size: int | None = None) -> RMSNorm:
    """Builds the family's normalization layer over `size` features, by default `hidden_size`."""
    size = size or config.hidden_size
    if traits.norm == "layer":
        return LayerNorm(size, config.norm_eps)
    offset = 1.0 if traits.norm == "rms+1" else 0.0
    return RMSNorm(size, config.norm_eps, offset)


def look_up_embeddings(embedding: nnx.Param, ids: TokenIds) -> Hidden:
    """Looks up `ids` in an embedding matrix.

    The gradient is accumulated in float32: in bfloat16 that is several times slower on real text,
    and less exact.

    Args:
        embedding: The matrix, `[entries, features]`.
        ids: The indices, `[batch, seq]`.

    Returns:
        The embeddings, `[batch, seq, features]`.
    """
    matrix = read_param(embedding)
    if ids.shape[-1] > 1:
        # Gather the matrix, or every device would look up the tokens of the global batch. With one
        # token for each sequence, as in decoding, that is the cheaper way.
        matrix = constrain_sharding(matrix, "logit")
    return matrix[ids]


def apply_dropout(x: Array, rate: float, key: PRNGKeyArray | None, mask_index: int) -> Array:
    """Applies dropout, unless `key` is None. Each `mask_index` gives an independent mask."""
    if key is None or not rate:
        return x
    keep_mask = jax.random.bernoulli(jax.random.fold_in(key, mask_index), 1 - rate, x.shape)
    return jnp.where(keep_mask, x / (1 - rate), 0)


def scale_in_float32(x: Array, factor: float) -> Array:
    """Multiplies `x` by `factor` without rounding `factor` to the type of `x`."""
    if factor == 1:
        return x
    return (x * jnp.float32(factor)).astype(x.dtype)
