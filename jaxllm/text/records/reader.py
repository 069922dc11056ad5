"""Streams the records of a file in bounded memory: decodes text and dispatches on the format."""

import codecs
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import webencodings

from jaxllm.config import DataConfig
from jaxllm.errors import UserError
from jaxllm.text.files.archives import Member, iter_members
from jaxllm.text.files.listing import File, find_files
from jaxllm.text.records.arrow_records import read_arrow, read_parquet
from jaxllm.text.records.csv_records import read_csv
from jaxllm.text.records.fields import Record, make_line_error, rename_fields
from jaxllm.text.records.json_records import JsonScanner, read_json

MAX_RECORD_CHARACTERS = 1 << 28  # plain text has no limit
MAX_VALUES = 1 << 22  # per JSON record, estimated from its commas and opening brackets
MAX_WHITESPACE_BYTES = 1 << 22  # consecutive
_BLOCK = 1 << 20  # bytes per read
_PER_FILE_ENCODING = "'data.train=[DIRECTORY, {path: FILE, encoding: cp1252}]'"
_ENCODING_HINT = (
    "Set data.encoding (gb18030, utf-16-le, cp1252, ...) or save it as UTF-8. "
    f"Where files differ, set the encoding per path: {_PER_FILE_ENCODING}."
)


def read_records(
    file: File, options: DataConfig, skipped: Counter[str], fields: Sequence[str] = ()
) -> Iterator[Record]:
    """Yields the records of a file, or of every member of an archive.

    Args:
        file: The file to read.
        options: The reading options. The file's encoding overrides `options.encoding`.
        skipped: Receives skip reasons and diagnostics.
        fields: The fields that the caller needs, case-insensitive. If a Parquet file has any
            of them, its other columns are not read.
    """
    if file.encoding:
        options = options.model_copy(update={"encoding": file.encoding})
    with file.open() as stream, report_corruption(file.name):
        for member in iter_members(file.name, stream, options.format, skipped):
            yield from read_member(member, options, fields, skipped)


def read_items(pattern: str, options: DataConfig, skipped: Counter[str]) -> Iterator[Record]:
    """Yields the inputs of batch inference: each record, or each line of a plain-text file."""
    for file in find_files([pattern], skipped, any_name=bool(options.format)):
        for record in read_records(file, options, skipped):
            if isinstance(record.value, Iterator):
                yield from _split_into_line_records(record)
            else:
                yield record


def _split_into_line_records(record: Record) -> Iterator[Record]:
    """Keeps blank lines, except trailing ones, so that outputs align with the input lines."""
    last_line_number = 0
    for line_number, line in enumerate(_iter_lines(record.file, record.value), 1):
        if not line.strip():
            continue
        for blank_line_number in range(last_line_number + 1, line_number):
            yield record._replace(line=blank_line_number, value="")
        yield record._replace(line=line_number, value=line)
        last_line_number = line_number


def read_member(
    member: Member,
    options: DataConfig,
    fields: Sequence[str] = (),
    skipped: Counter[str] | None = None,
) -> Iterator[Record]:
    """Returns the records of a decompressed stream. The arguments are as in `read_records`."""
    member = member._replace(format=options.format or member.format)
    if skipped is None:
        skipped = Counter()
    if member.format == "parquet":
        columns = () if options.fields else fields
        records = read_parquet(member, columns, diagnostics=skipped)
    elif member.format == "arrow":
        records = read_arrow(member, skipped)
    elif member.format == "txt":
        records = iter([Record(member.name, 1, _decode_blocks(member, options))])
    elif member.format in ("csv", "tsv"):
        lines = _iter_lines(member.name, _decode_blocks(member, options))
        records = read_csv(member, lines, options, skipped, MAX_RECORD_CHARACTERS)
    else:
        check_size = partial(_check_json_size, member.name)
        scanner = JsonScanner(member, _decode_blocks(member, options), _BLOCK, check_size)
        records = read_json(scanner, skipped)
    if options.fields:
        return (rename_fields(record, options.fields) for record in records)
    return records


@contextmanager
def report_corruption(name: str) -> Iterator[None]:
    """Converts an exception raised while reading the file `name` into a `UserError`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each codec, archive and filesystem has its own exception types
        raise UserError(
            f"Cannot read {name}: {error}. It is truncated, corrupt, or not in the format that "
            "its name indicates. Download or create it again."
        ) from None


def _make_size_error(name: str, line_number: int) -> UserError:
    return make_line_error(
        name,
        line_number,
        f"a record is longer than {MAX_RECORD_CHARACTERS:,} characters, or has over "
        f"{MAX_VALUES:,} values. Split it, or save it as .txt.",
    )


def _check_json_size(name: str, line_number: int, partial_record: str) -> None:
    if len(partial_record) > MAX_RECORD_CHARACTERS:
        raise _make_size_error(name, line_number)
    if sum(map(partial_record.count, ",[{")) > MAX_VALUES:
        raise _make_size_error(name, line_number)


def _decode_blocks(member: Member, options: DataConfig) -> Iterator[str]:
    """Decodes a stream block by block.

    Args:
        member: The stream. Its byte-order mark, if any, determines the encoding.
        options: Gives the encoding of a stream without a byte-order mark.

    Yields:
        The text without the byte-order mark, and with every line ending converted to LF.

    Raises:
        UserError: If the encoding is wrong, or a run of whitespace exceeds the limit.
    """
    configured_encoding = webencodings.Encoding(options.encoding, codecs.lookup(options.encoding))
    byte_decoder = webencodings.IncrementalDecoder(configured_encoding, "strict")
    decoder = io.IncrementalNewlineDecoder(byte_decoder, translate=True)
    offset = 0
    line_number = 1
    whitespace_bytes = 0
    needs_utf8_check = not options.encoding.startswith("utf-8")

    def make_error(message: str) -> UserError:
        return make_line_error(member.name, line_number, message)

    with report_corruption(member.name):
        while True:
            block = member.stream.read(_BLOCK)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                line_number += error.object.count(b"\n", 0, error.start)
                error_offset = offset + len(block) - len(error.object) + error.start
                raise make_error(
                    f"the byte at offset {error_offset} is not valid "
                    f"{byte_decoder.encoding.name}. {_ENCODING_HINT}"
                ) from None
            except UnicodeError as error:
                raise make_error(f"{error}. {_ENCODING_HINT}") from None

            uses_configured_encoding = byte_decoder.encoding is configured_encoding
            if needs_utf8_check and uses_configured_encoding and not block.isascii():
                needs_utf8_check = False
                if _is_multibyte_utf8(block):
                    raise make_error(
                        f"it is UTF-8, which {options.encoding} would garble. Unset "
                        "data.encoding, and set it only for the files that need it: "
                        f"{_PER_FILE_ENCODING}."
                    )
            if offset == 0:
                text = text.removeprefix("\ufeff")
                if text.count("\0") * 10 > len(text):
                    raise make_error(
                        "the text is full of NUL bytes, as UTF-16 and binary files are. "
                        f"{_ENCODING_HINT}"
                    )
            whitespace_bytes = whitespace_bytes + len(block) if text.isspace() else 0
            if whitespace_bytes >= MAX_WHITESPACE_BYTES:
                raise make_error(
                    f"there are over {MAX_WHITESPACE_BYTES:,} consecutive bytes of white space. "
                    "Remove them."
                )

            yield text
            if not block:
                return
            offset += len(block)
            line_number += text.count("\n")


def _is_multibyte_utf8(block: bytes) -> bool:
    try:
        text, _ = codecs.utf_8_decode(block, "strict", False)
    except UnicodeDecodeError:
        return False
    return not text.isascii()


def _iter_lines(name: str, blocks: Iterator[str]) -> Iterator[str]:
    partial_line: list[str] = []
    line_number = 1
    for block in blocks:
        *lines, remainder = block.split("\n")
        if lines:
            lines[0] = "".join([*partial_line, lines[0]])
            partial_line = []
            yield from lines
            line_number += len(lines)
        partial_line.append(remainder)
        if sum(map(len, partial_line)) > MAX_RECORD_CHARACTERS:
            raise _make_size_error(name, line_number)
    yield "".join(partial_line)
