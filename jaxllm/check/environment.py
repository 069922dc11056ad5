"""The versions and devices that a bug report needs."""

import platform
import shutil
import subprocess
from importlib import metadata

import jax

from jaxllm.check.definition import require
from jaxllm.parallel.runtime import find_accelerator_extra

_DISTRIBUTIONS = (
    "jaxllm",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "tokamax",
    "jax-cuda13-plugin",
    "jax-cuda12-plugin",
    "nvidia-cudnn-cu13",
    "nvidia-cudnn-cu12",
    "libtpu",
)


def get_versions() -> dict[str, str]:
    """Returns the versions of the system, Python, the installed libraries and NVIDIA's driver."""
    versions = {"system": platform.platform(), "python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        distribution = next(iter(metadata.distributions(name=name)), None)
        if distribution:
            versions[name] = distribution.version
    if shutil.which("nvidia-smi"):
        command = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        output = subprocess.run(command, capture_output=True, text=True).stdout
        versions["nvidia-driver"] = output.partition("\n")[0]
    return versions


def describe_devices() -> str:
    """Returns the local devices, as in "8 x NVIDIA H100 80GB HBM3".

    Raises:
        CheckFailed: if the host has an accelerator, but JAX has fallen back to the CPU.
    """
    if jax.default_backend() == "cpu" and not _get_requested_platforms():
        extra = find_accelerator_extra()
        require(
            extra is None,
            f"JAX does not use this host's accelerator. Install the {extra} extra, "
            "or set JAX_PLATFORMS=cpu.",
        )
    return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"


def _get_requested_platforms() -> str | None:
    return jax.config.jax_platforms
