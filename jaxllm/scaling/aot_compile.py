"""Ahead-of-time compilation for GPUs that this host does not have.

Nothing can run on these compile-only devices, and nothing is autotuned.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import jax
from jax.experimental import topologies

from jaxllm.errors import UserError, make_missing_extra_error
from jaxllm.kernels.attention import cudnn
from jaxllm.parallel.accelerators import GIB, Accelerator, Topology
from jaxllm.parallel.runtime import disable_compilation_cache

_CUDNN_MAJOR_VERSION = 9
_CUDNN_MINOR_VERSION = 19
_RESERVED_SHARED_MEMORY_BYTES = 1024  # a thread block may use the rest of a multiprocessor's


@contextmanager
def compile_for_topology(topology: Topology) -> Iterator[Topology]:
    """Makes traced code see the accelerator of `topology` as the local one.

    Mosaic assembles all kernels of a process for the first GPU that it compiles for, so another
    GPU model needs a new process.

    Args:
        topology: the result of `Topology.from_name`.

    Yields:
        `topology` with compile-only devices.

    Raises:
        UserError: if the accelerator is no GPU, or the cuda extra is not installed.
    """
    accelerator = topology.accelerator
    if accelerator.platform != "gpu":
        raise UserError("--compile supports only GPUs. Omit it to get an estimate for a TPU.")
    cuda_version = _find_cuda_version()
    jax.devices()  # loads the plug-in
    devices = topologies.get_topology_desc(
        platform="cuda",
        target_config=_format_target_config(accelerator, cuda_version),
        topology=f"{topology.slice_count}x1x{topology.device_count // topology.slice_count}",
    ).devices
    cudnn_version = _CUDNN_MAJOR_VERSION * 10_000 + _CUDNN_MINOR_VERSION * 100
    block_shared_bytes = _get_shared_memory_bytes(accelerator) - _RESERVED_SHARED_MEMORY_BYTES
    with ExitStack() as stack:
        # Without a device, loading a cache entry fails with a warning.
        stack.enter_context(disable_compilation_cache())
        stack.enter_context(patch.object(jax, "default_backend", lambda: "gpu"))
        # tokamax selects its kernels by the default device.
        stack.enter_context(patch("jax.extend.backend.get_default_device", lambda: devices[0]))
        stack.enter_context(cudnn.mock_device(accelerator.capability, cudnn_version))
        # Without a device, Mosaic would accept kernels that exceed this GPU's shared memory.
        mosaic_core = import_module("jax.experimental.mosaic.gpu.core")
        stack.enter_context(mosaic_core.artificial_shared_memory_limit(block_shared_bytes))
        yield dataclasses.replace(topology, devices=devices)


def _find_cuda_version() -> int:
    for version in (13, 12):
        if find_spec(f"jax_cuda{version}_plugin"):
            return version
    raise make_missing_extra_error("cuda", "Compiling for a GPU")


def _get_shared_memory_bytes(accelerator: Accelerator) -> int:
    """Returns the shared memory of one multiprocessor."""
    return {8.0: 164, 9.0: 228, 10.0: 228}.get(accelerator.capability, 100) * 1024


def _format_target_config(accelerator: Accelerator, cuda_version: int) -> str:
    """Returns XLA's GpuTargetConfigProto as text, with the CUDA programming guide's limits."""
    major, minor = divmod(round(10 * accelerator.capability), 10)
    shared_bytes = _get_shared_memory_bytes(accelerator)
    # Mosaic's kernels for Hopper and Blackwell need the targets sm_90a and sm_100a.
    features = "ACCELERATED_FEATURES" if major in (9, 10) else "NONE"
    device = {
        "core_count": accelerator.cores,
        "fpus_per_core": 64 if accelerator.capability == 8 else 128,
        "device_memory_size": int(accelerator.memory_gib * GIB),
        "memory_bandwidth": int(accelerator.terabytes_per_s * 1e12),
        # The next two are an H100's. XLA uses them only to compare the costs of fusions.
        "clock_rate_ghz": 1.98,
        "l2_cache_size": 50 << 20,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048 if shared_bytes > 100 * 1024 else 1536,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared_bytes - _RESERVED_SHARED_MEMORY_BYTES,
        "shared_memory_per_core": shared_bytes,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    device_fields = " ".join(f"{name}: {value}" for name, value in device.items())
    capability_fields = f"major: {major} minor: {minor} feature_extension: {features}"
    return (
        f"gpu_device_info {{ cuda_compute_capability {{ {capability_fields} }} {device_fields} }} "
        f'platform_name: "CUDA" device_description_str: "{accelerator.kind}" '
        f"dnn_version_info {{ major: {_CUDNN_MAJOR_VERSION} minor: {_CUDNN_MINOR_VERSION} }} "
        f"runtime_version {{ major: {cuda_version} }}"
    )
