"""The cache directory, checksums, and atomic writes on a local disk or in a bucket.

A bucket cannot rename a directory or lock a file, but it writes each object atomically. So a
directory there is complete when its *marker* exists: the file that is written last and deleted
first.
"""

import json
import os
import random
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import platformdirs
import tenacity
import xxhash
from filelock import FileLock
from upath import UPath

from jaxllm.errors import UserError, make_missing_extra_error

AnyPath = Path | UPath  # A UPath is never local: see `resolve_path`.
# The delay before each retry of a request, in addition to the retries of its own client.
RETRY_DELAYS_SECONDS = (0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30)
# Patterns that distinguish jaxllm's files from other files of the same name.
RUN_MARKER = r'\A\{\s*"format_version": \d+,\s*"id": "[0-9a-f]{32}"'
REPORT_MARKER = r'<meta name="generator" content="jaxllm">'
TOKEN_MARKER = r"\A[0-9a-f]{32}\Z"
_PERMANENT_HTTP_STATUSES = (400, 401, 403, 404, 410)
_EXTRA_BY_SCHEME = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}
_SCRATCH_SUFFIX_GLOB = f".{'[0-9a-f]' * 8}.unfinished"
_READ_BYTES = 1 << 22


def resolve_path(location: str | AnyPath) -> AnyPath:
    """Converts a local path or a bucket URL to a path object.

    Returns:
        An absolute `Path`, or for a URL a `UPath` that does not cache directory listings.

    Raises:
        UserError: The scheme is unsupported, its extra is not installed, or the URL is invalid.
    """
    name = str(location).removeprefix("file://")
    scheme, separator, _ = name.partition("://")
    if not separator:
        return Path(name).expanduser().absolute()
    if scheme not in (*_EXTRA_BY_SCHEME, "memory"):
        raise UserError(
            f"Cannot store files at {name}. Use a local directory, or a gs:// or s3:// bucket."
        )
    try:
        path = UPath(name.rstrip("/"), use_listings_cache=False)
        _ = path.fs
    except ImportError:
        raise make_missing_extra_error(_EXTRA_BY_SCHEME[scheme], name) from None
    except ValueError as error:
        raise UserError(
            f"Cannot use {name}: {error}. Check the bucket's name and your credentials."
        ) from None
    return path


def is_in_bucket(path: AnyPath) -> bool:
    return not isinstance(path, Path)


def call_with_retries[T](request: Callable[[], T]) -> T:
    """Calls `request`, and retries it after each of `RETRY_DELAYS_SECONDS` on transient errors.

    Returns:
        The result of the first successful call.

    Raises:
        Exception: The first permanent error, or the error of the last attempt.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient_error),
        stop=tenacity.stop_after_attempt(len(RETRY_DELAYS_SECONDS) + 1),
        wait=_get_retry_delay,
        sleep=time.sleep,
        reraise=True,
    )
    return retrying(request)


def _is_transient_error(error: BaseException) -> bool:
    """Each filesystem raises its own exception types, so only the permanent ones are listed."""
    if not isinstance(error, Exception):
        return False
    if isinstance(error, FileNotFoundError | PermissionError | UserError):
        return False
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status not in _PERMANENT_HTTP_STATUSES


def _get_retry_delay(state: tenacity.RetryCallState) -> float:
    # tenacity also requests a delay after the last attempt.
    retry_index = min(state.attempt_number, len(RETRY_DELAYS_SECONDS)) - 1
    # The jitter keeps hosts that failed together from retrying together.
    return RETRY_DELAYS_SECONDS[retry_index] * random.uniform(0.5, 1.5)


def check_writable(directory: AnyPath) -> None:
    """Writes and deletes a probe file. Creates a local `directory`, but never a bucket."""
    probe = directory / _make_scratch_name("probe")
    try:
        make_directory(directory)
        probe.write_bytes(b"jaxllm")
        probe.unlink()
    except Exception as error:  # Each filesystem raises its own exception types.
        hint = "the path"
        if is_in_bucket(directory):
            hint = "that the bucket exists and that your credentials may write to it"
        raise UserError(f"Cannot write to {directory}: {error!r}. Check {hint}.") from None


@contextmanager
def report_write_errors(file: Path) -> Iterator[None]:
    """Converts an `OSError` from writing a user-specified `file` to a `UserError`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Choose another file.") from None


def is_written_by_jaxllm(path: AnyPath, pattern: str) -> bool:
    """Returns whether `path` is a file whose first 4 MiB match the regular expression."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return bool(re.search(pattern.encode(), stream.read(_READ_BYTES)))


def is_missing_or_empty(path: AnyPath) -> bool:
    """Returns whether `path` is missing, empty or zero-filled, as after a power failure."""
    if not path.exists():
        return True
    return is_written_by_jaxllm(path, r"\A[\s\0]*\Z") and path.stat().st_size <= _READ_BYTES


def check_replaceable(path: AnyPath, pattern: str = "(?!)", setting: str = "out") -> None:
    """Raises `UserError` unless `path` has no content or was written by jaxllm.

    Args:
        path: The file that is about to be overwritten.
        pattern: Matches what jaxllm writes to `path`. The default matches nothing.
        setting: The setting or option that the error message tells the user to change.
    """
    if not (is_missing_or_empty(path) or is_written_by_jaxllm(path, pattern)):
        raise UserError(
            f"{path} exists, and jaxllm did not write it. Move it, or choose another {setting}."
        )


def make_directory(directory: AnyPath) -> None:
    """Creates a local directory. In a bucket, `mkdir` would create the bucket itself."""
    if isinstance(directory, Path):
        directory.mkdir(parents=True, exist_ok=True)


def lock_path(path: AnyPath) -> AbstractContextManager:
    """Returns an inter-process lock for creating `path`. In a bucket it does nothing."""
    if isinstance(path, Path):
        return FileLock(path.with_suffix(".lock"))
    return nullcontext()


def list_file_sizes(directory: AnyPath) -> dict[str, int]:
    """Returns the size in bytes of each file by name, from a single listing."""
    if isinstance(directory, Path):
        filesystem = fsspec.filesystem("file")
        path = str(directory)
    else:
        filesystem = directory.fs
        path = directory.path
    entries = call_with_retries(lambda: filesystem.ls(path, detail=True))
    return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}


def get_cache_directory(kind: str) -> Path:
    root = os.environ.get("JAXLLM_CACHE") or platformdirs.user_cache_dir("jaxllm")
    directory = Path(root).expanduser().absolute() / kind
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create {directory}: {error.strerror}. "
            "Set JAXLLM_CACHE to a writable directory."
        ) from None
    return directory


def compute_fingerprint(*values: Any) -> str:
    """Returns a 128-bit hexadecimal hash of JSON-serializable values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def compute_checksum(stream: IO[bytes]) -> str:
    digest = xxhash.xxh3_128()
    while block := stream.read(_READ_BYTES):
        digest.update(block)
    return digest.hexdigest()


def _flush_to_disk(path: Path) -> None:
    """Returns once the file, or the directory's entries, would survive a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def make_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yields a temporary directory in `parent`, and removes those that killed processes left."""
    for lock_file in parent.glob(f".jaxllm{_SCRATCH_SUFFIX_GLOB}/.lock"):
        # A running process holds its lock.
        with suppress(OSError), FileLock(lock_file, blocking=False):
            _remove_path(lock_file.parent)
    directory = parent / _make_scratch_name("jaxllm")
    directory.mkdir(parents=True)
    try:
        with FileLock(directory / ".locking"):
            # Other processes see the lock file only after it is locked.
            (directory / ".locking").replace(directory / ".lock")
            yield directory
    finally:
        _remove_path(directory)


@contextmanager
def write_atomically(
    path: AnyPath, marker: str | None = None, scratch_parent: Path | None = None
) -> Iterator[Path]:
    """Yields a local scratch path, which replaces `path` only if the block succeeds.

    Args:
        path: The destination file or directory.
        marker: The file of a directory that is uploaded last to a bucket.
        scratch_parent: A directory on the disk of `path` that holds the scratch path. The default
            is the parent of `path`.
    """
    if not isinstance(path, Path):
        with make_scratch_directory(get_cache_directory("uploads")) as directory:
            yield directory / "upload"
            _upload(directory / "upload", path, marker)
        return
    scratch = (scratch_parent or path.parent) / _make_scratch_name(path.name)
    try:
        yield scratch
        for written_path in (*scratch.rglob("*"), scratch):
            _flush_to_disk(written_path)
        scratch.replace(path)
        _flush_to_disk(path.parent)
    finally:
        _remove_path(scratch)


def upload_early(file: Path, target: AnyPath) -> None:
    """Moves a finished file of a `write_atomically` block to a bucket, to save disk space.

    Args:
        file: A file in the scratch directory.
        target: The destination directory. If it is local, nothing happens.
    """
    if not isinstance(target, Path):
        _upload(file, target / file.name, None)
        file.unlink()


def _upload(source: Path, target: UPath, marker: str | None) -> None:
    if source.is_file():
        call_with_retries(lambda: target.fs.put_file(str(source), target.path))
        return

    def upload_file(name: str) -> None:
        _upload(source / name, target / name, None)

    names = {file.relative_to(source).as_posix() for file in source.rglob("*") if file.is_file()}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(upload_file, names - {marker}))
    if marker:
        upload_file(marker)


@contextmanager
def fetch_directory(directory: AnyPath) -> Iterator[Path]:
    """Yields `directory` if it is local, or else a temporary copy, for disk-only libraries."""
    if isinstance(directory, Path):
        yield directory
        return
    with make_scratch_directory(get_cache_directory("downloads")) as scratch:
        local_copy = scratch / "copy"
        local_copy.mkdir()
        directory.fs.get(f"{directory.path}/", str(local_copy), recursive=True)
        yield local_copy


def delete_directory(path: AnyPath, marker: str | None = None) -> None:
    """Deletes a directory so that it never appears complete while it is partly deleted.

    Args:
        path: The directory. A local one is renamed first.
        marker: The file that is deleted first in a bucket.
    """
    if isinstance(path, Path):
        renamed_path = path.replace(path.with_name(_make_scratch_name(path.name)))
        _remove_path(renamed_path)
        return
    if marker:
        (path / marker).unlink(missing_ok=True)
    if objects := path.fs.find(path.path):
        path.fs.rm(objects)


def clear_unfinished(directory: AnyPath) -> None:
    """Removes the scratch paths that killed processes left. The caller holds the lock."""
    if isinstance(directory, Path):
        for path in directory.glob(f".*{_SCRATCH_SUFFIX_GLOB}"):
            _remove_path(path)


def _make_scratch_name(name: str) -> str:
    return f".{name}.{uuid.uuid4().hex[:8]}.unfinished"


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_text(path: AnyPath, text: str) -> None:
    with write_atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: AnyPath, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: AnyPath) -> Any:
    content = call_with_retries(path.read_bytes) if is_in_bucket(path) else path.read_bytes()
    return json.loads(content)


def read_json_or_none(path: AnyPath) -> Any:
    """Reads a JSON file that can be regenerated. Returns None if it is missing or corrupt."""
    with suppress(FileNotFoundError, ValueError):
        return read_json(path)
    return None
