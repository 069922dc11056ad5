"""Tokenizes rendered chats.

A special token that the template wrote becomes its id. One within a message remains ordinary text.
"""

import json
import re
import uuid
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from jaxllm.errors import UserError
from jaxllm.text.tokenizer.tokenizer import Tokenizer

Spans = list[tuple[int, int]]  # half-open character ranges
_REASONING_TAGS = ("<think>", "</think>")  # datasets contain these deliberately


class Tokens(NamedTuple):
    ids: NDArray[np.uint32]
    loss_mask: NDArray[np.bool_]


class SpecialTokenEncoder:
    """Encodes text in which `mask` has replaced some special tokens with placeholders."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._spec = tokenizer.spec
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.spec)
        added_tokens = self._backend.get_added_tokens_decoder()
        self._tokens_by_id = {
            token_id: token.content for token_id, token in added_tokens.items() if token.special
        }
        self._ids_by_token = {token: token_id for token_id, token in self._tokens_by_id.items()}
        longest_first = sorted(self._ids_by_token, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        # Letters and digits pass through a template's filters unchanged.
        self._placeholder_prefix = uuid.uuid4().hex
        self._placeholder_pattern = rf"{self._placeholder_prefix}(\d+)x"

    def find(self, text: str, start: int = 0) -> Iterator[re.Match[str]]:
        """Iterates over the unmasked special tokens in `text`."""
        return self._pattern.finditer(text, start)

    def mask(self, value: Any) -> Any:
        """Replaces special tokens with placeholders in every string of a JSON-like value."""
        if isinstance(value, str):
            return self._pattern.sub(self._mask_match, value)
        if isinstance(value, dict):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        return value

    def encode(self, texts: Sequence[tuple[str, Spans]]) -> list[Tokens]:
        """Encodes rendered chats. A masked token is encoded as its ordinary text.

        Args:
            texts: Each text with the character ranges to train on.

        Returns:
            For each text, its token ids and a mask of those that overlap its ranges.

        Raises:
            UserError: If a range does not end with a special token.
        """
        encodings = self._backend.encode_batch(
            [text for text, _ in texts], add_special_tokens=False
        )
        results = []
        for encoding, (text, spans) in zip(encodings, texts, strict=True):
            if self._placeholder_prefix in text:
                tokens = self._encode_masked(text, spans)
            else:
                tokens = _to_tokens(encoding, spans)
            is_reply_end = tokens.loss_mask & ~np.append(tokens.loss_mask[1:], False)
            if not self._tokens_by_id.keys() >= set(tokens.ids[is_reply_end].tolist()):
                raise UserError(
                    "The tokenizer encodes the end marker of a reply in pieces, so the model could "
                    "not learn to stop. In its tokenizer.json, set normalized and single_word to "
                    "false for that token."
                )
            results.append(tokens)
        return results

    def find_quoted_tokens(self, text: str) -> list[str]:
        """Returns the special tokens that are masked in a rendered text."""
        if self._placeholder_prefix not in text:
            return []
        token_ids = re.findall(self._placeholder_pattern, text)
        return [self._tokens_by_id[int(token_id)] for token_id in token_ids]

    def are_single_tokens(self, text: str) -> bool:
        """Returns whether each special token in `text` is encoded as its id."""
        ids = self._backend.encode(text, add_special_tokens=False).ids
        tokens = {match[0] for match in self.find(text)}
        return all(ids.count(self._ids_by_token[token]) >= text.count(token) for token in tokens)

    def _make_placeholder(self, token_id: int) -> str:
        return f"{self._placeholder_prefix}{token_id}x"

    def _mask_match(self, match: re.Match[str]) -> str:
        token = match[0]
        if token in _REASONING_TAGS:
            return token
        return self._make_placeholder(self._ids_by_token[token])

    def _encode_masked(self, text: str, spans: Spans) -> Tokens:
        """Encodes a text that has placeholders, by swapping them with the special tokens.

        The masked tokens are restored as text, and the template's tokens become placeholders,
        which a second tokenizer encodes as added tokens. Encoding each part between special
        tokens separately would change how SentencePiece starts it.
        """
        pattern = re.compile(f"{self._placeholder_pattern}|{self._pattern.pattern}")

        def swap_match(match: re.Match[str]) -> str:
            if match[1]:
                return self._tokens_by_id[int(match[1])]
            return self._make_placeholder(self._ids_by_token[match[0]])

        def swap(text: str) -> str:
            return pattern.sub(swap_match, text)

        backend, original_ids = self._placeholder_tokenizer
        backend.encode_special_tokens = True  # set on each call, since pickling resets it
        spans = [(len(swap(text[:start])), len(swap(text[:stop]))) for start, stop in spans]
        tokens = _to_tokens(backend.encode(swap(text), add_special_tokens=False), spans)
        return Tokens(original_ids[tokens.ids], tokens.loss_mask)

    @cached_property
    def _placeholder_tokenizer(self) -> tuple[tokenizers.Tokenizer, NDArray[np.uint32]]:
        """A tokenizer with a token per placeholder, and a map from its ids to the original ids."""
        backend = tokenizers.Tokenizer.from_str(self._spec)
        for token in json.loads(self._spec)["added_tokens"]:
            if token["special"]:
                flags = {flag: token[flag] for flag in ("lstrip", "rstrip", "normalized")}
                placeholder = self._make_placeholder(token["id"])
                backend.add_tokens([tokenizers.AddedToken(placeholder, **flags)])
        original_ids = np.arange(max(backend.get_vocab().values()) + 1, dtype=np.uint32)
        for token_id in self._tokens_by_id:
            original_ids[backend.token_to_id(self._make_placeholder(token_id))] = token_id
        return backend, original_ids


def _to_tokens(encoding: tokenizers.Encoding, spans: Spans) -> Tokens:
    ids = np.array(encoding.ids, np.uint32)
    loss_mask = np.zeros(len(ids), bool)
    for start, stop in spans:
        token_indices = map(encoding.char_to_token, range(start, stop))
        first_index = next(index for index in token_indices if index is not None)
        last_index = encoding.char_to_token(stop - 1)
        assert last_index is not None, "a span ends with a special token"
        loss_mask[first_index : last_index + 1] = True
    return Tokens(ids, loss_mask)
