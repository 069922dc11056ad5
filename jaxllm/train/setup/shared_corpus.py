"""Prepares the tokenizer and the token stores on the primary host, for all hosts."""

import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxllm import storage
from jaxllm.data.prepare.corpus import Corpus, Source
from jaxllm.data.store.token_store import open_store
from jaxllm.errors import UserError
from jaxllm.parallel import hosts
from jaxllm.text.tokenizer.tokenizer import Tokenizer


def prepare_on_primary(prepare_corpus: Callable[[], Corpus]) -> Corpus:
    """Calls `prepare_corpus` on the primary host. The others never read the raw files."""
    if hosts.count_hosts() == 1:
        return prepare_corpus()
    description = hosts.run_on_primary_and_broadcast(lambda: describe_corpus(prepare_corpus()))
    corpora: list[Corpus] = []
    hosts.run_and_all_gather(lambda: corpora.append(open_corpus(description)))
    return corpora[0]


def run_on_primary_first[T](function: Callable[[], T]) -> T:
    """Runs `function` on the primary host, then on the others, which read what it has cached."""
    results: list[T] = []

    def run_once() -> None:
        if not results:
            results.append(function())

    hosts.run_on_primary_and_broadcast(run_once)
    hosts.run_and_all_gather(run_once)
    return results[0]


def describe_corpus(corpus: Corpus) -> dict[str, Any]:
    """Returns the JSON-serializable argument of `open_corpus`."""
    with tempfile.TemporaryDirectory() as directory:
        corpus.tokenizer.save(Path(directory))
        tokenizer_files = {
            path.name: path.read_text(encoding="utf-8") for path in Path(directory).iterdir()
        }
    sources = [
        source and [source.paths, source.files, str(source.store.directory)]
        for source in (corpus.eval, *corpus.train)
    ]
    return {
        "tokenizer": tokenizer_files,
        "sources": sources,
        "unread": corpus.unread_counts,
        "labels": corpus.labels,
    }


def open_corpus(description: dict[str, Any]) -> Corpus:
    with tempfile.TemporaryDirectory() as directory:
        for name, text in description["tokenizer"].items():
            (Path(directory) / name).write_text(text, encoding="utf-8")
        tokenizer = Tokenizer.open(Path(directory))
    eval_source, *train_sources = (
        entry and _open_source(*entry) for entry in description["sources"]
    )
    unread_counts = Counter(description["unread"])
    return Corpus(tokenizer, train_sources, eval_source, unread_counts, description["labels"])


def _open_source(paths: list[str], files: dict[str, str], store_directory: str) -> Source:
    store = open_store(storage.resolve_path(store_directory), is_verified=True)
    if store is None:
        raise UserError(
            f"The hosts do not share the token store {store_directory}. "
            "Set data.cache to a bucket, or to a disk that all mount."
        )
    return Source(paths, files, store)
