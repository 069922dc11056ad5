"""In-memory data. It is written to a file in the cache, and then read like any other file."""

import datetime
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxllm import storage
from jaxllm.config.data import DataConfig, to_path_list
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.prepare.token_limit import warn_of_excess_data
from jaxllm.data.store.cache import RECORDS_DIRECTORY, CacheLease
from jaxllm.errors import UserError
from jaxllm.text.chat import conversations
from jaxllm.text.records import labels, token_ids
from jaxllm.text.records.documents import list_text_fields
from jaxllm.text.records.fields import FLAGS, is_missing, remove_nulls

Data = str | os.PathLike | Iterable[Any]
_MAX_JSON_CHARACTERS_PER_TOKEN = 16
_UNUSED_PLACEHOLDER = [{"type": "jaxllm.object", "class": "unused"}]  # Any reader rejects it.


class _LeasedPath(str):
    """The path of a records file, which is not pruned while this object exists."""

    lease: CacheLease


def get_read_fields(dataset_format: DatasetFormat, options: DataConfig) -> set[str] | None:
    """Returns the lower-case names of the fields that training may read, or None for all."""
    if dataset_format.keeps_fields:
        return None
    names: list[str] = []
    if dataset_format.is_chat:
        names += conversations.FIELDS
    else:
        names += labels.FIELDS if dataset_format.is_labelled else FLAGS
        names += list_text_fields(options.text_field)
    if not dataset_format.is_labelled:
        names += token_ids.FIELDS
    for configured_names in (options.label_field, *options.fields.values()):
        names += to_path_list(configured_names or [])
    return {name.lower() for name in names}


def to_paths(
    data: Data,
    fields: set[str] | None = None,
    saved_paths: Collection[str] = (),
    max_tokens: int | None = None,
    warning_threshold_bytes: float = math.inf,
) -> str | list[str]:
    """Converts `data` to the value of a setting such as `data.train`.

    Args:
        data: A path, a list of paths, or records.
        fields: The fields whose values are written. The default is all.
        saved_paths: The paths of the run that is resumed. Up to 0.2 all fields were written, so
            they still are if that gives one of these paths.
        max_tokens: Reading stops once the records certainly contain this many tokens.
        warning_threshold_bytes: A warning is logged when the records exceed this size.

    Returns:
        The paths. Records are written to a file named by its content, so that a run can resume.
    """
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if (
        isinstance(data, list | tuple)
        and data
        and all(isinstance(item, str | os.PathLike) for item in data)
    ):
        return [os.fspath(item) for item in data]
    directory = storage.get_cache_directory(RECORDS_DIRECTORY)
    with storage.make_scratch_directory(directory) as scratch:
        filtered_file = scratch / "filtered"
        unfiltered_file = scratch / "unfiltered"
        with (
            filtered_file.open("w", encoding="ascii") as filtered_stream,
            unfiltered_file.open("w", encoding="ascii") as unfiltered_stream,
        ):
            size = 0
            for record in iter_records(data):
                line = _to_json_line(_mask_unused_fields(record, fields))
                filtered_stream.write(line)
                if saved_paths:
                    unfiltered_stream.write(_to_json_line(record))
                size += len(line)
                if size > warning_threshold_bytes:
                    warn_of_excess_data("The data in memory", size)
                    warning_threshold_bytes = math.inf
                if max_tokens and size > _MAX_JSON_CHARACTERS_PER_TOKEN * max_tokens:
                    break
        saved_names = {Path(saved_path).name for saved_path in saved_paths}
        for file in (unfiltered_file, filtered_file):
            with file.open("rb") as stream:
                name = f"{storage.compute_checksum(stream)}.jsonl"
            if name in saved_names:
                break
        path = _LeasedPath(directory / name)
        path.lease = CacheLease(directory / name)
        file.replace(path)
    return path


def _mask_unused_fields(record: Any, fields: set[str] | None) -> Any:
    """Replaces the values of other fields. Their names stay, for the messages that list them."""
    if fields is None or not isinstance(record, Mapping):
        return record
    if all(isinstance(value, str) and value == name for name, value in record.items()):
        return record  # A repeated header row of a table.
    return {
        name: value if str(name).lower() in fields or is_missing(value) else _UNUSED_PLACEHOLDER
        for name, value in record.items()
    }


def _to_json_line(record: Any) -> str:
    return json.dumps(record, default=_to_serializable, skipkeys=True) + "\n"


@contextmanager
def report_in_memory_errors() -> Iterator[None]:
    """Rewrites a `UserError` to name the in-memory records instead of their file in the cache."""
    try:
        yield
    except UserError as error:
        directory = re.escape(str(storage.get_cache_directory(RECORDS_DIRECTORY)))
        file_pattern = rf"{directory}/[0-9a-f]{{32}}\.jsonl"
        message = re.sub(f"{file_pattern}, line", "the data in memory, record", str(error))
        error.args = (re.sub(file_pattern, "the data in memory", message),)
        raise


def iter_records(data: Iterable[Any]) -> Iterator[Any]:
    """Yields the records of an iterable, a `datasets.Dataset` or a `pandas.DataFrame`."""
    if isinstance(data, Mapping):
        keys = ", ".join(map(str, data))[:80]
        raise UserError(
            f"The data must be a list of records, not a mapping of {keys}. Pick one split."
        )
    if hasattr(data, "columns") and hasattr(data, "to_dict"):
        # A table that was read from Parquet contains Arrow's arrays and nulls.
        for row in json.loads(_to_json_line(data.to_dict("records"))):
            yield {name: remove_nulls(value) for name, value in row.items()}
        return
    if not (hasattr(data, "with_format") and hasattr(data, "features")):
        yield from data
        return
    class_names_by_column = {
        name: feature.names
        for name, feature in (data.features or {}).items()
        if getattr(feature, "names", None)
    }
    for row in data.with_format(None):
        record = {name: remove_nulls(value) for name, value in row.items()}
        for name, class_names in class_names_by_column.items():
            # A ClassLabel is the index of its name, or -1 for none.
            record[name] = None if row[name] in (None, -1) else class_names[row[name]]
        yield record


def get_class_names(data: Any, field: str | None) -> list[str] | None:
    """Returns the names of the label column in index order, if it is a `datasets.ClassLabel`."""
    if not (hasattr(data, "with_format") and data.features):
        return None
    for name in [field] if field else labels.DEFAULT_LABEL_FIELDS:
        if name in data.features:
            return getattr(data.features[name], "names", None)
    return None


def _to_serializable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    # An unused column may contain anything, such as an image. In a used one, this is rejected.
    return [{"type": "jaxllm.object", "class": type(value).__name__}]
