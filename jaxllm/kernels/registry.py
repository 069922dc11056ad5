"""The kernel registry: each operation's reference implementation, candidates and sample inputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllm.kernels import cross_entropy, delta_rule, grouped
from jaxllm.kernels.attention import decode_attention, dispatch
from jaxllm.kernels.attention.blockwise_attention import ScoreOptions
from jaxllm.kernels.attention.decode_attention import DecodeKernel
from jaxllm.kernels.attention.dispatch import AttentionKernel, AttentionShape
from jaxllm.kernels.grouped import GroupedMatmulKernel
from jaxllm.kernels.operation import Operation, SampleInputs


def _sample_normal(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


# Training attention

_MAX_VERIFIED_SEQ_LEN = 512
_MAX_VERIFIED_SEGMENTS = 4  # three documents and padding
_VERIFIED_SOFTCAP = 2.0  # low enough to change the scores of random inputs
_MAX_TIMED_FALLBACK_SCORE_BYTES = 256 << 20  # with more, a fused kernel is always faster


def _sample_qkv(shape: AttentionShape) -> dict[str, Array]:
    head_counts = {"q": shape.head_count, "k": shape.kv_head_count, "v": shape.kv_head_count}
    return {
        name: _sample_normal(seed, shape.batch_size, shape.seq_len, head_count, shape.head_size)
        for seed, (name, head_count) in enumerate(head_counts.items())
    }


def _make_attention_inputs(shape: AttentionShape, edge_cases: bool) -> SampleInputs:
    positions = np.arange(shape.seq_len)
    segments = np.zeros((shape.batch_size, shape.seq_len), np.int32)
    if edge_cases:
        # A one-token document, two longer ones and padding. The other sequences are all padding.
        boundaries = [1, shape.seq_len // 3, shape.seq_len - shape.seq_len // 8]
        indices = np.searchsorted(boundaries[: shape.segment_count - 1], positions, side="right")
        segments[0] = (indices + 1) % _MAX_VERIFIED_SEGMENTS
    else:
        segments[:] = positions * shape.segment_count // shape.seq_len + 1
    differentiable = _sample_qkv(shape)
    if shape.has_sinks:
        differentiable["sinks"] = jnp.linspace(0, 4, shape.head_count)
    return SampleInputs(differentiable, {"segments": segments})


def _list_attention_verification_shapes(
    kernel: AttentionKernel, shape: AttentionShape
) -> list[AttentionShape]:
    seq_len = shape.seq_len
    if seq_len > _MAX_VERIFIED_SEQ_LEN:
        seq_len = 384 + seq_len % 128  # keeps the remainder that the kernels must pad
    if kernel.kind == "splash" and shape.seq_len > seq_len:
        # Its blocks are larger. With fewer heads, the reference's scores of two blocks still fit.
        seq_len = min(shape.seq_len, 2 * kernel.block_size)
        group_size = shape.head_count // shape.kv_head_count
        shape = shape._replace(head_count=min(group_size, 2), kv_head_count=1)
    shape = shape._replace(
        batch_size=2,
        seq_len=seq_len,
        segment_count=min(kernel.max_segments or _MAX_VERIFIED_SEGMENTS, _MAX_VERIFIED_SEGMENTS),
        softcap=_VERIFIED_SOFTCAP if shape.softcap else None,
    )
    if not shape.window:
        return [shape]
    # The window must be short enough to mask keys, and the model may have layers without one.
    short_window = min(shape.window, seq_len // 4 + 1)
    return [shape._replace(window=short_window), shape._replace(window=None)]


def _run_attention(kernel: AttentionKernel, shape: AttentionShape, **inputs: Array) -> Array:
    return kernel(window=shape.window, softcap=shape.softcap, **inputs)


_ATTENTION_SHAPE = AttentionShape(
    batch_size=2, seq_len=512, head_count=4, kv_head_count=2, head_size=64, segment_count=4
)
ATTENTION: Operation[AttentionKernel, AttentionShape] = Operation(
    name="attention",
    list_kernels=dispatch.list_attention_kernels,
    run_kernel=_run_attention,
    run_reference=lambda shape, **inputs: _run_attention(AttentionKernel(), shape, **inputs),
    make_inputs=_make_attention_inputs,
    check_shapes={
        "head size 64": _ATTENTION_SHAPE,
        "head size 128, window": _ATTENTION_SHAPE._replace(head_size=128, window=100),
        "head size 256": _ATTENTION_SHAPE._replace(head_size=256),
        "head size 256, softcap": _ATTENTION_SHAPE._replace(head_size=256, softcap=50.0),
        "sinks": _ATTENTION_SHAPE._replace(has_sinks=True),
        # A kernel is configured for this length, and verified on a shorter sample.
        "long-context configuration": _ATTENTION_SHAPE._replace(seq_len=4096),
    },
    list_verification_shapes=_list_attention_verification_shapes,
    should_time_fallback=lambda shape: shape.score_bytes <= _MAX_TIMED_FALLBACK_SCORE_BYTES,
)


# Decode attention. `seq_len` is the length of the KV cache.


def _make_decode_inputs(shape: AttentionShape, edge_cases: bool) -> SampleInputs:
    """The first sequence is padding, and each of the others has filled another cache length."""
    positions = np.linspace(-1, shape.seq_len - 1, shape.batch_size, dtype=np.int32)
    return SampleInputs({}, _sample_qkv(shape) | {"positions": positions[:, None]})


def _run_decode_attention(
    kernel: DecodeKernel, shape: AttentionShape, q: Array, k: Array, v: Array, positions: Array
) -> Array:
    new_qkv = (q[:, :1], k[:, :1], v[:, :1])
    cache = (k.swapaxes(1, 2)[None], v.swapaxes(1, 2)[None])
    layer_index = jnp.int32(0)
    output, _ = decode_attention.attend(
        kernel, new_qkv, cache, layer_index, positions, ScoreOptions()
    )
    return output


def _compute_worst_sequence_error(actual: Array, expected: Array) -> Array:
    """An error in one sequence, such as reading past its end, would vanish in the batch's norm."""
    batch_size = len(actual)
    error_norms = jnp.linalg.norm((actual - expected).reshape(batch_size, -1), axis=1)
    errors = error_norms / jnp.linalg.norm(expected.reshape(batch_size, -1), axis=1)
    is_padding_finite = jnp.isfinite(errors[0])  # any finite output will do for padding
    return jnp.where(is_padding_finite, errors[1:].max(), jnp.nan)


DECODE_ATTENTION: Operation[DecodeKernel, AttentionShape] = Operation(
    name="decode attention",
    list_kernels=lambda accelerator, dtype, shape: decode_attention.list_decode_kernels(
        accelerator, dtype, shape.head_size
    ),
    run_kernel=_run_decode_attention,
    run_reference=lambda shape, **inputs: _run_decode_attention("reference", shape, **inputs),
    make_inputs=_make_decode_inputs,
    check_shapes={"": _ATTENTION_SHAPE._replace(batch_size=8, seq_len=256)},
    compute_error=_compute_worst_sequence_error,
)


# Grouped matmul

_EDGE_CASE_GROUP_SIZES = (130, 0, 1, 300, 0, 17, 64, 0)
_EDGE_CASE_TOKEN_COUNT = 640  # the last tokens are in no group
_GROUP_COUNT = len(_EDGE_CASE_GROUP_SIZES)


class GroupedMatmulShape(NamedTuple):
    """One expert's matrix on one device, and the tokens that the sample's experts share."""

    fan_in: int
    fan_out: int
    token_count: int = 1024 * _GROUP_COUNT


def _make_grouped_matmul_inputs(shape: GroupedMatmulShape, edge_cases: bool) -> SampleInputs:
    if edge_cases:
        group_sizes = np.array(_EDGE_CASE_GROUP_SIZES, np.int32)
    else:  # a router's groups do not end where tiles do
        probs = np.full(_GROUP_COUNT, 1 / _GROUP_COUNT)
        group_sizes = np.random.default_rng(0).multinomial(shape.token_count, probs)
    x = _sample_normal(0, shape.token_count, shape.fan_in)
    matrices = _sample_normal(1, _GROUP_COUNT, shape.fan_in, shape.fan_out).astype(jnp.float32)
    return SampleInputs({"x": x, "matrices": matrices}, {"sizes": group_sizes.astype(np.int32)})


def _list_grouped_matmul_verification_shapes(
    kernel: GroupedMatmulKernel, shape: GroupedMatmulShape
) -> list[GroupedMatmulShape]:
    """Returns the shapes of an expert's up and down projections."""
    return [
        GroupedMatmulShape(shape.fan_in, shape.fan_out, _EDGE_CASE_TOKEN_COUNT),
        GroupedMatmulShape(shape.fan_out, shape.fan_in, _EDGE_CASE_TOKEN_COUNT),
    ]


# The fallback is never timed: on an accelerator its loop waits for the host in every iteration.
GROUPED_MATMUL: Operation[GroupedMatmulKernel, GroupedMatmulShape] = Operation(
    name="grouped matmul",
    list_kernels=lambda accelerator, dtype, _: grouped.list_grouped_matmul_kernels(
        accelerator, dtype
    ),
    run_kernel=lambda kernel, _, x, matrices, sizes: grouped.grouped_matmul(
        kernel, x, matrices, sizes
    ),
    run_reference=lambda _, **inputs: grouped.multiply_reference(**inputs),
    make_inputs=_make_grouped_matmul_inputs,
    check_shapes={"": GroupedMatmulShape(fan_in=256, fan_out=128)},
    list_verification_shapes=_list_grouped_matmul_verification_shapes,
)


# Chunked cross-entropy


class CrossEntropyShape(NamedTuple):
    token_count: int
    hidden_size: int
    vocab_size: int


def _make_cross_entropy_inputs(shape: CrossEntropyShape, edge_cases: bool) -> SampleInputs:
    rng = np.random.default_rng(0)
    hidden = _sample_normal(0, shape.token_count, shape.hidden_size)
    lm_head = _sample_normal(1, shape.vocab_size, shape.hidden_size).astype(jnp.float32)
    targets = rng.integers(shape.vocab_size, size=shape.token_count, dtype=np.int32)
    weights = rng.integers(2, size=shape.token_count).astype(np.float32)
    return SampleInputs(
        {"hidden": hidden, "lm_head": lm_head * shape.hidden_size**-0.5},
        {"targets": targets, "weights": weights},
    )


def _run_cross_entropy(kernel: None, shape: CrossEntropyShape, **inputs: Any) -> Array:
    max_logits_per_chunk = shape.token_count * shape.vocab_size // 2
    return cross_entropy.compute_linear_cross_entropy(
        max_logits_per_chunk=max_logits_per_chunk, **inputs
    )


CROSS_ENTROPY: Operation[None, CrossEntropyShape] = Operation(
    name="chunked cross-entropy",
    list_kernels=lambda *_: [None],
    run_kernel=_run_cross_entropy,
    run_reference=lambda _, **inputs: cross_entropy.compute_reference_cross_entropy(**inputs),
    make_inputs=_make_cross_entropy_inputs,
    check_shapes={"": CrossEntropyShape(token_count=2048, hidden_size=64, vocab_size=1000)},
)


# Chunked delta rule


class DeltaRuleShape(NamedTuple):
    batch_size: int
    seq_len: int
    head_count: int
    head_size: int


def _make_delta_rule_inputs(shape: DeltaRuleShape, edge_cases: bool) -> SampleInputs:
    rng = np.random.default_rng(0)
    batch_size, seq_len, head_count, head_size = shape
    q, k, v = rng.standard_normal((3, *shape), np.float32)
    differentiable: dict[str, Any] = {
        "q": q,
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": v,
        "decay": -rng.random((batch_size, seq_len, head_count), np.float32) / 8,
        "beta": rng.random((batch_size, seq_len, head_count), np.float32),
    }
    non_differentiable = {
        "starts_document": rng.random((batch_size, seq_len)) < 0.02,
        "state": np.zeros((batch_size, head_count, head_size, head_size), np.float32),
    }
    return SampleInputs(differentiable, non_differentiable)


DELTA_RULE: Operation[None, DeltaRuleShape] = Operation(
    name="chunked delta rule",
    list_kernels=lambda *_: [None],
    run_kernel=lambda kernel, shape, **inputs: delta_rule.apply_delta_rule(**inputs)[0],
    run_reference=lambda shape, **inputs: delta_rule.apply_reference_delta_rule(**inputs)[0],
    make_inputs=_make_delta_rule_inputs,
    check_shapes={"": DeltaRuleShape(batch_size=2, seq_len=150, head_count=2, head_size=32)},
)


OPERATIONS: dict[str, Operation[Any, Any]] = {
    operation.name: operation
    for operation in (ATTENTION, DECODE_ATTENTION, GROUPED_MATMUL, CROSS_ENTROPY, DELTA_RULE)
}
