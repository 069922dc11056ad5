"""Reads ranges of a token store's shards, and verifies them against their checksums."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from jaxllm import storage
from jaxllm.data.store import checksums
from jaxllm.data.store.cache import CacheLease
from jaxllm.errors import TrainingError
from jaxllm.storage import AnyPath

_MAX_CONCURRENT_REQUESTS = 128
ShardRange = tuple[int, int, int]  # Shard index, first token, stop.
_FileSlice = tuple[int, str, int, int]  # Shard index, file extension, first element, stop.
_ByteRange = tuple[str, int, int]  # Object path, first byte, stop.
_Blocks = tuple[NDArray, NDArray]  # Tokens, and their packed document-start bits.


class ShardChecksumError(Exception):
    """A shard is corrupt, truncated or missing. The message is its name."""


class ShardReader:
    def __init__(self, directory: AnyPath, index: dict[str, Any], lease: CacheLease) -> None:
        self._directory = directory
        self._lease = lease
        self._shards = index["shards"]
        self._dtypes = {
            "tokens": np.dtype(index["dtype"]),
            "opens": np.dtype("u1"),
            **checksums.TABLES,
        }
        self._map_file = lru_cache(maxsize=256)(_map_file)  # Each map holds a file descriptor.
        self._block_checksums: dict[int, NDArray] = {}

    def close_files(self) -> None:
        self._map_file.cache_clear()

    def read_ranges(
        self, ranges: list[ShardRange], eos_id: int | None
    ) -> list[tuple[NDArray, NDArray]]:
        """Reads and verifies the blocks that contain `ranges`, each run of blocks once.

        Returns:
            For each range, the tokens and a uint8 array that is 1 where a document begins.

        Raises:
            ShardChecksumError: A block or its checksum table is corrupt.
        """
        self._load_block_checksums({shard_index for shard_index, _, _ in ranges})
        block_size = checksums.BLOCK_TOKENS
        aligned_ranges = [
            (shard_index, start // block_size * block_size, -(-stop // block_size) * block_size)
            for shard_index, start, stop in ranges
        ]
        blocks: dict[ShardRange, _Blocks] = {}
        if storage.is_in_bucket(self._directory):
            aligned_ranges = _merge_ranges(aligned_ranges)
            if eos_id is not None:
                blocks = self._read_blocks_using_eos(aligned_ranges, eos_id)
        blocks |= self._read_blocks([key for key in aligned_ranges if key not in blocks])
        results = []
        for (_, start, stop), aligned_range in zip(ranges, aligned_ranges, strict=True):
            tokens, start_bits = blocks[aligned_range]
            local_start = start - aligned_range[1]
            local_stop = stop - aligned_range[1]
            bits = np.unpackbits(start_bits[local_start // 8 : -(-local_stop // 8)])
            results.append(
                (tokens[local_start:local_stop], bits[local_start % 8 :][: stop - start])
            )
        return results

    def read_tables(self, requests: list[tuple[int, str]]) -> list[NDArray]:
        """Reads and verifies the complete table of each (shard index, file extension)."""
        slices = []
        for shard_index, extension in requests:
            shard = self._shards[shard_index]
            is_per_block = extension == "sums"
            length = checksums.count_blocks(shard["tokens"]) if is_per_block else shard["documents"]
            slices.append((shard_index, extension, 0, length))
        tables = [np.array(table) for table in self._read_slices(slices)]
        for (shard_index, extension), table in zip(requests, tables, strict=True):
            shard = self._shards[shard_index]
            if "checks" in shard and checksums.compute_digest(table) != shard["checks"][extension]:
                raise ShardChecksumError(shard["name"])
        return tables

    def _load_block_checksums(self, shard_indices: set[int]) -> None:
        missing_indices = [
            index
            for index in shard_indices
            if index not in self._block_checksums and "checks" in self._shards[index]
        ]
        if missing_indices:
            tables = self.read_tables([(index, "sums") for index in missing_indices])
            self._block_checksums.update(zip(missing_indices, tables, strict=True))

    def _read_blocks(self, aligned_ranges: list[ShardRange]) -> dict[ShardRange, _Blocks]:
        unique_ranges = dict.fromkeys(aligned_ranges)
        slices: list[_FileSlice] = []
        for shard_index, start, stop in unique_ranges:
            stop = min(stop, self._shards[shard_index]["tokens"])
            slices.append((shard_index, "tokens", start, stop))
            slices.append((shard_index, "opens", start // 8, -(-stop // 8)))
        arrays = self._read_slices(slices)
        blocks = {}
        for key, tokens, start_bits in zip(unique_ranges, arrays[::2], arrays[1::2], strict=True):
            if not self._is_intact(key, tokens, start_bits):
                raise ShardChecksumError(self._shards[key[0]]["name"])
            blocks[key] = (tokens, start_bits)
        return blocks

    def _read_blocks_using_eos(
        self, aligned_ranges: list[ShardRange], eos_id: int
    ) -> dict[ShardRange, _Blocks]:
        """Reads only the tokens, and infers that a document begins after each EOS.

        Returns:
            The blocks of those ranges whose checksums confirm the inference.
        """
        keys = [key for key in dict.fromkeys(aligned_ranges) if key[0] in self._block_checksums]
        slices = [
            (index, "tokens", max(start - 1, 0), min(stop, self._shards[index]["tokens"]))
            for index, start, stop in keys
        ]
        blocks = {}
        for key, tokens in zip(keys, self._read_slices(slices), strict=True):
            _, start, _ = key
            is_document_start = tokens[:-1] == eos_id
            if start:
                tokens = tokens[1:]
            else:
                is_document_start = np.append(True, is_document_start)
            start_bits = np.packbits(is_document_start)
            if self._is_intact(key, tokens, start_bits):
                blocks[key] = (tokens, start_bits)
        return blocks

    def _is_intact(self, aligned_range: ShardRange, tokens: NDArray, start_bits: NDArray) -> bool:
        shard_index, start, stop = aligned_range
        if shard_index not in self._block_checksums:
            return True
        block_range = slice(start // checksums.BLOCK_TOKENS, stop // checksums.BLOCK_TOKENS)
        expected = self._block_checksums[shard_index][block_range].tolist()
        return checksums.compute_block_checksums(tokens, start_bits) == expected

    def _read_slices(self, slices: Sequence[_FileSlice]) -> list[NDArray]:
        self._lease.renew()
        directory = self._directory
        requests = [
            (f"{self._shards[index]['name']}.{extension}", self._dtypes[extension], start, stop)
            for index, extension, start, stop in slices
        ]
        if isinstance(directory, Path):
            return [
                self._map_file(directory, name, dtype)[start:stop]
                for name, dtype, start, stop in requests
            ]
        byte_ranges = [
            (f"{directory.path}/{name}", start * dtype.itemsize, stop * dtype.itemsize)
            for name, dtype, start, stop in requests
        ]
        contents = _download_ranges(directory, byte_ranges)
        return [
            np.frombuffer(contents[byte_range], dtype)
            for byte_range, (_, dtype, _, _) in zip(byte_ranges, requests, strict=True)
        ]


def _download_ranges(directory: UPath, byte_ranges: list[_ByteRange]) -> dict[_ByteRange, bytes]:
    """Downloads all ranges concurrently, and retries only those that failed or were truncated."""
    responses: dict[_ByteRange, Any] = dict.fromkeys(byte_ranges)

    def download_pending() -> None:
        pending = [key for key, response in responses.items() if not isinstance(response, bytes)]
        if not pending:
            return
        options = {"batch_size": _MAX_CONCURRENT_REQUESTS} if directory.fs.async_impl else {}
        paths, starts, stops = map(list, zip(*pending, strict=True))
        results = directory.fs.cat_ranges(paths, starts, stops, **options)
        for (path, start, stop), result in zip(pending, results, strict=True):
            if isinstance(result, bytes) and len(result) != stop - start:
                result = EOFError(f"{path} is truncated")
            responses[path, start, stop] = result
        for response in responses.values():
            if isinstance(response, Exception):
                raise response

    try:
        storage.call_with_retries(download_pending)
    except Exception as error:  # Each filesystem raises its own exception types.
        for (path, _, _), response in responses.items():
            if isinstance(response, FileNotFoundError | EOFError):
                raise ShardChecksumError(Path(path).stem) from None
        raise TrainingError(
            f"Cannot read the token store {directory}: {error!r}. Run again to resume."
        ) from None
    return responses


def _merge_ranges(ranges: list[ShardRange]) -> list[ShardRange]:
    """Replaces each range by its union with all that overlap or adjoin it."""
    unions: dict[ShardRange, list[int]] = {}
    union = [-1, 0, 0]  # Mutable, so that extending it updates all its members.
    for shard_index, start, stop in sorted(ranges):
        if shard_index != union[0] or start > union[2]:
            union = [shard_index, start, stop]
        union[2] = max(union[2], stop)
        unions[shard_index, start, stop] = union
    return [(index, start, stop) for index, start, stop in (unions[key] for key in ranges)]


def _map_file(directory: Path, name: str, dtype: np.dtype) -> NDArray:
    return np.asarray(np.memmap(directory / name, dtype, "r"))
