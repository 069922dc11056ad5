"""Verifies and times the candidate kernels of an operation on the user's device."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxllm.console import log_warning
from jaxllm.kernels.attention.dispatch import AttentionKernel, AttentionShape
from jaxllm.kernels.operation import Operation, SampleInputs, get_kernel_name
from jaxllm.kernels.registry import ATTENTION
from jaxllm.parallel import hosts
from jaxllm.parallel.accelerators import Accelerator
from jaxllm.parallel.runtime import BackendJit

TOLERANCE = 0.03  # of a kernel's relative error against the float32 reference
_TIMED_RUN_COUNT = 5
_MAX_ERROR_LENGTH = 300
_COTANGENT_SEED = 1000  # differs from the seeds of the sample inputs

skipped_kernel_warnings: list[str] = []  # those of this process, for `jaxllm check`


class KernelMismatchError(Exception):
    """A kernel's result differs from that of the reference implementation."""


def select_kernel[Kernel, Shape](
    operation: Operation[Kernel, Shape], accelerator: Accelerator, dtype: Any, shape: Shape
) -> Kernel:
    """Returns the first of `rank_kernels` among the operation's candidates for `accelerator`."""
    return rank_kernels(operation, operation.list_kernels(accelerator, dtype, shape), shape)[0]


def select_attention_kernel(
    candidates: Sequence[AttentionKernel],
    shape: AttentionShape,
    saved_kernel: AttentionKernel | None = None,
) -> AttentionKernel:
    """Selects a training attention kernel with `rank_kernels`.

    Args:
        candidates: the result of `list_attention_kernels`.
        shape: what one device attends over.
        saved_kernel: an earlier selection, which is kept if it is a candidate and passes.

    Returns:
        The fastest kernel. If it has `max_segments`, its `fallback_kernel` is the fastest without.
    """
    saved_candidates = _find_saved_candidates(candidates, saved_kernel) if saved_kernel else []
    ranking = rank_kernels(ATTENTION, candidates, shape, saved_candidates)
    fastest = ranking[0]
    if not fastest.max_segments:
        return fastest
    fallback = next(kernel for kernel in ranking if not kernel.max_segments)
    return dataclasses.replace(fastest, fallback_kernel=fallback.kind)


def _find_saved_candidates(
    candidates: Sequence[AttentionKernel], saved_kernel: AttentionKernel
) -> list[AttentionKernel]:
    """Returns the candidates for `saved_kernel` and its fallback, or none if one is missing."""
    kinds = [saved_kernel.kind]
    if saved_kernel.max_segments:
        kinds.append(saved_kernel.fallback_kernel)
    candidates_by_kind = {kernel.kind: kernel for kernel in candidates}
    if not all(kind in candidates_by_kind for kind in kinds):
        return []
    return [
        dataclasses.replace(candidates_by_kind[kind], block_size=saved_kernel.block_size)
        for kind in kinds
    ]


def rank_kernels[Kernel, Shape](
    operation: Operation[Kernel, Shape],
    candidates: Sequence[Kernel],
    shape: Shape,
    saved_kernels: Sequence[Kernel] = (),
) -> tuple[Kernel, ...]:
    """Verifies and times `candidates`, and logs a warning for each that fails on any host.

    All hosts must call this together, outside a mesh. They get the same result, which is cached
    for the rest of the process.

    Args:
        operation: a record of the registry.
        candidates: its kernels. The last is the fallback, which is not verified.
        shape: the shape at which the kernels are timed.
        saved_kernels: an earlier selection. If all of them pass, nothing else is verified and
            nothing is timed.

    Returns:
        `saved_kernels`, or else the kernels that passed, the fastest on the slowest host first.
        The fallback follows them.
    """
    # The host count is part of the cache key: a result that the primary host cached alone would
    # leave the others waiting for it in a later call.
    return _rank_kernels(
        operation, tuple(candidates), shape, tuple(saved_kernels), hosts.count_hosts()
    )


@cache
def _rank_kernels(
    operation: Operation[Any, Any],
    candidates: tuple[Any, ...],
    shape: Any,
    saved_kernels: tuple[Any, ...],
    host_count: int,
) -> tuple[Any, ...]:
    *fused_kernels, fallback = candidates

    @cache  # a saved kernel that fails is reported once
    def is_correct(kernel: Any) -> bool:
        if kernel == fallback:
            return True
        return _measure_on_all_hosts(verify_kernel, operation, kernel, shape) is not None

    if saved_kernels and all(map(is_correct, saved_kernels)):
        return *saved_kernels, fallback

    contenders = [kernel for kernel in fused_kernels if is_correct(kernel)]
    if contenders and operation.should_time_fallback(shape):
        contenders.append(fallback)
    # A single contender is still timed if it has not run at the full shape, where it may fail.
    if len(contenders) == 1 and shape in operation.list_verification_shapes(contenders[0], shape):
        return *contenders, fallback

    seconds_by_kernel = {}
    for kernel in contenders:
        seconds = _measure_on_all_hosts(time_kernel, operation, kernel, shape)
        if seconds is not None:
            seconds_by_kernel[kernel] = seconds
    return *sorted(seconds_by_kernel, key=seconds_by_kernel.__getitem__), fallback


def _measure_on_all_hosts(
    measure: Callable[..., float], operation: Operation[Any, Any], kernel: Any, shape: Any
) -> float | None:
    """Returns the largest result of `measure`. If it fails on any host, warns and returns None."""

    def try_measure() -> dict[str, Any]:
        try:
            return {"result": measure(operation, kernel, shape)}
        except KernelMismatchError as mismatch:
            reason = str(mismatch)
        except Exception as error:  # compilers and drivers raise many exception types
            reason = f"raised {type(error).__name__}: {error}"
        return {"error": reason.partition("\n")[0][:_MAX_ERROR_LENGTH]}

    outcomes = hosts.run_and_all_gather(try_measure)
    errors = [outcome["error"] for outcome in outcomes if "error" in outcome]
    if errors:
        warning = (
            f"The {get_kernel_name(kernel)} {operation.name} kernel is skipped, "
            f"which may lower the throughput: it {errors[0]}"
        )
        log_warning(warning)
        skipped_kernel_warnings.append(warning)
        return None
    return max(outcome["result"] for outcome in outcomes)


def verify_kernel[Kernel, Shape](
    operation: Operation[Kernel, Shape], kernel: Kernel, shape: Shape
) -> float:
    """Compares the output and gradients of `kernel` with the float32 reference, on this host.

    Returns:
        The largest relative error over the operation's verification shapes for `shape`.

    Raises:
        KernelMismatchError: if an error is NaN, or is not below `TOLERANCE`.
    """
    return max(
        _verify_at_shape(operation, kernel, verification_shape)
        for verification_shape in operation.list_verification_shapes(kernel, shape)
    )


@cache  # runs at different shapes often have the same verification shapes
def _verify_at_shape(operation: Operation[Any, Any], kernel: Any, shape: Any) -> float:
    inputs = jax.jit(partial(operation.make_inputs, shape, True))()
    errors = BackendJit(partial(compute_errors, operation, kernel, shape))(inputs)
    for name in ("output", *(f"gradient of {name}" for name in inputs.differentiable)):
        if not errors[name] < TOLERANCE:
            raise KernelMismatchError(
                f"differs from the reference by {float(errors[name]):.1%} in its {name}."
            )
    return max(map(float, errors.values()))


def compute_errors[Kernel, Shape](
    operation: Operation[Kernel, Shape], kernel: Kernel, shape: Shape, inputs: SampleInputs
) -> dict[str, Array]:
    """Returns the relative errors of the output and of each gradient, by their names."""
    actual = _run_forward_and_backward(partial(operation.run_kernel, kernel, shape), inputs)
    float32_inputs = jax.tree.map(_upcast_to_float32, inputs)
    with jax.default_matmul_precision("highest"):
        run_reference = partial(operation.run_reference, shape)
        expected = _run_forward_and_backward(run_reference, float32_inputs)
    return jax.tree.map(operation.compute_error, actual, expected)


def time_kernel[Kernel, Shape](
    operation: Operation[Kernel, Shape], kernel: Kernel, shape: Shape
) -> float:
    """Returns the seconds of a forward and backward pass at `shape`, the best of several runs."""
    run_kernel = partial(operation.run_kernel, kernel, shape)
    inputs = jax.jit(partial(operation.make_inputs, shape, False))()
    cotangent = _sample_cotangent(
        jax.eval_shape(run_kernel, **inputs.differentiable, **inputs.non_differentiable)
    )
    run = BackendJit(partial(_run_forward_and_backward, run_kernel))
    jax.block_until_ready(run(inputs, cotangent))  # compiles
    durations = []
    for _ in range(_TIMED_RUN_COUNT):
        start_time = time.perf_counter()
        jax.block_until_ready(run(inputs, cotangent))
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def _run_forward_and_backward(
    function: Callable[..., Array], inputs: SampleInputs, cotangent: Array | None = None
) -> dict[str, Array]:
    """Returns the output and the gradients by name. The default `cotangent` is seeded noise."""
    output, vjp_fn = jax.vjp(
        lambda differentiable: function(**differentiable, **inputs.non_differentiable),
        inputs.differentiable,
    )
    (gradients,) = vjp_fn(_sample_cotangent(output) if cotangent is None else cotangent)
    named_gradients = {f"gradient of {name}": grad for name, grad in gradients.items()}
    return {"output": output} | named_gradients


def _sample_cotangent(output: Array | jax.ShapeDtypeStruct) -> Array:
    """The values are exact in bfloat16, so that a kernel and its reference get the same ones."""
    noise = jax.random.normal(jax.random.key(_COTANGENT_SEED), output.shape, jnp.bfloat16)
    return noise.astype(output.dtype)


def _upcast_to_float32(x: Array) -> Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x
