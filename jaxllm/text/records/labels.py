"""Reads the text and the class label of a record.

Labels are strings: the numbers 3 and 3.0 and the text "3" are the same label.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from jaxllm.config import DataConfig
from jaxllm.errors import UserError
from jaxllm.text.chat.messages import to_text
from jaxllm.text.files.listing import File
from jaxllm.text.records.documents import get_record_text
from jaxllm.text.records.fields import (
    FLAGS,
    Fields,
    Record,
    check_example_size,
    is_missing,
    is_withheld,
)
from jaxllm.text.records.reader import read_records

MAX_LABELS = 10_000
DEFAULT_LABEL_FIELDS = ("label", "labels", "category", "class")
# The fields of a group are read together, followed by any of `_SECOND_TEXT_FIELDS`.
_TEXT_FIELD_GROUPS = (
    ("text",),
    ("content",),
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question", "sentence"),
    ("sentence",),
)
_SECOND_TEXT_FIELDS = (
    "text_pair",
    "text2",
    "text_b",
    "sentence2",
    "question2",
    "hypothesis",
    "input",
    "context",
)
# Every field that this module reads.
FIELDS = {*DEFAULT_LABEL_FIELDS, *FLAGS, *_SECOND_TEXT_FIELDS}.union(*_TEXT_FIELD_GROUPS)
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})(\.0+|(\.[0-9]+)?[eE]\+0?[0-9])?")
_MISSING_LABELS = ("", "-1", "-100", "-999", "-9999", "None", "NaT")
_MISSING_LABEL_PATTERN = re.compile(
    r"#?n/a!?|n\.a\.?|<na>|na|-?nan|\(?null\)?|\((blank|empty)\)|\\n|[-–—?.]+"
    r"|#(value!|ref!|div/0!|name\?|num!|null!)"
)
_LABELS_HINT = "list the classes in model.labels"


def read_input(record: Record, field: str | None, ignored_fields: Iterable[str] = ()) -> str:
    """Reads the text to classify.

    Args:
        record: The record to read.
        field: The name of the text field, or None to detect it.
        ignored_fields: Fields that are not reported as unused.

    Returns:
        The text. The texts of a pair are joined by a blank line.
    """
    with record.locate_errors():
        if not isinstance(record.value, dict):
            text = get_record_text(record, None)
            check_example_size(len(text))
            return text
        fields = Fields(record)
        candidates = [(field.lower(),)] if field else _TEXT_FIELD_GROUPS
        groups = [group for group in candidates if fields.names.issuperset(group)]
        if not groups:
            return get_record_text(record, field)  # raises the error for a missing field
        names = next((group for group in groups if fields.list_populated(*group)), groups[0])
        texts = [
            get_record_text(record._replace(value=fields.consume(name)), None) for name in names
        ]
        for name in fields.list_populated(*_SECOND_TEXT_FIELDS):
            if name not in names:
                texts.append(to_text(fields.consume(name), name))
        for name in ignored_fields:
            fields.values.pop(name.lower(), None)
        fields.record_unused()
        text = "\n\n".join(filter(None, texts))
        text.encode()  # raises for an unpaired surrogate
        return text


def read_inputs(file: File, options: DataConfig, skipped: Counter[str]) -> Iterator[list[str]]:
    """Yields the text of each record as a document, for training or evaluating a tokenizer."""
    for record in read_records(file, options, skipped):
        if is_withheld(record, FLAGS, skipped):
            continue
        text = read_input(record, options.text_field)
        if text.strip():
            yield [text]


def find_label_field(record: Record, field: str | None) -> str:
    fields = record.value if isinstance(record.value, dict) else {}
    if field and field in fields:
        return field
    candidates = [field] if field else DEFAULT_LABEL_FIELDS
    for name in candidates:
        for key in fields:
            if key.lower() == name.lower():
                return key
    raise record.make_missing_error(
        f"no field {candidates[0]!r}", "Set data.label_field to the one that holds the class."
    )


def read_label(record: Record, field: str | None) -> str:
    """Returns the label, or "" if it is missing or the record repeats a table's header."""
    value = record.value[find_label_field(record, field)]
    if is_missing(value) or all(name == cell for name, cell in record.value.items()):
        return ""
    is_integral_float = isinstance(value, float) and value.is_integer()
    if not (isinstance(value, str | int) or is_integral_float):
        raise record.make_error(
            f"a label is one name or integer, not {repr(value)[:60]}. Check data.label_field."
        )
    label = unicodedata.normalize("NFC", str(value).strip().strip("\u200b\u200e\u200f\ufeff"))
    if re.fullmatch(r"""(['"])[^'"]+\1""", label):
        label = label[1:-1]
    number = unicodedata.normalize("NFKC", label)
    if _INTEGER.fullmatch(number) and Decimal(number) % 1 == 0:
        return str(int(Decimal(number)))
    return label


def normalize_label(label: str) -> str:
    """Returns a key that is equal for all spellings of a label."""
    folded = unicodedata.normalize("NFKC", label).casefold()
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])|\s+", " ", folded).rstrip(".")


def may_mean_none(label: str) -> bool:
    """Returns whether `label` may mark a missing value. `model.labels` can make it a class."""
    return label in _MISSING_LABELS or bool(_MISSING_LABEL_PATTERN.fullmatch(label.casefold()))


def find_labels(files: Sequence[File], options: DataConfig) -> list[str]:
    """Determines the classes of a dataset.

    Args:
        files: The files of the dataset.
        options: The reading options.

    Returns:
        The most frequent spelling of each class, in order of class id. Integer labels are sorted
        numerically, so the labels 0, 1, 2, ... equal their ids.

    Raises:
        UserError: If a label is ambiguous or a set of labels, or there are too few or too many.
    """
    counts, first_records = _count_labels(files, options)

    def get_sort_key(label: str) -> tuple[int, bool, int, str]:
        return -counts[label], not label.islower(), len(label), label

    spellings: dict[str, str] = {}
    for label in sorted(counts, key=get_sort_key):
        if not may_mean_none(label):
            spellings.setdefault(normalize_label(label), label)
    classes = set(spellings.values())
    if "-1" in counts and (classes == {"1"} or "-2" in classes):
        classes.add("-1")
    if "-" in counts and "+" in classes:
        classes.add("-")

    ambiguous_labels = ["None"]
    if classes == {"0", "1"}:
        ambiguous_labels.append("-1")
    if all(re.fullmatch("[A-Z]{2}", label) for label in classes):
        ambiguous_labels.append("NA")
    for label in ambiguous_labels:
        if label in counts and normalize_label(label) not in spellings:
            raise first_records[label].make_error(
                f"the label {label} may be a class or mean that there is none. "
                f"To specify which, {_LABELS_HINT}."
            )
    _reject_label_sets(spellings, first_records)
    if len(classes) < 2:
        raise UserError(
            f"Classifying needs two labels or more, and {files[0].name} has "
            f"{sorted(classes) or 'none'}."
        )
    return sorted(classes, key=int if are_numbers(classes) else str)


def _count_labels(
    files: Sequence[File], options: DataConfig
) -> tuple[Counter[str], dict[str, Record]]:
    """Returns the frequency of each label, and the location of its first occurrence."""
    counts: Counter[str] = Counter()
    first_records: dict[str, Record] = {}
    for file in files:
        for record in read_records(file, options, Counter()):
            if is_withheld(record, FLAGS, Counter()):
                continue
            label = read_label(record, options.label_field)
            counts[label] += 1
            if label not in first_records:
                first_records[label] = record._replace(value=None)
            if len(counts) > MAX_LABELS:
                raise record.make_error(
                    f"there are over {MAX_LABELS:,} different labels. Check data.label_field."
                )
    return counts, first_records


def _reject_label_sets(spellings: Mapping[str, str], first_records: Mapping[str, Record]) -> None:
    """Raises for multi-label values, such as "drama,war" or "['a', 'b']"."""
    parts_by_label = {
        label: {part.strip() for part in re.split("[,;|]", key)} for key, label in spellings.items()
    }
    part_counts = Counter(part for parts in parts_by_label.values() for part in parts)
    for label, parts in parts_by_label.items():
        words = set(re.split(r" ?[/+&] ?| and |\s", normalize_label(label)))
        has_common_part = len(parts) > 1 and any(part_counts[part] > 1 for part in parts)
        joins_other_classes = len(words) > 1 and words <= spellings.keys()
        is_list_literal = re.fullmatch(r"[\[({].*['\",\d].*[\])}]", label)
        if has_common_part or joins_other_classes or is_list_literal:
            raise first_records[label].make_error(
                f"{label[:60]!r} is a set of labels, and a classifier gives each text one. Keep "
                "one label in each record, or train a model for each label. If it is one class, "
                f"{_LABELS_HINT}."
            )


def are_numbers(labels: Sequence[str] | set[str]) -> bool:
    return all(re.fullmatch(r"0|-?[1-9]\d{0,17}", label) for label in labels)
