"""Measures how well a tokenizer suits a text."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxllm.config import DataConfig
from jaxllm.console import log_warning
from jaxllm.text.files.listing import File
from jaxllm.text.records.documents import Reader, read_documents
from jaxllm.text.records.text_sample import sample_text
from jaxllm.text.records.token_ids import NoTextError
from jaxllm.text.tokenizer.tokenizer import Tokenizer

_BATCH_SIZE = 256  # texts
# `warn_if_unfit` samples little, so that it barely delays the start of a run.
_SAMPLE_BYTES = 1 << 17
_MAX_SAMPLED_FILES = 16


class TokenizerStats(NamedTuple):
    """The statistics of a tokenizer on a text. The field names are keys of `--json` output."""

    vocab_size: int
    bytes: int
    tokens: int
    bytes_per_token: float
    unknown_rate: float
    vocabulary_used: float
    round_trip: bool


def measure_tokenizer(tokenizer: Tokenizer, texts: Sequence[str]) -> TokenizerStats:
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    round_trip = True
    for start in range(0, len(texts), _BATCH_SIZE):
        batch = texts[start : start + _BATCH_SIZE]
        encoded = tokenizer.encode_batch(batch)
        flat_ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int64)
        counts += np.bincount(flat_ids, minlength=len(counts))
        round_trip = round_trip and all(
            tokenizer.decode(ids) == text for ids, text in zip(encoded, batch, strict=True)
        )
    byte_count = sum(len(text.encode()) for text in texts)
    token_count = max(int(counts.sum()), 1)
    unknown_count = 0 if tokenizer.unk_id is None else int(counts[tokenizer.unk_id])
    return TokenizerStats(
        vocab_size=len(counts),
        bytes=byte_count,
        tokens=token_count,
        bytes_per_token=byte_count / token_count,
        unknown_rate=unknown_count / token_count,
        vocabulary_used=float((counts > 0).mean()),
        round_trip=round_trip,
    )


def iter_token_segments(tokenizer: Tokenizer, text: str) -> Iterator[tuple[str, list[int]]]:
    """Splits `text` at token boundaries.

    Yields:
        Each substring with its ids. It has several ids if tokens split one of its characters.
    """
    start = 0
    stop = 0
    ids: list[int] = []
    for token_id, (token_start, token_stop) in tokenizer.encode_with_spans(text):
        if ids and token_start >= stop:
            yield text[start:stop], ids
            start = stop
            ids = []
        stop = max(stop, token_stop)
        ids.append(token_id)
    if ids:
        yield text[start:], ids


def warn_if_unfit(
    tokenizer: Tokenizer,
    files: Sequence[File],
    options: DataConfig,
    name: str,
    origin: Literal["trained", "path", "model"],
    read: Reader = read_documents,
) -> None:
    """Warns if a sample of a corpus has many unknown tokens or compresses poorly.

    Args:
        tokenizer: The tokenizer to evaluate.
        files: The files of the corpus.
        options: The reading options.
        name: The name of the corpus in the warning.
        origin: Whether the tokenizer was trained here, or came from `tokenizer.path` or a model.
        read: The function that extracts the documents of a file.
    """
    if not files or (tokenizer.unk_id is None and origin == "trained"):
        return
    stride = math.ceil(len(files) / _MAX_SAMPLED_FILES)
    try:
        sample = sample_text(files[::stride], options, _SAMPLE_BYTES, read_factor=16, read=read)
    except NoTextError:
        return
    stats = measure_tokenizer(tokenizer, sample)
    # Subword tokenizers give 3 to 5 bytes per token on in-domain text. Small and word-level
    # vocabularies are expected to give fewer.
    is_subword = stats.vocab_size > 1024 and not tokenizer.is_word_level
    compresses_poorly = is_subword and stats.bytes > 0 and stats.bytes_per_token < 2
    if stats.unknown_rate > 0.01:
        log_warning(
            f"The tokenizer does not know {stats.unknown_rate:.1%} of the tokens in {name}, so the "
            "model cannot learn that text. Train one with tokenizer.kind=bpe, or with a larger "
            "tokenizer.vocab_size."
        )
    elif compresses_poorly and origin != "trained":
        if origin == "path":
            hint = "Unset tokenizer.path to train one"
        else:
            hint = "Another model may suit this text better"
        log_warning(
            f"The tokenizer fits {name} badly: {stats.bytes_per_token:.2f} bytes a token, where 3 "
            f"to 5 is typical, so the same text takes more steps. {hint}; "
            "`jaxllm tokenizer stats` compares them."
        )
