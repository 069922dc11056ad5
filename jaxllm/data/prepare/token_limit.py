"""`data.max_tokens`: which files of a source are read, and how many tokens each contributes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxllm.config import Config
from jaxllm.console import log_warning
from jaxllm.data.prepare.chunks import Chunk, Cursor
from jaxllm.text.files.listing import File

_SAMPLE_LOCATION_COUNT = 64  # The number of locations in a source that tokens are taken from.
_MAX_BYTES_PER_TOKEN = 64
_TYPICAL_BYTES_PER_TOKEN = 4
_MIN_WARNING_BYTES = 1 << 24  # Less is tokenized in seconds.
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


def subsample_files(files: list[File], max_tokens: int | None) -> list[File]:
    """Returns enough evenly spaced files for `max_tokens`. The others are never opened."""
    if not max_tokens:
        return files
    size_ratio = sum(file.size for file in files) // (_MAX_BYTES_PER_TOKEN * max_tokens)
    stride = min(size_ratio, len(files) // _SAMPLE_LOCATION_COUNT)
    return files[stride // 2 :: stride] if stride else files


def split_into_parts(
    files: Sequence[File], max_tokens: int, min_part_tokens: int
) -> tuple[list[list[File]], list[int]]:
    """Groups adjacent files into parts.

    Returns:
        The files of each part, in a low-discrepancy order so that any prefix is spread over the
        part, and each part's token quota, in proportion to its size.
    """
    location_count = min(max_tokens // min_part_tokens, _SAMPLE_LOCATION_COUNT)
    part_count = min(len(files), max(location_count, max_tokens >> 25, 1))
    boundaries = [len(files) * index // part_count for index in range(part_count + 1)]
    parts = []
    for start, stop in itertools.pairwise(boundaries):
        order = sorted(range(start, stop), key=lambda index: index * _INVERSE_GOLDEN_RATIO % 1)
        parts.append([files[index] for index in order])
    weights = [sum(file.size for file in part) + 1 for part in parts]
    return parts, split_proportionally(max_tokens, weights)


def split_proportionally(total: int, weights: Sequence[int]) -> list[int]:
    cumulative_weights = itertools.accumulate(weights, initial=0)
    boundaries = [total * weight // sum(weights) for weight in cumulative_weights]
    return [stop - start for start, stop in itertools.pairwise(boundaries)]


def truncate_chunk(chunk: Chunk, capacity: int, eos_id: int | None, in_document: bool) -> Chunk:
    """Returns at most `capacity` tokens of `chunk`, ending at a document boundary.

    Args:
        chunk: The chunk that reaches the token limit.
        capacity: The remaining number of tokens.
        eos_id: Terminates a truncated text. None for examples, which are never truncated and are
            taken in even numbers so that pairs stay together.
        in_document: Whether the chunk's first document began in an earlier chunk.
    """
    document_count = int(chunk.ends.searchsorted(capacity, side="right"))
    if eos_id is None:
        document_count -= document_count % 2
    ends = chunk.ends[:document_count]
    last_end = int(ends[-1]) if document_count else 0
    min_length = 1 if in_document and not document_count else 2
    if eos_id is None or capacity - last_end < min_length:
        return chunk._replace(tokens=chunk.tokens[:last_end], ends=ends)

    def get_cursor(index: int) -> Cursor | None:
        return chunk.get_cursor(index) if index < document_count else None

    tokens = np.append(chunk.tokens[: capacity - 1], chunk.tokens.dtype.type(eos_id))
    return Chunk(tokens, np.append(ends, capacity), get_cursor)


def get_warning_threshold_bytes(config: Config) -> float:
    """Returns the size of text that is slow to tokenize and ten times what the run reads."""
    train = config.train
    tokens_per_step = 1 << 19
    if train.batch_size:
        tokens_per_step = train.batch_size * (config.data.seq_len or 4096)
    token_count = train.tokens or (train.steps or 0) * tokens_per_step
    if not token_count or config.data.max_tokens:
        return math.inf
    return max(10 * _TYPICAL_BYTES_PER_TOKEN * token_count, _MIN_WARNING_BYTES)


def warn_of_excess_data(source_name: str, size_bytes: float) -> None:
    log_warning(
        f"{source_name} has about {size_bytes / _TYPICAL_BYTES_PER_TOKEN:,.0f} tokens or more, "
        "over ten times what this run reads, and all of it is tokenized first. "
        "To start sooner, set data.max_tokens."
    )
