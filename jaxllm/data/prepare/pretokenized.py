"""Reads tokenized text: records of ids, and the `.bin` files of nanoGPT, llm.c and Megatron."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from jaxllm.config import DataConfig
from jaxllm.errors import UserError
from jaxllm.text.files.formats import is_pretokenized
from jaxllm.text.files.listing import File
from jaxllm.text.records.token_ids import TokenizedRecord
from jaxllm.text.tokenizer.tokenizer import Tokenizer

_BLOCK_BYTES = 1 << 22
_LLMC_HEADER_BYTES = 1024  # 256 int32s: a magic number, a version, the token count, and zeros.
_LLMC_DTYPE_BY_MAGIC: dict[int, np.dtype] = {20240520: np.dtype("<u2"), 20240801: np.dtype("<u4")}
# A magic string, a version, a dtype code, the sequence count and the document count.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPE_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def is_token_file(file: File, options: DataConfig) -> bool:
    return not options.format and is_pretokenized(file.name)


def read_token_file(
    file: File, tokenizer: Tokenizer, separator_id: int | None, skipped: Counter[str]
) -> Iterator[tuple[NDArray, NDArray[np.int64]]]:
    """Yields blocks of ids with EOS for each separator, and the offsets after those.

    Args:
        file: A `.bin` file.
        tokenizer: The tokenizer that produced it.
        separator_id: The token that precedes or follows each document. The default is EOS.
        skipped: Receives the number of empty documents.
    """
    if separator_id is None:
        separator_id = tokenizer.eos_id
    if separator_id >= tokenizer.vocab_size:
        raise UserError(
            f"data.separator_id={separator_id} is not among the tokenizer's "
            f"{tokenizer.vocab_size:,} ids."
        )
    if file.index:
        blocks = _iter_megatron_blocks(file, file.index, tokenizer, separator_id)
    else:
        blocks = _iter_flat_blocks(file, tokenizer.vocab_size)
    is_terminated = True
    for block_index, token_ids in enumerate(blocks):
        is_separator = token_ids == separator_id
        is_empty = is_separator & np.concatenate([[is_terminated], is_separator[:-1]])
        # A separator at the start of the file does not end an empty document.
        first_counted = 0 if block_index else 1
        skipped += Counter(empty=int(is_empty[first_counted:].sum()))
        is_terminated = bool(is_separator[-1])
        tokens = np.where(is_separator, tokenizer.eos_id, token_ids)[~is_empty]
        yield tokens, np.flatnonzero(is_separator[~is_empty]) + 1
    if not is_terminated:
        yield np.array([tokenizer.eos_id]), np.array([1])


def _iter_flat_blocks(file: File, vocab_size: int) -> Iterator[NDArray[np.int64]]:
    with file.open() as stream:
        header = stream.read(_LLMC_HEADER_BYTES)
        magic = int.from_bytes(header[:4], "little")
        if magic in _LLMC_DTYPE_BY_MAGIC:
            dtype = _LLMC_DTYPE_BY_MAGIC[magic]
            data_offset = _LLMC_HEADER_BYTES
            token_count = int.from_bytes(header[8:12], "little")
        else:
            dtype = np.dtype("<u2")
            data_offset = 0
            token_count = file.size // 2
        if file.size != data_offset + token_count * dtype.itemsize:
            raise UserError(
                f"{file.name} is truncated, or is not a file of {dtype.name} ids. Create it again."
            )
        if not data_offset and len(header) == _LLMC_HEADER_BYTES:
            halves = np.frombuffer(header, dtype)
            if halves[1::2].max() < 4 < halves[::2].max():
                raise UserError(
                    f"{file.name} seems to contain 32-bit ids. "
                    "Save them as uint16, or train on the text."
                )
        stream.seek(data_offset)
        while block := stream.read(_BLOCK_BYTES):
            yield _validate_token_ids(file, np.frombuffer(block, dtype), vocab_size)


def _validate_token_ids(file: File, token_ids: NDArray, vocab_size: int) -> NDArray[np.int64]:
    if token_ids.min() < 0 or token_ids.max() >= vocab_size:
        invalid_id = token_ids.min() if token_ids.min() < 0 else token_ids.max()
        raise UserError(
            f"{file.name} contains the id {invalid_id}, but the tokenizer has {vocab_size:,} "
            "tokens. Set tokenizer.path to the tokenizer that made the file."
        )
    return token_ids.astype(np.int64)


def _read_megatron_index(file: File, index_file: File) -> tuple[np.dtype, NDArray, int]:
    """Parses and validates an `.idx` file.

    Returns:
        The dtype of the tokens, the sorted offsets of document boundaries, and the token count.
    """
    with index_file.open() as stream:
        content = stream.read()
    try:
        magic, version, code, sequence_count, document_count = _MEGATRON_HEADER.unpack_from(content)
        dtype = np.dtype(_MEGATRON_DTYPE_BY_CODE[code])
        start = _MEGATRON_HEADER.size
        lengths = np.frombuffer(content, "<i4", sequence_count, start)
        pointers = np.frombuffer(content, "<i8", sequence_count, start + 4 * sequence_count)
        first_sequences = np.frombuffer(content, "<i8", document_count, start + 12 * sequence_count)
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        boundaries = np.union1d(offsets[first_sequences], offsets[[0, -1]])
        has_wrong_pointers = (np.append(pointers, file.size) != offsets * dtype.itemsize).any()
        if (magic, version) != (b"MMIDIDX\0\0", 1) or has_wrong_pointers:
            raise ValueError
    except (struct.error, LookupError, ValueError):
        raise UserError(
            f"{index_file.name} is not Megatron's index of {file.name}, or one is truncated. "
            "Copy both again."
        ) from None
    return dtype, boundaries, int(offsets[-1])


def _iter_megatron_blocks(
    file: File, index_file: File, tokenizer: Tokenizer, separator_id: int
) -> Iterator[NDArray[np.int64]]:
    """Yields blocks in which each document has no BOS and ends with the separator."""
    dtype, boundaries, token_count = _read_megatron_index(file, index_file)
    block_size = _BLOCK_BYTES // dtype.itemsize
    with file.open() as stream:
        for offset in range(0, token_count, block_size):
            block = np.frombuffer(stream.read(_BLOCK_BYTES), dtype)
            token_ids = _validate_token_ids(file, block, tokenizer.vocab_size)
            start_range = boundaries.searchsorted([offset, offset + len(token_ids)])
            end_range = boundaries.searchsorted([offset + 1, offset + block_size + 1])
            starts = boundaries[slice(*start_range)] - offset
            ends = boundaries[slice(*end_range)] - offset
            unterminated_ends = ends[token_ids[ends - 1] != separator_id]
            keep_mask = np.ones(len(token_ids), bool)
            keep_mask[starts] = token_ids[starts] != tokenizer.bos_id
            token_ids = np.insert(token_ids, unterminated_ends, separator_id)
            token_ids = token_ids[np.insert(keep_mask, unterminated_ends, True)]
            if len(token_ids):
                yield token_ids


def split_documents(
    record: TokenizedRecord, tokenizer: Tokenizer, skipped: Counter[str]
) -> Iterable[list[int]]:
    """Returns the documents of a record as they are stored: without BOS, and ending with EOS."""
    token_ids = record.get_validated_ids(tokenizer.vocab_size)
    eos_id = tokenizer.eos_id
    is_eos = token_ids == eos_id
    if not (record.loss_mask | is_eos)[1:].all():
        raise record.record.make_error(
            "some of its tokens are masked, but pretraining trains on all. Set objective=sft."
        )
    documents = []
    for document in np.split(token_ids, np.flatnonzero(is_eos) + 1):
        document = document[document != eos_id]
        if len(document) and document[0] == tokenizer.bos_id:
            document = document[1:]
        if len(document):
            documents.append([*document.tolist(), eos_id])
    if not documents:
        skipped["empty"] += 1
    return documents
