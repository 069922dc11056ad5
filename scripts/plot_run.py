"""Plots the README's figure from a finished run: its log before step 1, and its loss curves.

jaxllm train quickstart 2> quickstart.log
python scripts/plot_run.py runs/quickstart quickstart.log docs/run.png
"""

import itertools
import json
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

CURVES = (("loss", "training", "#56b4e9"), ("eval_loss", "validation", "#d55e00"))


def plot_log(axes: Axes, log_path: Path) -> None:
    lines = log_path.read_text(encoding="utf-8").split("\n")
    header_lines = itertools.takewhile(lambda line: not line.startswith("step"), lines)
    text = "\n".join(["$ jaxllm train quickstart", *header_lines])
    axes.set(facecolor="#1f2430", xticks=[], yticks=[])
    axes.text(
        0.02, 0.5, text, color="#e6e6e6", va="center", family="monospace", size=9, linespacing=1.45
    )


def plot_losses(axes: Axes, run_directory: Path) -> None:
    lines = (run_directory / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    records = [json.loads(line) for line in lines]
    for key, label, color in CURVES:
        steps = [record["step"] for record in records if key in record]
        losses = [record[key] for record in records if key in record]
        axes.plot(steps, losses, color, label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def main() -> None:
    run_directory, log_path, output_path = map(Path, sys.argv[1:])
    figure = Figure(figsize=(9.5, 2.1))
    plot_log(figure.add_axes((0, 0, 0.67, 1)), log_path)
    plot_losses(figure.add_axes((0.73, 0.22, 0.25, 0.75)), run_directory)
    figure.savefig(output_path, dpi=100)


if __name__ == "__main__":
    main()
