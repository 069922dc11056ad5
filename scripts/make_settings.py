"""Generates docs/settings.md from the config schema and the comment above each field.

python scripts/make_settings.py
"""

import functools
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxllm.config import Config
from jaxllm.config.section import Section
from jaxllm.model.families import list_family_names
from jaxllm.tasks import get_objectives

PAGE = Path(__file__).parents[1] / "docs/settings.md"
INTRODUCTION = """\
<!-- Written by scripts/make_settings.py. To change a description, edit the field's comment in
jaxllm/config/. -->

# Settings

This page lists every setting of a run. [Curation](curation.md#settings) and
[sweeps](sweeps.md#settings) have additional settings, which are listed on their pages.

Write settings in a YAML file, nested by section, or as `section.key=value` after the command. On
the command line, lists and mappings use YAML's inline form, as in `'data.train=[a.txt, b.txt]'`,
and `null` unsets a value. Relative paths are resolved against the working directory. An unknown key
is an error, which suggests the closest key of its section.

An empty default means that the setting is unset. A key that contains `[]` applies to each entry of
a list. A name in parentheses is the usual term for a setting, and is not accepted as a key.

A count with a leading zero is decimal, so `010` is ten. `1.000` is rejected as a count, because it
may mean one thousand. Settings may be nested 32 levels deep, and YAML aliases may expand to at most
one million characters.
"""
SECTION_NOTES = {
    "model": "A family accepts only the settings of its architecture. See [Models](models.md).",
    "lora": "See [LoRA](lora.md).",
    "dpo": "See [Alignment](alignment.md).",
    "kto": "See [Alignment](alignment.md#kto).",
    "distill": "See [Distillation](distillation.md).",
    "grpo": "See [Alignment](alignment.md). "
    "Each reward has one of `verifier`, `function`, `model` and `judge`.",
    "ppo": "See [Alignment](alignment.md).",
    "tokenizer": "The other keys do not apply when `path` is set. See [Tokenizers](tokenizers.md).",
    "data": "See [Data](data.md) for text, and [Fine-tuning](fine-tuning.md) for examples.",
    "train": "[Training](training.md#what-is-sized-for-you) explains how unset sizes are derived, "
    "and [Performance](performance.md) explains precision and memory.",
    "optimizer": "See [Fine-tuning](fine-tuning.md#defaults) for the defaults with `init`, "
    "and [muP](sweeps.md#mup).",
    "mesh": "The product of the sizes is the number of devices, and one size may be -1. "
    "See [the mesh](scaling.md#the-mesh).",
    "cluster": "You need these only for [hosts that are not detected](scaling.md#hosts).",
    "checkpoint": "See [Checkpoints](checkpoints.md).",
}
REGISTRIES = {"objective": get_objectives, "model.family": list_family_names}
get_source = functools.cache(inspect.getsource)


def read_description(section: type[Section], name: str) -> str:
    """Returns the comment above a field, or else that above the inherited field it overrides.

    Raises:
        ValueError: The field has no comment.
    """
    for cls in section.__mro__[: section.__mro__.index(Section)]:
        match = re.search(rf"^((?:    # .*\n)+)    {name}: ", get_source(cls), re.MULTILINE)
        if match:
            return " ".join(line.removeprefix("    # ") for line in match[1].splitlines())
    raise ValueError(f"{section.__name__}.{name} has no description. Write a comment above it.")


def iter_nested_types(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from iter_nested_types(argument)


def is_section(annotation: Any) -> bool:
    is_class = get_origin(annotation) is None and isinstance(annotation, type)
    return is_class and issubclass(annotation, Section)


def format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default is None or default in ([], {}):
        return ""
    text = re.sub(r"\.0\b", "", json.dumps(default).replace('"', ""))
    return f"`{text.replace('e-0', 'e-')}`"


def list_choices(key: str, types: list[Any]) -> list[str]:
    if key in REGISTRIES:
        return [f"`{name}`" for name in REGISTRIES[key]()]
    literals = [annotation for annotation in types if get_origin(annotation) is Literal]
    choices = [f"`{value}`" for literal in literals for value in get_args(literal)]
    if len(choices) == 1 and int in types:
        return ["a number", *choices]
    if len(choices) == 1 and bool in types:
        return ["`true`", "`false`", *choices]
    return choices


def iter_settings(section: type[Section], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Yields the key, default and description of every setting of `section`, recursively."""
    for name, field in section.model_fields.items():
        key = prefix + name
        types = list(iter_nested_types(field.annotation))
        if is_section(field.annotation):
            yield from iter_settings(field.annotation, f"{key}.")
            continue
        description = read_description(section, name)
        choices = list_choices(key, types)
        if choices:
            description += f" Choices: {', '.join(choices)}."
        yield key, format_default(field), description
        for entry_section in filter(is_section, types):
            yield from iter_settings(entry_section, f"{key}[].")


def render_page() -> str:
    """Returns the Markdown of docs/settings.md."""
    rows_by_section: dict[str, list[str]] = {}
    for key, default, description in iter_settings(Config):
        section_name = key.partition(".")[0] if "." in key else "The run"
        escaped_description = description.replace("|", r"\|")
        row = f"| `{key}` | {default} | {escaped_description} |\n"
        rows_by_section.setdefault(section_name, []).append(row)
    text = INTRODUCTION
    for section_name, rows in rows_by_section.items():
        text += f"\n## {section_name}\n\n"
        if section_name in SECTION_NOTES:
            text += f"{SECTION_NOTES[section_name]}\n\n"
        text += "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)
    return text


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
