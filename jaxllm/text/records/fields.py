"""Records and their fields: parsing, renaming, training flags and tracking of unused fields."""

import ast
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from jaxllm.errors import UserError
from jaxllm.text.diagnostics import record_diagnostic
from jaxllm.text.files.formats import get_suffixes

# An example is tokenized in one call, which takes about 300 bytes of memory per character.
MAX_EXAMPLE_CHARACTERS = 1 << 21
UNUSED_FIELDS = "Unused fields"

# Each mapping gives, for a flag's name, the value that excludes a record from training.
FLAGS = dict.fromkeys(("train", "trainable", "should_train", "use_for_training"), False)
FLAGS |= dict.fromkeys(("do_not_train", "no_train", "exclude_from_training"), True)
_WEIGHT_FLAGS = (
    "weight",
    "loss",
    "loss_weight",
    "loss_mask",
    "step_loss_mask",
    "training",
    "sample_weight",
)
_MASK_FLAGS = ("masked", "mask", "skip", "ignore", "exclude")
_KTO_FLAGS = ("label", "kto_tag", "desirable")
CHAT_FLAGS = FLAGS | dict.fromkeys(_WEIGHT_FLAGS, False) | dict.fromkeys(_MASK_FLAGS, True)
REPLY_FLAGS = CHAT_FLAGS | dict.fromkeys(_KTO_FLAGS, False)

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_MESSAGE_KEYS = ("role", "content", "reasoning_content", "weight")

FieldMapping = Mapping[str, str | list[str] | None]


class RecordError(UserError):
    """An error in one record. The message starts with the record's location."""


class Record(NamedTuple):
    """A table row, a JSON value, or an entire plain-text file.

    Attributes:
        file: The file name.
        line: The 1-based number of the line or row.
        value: The parsed value. For a plain-text file, an iterator over blocks of its text.
        unit: What `line` counts: "line" or "row".
        diagnostics: The counter that receives this record's diagnostics, if any.
    """

    file: str
    line: int
    value: Any
    unit: str = "line"
    diagnostics: Counter[str] | None = None

    def make_error(self, message: str) -> UserError:
        return RecordError(f"{self.file}, {self.unit} {self.line}: {message}")

    def make_missing_error(self, problem: str, hint: str) -> UserError:
        """Returns an error about a missing field, which lists the fields that are present."""
        names = list(self.value)[:20] if isinstance(self.value, dict) else []
        listing = ", ".join(repr(str(name)[:40]) for name in names) or "none"
        if {"csv", "tsv"}.intersection(get_suffixes(self.file)):
            hint += (
                " Remove any lines above a table's header. If it has no header, name its columns "
                "in their order, as in 'data.columns=[label,text]'."
            )
        return self.make_error(f"{problem}. Its fields are: {listing}. {hint}")

    def record_diagnostic(self, heading: str, item: Any) -> None:
        if self.diagnostics is not None:
            record_diagnostic(self.diagnostics, heading, repr(str(item)[:40]))

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Prefixes the message of an input error with this record's location."""
        try:
            yield
        except RecordError:
            raise
        except UserError as error:
            raise self.make_error(str(error)) from None
        except UnicodeEncodeError:
            raise self.make_error(
                "the text contains an unpaired surrogate. Remove that escape."
            ) from None
        except RecursionError:
            raise self.make_error("the record is nested too deeply. Repair or remove it.") from None


def make_line_error(file_name: str, line_number: int, message: str) -> UserError:
    return Record(file_name, line_number, None).make_error(message)


class Fields:
    """Gives access to the fields of a record, and tracks which ones were used.

    Attributes:
        record: The record.
        names: All field names, in lowercase, since spreadsheets capitalize them.
        values: The values by lowercase name, without the missing ones.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.values = {
            str(name).lower(): value
            for name, value in get_all_fields(record).items()
            if not is_missing(value)
        }
        self.names = {str(name).lower() for name in record.value}
        self._used_names: set[str] = set()
        self._character_count = 0

    def list_populated(self, *names: str) -> list[str]:
        """Returns those of `names` whose value is neither missing nor an empty list."""
        return [name for name in names if self.values.get(name, []) != []]

    def consume(self, name: str) -> Any:
        """Returns a field's value or None, marks it as used, and enforces the size limit."""
        value = self.values.get(name)
        if value is not None and name not in self._used_names:
            self._used_names.add(name)
            self._character_count += len(str(value))
            check_example_size(self._character_count)
        return value

    def record_unused(self, heading: str = UNUSED_FIELDS) -> None:
        for name, value in self.values.items():
            if name in self._used_names:
                continue
            is_flag = name in REPLY_FLAGS and parse_bool(value) is not None
            if not is_flag:
                self.record.record_diagnostic(heading, name)


def get_all_fields(record: Record) -> dict[str, Any]:
    if not isinstance(record.value, dict):
        raise record.make_error("expected a record with named fields, as in JSONL, CSV or Parquet.")
    return remove_nulls(record.value) if record.unit == "row" else record.value


def get_field(fields: Mapping[str, Any], name: str) -> Any:
    """Returns the field `name`, or else a case-insensitive match, or else None."""
    if name in fields:
        return fields[name]
    return next((value for key, value in fields.items() if key.lower() == name.lower()), None)


def check_example_size(character_count: int) -> None:
    if character_count > MAX_EXAMPLE_CHARACTERS:
        raise UserError(
            f"an example is longer than {MAX_EXAMPLE_CHARACTERS:,} characters. "
            "Shorten or remove it."
        )


def is_withheld(record: Record, flags: Mapping[str, bool], skipped: Counter[str]) -> bool:
    """Checks whether a flag excludes a record from training.

    Args:
        record: The record to check.
        flags: For each flag name, the value that excludes a record.
        skipped: Counts the record if it is excluded.

    Raises:
        RecordError: If a flag is ambiguous: a list of values, or a `label` of 0.
    """
    if not isinstance(record.value, dict):
        return False
    for name, value in record.value.items():
        excluding_value = flags.get(name.lower())
        if excluding_value is None:
            continue
        if isinstance(value, list) and excluding_value in map(parse_bool, value):
            raise record.make_error(
                f"{name} is a list. Put each flag in its message, or set data.fields.{name}=null."
            )
        if parse_bool(value) is excluding_value:
            if name.lower() == "label" and str(value).strip().startswith("0"):
                raise record.make_error(
                    f"{name} is 0, which may mark a bad reply or name a class. Set "
                    f"data.fields.train={name} to skip such records, or "
                    f"data.fields.{name}=null to train on them."
                )
            skipped[f"record whose {name} is {value}"] += 1
            return True
    return False


def parse_bool(value: Any) -> bool | None:
    """Parses values such as "yes", "F" and 1.0. Returns None for a value that is not Boolean."""
    if not isinstance(value, str | int | float):
        return None
    text = str(value).strip().lower()
    return _BOOLEANS.get(re.sub(r"\.0+$", "", text))


def rename_fields(record: Record, mapping: FieldMapping) -> Record:
    """Applies `data.fields` to a record and to the messages in it.

    Args:
        record: The record, which is not modified.
        mapping: For each new field name, its source field, a list of source fields to join, or
            None to remove the field.

    Returns:
        The record with renamed fields.
    """
    if not (mapping and isinstance(record.value, dict)):
        return record
    fields = _rename_keys(record, record.value, mapping)
    message_mapping = {
        name: source for name, source in mapping.items() if source is None or name in _MESSAGE_KEYS
    }
    if message_mapping:
        for name, value in fields.items():
            with suppress(UserError):
                fields[name] = _rename_message_keys(record, name, value, message_mapping)
    return record._replace(value=fields)


def _rename_message_keys(record: Record, name: str, value: Any, mapping: FieldMapping) -> Any:
    """Returns `value` itself unless it holds messages that `mapping` changes."""
    messages = value
    if isinstance(value, str) and value.startswith("[{"):
        messages = parse_field(value, name, list)
    if not (isinstance(messages, list) and all(isinstance(item, dict) for item in messages)):
        return value
    renamed_messages = [_rename_keys(record, message, mapping) for message in messages]
    return value if renamed_messages == messages else renamed_messages


def _rename_keys(record: Record, fields: dict[str, Any], mapping: FieldMapping) -> dict[str, Any]:
    keys_by_lowercase = {str(key).lower(): key for key in fields}
    new_fields = {}
    removed_keys = set()
    for name, source in mapping.items():
        sources = [source] if isinstance(source, str) else source or []
        keys = [
            keys_by_lowercase[key.lower()] for key in sources if key.lower() in keys_by_lowercase
        ]
        if keys and len(keys) < len(sources):
            raise record.make_missing_error(
                f"data.fields.{name} joins {', '.join(sources)}, and one is absent", "Correct it."
            )
        if len(keys) > 1:
            texts = [str(fields[key]) for key in keys if not is_missing(fields[key])]
            new_fields[name] = "\n\n".join(texts)
        elif keys:
            new_fields[name] = fields[keys[0]]
        if keys or source is None:
            removed_keys |= {*keys, keys_by_lowercase.get(name.lower())}
    return {key: value for key, value in fields.items() if key not in removed_keys} | new_fields


def parse_field(value: Any, field: str, expected_type: type | tuple[type, ...]) -> Any:
    """Parses a nested field, which a table stores as a string.

    Args:
        value: The value itself, its JSON, or pandas' text for a Python list or a NumPy array.
        field: The field name, for error messages.
        expected_type: The allowed type or types of the result.

    Returns:
        The parsed value, or an empty instance of the first allowed type if `value` is missing.

    Raises:
        UserError: If `value` cannot be parsed or has another type.
    """
    default_type = expected_type if isinstance(expected_type, type) else expected_type[0]
    if is_missing(value):
        return default_type()
    if isinstance(value, str):
        check_example_size(len(value))
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            try:
                value = _parse_python_literal(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                raise UserError(
                    f"{field} is not valid JSON ({error}): {value[:60]!r}. Repair the record."
                ) from None
    if not isinstance(value, expected_type):
        raise UserError(
            f"{field} must be a {default_type.__name__}, not {repr(value)[:60]}. Repair the record."
        )
    return value


def _parse_python_literal(text: str) -> Any:
    text = re.sub(r"\}\n +\{", "}, {", text.strip())  # NumPy prints no commas between items
    with warnings.catch_warnings(action="ignore"):
        literal = ast.literal_eval(text)
    return json.loads(json.dumps(literal))  # restricts the result to JSON types


def is_missing(value: Any) -> bool:
    """Returns whether `value` is None, an empty string, or NaN (pandas' missing value)."""
    return (
        value is None
        or (isinstance(value, str) and not value)
        or (isinstance(value, float) and math.isnan(value))
    )


def remove_nulls(value: Any) -> Any:
    """Removes null entries recursively. Arrow adds them for keys that only other rows have."""
    if isinstance(value, dict):
        return {key: remove_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [remove_nulls(item) for item in value]
    return value
