"""Analyzes a sweep's results: the best point, the IsoFLOP minima, and the scaling law."""

import itertools
import math
from typing import Any

import numpy as np

from jaxllm.config import Config
from jaxllm.console import log_warning
from jaxllm.scaling.law import (
    MIN_POINTS,
    ScalingFit,
    ScalingLaw,
    compute_confidence_interval,
    find_isoflop_minimum,
    fit_law,
)
from jaxllm.scaling.points import ModelSize, iter_model_sizes

Result = dict[str, Any]  # the content of a point.json


def analyze_results(results: list[Result]) -> tuple[dict[str, Any], ScalingFit | None]:
    """Summarizes the finished points of a sweep.

    Returns:
        The summary for sweep.json, and the scaling law if the runs are sufficient to fit one.
    """
    summary: dict[str, Any] = {"points": results}
    converged = [result for result in results if not result["diverged"]]
    if not converged:
        return summary, None
    # Per-token losses are not comparable between tokenizers.
    has_one_tokenizer = len({result["tokenizer"] for result in converged}) == 1
    metric = "eval_loss" if has_one_tokenizer else "eval_bits_per_byte"
    summary["best"] = min(converged, key=lambda result: result[metric])
    _warn_of_grid_edges(results, summary["best"])
    if not has_one_tokenizer:
        return summary, None

    runs = select_best_runs(converged)
    minima = _find_isoflop_minima(runs)
    summary["minima"] = minima
    if len(minima) > 1:
        log_budgets = np.log([minimum["budget"] for minimum in minima])
        log_sizes = np.log([minimum["parameters"] for minimum in minima])
        exponent, intercept = np.polyfit(log_budgets, log_sizes, 1)
        summary["optimal_parameters"] = {"factor": math.exp(intercept), "exponent": float(exponent)}

    sizes = [run["parameters"] for run in runs]
    tokens = [run["tokens"] for run in runs]
    if len(runs) < MIN_POINTS or len(set(sizes)) < 3 or len(set(tokens)) < 3:
        return summary, None
    fit = fit_law(sizes, tokens, [run["eval_loss"] for run in runs])
    summary["law"] = fit.law._asdict()
    intervals = {
        name: compute_confidence_interval([getattr(law, name) for law in fit.bootstrap_laws])
        for name in ScalingLaw._fields
    }
    summary["intervals"] = intervals
    uncertain_names = [name for name in ("a", "b") if intervals[name][1] > 3 * intervals[name][0]]
    if uncertain_names:
        log_warning(
            f"The runs do not constrain the exponent {' or '.join(uncertain_names)}. "
            "Add budgets before relying on a prediction."
        )
    return summary, fit


def _find_isoflop_minima(runs: list[Result]) -> list[dict[str, float]]:
    """Returns each budget's optimal size and loss, and warns of a budget that has no minimum."""
    minima = []
    for budget in sorted({run["budget"] for run in runs if run["budget"]}):
        sizes = [run["parameters"] for run in runs if run["budget"] == budget]
        losses = [run["eval_loss"] for run in runs if run["budget"] == budget]
        minimum = find_isoflop_minimum(sizes, losses)
        if minimum:
            minima.append({"budget": budget, "parameters": minimum[0], "loss": minimum[1]})
        else:
            action = "Raise" if np.argmin(losses) == np.argmin(sizes) else "Lower"
            log_warning(
                f"The best model size for {budget:g} FLOPs is at the edge of the swept range. "
                f"{action} sweep.tokens_per_parameter."
            )
    return minima


def select_best_runs(results: list[Result]) -> list[Result]:
    """Keeps the run with the lowest loss for each combination of model size and run length."""
    best_runs = {}
    for run in sorted(results, key=lambda result: -result["eval_loss"]):
        best_runs[run["parameters"], run["budget"] or run["tokens"]] = run
    return list(best_runs.values())


def recommend_config(
    base_config: Config, vocab_size: int, budget: float, fit: ScalingFit
) -> tuple[Config, dict[str, Any]]:
    """Finds the compute-optimal model size and run length.

    Args:
        base_config: The config whose model is scaled.
        vocab_size: The tokenizer's vocabulary size.
        budget: The compute budget in FLOPs.
        fit: The fitted scaling law.

    Returns:
        The config with the lowest predicted loss, and the prediction for sweep.json.
    """

    def predict_loss(law: ScalingLaw, size: ModelSize) -> float:
        return float(law.predict_loss(size.parameter_count, budget / size.flops_per_token))

    sizes = iter_model_sizes(base_config, vocab_size)
    candidates = [next(sizes)]
    # No model is worth training on fewer tokens than it has parameters.
    candidates += itertools.takewhile(
        lambda size: size.parameter_count * size.flops_per_token < budget, sizes
    )
    best_size = min(candidates, key=lambda size: predict_loss(fit.law, size))
    config = best_size.build_config(base_config, budget)
    bootstrap_losses = [predict_loss(law, best_size) for law in fit.bootstrap_laws]
    return config, {
        "budget": budget,
        "parameters": best_size.parameter_count,
        "tokens": config.train.tokens,
        "loss": predict_loss(fit.law, best_size),
        "interval": compute_confidence_interval(bootstrap_losses),
    }


def _warn_of_grid_edges(results: list[Result], best: Result) -> None:
    for key, best_value in best["settings"].items():
        try:
            values = {float(result["settings"][key]) for result in results}
        except (TypeError, ValueError):
            continue
        if key != "seed" and len(values) > 2 and float(best_value) in (min(values), max(values)):
            log_warning(
                f"The best {key} ({best_value}) is at the edge of the grid. "
                "A better value may be outside it."
            )
