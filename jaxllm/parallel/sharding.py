"""One table from logical axes to the axes of the mesh, for parameters and activations alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxllm.parallel.mesh import EXPERT, FSDP, TENSOR, WEIGHT_AXES

Axes = Sequence[str | None]

# In order of preference: a mesh axis goes to the first logical axis that it divides.
_RULES = (
    ("batch", "data"),
    ("batch", FSDP),
    ("batch", EXPERT),
    ("expert", EXPERT),
    ("vocab", *WEIGHT_AXES),
    ("width", *WEIGHT_AXES),
    ("heads", TENSOR),
    ("mlp", TENSOR),
    ("vocab", TENSOR),
    ("logit", TENSOR),  # the vocabulary of a gathered embedding matrix
    ("row", TENSOR),  # the sequence dimension of the hidden states between layers
)


def get_partition_spec(axes: Axes, shape: Sequence[int], sizes: dict[str, int] | None = None) -> P:
    """Maps logical axes to mesh axes.

    Args:
        axes: the logical names of the leading dimensions of `shape`. None is never sharded.
        shape: the array's shape.
        sizes: the size of each mesh axis; by default `get_auto_axes()`.

    Returns:
        A partition spec with one entry for each of `axes`.
    """
    unassigned_sizes = dict(get_auto_axes() if sizes is None else sizes)
    shard_shape = list(shape)
    assigned_axes: list[tuple[str, ...]] = [()] * len(axes)
    for logical_axis, *rule_axes in _RULES:
        if logical_axis not in axes:
            continue
        dimension = axes.index(logical_axis)
        mesh_axes = tuple(axis for axis in rule_axes if unassigned_sizes.get(axis, 1) > 1)
        shard_count = math.prod(unassigned_sizes[axis] for axis in mesh_axes)
        if shard_shape[dimension] % shard_count == 0:
            assigned_axes[dimension] += mesh_axes
            shard_shape[dimension] //= shard_count
            for axis in mesh_axes:
                del unassigned_sizes[axis]
    return P(*(mesh_axes or None for mesh_axes in assigned_axes))


def get_mesh_axes(spec: Any) -> set[str]:
    """Returns the mesh axes in a partition spec, or in one entry of it."""
    return set(jax.tree.leaves(tuple(spec) if isinstance(spec, P) else spec))


def get_sharding(mesh: Mesh, axes: Axes, shape: Sequence[int]) -> NamedSharding:
    return NamedSharding(mesh, get_partition_spec(axes, shape, dict(mesh.shape)))


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    return get_sharding(mesh, ["batch"], [mesh.size])


def put_from_host(x: np.ndarray, abstract_value: jax.ShapeDtypeStruct) -> jax.Array:
    """Builds a global array with the dtype and the sharding of `abstract_value`.

    Every host passes all of `x`, and copies the shards of its local devices.
    """

    def read_shard(index: Any) -> np.ndarray:
        return np.ascontiguousarray(x[index], abstract_value.dtype)

    return jax.make_array_from_callback(x.shape, abstract_value.sharding, read_shard)


def get_auto_axes() -> dict[str, int]:
    """Returns the sizes above 1 of the mesh axes that no `map_per_device` has made manual."""
    mesh = jax.sharding.get_abstract_mesh()
    return {
        axis: size for axis, size in mesh.shape.items() if size > 1 and axis not in mesh.manual_axes
    }


def constrain_sharding(x: jax.Array, *axes: str | None) -> jax.Array:
    """Fixes the sharding of an activation, so that the compiler moves the weights instead.

    Args:
        x: the activation.
        *axes: the logical names of its leading dimensions. Without any, it is replicated.
    """
    if not get_auto_axes():
        return x
    return jax.lax.with_sharding_constraint(x, get_partition_spec(axes, x.shape))


def shard_sequence(x: jax.Array) -> jax.Array:
    """Shards the sequence dimension along `tensor`, as the hidden states are between matmuls."""
    return constrain_sharding(x, "batch", "row")


@jax.custom_vjp
def gather_sequence(x: jax.Array) -> jax.Array:
    """Inverts `shard_sequence`. The gradient is reduce-scattered, so no device holds all of it."""
    return constrain_sharding(x, "batch")


gather_sequence.defvjp(
    lambda x: (gather_sequence(x), None), lambda _, cotangent: (shard_sequence(cotangent),)
)


def map_per_device(
    kernel: Callable[..., Any], in_specs: Any, out_specs: Any, auto_axes: Sequence[str] = ()
) -> Any:
    """Wraps `kernel` in a `shard_map` over the current mesh, if there is an axis to map over.

    Args:
        kernel: a function of one device's shards.
        in_specs: the partition specs of its arguments.
        out_specs: the partition specs of its results.
        auto_axes: mesh axes over which the compiler continues to partition `kernel`.

    Returns:
        The function of the global arrays.
    """
    mesh = jax.sharding.get_abstract_mesh()
    current_auto_axes = set(get_auto_axes())
    if current_auto_axes <= set(auto_axes):
        return kernel
    remaining_auto_axes = current_auto_axes & set(auto_axes)
    manual_axes = set(mesh.axis_names) - set(mesh.manual_axes) - remaining_auto_axes
    return jax.shard_map(
        kernel, in_specs=in_specs, out_specs=out_specs, axis_names=manual_axes, check_vma=False
    )
