"""Decontamination: finds documents that share an n-gram with an evaluation set."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm import storage
from jaxllm.config import DataConfig
from jaxllm.config.curate import OverlapConfig
from jaxllm.curate.words import Words, iter_batches
from jaxllm.errors import UserError
from jaxllm.text.files.listing import File
from jaxllm.text.records.reader import read_records

_MIN_ITEM_WORDS = 8  # a shorter item, such as "all of the above", occurs by chance
_FILTER_BITS = 26


def write_index(
    path: Path, files: list[File], config: OverlapConfig, data_config: DataConfig
) -> None:
    """Writes the n-gram hashes of the evaluation sets to `path`.

    Raises:
        UserError: A file has no text long enough to match, or no record has one of `config.fields`.
    """
    hashes_by_file = []
    ngram_sizes = {float(config.words)}
    missing_fields = set(config.fields or ())
    for file in files:
        items: list[str] = []
        for record in read_records(file, data_config, Counter()):
            items += _iter_strings(record.value, config.fields)
            if isinstance(record.value, dict):
                missing_fields.difference_update(record.value)
        hashes, short_item_sizes = _hash_items(items, config.words)
        if not len(hashes):
            location = f" in overlap.fields {config.fields}" if config.fields else ""
            raise UserError(
                f"{file.name} contains no text of {_MIN_ITEM_WORDS} words or more{location}, "
                "so no document could match it."
            )
        hashes_by_file.append(hashes)
        ngram_sizes |= short_item_sizes
    if missing_fields:
        raise UserError(
            f"overlap.fields: no record of overlap.files has a field {min(missing_fields)!r}. "
            "Check its spelling."
        )
    unique_hashes, first_indices = np.unique(np.concatenate(hashes_by_file), return_index=True)
    file_indices = np.repeat(np.arange(len(files)), [len(hashes) for hashes in hashes_by_file])
    with storage.write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        np.savez(
            stream,
            hashes=unique_hashes,
            owners=file_indices[first_indices],
            sizes=sorted(ngram_sizes),
            names=[file.name for file in files],
        )


def _hash_items(items: list[str], ngram_size: int) -> tuple[np.ndarray, set[float]]:
    """Hashes the n-grams of evaluation items. An item shorter than an n-gram is hashed entirely.

    Returns:
        The hashes, and the lengths in words of the shorter items.
    """
    hashes = [np.zeros(0, np.uint64)]
    short_item_sizes: set[float] = set()
    for batch in iter_batches(items):
        words = Words(items[batch])
        _, _, ngram_hashes = words.hash_ngrams(ngram_size)
        hashes.append(ngram_hashes)
        offsets = words.word_offsets
        sizes = np.diff(words.half_word_offsets[offsets]) / 2
        short_items = np.flatnonzero((sizes >= _MIN_ITEM_WORDS) & (sizes < ngram_size))
        hashes.append(words.rolling_hash.hash_spans(offsets[short_items], offsets[short_items + 1]))
        short_item_sizes.update(sizes[short_items].tolist())
    return np.concatenate(hashes), short_item_sizes


def _iter_strings(value: Any, fields: list[str] | None = None) -> Iterator[str]:
    if isinstance(value, str):
        yield value.encode(errors="replace").decode()
    elif isinstance(value, Iterator):  # a plain-text file
        yield "".join(value)
    elif isinstance(value, dict):
        for name, item in value.items():
            if fields is None or name in fields:
                yield from _iter_strings(item)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_strings(item)


class OverlapIndex:
    """The index that `write_index` wrote."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as index:
            self._hashes = index["hashes"]
            self._file_indices = index["owners"]
            self._ngram_sizes = index["sizes"].tolist()
            self._file_names = index["names"].tolist()
        # A Bloom filter with one hash function avoids the binary search for most n-grams.
        self._filter = np.zeros(1 << _FILTER_BITS, bool)
        self._filter[self._hashes >> (64 - _FILTER_BITS)] = True

    def find_overlaps(self, words: Words) -> dict[int, tuple[str, str]]:
        """Looks up the n-grams of a batch of texts.

        Returns:
            By the index of each text with a match, the evaluation file and the matching text.
        """
        overlaps: dict[int, tuple[str, str]] = {}
        for size in reversed(self._ngram_sizes):
            starts, ends, hashes = words.hash_ngrams(size)
            filter_indices = (hashes >> (64 - _FILTER_BITS)).view(np.int64)
            candidates = np.flatnonzero(self._filter[filter_indices])
            hash_indices = np.searchsorted(self._hashes, hashes[candidates]) % len(self._hashes)
            is_match = self._hashes[hash_indices] == hashes[candidates]
            match_starts = starts[candidates[is_match]]
            match_ends = ends[candidates[is_match]]
            file_indices = self._file_indices[hash_indices[is_match]]
            first_matches = np.unique(words.text_indices[match_starts], return_index=True)
            for text_index, match_index in zip(*first_matches, strict=True):
                offset = words.character_offsets[text_index]
                start = words.starts[match_starts[match_index]] - offset
                end = words.ends[match_ends[match_index] - 1] - offset
                file_name = self._file_names[file_indices[match_index]]
                overlaps.setdefault(
                    int(text_index), (file_name, words.texts[text_index][start:end])
                )
        return overlaps
