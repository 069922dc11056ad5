"""The tokenizer for training: it ignores special tokens in text and accepts any document length."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from jaxllm import storage
from jaxllm.text.tokenizer.word_cache import BatchEncoder, add_word_cache

UNK = "<|unk|>"
PIECE_LENGTH = 1 << 15  # the approximate number of characters that are encoded at once
_CONTEXT_LENGTH = 96  # characters of overlap between consecutive pieces
_CANDIDATE_COUNT = 16
_WORD_END = re.compile(r"(?<=[^\W\d_])(?=\W)")


class Piece(NamedTuple):
    """A part of a document that can be encoded independently.

    Attributes:
        text: The text, which may start with context from the previous piece.
        overlap: The number of leading tokens that encode that context.
        last: Whether this piece ends the document.
    """

    text: str
    overlap: int
    last: bool


class Tokenizer:
    """Wraps a tokenizer of the `tokenizers` library.

    Args:
        spec: The content of tokenizer.json.
        settings: The content of tokenizer_config.json.
    """

    def __init__(self, spec: str, settings: dict[str, Any]) -> None:
        self.spec = spec
        self.settings = settings
        self._backend = tokenizers.Tokenizer.from_str(spec)
        self._backend.encode_special_tokens = True
        vocabulary = self._backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.eos_id: int = vocabulary[settings["eos_token"]]
        # Documents start with BOS if and only if transformers prepends it to a prompt.
        self.bos_id: int | None = next(iter(self._backend.encode("").ids), None)

    def __reduce__(self) -> tuple[type[Self], tuple[str, dict[str, Any]]]:
        """Pickling the backend itself would reset `encode_special_tokens`."""
        return type(self), (self.spec, self.settings)

    @classmethod
    def open(cls, directory: storage.AnyPath) -> Self:
        """Reads the output of `save`. Use `load_tokenizer` for any other tokenizer."""
        spec = (directory / "tokenizer.json").read_text(encoding="utf-8")
        return cls(spec, storage.read_json(directory / "tokenizer_config.json"))

    def save(self, directory: storage.AnyPath, context_length: int | None = None) -> None:
        settings = self.settings | {
            # In transformers 5, a model's tokenizer class rebuilds the pipeline and changes ids.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        if context_length:
            settings["model_max_length"] = context_length
        storage.make_directory(directory)
        storage.write_text(directory / "tokenizer.json", self.spec)
        storage.write_json(directory / "tokenizer_config.json", settings)

    @cached_property
    def fingerprint(self) -> str:
        return storage.compute_fingerprint(json.loads(self.spec), self.eos_id)

    @cached_property
    def unk_id(self) -> int | None:
        """The id for out-of-vocabulary text, if there is one."""
        model = json.loads(self.spec)["model"]
        if model.get("unk_token"):
            return self.get_token_id(model["unk_token"])
        return model.get("unk_id")

    @property
    def is_word_level(self) -> bool:
        """Whether each token is an entire character or word."""
        return isinstance(self._backend.model, tokenizers.models.WordLevel)

    def get_token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def encode(self, text: str) -> list[int]:
        """Returns the token ids of `text`, without BOS or EOS."""
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Applies `encode` to each text, on all cores."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_with_spans(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Returns each token id with its character range in `text`."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return list(zip(encoding.ids, encoding.offsets, strict=True))

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens=not keep_special)

    def split(self, document: Iterable[str]) -> Iterator[Piece]:
        """Splits a document into pieces of bounded length.

        Args:
            document: The parts of the document's text.

        Yields:
            Pieces whose ids from `encode_pieces` concatenate to those of the entire document.
        """
        text = ""
        overlap = 0
        for part in document:
            text += part
            start = 0
            while len(text) - start > 2 * PIECE_LENGTH:
                boundary, next_overlap = self._find_token_boundary(text, start + PIECE_LENGTH)
                yield Piece(text[start:boundary], overlap, last=False)
                start = boundary - _CONTEXT_LENGTH if next_overlap else boundary
                overlap = next_overlap
            text = text[start:]
        yield Piece(text, overlap, last=True)

    def _find_token_boundary(self, text: str, start: int) -> tuple[int, int]:
        """Finds a position at or after `start` that no token spans.

        Returns:
            The position, and the number of tokens in the context that precedes it.
        """
        matches = _WORD_END.finditer(text, start, start + PIECE_LENGTH // 2)
        word_ends = (match.start() for match in itertools.islice(matches, _CANDIDATE_COUNT))
        for position in itertools.chain(word_ends, range(start, start + _CANDIDATE_COUNT)):
            context_start = position - _CONTEXT_LENGTH
            context_ids = self.encode(text[context_start:position])
            window_ids = self.encode(text[context_start : position + _CONTEXT_LENGTH])
            if window_ids[: len(context_ids)] == context_ids:
                return position, len(context_ids)
        # Within a very long word, the tokens at the boundary may differ, but no text is lost.
        return start, 0

    @cached_property
    def _cached_encoder(self) -> BatchEncoder:
        return add_word_cache(self.encode_batch, json.loads(self._backend.to_str()))

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[list[int]]:
        """Returns each piece's ids without its overlap. A document's last piece ends with EOS."""
        encoded = self._cached_encoder([piece.text for piece in pieces])
        for ids, piece in zip(encoded, pieces, strict=True):
            del ids[: piece.overlap]
            if piece.last:
                ids.append(self.eos_id)
        return encoded

    def count_bytes(self, tokens: NDArray, targets: NDArray) -> int:
        """Counts the UTF-8 bytes of the text that `targets` encode.

        Args:
            tokens: The input ids. Each BOS among them marks the start of a document.
            targets: The ids that follow them.
        """
        byte_count = int(self._token_byte_lengths[targets].sum())
        if self.is_word_level:
            return byte_count
        # SentencePiece prepends a space to each document.
        prefix_length = int(self._token_byte_lengths[self.encode("a")].sum()) - 1
        document_count = int((tokens == self.bos_id).sum())
        return byte_count - prefix_length * document_count

    @cached_property
    def _token_byte_lengths(self) -> NDArray[np.int64]:
        is_byte_level = "ByteLevel" in json.dumps(json.loads(self.spec)["decoder"])
        lengths = np.zeros(self.vocab_size, np.int64)
        for token, token_id in self._backend.get_vocab(with_added_tokens=False).items():
            if is_byte_level:
                lengths[token_id] = len(token)
            elif self.is_word_level:
                lengths[token_id] = len(token.encode())
            elif re.fullmatch("<0x..>", token):  # SentencePiece's byte fallback
                lengths[token_id] = 1
            else:
                lengths[token_id] = len(token.replace("▁", " ").encode())
        for token_id, added_token in self._backend.get_added_tokens_decoder().items():
            lengths[token_id] = 0 if added_token.special else len(added_token.content.encode())
        lengths[self.eos_id] = 0
        return lengths


def set_bos_token(backend: tokenizers.Tokenizer, bos_id: int | None) -> None:
    """Sets the post-processor to prepend `bos_id`, if it is not None, and to append nothing."""
    backend.post_processor = None
    if bos_id is not None:
        token = backend.id_to_token(bos_id)
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[token, "$A"], pair=[token, "$A", token, "$B"], special_tokens=[(token, bos_id)]
        )
