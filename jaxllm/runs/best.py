"""Compares evaluations, for the best checkpoint and for early stopping."""

import math
from typing import Literal

from jaxllm.config import CheckpointConfig
from jaxllm.runs.metrics import MetricsRecord

Goal = Literal["lowest", "highest"]
_MINIMIZED_SUFFIXES = ("loss", "bits_per_byte", "perplexity", "error")


def get_goal(metric: str, explicit_goal: Goal | None) -> Goal:
    """Returns `explicit_goal`, or else the goal that the metric's name implies."""
    if explicit_goal:
        return explicit_goal
    return "lowest" if metric.endswith(_MINIMIZED_SUFFIXES) else "highest"


def get_signed_metric(record: MetricsRecord, metric: str, goal: Goal | None) -> float:
    """Returns the metric, signed so that higher is better; -inf if it is absent or not finite."""
    value = record.get(metric)
    if value is None or not math.isfinite(value):
        return -math.inf
    return -value if get_goal(metric, goal) == "lowest" else value


def choose_better(
    config: CheckpointConfig, best: MetricsRecord | None, record: MetricsRecord
) -> MetricsRecord | None:
    """Updates the best evaluation.

    Args:
        config: Names the metric and its goal.
        best: The step and the metric of the best evaluation so far.
        record: A new evaluation.

    Returns:
        The step and the metric of `record` if it improves on `best`, and otherwise `best`.
    """
    metric = config.best
    if not metric:
        return best
    score = get_signed_metric(record, metric, config.best_is)
    best_score = get_signed_metric(best or {}, metric, config.best_is)
    if score > best_score:
        return {"step": record["step"], metric: record[metric]}
    return best
