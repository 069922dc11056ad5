"""Arguments and output formatting that several commands use."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxllm.errors import UserError

if TYPE_CHECKING:
    from jaxllm.config import Config

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]",
        help="A YAML file or a recipe's name, then settings to override.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

# JSON allows these unescaped, but terminals interpret them or programs split lines at them.
_UNSAFE_CHARACTERS = re.compile("[\x7f-\x9f\u2028\u2029]")


def load_config(arguments: list[str] | None) -> "Config":
    from jaxllm.config import Config

    source, overrides = split_config_arguments(arguments)
    return Config.load(source, *overrides)


def split_config_arguments(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """Splits `[CONFIG] [key=value ...]`.

    Returns:
        The YAML file or recipe name, or None, and the `key=value` overrides.
    """
    if not arguments:
        return None, []
    key, separator, _ = arguments[0].partition("=")
    is_override = bool(separator) and "/" not in key  # a path may contain "=" too
    if is_override:
        return None, arguments
    return arguments[0], arguments[1:]


@contextmanager
def translate_setting_names() -> Iterator[None]:
    """Rewrites a reader's `UserError` to name command options instead of `data` settings."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("data.text_field", "--field")
        message = message.replace("data.encoding", "--encoding")
        message = re.sub(r"'?data\.(fields|columns|csv_quotes|format)", r"--set \g<0>", message)
        # Remove the hints about per-source settings, which only a training config has.
        message = re.sub(r" Where files differ.*|(?<=garble\. Unset --encoding),.*", "", message)
        raise UserError(message) from None


def print_json(value: Any) -> None:
    """Prints one line of JSON. On a UTF-8 stream, printable non-ASCII text is not escaped."""
    is_utf8 = str(sys.stdout.encoding).lower() == "utf-8"
    text = json.dumps(value, ensure_ascii=not is_utf8)
    print(_UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text))


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    """Prints `result` as JSON, or as one `key: value` line for each value that is not None."""
    if as_json:
        print_json(result)
        return
    for key, value in result.items():
        # The log has already shown the samples, with their control characters escaped.
        if value is not None and key != "samples":
            print(f"{key}: {_format_value(value)}")


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{count:,} {name}" for name, count in value.items()]
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value}"
