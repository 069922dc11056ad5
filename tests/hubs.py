"""A fake Hugging Face hub on loopback, with the responses that its API documents for datasets."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

PAGE_SIZE = 3
ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)")


class Hub(ThreadingHTTPServer):
    """The server's state.

    Attributes:
        commits: The files and the card of each `(repo, sha)`.
        heads: The latest commit of each repository.
        gated: The names of the gated repositories.
        requests: The endpoint of each request so far.
        faults: A queue of `(endpoint, fault)` to inject. A fault is 429, or "cut" to truncate
            the response.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.heads = {}
        self.gated = set()
        self.requests = []
        self.faults = []

    def push(self, repo, files, card=None):
        sha = hashlib.sha1(repr((files, card)).encode()).hexdigest()
        self.heads[repo] = sha
        self.commits[repo, sha] = (files, card)
        return sha


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_reply(self, status, body=b"", truncate=False, **headers):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if truncate else body)

    def do_GET(self):
        hub = self.server
        url = urlsplit(self.path)
        repo, endpoint, revision, path = ROUTE.fullmatch(unquote(url.path)).groups()
        hub.requests.append(endpoint)
        fault = None
        if hub.faults and hub.faults[0][0] == endpoint:
            _, fault = hub.faults.pop(0)
        if fault == 429:
            return self.send_reply(429, RateLimit='"api";r=0;t=0')
        if repo not in hub.heads:
            return self.send_reply(404, X_Error_Code="RepoNotFound")
        if repo in hub.gated and endpoint in ("auth-check", "resolve"):
            return self.send_reply(401, X_Error_Code="GatedRepo")
        sha = hub.heads[repo] if revision in ("", "main") else revision
        if (repo, sha) not in hub.commits:
            return self.send_reply(404, X_Error_Code="RevisionNotFound")
        files, card = hub.commits[repo, sha]
        if endpoint == "resolve":
            start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
            status = 206 if start else 200
            return self.send_reply(status, files[path][start:], truncate=fault == "cut")
        if endpoint == "tree":
            return self.send_tree(url, files, path)
        gated = "auto" if repo in hub.gated else False
        return self.send_reply(200, {"id": repo, "sha": sha, "cardData": card, "gated": gated})

    def send_tree(self, url, files, directory):
        query = parse_qs(url.query)
        is_recursive = query.get("recursive", [""])[0].lower() == "true"
        entries = list_entries(files, f"{directory}/".lstrip("/"), is_recursive)
        if not entries:
            return self.send_reply(404, X_Error_Code="EntryNotFound")
        start = int(query.get("cursor", [0])[0])
        stop = start + PAGE_SIZE
        headers = {}
        if stop < len(entries):
            next_url = f"{self.server.url}{url.path}?recursive={is_recursive}&cursor={stop}"
            headers["Link"] = f'<{next_url}>; rel="next"'
        return self.send_reply(200, entries[start:stop], **headers)


def list_entries(files, prefix, is_recursive):
    entries = {}
    for name, content in files.items():
        parts = name.split("/")
        for depth in range(1, len(parts)):
            entries["/".join(parts[:depth])] = {"type": "directory", "oid": ""}
        object_id = hashlib.sha1(content).hexdigest()
        entries[name] = {"type": "file", "size": len(content), "oid": object_id}
    return [
        entries[name] | {"path": name}
        for name in sorted(entries)
        if name.startswith(prefix) and (is_recursive or "/" not in name.removeprefix(prefix))
    ]


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield server
        huggingface_hub.HfFileSystem.clear_instance_cache()
        server.shutdown()
