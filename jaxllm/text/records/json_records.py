"""Streams the records of JSON and JSON Lines files.

The standard library parses every value; this module only finds where each one starts. ijson 3.6
cannot replace it: its C backend rejects NaN and Infinity, which `json.dumps` writes, silently
decodes an unpaired high surrogate as "?", and with `use_float` rejects integers beyond 64 bits.
Its errors also lack line numbers.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from jaxllm.errors import UserError
from jaxllm.text.files.archives import Member
from jaxllm.text.records.fields import Record, make_line_error

# Files concatenated with `cat` keep their byte-order marks.
_WHITESPACE = re.compile("[ \t\n\ufeff]*")
# A syntax error within this many characters of the buffer's end may be a truncated literal.
_MAX_LITERAL_LENGTH = 16


class JsonScanner:
    """A cursor over JSON text that buffers little more than the current value.

    Args:
        member: The stream, whose name and format determine error locations.
        blocks: The decoded text.
        block_size: The approximate length of each block.
        check_size: Called with the line number and the text of an incomplete value before the
            buffer grows. Raises if the value is too large.
    """

    def __init__(
        self,
        member: Member,
        blocks: Iterator[str],
        block_size: int,
        check_size: Callable[[int, str], None],
    ) -> None:
        self.member = member
        self.line_number = 1
        self.position = 0
        self._buffer = ""
        self._blocks = blocks
        self._block_size = block_size
        self._check_size = check_size
        self._decode = json.JSONDecoder().raw_decode

    def advance(self, position: int) -> str:
        """Moves to `position`, skips whitespace, and returns the next character ("" at the end)."""
        while True:
            buffer = self._buffer
            position = _WHITESPACE.match(buffer, position).end()  # type: ignore[union-attr]
            self.line_number += buffer.count("\n", self.position, position)
            self.position = position
            if position < len(buffer):
                return buffer[position]
            if not self._extend_buffer():
                return ""
            position = 0

    def parse_value(self) -> tuple[Any, int]:
        """Returns the value at the cursor and its end position, without moving past it."""
        while True:
            try:
                return self._decode(self._buffer, self.position)
            except json.JSONDecodeError as error:
                error_line = self.line_number
                if self.member.format != "jsonl":
                    error_line += self._buffer.count("\n", self.position, error.pos)
                is_near_end = len(self._buffer) - error.pos < _MAX_LITERAL_LENGTH
                may_be_incomplete = is_near_end or error.msg.startswith("Unterminated")
                if not (may_be_incomplete and self._extend_buffer()):
                    raise self.make_error(error.msg.removesuffix(" at"), error_line) from None
            except RecursionError:
                raise self.make_error("nested too deeply") from None

    def make_error(self, reason: str, line_number: int | None = None) -> UserError:
        message = f"broken JSON ({reason}). Repair or remove the record there."
        return make_line_error(self.member.name, line_number or self.line_number, message)

    def _extend_buffer(self) -> bool:
        """At least doubles the unparsed text, so that a long record is parsed in linear time."""
        self._buffer = self._buffer[self.position :]
        self.position = 0
        self._check_size(self.line_number, self._buffer)
        block_count = 2 + len(self._buffer) // self._block_size
        new_text = "".join(itertools.islice(self._blocks, block_count))
        self._buffer += new_text
        return bool(new_text)


def read_json(scanner: JsonScanner, diagnostics: Counter[str]) -> Iterator[Record]:
    """Yields the items of a top-level array, the rows of a data frame, or concatenated values."""
    first_character = scanner.advance(0)
    if first_character == "[":
        yield from _read_array(scanner, diagnostics)
    elif first_character:
        yield from _read_concatenated_values(scanner, diagnostics)


def _read_array(scanner: JsonScanner, diagnostics: Counter[str]) -> Iterator[Record]:
    name = scanner.member.name
    next_character = scanner.advance(scanner.position + 1)
    while next_character != "]":
        value, end = scanner.parse_value()
        yield Record(name, scanner.line_number, value, "line", diagnostics)
        next_character = scanner.advance(end)
        if next_character == ",":
            next_character = scanner.advance(scanner.position + 1)
        elif next_character != "]":
            raise scanner.make_error("expected ',' or ']'")
    if scanner.advance(scanner.position + 1):
        raise scanner.make_error("more follows the array")


def _read_concatenated_values(scanner: JsonScanner, diagnostics: Counter[str]) -> Iterator[Record]:
    name = scanner.member.name
    first_line_number = scanner.line_number
    value, end = scanner.parse_value()
    next_character = scanner.advance(end)
    if not next_character and (rows := _extract_data_frame_rows(value)):
        for row_number, row in enumerate(rows, 1):
            yield Record(name, row_number, row, "row", diagnostics)
        return
    yield Record(name, first_line_number, value, "line", diagnostics)
    while next_character:
        value, end = scanner.parse_value()
        yield Record(name, scanner.line_number, value, "line", diagnostics)
        next_character = scanner.advance(end)


def _extract_data_frame_rows(value: Any) -> list[Any]:
    """Converts a table in one of the layouts of pandas' `to_json` and `to_dict` into rows.

    Args:
        value: The only JSON value of a file.

    Returns:
        The rows, or an empty list if `value` is an ordinary record.
    """
    if not (isinstance(value, dict) and value):
        return []
    input_ids = value.get("input_ids")
    if isinstance(input_ids, list) and not (input_ids and isinstance(input_ids[0], list)):
        return []  # a single tokenized record
    if value.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if value.keys() == {"schema", "data"}:  # orient="table"
        return value["data"]

    columns = list(value.values())
    first_column = columns[0]
    if isinstance(first_column, dict):
        index = first_column.keys() - {"role", "from", "type"}  # excludes messages and parts
        if not all(isinstance(column, dict) and column.keys() == index for column in columns):
            return []
        if all(name.isdecimal() for name in value):  # orient="index"
            return columns
        return [{name: column[key] for name, column in value.items()} for key in first_column]

    for column in columns:  # orient="list"
        if not isinstance(column, list) or len(column) != len(first_column):
            return []
        if any(isinstance(cell, dict) for cell in column):
            return []
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
