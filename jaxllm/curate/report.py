"""Counts documents by outcome, and renders the counts with examples as one HTML page."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

from jaxllm.config.curate import RulesConfig
from jaxllm.curate.mask import mask_text

# In the order of the filters. A document is counted under the first reason that applies.
_REASONS = [
    "unreadable",
    "empty",
    "language",
    *(name for name in RulesConfig.model_fields if name != "enabled"),
    "quality",
    "harmful",
    "evaluation_overlap",
    "exact_duplicate",
    "near_duplicate",
    "only_boilerplate",
]
_MAX_EXAMPLES = 5
_EXCERPT_CHARACTERS = 600
_COUNTER_NAMES = ("documents", "characters", "edits", "languages")
_TABLE_TITLES = {
    "edits": "Lines removed and PII masked in kept documents",
    "languages": "Languages of kept documents",
    "skipped": "Skipped input",
    "accuracy": "Balanced accuracy of the classifiers on held-out examples",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
td, th { padding: .1em 1em .1em 0; text-align: right }
td:first-child, th:first-child { text-align: left }
meter { width: 14em } small { overflow-wrap: anywhere }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8881; padding: .7em }
"""


class FilterCounts:
    """Counts by outcome ("kept" or a removal reason), with examples of each outcome and edit."""

    def __init__(self, pii_kinds: Sequence[str] = ()) -> None:
        self._pii_kinds = pii_kinds
        self.counts: dict[str, Any] = {name: Counter() for name in _COUNTER_NAMES}
        self.counts["examples"] = {}

    def add_document(
        self,
        original_text: str,
        text: str,
        source: str,
        annotation: Mapping[str, Any],
        edit_counts: Counter[str],
    ) -> None:
        """Counts one document.

        Args:
            original_text: Its text before editing.
            text: Its text as written to the output.
            source: Its file and position.
            annotation: Its language and scores, and the reason if it was removed.
            edit_counts: The number of edits of each kind.
        """
        outcome = annotation.get("reason", "kept")
        self.counts["documents"][outcome] += 1
        self.counts["characters"][outcome] += len(text)
        if outcome == "kept":
            self.counts["languages"][annotation["language"]] += 1
        for name in (outcome, *edit_counts):
            examples = self.counts["examples"].setdefault(name, [])
            if len(examples) < _MAX_EXAMPLES:
                excerpt = text if name == outcome else _get_edit_excerpt(original_text, text, name)
                examples.append(self._make_example(excerpt, source, annotation))
            if name != outcome:
                self.counts["edits"][name] += edit_counts[name]

    def _make_example(self, text: str, source: str, annotation: Mapping[str, Any]) -> list[str]:
        """Returns a caption and an excerpt."""
        details = ", ".join(
            f"{key}: {value}" for key, value in annotation.items() if key != "reason"
        )
        details = mask_text(details[: 2 * _EXCERPT_CHARACTERS], self._pii_kinds, Counter())
        # Masking precedes the final truncation, which could leave part of an address unrecognized.
        excerpt = mask_text(text[: 2 * _EXCERPT_CHARACTERS], self._pii_kinds, Counter())
        return [f"{source} ({details})", excerpt[:_EXCERPT_CHARACTERS]]

    def merge_counts(self, counts: Mapping[str, Any]) -> None:
        for name in _COUNTER_NAMES:
            self.counts[name].update(counts[name])
        for name, examples in counts["examples"].items():
            merged_examples = self.counts["examples"].get(name, []) + examples
            self.counts["examples"][name] = merged_examples[:_MAX_EXAMPLES]

    def build_summary(self) -> dict[str, Any]:
        documents = self.counts["documents"]
        return {
            "documents": documents.total(),
            "kept": documents["kept"],
            "removed": {reason: documents[reason] for reason in _REASONS if documents[reason]},
            "edits": dict(sorted(self.counts["edits"].items())),
            "languages": dict(self.counts["languages"].most_common()),
        }


def _get_edit_excerpt(original_text: str, text: str, edit_name: str) -> str:
    """Returns the removed lines, or the text around the first placeholder."""
    if edit_name.endswith(" line"):
        kept_lines = set(text.split("\n"))
        return "\n".join(line for line in original_text.split("\n") if line not in kept_lines)
    offset = text.find(f"<{edit_name.upper()}>")
    return text[max(0, offset - 100) : offset + 100]


def render_report(summary: Mapping[str, Any], filter_counts: FilterCounts) -> str:
    html = "\n".join(_iter_html_lines(summary, filter_counts.counts))
    return html.encode(errors="backslashreplace").decode()


def _iter_html_lines(summary: Mapping[str, Any], counts: Mapping[str, Any]) -> Iterator[str]:
    total = summary["documents"]
    character_counts = counts["characters"]
    yield (
        '<!DOCTYPE html><meta charset="utf-8"><title>Curation report</title>'
        f"<style>{_STYLE}</style>"
    )
    yield f"<h1>Kept {summary['kept']:,} of {total:,} documents</h1>"
    yield "<table><tr><th>Reason<th>Removed documents<th>Removed characters<th>Remaining<th>"
    remaining = total
    for reason, count in summary["removed"].items():
        remaining -= count
        yield f'<tr><td><a href="#{reason}">{reason}</a>'
        yield f"<td>{count:,}<td>{character_counts[reason]:,}<td>{remaining:,}"
        yield f'<td><meter max="{total}" value="{remaining}"></meter>'
    yield f"</table><p>The kept documents contain {character_counts['kept']:,} characters."
    for key, title in _TABLE_TITLES.items():
        if summary.get(key):
            rows = "".join(
                f"<tr><td>{escape(name)}<td>{value:,}" for name, value in summary[key].items()
            )
            yield f"<h2>{title}</h2><table>{rows}</table>"
    for name in (*summary["removed"], *summary["edits"], "kept"):
        yield f'<h2 id="{name}">Examples: {name}</h2>'
        for caption, text in counts["examples"].get(name, []):
            yield f"<small>{escape(caption)}</small><pre>{escape(text)}</pre>"
