"""Repairs a pretrained tokenizer that would silently drop text."""

import bisect
import json
from typing import Any

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from jaxllm.console import log_info

_CODE_POINTS = range(0x110000)


def repair_tokenizer(
    backend: tokenizers.Tokenizer, source: str, may_add_tokens: bool
) -> tuple[tokenizers.Tokenizer, str | None]:
    """Disables truncation, padding and dropout, and completes a byte-level BPE tokenizer.

    Args:
        backend: The tokenizer. None of its ids change.
        source: Its name, for log messages.
        may_add_tokens: Whether to add missing byte tokens. Otherwise the rare characters that
            need them are normalized to U+FFFD.

    Returns:
        The repaired tokenizer, and a pattern for the characters that become U+FFFD, if any.
    """
    spec = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    model = spec["model"]
    unsupported_pattern = None
    if model["type"] == "BPE":
        model["dropout"] = None
    if model["type"] == "BPE" and "ByteLevel" in json.dumps(spec["pre_tokenizer"]):
        if spec["decoder"] is None:
            spec["decoder"] = json.loads(tokenizers.decoders.ByteLevel().__getstate__())
            log_info(f"Tokenizer {source}: added the byte-level decoder that it lacked.")
        missing_symbols = sorted(set(ByteLevel.alphabet()) - model["vocab"].keys())
        if not may_add_tokens:
            unsupported_pattern = _replace_unsupported_characters(spec, missing_symbols)
        elif missing_symbols:
            _add_byte_tokens(spec, missing_symbols)
            log_info(f"Tokenizer {source}: added {len(missing_symbols)} missing byte tokens.")
    return tokenizers.Tokenizer.from_str(json.dumps(spec)), unsupported_pattern


def _add_byte_tokens(spec: dict[str, Any], symbols: list[str]) -> None:
    vocabulary = spec["model"]["vocab"]
    # Added tokens are renumbered from the end of the vocabulary unless they are in it.
    vocabulary |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    first_id = max(vocabulary.values()) + 1
    vocabulary |= {symbol: token_id for token_id, symbol in enumerate(symbols, first_id)}


def _replace_unsupported_characters(spec: dict[str, Any], missing_symbols: list[str]) -> str | None:
    """Adds a normalizer that maps unsupported characters to U+FFFD, and returns its pattern."""
    spans = _find_unsupported_code_points(missing_symbols)
    if not spans:
        return None
    pattern = "[" + "".join(f"{chr(span[0])}-{chr(span[-1])}" for span in spans) + "]"
    if json.dumps(pattern) not in json.dumps(spec["normalizer"]):
        steps = [{"type": "Replace", "pattern": {"Regex": pattern}, "content": "\ufffd"}]
        if spec["normalizer"]:
            steps.append(spec["normalizer"])
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    names = ", ".join(map(_format_code_points, spans))
    log_info(f"The model has no token for {names}: each is read as U+FFFD.")
    return pattern


def _format_code_points(span: range) -> str:
    first = f"U+{span[0]:04X}"
    return f"{first}-{span[-1]:04X}" if len(span) > 1 else first


def _find_unsupported_code_points(missing_symbols: list[str]) -> list[range]:
    """Finds the rare characters whose first UTF-8 byte has no token.

    Common characters are not included, so a tokenizer that lacks them fails the round-trip check.

    Args:
        missing_symbols: The bytes without a token, in byte-level BPE's alphabet.

    Returns:
        Ranges of code points, in ascending order.
    """
    alphabet = set(ByteLevel.alphabet())
    # The alphabet maps the non-printable bytes, in order, to U+0100 and above.
    remapped_bytes = [byte for byte in range(256) if chr(byte) not in alphabet]
    missing_bytes = [
        code if code < 256 else remapped_bytes[code - 256] for code in map(ord, missing_symbols)
    ]
    spans = []
    for byte in sorted(missing_bytes):
        is_control = byte == 0x7F or (byte < 0x20 and chr(byte) not in "\t\n\r")
        if is_control or byte > 0xF0:
            start = bisect.bisect_left(_CODE_POINTS, byte, key=_get_first_utf8_byte)
            stop = bisect.bisect_right(_CODE_POINTS, byte, key=_get_first_utf8_byte)
            if start < stop:
                spans.append(range(start, stop))
    return spans


def _get_first_utf8_byte(code_point: int) -> int:
    return chr(code_point).encode(errors="surrogatepass")[0]
