"""`jaxllm check`."""

from collections import Counter
from typing import Annotated, Any

import typer

from jaxllm.cli.common import AsJson, print_json

app = typer.Typer()


@app.command()
def check(
    minutes: Annotated[
        float | None, typer.Option(help="Skip the checks that have not finished by then.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run every objective and kernel on this machine's devices, and measure their speed.

    Prints a table for a bug report, and exits with status 1 if any check failed.
    """
    from jaxllm.check.runner import run_all_checks

    report = run_all_checks(minutes)
    if as_json:
        print_json(report)
    else:
        print(_format_report(report))
    if not report["passed"]:
        raise typer.Exit(1)


def _format_report(report: dict[str, Any]) -> str:
    """Returns Markdown that is also aligned in a terminal."""
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    status_counts = Counter(result["status"] for result in report["checks"])
    summary = ", ".join(
        f"{status_counts[status]} {status}" for status in ("passed", "failed", "skipped")
    )
    table = _format_table(report["checks"])
    return f"Devices: {report['devices']}\nVersions: {versions}\n\n{table}\n\n{summary}"


def _format_table(results: list[dict[str, Any]]) -> str:
    rows = [("Check", "Result", "Seconds", "Details")]
    for result in results:
        measurements = ", ".join(
            _format_measurement(name, value) for name, value in result["measurements"].items()
        )
        details = (result["message"] or measurements).replace("|", r"\|")
        rows.append((result["name"], result["status"], f"{result['seconds']:.1f}", details))
    name_width = max(len(name) for name, *_ in rows)
    rows.insert(1, ("-" * name_width, "-" * 7, "-" * 7, "-" * 7))
    return "\n".join(
        f"| {name:{name_width}} | {status:7} | {seconds:>7} | {details} |"
        for name, status, seconds, details in rows
    )


def _format_measurement(name: str, value: float | str | None) -> str:
    if name == "tokens_per_s":
        return f"{value:,} tokens/s"
    if name == "mfu":
        return "MFU unknown for this device" if value is None else f"MFU {value:.1%}"
    label = name.replace("_", " ")
    return f"{label} {value:.3g}" if isinstance(value, float) else f"{label} {value}"
