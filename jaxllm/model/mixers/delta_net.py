"""Gated DeltaNet: a short convolution and a recurrent state, both reset at each document."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxllm.config import ModelConfig
from jaxllm.kernels.delta_rule import apply_delta_rule
from jaxllm.model.layer_spec import (
    ActivationSizes,
    LayerCache,
    LayerInputs,
    MixerOutput,
    MixerSpec,
    StepLayout,
)
from jaxllm.model.layers import (
    INIT_STD,
    Hidden,
    RMSNorm,
    build_projection,
    declare_param,
    read_param,
)
from jaxllm.model.mixers.attention import AttentionSpec
from jaxllm.model.rope import Heads
from jaxllm.model.traits import Traits
from jaxllm.parallel.sharding import constrain_sharding, get_partition_spec, map_per_device

# The delta rule holds about this many float32 arrays of the size of its keys and values.
_SCRATCH_ARRAY_COUNT = 16


class RecurrentState(NamedTuple):
    """The sampling cache of a Gated DeltaNet layer, or of a stack of them."""

    state: Float[Array, "*layers batch heads key_size value_size"]
    conv_inputs: Float[Array, "*layers batch kernel_size-1 channels"]  # of the latest tokens


@dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    """Gated DeltaNet, with the sizes of the config's `linear_` settings."""

    module_name: ClassVar[str] = "delta"

    def build(self, config: ModelConfig, traits: Traits) -> "DeltaNet":
        return DeltaNet(config, traits)

    def create_cache(
        self,
        config: ModelConfig,
        layer_count: int,
        batch_size: int,
        cache_length: int,
        dtype: DTypeLike,
    ) -> RecurrentState:
        return _create_empty_state(config, (layer_count, batch_size), dtype)

    def count_flops_per_token(self, config: ModelConfig, seq_len: int) -> int:
        """Counts reading the state, updating it and reading it again as three matmuls."""
        _, value_heads = config.linear_heads
        return 3 * 6 * value_heads * math.prod(config.linear_sizes)

    def estimate_activations(self, config: ModelConfig, context: StepLayout) -> ActivationSizes:
        """Approximates the saved activations by an attention layer's, and adds the scratch."""
        _, value_heads = config.linear_heads
        array_bytes = 4 * value_heads * sum(config.linear_sizes)
        scratch_bytes = _SCRATCH_ARRAY_COUNT * array_bytes // context.tensor_shards
        attention_sizes = AttentionSpec().estimate_activations(config, context)
        return replace(attention_sizes, scratch=scratch_bytes // context.itemsize)


class DeltaNet(nnx.Module):
    def __init__(self, config: ModelConfig, traits: Traits) -> None:
        hidden_size = config.hidden_size
        _, value_heads = config.linear_heads
        _, value_size = config.linear_sizes
        value_features = value_heads * value_size
        channel_count = _count_channels(config)
        self.config = config
        self.qkv = build_projection(config, traits, "qkv", width=hidden_size, heads=channel_count)
        self.convolution = declare_param(
            "gating", std=0.3, channel=channel_count, one=1, tap=config.linear_taps
        )
        # The projections to the write strength (beta) and to the step size (dt).
        self.write = declare_param(
            "gating", std=INIT_STD, gating_output=value_heads, width=hidden_size
        )
        self.step = declare_param(
            "gating", std=INIT_STD, gating_output=value_heads, width=hidden_size
        )
        # As in the paper, step sizes are about 0.01 and decay rates (A) about 5, so the heads
        # start with time constants of 3 to 200 tokens.
        self.step_bias = declare_param("bias", mean=-4.6, std=1.0, gating_output=value_heads)
        self.log_speed = declare_param("bias", mean=1.6, std=0.7, gating_output=value_heads)
        self.norm = RMSNorm(value_size, config.norm_eps)
        self.gate = build_projection(
            config, traits, "gate", width=hidden_size, heads=value_features
        )
        self.out = build_projection(config, traits, "out", heads=value_features, width=hidden_size)

    def __call__(self, x: Hidden, inputs: LayerInputs, cache: LayerCache | None) -> MixerOutput:
        batch_size, seq_len, _ = x.shape
        if cache is None:
            previous = _create_empty_state(self.config, (batch_size,), x.dtype)
        else:
            previous = cache.read()
        projected = checkpoint_name(self.qkv(x), "qkv")
        conv_inputs = jnp.concatenate([previous.conv_inputs, projected], axis=1)
        q, k, v = self._split_heads(self._apply_convolution(conv_inputs, inputs.positions))

        write_strength = jax.nn.sigmoid(jnp.float32(x) @ read_param(self.write).T)
        step_logits = jnp.float32(x) @ read_param(self.step).T + read_param(self.step_bias)
        log_decay = -jnp.exp(read_param(self.log_speed)) * jax.nn.softplus(step_logits)
        head_inputs = (q, k, v, log_decay, write_strength)
        heads_spec = get_partition_spec(("batch", None, "heads"), k.shape)
        batch_spec = get_partition_spec(["batch"], x.shape)
        state_spec = get_partition_spec(("batch", "heads"), previous.state.shape)
        in_specs = (*[heads_spec] * len(head_inputs), batch_spec, state_spec)
        kernel = map_per_device(apply_delta_rule, in_specs, (heads_spec, state_spec))
        # The kernel's many float32 intermediates are cheaper to recompute than to save.
        y, state = jax.checkpoint(kernel)(*head_inputs, inputs.positions == 0, previous.state)

        y = self.norm(y).reshape(batch_size, seq_len, -1)
        y *= jax.nn.silu(self.gate(x, shared_input_layer=self.qkv).astype(jnp.float32))
        if cache is not None:
            cache = cache.write(RecurrentState(state, conv_inputs[:, seq_len:]))
            cache = cache._replace(arrays=_constrain_state(cache.arrays))
        return MixerOutput(checkpoint_name(self.out(y.astype(x.dtype)), "attention_out"), cache)

    def _apply_convolution(
        self, conv_inputs: Float[Array, "batch inputs channels"], positions: Int[Array, "batch seq"]
    ) -> Float[Array, "batch seq channels"]:
        """Applies the causal depthwise convolution and its activation.

        Args:
            conv_inputs: The projections of the previous `kernel_size - 1` tokens and the new ones.
            positions: The new tokens' positions. Inputs from before position 0 count as zeros.

        Returns:
            The activations of the new tokens, `[batch, seq, channels]`.
        """
        kernel_size = self.config.linear_taps
        seq_len = positions.shape[1]
        weights = read_param(self.convolution)[:, 0].T
        terms = []
        for offset in range(kernel_size):
            is_in_document = positions[..., None] >= kernel_size - 1 - offset
            shifted = jnp.where(is_in_document, conv_inputs[:, offset : offset + seq_len], 0)
            terms.append(shifted * weights[offset])
        return jax.nn.silu(sum(terms))

    def _split_heads(
        self, channels: Float[Array, "batch seq channels"]
    ) -> tuple[Heads, Heads, Heads]:
        """Returns the scaled queries, the unit keys and the values, for each value head."""
        key_heads, value_heads = self.config.linear_heads
        key_size, value_size = self.config.linear_sizes
        key_features = key_heads * key_size
        q, k, v = jnp.split(channels, [key_features, 2 * key_features], axis=-1)

        def normalize_and_repeat(features: Array) -> Heads:
            heads = features.reshape(*features.shape[:2], key_heads, key_size)
            heads *= jax.lax.rsqrt((heads * heads).sum(-1, keepdims=True) + 1e-6)
            return heads.repeat(value_heads // key_heads, 2)

        q = normalize_and_repeat(q) * key_size**-0.5
        k = normalize_and_repeat(k)
        return q, k, v.reshape(*v.shape[:2], value_heads, value_size)


def _count_channels(config: ModelConfig) -> int:
    """Counts the features of the queries, the keys and the values together."""
    key_heads, value_heads = config.linear_heads
    key_size, value_size = config.linear_sizes
    return 2 * key_heads * key_size + value_heads * value_size


def _create_empty_state(
    config: ModelConfig, leading_shape: tuple[int, ...], dtype: DTypeLike
) -> RecurrentState:
    _, value_heads = config.linear_heads
    state = jnp.zeros((*leading_shape, value_heads, *config.linear_sizes), jnp.float32)
    conv_shape = (*leading_shape, config.linear_taps - 1, _count_channels(config))
    return _constrain_state(RecurrentState(state, jnp.zeros(conv_shape, dtype)))


def _constrain_state(recurrent: RecurrentState) -> RecurrentState:
    layer_axes = [None] * (recurrent.state.ndim - 4)
    return RecurrentState(
        constrain_sharding(recurrent.state, *layer_axes, "batch", "heads"),
        constrain_sharding(recurrent.conv_inputs, *layer_axes, "batch"),
    )
