"""Draws a deterministic sample of bounded size from across a corpus."""

import codecs
import heapq
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import xxhash

from jaxllm.config import DataConfig
from jaxllm.errors import UserError
from jaxllm.text.files.archives import Member
from jaxllm.text.files.formats import get_suffixes
from jaxllm.text.files.listing import File, iter_downloaded_files
from jaxllm.text.files.remote import get_service
from jaxllm.text.records.arrow_records import read_parquet
from jaxllm.text.records.documents import (
    Document,
    Reader,
    extract_documents,
    list_text_fields,
    read_documents,
)
from jaxllm.text.records.reader import read_member, report_corruption

_EXCERPT_LENGTH = 4096  # characters
_MAX_WINDOWS = 32  # per file
_READ_FACTOR = 64  # bytes read per byte sampled; reading is far cheaper than tokenizing
_MIN_LOCAL_WINDOW_BYTES = 4 * _EXCERPT_LENGTH
_MIN_REMOTE_WINDOW_BYTES = 1 << 20
_REMOTE_READ_DIVISOR = 40  # about 1/40 of a remote corpus is read
_MIN_REMOTE_FILES = 64
_MAX_CACHED_BYTES = 1 << 29


def sample_text(
    files: Sequence[File],
    options: DataConfig,
    max_bytes: int,
    read_factor: int = _READ_FACTOR,
    read: Reader = read_documents,
) -> list[str]:
    """Samples excerpts uniformly from the text that is read, by keeping the lowest hashes.

    A corpus of up to `read_factor * max_bytes` bytes is read entirely. In a larger one, each file
    contributes in proportion to its size: from evenly spaced windows if its format is seekable,
    and otherwise from its start. Downloads cost more, so less of a remote corpus is read, from a
    subset of its files.

    Args:
        files: The files of the corpus.
        options: The reading options.
        max_bytes: The maximum size of the sample, unless a single excerpt exceeds it.
        read_factor: The number of bytes to read per byte sampled.
        read: The function that extracts the documents of a file.

    Returns:
        The excerpts, ordered by hash.
    """
    total_size = sum(file.size for file in files) or 1
    read_budget = float(read_factor * max_bytes)
    if files and not any(file.is_local for file in files):
        read_budget = min(read_budget, max(2 * max_bytes, total_size / _REMOTE_READ_DIVISOR))
        stride = min(int(total_size // read_budget), len(files) // _MIN_REMOTE_FILES)
        files = files[:: max(stride, 1)]
        total_size = sum(file.size for file in files) or 1
        if read_factor == _READ_FACTOR and total_size <= _MAX_CACHED_BYTES:
            # These files are tokenized next, so caching them avoids a second download.
            downloads = iter_downloaded_files(files, max_file_size=_MAX_CACHED_BYTES)
            for file, download in zip(files, downloads, strict=True):
                file.content = download.content

    heap: list[tuple[int, bytes]] = []  # a max-heap, by negated hash
    sample_size = 0
    hash_threshold = 2**64
    for file in iter_downloaded_files(files):
        file_budget = read_budget * (file.size or total_size) / total_size
        for index, excerpt in enumerate(_read_excerpts(file, options, file_budget, read)):
            excerpt_hash = xxhash.xxh3_64_intdigest(excerpt, seed=index)
            if excerpt_hash >= hash_threshold:
                continue
            heapq.heappush(heap, (-excerpt_hash, excerpt))
            sample_size += len(excerpt)
            while sample_size > max_bytes and len(heap) > 1:
                negated_hash, evicted = heapq.heappop(heap)
                sample_size -= len(evicted)
                hash_threshold = -negated_hash
    return [excerpt.decode() for _, excerpt in sorted(heap)]


def _read_excerpts(file: File, options: DataConfig, budget: float, read: Reader) -> Iterator[bytes]:
    """Yields about `budget` bytes of a file's text."""
    file_format = "".join(get_suffixes(file.name))
    is_remote = get_service(file.fs) and not file.content
    min_window_bytes = _MIN_REMOTE_WINDOW_BYTES if is_remote else _MIN_LOCAL_WINDOW_BYTES
    window_count = min(_MAX_WINDOWS, int(budget // min_window_bytes))
    needs_windows = budget < file.size and window_count >= 2 and read is read_documents
    if not (needs_windows and _is_seekable(file, file_format, options)):
        yield from _take_excerpts(read(file, options, Counter()), budget)
        return

    next(read_documents(file, options, Counter()), None)  # raises for a wrong field or encoding
    fields = list_text_fields(options.text_field)
    utf8_options = options.model_copy(update={"encoding": "utf-8"})
    window_bytes = budget / window_count
    with file.open() as stream, report_corruption(file.name):
        for index in range(window_count):
            if file_format == "parquet":
                member = Member(file.name, file_format, stream, random_access=True)
                records = read_parquet(member, fields, (index, window_count))
                documents = extract_documents(records, options, Counter())
                yield from _take_excerpts(documents, window_bytes)
                continue
            stream.seek(file.size * index // window_count)
            if file_format == "jsonl":
                if index > 0:
                    stream.readline()  # skips a partial record
                window = stream.read(int(window_bytes)) + stream.readline()
            else:
                window = stream.read(int(window_bytes)).decode(errors="ignore").encode()
            member = Member(file.name, file_format, io.BytesIO(window), random_access=True)
            # Errors are left to the full pass, which has line numbers and no window boundaries.
            with suppress(UserError):
                documents = extract_documents(read_member(member, utf8_options), options, Counter())
                yield from _take_excerpts(documents, window_bytes)


def _is_seekable(file: File, file_format: str, options: DataConfig) -> bool:
    """Returns whether parsing can start in the middle of the file."""
    if options.fields or options.format not in (None, file_format):
        return False
    if file_format not in ("txt", "jsonl"):
        return file_format == "parquet"
    with file.open() as stream:
        is_utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return (file.encoding or options.encoding) == "utf-8" and not is_utf16


def _take_excerpts(documents: Iterable[Document], budget: float) -> Iterator[bytes]:
    for document in documents:
        for excerpt in _split_into_excerpts(document):
            yield excerpt
            budget -= len(excerpt)
            if budget <= 0:
                return


def _split_into_excerpts(document: Document) -> Iterator[bytes]:
    buffer = ""
    for part in document:
        buffer += part
        if len(buffer) >= _EXCERPT_LENGTH:
            stop = len(buffer) - len(buffer) % _EXCERPT_LENGTH
            for start in range(0, stop, _EXCERPT_LENGTH):
                yield buffer[start : start + _EXCERPT_LENGTH].encode()
            buffer = buffer[stop:]
    if buffer:
        yield buffer.encode()
