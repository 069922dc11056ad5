"""`jaxllm export`."""

from typing import Annotated, Literal

import typer

from jaxllm.cli.common import AsJson, print_result
from jaxllm.cli.model_options import ModelSource, Step
from jaxllm.cli.plugins import Plugins

app = typer.Typer()


@app.command("export")
def export_model(
    source: ModelSource,
    output_path: Annotated[
        str, typer.Argument(metavar="OUT", help="A new directory, or for gguf a new file.")
    ],
    output_format: Annotated[
        Literal["hf", "gguf", "peft"],
        typer.Option(
            "--format", help="hf is for transformers, gguf for llama.cpp; peft is a LoRA adapter."
        ),
    ] = "hf",
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32 (default for hf), bfloat16; for gguf also float16 (default), q8_0."
        ),
    ] = None,
    step: Step = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Write a model in a format that other tools load."""
    from jaxllm.hub.export import export

    exported_path = export(source, output_path, dtype, step, output_format)
    print_result({"out": str(exported_path)}, as_json)
