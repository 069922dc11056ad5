"""Writes a JAX profiler trace of a range of steps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from jaxllm.console import log_info


@contextmanager
def profile_steps(
    step_range: tuple[int, int] | None, output_directory: str
) -> Iterator[Callable[[int, Any], None]]:
    """Traces the steps in a range.

    Args:
        step_range: The first and the last step to trace, or None to trace nothing.
        output_directory: Where the trace is written.

    Yields:
        A function to call before each step, with the step's number and its input state.
    """
    with ExitStack() as trace:
        is_tracing = False

        def on_step_begin(step: int, state: Any) -> None:
            nonlocal is_tracing
            should_trace = step_range is not None and step_range[0] <= step <= step_range[1]
            if should_trace == is_tracing:
                return
            jax.block_until_ready(state)  # dispatch is asynchronous
            is_tracing = should_trace
            if should_trace:
                message = f"The trace is in {output_directory}. Open it with XProf or Perfetto."
                trace.callback(log_info, message)
                trace.enter_context(jax.profiler.trace(output_directory))
            else:
                trace.close()

        yield on_step_begin
