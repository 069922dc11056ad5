"""Selects the sequences of each step, as a pure function of the data, the seed and the step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxllm.data.batching.shuffle import permute
from jaxllm.data.batching.windows import Window, WindowedDataset
from jaxllm.data.layouts.sequences import Batch, Indices, SequenceDataset
from jaxllm.data.layouts.stream import StreamDataset

# Of one source: the indices in the local batch that it fills, and its sequences for them.
_Selection = tuple[Indices, Indices]


class DataOffset(NamedTuple):
    """Where the current mixture and batch layout began: after `step` steps and `tokens` tokens."""

    step: int
    tokens: int
    shuffle_keys: Sequence[int]  # Each source's part of its shuffle seed.
    sample_offsets: Sequence[int]  # The number of sequences consumed from each source.
    windows: Sequence[Sequence[int] | None] = ()  # The `Window` of each windowed source.


@dataclass(frozen=True)
class Batches:
    """The batches of a run.

    Without `weights`, an epoch covers all sources together. With them, each source has its own
    epochs.
    """

    sources: Sequence[SequenceDataset]
    batch_size: int
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False
    weights: Sequence[float] | None = None
    offset: DataOffset | None = None

    @property
    def start_offset(self) -> DataOffset:
        source_count = len(self.sources)
        return self.offset or DataOffset(0, 0, list(range(source_count)), [0] * source_count)

    @property
    def sequence_count(self) -> int:
        return sum(len(source) for source in self.sources)

    @property
    def token_count(self) -> int:
        return sum(source.token_count for source in self.sources)

    @property
    def steps_per_epoch(self) -> int:
        return self._count_steps(self.sequence_count)

    def get_batch(self, step: int, local_indices: range | Indices | None = None) -> Batch:
        """Builds the batch of a step, or one host's part of it.

        Args:
            step: The step, counted from 1. Steps up to the start offset belong to another run, so
                they give the first batch of this one.
            local_indices: The indices in the global batch to build. The default is all.

        Returns:
            Arrays of shape [len(local_indices), ...]. An index without a sequence is all zeros.
        """
        step = max(step, self.start_offset.step + 1)
        if local_indices is None:
            local_indices = range(self.batch_size)
        batch_indices = np.asarray(local_indices, np.int64)
        select = self._select_weighted if self.weights else self._select_concatenated
        batch: Batch = {}
        for source_index, (output_indices, indices) in enumerate(select(step, batch_indices)):
            dataset = self._windows.get(source_index, self.sources[source_index])
            for name, array in dataset.take(indices).items():
                if name not in batch:
                    batch[name] = np.zeros((len(batch_indices), *array.shape[1:]), array.dtype)
                batch[name][output_indices] = array
        return batch

    def find_longest_step(self) -> int:
        """Returns a step whose batch has the maximum sequence length."""
        return 1

    def get_sample_offsets(self, steps: int) -> list[int]:
        """Counts the sequences consumed after `steps` steps.

        Returns:
            A count for each source. Unweighted sources all have the same total count.
        """
        start = self.start_offset
        if self.weights:
            counts = self._apportion_samples((steps - start.step) * self.batch_size)
            return [
                offset + count for offset, count in zip(start.sample_offsets, counts, strict=True)
            ]
        epoch, epoch_offset = self._locate_step(steps + 1)
        return [epoch * self.sequence_count + epoch_offset] * len(self.sources)

    def count_epochs(self, steps: int) -> list[float]:
        """Returns the fractional number of epochs of each source after `steps` steps."""
        if self.weights:
            offsets = self.get_sample_offsets(steps)
            return [
                offset / len(source) for offset, source in zip(offsets, self.sources, strict=True)
            ]
        epoch, epoch_offset = self._locate_step(steps + 1)
        samples_consumed = epoch * self._sequences_per_epoch + epoch_offset
        return [samples_consumed / self.sequence_count] * len(self.sources)

    def count_steps_for_epochs(self, epochs: float) -> int:
        start = self.start_offset
        start_epoch, epoch_offset = divmod(start.sample_offsets[0], self.sequence_count)
        remaining_steps = self._count_steps(self.sequence_count - epoch_offset)
        completed_steps = (start_epoch + 1) * self.steps_per_epoch - remaining_steps
        return start.step - completed_steps + math.ceil(round(epochs * self.steps_per_epoch, 6))

    def count_steps_for_tokens(self, tokens: int) -> int:
        start = self.start_offset
        remaining_tokens = tokens - start.tokens
        if self.weights:
            mean_lengths = [source.token_count / len(source) for source in self.sources]
            mean_length = np.average(mean_lengths, weights=self.weights)
            return start.step + math.ceil(remaining_tokens / (mean_length * self.batch_size))
        sequence_count = -(-remaining_tokens * self.sequence_count // self.token_count)
        epoch_count, remainder = divmod(sequence_count, self._sequences_per_epoch)
        remainder_steps = -(-remainder // self.batch_size)
        return start.step + epoch_count * self.steps_per_epoch + remainder_steps

    @cached_property
    def _windows(self) -> dict[int, WindowedDataset]:
        """The windowed sources by index. They take sample offsets instead of sequence indices."""
        datasets = {}
        for index, window in enumerate(self.start_offset.windows):
            source = self.sources[index]
            if window and isinstance(source, StreamDataset):
                shuffle_key = self.start_offset.shuffle_keys[index]
                datasets[index] = WindowedDataset(source, Window(*window), self.seed, shuffle_key)
        return datasets

    @property
    def _sequences_per_epoch(self) -> int:
        return min(self.sequence_count, self.steps_per_epoch * self.batch_size)

    def _count_steps(self, sequence_count: int) -> int:
        if self.drop_last:
            return sequence_count // self.batch_size
        return -(-sequence_count // self.batch_size)

    def _locate_step(self, step: int) -> tuple[int, int]:
        """Locates a step of unweighted sources. The start offset's epoch is completed first.

        Returns:
            The epoch, and the offset in it of the step's first sequence.
        """
        start = self.start_offset
        start_epoch, epoch_offset = divmod(start.sample_offsets[0], self.sequence_count)
        elapsed_steps = step - 1 - start.step
        first_epoch_steps = self._count_steps(self.sequence_count - epoch_offset)
        if elapsed_steps < first_epoch_steps:
            return start_epoch, epoch_offset + elapsed_steps * self.batch_size
        epoch_count, step_in_epoch = divmod(elapsed_steps - first_epoch_steps, self.steps_per_epoch)
        return start_epoch + 1 + epoch_count, step_in_epoch * self.batch_size

    def _select_concatenated(self, step: int, batch_indices: Indices) -> list[_Selection]:
        sequence_count = self.sequence_count
        epoch, epoch_offset = self._locate_step(step)
        offsets = epoch_offset + batch_indices
        has_sequence = (batch_indices < self.batch_size) & (offsets < sequence_count)
        output_indices = np.flatnonzero(has_sequence)
        if self._windows:
            stop = min(epoch_offset + self.batch_size, sequence_count)
            sample_offsets = epoch * sequence_count + np.arange(epoch_offset, stop)
            sample_offsets = self._windows[0].sort_by_lane(sample_offsets)
            return [(output_indices, sample_offsets[batch_indices[output_indices]])]
        indices = self._get_sequence_indices(offsets[output_indices], sequence_count, 0, epoch)
        selections = []
        for source in self.sources:
            in_source = (indices >= 0) & (indices < len(source))
            selections.append((output_indices[in_source], indices[in_source]))
            indices = indices - len(source)
        return selections

    def _select_weighted(self, step: int, batch_indices: Indices) -> list[_Selection]:
        starts = self.get_sample_offsets(step - 1)
        stops = self.get_sample_offsets(step)
        selections = []
        batch_start = 0
        for source_index, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            batch_stop = batch_start + stop - start
            in_source = (batch_indices >= batch_start) & (batch_indices < batch_stop)
            output_indices = np.flatnonzero(in_source)
            relative_indices = batch_indices[output_indices] - batch_start
            if source_index in self._windows:
                sample_offsets = self._windows[source_index].sort_by_lane(np.arange(start, stop))
                indices = sample_offsets[relative_indices]
            else:
                source_size = len(self.sources[source_index])
                epochs, indices = np.divmod(start + relative_indices, source_size)
                for epoch in np.unique(epochs).tolist():
                    in_epoch = epochs == epoch
                    indices[in_epoch] = self._get_sequence_indices(
                        indices[in_epoch], source_size, source_index, epoch
                    )
            selections.append((output_indices, indices))
            batch_start = batch_stop
        return selections

    def _apportion_samples(self, sample_count: int) -> list[int]:
        """Divides `sample_count` by weight: each source takes its fraction of what is left."""
        assert self.weights
        total_weight = sum(self.weights)
        integer_weights = [max(1, round(weight / total_weight * 10**12)) for weight in self.weights]
        counts = []
        for index, weight in enumerate(integer_weights):
            remaining_weight = sum(integer_weights[index:])
            count = (2 * sample_count * weight + remaining_weight) // (2 * remaining_weight)
            counts.append(count)
            sample_count -= count
        return counts

    def _get_sequence_indices(
        self, epoch_offsets: Indices, size: int, source_index: int, epoch: int
    ) -> Indices:
        if not self.shuffle:
            return epoch_offsets
        shuffle_key = self.start_offset.shuffle_keys[source_index]
        return permute(epoch_offsets, size, self.seed, shuffle_key, epoch)
