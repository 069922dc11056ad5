"""Reactions to a metrics record: callbacks, early stopping and best-checkpoint tracking."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxllm.config import CheckpointConfig
from jaxllm.errors import UserError
from jaxllm.parallel import hosts
from jaxllm.runs.best import Goal, choose_better, get_signed_metric
from jaxllm.runs.metrics import MetricsRecord
from jaxllm.runs.run_directory import RunDirectory


@dataclass
class Event:
    """The argument of a callback, which is called at each logged step.

    Attributes:
        step: the step number, from 1.
        metrics: this step's record. On evaluation steps it includes the `eval_` metrics.
        history: all records of the run up to this one, including those from before a resume.
        stopping: whether a callback has called `stop`.
    """

    step: int
    metrics: MetricsRecord
    history: list[MetricsRecord] = field(repr=False)
    stopping: bool = False

    def stop(self) -> None:
        """Ends the run as if this were its last step."""
        self.stopping = True


Callback = Callable[[Event], Any]


def check_callback(callback: Any) -> None:
    """Raises `UserError` if `callback` is a class, or cannot be called with an `Event`."""
    try:
        inspect.signature(callback).bind(None)
    except TypeError:
        name = getattr(callback, "__name__", type(callback).__name__)
        raise UserError(
            f"The callback {name} cannot be called with one argument. A callback is a function of "
            "an event, which has step, metrics, history and stop(). The callbacks of transformers "
            "are not supported; to stop early, use jaxllm.EarlyStopping."
        ) from None
    if inspect.isclass(callback):
        raise UserError(
            f"The callback {callback.__name__} is a class. Pass an instance, {callback.__name__}()."
        )


@dataclass(frozen=True)
class EarlyStopping:
    """A callback that stops the run when a validation metric no longer improves.

    Args:
        patience: the number of consecutive evaluations without improvement that stops the run.
        metric: the key of the metric to monitor.
        min_delta: an improvement must exceed the best value by more than this.
        goal: "lowest" or "highest". By default it is inferred from the name of `metric`.
    """

    patience: int = 3
    metric: str = "eval_loss"
    min_delta: float = 0.0
    goal: Goal | None = None

    def __call__(self, event: Event) -> None:
        if "eval_loss" not in event.metrics:
            return
        _require_metric(self.metric, event.metrics, "EarlyStopping's metric")
        best_value = -math.inf
        evaluations_since_best = 0
        for record in event.history:
            if self.metric not in record:
                continue
            value = get_signed_metric(record, self.metric, self.goal)
            if value > best_value + self.min_delta:
                best_value = value
                evaluations_since_best = 0
            else:
                evaluations_since_best += 1
        if evaluations_since_best >= max(self.patience, 1):
            event.stop()


def _require_metric(metric: str, record: MetricsRecord, setting_name: str) -> None:
    if metric not in record:
        eval_metrics = ", ".join(name for name in record if name.startswith("eval_"))
        raise UserError(
            f"{setting_name} is {metric}, but an evaluation gives {eval_metrics}. "
            "Choose one of those."
        )


class CallbackRunner:
    """Runs callbacks on the primary host, broadcasts their decision, and tracks the best step."""

    def __init__(
        self,
        config: CheckpointConfig,
        callbacks: Sequence[Callback],
        run_directory: RunDirectory,
        progress: dict[str, Any],
    ) -> None:
        self._config = config
        self._callbacks = callbacks
        self._history: list[MetricsRecord] = []  # stays empty on the other hosts

        def load_history() -> None:
            if callbacks:
                self._history.extend(run_directory.read_metrics())

        hosts.run_on_primary_and_broadcast(load_history)
        self.best = hosts.run_on_primary_and_broadcast(
            lambda: run_directory.find_best_record(config, progress)
        )
        self.stopped = False

    def run_callbacks(self, record: MetricsRecord) -> bool:
        """Processes the record of a logged step. All hosts must call this together.

        Returns:
            Whether the step needs a checkpoint, because it is the best so far or a callback has
            stopped the run.
        """
        if self._callbacks:
            self.stopped = hosts.run_on_primary_and_broadcast(lambda: self._dispatch_event(record))
        if self._config.best and "eval_loss" in record:
            _require_metric(self._config.best, record, "checkpoint.best")
            self.best = choose_better(self._config, self.best, record)
        return self.is_best(record["step"]) or self.stopped

    def is_best(self, step: int) -> bool:
        return self.best is not None and self.best["step"] == step

    def to_record(self) -> dict[str, Any]:
        """Returns the state that a checkpoint stores."""
        return {"best": self.best, "stopped": self.stopped}

    def _dispatch_event(self, record: MetricsRecord) -> bool:
        """Calls every callback, and returns whether one of them requested a stop."""
        metrics = dict(record)
        self._history.append(metrics)
        event = Event(record["step"], metrics, self._history)
        for callback in self._callbacks:
            callback(event)
        return event.stopping
