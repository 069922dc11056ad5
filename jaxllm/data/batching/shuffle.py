"""Stateless random permutations. Resumed runs depend on their values, which must never change."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from jaxllm.text.hashing import scramble

_ROUND_COUNT = 6
_MIN_HALF_BITS = 4  # Fewer bits give measurably non-uniform permutations.


def permute(indices: NDArray[np.int64], size: int, *seeds: int) -> NDArray[np.int64]:
    """Applies a random permutation of range(size) without materializing it.

    A Feistel network permutes the range up to the next power of four, and is applied again to
    values that are not below `size` (cycle walking).

    Args:
        indices: [count] values in range(size).
        size: The size of the permutation.
        seeds: Select the permutation.

    Returns:
        [count] permuted indices.
    """
    half_bits = max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    seed_list = [int(seed) for seed in seeds]
    round_keys = [
        xxhash.xxh3_64_intdigest(f"{seed_list}{round_index}".encode())
        for round_index in range(_ROUND_COUNT)
    ]

    def apply_feistel_network(values: NDArray) -> NDArray:
        left = values >> half_bits
        right = values & mask
        for key in round_keys:
            new_right = left ^ (scramble(right ^ key) & mask)
            left = right
            right = new_right
        return (left << half_bits) | right

    if size <= 256:
        permutation = apply_feistel_network(np.arange(256, dtype=np.uint64))
        return permutation[permutation < size][indices].astype(np.int64)
    result = apply_feistel_network(indices.astype(np.uint64))
    while (out_of_range := result >= size).any():
        result[out_of_range] = apply_feistel_network(result[out_of_range])
    return result.astype(np.int64)
