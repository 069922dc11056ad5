"""Encodes files as a stream of token chunks, which can resume at any document boundary."""

import itertools
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm.config import DataConfig
from jaxllm.data.prepare import pretokenized
from jaxllm.data.prepare.encoders import ChatEncoder, ClassEncoder, Encoder, iter_groups
from jaxllm.text.files.listing import File, iter_downloaded_files
from jaxllm.text.records.documents import read_documents
from jaxllm.text.records.token_ids import TokenizedRecord
from jaxllm.text.tokenizer.tokenizer import Piece, Tokenizer
from jaxllm.text.tokenizer.word_cache import count_encoder_threads

_BATCH_CHARACTERS = (1 << 18) * count_encoder_threads()
_PIECE_OVERHEAD_CHARACTERS = 64  # Accounts for the memory of very short pieces.
# Each file with its index, and the number of its documents that are already written.
_PendingFiles = Iterable[tuple[int, File, int]]
_CursorFields = tuple[int, int, dict[str, int]]  # Cheaper than a `Cursor` for every document.
_TextOrIds = Piece | list[int]


class Cursor(NamedTuple):
    """A read position at a document boundary."""

    file_index: int
    document_count: int  # Completed in that file.
    skipped: dict[str, int]  # The skip counts of the files before it.


class Chunk(NamedTuple):
    """Consecutive tokens, which may begin and end inside a document."""

    tokens: NDArray
    ends: NDArray[np.int64]  # The offset after each EOS.
    get_cursor: Callable[[int], Cursor | None]  # For an index in `ends`; None at the token limit.
    hashes: Sequence[int] | None = None  # Replace the hashes of the documents' tokens.


def get_token_dtype(encoder: Encoder) -> np.dtype:
    fits_uint16 = isinstance(encoder, Tokenizer) and encoder.vocab_size <= 2**16
    return np.dtype("<u2" if fits_uint16 else "<u4")


def encode_files(
    files: Sequence[File],
    encoder: Encoder,
    options: DataConfig,
    cursor: Cursor,
    skipped: Counter[str],
    max_tokens: int,
) -> Iterator[Chunk]:
    """Yields the chunks of `files`.

    Args:
        files: The files of a part.
        encoder: Converts them to documents.
        options: How the files are read.
        cursor: Where to start.
        skipped: Receives the skip counts. It must start as `cursor.skipped`.
        max_tokens: The most tokens that the caller takes, which limits the read-ahead.
    """
    read_ahead_bytes = min(4 * max_tokens, 1 << 26)
    downloaded_files = iter_downloaded_files(files[cursor.file_index :], read_ahead_bytes)
    pending_files = (
        (index, file, cursor.document_count if index == cursor.file_index else 0)
        for index, file in enumerate(downloaded_files, cursor.file_index)
    )
    if not isinstance(encoder, Tokenizer):
        yield from _encode_examples(pending_files, encoder, skipped)
        return
    for has_token_ids, group in itertools.groupby(
        pending_files, lambda item: pretokenized.is_token_file(item[1], options)
    ):
        if has_token_ids:
            yield from _copy_token_files(group, encoder, options, skipped)
        else:
            yield from _encode_texts(group, encoder, options, skipped, max_tokens)


def _advance_cursor(cursor: Cursor, document_count: int) -> Cursor:
    return cursor._replace(document_count=cursor.document_count + document_count)


def _encode_examples(
    pending_files: _PendingFiles, encoder: ChatEncoder | ClassEncoder, skipped: Counter[str]
) -> Iterator[Chunk]:
    for file_index, file, written_count in pending_files:
        first_cursor = Cursor(file_index, written_count + 1, dict(skipped))
        remaining = itertools.islice(encoder.iter_documents(file, skipped), written_count, None)
        for group in iter_groups(remaining):
            documents, hashes = zip(*group, strict=True)
            ends = np.cumsum([len(document) for document in documents])
            get_cursor = partial(_advance_cursor, first_cursor)
            yield Chunk(np.concatenate(documents), ends, get_cursor, hashes)
            first_cursor = _advance_cursor(first_cursor, len(group))


def _copy_token_files(
    pending_files: _PendingFiles, tokenizer: Tokenizer, options: DataConfig, skipped: Counter[str]
) -> Iterator[Chunk]:
    dtype = get_token_dtype(tokenizer)
    for file_index, file, written_count in pending_files:
        earlier_skipped = dict(skipped)
        read_count = 0
        blocks = pretokenized.read_token_file(file, tokenizer, options.separator_id, skipped)
        for tokens, ends in blocks:
            if read_count + len(ends) >= written_count:
                skip_count = max(written_count - read_count, 0)
                start = ends[skip_count - 1] if skip_count else 0
                first_cursor = Cursor(file_index, read_count + skip_count + 1, earlier_skipped)
                get_cursor = partial(_advance_cursor, first_cursor)
                yield Chunk(tokens[start:].astype(dtype), ends[skip_count:] - start, get_cursor)
            read_count += len(ends)


def _encode_texts(
    pending_files: _PendingFiles,
    tokenizer: Tokenizer,
    options: DataConfig,
    skipped: Counter[str],
    max_tokens: int,
) -> Iterator[Chunk]:
    """Tokenizes in background threads, which release the GIL, while this one reads and writes."""
    max_batch_size = min(_BATCH_CHARACTERS, max_tokens)

    def iter_documents(file: File) -> Iterator[Iterable[_TextOrIds]]:
        for document in read_documents(file, options, skipped):
            if isinstance(document, TokenizedRecord):
                for token_ids in pretokenized.split_documents(document, tokenizer, skipped):
                    yield [token_ids]
            else:
                yield tokenizer.split(document)

    def iter_batches() -> Iterator[tuple[list[_TextOrIds], list[_CursorFields]]]:
        pieces: list[_TextOrIds] = []
        cursors: list[_CursorFields] = []
        batch_size = 0
        for file_index, file, written_count in pending_files:
            earlier_skipped = dict(skipped)
            documents = itertools.islice(enumerate(iter_documents(file), 1), written_count, None)
            for document_count, document in documents:
                for piece in document:
                    if batch_size >= max_batch_size:
                        yield pieces, cursors
                        pieces = []
                        cursors = []
                        batch_size = 0
                    pieces.append(piece)
                    content = piece.text if isinstance(piece, Piece) else piece
                    batch_size += len(content) + _PIECE_OVERHEAD_CHARACTERS
                cursors.append((file_index, document_count, earlier_skipped))
        yield pieces, cursors

    futures: deque[Future[Chunk]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for pieces, cursors in iter_batches():
            futures.append(pool.submit(_encode_batch, tokenizer, pieces, cursors))
            if len(futures) > 2:
                yield futures.popleft().result()
        for future in futures:
            yield future.result()


def _encode_batch(
    tokenizer: Tokenizer, pieces: list[_TextOrIds], cursors: list[_CursorFields]
) -> Chunk:
    tokens = array(get_token_dtype(tokenizer).char)
    ends = array("q")
    text_pieces = [piece for piece in pieces if isinstance(piece, Piece)]
    encodings = iter(tokenizer.encode_pieces(text_pieces))
    for piece in pieces:
        tokens.fromlist(next(encodings) if isinstance(piece, Piece) else piece)
        if not isinstance(piece, Piece) or piece.last:
            ends.append(len(tokens))
    return Chunk(np.asarray(tokens), np.asarray(ends), lambda index: Cursor(*cursors[index]))
