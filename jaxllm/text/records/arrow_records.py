"""Streams the records of Parquet and Arrow files."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxllm.text.files.archives import Member, make_seekable
from jaxllm.text.records.fields import FLAGS, Record

_BATCH_SIZE = 128  # rows converted to Python objects at once
_BUFFER_BYTES = 1 << 20


def read_arrow(member: Member, diagnostics: Counter[str]) -> Iterator[Record]:
    """Yields the rows of a file in Arrow's streaming format, which `datasets` writes."""
    from pyarrow import ipc

    batches = (
        batch.slice(offset, _BATCH_SIZE)
        for batch in ipc.open_stream(member.stream)
        for offset in range(0, len(batch), _BATCH_SIZE)
    )
    yield from _convert_batches(member.name, batches, diagnostics)


def read_parquet(
    member: Member,
    fields: Sequence[str],
    partition: tuple[int, int] = (0, 1),
    diagnostics: Counter[str] | None = None,
) -> Iterator[Record]:
    """Yields the rows of a Parquet file.

    Args:
        member: The stream to read.
        fields: The columns to read along with the training flags, case-insensitive. If the file
            has none of them, every column is read.
        partition: `(index, count)`. Only the row groups in partition `index` of `count` equal,
            contiguous partitions are read.
        diagnostics: Receives the diagnostics of the records.
    """
    from pyarrow import parquet

    with make_seekable(member.stream, member.random_access) as stream:
        table = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        requested_names = {name.lower() for name in fields}
        columns = [name for name in table.schema_arrow.names if name.lower() in requested_names]
        if columns:
            columns += [name for name in table.schema_arrow.names if name.lower() in FLAGS]
        index, count = partition
        start = table.num_row_groups * index // count
        stop = table.num_row_groups * (index + 1) // count
        if start < stop:
            batches = table.iter_batches(
                _BATCH_SIZE, range(start, stop), columns or None, use_threads=False
            )
            yield from _convert_batches(member.name, batches, diagnostics)


def _convert_batches(
    name: str, batches: Iterable[Any], diagnostics: Counter[str] | None
) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist())
    for row_number, row in enumerate(rows, 1):
        yield Record(name, row_number, row, "row", diagnostics)
