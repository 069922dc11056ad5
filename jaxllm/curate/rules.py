"""Quality and repetition filters.

They follow Gopher (Rae et al. 2021, appendix A.1) and C4 (Raffel et al. 2020, section 2.2).
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from jaxllm.config.curate import RulesConfig
from jaxllm.curate.lines import SENTENCE_END, Lines
from jaxllm.curate.words import DIGIT, GARBLED, LAYOUT, LETTER, SPACE, SYMBOL, Words, group_hashes
from jaxllm.text.hashing import scramble

# Gopher's limits, by n, on the fraction of characters in the most frequent n-gram, and in repeats.
_TOP_NGRAM_LIMITS = {2: 0.2, 3: 0.18, 4: 0.16}
_REPEATED_NGRAM_LIMITS = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.1}
# Code and tables are repetitive and rich in symbols, so their limits are relaxed by these factors.
_TECHNICAL_TOLERANCES = {
    "symbols": 1.7,
    "alphabetic": 2,
    "word_length": 1.5,
    "repeated_lines": 2,
    "repeated_line_text": 3.5,
    "top_ngram": 1.5,
    "repeated_ngrams": 2.5,
    "hashtags": 2,
    "punctuation": np.inf,
    "stop_words": np.inf,
}
_STOP_WORDS = "the be to of and that have with a in is"
_UNPUNCTUATED_LANGUAGES = ("th", "lo", "km", "my", "bo", "dz")
_PUNCTUATION = ".,;!?。，、；！？．،؛؟۔।॥።፣։"
_SHORT_ITEM_BYTES = 80  # a list of longer items, such as release notes, is prose
# A sentence or a paragraph that cites a URL does not count as a link.
_CITATION = rf"{SENTENCE_END}|(^|/)[^/]{{200}}"
_URL = r"(https?://|www\.|\]\(|href=)\S"


def find_violations(
    words: Words, lines: Lines, languages: np.ndarray, limits: RulesConfig
) -> dict[int, tuple[str, float]]:
    """Applies the rules to a batch of texts.

    Args:
        words: The words of the texts.
        lines: The lines of the same texts.
        languages: [texts] The language code of each text.
        limits: The limit on each metric.

    Returns:
        By the index of each text that violates a rule, the first such setting and its metric.
    """
    violations: dict[int, tuple[str, float]] = {}
    for name, values in compute_metrics(words, lines, languages):
        tolerances = np.where(lines.is_technical_text, _TECHNICAL_TOLERANCES.get(name, 1), 1)
        for setting in (f"min_{name}", f"max_{name}"):
            limit = getattr(limits, setting, None)
            if limit is None:
                continue
            if setting.startswith("min"):
                is_violation = values < limit / tolerances
            else:
                is_violation = values / tolerances > limit
            for text_index in np.flatnonzero(is_violation).tolist():
                violations.setdefault(text_index, (setting, float(values[text_index])))
    return violations


def compute_metrics(
    words: Words, lines: Lines, languages: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Computes the metrics that the rules limit.

    Yields:
        Each metric's name and its values [texts], in the order in which the rules apply. NaN marks
        a text to which the metric does not apply.
    """
    classes = words.character_classes
    code_points = words.code_points
    word_counts = np.maximum(words.counts, 1)
    space_counts = words.count_characters(classes == SPACE)
    visible_counts = np.maximum(np.diff(words.character_offsets) - space_counts, 1)
    word_lengths = words.ends - words.starts
    spaced_counts = words.sum_by_text(~words.is_unspaced)

    yield "words", words.counts
    yield "garbled", words.count_characters(classes == GARBLED) / visible_counts

    has_url = lines.match(_URL)
    yield "links", lines.compute_byte_fraction(has_url & ~lines.match(_CITATION, has_url))

    symbol_fractions = words.count_characters(classes == SYMBOL) / visible_counts
    yield "symbols", symbol_fractions + _count_layout_symbols(words) / visible_counts

    spaced_lengths = words.sum_by_text(word_lengths * ~words.is_unspaced)
    mean_lengths = spaced_lengths / np.maximum(spaced_counts, 1)
    yield "word_length", np.where(spaced_counts > word_counts / 2, mean_lengths, np.nan)

    is_hashtag = code_points[words.starts - 1] == ord("#")
    yield "hashtags", words.sum_by_text(is_hashtag * (1 + words.is_unspaced)) / word_counts
    yield "ellipses", _count_ellipses(words) / word_counts

    is_alphabetic = (classes[words.starts] != DIGIT) | (classes[words.ends - 1] != DIGIT)
    yield "alphabetic", words.sum_by_text(is_alphabetic) / word_counts

    is_repeated = _find_repeated_lines(lines)
    is_repeated_text = lines.match(r"[^[:punct:]\s]", is_repeated)
    yield "repeated_lines", lines.compute_line_fraction(is_repeated_text)
    yield "repeated_line_text", lines.compute_byte_fraction(is_repeated)
    yield from _compute_ngram_metrics(words, word_lengths)

    is_bullet = lines.match(r"^\s*([•·●▪◦‣»]|[-*+] )")
    is_short = lines.byte_counts < _SHORT_ITEM_BYTES
    yield "bullet_lines", lines.compute_line_fraction(is_bullet & is_short)

    has_ellipsis = lines.match(r"(\.\.\.|…)\s*$")
    ellipsis_fractions = lines.compute_line_fraction(has_ellipsis)
    yield "ellipsis_lines", np.where(lines.sum_by_text(has_ellipsis) > 1, ellipsis_fractions, 0)

    punctuation = _count_punctuation(words) / word_counts
    yield "punctuation", np.where(np.isin(languages, _UNPUNCTUATED_LANGUAGES), np.nan, punctuation)

    stop_word_counts = words.sum_by_text(np.isin(words.hashes, _hash_words(_STOP_WORDS)))
    is_long_english = (languages == "en") & (spaced_counts >= 50)
    yield "stop_words", np.where(is_long_english, stop_word_counts, np.nan)

    lorem, ipsum = _hash_words("lorem ipsum")
    is_lorem_ipsum = (words.hashes == lorem) & (np.roll(words.hashes, -1) == ipsum)
    yield "lorem_ipsum", words.sum_by_text(is_lorem_ipsum) / word_counts


@cache
def _hash_words(text: str) -> np.ndarray:
    return Words([text]).hashes


def _count_layout_symbols(words: Words) -> np.ndarray:
    """Counts table-drawing characters as symbols only where they are adjacent to a symbol."""
    classes = words.character_classes
    indices = np.flatnonzero(classes == LAYOUT)
    is_adjacent = (classes[indices - 1] == SYMBOL) | (classes[indices + 1] == SYMBOL)
    return words.count_by_text(indices[is_adjacent])


def _count_ellipses(words: Words) -> np.ndarray:
    is_dot = words.code_points == ord(".")
    is_third_dot = is_dot & np.roll(is_dot, 1) & np.roll(is_dot, 2)
    is_ellipsis = is_third_dot | (words.code_points == ord("…"))
    return words.count_characters(is_ellipsis & ~np.roll(is_ellipsis, 1))


def _count_punctuation(words: Words) -> np.ndarray:
    """Counts punctuation marks, except ASCII ones inside a token such as `3.14` or `a.com`."""
    indices = np.flatnonzero(words.character_classes == SYMBOL)
    indices = indices[np.isin(words.code_points[indices], [ord(mark) for mark in _PUNCTUATION])]
    next_classes = words.character_classes[indices + 1]
    ends_token = (next_classes != LETTER) & (next_classes != DIGIT)
    return words.count_by_text(indices[(words.code_points[indices] > 127) | ends_token])


def _find_repeated_lines(lines: Lines) -> np.ndarray:
    """Returns a mask of the lines that equal an earlier line of the same text."""
    order, is_repeat = group_hashes(scramble(lines.hashes + lines.text_indices.astype(np.uint64)))
    line_mask = np.zeros(len(order), bool)
    line_mask[order[is_repeat]] = True
    return line_mask


def _compute_ngram_metrics(
    words: Words, word_lengths: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the largest character fraction over all n, as a multiple of Gopher's limit for n."""
    # The characters before each word, counting one space after each spaced word.
    offsets = np.concatenate([[0], np.cumsum(word_lengths + ~words.is_unspaced)])
    text_lengths = np.maximum(np.diff(offsets[words.word_offsets]), 1)
    top_ratios = np.zeros(len(text_lengths))
    repeat_ratios = np.zeros(len(text_lengths))
    starts = None
    for size, limit in (_TOP_NGRAM_LIMITS | _REPEATED_NGRAM_LIMITS).items():
        starts, ends, hashes = words.hash_ngrams(size, starts)
        text_indices = words.text_indices[starts]
        order, is_repeat = group_hashes(hashes + scramble(text_indices.astype(np.uint64)))
        if size in _TOP_NGRAM_LIMITS:
            group_starts = np.flatnonzero(~is_repeat)
            counts = np.diff(group_starts, append=len(order))
            is_frequent = counts > 2
            frequent = order[group_starts[is_frequent]]
            ngram_lengths = offsets[ends[frequent]] - offsets[starts[frequent]]
            fractions = counts[is_frequent] * ngram_lengths / text_lengths[text_indices[frequent]]
            np.maximum.at(top_ratios, text_indices[frequent], fractions / limit)
        else:
            repeats = np.sort(order[is_repeat])
            # Where two repeats overlap, the characters are counted once.
            previous_ends = np.concatenate([[0], ends[repeats]])[:-1]
            uncounted_starts = np.maximum(starts[repeats], previous_ends)
            repeat_lengths = offsets[ends[repeats]] - offsets[uncounted_starts]
            covered = np.bincount(text_indices[repeats], repeat_lengths, len(text_lengths))
            repeat_ratios = np.maximum(repeat_ratios, covered / text_lengths / limit)
        # A repeated n-gram starts with a repeated (n-1)-gram, so only those are examined next.
        starts = starts[np.sort(order[is_repeat | np.roll(is_repeat, -1)])]
    yield "top_ngram", top_ratios
    yield "repeated_ngrams", repeat_ratios
