"""The batch format of all objectives, and the interface of a layout."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

# NumPy arrays on the host and JAX arrays in a step. Every batch has these, each [batch, seq]:
#   tokens     the inputs
#   targets    the token to predict at each position
#   weights    the loss weight of each prediction; 0 on padding
#   segments   the document's number within its sequence, from 1; 0 on padding
#   positions  the position within the segment
Batch = dict[str, Any]
Indices = NDArray[np.int64]


class SequenceDataset(Protocol):
    """Sequences with random access."""

    token_count: int  # Of all sequences, without padding.

    def __len__(self) -> int: ...

    def take(self, indices: Indices, /) -> Batch: ...


def build_segments(is_segment_start: NDArray[np.bool_], lengths: NDArray[np.int32]) -> Batch:
    """Numbers the segments of each sequence and the positions in them.

    Args:
        is_segment_start: [batch, seq] whether a segment begins at each position.
        lengths: [batch] the length of each sequence without padding.

    Returns:
        The "segments" and "positions" arrays of a batch.
    """
    offsets = np.arange(is_segment_start.shape[1], dtype=np.int32)
    non_padding_mask = offsets < lengths[:, None]
    segment_starts = np.maximum.accumulate(is_segment_start * offsets, axis=1)
    return {
        "segments": np.cumsum(is_segment_start, axis=1, dtype=np.int32) * non_padding_mask,
        "positions": (offsets - segment_starts) * non_padding_mask,
    }


def count_max_segments(segments: NDArray[np.int32]) -> int:
    """Returns the maximum number of segments in a sequence. Padding counts as one."""
    is_boundary = segments[..., 1:] != segments[..., :-1]
    return int(is_boundary.sum(-1).max()) + 1
