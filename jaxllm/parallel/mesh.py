"""The device mesh: its axes and its shape."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxllm.config import MeshConfig
from jaxllm.errors import UserError

AXES = ("data", "fsdp", "expert", "context", "tensor")
BATCH_AXES = ("data", "fsdp", "expert")
FSDP, EXPERT, CONTEXT, TENSOR = AXES[1:]
WEIGHT_AXES = (FSDP, CONTEXT)  # together they shard each weight, which is gathered for use


def count_slices(devices: Sequence[Any], slice_attribute: str = "slice_index") -> int:
    return len({getattr(device, slice_attribute, 0) for device in devices})


def make_mesh(
    config: MeshConfig, devices: Sequence[Any] | None = None, slice_attribute: str = "slice_index"
) -> Mesh:
    """Arranges devices along `AXES`. The inter-node network goes to `data` first, then to `fsdp`.

    Args:
        config: the requested size of each axis.
        devices: by default, all devices.
        slice_attribute: the attribute of a device that identifies its TPU slice or GPU node.
    """
    devices = devices or jax.devices()
    slice_count = count_slices(devices, slice_attribute)
    sizes = compute_mesh_shape(config, len(devices), slice_count)
    axis_types = (AxisType.Auto,) * len(AXES)
    if slice_count == 1:
        # `jax.make_mesh` rejects any shape that splits a physical axis of a TPU slice.
        grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
        return Mesh(grid, AXES, axis_types=axis_types)
    inter_slice_sizes: list[int] = []
    intra_slice_sizes: list[int] = []
    for size in sizes:
        inter_slice_size = math.gcd(size, slice_count // math.prod(inter_slice_sizes))
        inter_slice_sizes.append(inter_slice_size)
        intra_slice_sizes.append(size // inter_slice_size)
    grid = mesh_utils.create_hybrid_device_mesh(
        intra_slice_sizes,
        inter_slice_sizes,
        devices,
        process_is_granule=slice_attribute == "process_index",
        allow_split_physical_axes=True,
    )
    return Mesh(grid, AXES, axis_types=axis_types)


def compute_mesh_shape(config: MeshConfig, device_count: int, slice_count: int) -> list[int]:
    """Resolves the sizes `auto` and -1.

    `data=auto` takes the remaining devices. If another axis is -1, it spans the slices instead.

    Returns:
        The size of each of `AXES`.

    Raises:
        UserError: if the sizes cannot multiply to `device_count`.
    """
    context_size = 1 if config.context == "auto" else config.context
    other_sizes = [config.fsdp, config.expert, context_size, config.tensor]
    if config.data != "auto":
        data_size = config.data
    elif -1 in other_sizes:
        remaining_count = device_count // max(-math.prod(other_sizes), 1)
        data_size = math.gcd(slice_count, remaining_count)
    else:
        data_size = -1
    requested_sizes = [data_size, *other_sizes]
    fixed_product = math.prod(size for size in requested_sizes if size != -1)
    inferred_size = device_count // max(fixed_product, 1)
    sizes = [inferred_size if size == -1 else size for size in requested_sizes]
    if requested_sizes.count(-1) > 1 or min(sizes) < 1 or math.prod(sizes) != device_count:
        settings = " x ".join(f"mesh.{axis}" for axis in AXES)
        values = " x ".join(map(str, requested_sizes))
        raise UserError(
            f"{settings} ({values}) must multiply to the {device_count} device(s) here. "
            "One of them may be -1, to take the remaining devices."
        )
    return sizes


def count_weight_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in WEIGHT_AXES)


def count_batch_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def get_display_shape(mesh: Mesh) -> dict[str, int]:
    """Omits the rarely used axes `expert` and `context` if their size is 1."""
    return {
        axis: size for axis, size in mesh.shape.items() if size > 1 or axis not in (EXPERT, CONTEXT)
    }
