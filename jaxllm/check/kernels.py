"""Verifies each kernel of the registry that the device can run in bfloat16."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp

from jaxllm.check.definition import Check, CheckFailed, Measurements
from jaxllm.kernels import autotune
from jaxllm.kernels.operation import get_kernel_name
from jaxllm.kernels.registry import OPERATIONS
from jaxllm.parallel.accelerators import Accelerator


def list_kernel_checks(accelerator: Accelerator) -> Iterator[Check]:
    """Yields a check for each operation, shape and candidate, including the fallback."""
    for operation in OPERATIONS.values():
        for shape_label, shape in operation.check_shapes.items():
            for kernel in operation.list_kernels(accelerator, jnp.bfloat16, shape):
                details = ", ".join(filter(None, [get_kernel_name(kernel), shape_label]))
                name = f"{operation.name}: {details}" if details else operation.name
                yield Check(name, partial(_check_kernel, operation.name, kernel, shape))


def _check_kernel(operation_name: str, kernel: Any, shape: Any) -> Measurements:
    """Takes the operation's name, because its record cannot be pickled for the worker process."""
    try:
        return {"relative_error": autotune.verify_kernel(OPERATIONS[operation_name], kernel, shape)}
    except autotune.KernelMismatchError as mismatch:
        raise CheckFailed(f"The kernel {mismatch}") from None
