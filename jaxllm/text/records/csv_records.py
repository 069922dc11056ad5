"""Streams the records of CSV and TSV files, including those that spreadsheets export."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from jaxllm.config import DataConfig
from jaxllm.text.files.archives import Member
from jaxllm.text.records.fields import Record, make_line_error

_TOTALS_ROW = re.compile(r"(grand )?(totals?|sum):?\|[-\d.,| ]*", re.IGNORECASE)


class _Header(NamedTuple):
    line_number: int
    text: str
    delimiter: str


def read_csv(
    member: Member,
    lines: Iterator[str],
    options: DataConfig,
    skipped: Counter[str],
    max_field_size: int,
) -> Iterator[Record]:
    """Yields one record per row, with the cells keyed by column name.

    Args:
        member: The stream, which gives the file name and the format.
        lines: Its decoded lines, without line endings.
        options: Gives `columns` and `csv_quotes`.
        skipped: Counts repeated headers and a final row of totals, and receives diagnostics.
        max_field_size: The maximum number of characters in a cell.

    Raises:
        UserError: If the quoting is invalid or ambiguous, or a row does not match the header.
    """
    header = _read_header(lines, member.format)
    delimiter = header.delimiter
    row_lines: list[str] = []  # the physical lines of the current row

    def iter_tracked_lines() -> Iterator[str]:
        for line in itertools.chain([header.text], lines):
            row_lines.append(line)
            yield line + "\n"

    csv.field_size_limit(max_field_size)
    # True of a header typed as `id, text`.
    has_spaces = 0 < header.text.count(delimiter) == header.text.count(f"{delimiter} ")
    rows = csv.reader(
        iter_tracked_lines(),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if options.csv_quotes is False else csv.QUOTE_MINIMAL,
        skipinitialspace=has_spaces,
        strict=True,
    )
    line_number = header.line_number
    empty_cell_count = 0
    pending_totals = None  # a row of totals is skipped only if it is the last row
    try:
        names = options.columns or [name.strip() for name in next(rows)]
        for name, count in Counter(names).items():
            if name and count > 1:
                raise make_line_error(
                    member.name, line_number, f"two columns are named {name!r}. Rename one."
                )
        line_number = header.line_number + rows.line_num
        row_lines.clear()

        for row in rows:
            may_merge_rows = len(row_lines) > 1 and options.csv_quotes is None
            if may_merge_rows and _are_separate_rows(row_lines, delimiter, len(names)):
                raise make_line_error(
                    member.name,
                    line_number,
                    f"a quote joins {len(row_lines)} lines that each look like a row. Set "
                    "data.csv_quotes=false if quotes are ordinary characters in this file, "
                    "or else true.",
                )
            row_lines.clear()

            has_wrong_length = any(row[len(names) :]) or any(names[len(row) :])
            if has_wrong_length and "".join(row).strip():
                source = (
                    "data.columns"
                    if options.columns
                    else f"the header on line {header.line_number}"
                )
                raise make_line_error(
                    member.name,
                    line_number,
                    f"{len(row)} fields, but {source} has {len(names)}. The header must come "
                    f"first, and text with {delimiter!r} or a line break needs double quotes.",
                )

            if not row:
                # A spreadsheet writes an empty cell of a single-column table as an empty line.
                if len(names) == 1:
                    empty_cell_count += 1
            elif (
                len(names) > 1
                and row[-1].strip() == names[-1]
                and [cell.strip('\ufeff" ') for cell in row] == names
            ):
                skipped["repeated header"] += 1
            else:
                if pending_totals:
                    yield pending_totals
                    pending_totals = None
                for empty_line_number in range(line_number - empty_cell_count, line_number):
                    yield Record(member.name, empty_line_number, {names[0]: ""})
                empty_cell_count = 0
                cells = dict(itertools.zip_longest(names, row[: len(names)], fillvalue=""))
                record = Record(member.name, line_number, cells, "line", skipped)
                if len(row[0]) < 16 and _TOTALS_ROW.fullmatch("|".join(row)):
                    pending_totals = record
                else:
                    yield record
            line_number = header.line_number + rows.line_num

        if pending_totals:
            skipped["last row, of totals"] += 1
    except csv.Error as error:
        raise make_line_error(
            member.name,
            line_number,
            f"broken quoting ({error}). Repair the quotes, or set data.csv_quotes=false if they "
            "are ordinary characters in this file.",
        ) from None


def _read_header(lines: Iterator[str], file_format: str) -> _Header:
    """Consumes `lines` through the first one that has a value, and detects the delimiter."""
    numbered_lines = enumerate(lines, 1)
    non_blank_lines = ((number, line) for number, line in numbered_lines if line.strip(" \t,;"))
    line_number, text = next(non_blank_lines, (0, ""))
    if text.startswith("sep=") and len(text) == 5:  # Excel's delimiter declaration
        delimiter = text[4]
        line_number, text = next(numbered_lines, (0, ""))
    elif file_format == "tsv" and "\t" in text:
        delimiter = "\t"
    else:
        candidates = ",;\t" if file_format == "csv" else "\t,;"
        delimiter = max(candidates, key=text.count)
    return _Header(line_number, text, delimiter)


def _are_separate_rows(lines: list[str], delimiter: str, column_count: int) -> bool:
    """Returns whether the lines of one quoted cell look like rows that a stray quote merged.

    Prose has a space after each comma, and a CSV writer doubles the quotes within a quoted cell.
    """
    return column_count > 1 and all(
        line.count(delimiter) == column_count - 1
        and '""' not in line
        and (delimiter == "\t" or f"{delimiter} " not in line)
        for line in lines
    )
