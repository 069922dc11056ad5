"""Attention on cuDNN. The only file that uses JAX's private cuDNN API."""

import ctypes
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo
from jaxtyping import Array, Float, Int

from jaxllm.parallel.accelerators import Accelerator

Heads = Float[Array, "batch seq heads head_size"]
HeadMajor = Float[Array, "batch heads seq head_size"]
Segments = Int[Array, "batch seq"]
LANE_COUNT = 128  # the accelerators' kernels pad sequences to a multiple of this
FORWARD_PRIMITIVE = fused_attention_stablehlo._dot_product_attention_fwd_p_wrapper
_CUSTOM_CALL_NAMES = fused_attention_stablehlo._custom_name_maps
_NO_OP = ctypes.CFUNCTYPE(None)(lambda: None)  # must outlive its registration


def is_supported(accelerator: Accelerator, dtype: Any, head_size: int) -> bool:
    max_head_size = 256 if accelerator.capability >= 9 else 128
    return (
        dtype == jnp.bfloat16
        and accelerator.capability >= 8
        and head_size % 8 == 0
        and head_size <= max_head_size
    )


def attend_packed(
    q: Heads, k: Heads, v: Heads, segments: Segments, window: int | None, max_segments: int
) -> Heads:
    """Is as fast as unpacked causal attention, but needs Hopper or later.

    Args:
        max_segments: the size of cuDNN's segment table. No sequence may have more segments.
    """
    seq_len = q.shape[1]
    q, k, v, segments = pad_sequences(2, q, k, v, segments)  # cuDNN rejects an odd length
    lengths, offsets = build_segment_table(segments, max_segments)
    output = fused_attention_stablehlo.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=q.shape[-1] ** -0.5,
        mask_type=fused_attention_stablehlo.MaskType.PADDING_CAUSAL,
        sliding_window_length=window,
    )
    return output[:, :seq_len]


def attend_masked(q: Heads, k: Heads, v: Heads, segments: Segments, window: int | None) -> Heads:
    """Is slower than `attend_packed`, but takes any number of segments. Needs Ampere or later."""
    seq_len = q.shape[1]
    # With a mask, other lengths have given NaN gradients.
    q, k, v, segments = pad_sequences(LANE_COUNT, q, k, v, segments)
    mask = segments[:, None, :, None] == segments[:, None, None, :]
    if window:
        mask &= ~jnp.tri(q.shape[1], k=-window, dtype=bool)
    output = jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, implementation="cudnn"
    )
    return output[:, :seq_len]


def attend_key_prefix(
    q: HeadMajor, k: HeadMajor, v: HeadMajor, lengths: Int[Array, " batch"]
) -> HeadMajor:
    """All queries of a sequence attend to its first `lengths` keys. The others are not read."""
    query_count = q.shape[2]
    q = jnp.pad(q, [(0, 0), (0, 0), (0, query_count % 2), (0, 0)])  # cuDNN rejects an odd length
    output = fused_attention_stablehlo.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=jnp.full_like(lengths, q.shape[2]),
        kv_seqlen=lengths,
        scale=q.shape[-1] ** -0.5,
        mask_type=fused_attention_stablehlo.MaskType.PADDING,
        qkv_layout="BNTH",
    )
    return output[:, :, :query_count]


def build_segment_table(segments: Segments, max_segments: int) -> tuple[Array, Array]:
    """Describes each run of equal segment ids in cuDNN's packed layout.

    Returns:
        The lengths, [batch, max_segments], and the offsets, [batch, max_segments + 1], both padded
        with -1. The end of the sequence must not follow the offsets: cuDNN would then compute
        wrong values without an error.
    """
    starts_segment = jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0
    segment_indices = jnp.cumsum(starts_segment, axis=1)
    lengths = (segment_indices[:, :, None] == jnp.arange(max_segments + 1)).sum(1, dtype=jnp.int32)
    offsets = jnp.cumsum(lengths, axis=1) - lengths
    padded_lengths = jnp.where(lengths > 0, lengths, -1)[:, :max_segments]
    return padded_lengths, jnp.where(lengths > 0, offsets, -1)


def pad_sequences(multiple: int, *arrays: Array) -> list[Array]:
    """Extends the last segment. Attention is causal, so no earlier token attends to the padding."""
    padding = -arrays[0].shape[1] % multiple
    if not padding:
        return list(arrays)
    return [jnp.pad(x, [(0, 0), (0, padding)] + [(0, 0)] * (x.ndim - 2), "edge") for x in arrays]


def mock_device(capability: float, version: int) -> AbstractContextManager[Any]:
    """Lets attention be traced and compiled on a host without a GPU.

    XLA has cuDNN build each call's graph, which needs the CUDA driver even in deviceless mode. So
    the calls get names that XLA does not recognize, and are compiled as opaque calls with the same
    operands, layouts and results. They cannot be run.

    Args:
        capability: the compute capability, which JAX's wrapper would ask the local device for.
        version: the cuDNN version, likewise, as in 91900.
    """
    return patch.multiple(
        fused_attention_stablehlo,
        check_cudnn_version=lambda: version,
        check_compute_capability=lambda minimum: capability >= float(minimum),
        is_cuda_compute_capability_equal=lambda other: capability == float(other),
        _custom_name_maps={
            key: _register_opaque_call(name) for key, name in _CUSTOM_CALL_NAMES.items()
        },
    )


@cache
def _register_opaque_call(call_name: str) -> str:
    opaque_name = call_name.replace("fmha", "fmhaCompileOnly")
    jax.ffi.register_ffi_target(
        opaque_name, jax.ffi.pycapsule(_NO_OP), platform="CUDA", api_version=0
    )
    return opaque_name
