"""The `stream` layout: concatenated documents, split into sequences of equal length."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm import storage
from jaxllm.data.layouts.sequences import Batch, Indices, build_segments
from jaxllm.data.prepare.holdout import Spans
from jaxllm.data.store.token_store import TokenStore
from jaxllm.text.tokenizer.tokenizer import Tokenizer


class TokenBuffer(NamedTuple):
    """A range of a token store in memory."""

    start: int
    tokens: NDArray
    is_document_start: NDArray[np.bool_]  # Whether each token begins a document.

    def read(self, start: int, stop: int) -> tuple[NDArray, NDArray[np.bool_]]:
        local_range = slice(start - self.start, stop - self.start)
        return self.tokens[local_range], self.is_document_start[local_range]


class StreamDataset:
    """Sequence i predicts `seq_len` tokens of the concatenated spans, from i * stride on.

    Each input is the token before its target. A document's first token is predicted from BOS. If
    the tokenizer has no BOS it is not predicted, as nothing of its own document precedes it.
    """

    def __init__(
        self, store: TokenStore, spans: Spans, tokenizer: Tokenizer, seq_len: int, stride: int
    ) -> None:
        self._store = store
        self._spans = spans
        self._tokenizer = tokenizer
        self._seq_len = seq_len
        self.stride = stride
        self.is_remote = storage.is_in_bucket(store.directory)
        self._span_offsets = np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])])
        self._stream_length = int(self._span_offsets[-1])
        stride_count = max(0, -(-(self._stream_length - seq_len) // stride))
        self._sequence_count = stride_count + 1 if self._stream_length else 0
        overlap_count = max(self._sequence_count - 1, 0)
        self.token_count = self._stream_length + overlap_count * (seq_len - stride)

    def __len__(self) -> int:
        return self._sequence_count

    def read_buffers(self, first_indices: Indices, sequence_count: int) -> list[TokenBuffer]:
        """Reads the tokens of `sequence_count` consecutive sequences from each first index on."""
        last_starts = (first_indices + sequence_count - 1) * self.stride
        stops = np.minimum(last_starts + self._seq_len, self._stream_length)
        stream_bounds = np.stack([first_indices * self.stride, stops - 1], 1)
        span_indices = self._span_offsets.searchsorted(stream_bounds, side="right") - 1
        store_bounds = (
            self._spans[span_indices, 0] + stream_bounds - self._span_offsets[span_indices]
        )
        # A range includes the input before its first target, and its stop is exclusive.
        ranges = np.maximum(store_bounds + np.array([-1, 1]), 0).tolist()
        results = self._store.read(ranges, self._tokenizer.eos_id)
        return [
            TokenBuffer(start, *arrays) for (start, _), arrays in zip(ranges, results, strict=True)
        ]

    def take(self, indices: Indices, buffers: Mapping[int, TokenBuffer] | None = None) -> Batch:
        """Builds a batch.

        Args:
            indices: [batch] sequence indices.
            buffers: The tokens of some sequences, by batch index. The others come from the store.

        Returns:
            Arrays of shape [batch, seq_len].
        """
        buffers = buffers or {}
        shape = (len(indices), self._seq_len)
        tokens = np.zeros(shape, np.int32)
        targets = np.zeros(shape, np.int32)
        is_segment_start = np.zeros(shape, bool)
        is_document_start = np.zeros(shape, bool)
        lengths = np.zeros(len(indices), np.int32)
        target_ranges = [
            (batch_index, start, stop)
            for batch_index, index in enumerate(indices.tolist())
            for start, stop in self._iter_store_ranges(index * self.stride)
        ]
        unbuffered_ranges = [
            (max(start - 1, 0), stop)
            for batch_index, start, stop in target_ranges
            if batch_index not in buffers
        ]
        store_results = iter(self._store.read(unbuffered_ranges, self._tokenizer.eos_id))
        for batch_index, start, stop in target_ranges:
            if batch_index in buffers:
                token_ids, start_mask = buffers[batch_index].read(max(start - 1, 0), stop)
            else:
                token_ids, start_mask = next(store_results)
            target_count = stop - start
            offset = int(lengths[batch_index])
            end = offset + target_count
            lengths[batch_index] = end
            targets[batch_index, offset:end] = token_ids[-target_count:]
            tokens[batch_index, end - len(token_ids) + 1 : end] = token_ids[:-1]
            is_document_start[batch_index, offset:end] = start_mask[-target_count:]
            is_segment_start[batch_index, offset] = True
        if not 0 <= targets.min(initial=0) <= targets.max(initial=0) < self._tokenizer.vocab_size:
            raise self._store.make_invalid_token_error()

        loss_mask = np.arange(self._seq_len) < lengths[:, None]
        if self._tokenizer.bos_id is None:
            tokens[is_document_start] = self._tokenizer.eos_id
            loss_mask &= ~is_document_start
            is_segment_start[:, 1:] |= is_document_start[:, :-1]
        else:
            tokens[is_document_start] = self._tokenizer.bos_id
            is_segment_start |= is_document_start
        return {
            "tokens": tokens,
            "targets": targets,
            "weights": loss_mask.astype(np.float32),
            **build_segments(is_segment_start, lengths),
        }

    def _iter_store_ranges(self, position: int) -> Iterator[tuple[int, int]]:
        """Yields the (start, stop) in the store of each part of the sequence at `position`."""
        end = min(position + self._seq_len, self._stream_length)
        span_index = int(self._span_offsets.searchsorted(position, side="right")) - 1
        while position < end:
            start = int(self._spans[span_index, 0] + position - self._span_offsets[span_index])
            token_count = min(end, int(self._span_offsets[span_index + 1])) - position
            yield start, start + token_count
            position += token_count
            span_index += 1
