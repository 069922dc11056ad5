"""Expands a path or glob into the files below it, on any fsspec filesystem."""

import glob
import re
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from jaxllm import storage
from jaxllm.text.files.formats import is_hidden
from jaxllm.text.files.hub_datasets import Listing
from jaxllm.text.files.remote import get_service


def list_path(fs: fsspec.AbstractFileSystem, path: str) -> Listing:
    """Lists files recursively, without hidden ones.

    Args:
        fs: The filesystem.
        path: A file, directory or glob. An existing path is literal, even if it has brackets.

    Returns:
        fsspec's info for each file, by path.
    """
    fs.invalidate_cache()
    if get_service(fs):
        return storage.call_with_retries(lambda: _list_objects(fs, path))
    matches = {path: fs.info(path)} if fs.exists(path) else _expand_glob(fs, path)
    listing: Listing = {}
    for name, info in matches.items():
        if info["type"] == "file" or not fs.isdir(name):
            listing[name] = info
        else:
            listing.update(_walk_directory(fs, name))
    return listing


def _list_objects(fs: fsspec.AbstractFileSystem, path: str) -> Listing:
    """Lists by prefix: one request returns up to 1,000 objects, regardless of their directories."""
    try:
        matches = {path: fs.info(path)}
    except FileNotFoundError:
        matches = _expand_glob(fs, path)
    listing: Listing = {}
    for name, info in matches.items():
        objects = {name: info} if info["type"] == "file" else fs.find(name, detail=True)
        for key, object_info in objects.items():
            if not (is_hidden(key.removeprefix(name)) or key.endswith("/")):
                listing[key] = object_info
    return listing


def _expand_glob(fs: fsspec.AbstractFileSystem, pattern: str) -> Listing:
    if isinstance(fs, LocalFileSystem):  # fsspec's glob does not follow symlinks to directories
        matches = {name.rstrip("/"): fs.info(name) for name in glob.glob(pattern, recursive=True)}
    else:
        matches = fs.glob(pattern, detail=True)
    root = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
    return {name: info for name, info in matches.items() if not is_hidden(name.removeprefix(root))}


def _walk_directory(
    fs: fsspec.AbstractFileSystem, directory: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Unlike `fs.find`, follows symlinks and raises for an unreadable directory."""
    for info in fs.ls(directory, detail=True):
        name = info["name"].rstrip("/")
        if name == directory.rstrip("/") or is_hidden(name.rpartition("/")[2]):
            continue
        if info["type"] == "directory" or (info.get("islink") and fs.isdir(name)):
            yield from _walk_directory(fs, name)
        else:
            yield name, info
