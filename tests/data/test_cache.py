import gc
import json
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxllm import UserError, storage
from jaxllm.cli.data import cache_app
from jaxllm.data.layouts.stream import StreamDataset
from jaxllm.data.prepare import holdout, shard_writer
from jaxllm.data.prepare.corpus import prepare_corpus, reopen_corpus
from jaxllm.data.prepare.in_memory import to_paths
from jaxllm.data.store.cache import SECONDS_PER_DAY, review_cache
from jaxllm.errors import TrainingError
from jaxllm.text.files.listing import File
from tests.data.support import prepare_train_store
from tests.support import make_documents, make_tiny_config, write_jsonl


def read_train_sequences(corpus):
    store = corpus.train[0].store
    [validation_spans] = holdout.choose_validation_spans([store], 0.1)
    train_spans = holdout.get_remaining_spans(store, validation_spans)
    dataset = StreamDataset(store, train_spans, corpus.tokenizer, 64, 64)
    return dataset.take(np.arange(len(dataset)))


def run_prune_command():
    return json.loads(CliRunner().invoke(cache_app, ["--prune", "--json"]).stdout)


def test_store_in_the_output_bucket_outlives_local_files(bucket, corpus, cache, monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_TOKENS", 1500)
    expected = read_train_sequences(prepare_corpus(make_tiny_config(corpus)))
    config = make_tiny_config(corpus, out=f"{bucket}/runs/a")
    original = prepare_corpus(config)
    assert str(original.train[0].store.directory).startswith(f"{bucket}/jaxllm-cache/stores/")
    shutil.rmtree(cache)
    corpus.unlink()
    reopened = reopen_corpus(config, original.tokenizer, original.to_record())
    np.testing.assert_equal(read_train_sequences(reopened), expected)


def test_text_prepared_in_a_bucket_is_not_read_again(s3_bucket, corpus, cache, monkeypatch):
    storage.write_text(storage.resolve_path(f"{s3_bucket}/a.jsonl"), corpus.read_text())
    config = make_tiny_config(s3_bucket, out=f"{s3_bucket}/run")
    summary = prepare_corpus(config).summarize()
    shutil.rmtree(cache)
    monkeypatch.delattr(File, "open")
    assert prepare_corpus(config).summarize() == summary
    assert summary["documents"] == 60
    assert summary["skipped"] == {}


def test_bucket_failures_are_repaired_or_reported(s3_bucket, corpus, monkeypatch):
    with pytest.raises(UserError, match=r"Cannot write to s3://.*-typo"):
        prepare_corpus(make_tiny_config(corpus, out=f"{s3_bucket}-typo/run"))
    store = prepare_train_store(corpus, f"data.cache={s3_bucket}/tokens")
    expected = store.read_tokens(0, 10)
    (store.directory / "000000.tokens").unlink()
    assert (store.read_tokens(0, 10) == expected).all()  # The missing shard is rebuilt.
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", [0])
    monkeypatch.setattr(type(store.directory.fs), "_cat_file", None)
    with pytest.raises(TrainingError, match="Cannot read the token store"):
        store.read_tokens(0, 10)


def test_pruning_keeps_open_stores_and_those_of_unfinished_runs(tmp_path):
    def prepare_store(name):
        path = write_jsonl(tmp_path / f"{name}.jsonl", [name, *make_documents(9)])
        return prepare_train_store(path, out=tmp_path / name)

    open_store = prepare_store("open")
    directories = {
        name: prepare_store(name).directory for name in ("idle", "unfinished", "finished")
    }
    for name in ("unfinished", "finished"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").touch()
    (tmp_path / "finished/hf").mkdir()
    unrelated_directory = open_store.directory.parent / "unrelated"
    unrelated_directory.mkdir()
    gc.collect()
    entries = review_cache(None) + review_cache(None, prune=True, idle_days=1)
    assert not any(entry.pruned for entry in entries)
    pruned = {entry["folder"] for entry in run_prune_command()["stores"] if entry["pruned"]}
    assert pruned == {str(directories["idle"]), str(directories["finished"])}
    remaining = {path for path in open_store.directory.parent.iterdir() if path.is_dir()}
    assert remaining == {open_store.directory, directories["unfinished"], unrelated_directory}


def test_store_in_a_bucket_is_kept_for_a_day_after_a_read(bucket, corpus, monkeypatch):
    def set_clock_ahead(days):
        clock = SimpleNamespace(time=lambda: time.time() + days * SECONDS_PER_DAY)
        monkeypatch.setattr("jaxllm.data.store.cache.time", clock)

    store = prepare_train_store(corpus, f"data.cache={bucket}/c")
    set_clock_ahead(days=2)
    store.read_tokens(0, 1)
    entries = review_cache(f"{bucket}/c", prune=True)
    assert [entry.kept_because for entry in entries] == ["it was used lately", None]
    set_clock_ahead(days=4)
    entries = review_cache(f"{bucket}/c", prune=True)
    assert [(entry.pruned, entry.tokens) for entry in entries] == [(True, len(store))]
    assert not (store.directory / "000000.tokens").exists()


def test_pruning_covers_all_kinds_of_entries_but_no_unrelated_files(corpus):
    root = storage.get_cache_directory("")
    key = "ab" * 16
    unrelated_names = [
        f"stores/{key}/a.txt",
        f"tokenizers/{key}/a.txt",
        f"records/{key}.jsonl",
        "compiled/notes",
    ]
    for name in (*unrelated_names, f"compiled/jit_step-{key * 2}-cache"):
        write_jsonl(root / name, ["content"])
    prepare_corpus(make_tiny_config(corpus))
    to_paths([{"text": "unused"}])
    leased_path = to_paths([{"text": "in use"}])
    gc.collect()
    assert not any(entry.pruned for entry in review_cache(None, prune=True, idle_days=1))
    report = run_prune_command()
    counts = [len(report[kind]) for kind in ("stores", "tokenizers", "records", "compiled")]
    assert counts == [1, 1, 2, 1]
    remaining = {path for path in root.rglob("*") if path.is_file() and path.stat().st_size}
    assert remaining == {root / name for name in (*unrelated_names, leased_path)}
