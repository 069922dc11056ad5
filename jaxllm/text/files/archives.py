"""Streams the members of compressed files and archives."""

import shutil
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, Self

from fsspec.compression import compr

from jaxllm.errors import UserError
from jaxllm.text.diagnostics import record_skipped_file
from jaxllm.text.files.formats import (
    ARCHIVES,
    COMPRESSIONS,
    METADATA_SKIP_REASON,
    UNKNOWN_FORMAT_SKIP_REASON,
    get_compression_suffixes,
    get_suffixes,
    is_hidden,
    is_metadata_file,
)

_MAX_NESTING = 4


class Member(NamedTuple):
    """A decompressed file. `random_access` tells whether seeking in `stream` is cheap."""

    name: str
    format: str
    stream: IO[bytes]
    random_access: bool


def iter_members(
    name: str, stream: IO[bytes], default_format: str | None, skipped: Counter[str], depth: int = 0
) -> Iterator[Member]:
    """Decompresses a file and, if it is an archive, iterates over its members recursively.

    Args:
        name: The file name.
        stream: The file's content.
        default_format: The format of files whose names do not give one.
        skipped: Counts metadata files and files of unknown format.
        depth: The number of archives that enclose this file.

    Yields:
        The members. Each is valid only until the next one is requested.
    """
    suffixes = get_suffixes(name)
    if not suffixes and default_format:
        suffixes = [default_format, *get_compression_suffixes(name)]
    if not suffixes:
        record_skipped_file(skipped, UNKNOWN_FORMAT_SKIP_REASON, name)
        return
    if depth > _MAX_NESTING:
        raise UserError(
            f"{name} is nested more than {_MAX_NESTING} archives deep. Unpack it first."
        )
    random_access = depth == 0
    while suffixes[-1] in COMPRESSIONS:
        codec = COMPRESSIONS[suffixes.pop()]
        stream = compr[codec](stream, mode="rb")
        random_access = False
    file_format = suffixes.pop()
    if file_format not in ARCHIVES:
        yield Member(name, file_format, stream, random_access)
        return
    entries = _iter_tar(stream) if file_format == "tar" else _iter_zip(stream, random_access)
    for entry_name, content in entries:
        if is_metadata_file(entry_name):
            record_skipped_file(skipped, METADATA_SKIP_REASON, entry_name)
        elif not is_hidden(entry_name):
            # In `corpus.jsonl.tar.gz`, `part-001` is JSON Lines, but LICENSE and logo.png are not.
            base_name = entry_name.rpartition("/")[2]
            inherits_format = not base_name.isupper() and not base_name.partition(".")[2].isalpha()
            entry_format = suffixes[0] if suffixes and inherits_format else default_format
            yield from iter_members(
                f"{name}/{entry_name}", content, entry_format, skipped, depth + 1
            )


@contextmanager
def make_seekable(stream: IO[bytes], random_access: bool) -> Iterator[IO[bytes]]:
    """Copies a sequential stream to a temporary file. Parquet and zip are read from their end."""
    if random_access:
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield copy


class _StrictTarInfo(tarfile.TarInfo):
    """Raises for a truncated or corrupt header, after which tarfile would silently lose members."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        follows_end_marker = vars(archive).pop("follows_end_marker", False)
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                vars(archive)["follows_end_marker"] = True
            elif not (follows_end_marker and str(error) == "empty header"):
                raise tarfile.ReadError(error) from None
            raise


def _iter_tar(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    """Continues past an end-of-archive marker, since `cat a.tar b.tar` has members after it."""
    with tarfile.open(
        fileobj=stream, mode="r|*", tarinfo=_StrictTarInfo, ignore_zeros=True, bufsize=1 << 16
    ) as archive:
        while entry := archive.next():
            content = archive.extractfile(entry) if entry.isfile() else None
            if content:
                yield entry.name, content
            archive.members.clear()  # type: ignore[attr-defined]
    while stream.read(1 << 20):  # the decompressor verifies its checksum at the end of the stream
        pass


def _iter_zip(stream: IO[bytes], random_access: bool) -> Iterator[tuple[str, IO[bytes]]]:
    with make_seekable(stream, random_access) as source, zipfile.ZipFile(source) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                with archive.open(entry) as content:
                    yield entry.filename, content
