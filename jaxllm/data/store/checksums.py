"""The checksums of a shard.

Tokens are read and verified in blocks, so the cost of a read does not depend on the store's size.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

BLOCK_TOKENS = 1 << 14
# The dtype of each shard file that is always read and verified completely, by extension.
TABLES: dict[str, np.dtype] = {
    "starts": np.dtype("<i8"),
    "hashes": np.dtype("<u8"),
    "sums": np.dtype("<u4"),
}


def compute_block_checksums(tokens: NDArray, start_bits: NDArray[np.uint8]) -> list[int]:
    """Hashes each block.

    Args:
        tokens: [token] ids, from the start of a block.
        start_bits: [ceil(token / 8)] their packed document-start bits.

    Returns:
        A 32-bit checksum for each block.
    """
    seeds = (
        xxhash.xxh3_64_intdigest(start_bits[offset : offset + BLOCK_TOKENS // 8].data)
        for offset in range(0, len(start_bits), BLOCK_TOKENS // 8)
    )
    blocks = (
        tokens[offset : offset + BLOCK_TOKENS].data
        for offset in range(0, len(tokens), BLOCK_TOKENS)
    )
    return [
        xxhash.xxh3_64_intdigest(block, seed) >> 32
        for block, seed in zip(blocks, seeds, strict=True)
    ]


def build_tables(
    tokens: NDArray, starts: NDArray[np.int64], hashes: NDArray[np.uint64]
) -> dict[str, NDArray]:
    """Returns the content of each file of a shard except `.tokens`, by extension."""
    start_bits = np.zeros(-(-len(tokens) // 8), np.uint8)
    np.bitwise_or.at(start_bits, starts // 8, (128 >> starts % 8).astype(np.uint8))
    checksums = np.array(compute_block_checksums(tokens, start_bits), TABLES["sums"])
    return {"opens": start_bits, "starts": starts, "hashes": hashes, "sums": checksums}


def compute_digest(table: NDArray) -> str:
    return xxhash.xxh3_64_hexdigest(table.data)


def count_blocks(token_count: int) -> int:
    return -(-token_count // BLOCK_TOKENS)


def has_expected_sizes(shard: dict[str, Any], dtype: np.dtype, file_sizes: dict[str, int]) -> bool:
    expected_sizes = {
        "tokens": shard["tokens"] * dtype.itemsize,
        "opens": -(-shard["tokens"] // 8),
        "starts": shard["documents"] * TABLES["starts"].itemsize,
        "hashes": shard["documents"] * TABLES["hashes"].itemsize,
    }
    if "checks" in shard:
        expected_sizes["sums"] = count_blocks(shard["tokens"]) * TABLES["sums"].itemsize
    return all(
        file_sizes.get(f"{shard['name']}.{extension}") == size
        for extension, size in expected_sizes.items()
    )


def verify_legacy_shard(directory: Path, name: str, dtype: np.dtype) -> dict[str, NDArray] | None:
    """Verifies a shard without block checksums, as written up to 0.2, by its document hashes.

    Returns:
        The result of `build_tables`, or None if the shard is corrupt.
    """
    tokens = np.asarray(np.memmap(directory / f"{name}.tokens", dtype, "r"))
    starts = np.fromfile(directory / f"{name}.starts", TABLES["starts"])
    hashes = np.fromfile(directory / f"{name}.hashes", TABLES["hashes"])
    view = tokens.data
    ranges = itertools.pairwise([*starts.tolist(), len(tokens)])
    for (start, end), expected_hash in zip(ranges, hashes.tolist(), strict=True):
        # A reward model's examples get a final 0 after they are hashed.
        stops = (end,) if view[end - 1] else (end, end - 1)
        if xxhash.xxh3_64_intdigest(view[start:end]) == expected_hash:
            continue
        # An example's values are hashed into the lower 32 bits.
        if all(xxhash.xxh32_intdigest(view[start:stop]) != expected_hash % 2**32 for stop in stops):
            return None
    tables = build_tables(tokens, starts, hashes)
    if tables["opens"].tobytes() != (directory / f"{name}.opens").read_bytes():
        return None
    return tables
