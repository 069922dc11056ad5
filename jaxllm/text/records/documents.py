"""Extracts documents from records.

A document is an iterable of text parts, since it may not fit in memory.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from types import GeneratorType
from typing import Any

from jaxllm.config import DataConfig
from jaxllm.text.chat.messages import MARKUP
from jaxllm.text.files.listing import File
from jaxllm.text.records.fields import FLAGS, UNUSED_FIELDS, Record, is_missing, is_withheld
from jaxllm.text.records.reader import read_records
from jaxllm.text.records.token_ids import TokenizedRecord, has_token_ids

Document = Iterable[str]
Reader = Callable[[File, DataConfig, Counter[str]], Iterator[Document]]

# Increment whenever the same file yields different text, to invalidate cached token stores.
_VERSION = 3
# Matches a document separator, unless it is quoted or within a sentence. </s> is also an HTML
# tag, so it counts only on a line by itself.
_SEPARATOR = re.compile(
    r"""<(?<!["'`]<)(?:\|(?:endoftext|end_of_text)\|>"""
    r"(?:(?<!\w <\|endoftext\|>)(?<!\w <\|end_of_text\|>)|(?! ?\S))"
    r"|(?<![^\n>]<)\|(?:startoftext|begin_of_text)\|>|｜end▁of▁sentence｜>(?! \S)"
    r"|(?<=\n<)(?:/s|eos)>(?![^\n]))\s{0,16}"
)
_LOOKAHEAD = 64  # characters; longer than any separator with its whitespace
_LOOKBEHIND = 2
_INSPECTED_RECORD_COUNT = 1000  # records that are checked for unused fields
_CHAT_LIKE_FIELDS = {"messages", "conversations", "instruction", "completion", "chosen"}


def get_reading_options(options: DataConfig) -> dict[str, Any]:
    """Returns everything that determines which text a file yields."""
    names = {"text_field", "encoding", "format", "csv_quotes", "fields", "columns"}
    return options.model_dump(include=names) | {"version": _VERSION}


def read_documents(file: File, options: DataConfig, skipped: Counter[str]) -> Iterator[Document]:
    """Reads the documents of a file.

    Args:
        file: The file to read.
        options: The reading options.
        skipped: Counts records that are empty or excluded from training.

    Returns:
        An iterator of documents. Each is valid only until the next one is requested.
    """
    records = read_records(file, options, skipped, list_text_fields(options.text_field))
    return extract_documents(records, options, skipped)


def list_text_fields(field: str | None) -> list[str]:
    return [field] if field else ["text", "content"]


def extract_documents(
    records: Iterable[Record], options: DataConfig, skipped: Counter[str]
) -> Iterator[Document]:
    text_fields = {name.lower() for name in list_text_fields(options.text_field)}
    used_fields = {*FLAGS, *text_fields}
    for index, record in enumerate(records):
        if isinstance(record.value, GeneratorType):
            yield from _split_documents(record, record.value, skipped, reject_markup=True)
            continue
        has_multiple_fields = isinstance(record.value, dict) and len(record.value) > 1
        if has_multiple_fields and is_withheld(record, FLAGS, skipped):
            continue
        if has_token_ids(record, text_fields):
            yield TokenizedRecord(record)
            continue
        if has_multiple_fields and index < _INSPECTED_RECORD_COUNT:
            for name in record.value:
                if name.lower() not in used_fields:
                    record.record_diagnostic(f"{UNUSED_FIELDS} of the first records", name)
        text = get_record_text(record, options.text_field)
        if "<" in text and (index == 0 or _SEPARATOR.search(text)):
            yield from _split_documents(record, [text], skipped, reject_markup=index == 0)
        elif text and not text.isspace():
            yield (text,)
        else:
            skipped["empty"] += 1


def _split_documents(
    record: Record, blocks: Iterable[str], skipped: Counter[str], reject_markup: bool
) -> Iterator[Document]:
    """Yields the non-blank documents between the separators in the text of a record."""
    is_empty = True
    for _, indexed_parts in itertools.groupby(_iter_indexed_parts(blocks), itemgetter(0)):
        parts = map(itemgetter(1), indexed_parts)
        leading_parts = []
        for part in parts:
            leading_parts.append(part)
            if not part or part.isspace():
                continue
            if reject_markup and is_empty:
                markup = MARKUP.match(part)
                if markup and markup["supported"]:
                    raise record.make_error(
                        "the text is in chat markup, whose special tokens pretraining would "
                        "encode as ordinary text. Train on it with objective=sft, as records "
                        "with one conversation in each text field."
                    )
            is_empty = False
            yield itertools.chain(leading_parts, parts)
            break
    if is_empty:
        skipped["empty"] += 1


def _iter_indexed_parts(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields `(document_index, text)` for the parts of the text between separators.

    The end of each block stays buffered until the next arrives, since a separator may span both.
    """
    document_index = 0
    buffer = ""
    position = 0
    for block in itertools.chain(blocks, [None]):
        if block is None:
            stop = len(buffer)
        else:
            buffer += block
            if len(buffer) < 4 * _LOOKAHEAD:
                continue
            stop = max(len(buffer) - _LOOKAHEAD, position)
        for separator in _SEPARATOR.finditer(buffer, position):
            if separator.start() >= stop:
                break
            yield document_index, buffer[position : separator.start()].rstrip()
            document_index += 1
            position = separator.end()
        part = buffer[position:stop]
        if block is not None:  # trailing whitespace is dropped if a separator follows it
            part = part[:-_LOOKAHEAD] + part[-_LOOKAHEAD:].rstrip()
        yield document_index, part
        position += len(part)
        buffer = buffer[max(position - _LOOKBEHIND, 0) :]
        position = min(position, _LOOKBEHIND)


def get_record_text(record: Record, field: str | None) -> str:
    """Extracts the text of a record.

    Args:
        record: A record whose value is a string or has named fields.
        field: The name of the text field, or None for the default names.

    Returns:
        The text, which is empty if the value is missing.

    Raises:
        RecordError: If the field is absent, or its value is not valid text.
    """
    value = record.value
    if isinstance(value, dict):
        value = value.get(field or "text")
        if not (value and isinstance(value, str)):
            value = _find_text_value(record, field)
    if is_missing(value):
        return ""
    if not isinstance(value, str):
        raise record.make_error(
            f"expected text but found {type(value).__name__} {repr(value)[:60]}. "
            "Repair the record, or set data.text_field to a field that holds a string."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise record.make_error(
            f"the text contains an unpaired surrogate, {value[error.start]!a}. Remove that escape."
        ) from None
    return value


def _find_text_value(record: Record, field: str | None) -> Any:
    fields = record.value
    names = list_text_fields(field)
    values = [fields[name] for name in names if name in fields]
    if not values:  # spreadsheets capitalize their headers
        values = [fields[key] for name in names for key in fields if key.lower() == name.lower()]
    if not values:
        hint = "Set data.text_field to the one that holds the text."
        if fields.keys() & _CHAT_LIKE_FIELDS:
            hint += " Chats train with objective=sft or dpo."
        raise record.make_missing_error(f"no field {' or '.join(map(repr, names))}", hint)
    return next((value for value in values if value), values[0])
