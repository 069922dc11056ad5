"""Edits kept documents: removes boilerplate and duplicate lines, and masks PII."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxllm.config.curate import CurateConfig
from jaxllm.curate.lines import Lines
from jaxllm.curate.mask import PREFILTER, mask_text

# C4 removes every line that mentions JavaScript or a policy. This pattern matches only the notices,
# so that text about those topics is kept.
_NOTICE = (
    r"(?i)(enable|turn on) javascript (to|in)|javascript (is|must be) (disabled|required|enabled)|"
    r"\bthis (web)?site uses cookies|\bwe use cookies( and similar|[.,]?\s*$|"
    r".*\b((web)?sites?|pages?|experience|brows\w+|ads|content|traffic|services?)\b)|"
    r"\byou\b.* (agree to|accept) (our|the) (terms of (use|service)|(privacy|cookie) policy)|"
    r"请(启用|开启) ?javascript|本(网)?站使用 ?cookie"
)
_MAX_NOTICE_BYTES = 300


def edit_texts(
    texts: Sequence[str], duplicate_hashes: Sequence[Sequence[int]], config: CurateConfig
) -> list[tuple[str, Counter[str]]]:
    """Edits a batch of texts.

    Args:
        texts: The texts of kept documents.
        duplicate_hashes: For each text, the hashes of the duplicate lines to remove from it.
        config: The edits to apply.

    Returns:
        Each edited text, with its count of each kind of edit.
    """
    lines = Lines(texts)
    removal_reasons = _select_lines_to_remove(lines, duplicate_hashes, config)
    pii_candidates = np.flatnonzero(lines.match(PREFILTER)).tolist() if config.mask else []

    edit_counts: list[Counter[str]] = [Counter() for _ in texts]
    lines_by_text: dict[int, list[str | None]] = {}
    for line_index in sorted({*removal_reasons, *pii_candidates}):
        text_index = int(lines.text_indices[line_index])
        if text_index not in lines_by_text:
            lines_by_text[text_index] = list(texts[text_index].split("\n"))
        text_lines = lines_by_text[text_index]
        offset = line_index - lines.line_offsets[text_index]
        counts = edit_counts[text_index]
        if line_index in removal_reasons:
            counts[removal_reasons[line_index]] += 1
            text_lines[offset] = None
        else:
            text_lines[offset] = mask_text(str(text_lines[offset]), config.mask, counts)

    edited_texts = list(texts)
    for text_index, text_lines in lines_by_text.items():
        if edit_counts[text_index]:
            edited_texts[text_index] = _join_lines(text_lines)
    return list(zip(edited_texts, edit_counts, strict=True))


def _select_lines_to_remove(
    lines: Lines, duplicate_hashes: Sequence[Sequence[int]], config: CurateConfig
) -> dict[int, str]:
    """Returns the reason for each removal, by line index."""
    reasons: dict[int, str] = {}
    if config.boilerplate:
        is_notice = lines.match(_NOTICE) & (lines.byte_counts <= _MAX_NOTICE_BYTES)
        if is_notice.any():  # `is_prose` is expensive, and computed on first use
            notice_indices = np.flatnonzero(is_notice & lines.is_prose)
            reasons |= dict.fromkeys(notice_indices.tolist(), "boilerplate line")
    for text_index, hashes in enumerate(duplicate_hashes):
        if hashes:
            indices = np.arange(lines.line_offsets[text_index], lines.line_offsets[text_index + 1])
            is_duplicate = np.isin(lines.hashes[indices], np.array(hashes, np.uint64))
            duplicate_indices = indices[is_duplicate & lines.is_dedup_candidate[indices]]
            reasons |= dict.fromkeys(duplicate_indices.tolist(), "duplicate line")
    if not reasons:
        return reasons
    # A sentence fragment is worse than a duplicate, so only entire passages are removed.
    passage_ids = lines.passage_ids
    kept_counts = np.bincount(np.delete(passage_ids, list(reasons)), minlength=passage_ids[-1] + 1)
    return {
        index: reason for index, reason in reasons.items() if not kept_counts[passage_ids[index]]
    }


def _join_lines(lines: list[str | None]) -> str:
    """Joins the lines that are not None. A removed paragraph's blank line is removed too."""
    kept_lines: list[str] = []
    removed_paragraph = False
    for line in lines:
        if line is not None and not (removed_paragraph and not line.strip()):
            kept_lines.append(line)
        removed_paragraph = line is None and (not kept_lines or not kept_lines[-1].strip())
    if removed_paragraph:
        kept_lines = kept_lines[:-1]
    return "\n".join(kept_lines)
