"""Attention over a KV cache, in which each sequence is at a different position."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxllm.kernels.attention import cudnn
from jaxllm.kernels.attention.blockwise_attention import (
    MASKED_LOGIT,
    ScoreOptions,
    apply_softcap,
    get_sink_logits,
)
from jaxllm.kernels.attention.cudnn import Heads
from jaxllm.kernels.attention.dispatch import attend_dense, make_causal_mask
from jaxllm.parallel.accelerators import Accelerator
from jaxllm.parallel.sharding import get_partition_spec, map_per_device

CacheArray = Float[Array, "layers batch kv_heads cache_length head_size"]
CachePositions = Int[Array, "batch seq"]  # of the new tokens; negative for padding
DecodeKernel = Literal["reference", "blocks", "cudnn"]
BLOCK_SIZE = 64  # cache slots that are read together
_MAX_BLOCKS_PER_ITERATION = 16


def list_decode_kernels(accelerator: Accelerator, dtype: Any, head_size: int) -> list[DecodeKernel]:
    """Lists the kernels that support `head_size` in `dtype` on `accelerator`.

    Returns:
        The candidates, the likely fastest first. The last is written in JAX alone.
    """
    # With `blocks`, an accelerator would wait for the host in each iteration of the loop.
    if accelerator.platform == "cpu":
        return ["blocks"]
    if cudnn.is_supported(accelerator, dtype, head_size):
        return ["cudnn", "reference"]
    return ["reference"]


def attend(
    kernel: DecodeKernel,
    qkv: tuple[Heads, ...],
    cache: tuple[CacheArray, ...],
    layer_index: Array,
    positions: CachePositions,
    scoring: ScoreOptions,
) -> tuple[Heads, tuple[CacheArray, CacheArray]]:
    """Writes new keys and values to the cache. Each query attends to the slots up to its position.

    Args:
        kernel: one of `list_decode_kernels`.
        qkv: the new queries, keys and values, each [batch, seq, heads or kv_heads, head_size].
        cache: the keys and the values, each [layers, batch, kv_heads, cache_length, head_size].
        layer_index: the layer of `cache` to write and read.
        positions: of the new tokens, [batch, seq]. A negative one marks padding.
        scoring: the window, the softcap and the sinks.

    Returns:
        The output, [batch, seq, heads, head_size], and the updated cache.
    """
    attend_cache = {
        "reference": attend_reference,
        "blocks": attend_filled_blocks,
        "cudnn": _attend_with_cudnn,
    }[kernel]

    def attend_on_device(
        qkv: Any, cache: Any, layer_index: Array, positions: CachePositions, sinks: Any
    ) -> Any:
        q, k, v = qkv
        batch_size, _, kv_head_count, _ = k.shape
        batch_indices = jnp.arange(batch_size)[:, None, None]
        indices = (layer_index, batch_indices, jnp.arange(kv_head_count), positions[..., None])
        cache = tuple(
            cached.at[indices].set(new, mode="drop", wrap_negative_indices=False)
            for cached, new in zip(cache, (k, v), strict=True)
        )
        return attend_cache(q, cache, layer_index, positions, scoring._replace(sinks=sinks)), cache

    qkv_spec = get_partition_spec(("batch", None, "heads"), qkv[1].shape)
    cache_spec = get_partition_spec((None, "batch", "heads"), cache[0].shape)
    in_specs = (qkv_spec, cache_spec, P(), P(qkv_spec[0]), P(qkv_spec[2]))
    run = map_per_device(attend_on_device, in_specs, (qkv_spec, cache_spec))
    return run(qkv, cache, layer_index, positions, scoring.sinks)


def attend_reference(
    q: Heads,
    cache: tuple[CacheArray, CacheArray],
    layer_index: Array,
    positions: CachePositions,
    scoring: ScoreOptions,
) -> Heads:
    keys, values = cache
    query_positions = jnp.maximum(positions, 0)[..., None]
    mask = make_causal_mask(query_positions, jnp.arange(keys.shape[3]), scoring.window)
    return attend_dense(
        q, keys[layer_index].mT, values[layer_index], mask, scoring.softcap, scoring.sinks
    )


def _attend_with_cudnn(
    q: Heads,
    cache: tuple[CacheArray, CacheArray],
    layer_index: Array,
    positions: CachePositions,
    scoring: ScoreOptions,
) -> Heads:
    """Reads each sequence only up to its position. Other cases go to `attend_reference`."""
    keys, values = cache
    batch_size, seq_len, _, head_size = q.shape
    layer_count, _, kv_head_count, cache_length, _ = keys.shape
    has_window = (scoring.window or cache_length) < cache_length
    modifies_scores = has_window or scoring.softcap or scoring.sinks is not None
    # One layer of a stacked cache would have to be copied for cuDNN.
    if seq_len > 1 or layer_count > 1 or modifies_scores:
        return attend_reference(q, cache, layer_index, positions, scoring)
    grouped_q = q.reshape(batch_size, kv_head_count, -1, head_size)
    lengths = jnp.maximum(positions[:, 0], 0) + 1
    return cudnn.attend_key_prefix(grouped_q, keys[0], values[0], lengths).reshape(q.shape)


def attend_filled_blocks(
    q: Heads,
    cache: tuple[CacheArray, CacheArray],
    layer_index: Array,
    positions: CachePositions,
    scoring: ScoreOptions,
) -> Heads:
    """Reads only the blocks that a query attends to, with an online softmax for each sequence."""
    batch_size, seq_len, head_count, head_size = q.shape
    _, _, kv_head_count, cache_length, _ = cache[0].shape
    window, softcap, sinks = scoring
    grouped_q = q.swapaxes(1, 2).reshape(batch_size, kv_head_count, -1, head_size)
    query_positions = jnp.tile(positions, (1, head_count // kv_head_count))

    # The work list holds the flat index of each pair of a sequence and a block that it needs.
    # Its padding is out of bounds, so the scatters below drop it.
    block_starts = jnp.arange(0, cache_length, BLOCK_SIZE)
    block_count = len(block_starts)
    blocks_per_iteration = min(batch_size, _MAX_BLOCKS_PER_ITERATION)
    block_window = window + BLOCK_SIZE - 1 if window else None
    is_needed = make_causal_mask(positions[..., None], block_starts, block_window).any(1)
    work_list = jnp.flatnonzero(
        is_needed, size=is_needed.size + blocks_per_iteration, fill_value=is_needed.size
    )
    blocked_cache = [x.reshape(*x.shape[:3], -1, BLOCK_SIZE, head_size) for x in cache]

    def add_blocks(iteration: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, max_logits = carry
        flat_indices = jax.lax.dynamic_slice_in_dim(
            work_list, iteration * blocks_per_iteration, blocks_per_iteration
        )
        sequences, blocks = jnp.divmod(jnp.minimum(flat_indices, is_needed.size - 1), block_count)
        keys, values = (
            x[layer_index, sequences[:, None], jnp.arange(kv_head_count), blocks[:, None]]
            for x in blocked_cache
        )
        scores = jnp.matmul(keys, grouped_q[sequences].mT, preferred_element_type=jnp.float32)
        scores = scores.mT * head_size**-0.5
        key_positions = blocks[:, None, None] * BLOCK_SIZE + jnp.arange(BLOCK_SIZE)
        mask = make_causal_mask(query_positions[sequences][..., None], key_positions, window)
        scores = jnp.where(mask[:, None], apply_softcap(scores, softcap), MASKED_LOGIT)

        targets = flat_indices // block_count  # a sequence may occur several times
        new_max_logits = max_logits.at[targets].max(scores.max(-1, keepdims=True), mode="drop")
        exp_scores = jnp.exp(scores - new_max_logits[sequences])
        weighted_values = exp_scores.astype(values.dtype) @ values
        block_sums = jnp.concatenate([weighted_values, exp_scores.sum(-1, keepdims=True)], -1)
        # Each sequence is rescaled once, at its first occurrence.
        unique_targets = jnp.where(jnp.diff(targets, prepend=-1) > 0, targets, batch_size)
        rescale = jnp.exp(max_logits[sequences] - new_max_logits[sequences])
        sums = sums.at[unique_targets].multiply(rescale, mode="drop")
        return sums.at[targets].add(block_sums, mode="drop"), new_max_logits

    # The last feature of `sums` is the softmax's denominator, which starts with the sink.
    sink_logits = get_sink_logits(sinks, head_count, kv_head_count, seq_len)
    sums = jnp.zeros((*grouped_q.shape[:-1], head_size + 1)).at[..., -1].set(1)
    max_logits = jnp.broadcast_to(sink_logits, (batch_size, *sink_logits.shape))
    iteration_count = -(-is_needed.sum() // blocks_per_iteration)
    sums, _ = jax.lax.fori_loop(0, iteration_count, add_blocks, (sums, max_logits))
    output = (sums[..., :-1] / sums[..., -1:]).astype(q.dtype)
    return output.reshape(batch_size, head_count, seq_len, head_size).swapaxes(1, 2)
