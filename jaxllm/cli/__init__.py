"""The command line: argument parsing and printing.

Each command imports its dependencies when it runs, so that `--help` is fast.
"""

import io
import sys
from typing import Annotated

import typer

from jaxllm.cli import (
    check,
    curate,
    data,
    evaluate,
    export,
    generate,
    plan,
    report,
    sweep,
    tokenizer,
    train,
)
from jaxllm.cli.plugins import GlobalPlugins
from jaxllm.errors import TrainingError, UserError

_COMMANDS_WITHOUT_PLUGINS = ("cache", "check")  # these read no config and open no user's model

app = typer.Typer(
    help="Train a language model from your own text, and load it in Hugging Face transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(train.app)
app.add_typer(export.app)
app.add_typer(generate.app)
app.add_typer(evaluate.app)
app.add_typer(plan.app)
app.add_typer(report.app)
app.add_typer(data.cache_app)
app.add_typer(curate.app)
app.add_typer(sweep.app)
app.add_typer(check.app)
app.add_typer(data.app, name="data")
app.add_typer(tokenizer.app, name="tokenizer")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"jaxllm {version('jaxllm')}, jax {version('jax')}")
        raise typer.Exit


@app.callback()
def _check_global_options(
    context: typer.Context,
    plugins: GlobalPlugins = None,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    command = context.invoked_subcommand
    if plugins and command in _COMMANDS_WITHOUT_PLUGINS:
        raise UserError(f"--plugin has no effect on `jaxllm {command}`. Remove it.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape the characters that the terminal's encoding cannot represent.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="jaxllm")
    except (UserError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
