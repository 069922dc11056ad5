"""Writes the shards of one part of a token store, with the state from which the part resumes."""

from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from jaxllm import storage
from jaxllm.data.prepare.chunks import Chunk, Cursor
from jaxllm.data.store import checksums
from jaxllm.data.store.cache import CacheLease
from jaxllm.storage import AnyPath

# A shard is closed at the first document end that reaches either limit.
SHARD_TOKENS = 1 << 27
SHARD_DOCUMENTS = 1 << 19
# Stored as JSON: "shards", and "place", the `Cursor` to resume from. In a complete part that is
# None, "skipped" has the skip counts, and "cut" says whether the token limit was reached.
PartState = dict[str, Any]


def count_part_tokens(state: PartState) -> int:
    return sum(shard["tokens"] for shard in state["shards"])


class ShardWriter:
    """Appends chunks to the shards of a part. `state` describes the committed shards."""

    def __init__(self, directory: AnyPath, part_name: str, stack: ExitStack) -> None:
        self._directory = directory
        self._part_name = part_name
        self._stack = stack
        self._lease = CacheLease(directory)
        self._state_file = directory / f"{part_name}.json"
        saved_state = storage.read_json_or_none(self._state_file)
        self.state: PartState = saved_state or {"shards": [], "place": Cursor(0, 0, {})}
        self.token_count = count_part_tokens(self.state)
        self._file: IO[bytes] | None
        self._document_hash = xxhash.xxh3_64()
        self._begin_shard()

    @property
    def cursor(self) -> Cursor | None:
        """Where reading resumes, or None if the part is complete."""
        return Cursor(*self.state["place"]) if self.state["place"] else None

    @property
    def in_document(self) -> bool:
        last_end = self._ends[-1] if self._ends else 0
        return self._shard_length > last_end

    def write(self, chunk: Chunk) -> None:
        first_document = 0
        first_token = 0
        while True:
            tokens = chunk.tokens[first_token:]
            ends = chunk.ends[first_document:] - first_token
            hashes = chunk.hashes[first_document:] if chunk.hashes else None
            # The index in `ends` of the document that fills the shard.
            last_index = min(
                int(ends.searchsorted(SHARD_TOKENS - self._shard_length)),
                SHARD_DOCUMENTS - len(self._ends) - 1,
            )
            if last_index >= len(ends):
                self._append(tokens, ends, hashes)
                return
            self._append(tokens[: ends[last_index]], ends[: last_index + 1], hashes)
            self.commit(chunk.get_cursor(first_document + last_index))
            first_document += last_index + 1
            first_token += int(ends[last_index])

    def finish(self, skipped: Counter[str], is_truncated: bool) -> None:
        self.state |= {"skipped": dict(skipped), "cut": is_truncated}
        self.commit(None)

    def commit(self, cursor: Cursor | None) -> None:
        """Closes the shard, which is committed once the state file lists it.

        Args:
            cursor: Where reading resumes after this shard, or None if it is the last.
        """
        if self._ends:
            self.state["shards"].append(self._close_shard())
        self.state["place"] = cursor
        storage.write_json(self._state_file, self.state)
        self._lease.renew()
        self._begin_shard()

    def _append(
        self, tokens: NDArray, ends: NDArray[np.int64], hashes: Sequence[int] | None
    ) -> None:
        if not len(tokens):
            return
        if self._file is None:
            scratch = self._stack.enter_context(storage.write_atomically(self._get_path("tokens")))
            self._file = self._stack.enter_context(scratch.open("wb"))
        self._dtype = tokens.dtype
        view = tokens.data
        self._file.write(view)
        start = 0
        for index, end in enumerate(ends.tolist()):
            self._document_hash.update(view[start:end])
            self._hashes.append(hashes[index] if hashes else self._document_hash.intdigest())
            self._document_hash.reset()
            start = end
        self._document_hash.update(view[start:])
        self._ends.frombytes((ends + self._shard_length).tobytes())
        self._shard_length += len(tokens)
        self.token_count += len(tokens)

    def _close_shard(self) -> dict[str, Any]:
        """Completes the shard's files, and returns its entry in the state."""
        assert self._file
        self._file.flush()
        ends = np.asarray(self._ends, checksums.TABLES["starts"])
        hashes = np.asarray(self._hashes, checksums.TABLES["hashes"])
        starts = np.insert(ends, 0, 0)[:-1]
        tables = checksums.build_tables(
            np.memmap(self._file.name, self._dtype, "r"), starts, hashes
        )
        self._stack.close()
        for extension, table in tables.items():
            with storage.write_atomically(self._get_path(extension)) as scratch:
                scratch.write_bytes(table.data)
        return {
            "name": self._shard_name,
            "tokens": self._shard_length,
            "documents": len(ends),
            "checksum": int((hashes * (2 * ends.astype(hashes.dtype) + 1)).sum()),
            "hash_sum": int(hashes.sum()),
            "checks": {name: checksums.compute_digest(tables[name]) for name in checksums.TABLES},
        }

    def _begin_shard(self) -> None:
        shard_count = len(self.state["shards"])
        self._shard_name = f"{self._part_name}-{shard_count}" if shard_count else self._part_name
        self._ends = array("q")
        self._hashes = array("Q")
        self._shard_length = 0
        self._file = None

    def _get_path(self, extension: str) -> AnyPath:
        return self._directory / f"{self._shard_name}.{extension}"
