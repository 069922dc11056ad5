"""Reads and writes metrics.jsonl, which has one record per logged step."""

import json
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxllm import storage
from jaxllm.console import log_warning
from jaxllm.storage import AnyPath

MetricsRecord = dict[str, Any]


def read_metrics(path: AnyPath) -> list[MetricsRecord]:
    """Reads a metrics file that may be incomplete.

    A killed process may truncate the last line, and a power failure may zero-fill any line.

    Returns:
        The intact records; none if the file does not exist.
    """
    if not path.exists():
        return []
    terminated_lines = path.read_bytes().split(b"\n")[:-1]
    lines = [line for line in terminated_lines if line.strip()]
    records = []
    for line in lines:
        with suppress(ValueError):
            record = json.loads(line.rpartition(b"\0")[2])
            if isinstance(record, dict) and "step" in record:
                records.append(record)
    if corrupt_count := len(lines) - len(records):
        log_warning(f"{path} has corrupt lines, which are skipped: {corrupt_count:,}.")
    return records


def write_metrics(path: AnyPath, records: Iterable[MetricsRecord]) -> None:
    storage.write_text(path, "".join(map(_format_line, records)))


def append_metrics(path: Path, record: MetricsRecord, durable: bool) -> None:
    """Appends one record, and syncs the file to the disk if `durable`."""
    with path.open("a", encoding="utf-8") as file:
        file.write(_format_line(record))
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _format_line(record: MetricsRecord) -> str:
    """JSON has neither NaN nor infinity, so those become null."""
    finite_record = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }
    return json.dumps(finite_record) + "\n"
