"""Runs the checks in a worker process, so that one crash or hang does not stop the others.

This process never initializes a JAX backend: it would take the GPU's memory or the TPU's lock
from the worker.
"""

import math
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxllm.check.definition import Check, CheckFailed, Measurements, require
from jaxllm.check.environment import describe_devices, get_versions
from jaxllm.check.suite import list_checks
from jaxllm.console import log_info, mute_console
from jaxllm.errors import UserError
from jaxllm.kernels import autotune
from jaxllm.parallel.runtime import start_backend
from jaxllm.workers import exit_with_parent

CHECK_TIMEOUT_SECONDS = 600.0
_EXIT_TIMEOUT_SECONDS = 60.0
_MAX_ERROR_LENGTH = 300


class CheckResult(NamedTuple):
    name: str
    status: Literal["passed", "failed", "skipped"]
    seconds: float
    measurements: Measurements
    message: str | None = None  # why it failed or was skipped


class Worker:
    """A process that runs one function at a time. It starts on demand, and after each failure."""

    def __init__(self, cache_directory: str) -> None:
        self._cache_directory = cache_directory
        self._pool: ProcessPoolExecutor | None = None
        self._pid: int | None = None

    def call[T](self, function: Callable[[], T], timeout_seconds: float) -> T:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(
                max_workers=1,
                mp_context=multiprocessing.get_context("spawn"),
                initializer=_initialize_worker,
                initargs=(os.getpid(), self._cache_directory),
            )
        try:
            if self._pid is None:
                self._pid = self._pool.submit(os.getpid).result(CHECK_TIMEOUT_SECONDS)
            return self._pool.submit(_call_with_backend, function).result(timeout_seconds)
        except BaseException:
            self.close()  # after a CUDA error, every later call in that process fails too
            raise

    def close(self) -> None:
        if self._pool is not None:
            self._pool.kill_workers()
            self._pool = None
            # A killed process holds the GPU's memory or the TPU's lock until it has exited.
            for process in multiprocessing.active_children():
                if process.pid == self._pid:
                    process.join(_EXIT_TIMEOUT_SECONDS)
            self._pid = None


def _initialize_worker(parent_pid: int, cache_directory: str) -> None:
    exit_with_parent(parent_pid)
    os.environ["JAXLLM_CACHE"] = cache_directory
    mute_console()


def _call_with_backend[T](function: Callable[[], T]) -> T:
    # In the initializer, an error would reach the parent without its message.
    start_backend()
    autotune.skipped_kernel_warnings.clear()
    result = function()
    # A run that fell back to a slower kernel would otherwise pass, as its warning is muted.
    require(not autotune.skipped_kernel_warnings, " ".join(autotune.skipped_kernel_warnings))
    return result


def run_all_checks(minutes: float | None = None) -> dict[str, Any]:
    """Runs every check that applies to this host's devices.

    Args:
        minutes: the time limit. Checks that have not finished by then are skipped.

    Returns:
        The keys `passed` (no check failed), `complete` (none was skipped), `devices`, `versions`
        and `checks`.
    """
    if minutes is not None and not minutes > 0:
        raise UserError(f"--minutes must be above 0, not {minutes}.")
    deadline = time.monotonic() + 60 * (minutes or math.inf)
    with (
        tempfile.TemporaryDirectory(
            prefix="jaxllm-check-", ignore_cleanup_errors=True
        ) as directory,
        closing(Worker(f"{directory}/cache")) as worker,
    ):
        try:
            devices = worker.call(describe_devices, CHECK_TIMEOUT_SECONDS)
            checks = worker.call(partial(list_checks, Path(directory)), CHECK_TIMEOUT_SECONDS)
        except Exception as error:
            devices = "unknown"
            results = [CheckResult("device initialization", "failed", 0, {}, _report_error(error))]
        else:
            log_info(f"Running {len(checks)} checks on {devices}.")
            results = list(run_checks(checks, worker, deadline))
    return {
        "passed": all(result.status != "failed" for result in results),
        "complete": all(result.status != "skipped" for result in results),
        "devices": devices,
        "versions": get_versions(),
        "checks": [result._asdict() for result in results],
    }


def run_checks(
    checks: Iterable[Check], worker: Worker, deadline: float = math.inf
) -> Iterator[CheckResult]:
    """Yields each check's result.

    Args:
        checks: they run in this order.
        worker: the process that runs them.
        deadline: the value of `time.monotonic` from which checks are skipped.
    """
    for check in checks:
        result = _run_check(check, worker, deadline)
        log_info(f"{result.status:8}{result.name}")
        yield result


def _run_check(check: Check, worker: Worker, deadline: float) -> CheckResult:
    start_time = time.monotonic()

    def get_elapsed_seconds() -> float:
        return round(time.monotonic() - start_time, 1)

    skipped = CheckResult(check.name, "skipped", 0, {}, "The time limit of --minutes was reached.")
    if start_time >= deadline:
        return skipped
    try:
        measurements = worker.call(check.run, min(CHECK_TIMEOUT_SECONDS, deadline - start_time))
    except Exception as error:
        if isinstance(error, TimeoutError) and time.monotonic() >= deadline:
            return skipped
        return CheckResult(check.name, "failed", get_elapsed_seconds(), {}, _report_error(error))
    return CheckResult(check.name, "passed", get_elapsed_seconds(), measurements)


def _report_error(error: Exception) -> str:
    """Returns one line for the table, and logs the worker's traceback of an unexpected error."""
    if isinstance(error, CheckFailed):
        return str(error)
    if isinstance(error, BrokenProcessPool):
        return "The worker process crashed or was killed."
    if isinstance(error, TimeoutError):
        return f"It did not finish within {CHECK_TIMEOUT_SECONDS:g} seconds."
    log_info("".join(traceback.format_exception(error.__cause__ or error)))
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_MAX_ERROR_LENGTH]}"
