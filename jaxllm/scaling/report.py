"""Renders a sweep's report.html."""

from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxllm import storage
from jaxllm.runs.report import render_image, render_page
from jaxllm.scaling.analysis import Result, select_best_runs
from jaxllm.scaling.law import ScalingLaw

_COLUMN_FORMATS = {
    "parameters": ",",
    "tokens": ",",
    "eval_loss": ".4f",
    "eval_bits_per_byte": ".4f",
}


def write_sweep_report(directory: storage.AnyPath, summary: dict[str, Any]) -> None:
    runs = select_best_runs([point for point in summary["points"] if not point["diverged"]])
    body = "".join(f"<p>{escape(line)}</p>" for line in format_findings(summary))
    if "minima" in summary and any(run["budget"] for run in runs):
        body += _render_isoflop_chart(runs, summary["minima"])
    if "law" in summary:
        body += _render_law_chart(runs, ScalingLaw(**summary["law"]), summary.get("prediction"))
    body += _render_run_table(summary["points"])
    storage.write_text(directory / "report.html", render_page(directory.name, body))


def format_findings(summary: dict[str, Any]) -> list[str]:
    """Formats the content of sweep.json as sentences, for the report and the command line."""
    diverged_count = sum(bool(point["diverged"]) for point in summary["points"])
    finished_count = len(summary["points"]) - diverged_count
    lines = [
        f"{finished_count} runs finished, {diverged_count} diverged, "
        f"{summary['unfinished']} remaining."
    ]
    if "best" in summary:
        best = summary["best"]
        lines.append(f"Best: {best['name']}, with a validation loss of {best['eval_loss']:.4f}.")
    if "optimal_parameters" in summary:
        template = "The optimal size for C FLOPs is {factor:.3g} C^{exponent:.3f} parameters."
        lines.append(template.format(**summary["optimal_parameters"]))
    if "law" in summary:
        template = "L(N, D) = {E:.3f} + {A:.4g} / N^{a:.3f} + {B:.4g} / D^{b:.3f}"
        lines.append(template.format(**summary["law"]))
        intervals = (
            f"{name} {low:.3g} to {high:.3g}" for name, (low, high) in summary["intervals"].items()
        )
        lines.append(f"90% intervals: {', '.join(intervals)}.")
    if "prediction" in summary:
        template = (
            "For {budget:g} FLOPs: {parameters:,} parameters on {tokens:,} tokens should reach "
            "{loss:.3f} ({interval[0]:.3f} to {interval[1]:.3f}). Its config is {config}."
        )
        lines.append(template.format(**summary["prediction"]))
    return lines


def _render_run_table(points: list[Result]) -> str:
    rows = ["".join(f"<th>{name}</th>" for name in ["run", *_COLUMN_FORMATS])]
    for point in points:
        if point["diverged"]:
            cells = ["diverged"]
        else:
            cells = [format(point[key], spec) for key, spec in _COLUMN_FORMATS.items()]
        rows.append("".join(f"<td>{escape(cell)}</td>" for cell in [point["name"], *cells]))
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<h2>Runs</h2><table>{table}</table>"


def _render_isoflop_chart(runs: list[Result], minima: list[dict[str, float]]) -> str:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for budget in sorted({run["budget"] for run in runs}):
        curve = sorted(
            (run["parameters"], run["eval_loss"]) for run in runs if run["budget"] == budget
        )
        axes.plot(*zip(*curve, strict=True), "o-", label=f"{budget:g} FLOPs")
    optimal_sizes = [minimum["parameters"] for minimum in minima]
    optimal_losses = [minimum["loss"] for minimum in minima]
    axes.plot(optimal_sizes, optimal_losses, "k*--", markersize=12, label="minimum")
    axes.set(title="IsoFLOP curves", xscale="log", xlabel="parameters", ylabel="validation loss")
    axes.legend()
    return render_image(figure, "Loss by model size, for each budget")


def _render_law_chart(
    runs: list[Result], law: ScalingLaw, prediction: dict[str, Any] | None
) -> str:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    points = [*runs, prediction] if prediction else runs
    sizes = [point["parameters"] for point in points]
    tokens = [point["tokens"] for point in points]
    size_grid, token_grid = np.meshgrid(
        np.geomspace(min(sizes) / 1.5, max(sizes) * 1.5),
        np.geomspace(min(tokens) / 1.5, max(tokens) * 1.5),
    )
    losses = law.predict_loss(size_grid, token_grid)
    contours = axes.contour(size_grid, token_grid, losses, levels=12, linewidths=1)
    axes.clabel(contours, fontsize=8)
    axes.plot(sizes[: len(runs)], tokens[: len(runs)], "k.", label="runs")
    if prediction:
        axes.plot(sizes[-1], tokens[-1], "r*", markersize=12, label="target")
    axes.set(
        title="The fitted loss", xscale="log", yscale="log", xlabel="parameters", ylabel="tokens"
    )
    axes.legend()
    return render_image(figure, "The fitted loss by parameters and tokens")
