"""A checksum of model weights on the devices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def compute_checksum(arrays: list[jax.Array], mesh: Mesh, dtype: Any = None) -> int:
    """Sums bit patterns modulo 2^32, which is independent of the sharding and the hardware.

    Args:
        arrays: The arrays, on `mesh`.
        mesh: The devices to compute on.
        dtype: If given, each array is first cast to it.
    """

    def sum_bits(arrays: list[jax.Array]) -> jax.Array:
        sums = []
        for array in arrays:
            values = array.astype(dtype or array.dtype)
            sums.append(values.view(f"uint{8 * values.itemsize}").sum(dtype=jnp.uint32))
        return jnp.stack(sums).sum()

    return int(jax.jit(sum_bits, out_shardings=NamedSharding(mesh, P()))(arrays))
