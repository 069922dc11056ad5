"""Resolves paths, globs, URLs and dataset names to files, and identifies each by its content."""

import io
import os
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from jaxllm import storage
from jaxllm.errors import UserError
from jaxllm.text.diagnostics import record_skipped_file
from jaxllm.text.files import hub_datasets
from jaxllm.text.files.formats import (
    KNOWN_SUFFIXES,
    METADATA_SKIP_REASON,
    UNKNOWN_FORMAT_SKIP_REASON,
    get_suffixes,
    is_metadata_file,
    is_pretokenized,
)
from jaxllm.text.files.remote import SMALL, RemoteFile, get_listed_checksum, get_service
from jaxllm.text.files.sample_corpus import SAMPLE_CORPUS_NAME, write_sample_corpus
from jaxllm.text.files.traversal import list_path

LISTED_DIGEST_PREFIX = "listed:"  # marks a digest derived from the checksum in a service's listing
_VERSION_FIELDS = (
    "mtime",
    "created",
    "ino",
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "LastModified",
)
_REHASH_BELOW = 1 << 24  # bytes; the digest of a smaller local file is not cached
_DIGEST_LENGTH = 32
_MAX_CONCURRENT_DOWNLOADS = 32


class MissingFilesError(UserError):
    """A pattern matches no file."""


@dataclass
class File:
    """A local or remote input file.

    Attributes:
        fs: The filesystem.
        info: fsspec's info for the file.
        encoding: Overrides `data.encoding` for this file.
        index: The `.idx` file of a Megatron `.bin` file.
        content: The content, if it has been downloaded.
    """

    fs: fsspec.AbstractFileSystem
    info: dict[str, Any]
    encoding: str | None = None
    index: "File | None" = None
    content: bytes | None = field(default=None, repr=False)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return self.info["name"] if self.is_local else self.fs.unstrip_protocol(self.info["name"])

    @cached_property
    def real_name(self) -> str:
        return os.path.realpath(self.name) if self.is_local else self.name

    @property
    def size(self) -> int:
        return self.info["size"] or 0

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            if self.content is not None:
                stream: IO[bytes] = io.BytesIO(self.content)
            elif get_service(self.fs):
                stream = io.BufferedReader(RemoteFile(self.fs, self.info), 1 << 16)
            else:
                stream = self.fs.open(self.info["name"], "rb")
        except OSError as error:
            raise UserError(
                f"Cannot open {self.name}: {error}. Check that it exists and is readable."
            ) from None
        with stream:
            yield stream

    @cached_property
    def digest(self) -> str:
        """A hash of the file's content and format."""
        return self.identify()

    def identify(self, cache_root: str | None = None, listed: bool = True) -> str:
        """Computes the digest. That of a large or remote file is cached per file version.

        Args:
            cache_root: Where the digests of remote files are cached, instead of the local cache.
            listed: Whether to use the checksum in the service's listing, if there is one,
                instead of reading the file.

        Returns:
            A hash of the file's content and format.
        """
        checksum = get_listed_checksum(self.fs, self.info) if listed else None
        if checksum:
            fingerprint = storage.compute_fingerprint(checksum, get_suffixes(self.name))
            return f"{LISTED_DIGEST_PREFIX}{self.size}:{fingerprint}"
        version = [str(self.info[name]) for name in _VERSION_FIELDS if name in self.info]
        if not version or (self.is_local and self.size < _REHASH_BELOW):
            return self._hash_content()
        if self.is_local:  # for a symlink, `info` has the timestamps of the link, not its target
            target = os.stat(self.name)
            version = [str(target.st_mtime_ns), str(target.st_ctime_ns), str(target.st_ino)]
        if cache_root and not self.is_local:
            cache_directory = storage.resolve_path(cache_root) / "digests"
        else:
            cache_directory = storage.get_cache_directory("digests")
        cache_file = cache_directory / storage.compute_fingerprint(self.name, self.size, version)
        with suppress(FileNotFoundError):
            # A power failure can leave the file empty or filled with zeros.
            digest = cache_file.read_text().replace("\0", "")
            if len(digest) == _DIGEST_LENGTH:
                return digest
        digest = self._hash_content()
        with suppress(OSError):  # the cache may be read-only
            storage.make_directory(cache_directory)
            storage.write_text(cache_file, digest)
        return digest

    def _hash_content(self) -> str:
        with self.open() as stream:
            checksum = storage.compute_checksum(stream)
        return storage.compute_fingerprint(checksum, get_suffixes(self.name))


def iter_downloaded_files(
    files: Sequence[File], prefetch_bytes: int = 1 << 26, max_file_size: int = SMALL
) -> Iterator[File]:
    """Yields `files` in order, downloading small remote ones concurrently.

    Args:
        files: The files, which are not modified.
        prefetch_bytes: How far downloads may run ahead of the consumer.
        max_file_size: The size of the largest file that is yielded with its `content`.
    """

    def download(file: File) -> File:
        with file.open() as stream:
            return replace(file, content=stream.read())

    pending: deque[tuple[File, Future[File] | None]] = deque()
    pending_bytes = 0
    max_pending_count = 2 * _MAX_CONCURRENT_DOWNLOADS
    with ThreadPoolExecutor(_MAX_CONCURRENT_DOWNLOADS) as pool:
        for index, file in enumerate(files):
            future = None
            if get_service(file.fs) and file.content is None and file.size <= max_file_size:
                future = pool.submit(download, file)
            pending.append((file, future))
            pending_bytes += file.size
            is_last = index == len(files) - 1
            while pending and (
                pending_bytes > prefetch_bytes or len(pending) > max_pending_count or is_last
            ):
                next_file, future = pending.popleft()
                pending_bytes -= next_file.size
                yield future.result() if future else next_file


def find_files(
    patterns: Sequence[str],
    skipped: Counter[str],
    any_name: bool = False,
    outside: str | Sequence[str] | None = None,
    flat: bool = False,
    encodings: Mapping[str, str] | None = None,
    saved_names: Collection[str] = (),
    splits: Sequence[str] = hub_datasets.TRAINING_SPLITS,
) -> list[File]:
    """Finds the files of a corpus.

    Hidden files are ignored. A metadata file, such as a README, is skipped unless its pattern
    matches nothing else or `saved_names` includes it.

    Args:
        patterns: Paths, globs, URLs or dataset names.
        skipped: Counts metadata files and files of unknown format.
        any_name: Whether to accept files whose names give no known format.
        outside: Files and directories to exclude, such as the run's outputs.
        flat: Whether to accept pretokenized `.bin` files.
        encodings: The encoding of the files of each pattern that has one.
        saved_names: The file names that a resumed run recorded. They pin a dataset's revision.
        splits: The splits to try, in order, for a dataset.

    Returns:
        Each file once, in the order of `patterns`, and sorted by name within a pattern.

    Raises:
        MissingFilesError: If a pattern matches no file.
        UserError: If a pattern matches no file of a known format.
    """
    files_by_real_name: dict[str, File] = {}
    saved_base_names = {name.rpartition("/")[2] for name in saved_names}
    excluded_prefixes = _resolve_excluded_prefixes(outside)
    for pattern in patterns:
        files = _match_pattern(pattern, splits, saved_names)
        if excluded_prefixes:
            files = [
                file for file in files if not f"{file.real_name}/".startswith(excluded_prefixes)
            ]
        if not files:
            raise MissingFilesError(
                f"No file found at {pattern}. Check the path; a relative one starts from "
                f"{Path.cwd()}."
            )
        files = _remove_saved_dataset_extras(files, splits, skipped)
        if flat and not any_name:
            files = _attach_megatron_indices(files)
        readable_files = files if any_name else _select_readable_files(pattern, files, flat)

        readable_names = {file.name for file in readable_files}
        metadata_names = {
            name
            for name in readable_names
            if is_metadata_file(name) and name.rpartition("/")[2] not in saved_base_names
        }
        selected_names = (readable_names - metadata_names) or metadata_names
        for file in files:
            if file.name in selected_names:
                file = files_by_real_name.setdefault(file.real_name, file)
                if encodings and pattern in encodings:
                    file.encoding = encodings[pattern]
            elif is_metadata_file(file.name):
                record_skipped_file(skipped, METADATA_SKIP_REASON, file.name)
            else:
                record_skipped_file(skipped, UNKNOWN_FORMAT_SKIP_REASON, file.name)
    return list(files_by_real_name.values())


def _resolve_excluded_prefixes(paths: str | Sequence[str] | None) -> tuple[str, ...]:
    if isinstance(paths, str):
        paths = [paths]
    prefixes = []
    for path in map(storage.resolve_path, paths or []):
        if storage.is_in_bucket(path) or path.exists():
            name = path.resolve() if isinstance(path, Path) else path.fs.unstrip_protocol(path.path)
            prefixes.append(f"{name}/")
    return tuple(prefixes)


def _select_readable_files(pattern: str, files: list[File], allow_pretokenized: bool) -> list[File]:
    if allow_pretokenized and is_pretokenized(pattern):
        return files
    readable_files = [file for file in files if file.index or get_suffixes(file.name)]
    if not readable_files:
        raise UserError(
            f"Cannot tell the format of {files[0].name} from its name. Known suffixes: "
            f"{KNOWN_SUFFIXES}. Rename it, or set data.format (txt for plain text)."
        )
    if allow_pretokenized:
        token_files = [file for file in files if is_pretokenized(file.name) and not file.index]
        if sum(file.size for file in token_files) > sum(file.size for file in readable_files):
            raise UserError(
                f"{pattern} holds mostly token files. Name those to train on, as in "
                f"{token_files[0].name}."
            )
    return readable_files


def _remove_saved_dataset_extras(
    files: list[File], splits: Sequence[str], skipped: Counter[str]
) -> list[File]:
    files_by_name = {file.name: file for file in files}
    reasons = hub_datasets.find_saved_dataset_extras(
        list(files_by_name), splits, lambda name: files_by_name[name].open()
    )
    skipped.update(filter(None, reasons.values()))
    return [file for file in files if file.name not in reasons]


def _attach_megatron_indices(files: list[File]) -> list[File]:
    """Sets `index` on each `.bin` file that has an `.idx`, and returns `files` without those."""
    files_by_index_path = {
        file.info["name"][: -len(".bin")] + ".idx": file
        for file in files
        if is_pretokenized(file.name)
    }
    directories = {
        path.rpartition("/")[0]
        for path, file in files_by_index_path.items()
        if file.is_local or get_service(file.fs)
    }
    for directory in directories:
        fs = files[0].fs
        for info in fs.ls(directory, detail=True):
            if info["name"] in files_by_index_path:
                files_by_index_path[info["name"]].index = File(fs, info)
    return [file for file in files if file.info["name"] not in files_by_index_path]


def _match_pattern(pattern: str, splits: Sequence[str], saved_names: Collection[str]) -> list[File]:
    if pattern == SAMPLE_CORPUS_NAME:
        pattern = str(write_sample_corpus())
    try:
        if hub_datasets.is_dataset_name(pattern):
            revision = hub_datasets.find_pinned_revision(pattern, saved_names)
            local_path = os.path.abspath(pattern)
            if not revision and any(name.startswith(local_path) for name in saved_names):
                return []  # it was a local directory when the run started
            fs, listing = hub_datasets.list_hub_files(pattern, splits, revision)
        else:
            fs, path = fsspec.url_to_fs(pattern)
            listing = list_path(fs, path)
        return [File(fs, listing[name]) for name in sorted(listing)]
    except FileNotFoundError:
        return []
    except hub_datasets.DatasetNotFoundError as error:
        raise MissingFilesError(
            f"No file found at {pattern}, starting from {Path.cwd()}, and {error}."
        ) from None
    except UserError:
        raise
    except Exception as error:  # each fsspec backend has its own exception types
        raise UserError(f"Cannot list {pattern}: {error}") from None
