"""The token store: concatenated EOS-terminated documents, in shards on a disk or in a bucket.

A shard is five flat little-endian files:

    .tokens  the token ids
    .opens   a bit for each token, set where a document begins
    .starts  for each document, its int64 offset in the shard
    .hashes  for each document, the uint64 hash of its tokens
    .sums    a checksum for each block

`store.json` is written last. It lists the shards, with checksums of their last three files.
"""

import bisect
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm import storage
from jaxllm.console import log_warning
from jaxllm.data.store import checksums
from jaxllm.data.store.cache import INDEX_FILE, CacheLease, try_write_text
from jaxllm.data.store.shard_reader import ShardChecksumError, ShardRange, ShardReader
from jaxllm.errors import TrainingError, UserError
from jaxllm.storage import AnyPath

# A larger store in a bucket is not listed, so a missing file is detected when it is read.
_MAX_LISTED_SHARDS = 400
_SHARDS_PER_TABLE_READ = 8


def open_store(directory: AnyPath, is_verified: bool = False) -> "TokenStore | None":
    """Opens a store, and invalidates the shards whose files have the wrong size.

    Args:
        directory: The store's directory.
        is_verified: Whether to skip the check, as another host has just opened the store.

    Returns:
        The store, or None if it is missing or has to be rebuilt.
    """
    lease = CacheLease(directory)
    index = storage.read_json_or_none(directory / INDEX_FILE)
    if not index:
        return None
    if is_verified or (
        storage.is_in_bucket(directory) and len(index["shards"]) > _MAX_LISTED_SHARDS
    ):
        return TokenStore(directory, index, lease)
    dtype = np.dtype(index["dtype"])
    file_sizes = storage.list_file_sizes(directory)
    is_store_intact = True
    has_legacy_shards = False
    for shard in index["shards"]:
        is_intact = checksums.has_expected_sizes(shard, dtype, file_sizes)
        if is_intact and "checks" not in shard and isinstance(directory, Path):
            has_legacy_shards = True
            is_intact = _migrate_legacy_shard(directory, shard, dtype)
        if not is_intact:
            log_warning(f"The token store {directory} is corrupt in shard {shard['name']}.")
            _invalidate_shard(directory, shard["name"])
            is_store_intact = False
    if not is_store_intact:
        return None
    if has_legacy_shards:
        try_write_text(directory / INDEX_FILE, json.dumps(index))
    return TokenStore(directory, index, lease)


def _migrate_legacy_shard(directory: Path, shard: dict[str, Any], dtype: np.dtype) -> bool:
    """Adds block checksums to a shard without them. Returns whether the shard is intact."""
    tables = checksums.verify_legacy_shard(directory, shard["name"], dtype)
    if tables is None:
        return False
    with suppress(OSError):  # The cache may be read-only.
        with storage.write_atomically(directory / f"{shard['name']}.sums") as scratch:
            scratch.write_bytes(tables["sums"].data)
        shard["checks"] = {
            name: checksums.compute_digest(tables[name]) for name in checksums.TABLES
        }
    return True


def _invalidate_shard(directory: AnyPath, shard_name: str) -> None:
    """Marks the store as incomplete, so that the next build redoes only this shard's part."""
    part_name = shard_name.partition("-")[0]
    with suppress(OSError):
        (directory / f"{part_name}.json").unlink(missing_ok=True)
        (directory / INDEX_FILE).unlink(missing_ok=True)


class TokenStore:
    def __init__(self, directory: AnyPath, index: dict[str, Any], lease: CacheLease) -> None:
        shards = index["shards"]
        self.directory = directory
        self.skipped: dict[str, int] = index["skipped"]
        self.document_count: int = sum(shard["documents"] for shard in shards)
        self.checksum = storage.compute_fingerprint(index["checksum"])
        self.rebuild: Callable[[], TokenStore] | None = None  # Set if the input files are known.
        self._shard_offsets = [0, *itertools.accumulate(shard["tokens"] for shard in shards)]
        self._reader = ShardReader(directory, index, lease)
        self._repair_lock = threading.Lock()
        lease.renew()

    def __len__(self) -> int:
        return self._shard_offsets[-1]

    def make_invalid_token_error(self) -> UserError:
        return UserError(
            f"The token store {self.directory} is corrupt: it contains an id that is not in the "
            "vocabulary. Delete that directory to have it rebuilt."
        )

    def read(
        self, ranges: Sequence[tuple[int, int]], eos_id: int | None = None
    ) -> list[tuple[NDArray, NDArray[np.bool_]]]:
        """Reads and verifies token ranges. Requests to a bucket are concurrent.

        Args:
            ranges: (start, stop) offsets in the store.
            eos_id: The token that ends each document. It shows where documents begin, which saves
                half of the requests to a bucket.

        Returns:
            For each range, its tokens and whether each of them begins a document.
        """
        groups = [list(self._split_at_shards(start, stop)) for start, stop in ranges]
        shard_ranges = list(itertools.chain.from_iterable(groups))
        arrays = iter(
            self._read_with_repair(partial(self._reader.read_ranges, shard_ranges, eos_id))
        )
        results = []
        for group in groups:
            parts = [next(arrays) for _ in group]
            if len(parts) == 1:
                tokens, is_document_start = parts[0]
            else:
                tokens, is_document_start = map(np.concatenate, zip(*parts, strict=True))
            results.append((tokens, is_document_start.view(bool)))
        return results

    def _read_with_repair[T](self, read: Callable[[], T]) -> T:
        """After a checksum error, retries `read` in case it was transient, and then rebuilds."""
        with suppress(ShardChecksumError):
            return read()
        with self._repair_lock:
            rebuilt_shards = set()
            while True:
                self._reader.close_files()
                try:
                    return read()
                except ShardChecksumError as error:
                    shard_name = str(error)
                _invalidate_shard(self.directory, shard_name)
                reason = f"The token store {self.directory} is corrupt in shard {shard_name}"
                if self.rebuild is None or shard_name in rebuilt_shards:
                    raise TrainingError(
                        f"{reason}. Run the same command again to rebuild that part and resume."
                    )
                log_warning(f"{reason}. Rebuilding that part.")
                rebuilt_shards.add(shard_name)
                if self.rebuild().checksum != self.checksum:
                    _invalidate_shard(self.directory, shard_name)
                    raise TrainingError(
                        f"{reason}, and its files have changed since. Restore them, and run again."
                    )

    def read_tokens(self, start: int, stop: int) -> NDArray:
        [(tokens, _)] = self.read([(start, stop)])
        return tokens

    def read_document_starts(self, start: int, stop: int) -> NDArray[np.int64]:
        """Returns the offsets, relative to `start`, of the documents that begin in the range."""
        [(_, is_document_start)] = self.read([(start, stop)])
        return np.flatnonzero(is_document_start)

    def iter_document_tables(
        self,
    ) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.uint64]]]:
        """Yields the starts, lengths and hashes of the documents of each shard."""
        shard_count = len(self._shard_offsets) - 1
        for shard_indices in itertools.batched(range(shard_count), _SHARDS_PER_TABLE_READ):
            requests = list(itertools.product(shard_indices, ("starts", "hashes")))
            tables = iter(self._read_with_repair(partial(self._reader.read_tables, requests)))
            for shard_index in shard_indices:
                starts = next(tables) + self._shard_offsets[shard_index]
                hashes = next(tables)
                yield starts, np.diff(starts, append=self._shard_offsets[shard_index + 1]), hashes

    def read_document_table(self) -> list[NDArray]:
        """Returns the starts, lengths and hashes of all documents."""
        return [np.concatenate(column) for column in zip(*self.iter_document_tables(), strict=True)]

    def _split_at_shards(self, start: int, stop: int) -> Iterator[ShardRange]:
        offsets = self._shard_offsets
        index = bisect.bisect_right(offsets, start) - 1
        while (offset := offsets[index]) < stop:
            yield index, max(start - offset, 0), min(stop, offsets[index + 1]) - offset
            index += 1
