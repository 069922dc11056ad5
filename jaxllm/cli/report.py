"""`jaxllm report`."""

from typing import Annotated

import typer

from jaxllm.cli.common import AsJson, print_result
from jaxllm.cli.plugins import Plugins

app = typer.Typer()


@app.command("report")
def write_report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Run directories, finished or not.")
    ],
    output_path: Annotated[
        str | None,
        typer.Option("--out", help="By default the run's report.html, or ./comparison.html."),
    ] = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Chart one run, or several side by side, in an HTML file."""
    from jaxllm.runs.report import write_comparison_report

    report_path = write_comparison_report(runs, output_path)
    print_result({"report": str(report_path)}, as_json)
