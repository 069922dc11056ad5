"""Renders the curves and settings of one or more runs as a self-contained HTML file."""

import base64
import io
import itertools
import os
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

from jaxllm import storage
from jaxllm.config.sources import read_file
from jaxllm.console import log_warning
from jaxllm.errors import UserError
from jaxllm.runs.metrics import MetricsRecord
from jaxllm.runs.run_directory import RunDirectory
from jaxllm.storage import AnyPath

# These charts come first. Other metrics follow in alphabetical order, titled by their keys.
_CHART_TITLES = {
    "loss": "Training loss",
    "eval_loss": "Validation loss",
    "eval_bits_per_byte": "Validation bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Tokens per second",
}
# The heading and the number format of each column in the summary table.
_SUMMARY_COLUMNS = {
    "step": ("Steps", ","),
    "tokens": ("Tokens", ","),
    "loss": ("Training loss", ".4f"),
    "eval_loss": ("Validation loss", ".4f"),
    "eval_bits_per_byte": ("Bits per byte", ".4f"),
    "skipped_steps": ("Skipped steps", ","),
}
_UNCHARTED_KEYS = {"step", "tokens", "skipped_steps"}
_EXPERT_LOAD_PREFIX = "expert_load/"
_INITIAL_PREFIX = "initial_"
_FIGURE_SIZE = (6, 3.4)
_MARKER_POINT_LIMIT = 40
# The Okabe-Ito palette, which is distinguishable with color blindness.
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
_LINE_STYLES = ["solid", "dashed", "dotted"]
_HTML_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="generator" content="jaxllm">
<meta name="viewport" content="width=device-width"><style>
body { font: 15px system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem;
  color: #222 }
div { overflow-x: auto }
table { border-collapse: collapse; margin-bottom: 1rem; font-variant-numeric: tabular-nums }
th, td { padding: .3rem 1.5rem .3rem 0; text-align: left; border-bottom: 1px solid #ddd }
thead { color: #666 }
i { display: inline-block; width: 1.5rem; margin-right: .5rem; vertical-align: middle }
img { width: 34rem; max-width: 100% }
pre { background: #f5f5f5; padding: 1rem; overflow-x: auto }
samp { white-space: pre-wrap }
</style>"""


class _RunSeries(NamedTuple):
    name: str
    records: list[MetricsRecord]
    color: str
    line_style: str

    @property
    def label(self) -> str:
        """The legend entry. It is HTML because the charts' font lacks most scripts."""
        swatch = f'<i style="border-top: 3px {self.line_style} {self.color}"></i>'
        return swatch + escape(self.name)


def write_comparison_report(run_paths: Sequence[str], output_path: str | None = None) -> AnyPath:
    """Writes a report on one or more runs.

    Args:
        run_paths: The run directories.
        output_path: The HTML file. The default is the run's report.html, or for several runs
            comparison.html.

    Returns:
        The path of the report.

    Raises:
        UserError: If a path is not a run directory, or the output would replace another file.
    """
    runs = [RunDirectory(path) for path in run_paths]
    for run in runs:
        if not (run.config.exists() and run.metrics.exists()):
            raise UserError(
                f"{run.path} is not a run directory. Name the `out` of a run that has started."
            )
    default_path = runs[0].report if len(runs) == 1 else "comparison.html"
    path = storage.resolve_path(output_path or default_path)
    if not _may_overwrite(path):
        raise UserError(f"{path} exists and is not a report. Choose another --out.")
    storage.check_writable(path.parent)
    storage.write_text(path, _render_runs(runs))
    return path


def write_report(run: RunDirectory) -> None:
    """Writes a run's report.html, unless the user has a file of that name."""
    if _may_overwrite(run.report):
        storage.write_text(run.report, _render_runs([run]))
    else:
        log_warning(
            f"{run.report} was not written by jaxllm, so it is not overwritten. "
            "For the curves, use `jaxllm report` with --out."
        )


def render_page(title: str, body_html: str) -> str:
    heading = escape(title)
    return f"{_HTML_HEAD}<title>{heading}</title><h1>{heading}</h1>{body_html}</html>\n"


def render_image(figure: Any, alt_text: str) -> str:
    """Returns a matplotlib figure as an <img> element with embedded SVG."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    encoded_svg = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(alt_text)}" src="data:image/svg+xml;base64,{encoded_svg}">'


def _may_overwrite(path: AnyPath) -> bool:
    return storage.is_missing_or_empty(path) or storage.is_written_by_jaxllm(
        path, storage.REPORT_MARKER
    )


def _render_runs(runs: Sequence[RunDirectory]) -> str:
    all_series = _read_series(runs)
    latest_values = [
        {key: value for record in series.records for key, value in record.items()}
        for series in all_series
    ]
    sections = [_render_summary(all_series, latest_values)]
    sections += [_render_chart(key, all_series) for key in _list_chart_keys(latest_values)]
    sections += map(_render_expert_load, all_series)
    sections += map(_render_samples, all_series)
    if len(runs) == 1:
        title = all_series[0].name
        config_yaml = runs[0].config.read_text(encoding="utf-8")
        sections.append(f"<h2>Settings</h2><pre>{escape(config_yaml)}</pre>")
    else:
        title = f"{len(runs)} runs"
        sections.append(f"<h2>Settings that differ</h2>{_render_differences(runs, all_series)}")
    return render_page(title, "".join(sections))


def _read_series(runs: Sequence[RunDirectory]) -> list[_RunSeries]:
    """Reads each run's metrics, and names the run by its path without the common prefix."""
    parents = [str(run.path.parent).lstrip("/") for run in runs]
    common_prefix = os.path.commonpath(parents) + "/"
    styles = itertools.cycle(itertools.product(_LINE_STYLES, _COLORS))
    all_series = []
    for run in runs:
        name = str(run.path).lstrip("/").removeprefix(common_prefix)
        records = _prepend_initial_record(run.read_history())
        line_style, color = next(styles)
        all_series.append(_RunSeries(name, records, color, line_style))
    return all_series


def _prepend_initial_record(records: list[MetricsRecord]) -> list[MetricsRecord]:
    """Moves the metrics measured before the first step into a record of step 0."""
    first_record = records[0] if records else {}
    initial_values = {
        key.removeprefix(_INITIAL_PREFIX): value
        for key, value in first_record.items()
        if key.startswith(_INITIAL_PREFIX)
    }
    if not initial_values:
        return records
    later_records = [
        {key: value for key, value in record.items() if not key.startswith(_INITIAL_PREFIX)}
        for record in records
    ]
    return [{"step": 0, "tokens": 0} | initial_values, *later_records]


def _list_chart_keys(latest_values: list[MetricsRecord]) -> list[str]:
    logged_keys = {key for values in latest_values for key in values}
    numeric_keys = {
        key
        for values in latest_values
        for key, value in values.items()
        if isinstance(value, int | float) and not key.startswith(_EXPERT_LOAD_PREFIX)
    }
    titled_keys = [key for key in _CHART_TITLES if key in logged_keys]
    return titled_keys + sorted(numeric_keys - _CHART_TITLES.keys() - _UNCHARTED_KEYS)


def _render_summary(all_series: Sequence[_RunSeries], latest_values: list[MetricsRecord]) -> str:
    headings = ["Run", *(heading for heading, _ in _SUMMARY_COLUMNS.values())]
    rows = [
        [series.label, *(_format_summary_value(values, key) for key in _SUMMARY_COLUMNS)]
        for series, values in zip(all_series, latest_values, strict=True)
    ]
    return _render_table(headings, rows)


def _format_summary_value(values: MetricsRecord, key: str) -> str:
    if key not in values:
        return ""
    if values[key] is None:
        return "not finite"
    _, number_format = _SUMMARY_COLUMNS[key]
    return format(values[key], number_format)


def _render_samples(series: _RunSeries) -> str:
    """Shows the samples of the first, the middle and the last evaluation."""
    records = [record for record in series.records if record.get("samples")]
    if not records:
        return ""
    indices = sorted({0, len(records) // 2, len(records) - 1})
    rows = [
        [f"{records[index]['step']:,}", f"<samp>{escape(text)}</samp>"]
        for index in indices
        for text in records[index]["samples"]
    ]
    return f"<h2>Samples of {series.label}</h2>{_render_table(['Step', 'Text'], rows)}"


def _render_differences(runs: Sequence[RunDirectory], all_series: Sequence[_RunSeries]) -> str:
    configs = [read_file(str(run.config)) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "out")
    rows = []
    for key in keys:
        values = ["" if config.get(key) is None else str(config[key]) for config in configs]
        if len(set(values)) > 1:
            rows.append([escape(text) for text in (key, *values)])
    return _render_table(["Setting", *(series.label for series in all_series)], rows)


def _render_table(headings: list[str], rows: list[list[str]]) -> str:
    """The cells are HTML, so callers escape their text."""
    header = "".join(f"<th>{heading}" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows)
    return f"<div><table><thead><tr>{header}<tbody>{body}</table></div>"


def _render_chart(key: str, all_series: Sequence[_RunSeries]) -> str:
    from matplotlib.figure import Figure

    # Several runs are plotted against tokens, because their batch sizes may differ.
    x_key = "step" if len(all_series) == 1 else "tokens"
    title = _CHART_TITLES.get(key, key)
    figure = Figure(figsize=_FIGURE_SIZE)
    figure.subplots_adjust(left=0.13, bottom=0.15, right=0.97)
    axes = figure.subplots()
    for series in all_series:
        records = [record for record in series.records if record.get(key) is not None]
        if records:
            axes.plot(
                [record[x_key] for record in records],
                [record[key] for record in records],
                marker="." if len(records) < _MARKER_POINT_LIMIT else None,
                color=series.color,
                linestyle=series.line_style,
            )
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x_key)
    axes.grid(alpha=0.3)
    return render_image(figure, title)


def _render_expert_load(series: _RunSeries) -> str:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    records = [record for record in series.records if f"{_EXPERT_LOAD_PREFIX}max/0" in record]
    if not records:
        return ""
    keys = [key for key in records[0] if key.startswith(_EXPERT_LOAD_PREFIX)]
    layer_count = sum(key.startswith(f"{_EXPERT_LOAD_PREFIX}max") for key in keys)
    steps = [record["step"] for record in records]
    figure = Figure(figsize=_FIGURE_SIZE, layout="tight")
    axes = figure.subplots()
    for key in keys:
        layer_index = int(key.rpartition("/")[2])
        color = colormaps["viridis"](layer_index / layer_count)
        axes.plot(steps, [record[key] for record in records], color=color, linewidth=1)
    title = "Load of each layer's most and least loaded expert"
    axes.set(
        title=title, xlabel="step; later layers are lighter", ylabel="load / uniform load", ylim=0
    )
    return f"<h2>Experts of {series.label}</h2>{render_image(figure, title)}"
