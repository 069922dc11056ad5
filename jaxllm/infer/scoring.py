"""Computes the log-probabilities of given tokens.

Windows are packed into sequences, a prefix that several have in common is computed once, and the
LM head runs only on scored positions.
"""

import bisect
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxllm.config import ModelConfig
from jaxllm.console import show_progress
from jaxllm.infer.device_model import DeviceModel, replicate_tree, round_up_to_power_of_two
from jaxllm.kernels.attention.dispatch import (
    AttentionKernel,
    attend_reference,
    list_attention_kernels,
)
from jaxllm.kernels.autotune import select_attention_kernel
from jaxllm.model.execution import get_attention_shape
from jaxllm.model.families import is_hybrid
from jaxllm.model.rope import get_short_context_length
from jaxllm.model.spec import ModelSpec, Params
from jaxllm.parallel.accelerators import get_accelerator
from jaxllm.parallel.mesh import count_batch_shards
from jaxllm.parallel.runtime import BackendJit

PrefixGroup = list[int]  # the indices of windows whose unscored prefixes are identical
PackedSequence = list[PrefixGroup]

_MAX_GROUP_LENGTH = 1024  # in tokens; attention within a prefix group has no fused kernel
_MIN_SEQ_LEN = 256


class Window(NamedTuple):
    """Tokens of which the last `scored_count` are scored. The first token is never scored."""

    tokens: Sequence[int]
    scored_count: int


class Score(NamedTuple):
    logprob: float  # summed over the scored tokens
    is_greedy: bool  # whether every scored token is the argmax


class _PackedBatch(NamedTuple):
    """Arrays of shape [batch_size, seq_len]."""

    tokens: np.ndarray
    segments: np.ndarray
    positions: np.ndarray
    targets: np.ndarray
    window_indices: np.ndarray  # the window for which a position is scored, or -1


def iter_sliding_windows(
    tokens: Sequence[int], context_length: int, stride: int
) -> Iterator[Window]:
    """Yields windows that together score every token but the first exactly once.

    Args:
        tokens: the token ids of one document.
        context_length: the maximum number of input tokens in a window.
        stride: the number of tokens that each window after the first scores.
    """
    first_unscored = 1
    while first_unscored < len(tokens):
        scored_count = context_length if first_unscored == 1 else stride
        end = min(len(tokens), first_unscored + scored_count)
        start = max(0, end - context_length - 1)
        yield Window(tokens[start:end], end - first_unscored)
        first_unscored = end


def score_windows(model: DeviceModel, windows: Sequence[Window]) -> list[Score]:
    """Scores `windows`, and returns the results in the same order.

    Args:
        model: a language model.
        windows: each has at most `model.context_length + 1` tokens. Windows with the same
            unscored prefix reuse its computation only if they are consecutive.
    """
    logprob_sums = np.zeros(len(windows))
    non_greedy_counts = np.zeros(len(windows))
    chunk_size = 128 if model.is_on_cpu else 2048
    for hidden_states, targets, window_indices in iter_hidden_states(model, windows):
        scored_indices = np.flatnonzero(window_indices >= 0)
        scored_count = len(scored_indices)
        chunks = np.pad(scored_indices, (0, -scored_count % chunk_size)).reshape(-1, chunk_size)
        with model.enter_context():
            chunk_results = [
                _score_targets(model.spec, model.params, hidden_states, chunk, targets[chunk])
                for chunk in chunks
            ]
        logprob_chunks, is_greedy_chunks = zip(*jax.device_get(chunk_results), strict=True)
        logprobs = np.concatenate(logprob_chunks)[:scored_count]
        is_greedy = np.concatenate(is_greedy_chunks)[:scored_count]
        np.add.at(logprob_sums, window_indices[scored_indices], logprobs)
        np.add.at(non_greedy_counts, window_indices[scored_indices], ~is_greedy)
    return [
        Score(float(logprob), not non_greedy_count)
        for logprob, non_greedy_count in zip(logprob_sums, non_greedy_counts, strict=True)
    ]


def iter_hidden_states(
    model: DeviceModel, windows: Sequence[Window]
) -> Iterator[tuple[Array, np.ndarray, np.ndarray]]:
    """Runs the decoder on `windows`, one packed batch at a time.

    Yields:
        For all positions of a batch, flattened: the final hidden states [position, hidden], the
        target ids [position], and the index of the window that each is scored for, or -1.
    """
    completed_count = 0
    with show_progress(len(windows), min_interval_seconds=30) as update_progress:
        for spec, sequences, shape in _iter_batches(model, windows):
            batch = _build_batch(windows, sequences, shape)
            with model.enter_context():
                inputs = map(model.shard_batch, (batch.tokens, batch.segments, batch.positions))
                hidden_states = _compute_hidden_states(spec, model.params, *inputs)
            yield hidden_states, batch.targets.ravel(), batch.window_indices.ravel()
            completed_count += sum(len(group) for sequence in sequences for group in sequence)
            update_progress(
                completed_count, f"Scored {completed_count:,} of {len(windows):,} texts"
            )


def _iter_batches(
    model: DeviceModel, windows: Sequence[Window]
) -> Iterator[tuple[ModelSpec, list[PackedSequence], tuple[int, int]]]:
    """Yields each batch's spec with its attention kernel, sequences and (batch_size, seq_len)."""
    tokens_per_batch = 1024 if model.is_on_cpu else 16384 * count_batch_shards(model.mesh)
    all_groups = _group_by_prefix(windows, _get_max_group_length(model))
    for has_common_prefix in (False, True):
        groups = [group for group in all_groups if (len(group) > 1) == has_common_prefix]
        lengths = [_count_input_tokens(windows, group) for group in groups]
        for seq_len, packed_indices in _pack_by_length(lengths, model.context_length).items():
            batch_size = model.round_up_batch_size(max(1, tokens_per_batch // seq_len))
            kernel: AttentionKernel
            if has_common_prefix:
                kernel = _CommonPrefixAttention()
            else:
                kernel = _select_kernel(model.config, model.dtype, model.mesh, batch_size, seq_len)
            spec = model.spec.with_execution(attention=kernel)
            sequences = [[groups[index] for index in indices] for indices in packed_indices]
            for start in range(0, len(sequences), batch_size):
                yield spec, sequences[start : start + batch_size], (batch_size, seq_len)


def _get_max_group_length(model: DeviceModel) -> int:
    if is_hybrid(model.config):
        return 0  # a recurrent state cannot branch within a sequence
    limits = (
        _MAX_GROUP_LENGTH,
        model.context_length,
        model.config.sliding_window,
        get_short_context_length(model.config),
    )
    return min(limit for limit in limits if limit)


def _group_by_prefix(windows: Sequence[Window], max_length: int) -> list[PrefixGroup]:
    """Groups consecutive windows with the same prefix, such as the answers to one question.

    Args:
        windows: those with no scored token are left out.
        max_length: a group of several windows has fewer input tokens than this.
    """
    groups: list[PrefixGroup] = []
    previous_prefix = None
    for index, (tokens, scored_count) in enumerate(windows):
        if not scored_count:
            continue
        prefix = tokens[:-scored_count]
        if (
            prefix == previous_prefix
            and _count_input_tokens(windows, groups[-1]) + scored_count < max_length
        ):
            groups[-1].append(index)
        else:
            groups.append([index])
        previous_prefix = prefix
    return groups


def _count_input_tokens(windows: Sequence[Window], group: PrefixGroup) -> int:
    first_window_length = len(windows[group[0]].tokens) - 1
    return first_window_length + sum(windows[index].scored_count for index in group[1:])


class _CommonPrefixAttention(AttentionKernel):
    """Lets each branch of a prefix group attend to the group's prefix and to itself.

    A segment id is `group_id * _MAX_GROUP_LENGTH + branch_id`, with branch 0 for the prefix. The
    sliding window is ignored, because no group is longer than it.
    """

    def __call__(
        self, q: Array, k: Array, v: Array, segments: Array, window: int | None = None, *args: Any
    ) -> Array:
        key_segments = segments[:, None]
        query_segments = segments[:, :, None]
        prefix_segments = query_segments - query_segments % _MAX_GROUP_LENGTH
        mask = (key_segments == query_segments) | (key_segments == prefix_segments)
        return attend_reference(q, k, v, mask, None, *args)


def _pack_by_length(lengths: Sequence[int], context_length: int) -> dict[int, list[list[int]]]:
    """Packs items into sequences, always taking the longest remaining item that fits.

    Returns:
        For each sequence length, the sequences as lists of indices into `lengths`.
    """
    remaining = sorted((length, index) for index, length in enumerate(lengths))
    sequences_by_length: dict[int, list[list[int]]] = {}
    while remaining:
        max_length, _ = remaining[-1]
        padded_length = round_up_to_power_of_two(max_length, _MIN_SEQ_LEN)
        seq_len = max(max_length, min(padded_length, context_length))
        capacity = seq_len
        sequence = []
        while fitting_count := bisect.bisect_left(remaining, (capacity + 1, 0)):
            length, index = remaining.pop(fitting_count - 1)
            sequence.append(index)
            capacity -= length
        sequences_by_length.setdefault(seq_len, []).append(sequence)
    return sequences_by_length


def _build_batch(
    windows: Sequence[Window], sequences: list[PackedSequence], shape: tuple[int, int]
) -> _PackedBatch:
    """Writes each group's first window in full, and of its others only the scored positions."""
    tokens, segments, positions, targets = np.zeros((4, *shape), np.int32)
    window_indices = np.full(shape, -1)
    for sequence_index, sequence in enumerate(sequences):
        end = 0
        for group_id, group in enumerate(sequence, 1):
            for branch_id, window_index in enumerate(group, 1):
                token_ids, scored_count = windows[window_index]
                input_length = len(token_ids) - 1
                first_position = 0 if branch_id == 1 else input_length - scored_count
                start = end
                end = start + input_length - first_position
                span = (sequence_index, slice(start, end))
                tokens[span] = token_ids[first_position:-1]
                targets[span] = token_ids[first_position + 1 :]
                segments[span] = group_id * _MAX_GROUP_LENGTH
                positions[span] = range(first_position, input_length)
                scored_span = (sequence_index, slice(end - scored_count, end))
                window_indices[scored_span] = window_index
                if len(group) > 1:
                    segments[scored_span] += branch_id
    return _PackedBatch(tokens, segments, positions, targets, window_indices)


@cache
def _select_kernel(
    config: ModelConfig, dtype: Any, mesh: Mesh, batch_size: int, seq_len: int
) -> AttentionKernel:
    """Returns the first kernel that passes verification, as autotuning each shape would not pay."""
    per_device_batch_size = batch_size // count_batch_shards(mesh)
    shape = get_attention_shape(config, mesh, per_device_batch_size, seq_len, seq_len)
    kernels = list_attention_kernels(get_accelerator(mesh.devices.flat[0]), dtype, shape)
    return select_attention_kernel(kernels, shape, saved_kernel=kernels[0])


@partial(BackendJit, static_argnums=0)
def _compute_hidden_states(
    spec: ModelSpec,
    params: Params,
    tokens: Int[Array, "batch seq"],
    segments: Int[Array, "batch seq"],
    positions: Int[Array, "batch seq"],
) -> Float[Array, "position hidden"]:
    hidden_states = spec.build(params)(tokens, segments, positions)
    return hidden_states.reshape(-1, spec.config.hidden_size)


@partial(jax.jit, static_argnums=0)
def _score_targets(
    spec: ModelSpec,
    params: Params,
    hidden_states: Float[Array, "position hidden"],
    indices: Int[Array, " chunk"],
    targets: Int[Array, " chunk"],
) -> tuple[Float[Array, " chunk"], Bool[Array, " chunk"]]:
    """Returns each target's log-probability at `indices`, and whether it is the argmax."""
    logits = spec.build(params).logits(hidden_states[indices])
    target_logits = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    logprobs = target_logits - jax.nn.logsumexp(logits, axis=1)
    is_greedy = target_logits >= logits.max(axis=1)
    return replicate_tree((logprobs, is_greedy))
