"""Softmax attention, within the documents of a batch or over a KV cache."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxllm.config import ModelConfig
from jaxllm.kernels.attention import decode_attention
from jaxllm.kernels.attention.blockwise_attention import ScoreOptions
from jaxllm.kernels.attention.decode_attention import CacheArray, CachePositions, DecodeKernel
from jaxllm.kernels.attention.dispatch import AttentionKernel
from jaxllm.kernels.matmul import fan_out_input
from jaxllm.model.layer_spec import (
    ActivationSizes,
    AttentionFunction,
    LayerCache,
    LayerInputs,
    MixerOutput,
    MixerSpec,
    StepLayout,
)
from jaxllm.model.layers import (
    Hidden,
    Linear,
    RMSNorm,
    build_norm,
    build_projection,
    declare_param,
    read_param,
)
from jaxllm.model.rope import Heads, RopeSpec, apply_rotation, with_head_size
from jaxllm.model.traits import Traits
from jaxllm.parallel.sharding import constrain_sharding


class KVCache(NamedTuple):
    """The keys and values of a stack of layers, `[layers, batch, kv_heads, slots, head_size]`."""

    keys: CacheArray
    values: CacheArray


def make_document_attention(
    kernel: AttentionKernel, segments: Int[Array, "batch seq"]
) -> AttentionFunction:
    """Returns causal attention in which a token attends only to its segment."""

    def attend(
        q: Heads, k: Heads, v: Heads, options: ScoreOptions, cache: LayerCache | None
    ) -> tuple[Heads, LayerCache | None]:
        return kernel(q, k, v, segments, *options), cache

    return attend


def make_cached_attention(kernel: DecodeKernel, positions: CachePositions) -> AttentionFunction:
    """Returns attention that writes the new keys and values to a `KVCache`, and attends over it.

    Args:
        kernel: The decode attention kernel.
        positions: The slot of each new token, `[batch, seq]`, which is negative for padding. A
            token attends to its sequence's slots up to this one.
    """

    def attend(
        q: Heads, k: Heads, v: Heads, options: ScoreOptions, cache: LayerCache | None
    ) -> tuple[Heads, LayerCache]:
        assert cache is not None
        attended, arrays = decode_attention.attend(
            kernel, (q, k, v), tuple(cache.arrays), cache.layer_offset, positions, options
        )
        return attended, cache._replace(arrays=KVCache(*arrays))

    return attend


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    """Multi-head or grouped-query attention.

    Attributes:
        window: How many tokens a token attends to, itself included. None is no limit.
        rotates: Whether queries and keys get RoPE.
        local_rope: Whether RoPE is unscaled and has the base `rope_local_theta`.
        key_size: The size of a head's queries and keys, by default the config's head size.
        value_size: The size of a head's values, by default the config's head size.
    """

    module_name: ClassVar[str] = "attention"
    is_recurrent: ClassVar[bool] = False

    window: int | None = None
    rotates: bool = True
    local_rope: bool = False
    key_size: int | None = None
    value_size: int | None = None

    @property
    def rope(self) -> RopeSpec | None:
        return RopeSpec(self.local_rope, self.key_size) if self.rotates else None

    @property
    def stacking_key(self) -> Self:
        return replace(self, window=None, rotates=True, local_rope=False)

    def get_head_sizes(self, config: ModelConfig) -> tuple[int, int]:
        """Returns the sizes of a head's keys and of its values."""
        return self.key_size or config.head_size, self.value_size or config.head_size

    def get_padded_head_size(self, config: ModelConfig) -> int:
        """Returns the head size in the kernels and the cache, which need equal sizes."""
        return max(self.get_head_sizes(config))

    def build(self, config: ModelConfig, traits: Traits) -> "SelfAttention":
        return SelfAttention(config, traits, self, projects_kv=True)

    def build_kv_reader(self, config: ModelConfig, traits: Traits) -> "SelfAttention":
        return SelfAttention(config, traits, self, projects_kv=False)

    def apply(
        self, module: "SelfAttention", x: Hidden, inputs: LayerInputs, cache: LayerCache | None
    ) -> MixerOutput:
        return module(x, inputs, cache, self)

    def create_cache(
        self,
        config: ModelConfig,
        layer_count: int,
        batch_size: int,
        cache_length: int,
        dtype: DTypeLike,
    ) -> KVCache:
        head_size = self.get_padded_head_size(config)
        zeros = jnp.zeros(
            (layer_count, batch_size, config.kv_heads, cache_length, head_size), dtype
        )
        zeros = constrain_sharding(zeros, None, "batch", "heads")
        return KVCache(zeros, zeros)

    def count_flops_per_token(self, config: ModelConfig, seq_len: int) -> int:
        """Counts causal attention as half of the square of queries by keys."""
        window = min(self.window or seq_len, seq_len)
        twice_mean_key_count = 2 * window - window**2 // seq_len
        return 3 * config.num_heads * sum(self.get_head_sizes(config)) * twice_mean_key_count

    def count_prefill_scores(self, config: ModelConfig, cache_length: int) -> int:
        return config.num_heads * cache_length

    def estimate_activations(self, config: ModelConfig, context: StepLayout) -> ActivationSizes:
        shape = context.attention_shape
        head_size = self.get_padded_head_size(config)
        attended_size = shape.head_count * head_size
        qkv_size = attended_size + 2 * shape.kv_head_count * head_size
        score_size = 4 * shape.head_count * shape.seq_len if context.materializes_scores else 0
        return ActivationSizes(
            total=qkv_size + attended_size + score_size,
            by_name={
                "qkv": qkv_size,
                "attended": attended_size,
                "attention_out": config.hidden_size // context.tensor_shards,
            },
        )


class SelfAttention(nnx.Module):
    def __init__(
        self, config: ModelConfig, traits: Traits, spec: AttentionSpec, projects_kv: bool
    ) -> None:
        key_size, value_size = spec.get_head_sizes(config)
        self.config = with_head_size(config, spec.key_size)
        self.value_size = value_size
        self.is_gated = traits.gates_attention

        def build_input_projection(name: str, feature_count: int) -> Linear:
            return build_projection(
                config, traits, name, width=config.hidden_size, heads=feature_count
            )

        def build_qk_norm(head_count: int) -> RMSNorm | None:
            if traits.qk_norm is None:
                return None
            size = key_size if traits.qk_norm == "head" else head_count * key_size
            return build_norm(config, traits, size)

        # Each head's gate follows its query.
        query_size = key_size + value_size if self.is_gated else key_size
        self.q = build_input_projection("q", config.num_heads * query_size)
        self.k = build_input_projection("k", config.kv_heads * key_size) if projects_kv else None
        self.v = build_input_projection("v", config.kv_heads * value_size) if projects_kv else None
        self.out = build_projection(
            config, traits, "out", heads=config.num_heads * value_size, width=config.hidden_size
        )
        self.sinks = declare_param("bias", choice=config.num_heads) if traits.has_sinks else None
        self.q_norm = build_qk_norm(config.num_heads)
        self.k_norm = build_qk_norm(config.kv_heads) if projects_kv else None

    def __call__(
        self, x: Hidden, inputs: LayerInputs, cache: LayerCache | None, spec: AttentionSpec
    ) -> MixerOutput:
        """Applies attention.

        Args:
            x: The normalized hidden states, `[batch, seq, hidden]`.
            inputs: The layer's other inputs.
            cache: The layer's `KVCache` in sampling, or that of its `kv_source`.
            spec: The layer's specification. It is not an attribute, because layers with different
                windows share one stacked module.

        Returns:
            The output, the new cache, and the keys and values after their norm and RoPE.
        """
        config = self.config
        rotation = inputs.rotations[spec.rope] if spec.rope is not None else None

        def project(linear: Linear, projection_input: Hidden, head_count: int) -> Heads:
            projected = checkpoint_name(linear(projection_input, shared_input_layer=self.q), "qkv")
            return projected.reshape(*x.shape[:2], head_count, -1)

        def normalize_and_rotate(heads: Heads, norm: RMSNorm | None) -> Heads:
            if norm is not None:
                heads = norm(heads.reshape(*x.shape[:2], -1, norm.size)).reshape(heads.shape)
            return heads if rotation is None else apply_rotation(heads, rotation)

        if self.k is None or self.v is None:
            assert inputs.shared_kv is not None
            q = project(self.q, x, config.num_heads)
            k, v = inputs.shared_kv
        else:
            q_input, k_input, v_input = fan_out_input(x, 3)
            q = project(self.q, q_input, config.num_heads)
            k = project(self.k, k_input, config.kv_heads)
            v = project(self.v, v_input, config.kv_heads)
            k = normalize_and_rotate(k, self.k_norm)
        gate = None
        if self.is_gated:
            gate = q[..., config.head_size :]
            q = q[..., : config.head_size]
        q = normalize_and_rotate(q, self.q_norm)

        padded_size = max(config.head_size, self.value_size)
        q = self._scale_queries(q, inputs.positions, padded_size)
        sinks = None if self.sinks is None else read_param(self.sinks)
        options = ScoreOptions(spec.window, config.attention_cap, sinks)
        padded_q, padded_k, padded_v = (_pad_heads(heads, padded_size) for heads in (q, k, v))
        attended, cache = inputs.attend(padded_q, padded_k, padded_v, options, cache)
        attended = attended[..., : self.value_size]
        if gate is not None:
            attended = attended * jax.nn.sigmoid(gate)
        y = self.out(attended.reshape(*x.shape[:2], -1))
        return MixerOutput(checkpoint_name(y, "attention_out"), cache, (k, v))

    def _scale_queries(
        self, q: Heads, positions: Int[Array, "batch seq"], padded_size: int
    ) -> Heads:
        """Applies the factors on the scores other than the kernels' `padded_size ** -0.5`."""
        config = self.config
        if config.score_scale != padded_size**-0.5:
            q = (q * np.float32(config.score_scale * padded_size**0.5)).astype(q.dtype)
        if config.rope_query_growth:
            context_count = jnp.float32(positions // config.rope_original_context)
            growth = 1 + config.rope_query_growth * jnp.log1p(context_count)
            q = (q * growth[..., None, None]).astype(q.dtype)
        return q


def _pad_heads(heads: Heads, head_size: int) -> Heads:
    padding = head_size - heads.shape[-1]
    if not padding:
        return heads
    return jnp.pad(heads, [(0, 0), (0, 0), (0, 0), (0, padding)])
