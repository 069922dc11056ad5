"""The table of accelerators, and the topology that a run is planned for."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import AbstractMesh, AxisType

from jaxllm.config import MeshConfig
from jaxllm.errors import UserError
from jaxllm.parallel.mesh import AXES, compute_mesh_shape, count_slices, make_mesh
from jaxllm.parallel.runtime import get_gpu_memory_fraction

GIB = 2**30
GPUS_PER_NODE = 8


class Accelerator(NamedTuple):
    """One JAX device. The figures are from the manufacturers' data sheets."""

    platform: str
    kind: str  # JAX's `device_kind`
    memory_gib: float = 0
    tflops: float = 0  # dense, in bfloat16 with float32 accumulation; 0 if unknown
    capability: float = 0  # CUDA's compute capability
    cores: int = 1  # a GPU's multiprocessors; the cores that a TPU counts as in a slice's name
    terabytes_per_s: float = 0  # a GPU's memory bandwidth
    aliases: tuple[str, ...] = ()

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 9


ACCELERATORS = {
    "b200": Accelerator("gpu", "NVIDIA B200", 179, 2250, 10.0, 148, 7.7),
    "h200": Accelerator("gpu", "NVIDIA H200", 139.8, 989, 9.0, 132, 4.8),
    "h200-nvl": Accelerator("gpu", "NVIDIA H200 NVL", 139.8, 835, 9.0, 132, 4.8),
    "h100": Accelerator("gpu", "NVIDIA H100 80GB HBM3", 79.1, 989, 9.0, 132, 3.35232),
    "h100-nvl": Accelerator("gpu", "NVIDIA H100 NVL", 93, 835, 9.0, 132, 3.9),
    "h100-pcie": Accelerator("gpu", "NVIDIA H100 PCIe", 79.1, 756, 9.0, 114, 2.0),
    "a100": Accelerator(
        "gpu", "NVIDIA A100-SXM4-80GB", 79.1, 312, 8.0, 108, 2.0, ("NVIDIA A100 80GB PCIe",)
    ),
    "a100-40gb": Accelerator(
        "gpu", "NVIDIA A100-SXM4-40GB", 39.4, 312, 8.0, 108, 1.6, ("NVIDIA A100-PCIE-40GB",)
    ),
    "l40s": Accelerator("gpu", "NVIDIA L40S", 44.4, 362, 8.9, 142, 0.86),
    "l4": Accelerator("gpu", "NVIDIA L4", 22, 121, 8.9, 58, 0.3),
    "rtx5090": Accelerator("gpu", "NVIDIA GeForce RTX 5090", 31.3, 209.5, 12.0, 170, 1.8),
    "rtx4090": Accelerator("gpu", "NVIDIA GeForce RTX 4090", 23.5, 165.2, 8.9, 128, 1.0),
    "rtx3090": Accelerator("gpu", "NVIDIA GeForce RTX 3090", 23.5, 71, 8.6, 82, 0.94),
    # JAX exposes each of the two dies in a TPU7x package as a device.
    "tpu7x": Accelerator("tpu", "TPU7x", 94.7, 1153.5),
    "v6e": Accelerator("tpu", "TPU v6 lite", 31.2, 918, aliases=("TPU v6e",)),
    "v5p": Accelerator("tpu", "TPU v5p", 95, 459, cores=2, aliases=("TPU v5",)),
    "v5e": Accelerator("tpu", "TPU v5 lite", 15.7, 197, aliases=("TPU v5e",)),
    "v4": Accelerator("tpu", "TPU v4", 30.7, 275, cores=2),
}


def get_accelerator(device: Any) -> Accelerator:
    """Looks up a JAX device. One that is not in `ACCELERATORS` can train, but has no MFU."""
    kind = device.device_kind
    for accelerator in ACCELERATORS.values():
        if kind in (accelerator.kind, *accelerator.aliases):
            return accelerator
    is_cuda = device.platform == "gpu" and "NVIDIA" in kind
    capability = float(device.compute_capability) if is_cuda else 0
    return Accelerator(device.platform, kind, capability=capability)


@dataclass(frozen=True)
class Topology:
    """The devices of this run, or those that a plan names.

    Attributes:
        accelerator: the model of every device.
        device_count: the number of devices on all hosts.
        slice_count: the number of TPU slices or GPU nodes, which the inter-node network connects.
        memory_bytes: what JAX may allocate on each device; 0 without a limit, as on a CPU.
        has_real_devices: False for a plan.
        devices: JAX's devices. A plan has none, or compile-only ones.
    """

    accelerator: Accelerator
    device_count: int
    slice_count: int
    memory_bytes: int
    has_real_devices: bool
    devices: Sequence[Any] = ()

    @classmethod
    def from_local_devices(cls) -> Self:
        devices = jax.devices()
        local_device = jax.local_devices()[0]
        return cls(
            accelerator=get_accelerator(local_device),
            device_count=len(devices),
            slice_count=count_slices(devices),
            memory_bytes=(local_device.memory_stats() or {}).get("bytes_limit", 0),
            has_real_devices=True,
            devices=devices,
        )

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Describes hardware that this process does not have.

        Args:
            name: GPUs, as in `h100x8`, or a TPU slice, as in `v6e-64`.

        Raises:
            UserError: if `name` is unknown, or its GPUs do not fill their nodes.
        """
        accelerator, device_count = _parse_hardware_name(name)
        memory_bytes = accelerator.memory_gib * GIB
        slice_count = 1
        if accelerator.platform == "gpu":
            if device_count > GPUS_PER_NODE and device_count % GPUS_PER_NODE:
                raise UserError(
                    f"{name} does not fill its nodes. Use a multiple of {GPUS_PER_NODE} GPUs."
                )
            memory_bytes *= get_gpu_memory_fraction(os.environ)
            slice_count = -(-device_count // GPUS_PER_NODE)
        return cls(
            accelerator, device_count, slice_count, int(memory_bytes), has_real_devices=False
        )

    @property
    def is_cpu(self) -> bool:
        return self.accelerator.platform == "cpu"

    def build_mesh(self, config: MeshConfig) -> Any:
        """Returns a `Mesh`, or an `AbstractMesh` if there are no `devices`."""
        if self.devices:
            slice_attribute = "slice_index" if self.has_real_devices else "process_index"
            return make_mesh(config, self.devices, slice_attribute)
        shape = compute_mesh_shape(config, self.device_count, self.slice_count)
        return AbstractMesh(tuple(shape), AXES, (AxisType.Auto,) * len(AXES))


def _parse_hardware_name(name: str) -> tuple[Accelerator, int]:
    """Returns the accelerator and the number of devices."""
    examples = []
    for prefix, accelerator in ACCELERATORS.items():
        is_gpu = accelerator.platform == "gpu"
        examples.append(f"{prefix}x8" if is_gpu else f"{prefix}-64")
        separator = "x" if is_gpu else "[x-]"
        match = re.fullmatch(rf"{prefix}(?:{separator}([1-9]\d{{0,4}}))?", name.lower())
        if match:
            units_per_device = 1 if is_gpu else accelerator.cores
            device_count, remainder = divmod(int(match[1] or 1), units_per_device)
            if not remainder:
                return accelerator, device_count
    raise UserError(
        f"Unknown hardware {name}. Use one of {', '.join(examples)}, with your device count."
    )
