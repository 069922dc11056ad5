"""The order of a large source, in which a host reads only its own, long contiguous ranges.

The source is divided into equal *partitions*. A *window* takes one *range* of consecutive
sequences from each, so that it is representative of the source however that is sorted. The ranges
are assigned at random to *lanes*, one for each of the source's sequences in a batch, and each lane
shuffles the sequences of its ranges. Resumed runs depend on this order, so it must never change.
"""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jaxllm.data.batching.shuffle import permute
from jaxllm.data.layouts.sequences import Batch, Indices, SequenceDataset
from jaxllm.data.layouts.stream import StreamDataset, TokenBuffer
from jaxllm.text.hashing import scramble

MIN_WINDOWED_TOKENS = 1 << 30  # A smaller source is shuffled sequence by sequence.
MAX_RANGE_TOKENS = 1 << 17  # The maximum size of a range.
_MIN_WINDOWS_PER_EPOCH = 80  # A host buffers two, which is then under 5% of the store.
_TARGET_RANGES_PER_WINDOW = 1024
_WindowKey = tuple[int, int]  # An epoch, and the index of a window in it.
# For each lane, the pending buffers by the index of their range in the window.
_LaneBuffers = dict[int, Future[dict[int, TokenBuffer]]]


class Window(NamedTuple):
    lane_count: int
    ranges_per_lane: int  # The number of ranges in a lane.
    range_length: int  # The number of sequences in a range.


def choose_window(source: SequenceDataset, sequences_per_step: float) -> Window | None:
    """Chooses the window shape of a source.

    Args:
        source: The dataset to read.
        sequences_per_step: The mean number of its sequences in a batch.

    Returns:
        The shape, or None if the source is to be shuffled sequence by sequence.
    """
    if not isinstance(source, StreamDataset) or len(source) * source.stride < MIN_WINDOWED_TOKENS:
        return None
    lane_count = max(round(sequences_per_step), 1)
    capacity = len(source) // _MIN_WINDOWS_PER_EPOCH
    if capacity < lane_count:
        return None
    # More ranges mix better, so they shrink to a quarter of their size before they become fewer.
    min_range_length = -(-(MAX_RANGE_TOKENS // 4) // source.stride)
    max_range_length = -(-MAX_RANGE_TOKENS // source.stride)
    range_count = min(_TARGET_RANGES_PER_WINDOW, capacity // min_range_length)
    ranges_per_lane = max(range_count // lane_count, 1)
    range_length = min(max_range_length, capacity // (lane_count * ranges_per_lane))
    return Window(lane_count, ranges_per_lane, range_length)


class WindowedDataset:
    """Reads the sequences of a source by sample offset, which counts on through all epochs."""

    def __init__(self, source: StreamDataset, window: Window, *seeds: int) -> None:
        self._source = source
        self._seeds = seeds
        self._lane_count, self._ranges_per_lane, self._range_length = window
        self._partition_count = self._lane_count * self._ranges_per_lane
        self._window_size = self._partition_count * self._range_length
        # A last window has the remainder of each partition. It is followed by the extra sequence
        # of each partition that is one longer than the others.
        partition_size, self._extra_count = divmod(len(source), self._partition_count)
        self._full_window_count, self._last_range_length = divmod(
            partition_size, self._range_length
        )
        self._buffers: dict[_WindowKey, _LaneBuffers] = {}
        self._executor = ThreadPoolExecutor(1)
        self._lock = threading.Lock()

    def sort_by_lane(self, sample_offsets: Indices) -> Indices:
        """Sorts a step's offsets so that a lane stays on the same host from step to step."""
        lanes = sample_offsets % len(self._source) % self._lane_count
        return sample_offsets[np.argsort(lanes, kind="stable")]

    def take(self, sample_offsets: Indices) -> Batch:
        sequence_indices = np.empty_like(sample_offsets)
        buffers: dict[int, TokenBuffer] = {}
        epochs, epoch_offsets = np.divmod(sample_offsets, len(self._source))
        window_indices, window_offsets = np.divmod(epoch_offsets, self._window_size)
        for key in sorted({*zip(epochs.tolist(), window_indices.tolist(), strict=True)}):
            epoch, window_index = key
            output_indices = np.flatnonzero((epochs == epoch) & (window_indices == window_index))
            regular_count = self._partition_count * self._get_range_length(key)
            extra_offsets = window_offsets[output_indices] - regular_count
            is_extra = extra_offsets >= 0
            if is_extra.any():
                extra_indices = self._locate_extra_sequences(key, extra_offsets[is_extra])
                sequence_indices[output_indices[is_extra]] = extra_indices
            output_indices = output_indices[~is_extra]
            if not len(output_indices):
                continue
            lanes, range_indices, range_offsets = self._locate_in_ranges(
                key, window_offsets[output_indices]
            )
            range_starts = self._get_range_starts(key, range_indices)
            sequence_indices[output_indices] = range_starts + range_offsets
            if self._source.is_remote:
                futures = self._prefetch_lanes(key, set(lanes.tolist()))
                for output_index, lane, range_index in zip(
                    output_indices.tolist(), lanes.tolist(), range_indices.tolist(), strict=True
                ):
                    buffers[output_index] = futures[lane].result()[range_index]
        return self._source.take(sequence_indices, buffers)

    def _locate_extra_sequences(self, key: _WindowKey, extra_offsets: Indices) -> Indices:
        """Returns the index of the last sequence of randomly ordered longer partitions."""
        ranks = permute(extra_offsets, self._extra_count, *self._seeds, *key) + 1
        next_partitions = -(-ranks * self._partition_count // self._extra_count)
        return next_partitions * len(self._source) // self._partition_count - 1

    def _locate_in_ranges(
        self, key: _WindowKey, window_offsets: Indices
    ) -> tuple[Indices, Indices, Indices]:
        """Shuffles offsets within their lanes.

        Returns:
            For each offset: its lane, the index of its range in the window, and its offset there.
        """
        range_length = self._get_range_length(key)
        lane_size = self._ranges_per_lane * range_length
        lane_offsets, lanes = np.divmod(window_offsets, self._lane_count)
        lane_offsets = permute(lane_offsets, lane_size, *self._seeds, *key, 0)
        lane_offsets = (lane_offsets + self._compute_shifts(key, lanes, lane_size)) % lane_size
        ranges_in_lane, range_offsets = np.divmod(lane_offsets, range_length)
        return lanes, lanes * self._ranges_per_lane + ranges_in_lane, range_offsets

    def _get_range_length(self, key: _WindowKey) -> int:
        _, window_index = key
        if window_index < self._full_window_count:
            return self._range_length
        return self._last_range_length

    def _compute_shifts(self, seeds: tuple[int, ...], indices: Indices, modulus: int) -> Indices:
        salt = permute(np.zeros(1, np.int64), 1 << 60, *self._seeds, *seeds)
        hashes = scramble((indices + salt).astype(np.uint64))
        return (hashes % np.uint64(modulus)).astype(np.int64)

    def _get_range_starts(self, key: _WindowKey, range_indices: Indices) -> Indices:
        """Returns the index of the first sequence of each of these ranges of a window."""
        epoch, window_index = key
        window_count = self._full_window_count
        partitions = permute(range_indices, self._partition_count, *self._seeds, *key, 1)
        positions = np.full_like(range_indices, window_index)
        if window_index < window_count:
            shifts = self._compute_shifts((epoch,), partitions, window_count)
            positions = permute((positions + shifts) % window_count, window_count, *self._seeds)
        partition_starts = partitions * len(self._source) // self._partition_count
        return partition_starts + positions * self._range_length

    def _prefetch_lanes(self, key: _WindowKey, lanes: set[int]) -> _LaneBuffers:
        """Starts reading these lanes of this window and the next, and evicts other windows."""
        epoch, window_index = key
        window_count = self._full_window_count + bool(self._last_range_length)
        next_key = (epoch, window_index + 1) if window_index + 1 < window_count else (epoch + 1, 0)
        with self._lock:
            self._buffers = {window: self._buffers.get(window, {}) for window in (key, next_key)}
            for window, futures in self._buffers.items():
                missing_lanes = sorted(lane for lane in lanes if _needs_read(futures.get(lane)))
                if missing_lanes:
                    future = self._executor.submit(self._read_lanes, window, missing_lanes)
                    futures |= dict.fromkeys(missing_lanes, future)
            return self._buffers[key]

    def _read_lanes(self, key: _WindowKey, lanes: list[int]) -> dict[int, TokenBuffer]:
        lane_starts = np.array(lanes)[:, None] * self._ranges_per_lane
        range_indices = (lane_starts + np.arange(self._ranges_per_lane)).ravel()
        range_starts = self._get_range_starts(key, range_indices)
        buffers = self._source.read_buffers(range_starts, self._get_range_length(key))
        return dict(zip(range_indices.tolist(), buffers, strict=True))


def _needs_read(future: Future | None) -> bool:
    return future is None or (future.done() and future.exception() is not None)
