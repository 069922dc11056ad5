"""Causal attention within documents on tokamax's Mosaic GPU kernel.

This is the only file that uses tokamax's private API. The kernel takes each query's first key, so
it needs no square mask and no scratch memory for each document. Its forward pass skips the blocks
before that key. Hopper's backward pass only masks them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import backend
from jaxtyping import Array
from tokamax._src.ops.attention import (
    base,
    pallas_mosaic_gpu,
    pallas_mosaic_gpu_vjp,
    pallas_mosaic_gpu_vjp_common,
)

from jaxllm.kernels.attention.blockwise_attention import Sinks, find_first_keys
from jaxllm.kernels.attention.cudnn import LANE_COUNT, Heads, Segments, pad_sequences
from jaxllm.kernels.tokamax_logging import silence_tokamax_warnings
from jaxllm.parallel.accelerators import get_accelerator

KERNEL = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention()
# These have 99 KiB for a thread block, where tokamax assumes an A100's 162 KiB.
_SMALL_SHARED_MEMORY_CAPABILITIES = (8.6, 8.9)
_MAX_SMALL_VALUE_SIZE = 128


def attend(
    q: Heads,
    k: Heads,
    v: Heads,
    segments: Segments,
    window: int | None,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Heads:
    """Takes the arguments of `AttentionKernel.__call__`."""
    silence_tokamax_warnings()
    seq_len = q.shape[1]
    head_size = q.shape[-1]
    q, k, v, segments = pad_sequences(LANE_COUNT, q, k, v, segments)
    first_key_indices = find_first_keys(segments, window)[:, None]

    def run_kernel(kernel: Any, values: Heads) -> Heads:
        if sinks is None:
            return kernel(q, k, values, **_build_options(softcap, first_key_indices))
        return _attend_with_sinks(kernel, softcap, q, k, values, first_key_indices, sinks)

    capability = get_accelerator(backend.get_default_device()).capability
    if capability not in _SMALL_SHARED_MEMORY_CAPABILITIES:
        return run_kernel(KERNEL, v)[:, :seq_len]
    # No tile fits the backward pass of larger heads. Attention is linear in `v`, so the halves of
    # `v` run separately.
    value_parts = jnp.split(v, 2, axis=-1) if head_size > _MAX_SMALL_VALUE_SIZE else [v]
    kernel = _build_small_tile_kernel(head_size)
    outputs = [run_kernel(kernel, values) for values in value_parts]
    return jnp.concatenate(outputs, axis=-1)[:, :seq_len]


def _build_small_tile_kernel(head_size: int) -> Any:
    """Returns the Ampere kernel with tiles that take at most 96 KiB of shared memory."""
    is_large_head = head_size > _MAX_SMALL_VALUE_SIZE
    warpgroup_count = 1 if is_large_head else 2
    forward_config = pallas_mosaic_gpu.ConfigSM80(
        block_q=64 * warpgroup_count,
        block_kv=64,
        num_stages=1 if is_large_head else 2,
        q_smem=is_large_head,
        num_wgs=warpgroup_count,
    )
    backward_config = pallas_mosaic_gpu_vjp_common.Config(
        block_q_dkv=64,
        block_kv_dkv=64,
        block_q_dq=64,
        block_kv_dq=64,
        num_stages=2 if head_size <= 64 else 1,
        compute_wgs=warpgroup_count,
    )
    backward_kernel = pallas_mosaic_gpu_vjp.PallasMosaicGpuFlashAttentionVjp(config=backward_config)
    return pallas_mosaic_gpu.PallasMosaicGpuFlashAttention(
        config=forward_config, vjp=backward_kernel
    )


def _build_options(softcap: float | None, first_key_indices: Array) -> dict[str, Any]:
    return {
        "mask": base.Mask(k_start=first_key_indices, is_causal=True),
        "logits_soft_cap": softcap,
    }


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend_with_sinks(kernel: Any, softcap: float | None, *inputs: Array) -> Heads:
    """A sink only adds to the softmax's denominator, which the backward kernel takes as input."""
    return _run_forward(kernel, softcap, *inputs)[0]


def _run_forward(
    kernel: Any,
    softcap: float | None,
    q: Heads,
    k: Heads,
    v: Heads,
    first_key_indices: Array,
    sinks: Array,
) -> tuple[Heads, Any]:
    options = _build_options(softcap, first_key_indices)
    output, (key_max_logit, key_sum_exp) = kernel(q, k, v, **options, return_residuals=True)
    max_logit = jnp.maximum(key_max_logit, sinks[:, None])
    key_sum_exp = key_sum_exp * jnp.exp(key_max_logit - max_logit)
    sink_exp = jnp.exp(sinks[:, None] - max_logit)
    sum_exp = key_sum_exp + sink_exp
    output = (output * (key_sum_exp / sum_exp).mT[..., None]).astype(output.dtype)
    return output, (q, k, v, first_key_indices, output, max_logit, sum_exp, sink_exp)


def _run_backward(
    kernel: Any, softcap: float | None, residuals: Any, cotangent: Heads
) -> tuple[Array | None, ...]:
    q, k, v, first_key_indices, output, max_logit, sum_exp, sink_exp = residuals
    options = kernel.bind(q, k, v, **_build_options(softcap, first_key_indices)).kwargs
    gradients = kernel.vjp((max_logit, sum_exp), output, cotangent, q, k, v, **options)
    sink_probs = sink_exp / sum_exp
    delta = (jnp.float32(output) * cotangent).sum(-1).mT
    d_sinks = -(sink_probs * delta).sum((0, 2))
    return gradients["q"], gradients["k"], gradients["v"], None, d_sinks


_attend_with_sinks.defvjp(_run_forward, _run_backward)
