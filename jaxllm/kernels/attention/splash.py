"""Causal attention within documents on a TPU, through JAX's Splash kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

from jaxllm.kernels.attention.blockwise_attention import Sinks
from jaxllm.kernels.attention.cudnn import LANE_COUNT, Heads, Segments, pad_sequences

# The fused backward pass holds one copy of the queries' gradient for each block of a sequence.
_MAX_FUSED_BACKWARD_BLOCKS = 8


def attend(
    q: Heads,
    k: Heads,
    v: Heads,
    segments: Segments,
    window: int | None,
    block_size: int = 512,
    interpret: bool = False,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Heads:
    """Takes the arguments of `AttentionKernel.__call__`, with any `seq_len` and head size.

    Both are padded: the added positions come last, and zeros do not change a dot product.

    Args:
        block_size: the largest block of queries and of keys.
        interpret: whether to run in Pallas's interpreter, which needs no TPU.
    """
    _, seq_len, head_count, head_size = q.shape
    q = (q.astype(jnp.float32) * head_size**-0.5).astype(q.dtype)  # Splash does not scale
    q, k, v, segments = pad_sequences(LANE_COUNT, q, k, v, segments)
    pad_widths = [(0, 0), (0, 0), (0, 0), (0, -head_size % (LANE_COUNT // 2))]
    q, k, v = (jnp.pad(x, pad_widths).swapaxes(1, 2) for x in (q, k, v))

    padded_seq_len = q.shape[2]
    mask_shape = (padded_seq_len, padded_seq_len)
    mask: splash_attention.Mask
    if window:
        mask = splash_attention.LocalMask(mask_shape, (window - 1, 0), offset=0)
    else:
        mask = splash_attention.CausalMask(mask_shape)
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([mask] * head_count),
        block_sizes=_choose_block_sizes(padded_seq_len, block_size),
        # A remat policy that saves the output then does not rerun the forward kernel.
        residual_checkpoint_name="attended",
        attn_logits_soft_cap=softcap,
        interpret=interpret,
    )

    def attend_sequence(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array) -> Any:
        return kernel(q, k, v, splash_attention.SegmentIds(segment_ids, segment_ids), sinks=sinks)

    output = jax.vmap(attend_sequence)(q, k, v, segments)
    return output.swapaxes(1, 2)[:, :seq_len, :, :head_size]


def _choose_block_sizes(seq_len: int, max_block_size: int) -> splash_attention.BlockSizes:
    size = math.gcd(seq_len, max_block_size)
    backward_options: dict[str, Any] = {"block_q_dq": size, "block_kv_dq": size}
    if seq_len <= _MAX_FUSED_BACKWARD_BLOCKS * size:
        backward_options = {"use_fused_bwd_kernel": True}
    return splash_attention.BlockSizes(size, size, size, size, size, size, **backward_options)
