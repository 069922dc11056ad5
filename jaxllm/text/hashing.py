"""Vectorized integer hashing. Resumed runs depend on the hash values, so they must never change."""

from numpy.typing import NDArray


def scramble(values: NDArray) -> NDArray:
    """Applies the SplitMix64 finalizer, a bijection on uint64 with full avalanche."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)
