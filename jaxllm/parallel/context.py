"""Context parallelism: shards the tokens of each sequence over the devices along `mesh.context`.

Each device receives full sequences, runs its shard through the layers and the LM head, and gathers
the results of all shards. So a loss is written as for one device. Around attention, an all-to-all
exchanges tokens for heads (Jacobs et al., 2023, arXiv 2309.14509): each device attends over full
sequences with a subset of the heads, which balances the load and works with every kernel.

Outside `map_per_device` nothing is sharded, and these functions return their input.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxllm.parallel.mesh import CONTEXT
from jaxllm.parallel.sharding import get_auto_axes


def count_context_shards() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[CONTEXT] if CONTEXT in mesh.manual_axes else 1


def get_local_shard(x: Array, axis: int = 1) -> Array:
    """Returns this device's shard along `axis`. The last shards are padded with zeros."""
    shard_count = count_context_shards()
    if shard_count == 1:
        return x
    shard_size = -(-x.shape[axis] // shard_count)
    start = shard_size * jax.lax.axis_index(CONTEXT)
    padded = _pad_axis(x, axis, shard_size * shard_count)
    return jax.lax.dynamic_slice_in_dim(padded, start, shard_size, axis)


def gather_shards(x: Array, length: int, axis: int = 1) -> Array:
    """Inverts `get_local_shard` for an array that had `length` elements along `axis`."""
    if count_context_shards() == 1:
        return x
    dtype = x.dtype
    if get_auto_axes() and dtype == jnp.bfloat16:
        # The gradient is a reduction, and XLA can abort on one in bfloat16 while `tensor` is auto.
        x = x.astype(jnp.float32)
    gathered = jax.lax.all_gather(x, CONTEXT, axis=axis, tiled=True).astype(dtype)
    return jax.lax.slice_in_dim(gathered, 0, length, axis=axis)


def sum_over_shards(x: Any) -> Any:
    return jax.lax.psum(x, CONTEXT) if count_context_shards() > 1 else x


def get_local_key(key: PRNGKeyArray | None) -> PRNGKeyArray | None:
    if key is None or count_context_shards() == 1:
        return key
    return jax.random.fold_in(key, jax.lax.axis_index(CONTEXT))


def count_local_heads(head_count: int, kv_head_count: int, shard_count: int) -> tuple[int, int]:
    """Divides the heads among `shard_count` devices.

    KV heads are repeated until their number is divisible. If it never is, zero heads are added.

    Returns:
        The numbers of query heads and of KV heads on each device.
    """
    group_size = head_count // kv_head_count
    repeat_count = group_size
    for candidate in range(1, group_size):
        if group_size % candidate == 0 and kv_head_count * candidate % shard_count == 0:
            repeat_count = candidate
            break
    return -(-head_count // shard_count), -(-kv_head_count * repeat_count // shard_count)


def attend_with_sharded_heads(
    attend: Callable[..., Array],
    shard_count: int,
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    sinks: Array | None,
) -> Array:
    """Computes attention over sequences that are sharded along `mesh.context`.

    Args:
        attend: `(q, k, v, segments, sinks)` to the output, for full sequences.
        shard_count: the size of `mesh.context`.
        q: [batch, shard_len, heads, head_size].
        k: [batch, shard_len, kv_heads, head_size].
        v: [batch, shard_len, kv_heads, head_size].
        segments: the segment ids of the full sequences, [batch, seq].
        sinks: [heads], or None.

    Returns:
        This device's shard of the output, with the shape of `q`.
    """
    if shard_count == 1:
        return attend(q, k, v, segments, sinks)
    _, shard_len, head_count, _ = q.shape
    kv_head_count = k.shape[2]
    local_heads, local_kv_heads = count_local_heads(head_count, kv_head_count, shard_count)
    repeat_count = head_count * local_kv_heads // local_heads // kv_head_count
    k = k.repeat(repeat_count, axis=2)
    v = v.repeat(repeat_count, axis=2)

    def scatter_heads(x: Array, local_head_count: int) -> Array:
        x = _pad_axis(x, 2, local_head_count * shard_count)
        x = jax.lax.all_to_all(x, CONTEXT, split_axis=2, concat_axis=1, tiled=True)
        return x[:, : segments.shape[1]]

    output = attend(
        scatter_heads(q, local_heads),
        scatter_heads(k, local_kv_heads),
        scatter_heads(v, local_kv_heads),
        segments,
        None if sinks is None else get_local_shard(sinks, 0),
    )
    output = _pad_axis(output, 1, shard_len * shard_count)
    output = jax.lax.all_to_all(output, CONTEXT, split_axis=1, concat_axis=2, tiled=True)
    return output[:, :, :head_count]


def _pad_axis(x: Array, axis: int, size: int) -> Array:
    pad_widths = [(0, 0)] * x.ndim
    pad_widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, pad_widths)
