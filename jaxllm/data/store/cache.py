"""The cache's location, leases on its entries, and pruning."""

import fcntl
import re
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.errors import UserError
from jaxllm.storage import AnyPath

INDEX_FILE = "store.json"
RECORDS_DIRECTORY = "records"  # For copies of in-memory data.
SECONDS_PER_DAY = 86_400
_BUCKET_CACHE_DIRECTORY = "jaxllm-cache"
_LEASE_RENEWAL_SECONDS = 3600
_IN_USE_REASON = "a process is using it"
_RECENTLY_USED_REASON = "it was used lately"
_FINGERPRINT_PATTERN = "[0-9a-f]{32}"
# The names of the files that jaxllm writes. A directory with any other file is never pruned.
_FILE_PATTERN_BY_KIND = {
    "stores": (
        r"store\.json|used|[\d-]{6,}\.(json|tokens|opens|starts|hashes|sums)"
        rf"|{_FINGERPRINT_PATTERN}\.\w+|\..*\.unfinished"
    ),
    "tokenizers": r"tokenizer(_config)?\.json",
}
_COMPILED_FILE_PATTERN = r".+-[0-9a-f]{64}-(cache|atime)"


def get_cache_root(config: Config) -> AnyPath:
    """Returns `data.cache`, else the bucket of `out`, which outlives hosts, else the local one."""
    if config.data.cache:
        return storage.resolve_path(config.data.cache)
    if config.out and storage.is_in_bucket(storage.resolve_path(config.out)):
        scheme, _, path = config.out.partition("://")
        bucket = path.partition("/")[0]
        return storage.resolve_path(f"{scheme}://{bucket}/{_BUCKET_CACHE_DIRECTORY}")
    return storage.get_cache_directory("")


class CacheLease:
    """Prevents pruning while it exists: by a shared lock, or in a bucket by a recent timestamp."""

    def __init__(self, path: AnyPath) -> None:
        self._path = path
        self._renewal_time = 0.0
        if isinstance(path, Path):
            with suppress(OSError):  # The cache may be read-only.
                path.parent.mkdir(parents=True, exist_ok=True)
                self._lock = path.with_suffix(".readers").open("a+b")
                weakref.finalize(self, self._lock.close)
                fcntl.flock(self._lock, fcntl.LOCK_SH)

    def renew(self) -> None:
        if time.time() - self._renewal_time > _LEASE_RENEWAL_SECONDS:
            self._renewal_time = time.time()
            try_write_text(self._path / "used", str(int(self._renewal_time)))


def try_write_text(path: AnyPath, text: str) -> None:
    """Writes an optional file. A store may be read-only, and buckets rate-limit each object."""
    with suppress(Exception):  # Each filesystem raises its own exception types.
        storage.write_text(path, text)


def register_run(store_directory: AnyPath, output_directory: str | None) -> None:
    """Prevents pruning of the store for as long as the run may resume."""
    if output_directory:
        run_path = str(storage.resolve_path(output_directory))
        try_write_text(store_directory / f"{storage.compute_fingerprint(run_path)}.run", run_path)


class CacheEntry(NamedTuple):
    """The field names are the keys of `jaxllm cache --json`."""

    folder: str
    bytes: int
    tokens: int | None  # None until the store is complete.
    source: str | None
    idle_days: float
    kept_because: str | None
    pruned: bool
    kind: str = "stores"


def review_cache(
    location: str | None, prune: bool = False, idle_days: float = 0
) -> list[CacheEntry]:
    """Lists a cache, and optionally prunes it.

    Args:
        location: The cache's directory or URL. The default is the local cache.
        prune: Whether to delete the entries that no process or unfinished run needs.
        idle_days: Entries that were used more recently are not deleted.

    Returns:
        All entries, including the deleted ones.
    """
    root = storage.resolve_path(location) if location else storage.get_cache_directory("")
    # A bucket has no locks, so only a day without use shows that an entry is not needed.
    min_idle_days = max(idle_days, 1 if storage.is_in_bucket(root) else 0)
    try:
        if not root.is_dir():
            raise UserError(
                f"There is no cache at {root}. "
                f"In a bucket, the default one is BUCKET/{_BUCKET_CACHE_DIRECTORY}."
            )
        return _review_entries(root, prune, min_idle_days)
    except OSError as error:
        raise UserError(f"Cannot scan the cache {root}: {error}. Check your access.") from None


def _review_entries(root: AnyPath, prune: bool, min_idle_days: float) -> list[CacheEntry]:
    entries = [
        _review_store(directory, prune, min_idle_days)
        for directory in _iter_entry_directories(root, "stores")
    ]
    required_sources = {entry.source for entry in entries if entry.kept_because}
    for directory in _iter_entry_directories(root, "tokenizers"):
        files: list[AnyPath] = [*directory.iterdir()]
        entries.append(_review_files("tokenizers", directory, files, prune, min_idle_days))
    files = [file for file in (root / RECORDS_DIRECTORY).glob("*.jsonl") if _is_records_file(file)]
    for file in files:
        with _try_lock_exclusively(file) as is_unused:
            reason = None
            if str(file) in required_sources:
                reason = "its token store is kept"
            elif not is_unused:
                reason = _IN_USE_REASON
            entries.append(
                _review_files(RECORDS_DIRECTORY, file, [file], prune, min_idle_days, reason)
            )
    directory = root / "compiled"
    files = [
        file for file in directory.glob("*") if re.fullmatch(_COMPILED_FILE_PATTERN, file.name)
    ]
    if files:
        entries.append(_review_files("compiled", directory, files, prune, min_idle_days))
    return entries


def _iter_entry_directories(root: AnyPath, kind: str) -> Iterator[AnyPath]:
    for directory in sorted(path for path in (root / kind).glob("[0-9a-f]" * 32) if path.is_dir()):
        names = storage.list_file_sizes(directory)
        if names and all(re.fullmatch(_FILE_PATTERN_BY_KIND[kind], name) for name in names):
            yield directory


def _is_records_file(file: AnyPath) -> bool:
    if not (re.fullmatch(_FINGERPRINT_PATTERN, file.stem) and file.is_file()):
        return False
    with file.open("rb") as stream:
        return storage.compute_checksum(stream) == file.stem


def _count_days_since(timestamp: float) -> float:
    return max(time.time() - timestamp, 0) / SECONDS_PER_DAY


def _review_files(
    kind: str,
    path: AnyPath,
    files: list[AnyPath],
    prune: bool,
    min_idle_days: float,
    keep_reason: str | None = None,
) -> CacheEntry:
    stats = [file.stat() for file in files]
    idle_days = _count_days_since(max(stat.st_mtime for stat in stats))
    if not keep_reason and idle_days < min_idle_days:
        keep_reason = _RECENTLY_USED_REASON
    pruned = prune and not keep_reason
    if pruned and kind == "tokenizers":
        storage.delete_directory(path, marker="tokenizer_config.json")
    elif pruned:
        for file in files:
            file.unlink(missing_ok=True)
    size = sum(stat.st_size for stat in stats)
    return CacheEntry(str(path), size, None, None, round(idle_days, 2), keep_reason, pruned, kind)


def _review_store(directory: AnyPath, prune: bool, min_idle_days: float) -> CacheEntry:
    with _try_lock_exclusively(directory) as is_unused:
        index = storage.read_json_or_none(directory / INDEX_FILE) or {}
        last_use = storage.read_json_or_none(directory / "used")
        if not last_use:
            last_use = max(path.stat().st_mtime for path in directory.iterdir())
        idle_days = _count_days_since(last_use)
        keep_reason = None
        if not is_unused:
            keep_reason = _IN_USE_REASON
        elif run_path := _find_unfinished_run(directory):
            keep_reason = f"the run {run_path} is unfinished"
        elif idle_days < min_idle_days:
            keep_reason = _RECENTLY_USED_REASON
        size = sum(storage.list_file_sizes(directory).values())
        token_count = sum(shard["tokens"] for shard in index["shards"]) if index else None
        pruned = prune and not keep_reason
        if pruned:
            storage.delete_directory(directory, marker=INDEX_FILE)
    source = index.get("source")
    return CacheEntry(
        str(directory), size, token_count, source, round(idle_days, 2), keep_reason, pruned
    )


@contextmanager
def _try_lock_exclusively(path: AnyPath) -> Iterator[bool]:
    """Yields whether no process has a `CacheLease`. If so, none gets one until the block ends."""
    if not isinstance(path, Path):
        yield True
        return
    with path.with_suffix(".readers").open("a+b") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        except BlockingIOError:
            is_locked = False
        yield is_locked


def _find_unfinished_run(store_directory: AnyPath) -> str | None:
    for file in store_directory.glob("*.run"):
        run_path = file.read_text("utf-8")
        run_directory = storage.resolve_path(run_path)
        if (run_directory / "config.yaml").exists() and not (run_directory / "hf").exists():
            return run_path
    return None
