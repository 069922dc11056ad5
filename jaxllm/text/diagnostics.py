"""Counts and logs what a reader skipped, and its diagnostics about input that it did not skip.

One counter holds both. A key is either a skip reason or, with a prefix, a diagnostic.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from jaxllm.console import log_info

_DIAGNOSTIC_PREFIX = "note: "
_MAX_KEYS = 100
_MAX_NAMED_FILES = 10


def record_diagnostic(skipped: Counter[str], heading: str, item: str) -> None:
    key = f"{_DIAGNOSTIC_PREFIX}{heading}: {item}"
    if key in skipped or len(skipped) < _MAX_KEYS:
        skipped[key] += 1


def record_skipped_file(skipped: Counter[str], reason: str, file: str) -> None:
    """Counts a skipped file. Only the first files of each `reason` are recorded by name."""
    named_count = sum(key.startswith(f"{reason} (") for key in skipped)
    if named_count < _MAX_NAMED_FILES:
        base_name = file.rpartition("/")[2]
        skipped[f"{reason} ({base_name[:80]})"] += 1
    else:
        skipped[reason] += 1


def remove_diagnostics(skipped: Mapping[str, int]) -> Counter[str]:
    return Counter(
        {key: count for key, count in skipped.items() if not key.startswith(_DIAGNOSTIC_PREFIX)}
    )


def log_diagnostics(skipped: Mapping[str, int], source: str) -> None:
    items_by_heading = defaultdict(list)
    for key, count in skipped.items():
        if key.startswith(_DIAGNOSTIC_PREFIX):
            heading, _, item = key.removeprefix(_DIAGNOSTIC_PREFIX).partition(": ")
            items_by_heading[heading].append(f"{item} ({count:,})")
    for heading, items in items_by_heading.items():
        log_info(f"{heading} in {source}: {', '.join(items)}")


def log_skipped(skipped: Mapping[str, int], source: str) -> None:
    log_diagnostics(skipped, source)
    for reason, count in remove_diagnostics(skipped).items():
        log_info(f"Skipped {reason}: {count:,}")
