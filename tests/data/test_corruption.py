"""Any file of the cache may be zeroed, truncated or emptied without changing the tokens read."""

import json
from collections import Counter

import numpy as np
import pytest

from jaxllm import Config, Trainer, TrainingError
from jaxllm.config import DataConfig
from jaxllm.data.prepare import build, holdout, shard_writer
from jaxllm.data.prepare.corpus import prepare_corpus, reopen_corpus
from jaxllm.data.prepare.encoders import ChatEncoder, PromptEncoder, ScoredPairEncoder
from jaxllm.data.store import checksums
from jaxllm.data.store.cache import review_cache
from jaxllm.data.store.token_store import open_store
from tests.data.support import (
    CHATML,
    build_text_store,
    encode_documents,
    read_stored_documents,
    write_input_file,
)
from tests.support import make_documents, make_tiny_config, write_jsonl

TEXTS = make_documents(60)


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """Gives a store of three parts, each with several shards of several blocks."""
    monkeypatch.setattr(checksums, "BLOCK_TOKENS", 64)
    monkeypatch.setattr(shard_writer, "SHARD_TOKENS", 400)
    monkeypatch.setattr(build, "PART_BYTES", 1)
    monkeypatch.setattr(build.os, "cpu_count", lambda: 64)
    for index in range(3):
        write_jsonl(tmp_path / f"data/{index}.jsonl", TEXTS[20 * index : 20 * index + 20])
    return tmp_path / "data"


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def clear_file(path):
    path.write_text("")


def convert_to_legacy_format(store):
    for path in store.directory.glob("*.json"):
        index = json.loads(path.read_text())
        for shard in index["shards"]:
            del shard["checks"]
            (store.directory / f"{shard['name']}.sums").unlink(missing_ok=True)
        path.write_text(json.dumps(index))


def read_store_content(store):
    documents = read_stored_documents(store)
    table = [column.tolist() for column in store.read_document_table()]
    return {"documents": documents, "table": table}


@pytest.mark.parametrize("extension", ["tokens", "opens", "starts", "hashes", "sums"])
@pytest.mark.parametrize(
    ("corrupt_file", "is_legacy"),
    [(zero_second_half, False), (zero_second_half, True), (clear_file, False)],
)
def test_only_the_corrupt_part_is_rebuilt(data_directory, extension, corrupt_file, is_legacy):
    store = build_text_store(data_directory)
    expected = read_store_content(store)
    other_shard = store.directory / "000002.tokens"
    other_inode = other_shard.stat().st_ino
    corrupt_file(store.directory / f"000001.{extension}")
    if is_legacy:
        convert_to_legacy_format(store)
    assert read_store_content(build_text_store(data_directory)) == expected
    assert expected["documents"] == encode_documents(TEXTS)
    assert other_shard.stat().st_ino == other_inode


def test_legacy_example_store_opens_unchanged_and_is_then_verified():
    texts = make_documents(9, words=(4, 8))
    records = [{"prompt": text, "completion": "the cat"} for text in texts]
    config = Config.load(None, "objective=sft", "tokenizer.vocab_size=288")
    store = Trainer(config, records).setup.corpus.train[0].store
    expected = read_store_content(store)
    convert_to_legacy_format(store)
    reopened = open_store(store.directory)
    assert read_store_content(reopened) == expected
    zero_second_half(store.directory / "000000.tokens")
    with pytest.raises(TrainingError, match="corrupt in shard 000000"):
        read_stored_documents(reopened)


@pytest.mark.parametrize("encoder_class", [ChatEncoder, ScoredPairEncoder, PromptEncoder])
def test_legacy_example_store_is_not_reported_as_corrupt(tmp_path, encoder_class):
    record = {"prompt": "Bird?", "completion": "Wren.", "chosen": "Wren.", "rejected": "No."}
    file = write_input_file(tmp_path, [record])
    store = build.build_store([file], encoder_class(CHATML, DataConfig()), DataConfig(), tmp_path)
    index = json.loads((store.directory / "store.json").read_text())
    del index["shards"][0]["checks"]
    (store.directory / "store.json").write_text(json.dumps(index))
    assert open_store(store.directory).checksum == store.checksum


def test_corruption_stops_a_host_without_files_and_is_repaired_on_resume(bucket, corpus):
    config = make_tiny_config(corpus, f"data.cache={bucket}/c")
    original = prepare_corpus(config)
    expected = read_stored_documents(original.train[0].store)
    directory = original.train[0].store.directory
    zero_second_half(directory / "000000.tokens")
    with pytest.raises(TrainingError, match="Run the same command again"):
        read_stored_documents(open_store(directory))
    reopened = reopen_corpus(config, original.tokenizer, original.to_record())
    assert read_stored_documents(reopened.train[0].store) == expected


def test_corruption_is_not_repaired_from_changed_files(data_directory):
    store = build_text_store(data_directory)
    zero_second_half(store.directory / "000001.tokens")
    write_jsonl(data_directory / "1.jsonl", make_documents(20, seed=5))
    with pytest.raises(TrainingError, match="files have changed"):
        read_stored_documents(store)
    write_jsonl(data_directory / "1.jsonl", TEXTS[20:40])
    assert read_stored_documents(build_text_store(data_directory)) == encode_documents(TEXTS)


@pytest.mark.parametrize(
    "pattern", ["store.json", "*.json", "tokenizer.json", "*.holdout", "*.copies", "used"]
)
def test_emptied_file_is_regenerated(tmp_path, corpus, cache, pattern):
    eval_path = write_jsonl(tmp_path / "b.jsonl", ["a", TEXTS[0]])

    def prepare_splits():
        prepared = prepare_corpus(make_tiny_config(corpus, f"data.eval={eval_path}"))
        store = prepared.train[0].store
        return (
            store.checksum,
            holdout.choose_validation_spans([store], 0.1),
            holdout.find_unseen_spans(prepared.eval.store, [store], Counter()),
        )

    expected = prepare_splits()
    paths = list(cache.rglob(pattern))
    assert paths
    for path in paths:
        clear_file(path)
    assert len(review_cache(None)) == 3
    np.testing.assert_equal(prepare_splits(), expected)
