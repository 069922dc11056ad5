"""`jaxllm curate`."""

from typing import Annotated

import typer

from jaxllm.cli.common import AsJson, print_result
from jaxllm.cli.plugins import Plugins

app = typer.Typer()


@app.command()
def curate(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files, directories, globs or URLs.")
    ],
    output_directory: Annotated[
        str,
        typer.Option(
            "--out", metavar="DIR", help="The directory for kept/, removed/ and report.html."
        ),
    ],
    config_path: Annotated[
        str | None, typer.Option("--config", metavar="FILE", help="A YAML file of settings.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="key=value", help="A setting to override.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="The number of processes; by default one per core.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")
    ] = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Extract, filter and deduplicate raw text. Run it again to resume."""
    from jaxllm.config.curate import CurateConfig
    from jaxllm.curate import job

    config = CurateConfig.load(config_path, *(overrides or ()))
    summary = job.curate(files, output_directory, config, workers=workers, ray=ray)
    print_result(summary, as_json)
