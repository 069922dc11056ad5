"""Reads documents and their metadata from crawls and from every format that training reads."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import webencodings
from fastwarc import ArchiveIterator, WarcRecordType

from jaxllm.config.curate import CurateConfig
from jaxllm.curate.extract import (
    MAX_PAGE_LENGTH,
    MAX_PDF_BYTES,
    ExtractionError,
    decode_plain_text,
    extract_page_text,
    extract_pdf_text,
)
from jaxllm.errors import UserError
from jaxllm.text.diagnostics import record_skipped_file
from jaxllm.text.files.archives import Member, iter_members
from jaxllm.text.files.formats import COMPRESSIONS, KNOWN_SUFFIXES, get_suffixes
from jaxllm.text.files.listing import File, find_files
from jaxllm.text.records.documents import get_record_text
from jaxllm.text.records.reader import Record, read_member, report_corruption

MAX_DOCUMENT_CHARACTERS = 1 << 24  # filtering takes up to 250 bytes of memory for each character
_CRAWL_TYPES = {
    "warc": "warc",
    "wet": "warc",
    "pdf": "application/pdf",
    "html": "text/html",
    "htm": "text/html",
    "xhtml": "text/html",
}
_CONTENT_RECORD_TYPES = (
    WarcRecordType.response,
    WarcRecordType.resource,
    WarcRecordType.conversion,
)
_UNKNOWN_FORMAT = "other"
_EXTRACTORS: dict[str, Callable[[bytes, str | None], str]] = {
    "text/html": extract_page_text,
    "application/xhtml+xml": extract_page_text,
    "text/plain": decode_plain_text,
    "application/pdf": extract_pdf_text,
}


class Document(NamedTuple):
    text: str
    source: str  # the file, and the position in it
    fields: dict[str, Any]
    text_field: str  # the field of the output record that receives the text
    error: str = ""  # why extraction failed


def find_inputs(
    patterns: Sequence[str], config: CurateConfig, skipped: Counter[str], output_directory: str
) -> list[File]:
    """Lists the input files of a known format.

    Args:
        patterns: Paths, globs, directories or URLs.
        config: The curation settings.
        skipped: The number of skipped files by reason, updated in place.
        output_directory: A directory to exclude from the listing.

    Raises:
        UserError: No file has a known format.
    """
    files = find_files(patterns, skipped, any_name=True, outside=output_directory)
    supported_files = [
        file
        for file in files
        if config.data.format or get_suffixes(file.name) or _get_crawl_type(file.name)
    ]
    if not supported_files:
        raise UserError(
            f"Cannot determine the format of {files[0].name} from its name. Known extensions: "
            f".warc, .wet, .html, .pdf, {KNOWN_SUFFIXES}. Rename it, or set data.format "
            "(txt for plain text)."
        )
    for name in sorted({file.name for file in files} - {file.name for file in supported_files}):
        record_skipped_file(skipped, "file of unknown format", name)
    return supported_files


def _get_crawl_type(path: str) -> str | None:
    """Returns "warc" or a media type by the file's extension, or None for any other format."""
    file_name = path.rpartition("/")[2].lower()
    # wget saves pages as `a.php?p=1.html`, or as `a.html?p=1`.
    for name in (file_name, file_name.partition("?")[0]):
        extensions = [suffix for suffix in name.split(".")[1:] if suffix not in COMPRESSIONS]
        if extensions and extensions[-1] in _CRAWL_TYPES:
            return _CRAWL_TYPES[extensions[-1]]
    return None


def read_documents(file: File, config: CurateConfig, skipped: Counter[str]) -> Iterator[Document]:
    """Yields the documents of a file or an archive, and counts other content in `skipped`."""
    text_field = config.data.text_field
    if not text_field or text_field == config.html_field:
        text_field = "text"
    default_format = config.data.format or _UNKNOWN_FORMAT
    with file.open() as stream, report_corruption(file.name):
        for member in iter_members(file.name, stream, default_format, skipped):
            crawl_type = _get_crawl_type(member.name)
            if crawl_type == "warc":
                yield from _read_warc(member, text_field, skipped)
            elif crawl_type:
                content = member.stream.read(MAX_PDF_BYTES + 1)
                extract = partial(_extract_file_text, crawl_type, content, config.data.encoding)
                yield _extract_document(extract, member.name, {"source": member.name}, text_field)
            elif member.format == _UNKNOWN_FORMAT:
                record_skipped_file(skipped, "file of unknown format", member.name)
            else:
                for record in read_member(member, config.data):
                    yield _convert_record(record, config)


def _extract_file_text(media_type: str, content: bytes, encoding: str) -> str:
    """Extracts a PDF or HTML file. `data.encoding`, if set, overrides a page's declaration."""
    if media_type != "text/html" or encoding == "utf-8":
        return _EXTRACTORS[media_type](content, None)
    web_encoding = webencodings.Encoding(encoding, codecs.lookup(encoding))
    try:
        page, _ = webencodings.decode(content, web_encoding, "strict")
    except UnicodeError:
        raise ExtractionError(
            f"the page is not in {encoding}. Unset data.encoding to use the declared encoding"
        ) from None
    return extract_page_text(page)


def _extract_document(
    extract: Callable[[], str], source: str, fields: dict[str, Any], text_field: str
) -> Document:
    """Calls `extract` for the text. If that fails, the document is empty and has an `error`."""
    try:
        text = extract()
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise ExtractionError(f"the text is longer than {MAX_DOCUMENT_CHARACTERS:,} characters")
    except ExtractionError as error:
        return Document("", source, fields, text_field, str(error))
    return Document(text, source, fields, text_field)


def _read_warc(member: Member, text_field: str, skipped: Counter[str]) -> Iterator[Document]:
    for record_number, record in enumerate(ArchiveIterator(member.stream, parse_http=False), 1):
        if record.record_type not in _CONTENT_RECORD_TYPES:
            skipped[f"WARC {record.record_type} record"] += 1
            continue
        headers = record.headers
        declared_length = record.content_length
        if declared_length > MAX_PDF_BYTES:
            skipped["WARC record over 512 MiB"] += 1
            continue
        record.freeze()
        if record.content_length < declared_length or "Content-Length" not in headers:
            raise EOFError(f"record {record_number} is truncated")
        fields = {
            "id": record.record_id,
            "url": (headers.get("WARC-Target-URI") or "").strip("<>"),
            "date": headers.get("WARC-Date"),
        }
        source = f"{member.name}, record {record_number}"
        content_type = headers.get("Content-Type")
        charset = None
        try:
            if record.is_http:
                record.parse_http(auto_decode="all")
                if record.http_headers.status_code != 200:
                    skipped["HTTP status other than 200"] += 1
                    continue
                content_type = record.http_content_type
                charset = record.http_charset
            content_type = content_type or headers.get("WARC-Identified-Payload-Type") or ""
            media_type = content_type.partition(";")[0].strip().lower()
            if media_type not in _EXTRACTORS:
                skipped["WARC record of another type than text, HTML or PDF"] += 1
                continue
            max_bytes = MAX_PDF_BYTES if media_type == "application/pdf" else MAX_PAGE_LENGTH
            content = record.reader.read(max_bytes + 1)
        except (OSError, ValueError) as error:
            yield Document("", source, fields, text_field, f"broken HTTP response: {error}")
            continue
        extract = partial(_EXTRACTORS[media_type], content, charset)
        yield _extract_document(extract, source, fields, text_field)


def _convert_record(record: Record, config: CurateConfig) -> Document:
    """Takes the document's text from the record's text field, or else from its HTML field."""
    text_field = config.data.text_field
    if isinstance(record.value, Iterator):
        text = _join_text_blocks(record)
        return Document(text, record.file, {"source": record.file}, text_field or "text")

    source = f"{record.file}, {record.unit} {record.line}"
    fields = record.value if isinstance(record.value, dict) else {}
    names = [text_field] if text_field else ["text", "content"]
    text_keys = [name for name in names if name in fields]
    if not text_keys:
        text_keys = [key for name in names for key in fields if key.lower() == name.lower()]
    if config.html_field in fields:
        # A table with both columns may have a blank text in some rows.
        has_blank_text = fields[config.html_field] and not any(fields[key] for key in text_keys)
        lacks_text = not text_keys or has_blank_text
        if config.html_field in text_keys or (lacks_text and not text_field):
            page = get_record_text(record, config.html_field)
            other_fields = {key: item for key, item in fields.items() if key != config.html_field}
            return _extract_document(partial(extract_page_text, page), source, other_fields, "text")

    text = get_record_text(record, text_field)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise _make_length_error(record)
    default_key = (text_keys or names)[0]
    text_key = next((key for key in text_keys if fields[key] == text), default_key)
    return Document(text, source, fields, text_key)


def _join_text_blocks(record: Record) -> str:
    """Reads a plain-text file, and stops as soon as it exceeds the length limit."""
    blocks = []
    character_count = 0
    for block in record.value:
        blocks.append(block)
        character_count += len(block)
        if character_count > MAX_DOCUMENT_CHARACTERS:
            raise _make_length_error(record)
    return "".join(blocks)


def _make_length_error(record: Record) -> UserError:
    return record.make_error(
        f"a document is longer than {MAX_DOCUMENT_CHARACTERS:,} characters. Curation keeps or "
        "removes entire documents, and a .txt file is one document. Split it into several files, "
        "or into the lines of a .jsonl file."
    )
