"""Messages and progress on standard error. Text is printed literally, never parsed as markup."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit here, but a run must still save after a reader such as `tee` exits."""
        discard_output(self.file.fileno())


def discard_output(descriptor: int) -> None:
    with open(os.devnull, "w") as null_device:
        os.dup2(null_device.fileno(), descriptor)


console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def mute_console() -> None:
    """Suppresses all messages, so that only the primary host logs."""
    console.quiet = True


def log_info(message: str) -> None:
    console.print(message)


def log_warning(message: str) -> None:
    console.print(f"warning: {message}", style="yellow")


@contextmanager
def show_progress(
    total: float, min_interval_seconds: float = 0
) -> Iterator[Callable[[float, str], None]]:
    """Shows a progress bar on a terminal, and logs plain lines elsewhere.

    Args:
        total: The amount of work.
        min_interval_seconds: The minimum time between two plain lines.

    Yields:
        A function that takes the completed amount and a description.
    """
    if console.is_terminal or console.is_jupyter:
        columns = [BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)]
        with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task("", total=total)
            yield lambda completed, text: bar.update(task, completed=completed, description=text)
        return

    last_log_time = time.monotonic()

    def log_progress(completed: float, text: str) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= min_interval_seconds:
            last_log_time = time.monotonic()
            log_info(text)

    yield log_progress
