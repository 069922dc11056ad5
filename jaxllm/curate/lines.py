"""Splits a batch of texts into lines, and classifies them with RE2, which runs in linear time."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

_CODE = "|".join(
    [
        r"^\s*(```|~~~|>>> |\$ [a-z]|#include|#define|#!/|// |/\*|@\w+[.(]|</?[a-z]+>\s*$)",
        r"^\s*[\w.\[\]$]+( ?: ?[\w\[\], .]+)? [-+*/|:]?= \S",  # an assignment
        r"^\s*(def|class|fn|func|function|if|elif|for|while|with) .*[:{]\s*$",
        r"^\s*(import [\w.]+( as \w+)?|from [\w.]+ import .*|"
        r"else:|try:|end|fi|done|[})\]]+[;,]?)\s*$",
        r"^\s+return\b|\w\(.*\)( ?[;{:])?\s*$|[\w)] \{\s*$",
        r'^\s*"[\w-]+": |^\s+[a-z_-]+:( \S+)?\s*$',  # JSON and YAML
        r"^\s*(SELECT|INSERT|CREATE|ALTER|FROM|WHERE) ",
        r"^\s*\|.*\|.*\|\s*$",  # a table's row
    ]
)
SENTENCE_END = r"""[.!?。！？]["'”’)]?\s*$"""
_STRUCTURE = r"^(\s\s|\t|#+ |[-*+] |\d+[.)] |[[:punct:]\s─-╿]*$)"
_MIN_CODE_FRACTION = 0.1  # of its lines, for a document to count as technical
_MIN_DEDUP_BYTES = 20  # shorter lines, such as headings, recur by chance


class Lines:
    """The lines of a batch of texts.

    Attributes:
        text: [lines] Each line, without its newline.
        trimmed: [lines] Each line, without leading and trailing whitespace.
        byte_counts: [lines] The size of each trimmed line in UTF-8.
        line_offsets: [texts + 1] The index of each text's first line.
        text_indices: [lines] The index of the text that contains each line.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        lines_by_text = pc.split_pattern(pa.array(texts, pa.large_string()), "\n")
        self.text = lines_by_text.values
        self.line_offsets = lines_by_text.offsets.to_numpy()
        self.text_indices = np.repeat(np.arange(len(texts)), np.diff(self.line_offsets))
        self.trimmed = pc.utf8_trim_whitespace(self.text)
        self.byte_counts = pc.binary_length(self.trimmed).to_numpy()

    def match(self, pattern: str, line_mask: np.ndarray | None = None) -> np.ndarray:
        """Searches each line for a pattern.

        Args:
            pattern: An RE2 regular expression.
            line_mask: [lines] The lines to search. The default is all of them.

        Returns:
            [lines] Whether each line matches. Blank and unsearched lines never do.
        """
        is_match = self.byte_counts > 0
        if line_mask is not None:
            is_match &= line_mask
        if is_match.any():
            results = pc.match_substring_regex(self.text.filter(is_match), pattern)
            is_match[is_match] = results.to_numpy(zero_copy_only=False)
        return is_match

    def sum_by_text(self, line_values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(line_values, self.line_offsets[:-1], dtype=np.int64)

    def compute_line_fraction(self, line_mask: np.ndarray) -> np.ndarray:
        """Returns the fraction of each text's non-blank lines that `line_mask` selects."""
        is_nonblank = self.byte_counts > 0
        line_counts = np.maximum(self.sum_by_text(is_nonblank), 1)
        return self.sum_by_text(line_mask & is_nonblank) / line_counts

    def compute_byte_fraction(self, line_mask: np.ndarray) -> np.ndarray:
        """Returns the fraction of each text's bytes in the lines that `line_mask` selects."""
        text_bytes = np.maximum(self.sum_by_text(self.byte_counts), 1)
        return self.sum_by_text(self.byte_counts * line_mask) / text_bytes

    @cached_property
    def hashes(self) -> np.ndarray:
        lines = self.trimmed.cast(pa.large_binary()).to_pylist()
        return np.fromiter(map(xxhash.xxh3_64_intdigest, lines), np.uint64, len(lines))

    @cached_property
    def is_code(self) -> np.ndarray:
        fence_counts = np.concatenate([[0], np.cumsum(self.match(r"^\s*```[^`]*$"))])
        fences_before_text = fence_counts[self.line_offsets[:-1]]
        is_fenced = (fence_counts[1:] - fences_before_text[self.text_indices]) % 2 == 1
        return is_fenced | self.match(_CODE)

    @cached_property
    def is_technical_text(self) -> np.ndarray:
        """[texts] Whether a substantial fraction of the text is code or tables."""
        code_fractions = self.compute_line_fraction(self.is_code)
        return (code_fractions >= _MIN_CODE_FRACTION) & (self.sum_by_text(self.is_code) >= 2)

    @cached_property
    def is_prose(self) -> np.ndarray:
        """Whether the line may be removed individually, which would break code."""
        return ~self.is_code & ~self.is_technical_text[self.text_indices]

    @cached_property
    def is_dedup_candidate(self) -> np.ndarray:
        """Whether the line takes part in line deduplication.

        Headings, horizontal rules and list items carry a text's structure, so they are exempt.
        """
        is_long_prose = self.is_prose & (self.byte_counts >= _MIN_DEDUP_BYTES)
        return is_long_prose & ~self.match(_STRUCTURE, is_long_prose)

    @cached_property
    def passage_ids(self) -> np.ndarray:
        """An id that the lines of a wrapped sentence, or a heading and its underline, share."""
        is_unterminated = (self.byte_counts > 0) & ~self.match(SENTENCE_END)
        is_continuation = np.roll(is_unterminated, 1) & self.match(r"^\s*(\p{Ll}|[-=~^]{3})")
        is_continuation[self.line_offsets[:-1]] = False
        return np.cumsum(~is_continuation)
