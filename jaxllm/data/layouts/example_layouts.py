"""The layouts of unsplit examples: `packed`, `grouped` and `padded`."""

import bisect
import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from jaxllm.data.batching.batches import Batches
from jaxllm.data.batching.shuffle import permute
from jaxllm.data.layouts.examples import Examples
from jaxllm.data.layouts.sequences import Batch, Indices, build_segments
from jaxllm.data.store.loss_mask import get_loss_mask, get_token_ids

MAX_LENGTH_BUCKETS = 4  # The train step is compiled for each.
_PACKING_SAMPLE_SIZE = 2000


class ExampleDataset:
    """One example in each sequence or, with `packed`, as many as fit."""

    side_count = 1  # The number of sequences in one item.

    def __init__(
        self, examples: Examples, seq_len: int, vocab_size: int, packed: bool = False
    ) -> None:
        self.examples = examples
        self.seq_len = seq_len
        self._vocab_size = vocab_size
        self.token_count = int(examples.lengths.sum())
        assignment = (
            pack_best_fit(examples.lengths, seq_len) if packed else np.arange(len(examples))
        )
        # Sequence i has the examples _example_indices[_offsets[i] : _offsets[i + 1]].
        self._example_indices = np.argsort(assignment, kind="stable")
        self._offsets = np.concatenate([[0], np.cumsum(np.bincount(assignment))])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def take(self, indices: Indices) -> Batch:
        shape = (len(indices), self.seq_len)
        input_values = np.zeros(shape, np.uint32)
        target_values = np.zeros(shape, np.uint32)
        is_segment_start = np.zeros(shape, bool)
        lengths = np.zeros(len(indices), np.int32)
        groups = [
            self._example_indices[self._offsets[index] : self._offsets[index + 1]]
            for index in indices
        ]
        example_indices = np.concatenate([np.empty(0, np.int64), *groups])
        examples = iter(self.examples.read_values(example_indices))
        for batch_index, group in enumerate(groups):
            offset = 0
            for values in itertools.islice(examples, len(group)):
                end = offset + len(values) - 1
                input_values[batch_index, offset:end] = values[:-1]
                target_values[batch_index, offset:end] = values[1:]
                is_segment_start[batch_index, offset] = True
                offset = end
            lengths[batch_index] = offset
        tokens = get_token_ids(input_values)
        targets = get_token_ids(target_values)
        max_token_id = tokens.max(initial=0)
        if not self.examples.has_class_labels:
            max_token_id = max(max_token_id, targets.max(initial=0))
        if max_token_id >= self._vocab_size:
            raise self.examples.store.make_invalid_token_error()
        return {
            "tokens": tokens,
            "targets": targets,
            "weights": get_loss_mask(target_values).astype(np.float32),
            **build_segments(is_segment_start, lengths),
        }


def pack_best_fit(lengths: NDArray[np.int64], seq_len: int) -> Indices:
    """Packs examples by best-fit decreasing. Resumed runs depend on the result never changing.

    Args:
        lengths: [example] lengths, each at most `seq_len`.
        seq_len: The capacity of a sequence.

    Returns:
        [example] the index of each example's sequence.
    """
    # Adjacent examples in a file are often similar, so ties are broken at random.
    order = permute(np.arange(len(lengths)), len(lengths), 0)
    order = order[np.argsort(-lengths[order], kind="stable")]
    sequences_by_capacity: dict[int, list[int]] = {}
    capacities: list[int] = []  # The sorted keys of `sequences_by_capacity`.
    ordered_assignment = []
    new_sequence_indices = itertools.count()
    for length in lengths[order].tolist():
        position = bisect.bisect_left(capacities, length)
        if position == len(capacities):
            capacity = seq_len
            sequence_index = next(new_sequence_indices)
        else:
            capacity = capacities[position]
            sequence_index = sequences_by_capacity[capacity].pop()
            if not sequences_by_capacity[capacity]:
                del capacities[position]
                del sequences_by_capacity[capacity]
        ordered_assignment.append(sequence_index)
        capacity -= length
        if capacity not in sequences_by_capacity:
            bisect.insort(capacities, capacity)
        sequences_by_capacity.setdefault(capacity, []).append(sequence_index)
    assignment = np.empty(len(lengths), np.int64)
    assignment[order] = ordered_assignment
    # Sequences are ordered by their first example, or data.shuffle=false would train on the
    # longest examples first.
    _, first_examples = np.unique(assignment, return_index=True)
    sequence_ranks = np.argsort(np.argsort(first_examples))
    return sequence_ranks[assignment]


def round_length(length: NDArray[np.int64] | int) -> NDArray[np.int64]:
    """Rounds up to a length that is efficient for attention kernels."""
    multiple = np.select([length > 256, length > 128], [128, 64], 8)
    return -(-length // multiple) * multiple


def choose_packing_length(lengths: NDArray[np.int64], min_seq_len: int, max_seq_len: int) -> int:
    """Chooses a sequence length by packing a sample of the examples.

    Returns:
        The shortest length in the range whose padded token count is within 2% of the best.
    """
    max_seq_len = max(min_seq_len, max_seq_len)
    sample_indices = permute(np.arange(min(len(lengths), _PACKING_SAMPLE_SIZE)), len(lengths), 0)
    sample = np.minimum(lengths[sample_indices], min_seq_len)
    rounded_lengths = round_length(np.arange(min_seq_len, max_seq_len + 1))
    costs = {
        seq_len: seq_len * (pack_best_fit(sample, seq_len).max(initial=0) + 1)
        for seq_len in np.unique(np.minimum(rounded_lengths, max_seq_len)).tolist()
    }
    max_cost = 1.02 * min(costs.values())
    return next(seq_len for seq_len, cost in costs.items() if cost <= max_cost)


def choose_bucket_lengths(lengths: NDArray[np.int64], seq_len: int) -> list[int]:
    """Chooses the sequence lengths that minimize padding, by dynamic programming.

    Returns:
        Up to `MAX_LENGTH_BUCKETS` sorted lengths. Another is added only if it saves 3% of the
        padded tokens, as it has to be compiled.
    """
    candidates, counts = np.unique(np.minimum(round_length(lengths), seq_len), return_counts=True)
    cumulative_counts = np.cumsum(counts)
    counts_between = cumulative_counts[:, None] - cumulative_counts[None, :]
    is_valid_split = np.tri(len(candidates), dtype=bool)
    # For each candidate: the minimum padded token count of the examples up to it, and its buckets.
    costs = candidates * cumulative_counts
    buckets = [[length] for length in candidates.tolist()]
    for _ in range(MAX_LENGTH_BUCKETS - 1):
        split_costs = costs[None, :] + candidates[:, None] * counts_between
        best_splits = np.where(is_valid_split, split_costs, split_costs.max()).argmin(1)
        new_costs = split_costs[np.arange(len(candidates)), best_splits]
        if new_costs[-1] > 0.97 * costs[-1]:
            break
        costs = new_costs
        buckets = [
            sorted({*buckets[split], length})
            for split, length in zip(best_splits, candidates.tolist(), strict=True)
        ]
    return buckets[-1]


@dataclass(frozen=True)
class GroupedBatches(Batches):
    """Batches of examples of similar length, padded to a length bucket. Takes one source."""

    @cached_property
    def bucket_lengths(self) -> list[int]:
        return choose_bucket_lengths(self._source.examples.lengths, self._source.seq_len)

    def get_batch(self, step: int, local_indices: range | Indices | None = None) -> Batch:
        seq_len = self.get_seq_len(step)
        batch = super().get_batch(step, local_indices)
        return {name: np.ascontiguousarray(array[..., :seq_len]) for name, array in batch.items()}

    def get_seq_len(self, step: int) -> int:
        """Returns the bucket length of the global batch, so all hosts agree."""
        step = max(step, self.start_offset.step + 1)
        [(_, indices)] = self._select_concatenated(step, np.arange(self.batch_size))
        return self.bucket_lengths[self._bucket_indices[indices].max()]

    def find_longest_step(self) -> int:
        first_step = self.start_offset.step + 1
        for step in range(first_step, first_step + self.steps_per_epoch):
            if self.get_seq_len(step) == self.bucket_lengths[-1]:
                return step
        return first_step

    def count_padded_tokens(self) -> int:
        """Returns the token count of the first epoch, including padding."""
        lengths = np.array(self.bucket_lengths)[self._bucket_indices[self._get_epoch_order(0)]]
        batch_starts = np.arange(0, self.sequence_count, self.batch_size)
        batch_lengths = np.maximum.reduceat(lengths, batch_starts)
        batch_sizes = np.diff(batch_starts, append=self.sequence_count)
        return int(batch_lengths @ batch_sizes) * self._source.side_count

    def _get_sequence_indices(
        self, epoch_offsets: Indices, size: int, source_index: int, epoch: int
    ) -> Indices:
        return self._get_epoch_order(epoch)[epoch_offsets]

    def _get_epoch_order(self, epoch: int) -> Indices:
        """Returns all sequence indices in order. Those that `drop_last` drops are random."""
        order = self._epoch_order_cache.get(epoch)
        if order is not None:
            return order
        count = self.sequence_count
        step_count = count // self.batch_size
        order = super()._get_sequence_indices(np.arange(count), count, 0, epoch)
        # These are views, so assigning to them reorders `order`.
        full_batch_indices = order[: step_count * self.batch_size]
        used_indices = full_batch_indices if self.drop_last else order
        used_indices[:] = used_indices[
            np.argsort(self._bucket_indices[used_indices], kind="stable")
        ]
        if self.shuffle and step_count:
            batches = full_batch_indices.reshape(step_count, self.batch_size)
            batches[:] = batches[permute(np.arange(step_count), step_count, self.seed, 1, epoch)]
        self._epoch_order_cache.clear()
        self._epoch_order_cache[epoch] = order
        return order

    @cached_property
    def _epoch_order_cache(self) -> dict[int, Indices]:
        return {}

    @cached_property
    def _bucket_indices(self) -> Indices:
        return np.searchsorted(self.bucket_lengths, self._source.examples.lengths)

    @property
    def _source(self) -> ExampleDataset:
        [source] = self.sources
        assert isinstance(source, ExampleDataset)
        return source


def compute_padding_fraction(batches: Batches) -> float:
    """Returns the fraction of an epoch's positions that are padding."""
    if isinstance(batches, GroupedBatches):
        return 1 - batches.token_count / batches.count_padded_tokens()
    padded_token_count = sum(
        len(dataset) * dataset.side_count * dataset.seq_len
        for dataset in batches.sources
        if isinstance(dataset, ExampleDataset)
    )
    return 1 - batches.token_count / padded_token_count
