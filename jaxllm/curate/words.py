"""Splits a batch of texts into arrays of word hashes, so that no Python loop runs over words.

A word is a run of letters and digits, with case and width folded. In unspaced scripts (those
written without spaces) each character is a word, and counts as half a word in an n-gram.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

import numpy as np

from jaxllm.text.hashing import scramble

# Character classes. Those from DIGIT upward form words.
SPACE, LAYOUT, SYMBOL, GARBLED, DIGIT, LETTER, UNSPACED = range(7)
_UNSPACED_RANGES = (
    (0xE00, 0xF00),  # Thai and Lao
    (0xF00, 0x10A0),  # Tibetan and Myanmar
    (0x1780, 0x1800),  # Khmer
    (0x3005, 0x3130),  # kana and Bopomofo
    (0x3400, 0xA000),  # Han
    (0xF900, 0xFB00),  # Han compatibility ideographs
    (0xFF66, 0xFFA0),  # half-width katakana
)
_RARE_HAN_START = 0x20000
_TABLE_SIZE = 0x32400  # higher code points are clipped to the last entry
_HASH_BASE = 0x9E3779B97F4A7C15
# Larger batches exceed the CPU cache, and smaller ones recompile their regular expressions often.
_BATCH_CHARACTERS = 1 << 19


@cache
def _build_character_tables() -> tuple[np.ndarray, np.ndarray]:
    """Returns each code point's character class, and the hash of its folded form."""
    categories = np.array([unicodedata.category(chr(code)) for code in range(_RARE_HAN_START)])
    major_categories = categories.astype("U1")
    classes = np.full(_TABLE_SIZE, UNSPACED, np.uint8)
    classes[:_RARE_HAN_START] = np.select(
        [
            (major_categories == "L") | (major_categories == "M"),
            major_categories == "N",
            (major_categories == "Z") | (categories == "Cf"),
            categories == "Cc",
        ],
        [LETTER, DIGIT, SPACE, GARBLED],
        SYMBOL,
    )
    for start, end in _UNSPACED_RANGES:
        script_classes = classes[start:end]
        script_classes[script_classes == LETTER] = UNSPACED
    variation_selectors = range(0xFE00, 0xFE10)
    classes[[*b"\t\n\v\f\r\x85", *variation_selectors, -1]] = SPACE
    box_drawing = range(0x2500, 0x2580)
    classes[[*b"-=_|+", *box_drawing]] = LAYOUT
    classes[0xFFFD] = GARBLED

    folded = np.arange(_TABLE_SIZE, dtype=np.uint64)
    for code in np.flatnonzero(np.isin(categories, ("Lu", "Ll", "Nd"))).tolist():
        folded[code] = ord(unicodedata.normalize("NFKC", chr(code)).casefold()[0])
    return classes, np.where(classes >= DIGIT, scramble(folded + 1), 0)


@cache
def _compute_base_powers(bit_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first 2^bit_count powers of the hash base and of its inverse, modulo 2^64."""
    inverse_base = pow(_HASH_BASE, -1, 2**64)
    powers = np.cumprod(np.full(1 << bit_count, _HASH_BASE, np.uint64))
    inverse_powers = np.cumprod(np.full(1 << bit_count, inverse_base, np.uint64))
    return powers, inverse_powers


class RollingHash:
    """Hashes any span of a sequence in constant time, from the prefix sums of a polynomial."""

    def __init__(self, values: np.ndarray) -> None:
        powers, self._inverse_powers = _compute_base_powers(len(values).bit_length())
        self._prefix_sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(values * powers[: len(values)], out=self._prefix_sums[1:])

    def hash_spans(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        span_sums = self._prefix_sums[ends] - self._prefix_sums[starts]
        span_sums *= self._inverse_powers[starts]
        return scramble(span_sums)


class Words:
    """The words of a batch of texts, which are joined by newlines into one character array.

    Attributes:
        code_points: [characters] The joined texts, with a newline at both ends.
        character_classes: [characters] The class of each character.
        character_offsets: [texts + 1] The index of each text's first character.
        starts: [words] The index of each word's first character.
        ends: [words] The index after each word's last character.
        hashes: [words] The hash of each folded word.
        is_unspaced: [words] Whether the word is one character of an unspaced script.
        word_offsets: [texts + 1] The index of each text's first word.
        counts: [texts] The number of words in each text.
        text_indices: [words] The index of the text that contains each word.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        class_table, hash_table = _build_character_tables()
        self.texts = texts
        joined = "\n".join(["", *texts, ""]).encode("utf-32-le")
        self.code_points = np.frombuffer(joined, np.uint32).astype(np.intp)
        self.character_classes = class_table.take(self.code_points, mode="clip")
        self.character_offsets = np.cumsum([1, *(len(text) + 1 for text in texts)])

        in_word = self.character_classes >= DIGIT
        is_unspaced = self.character_classes == UNSPACED
        is_boundary = (in_word[1:] != in_word[:-1]) | is_unspaced[1:] | is_unspaced[:-1]
        self.starts = np.flatnonzero(is_boundary & in_word[1:]) + 1
        self.ends = np.flatnonzero(is_boundary & in_word[:-1]) + 1
        character_hash = RollingHash(hash_table.take(self.code_points, mode="clip"))
        self.hashes = character_hash.hash_spans(self.starts, self.ends)
        self.is_unspaced = is_unspaced[self.starts]
        self.word_offsets = np.searchsorted(self.starts, self.character_offsets)
        self.counts = np.diff(self.word_offsets)
        self.text_indices = np.repeat(np.arange(len(texts)), self.counts)

    @cached_property
    def rolling_hash(self) -> RollingHash:
        return RollingHash(self.hashes)

    @cached_property
    def half_word_offsets(self) -> np.ndarray:
        """[words + 1] The length of everything before each word, in half words."""
        return np.concatenate([[0], np.cumsum(2 - self.is_unspaced)])

    @cached_property
    def _word_index_by_half_word(self) -> np.ndarray:
        offsets = self.half_word_offsets
        return np.repeat(np.arange(len(offsets)), np.diff(offsets, prepend=-1))

    def hash_ngrams(
        self, size: float, starts: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Hashes the n-grams that do not cross the end of a text.

        Args:
            size: The n-gram's length in words, a multiple of 0.5.
            starts: The word indices at which an n-gram may start. The default is all of them.

        Returns:
            The start index, the exclusive end index and the hash of each n-gram.
        """
        if starts is None:
            starts = np.arange(len(self.hashes))
        end_offsets = self.half_word_offsets[starts] + int(2 * size)
        text_end_offsets = self.half_word_offsets[self.word_offsets[1:]]
        is_complete = end_offsets <= text_end_offsets[self.text_indices[starts]]
        starts = starts[is_complete]
        ends = self._word_index_by_half_word[end_offsets[is_complete]]
        return starts, ends, self.rolling_hash.hash_spans(starts, ends)

    def sum_by_text(self, word_values: np.ndarray) -> np.ndarray:
        prefix_sums = np.concatenate([[0], np.cumsum(word_values)])
        return np.diff(prefix_sums[self.word_offsets])

    def count_by_text(self, character_indices: np.ndarray) -> np.ndarray:
        """Counts how many of the sorted `character_indices` are in each text."""
        return np.diff(np.searchsorted(character_indices, self.character_offsets))

    def count_characters(self, character_mask: np.ndarray) -> np.ndarray:
        return self.count_by_text(np.flatnonzero(character_mask))


def iter_batches(texts: Sequence[str]) -> Iterator[slice]:
    """Yields slices of `texts` that have about `_BATCH_CHARACTERS` characters each."""
    start = 0
    character_count = 0
    for end, text in enumerate(texts, 1):
        character_count += len(text)
        if character_count >= _BATCH_CHARACTERS or end == len(texts):
            yield slice(start, end)
            start = end
            character_count = 0


def group_hashes(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Groups equal hashes.

    Sorting with the index packed into the low bits is several times faster than `argsort`.

    Returns:
        The indices in an order that makes equal hashes adjacent, lowest index first, and for each
        entry of that order whether its hash equals the previous one.
    """
    index_bits = len(hashes).bit_length()
    high_bits = hashes >> index_bits << index_bits
    packed = np.sort(high_bits | np.arange(len(hashes), dtype=np.uint64))
    is_repeat = np.zeros(len(hashes), bool)
    is_repeat[1:] = (packed[1:] ^ packed[:-1]) >> index_bits == 0
    order = (packed & ((1 << index_bits) - 1)).view(np.int64)
    return order, is_repeat
