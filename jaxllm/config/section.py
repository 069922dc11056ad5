"""The base class and field types of config sections, and the messages for invalid settings."""

import difflib
import os
import re
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from jaxllm.errors import UserError

# Names that other trainers use, and that are too different for a match by spelling.
_SUGGESTED_KEYS = {
    "lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "seq_len": "data.seq_len",
    "block_size": "data.seq_len",
    "max_length": "data.seq_len",
}


def _parse_count(value: Any) -> Any:
    """Parses scientific notation, such as `2e9`, which YAML and the command line pass as text."""
    if isinstance(value, bool):
        raise ValueError(f"A count is a number, not {str(value).lower()}.")
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_parse_count)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: str(value) if isinstance(value, os.PathLike) else value),
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_ambiguous_counts(cls, settings: Any) -> Any:
        """Rejects a count such as 1.000, which means one thousand in many locales."""
        if not isinstance(settings, dict):
            return settings
        for name, value in settings.items():
            is_ambiguous = isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value)
            if not is_ambiguous or name not in cls.model_fields:
                continue
            accepts_int = re.search(r"\bint\b", str(cls.model_fields[name].annotation))
            if accepts_int or name in ("warmup", "decay"):
                digits = value.removesuffix(".000")
                raise ValueError(f"{name}={value} is ambiguous. Write {digits}000 or {digits}.")
        return settings

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Validates nested settings.

        Raises:
            UserError: A setting is unknown or invalid. The message has one line for each.
        """
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise UserError(_format_validation_error(error, list_section_keys(cls))) from None


def list_section_keys(section: type[Section], prefix: str = "") -> list[str]:
    """Returns the dotted keys of all settings and subsections of `section`, recursively."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys += list_section_keys(field.annotation, f"{prefix}{name}.")
    return keys


def _format_validation_error(error: ValidationError, valid_keys: list[str]) -> str:
    failures_by_key: dict[str, list[Any]] = {}  # an unknown key has an empty list
    for failure in error.errors():
        path = [str(component) for component in failure["loc"]]
        prefixes = (".".join(path[:length]) for length in range(len(path), 0, -1))
        key = next((prefix for prefix in prefixes if prefix in valid_keys), "")
        if failure["type"] == "extra_forbidden" and key == ".".join(path[:-1]):
            failures_by_key[".".join(path)] = []
        else:
            failures_by_key.setdefault(key, []).append(failure)
    return "\n".join(
        _describe_invalid_value(key, failures)
        if failures
        else _describe_unknown_key(key, valid_keys)
        for key, failures in failures_by_key.items()
    )


def _describe_unknown_key(key: str, valid_keys: list[str]) -> str:
    section, _, name = key.rpartition(".")

    def compute_similarity(valid_key: str) -> float:
        key_matcher = difflib.SequenceMatcher(None, key, valid_key)
        name_matcher = difflib.SequenceMatcher(None, name, valid_key.rpartition(".")[2])
        return key_matcher.ratio() + name_matcher.ratio()

    if _SUGGESTED_KEYS.get(name) in valid_keys:
        return f"Unknown setting {key}. Did you mean {_SUGGESTED_KEYS[name]}?"
    if not section:  # the key may only lack its section
        return f"Unknown setting {key}. Did you mean {max(valid_keys, key=compute_similarity)}?"
    split_keys = (valid_key.rpartition(".") for valid_key in valid_keys)
    section_names = [valid_name for parent, _, valid_name in split_keys if parent == section]
    matches = difflib.get_close_matches(name, section_names, 1, cutoff=0.5)
    if matches:
        return f"Unknown setting {key}. Did you mean {section}.{matches[0]}?"
    return f"Unknown setting {key}. The settings under {section} are: {', '.join(section_names)}."


def _describe_invalid_value(key: str, failures: list[Any]) -> str:
    # A union type fails once for each member. The deepest failure is in the intended member.
    depth = max(len(failure["loc"]) for failure in failures)
    failures = [failure for failure in failures if len(failure["loc"]) == depth]
    first = failures[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    nested_field = f"{first['loc'][-1]}: " if depth > key.count(".") + 2 else ""
    messages = (failure["msg"] for failure in failures)
    reasons = dict.fromkeys(message[0].lower() + message[1:] for message in messages)
    return f"{key} cannot be {first['input']!r}: {nested_field}{', or '.join(reasons)}."
