"""Caches token ids per word. The encoder spends most of its time splitting and tracking offsets."""

import itertools
import os
import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any

BatchEncoder = Callable[[Sequence[str]], list[list[int]]]

# Qwen2's pre-tokenizer, which llama.cpp implements under that name: words, single digits,
# punctuation and whitespace.
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_PATTERN = QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_SUPPORTED_SPLITS = [{"Regex": QWEN2_PATTERN}, {"Regex": _LLAMA3_PATTERN}]
# Splits before a space that follows a non-whitespace character. The supported patterns and
# GPT-2's always split there, and have no lookbehind.
_WORD = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s+")
_MAX_CACHE_BYTES = 1 << 25
_MAX_THREADS = 4  # the cache runs on one core, so an encoder with more threads is faster without it


def count_encoder_threads() -> int:
    return int(os.environ.get("RAYON_NUM_THREADS") or os.cpu_count() or 1)


def add_word_cache(encode: BatchEncoder, spec: dict[str, Any]) -> BatchEncoder:
    """Wraps an encoder so that it encodes each distinct word once.

    Args:
        encode: The encoder.
        spec: Its parsed tokenizer.json.

    Returns:
        An encoder that gives the same ids. It is `encode` itself if a cache would change the ids
        or be slower.
    """
    if count_encoder_threads() > _MAX_THREADS or not _are_words_independent(spec):
        return encode
    shared_cache: dict[str, bytes] = {}
    cache_bytes = 0

    def encode_with_cache(texts: Sequence[str]) -> list[list[int]]:
        nonlocal shared_cache, cache_bytes
        if cache_bytes > _MAX_CACHE_BYTES:
            shared_cache = {}  # not cleared in place, since another thread may be reading it
            cache_bytes = 0
        cache = shared_cache
        word_lists = list(map(_WORD.findall, texts))
        new_words = list(set(itertools.chain.from_iterable(word_lists)).difference(cache))
        for word, ids in zip(new_words, encode(new_words), strict=True):
            cache[word] = array("I", ids).tobytes()
            cache_bytes += 128 + 2 * len(word) + 4 * len(ids)
        return [
            array("I", b"".join(map(cache.__getitem__, words))).tolist() for words in word_lists
        ]

    return encode_with_cache


def _are_words_independent(spec: dict[str, Any]) -> bool:
    """Returns whether the ids of a text are the concatenated ids of its `_WORD` matches."""
    if spec["normalizer"] not in (None, {"type": "NFC"}) or not spec["pre_tokenizer"]:
        return False
    for token in spec["added_tokens"]:
        depends_on_context = " " in token["content"] or token["rstrip"] or token["single_word"]
        if depends_on_context and not token["special"]:  # special tokens are not matched in text
            return False
    *steps, last_step = spec["pre_tokenizer"].get("pretokenizers") or [spec["pre_tokenizer"]]
    if spec["model"]["type"] != "BPE" or last_step["type"] != "ByteLevel":
        return False
    if last_step["add_prefix_space"]:
        return False
    splits = [step for step in steps if step["type"] != "Digits"]
    if not splits:
        return bool(last_step["use_regex"])
    return all(
        step["type"] == "Split"
        and step["pattern"] in _SUPPORTED_SPLITS
        and step["behavior"] == "Isolated"
        for step in splits
    )
