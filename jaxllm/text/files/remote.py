"""Reads a file from a bucket or the hub in few requests, retrying failed and truncated ones."""

import io
from collections import deque
from typing import Any

import fsspec

from jaxllm import storage
from jaxllm.errors import UserError

SMALL = 1 << 22  # a file of up to this many bytes takes one request
_FIRST_PIECE = 1 << 18  # bytes in the first request after a seek
_LARGEST_PIECE = 1 << 25  # maximum bytes per request
_CACHED_BLOCK_COUNT = 4
# For each service, the fields of its listing that hold a checksum of a file's content.
_CHECKSUM_FIELDS = {"s3": ["ETag"], "gs": ["md5Hash", "crc32c"], "hf": ["blob_id", "xet_hash"]}
_FILE_CHANGED = "it changed while it was read"


def get_service(fs: fsspec.AbstractFileSystem) -> str | None:
    """Returns "s3", "gs" or "hf", or None for any other filesystem."""
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    return next((name for name in _CHECKSUM_FIELDS if name in protocols), None)


def get_listed_checksum(fs: fsspec.AbstractFileSystem, info: dict[str, Any]) -> str | None:
    fields = _CHECKSUM_FIELDS.get(get_service(fs) or "", ())
    return next((info[field] for field in fields if info.get(field)), None)


class RemoteFile(io.RawIOBase):
    """A seekable remote file whose request size doubles during sequential reads.

    Several blocks are cached, since a Parquet reader alternates between columns.
    """

    def __init__(self, fs: fsspec.AbstractFileSystem, info: dict[str, Any]) -> None:
        self._fs = fs
        self._info = info
        self._size = info["size"]
        self._position = 0
        self._blocks: deque[tuple[int, bytes]] = deque(maxlen=_CACHED_BLOCK_COUNT)
        self._stream: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("the file is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        block_start, block = self._get_cached_block() or self._download_block()
        offset = self._position - block_start
        data = memoryview(block)[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._stream = None
        super().close()

    def _get_cached_block(self) -> tuple[int, bytes] | None:
        for start, block in self._blocks:
            if start <= self._position < start + len(block):
                return start, block
        return None

    def _download_block(self) -> tuple[int, bytes]:
        """Downloads a block that contains the current position. Returns its offset and content."""
        if self._size <= SMALL:
            start = 0
            length = SMALL
        else:
            start = self._position
            length = _FIRST_PIECE
        for cached_start, cached_block in self._blocks:
            cached_stop = cached_start + len(cached_block)
            if cached_stop <= self._position < cached_stop + len(cached_block):
                start = cached_stop
                length = min(2 * len(cached_block), _LARGEST_PIECE)
        stop = min(start + length, self._size)
        try:
            block = storage.call_with_retries(lambda: self._fetch(start, stop))
        except Exception as error:  # each filesystem has its own exception types
            name = self._fs.unstrip_protocol(self._info["name"])
            raise UserError(f"Cannot download {name}: {error}. Run again to resume.") from None
        self._blocks.append((start, block))
        return start, block

    def _fetch(self, start: int, stop: int) -> bytes:
        path = self._info["name"]
        is_last_block = stop == self._size
        # Requesting one extra byte detects a file that has grown.
        request_stop = stop + 1 if is_last_block else stop
        if get_service(self._fs) == "hf":
            # The hub rate-limits requests, so consecutive blocks are read from one response.
            stream = self._stream
            self._stream = None  # a stream that fails must not be reused
            if stream is None or stream.loc != start:
                stream = self._fs.open(path, "rb", block_size=0)
                stream.loc = start
            block = stream.read(request_stop - start)
            self._stream = stream
        else:
            block = self._fs.cat_file(path, start=start, end=request_stop)
            if is_last_block and start > 0:
                self._fs.invalidate_cache(path)
                current_checksum = get_listed_checksum(self._fs, self._fs.info(path))
                if current_checksum != get_listed_checksum(self._fs, self._info):
                    raise UserError(_FILE_CHANGED)
        if len(block) > stop - start:
            raise UserError(_FILE_CHANGED)
        if len(block) < stop - start:
            raise EOFError("the response was truncated")
        return block
