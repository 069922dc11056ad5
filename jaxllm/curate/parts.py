"""Stores the corpus as parts on disk, and shuffles keys between parts and buckets.

A part is a range of documents, and a bucket is a range of 64-bit keys. The shuffle groups equal
keys without loading all of them into one process. Every file is written atomically, so a task is
complete if its output file exists.
"""

import base64
import datetime
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxllm import storage
from jaxllm.curate.read import Document

# A document's id is its part's index in the high bits and its index in the part in these low bits.
INDEX_BITS = 32
_KEYS_PER_BUCKET = 1 << 21


def write_part(path: Path, documents: Sequence[Document]) -> None:
    """Writes an Arrow file with one column for each attribute of `Document`, in their order."""
    columns: dict[str, Sequence[str | bytes]] = {
        "text": [document.text for document in documents],
        "source": [document.source.encode(errors="backslashreplace") for document in documents],
        "fields": [
            encode_json(document.fields | {document.text_field: None}) for document in documents
        ],
        "field": [document.text_field for document in documents],
        "problem": [document.error for document in documents],
    }
    table = pa.table(
        {name: pa.array(values, pa.large_string()) for name, values in columns.items()}
    )
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with (
        storage.write_atomically(path) as temporary_path,
        pa.ipc.new_file(str(temporary_path), table.schema, options=options) as writer,
    ):
        writer.write(table)


def read_column(path: Path, attribute: str) -> pa.ChunkedArray:
    """Reads one attribute of `Document` for all documents of a part."""
    column_index = Document._fields.index(attribute)
    options = pa.ipc.IpcReadOptions(included_fields=[column_index], use_threads=False)
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_file(file, options=options).read_all()[0]


def _convert_to_string(value: Any) -> str:
    """Converts a Parquet value for which JSON has no type."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_convert_to_string)


def encode_json(value: Any) -> bytes:
    # `backslashreplace` writes a lone surrogate as a valid JSON escape.
    return _ENCODER.encode(value).encode(errors="backslashreplace")


def save_array(path: Path, array: np.ndarray) -> None:
    with storage.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, array)


def load_array(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r").view(np.ndarray)


def save_pairs(path: Path, keys: np.ndarray, values: np.ndarray) -> None:
    """Saves key-value pairs as an array [2, pairs], sorted by key."""
    order = np.argsort(keys)
    save_array(path, np.stack([keys[order].astype(np.uint64), values[order].astype(np.uint64)]))


def _load_pairs(path: Path, min_key: int, max_key: int) -> np.ndarray:
    """Returns the pairs [2, pairs] whose keys are in the inclusive range."""
    pairs = load_array(path)
    start = np.searchsorted(pairs[0], np.uint64(min_key))
    end = np.searchsorted(pairs[0], np.uint64(max_key), "right")
    return pairs[:, start:end].copy()


def plan_buckets(key_count: int) -> list[tuple[int, int]]:
    """Splits the 64-bit keys into inclusive ranges that each fit in the memory of one process."""
    bucket_count = 1 + key_count // _KEYS_PER_BUCKET
    boundaries = [(index << 64) // bucket_count for index in range(bucket_count + 1)]
    return [(start, end - 1) for start, end in itertools.pairwise(boundaries)]


def gather_bucket(paths: Iterable[Path], bucket: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Collects one bucket's keys from all parts. Keys that occur only once are dropped.

    Args:
        paths: For each part in order, a file of (key, document index) pairs.
        bucket: The inclusive range of keys.

    Returns:
        The keys and their document ids, sorted by key and then by id.
    """
    pairs_by_part = [_load_pairs(path, *bucket) for path in paths]
    for part_index, pairs in enumerate(pairs_by_part):
        pairs[1] += part_index << INDEX_BITS
    keys, document_ids = np.concatenate(pairs_by_part, axis=1)
    order = np.argsort(keys)
    keys = keys[order]
    document_ids = document_ids[order]
    is_repeated = np.zeros(len(keys), bool)
    is_repeated[1:] = keys[1:] == keys[:-1]
    is_repeated |= np.roll(is_repeated, -1)
    keys = keys[is_repeated]
    document_ids = document_ids[is_repeated]
    order = np.lexsort((document_ids, keys))
    return keys[order], document_ids[order]


def gather_part(paths: Iterable[Path], part_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Collects one part's values from all buckets.

    Args:
        paths: For each bucket, a file of (document id, value) pairs.
        part_index: The part to collect.

    Returns:
        The document indices within the part, and their values.
    """
    first_id = part_index << INDEX_BITS
    last_id = first_id + (1 << INDEX_BITS) - 1
    pairs_by_bucket = [_load_pairs(path, first_id, last_id) for path in paths]
    document_ids, values = np.concatenate(pairs_by_bucket, axis=1)
    return (document_ids - first_id).astype(np.intp), values
