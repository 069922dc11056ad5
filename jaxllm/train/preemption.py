"""Unscheduled checkpoints, triggered by a signal or a timer at the same step on every host."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, Self

from jaxllm.console import discard_output
from jaxllm.parallel import hosts


class PreemptionHandler:
    """A context manager that defers SIGTERM, SIGHUP and the first SIGINT until the next `poll`.

    Args:
        interval_minutes: the time after which a checkpoint is due, or None for no timer.
        check_health: called on each host by `poll`. If it raises on one, `poll` raises on all.

    Attributes:
        signal: the number of the signal for which all hosts stop, or 0.
        save_due: whether the last `poll` found a signal or an expired timer on any host.
    """

    def __init__(self, interval_minutes: float | None, check_health: Callable[[], None]) -> None:
        self.signal = 0
        self.save_due = False
        self._interval_minutes = interval_minutes
        self._check_health = check_health
        self._local_signal = 0
        self._previous_handlers: dict[int, Any] = {}
        self._last_save_time = time.monotonic()
        self._terminal_descriptors = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        signal_numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            signal_numbers.append(signal.SIGHUP)
        self._previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in signal_numbers
        }
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)

    def poll(self) -> bool:
        """Updates `signal` and `save_due`. All hosts must call this together.

        Returns:
            Whether the run must stop.
        """
        host_statuses = hosts.run_and_all_gather(self._get_local_status)
        host_signals, timers_expired = zip(*host_statuses, strict=True)
        self.signal = max(host_signals)
        self.save_due = bool(self.signal) or any(timers_expired)
        return bool(self.signal)

    def record_save(self) -> None:
        self._last_save_time = time.monotonic()

    def raise_signal(self) -> NoReturn:
        """Ends the program as the deferred signal would have."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self.signal)

    def _get_local_status(self) -> tuple[int, bool]:
        """Returns the signal that this host received, and whether its timer has expired."""
        self._check_health()
        if self._interval_minutes is None:
            return self._local_signal, False
        elapsed_seconds = time.monotonic() - self._last_save_time
        return self._local_signal, elapsed_seconds >= 60 * self._interval_minutes

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and self._local_signal == signal.SIGINT:
            raise KeyboardInterrupt
        if signal_number == signal.SIGHUP:  # writing to a closed terminal would raise
            for descriptor in self._terminal_descriptors:
                discard_output(descriptor)
        self._local_signal = signal_number
