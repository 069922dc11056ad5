"""The arguments and options of the commands that open a model."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from jaxllm.errors import UserError

if TYPE_CHECKING:
    from jaxllm.config import DataConfig

ModelSource = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A run directory or one of its checkpoints, a Hugging Face directory or a hub name.",
    ),
]
Step = Annotated[
    int | None, typer.Option(help="The checkpoint to load; by default the best or the latest.")
]
ComputeDtype = Annotated[
    Literal["auto", "float32", "bfloat16"],
    typer.Option(help="auto is float32 on a CPU, and bfloat16 elsewhere."),
]
Encoding = Annotated[str, typer.Option(help="The encoding of the files.")]
DataOverrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="How to read the files, as in data.fields.prompt=query."
    ),
]


def load_data_config(
    overrides: list[str] | None, encoding: str, text_field: str | None = None
) -> "DataConfig":
    """Builds the `data` section that says how to read a command's input files.

    Args:
        overrides: the values of `--set`, which take precedence over the other arguments.
        encoding: the value of `--encoding`.
        text_field: the value of `--field`.

    Raises:
        UserError: if an override is outside the `data` section, or applies only to training.
    """
    from jaxllm.config import Config

    overrides = overrides or []
    for override in overrides:
        if not override.startswith("data."):
            raise UserError(
                "--set takes only settings under data, which say how to read the files, "
                f"and not {override}."
            )
    base_config = Config.load(None, data={"text_field": text_field, "encoding": encoding})
    override_values = Config.load(None, *overrides).given()
    data_config = base_config.replace(override_values).data
    if data_config.chat_template:
        raise UserError(
            "data.chat_template is for training. Inference uses the model's template. Remove it."
        )
    return data_config
