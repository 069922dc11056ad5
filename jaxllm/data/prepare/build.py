"""Tokenizes files into a store, in independent parts that each resume after their last shard.

The bytes of a shard depend on the input alone. So in a bucket, which has no locks, two concurrent
builders only duplicate work.
"""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

from jaxllm import storage
from jaxllm.config import DataConfig
from jaxllm.console import show_progress
from jaxllm.data.prepare import token_limit
from jaxllm.data.prepare.chunks import encode_files, get_token_dtype
from jaxllm.data.prepare.encoders import Encoder
from jaxllm.data.prepare.shard_writer import PartState, ShardWriter, count_part_tokens
from jaxllm.data.store.cache import INDEX_FILE, CacheLease
from jaxllm.data.store.token_store import TokenStore, open_store
from jaxllm.errors import UserError
from jaxllm.storage import AnyPath
from jaxllm.text.files.listing import File
from jaxllm.text.records.documents import get_reading_options
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.workers import Workers, open_workers

PART_BYTES = 1 << 26  # Files are added to a part until it reaches this size.
_STORE_VERSION = 2
_UNLIMITED_TOKENS = 1 << 62
_MIN_MULTIPROCESS_TOKENS = 1 << 26


class _Part(NamedTuple):
    part_index: int
    files: list[File]
    max_tokens: int


def get_directory_for_digests(
    digests: Sequence[str], encoder: Encoder, options: DataConfig, root: AnyPath
) -> AnyPath:
    settings = [get_reading_options(options), options.separator_id]
    if options.max_tokens:
        settings.append(options.max_tokens)
    name = storage.compute_fingerprint(_STORE_VERSION, digests, encoder.fingerprint, *settings)
    return root / "stores" / name


def get_store_directory(
    files: Sequence[File], encoder: Encoder, options: DataConfig, root: AnyPath
) -> AnyPath:
    digests = [file.digest + (file.index.digest if file.index else "") for file in files]
    return get_directory_for_digests(digests, encoder, options, root)


def build_store(
    files: Sequence[File],
    encoder: Encoder,
    options: DataConfig,
    root: AnyPath | None = None,
    cluster: Workers | None = None,
) -> TokenStore:
    """Opens the store of these files, after building it if necessary.

    Args:
        files: The input files, with their digests.
        encoder: Converts them to documents.
        options: How the files are read.
        root: The cache directory. The default is the local cache.
        cluster: The workers that build the parts. The default is local processes.

    Returns:
        A store that rebuilds its corrupt shards from `files`.
    """
    directory = get_store_directory(
        files, encoder, options, root or storage.get_cache_directory("")
    )
    lease = CacheLease(directory)
    store = open_store(directory)
    for _ in range(2):  # Completing a build may reveal that an earlier part of it is corrupt.
        if store is not None:
            break
        storage.check_writable(directory.parent)
        with storage.lock_path(directory):
            if not storage.read_json_or_none(directory / INDEX_FILE):
                storage.make_directory(directory)
                storage.clear_unfinished(directory)
                lease.renew()
                _write_store(directory, files, encoder, options, cluster)
        store = open_store(directory)
    if store is None:
        raise UserError(
            f"The token store {directory} is corrupt, and cannot be rebuilt there. "
            "Set data.cache to another location."
        )
    store.rebuild = partial(build_store, files, encoder, options, root)
    return store


def _write_store(
    directory: AnyPath,
    files: Sequence[File],
    encoder: Encoder,
    options: DataConfig,
    cluster: Workers | None,
) -> None:
    build_parts = partial(_build_parts, directory, encoder, options, cluster)
    try:
        if options.max_tokens:
            states = _build_with_token_limit(build_parts, files, encoder, options.max_tokens)
        else:
            states = list(build_parts(_split_by_size(files)))
        index = _merge_part_states(states)
        index |= {"dtype": get_token_dtype(encoder).str, "source": files[0].name}
        storage.write_json(directory / INDEX_FILE, index)
    except OSError as error:
        raise UserError(
            f"Cannot write the token store {directory}: {error}. "
            "Free disk space, or set data.cache."
        ) from None


def _split_by_size(files: Sequence[File]) -> list[_Part]:
    parts: list[_Part] = []
    part_bytes = PART_BYTES
    for file in files:
        if part_bytes >= PART_BYTES:
            parts.append(_Part(len(parts), [], _UNLIMITED_TOKENS))
            part_bytes = 0
        parts[-1].files.append(file)
        part_bytes += file.size
    return parts


def _build_with_token_limit(
    build_parts: Callable[[list[_Part]], Iterator[PartState]],
    files: Sequence[File],
    encoder: Encoder,
    max_tokens: int,
) -> list[PartState]:
    """Builds in rounds, each of which gives the unused quota of exhausted parts to the others."""
    min_part_tokens = 1024 if isinstance(encoder, Tokenizer) else 1 << 16
    groups, quotas = token_limit.split_into_parts(files, max_tokens, min_part_tokens)
    states: dict[int, PartState] = {}
    truncated = list(range(len(groups)))
    for first_index in itertools.count(0, len(groups)):
        parts = [_Part(first_index + index, groups[index], quotas[index]) for index in truncated]
        states.update(zip(truncated, build_parts(parts), strict=True))
        truncated = [index for index in truncated if states[index].get("cut", True)]
        if len(truncated) in (0, len(parts)):
            break
        unused_tokens = max_tokens - sum(
            quotas[index] if index in truncated else count_part_tokens(state)
            for index, state in states.items()
        )
        if unused_tokens < max_tokens / 50:
            break
        weights = [quotas[index] + 1 for index in truncated]
        increments = token_limit.split_proportionally(unused_tokens, weights)
        for index, increment in zip(truncated, increments, strict=True):
            quotas[index] += increment
    skipped = {"the rest of a file, past data.max_tokens": len(truncated)}
    return [*states.values(), {"shards": [], "skipped": skipped}]


def _build_parts(
    directory: AnyPath,
    encoder: Encoder,
    options: DataConfig,
    cluster: Workers | None,
    parts: list[_Part],
) -> Iterator[PartState]:
    # One process encodes on all cores but reads on one. So each core gets its own process if
    # there is enough work for all of them.
    has_few_parts = len(parts) < 2 * (os.cpu_count() or 1)
    has_few_tokens = sum(part.max_tokens for part in parts) < _MIN_MULTIPROCESS_TOKENS
    in_process = not cluster and (has_few_parts or has_few_tokens)
    worker_count = 1 if in_process else None
    file_count = sum(len(part.files) for part in parts)
    completed_files = 0
    completed_tokens = 0
    with (
        nullcontext(cluster) if cluster else open_workers(worker_count) as workers,
        show_progress(file_count, min_interval_seconds=10) as update_progress,
    ):

        def report_progress(part_files: int = 0, part_tokens: int = 0) -> None:
            files = completed_files + part_files
            tokens = completed_tokens + part_tokens
            update_progress(
                files, f"Tokenized {files:,} of {file_count:,} files: {tokens:,} tokens"
            )

        callback = report_progress if in_process else None
        build_part = partial(_build_part, str(directory), encoder, options, callback)
        for part, state in zip(parts, workers.map(build_part, parts), strict=True):
            completed_files += len(part.files)
            completed_tokens += count_part_tokens(state)
            report_progress()
            yield state


def _build_part(
    location: str,
    encoder: Encoder,
    options: DataConfig,
    report_progress: Callable[[int, int], None] | None,
    part: _Part,
) -> PartState:
    directory = storage.resolve_path(location)
    if not storage.is_in_bucket(directory) and not directory.exists():
        raise UserError(
            f"A worker cannot access {directory}. "
            "Set data.cache to a bucket, or a directory that all nodes share."
        )
    with ExitStack() as stack:
        writer = ShardWriter(directory, f"{part.part_index:06}", stack)
        cursor = writer.cursor
        if cursor is None:
            return writer.state
        skipped = Counter(cursor.skipped)
        eos_id = encoder.eos_id if isinstance(encoder, Tokenizer) else None
        is_truncated = False
        for chunk in encode_files(part.files, encoder, options, cursor, skipped, part.max_tokens):
            capacity = part.max_tokens - writer.token_count
            is_truncated = len(chunk.tokens) >= capacity
            if is_truncated:
                writer.write(
                    token_limit.truncate_chunk(chunk, capacity, eos_id, writer.in_document)
                )
                break
            writer.write(chunk)
            if report_progress:
                if len(chunk.ends):
                    cursor = chunk.get_cursor(len(chunk.ends) - 1) or cursor
                report_progress(cursor.file_index, writer.token_count)
        writer.finish(skipped, is_truncated)
    return writer.state


def _merge_part_states(states: list[PartState]) -> dict[str, Any]:
    """Builds the index of a store.

    Returns:
        The shards, the skip counts and the checksum. That is the sum of hash * (2 * end + 1) over
        all documents, so it does not depend on the shard boundaries.
    """
    shards = [shard for state in states for shard in state["shards"]]
    checksum = 0
    offset = 0
    for shard in shards:
        checksum += shard.pop("checksum") + 2 * offset * shard.pop("hash_sum")
        offset += shard["tokens"]
    skipped: Counter[str] = sum((Counter(state.get("skipped")) for state in states), Counter())
    return {"shards": shards, "checksum": checksum % 2**64, "skipped": dict(skipped)}
