"""An in-memory emulator, on loopback, of the S3 calls that the data pipeline uses. Prints its port.

Every request is delayed. A POST to /-/ returns the counts of requests and bytes since the previous
such call, and takes a JSON object with these optional fields:

    "failing": FRACTION           this fraction of requests gets a 503 or a truncated response
    "copies": [[FROM, TO], ...]   creates objects that share the bytes of existing ones
"""

import asyncio
import bisect
import hashlib
import random
import re
import socket
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from aiohttp import web

LATENCY_SECONDS = 0.03


class StoredObject(NamedTuple):
    data: bytes
    etag: str


def make_xml_response(body: str, status: int = 200) -> web.Response:
    return web.Response(text=body, status=status, content_type="application/xml")


class S3Emulator:
    def __init__(self) -> None:
        self._objects: dict[str, StoredObject] = {}  # By "bucket/key".
        self._sorted_paths: list[str] = []  # Rebuilt when its length differs from `_objects`.
        self._counters: Counter[str] = Counter()
        self._failure_rate = 0.0
        self._rng = random.Random(0)

    async def handle_request(self, request: web.Request) -> web.StreamResponse:
        path = request.path.strip("/")
        body = await request.read()
        if path == "-":
            return self._apply_options(await request.json())
        self._counters["requests"] += 1
        await asyncio.sleep(LATENCY_SECONDS)

        # Half of the failing range requests are truncated. All other failures are a 503.
        random_value = self._rng.random()
        should_fail = random_value < self._failure_rate
        can_truncate = "Range" in request.headers and random_value >= self._failure_rate / 2
        if should_fail and not can_truncate:
            self._counters["failed"] += 1
            message = "<Message>Please reduce your request rate.</Message>"
            return make_xml_response(f"<Error><Code>SlowDown</Code>{message}</Error>", 503)
        if request.method == "PUT":
            etag = f'"{hashlib.md5(body).hexdigest()}"'
            self._objects[path] = StoredObject(body, etag)
            return web.Response(headers={"ETag": etag})
        if request.method in ("POST", "DELETE"):
            return self._delete_objects(path, body)
        if "/" not in path:
            return self._list_objects(path, request.query)
        if path not in self._objects:
            return make_xml_response("<Error><Code>NoSuchKey</Code></Error>", 404)
        return await self._send_object(request, self._objects[path], should_truncate=should_fail)

    def _apply_options(self, options: dict[str, Any]) -> web.Response:
        for source, destination in options.get("copies", []):
            self._objects[destination] = self._objects[source]
        self._failure_rate = options.get("failing", self._failure_rate)
        response = web.json_response(dict(self._counters))
        self._counters.clear()
        return response

    def _delete_objects(self, path: str, body: bytes) -> web.Response:
        """Deletes the keys in `body` from the bucket `path`, or else the object `path`."""
        keys = re.findall("<Key>(.*?)</Key>", body.decode())
        object_paths = [f"{path}/{key}" for key in keys] if keys else [path]
        for object_path in object_paths:
            self._objects.pop(object_path, None)
        self._sorted_paths.clear()
        return make_xml_response("<DeleteResult/>")

    def _list_objects(self, bucket: str, query: Mapping[str, str]) -> web.Response:
        if len(self._sorted_paths) != len(self._objects):
            self._sorted_paths = sorted(self._objects)
        paths = self._sorted_paths
        prefix = f"{bucket}/{query.get('prefix', '')}"
        max_keys = int(query.get("max-keys", 1000))
        index = int(query.get("continuation-token", 0)) or bisect.bisect_left(paths, prefix)
        entries: list[str] = []
        continuation = ""
        while index < len(paths) and paths[index].startswith(prefix):
            if len(entries) >= max_keys:
                token = f"<NextContinuationToken>{index}</NextContinuationToken>"
                continuation = f"<IsTruncated>true</IsTruncated>{token}"
                break
            path = paths[index]
            if query.get("delimiter") and "/" in path[len(prefix) :]:
                directory = path[: path.index("/", len(prefix))]
                key = directory.partition("/")[2]
                entries.append(f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
                index = bisect.bisect_left(paths, directory + "0")  # "0" follows "/" in ASCII.
            else:
                data, etag = self._objects[path]
                key = path.partition("/")[2]
                fields = f"<Key>{key}</Key><Size>{len(data)}</Size><ETag>{etag}</ETag>"
                entries.append(f"<Contents>{fields}</Contents>")
                index += 1
        content = f"<KeyCount>{len(entries)}</KeyCount>{continuation}{''.join(entries)}"
        return make_xml_response(f"<ListBucketResult>{content}</ListBucketResult>")

    async def _send_object(
        self, request: web.Request, stored: StoredObject, should_truncate: bool
    ) -> web.StreamResponse:
        content = memoryview(stored.data)[request.http_range]
        status = 206 if "Range" in request.headers else 200
        response = web.StreamResponse(status=status, headers={"ETag": stored.etag})
        response.content_length = len(content)
        await response.prepare(request)
        if should_truncate:
            self._counters["failed"] += 1
            await response.write(content[: len(content) // 2])
            request.transport.close()
        elif request.method == "GET":
            self._counters["bytes"] += len(content)
            await response.write(content)
        return response


def main() -> None:
    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", S3Emulator().handle_request)
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None)


if __name__ == "__main__":
    main()
