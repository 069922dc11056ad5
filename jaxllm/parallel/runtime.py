"""Settings of the process and the compiler. They are applied at start-up, never on import."""

import ctypes
import os
import platform
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, update_wrapper
from typing import Any
from unittest.mock import patch

import jax
from jax._src import hardware_utils  # detects the TPU generation before libtpu reads its flags
from jax.experimental.compilation_cache import compilation_cache

from jaxllm import storage
from jaxllm.console import log_info
from jaxllm.errors import UserError
from jaxllm.parallel import hosts
from jaxllm.parallel.tpu_flags import build_libtpu_args

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_GPU_MEMORY_FRACTION = 0.9  # JAX's default is 0.75. The rest is for CUDA's libraries and NCCL.
# JAX raises an error if both are set.
_MEMORY_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")

# The hosts configure their cache once, because they may not all make a later call.
_is_shared_cache_configured = False

# Only small collectives are combined: no matmul is long enough to hide one for a whole layer.
_GPU_OVERLAP_OPTIONS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_gather_combine_threshold_bytes": 16 << 20,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 16 << 20,
}
_GPU_MATMUL_OPTIONS = {
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS is faster
    # Merging the projections of q, k and v costs more in copies than it saves.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Without it, every token is multiplied by every expert.
    "xla_gpu_experimental_triton_ragged_dot": True,
}


def _get_user_memory_fraction(environment: Mapping[str, str]) -> str | None:
    return next(filter(None, map(environment.get, _MEMORY_FRACTION_VARIABLES)), None)


def get_gpu_memory_fraction(environment: Mapping[str, str]) -> float:
    """Returns the fraction of a GPU's memory that JAX may allocate."""
    fraction = _get_user_memory_fraction(environment) or _GPU_MEMORY_FRACTION
    try:
        return float(fraction)
    except ValueError:
        raise UserError(
            f"{_MEMORY_FRACTION_VARIABLES[0]} must be a fraction of a GPU's memory, as in 0.8, "
            f"not {fraction}."
        ) from None


def start_backend(host_offload: bool = False) -> None:
    """Initializes JAX's backend. The settings apply only if the process has not used a device yet.

    Args:
        host_offload: whether the step offloads activations, for which a TPU has compiler flags.
    """
    _, tpu_generation = hardware_utils.num_available_tpu_chips_and_device_id()
    if tpu_generation:
        user_args = os.environ.get("LIBTPU_INIT_ARGS", "")
        libtpu_args = build_libtpu_args(tpu_generation.name, user_args, host_offload)
        os.environ["LIBTPU_INIT_ARGS"] = libtpu_args
    # On a CPU, XLA allocates each step's scratch memory anew, and the page faults take a third of
    # the step. glibc reuses so large a block only after `mallopt`, and only on the main thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)

    # These are set only while JAX reads them, so that child processes keep their defaults.
    temporary_variables = {}
    if not _get_user_memory_fraction(os.environ):
        temporary_variables[_MEMORY_FRACTION_VARIABLES[0]] = str(_GPU_MEMORY_FRACTION)
    if not hardware_utils.has_visible_nvidia_gpu():
        # Without a driver, the CUDA plug-in's library check logs a traceback or crashes in CUPTI.
        temporary_variables["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    with patch.dict(os.environ, temporary_variables):
        backend = jax.default_backend()

    if backend == "cpu" and _has_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def find_accelerator_extra() -> str | None:
    """Returns the extra that this host's accelerator needs, or None if it has no accelerator."""
    if _has_nvidia_gpu():
        return "cuda"
    tpu_count, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    return "tpu" if tpu_count else None


def _has_nvidia_gpu() -> bool:
    if not hardware_utils.has_visible_nvidia_gpu():
        return False
    # JAX also accepts /dev/dxg, which WSL 2 has with a GPU of any vendor.
    return os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi") is not None


def release_memory() -> None:
    """Releases the blocks that glibc keeps, which a different workload would not reuse."""
    if jax.default_backend() == "cpu" and _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def disable_compilation_cache() -> Iterator[None]:
    """Within the block, JAX neither reads nor writes its persistent compilation cache."""
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX reads the setting only once
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


def enable_compilation_cache(shared_directory: storage.AnyPath | None = None) -> None:
    """Enables JAX's persistent compilation cache. All hosts must call this together.

    Args:
        shared_directory: with several hosts, the parent of the cache, unless the user has set
            JAX's cache directory.
    """
    directory = jax.config.jax_compilation_cache_dir
    if jax.process_count() > 1:
        if not directory and shared_directory:
            directory = str(shared_directory / "compiled")
        _configure_shared_cache(directory)
    elif directory is None:
        _set_cache_directory(str(storage.get_cache_directory("compiled")))


def _configure_shared_cache(directory: str | None) -> None:
    """Makes all hosts use `directory` if they share it, and otherwise no cache.

    Only host 0 writes to the cache. If it finds a program that another host must compile, they
    deadlock. On CPUs each host has different cache keys, so no directory is safe.
    """
    global _is_shared_cache_configured
    if _is_shared_cache_configured:
        return
    _is_shared_cache_configured = True
    if directory and jax.default_backend() != "cpu":
        if _is_shared_by_all_hosts(directory):
            _set_cache_directory(directory)
            return
        log_info(f"The hosts do not share {directory}, so the compilation cache is disabled.")
    _set_cache_directory(None)


def _is_shared_by_all_hosts(directory: str) -> bool:
    path = storage.resolve_path(directory)

    def create_probe_file() -> str:
        storage.check_writable(path)
        name = f".{uuid.uuid4().hex}.probe"
        (path / name).write_bytes(b"")
        return name

    probe_file = path / hosts.run_on_primary_and_broadcast(create_probe_file)
    exists_on_hosts = hosts.run_and_all_gather(probe_file.exists)
    hosts.run_on_primary_and_broadcast(probe_file.unlink)
    return all(exists_on_hosts)


def _set_cache_directory(directory: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", directory)
    if directory and storage.is_in_bucket(storage.resolve_path(directory)):
        # XLA's additional caches need a local file system.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    compilation_cache.reset_cache()  # JAX reads the directory only once


def get_compiler_options(backend: str) -> dict[str, Any]:
    """Returns the options for each compilation, which leave the user's XLA_FLAGS unchanged."""
    if backend != "gpu":
        return {}
    options = _GPU_MATMUL_OPTIONS | _GPU_OVERLAP_OPTIONS
    if jax.process_count() > 1:
        # After a cache hit, a host would leave the others waiting for its part of the autotuning.
        options["xla_gpu_shard_autotuning"] = False
    return options


class BackendJit:
    """`jax.jit` with the backend's `get_compiler_options`, which are unknown at import time."""

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        @cache
        def jit_for_backend(backend: str) -> Any:
            return jax.jit(function, compiler_options=get_compiler_options(backend), **jit_options)

        self._jit_for_backend = jit_for_backend
        update_wrapper(self, function)

    def __call__(self, *args: Any) -> Any:
        return self._jit_for_backend(jax.default_backend())(*args)

    def __getattr__(self, name: str) -> Any:
        """Forwards `lower`, `trace` and the other members of a jitted function."""
        return getattr(self._jit_for_backend(jax.default_backend()), name)
