"""The record that describes an operation to the autotuner and to `jaxllm check`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxllm.parallel.accelerators import Accelerator


class SampleInputs(NamedTuple):
    """Keyword arguments of an operation, in the dtypes that its kernels take."""

    differentiable: dict[str, Array]  # the gradient of each is verified and timed too
    non_differentiable: dict[str, Any]


def compute_relative_error(actual: Array, expected: Array) -> Array:
    """Returns ||actual - expected|| / (||expected|| + 1), which is finite for a zero gradient."""
    error_norm = jnp.linalg.norm((actual - expected).ravel())
    return error_norm / (jnp.linalg.norm(expected.ravel()) + 1)


@dataclass(frozen=True, eq=False)
class Operation[Kernel, Shape]:
    """A computation with interchangeable kernels. `Kernel` and `Shape` must be hashable.

    Attributes:
        name: identifies the operation in messages and in the report of `jaxllm check`.
        list_kernels: `(accelerator, dtype, shape)` to the candidates, the likely fastest first.
            The last is the fallback: it is written in JAX alone and runs on every device.
        run_kernel: `(kernel, shape, **inputs)` to the output.
        run_reference: `(shape, **inputs)` to the expected output. Its inputs are in float32.
        make_inputs: `(shape, edge_cases)` to sample inputs. With `edge_cases` they are for
            verification, and without them they are typical, for timing.
        check_shapes: the shapes that `jaxllm check` verifies, by their labels.
        list_verification_shapes: `(kernel, shape)` to the small shapes that verify `kernel` for a
            run at `shape`.
        should_time_fallback: whether the fallback may be the fastest at a shape. If not, it is
            selected only when every other candidate fails.
        compute_error: `(actual, expected)` to the scalar that must be below the tolerance.
    """

    name: str
    list_kernels: Callable[[Accelerator, Any, Shape], Sequence[Kernel]]
    run_kernel: Callable[..., Array]
    run_reference: Callable[..., Array]
    make_inputs: Callable[[Shape, bool], SampleInputs]
    check_shapes: Mapping[str, Shape]
    list_verification_shapes: Callable[[Kernel, Shape], Sequence[Shape]] = lambda _, shape: [shape]
    should_time_fallback: Callable[[Shape], bool] = lambda _: False
    compute_error: Callable[[Array, Array], Array] = compute_relative_error


def get_kernel_name(kernel: Any) -> str | None:
    """A kernel is its name, a record with a `kind`, or None if the operation has no other."""
    return getattr(kernel, "kind", kernel)
