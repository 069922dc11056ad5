import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxllm import UserError
from jaxllm.data.prepare import build, chunks, shard_writer
from jaxllm.data.prepare.corpus import prepare_corpus, reopen_corpus
from jaxllm.data.prepare.holdout import choose_validation_spans
from jaxllm.data.store.token_store import TokenStore, open_store
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from tests.data.support import (
    build_text_store,
    encode_documents,
    prepare_train_store,
    read_stored_documents,
)
from tests.support import TINY, get_small_tokenizer, make_documents, make_tiny_config, write_jsonl


def test_interrupted_build_resumes_after_its_last_shard(tmp_path, monkeypatch):
    texts = make_documents(90)
    for index in range(3):
        file_texts = texts[30 * index : 30 * index + 30]
        write_jsonl(tmp_path / f"data/{index}.jsonl", ["", *file_texts, " "])
    expected_checksum = build_text_store(tmp_path / "data").checksum
    monkeypatch.setenv("JAXLLM_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(shard_writer, "SHARD_TOKENS", 200)
    monkeypatch.setattr(chunks, "_BATCH_CHARACTERS", 500)
    encode_pieces = Tokenizer.encode_pieces
    encoded_pieces = []
    max_piece_count = 50

    def encode_or_interrupt(self, pieces):
        encoded_pieces.extend(pieces)
        if len(encoded_pieces) > max_piece_count:
            raise KeyboardInterrupt
        return encode_pieces(self, pieces)

    monkeypatch.setattr(Tokenizer, "encode_pieces", encode_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        build_text_store(tmp_path / "data")
    encoded_pieces.clear()
    max_piece_count = 1000
    store = build_text_store(tmp_path / "data")
    assert 40 <= len(encoded_pieces) < 60
    assert read_stored_documents(store) == encode_documents(texts)
    assert store.skipped == {"empty": 6}
    assert store.checksum == expected_checksum


@pytest.mark.parametrize(("max_token_id", "expected_itemsize"), [(65535, 2), (65536, 4)])
def test_ids_are_stored_in_16_bits_only_if_they_fit(tmp_path, max_token_id, expected_itemsize):
    spec = json.loads(get_small_tokenizer().spec)
    spec["model"]["vocab"]["~"] = max_token_id
    tokenizer = Tokenizer(json.dumps(spec), get_small_tokenizer().settings)
    tokens = build_text_store(write_jsonl(tmp_path / "a.jsonl", ["~"]), tokenizer).read_tokens(0, 1)
    assert tokens[0] == max_token_id
    assert tokens.itemsize == expected_itemsize


def test_store_directory_depends_on_content_tokenizer_and_options(corpus):
    directory = prepare_train_store(corpus).directory
    assert prepare_train_store(corpus).directory == directory
    directories = {directory}
    for setting in ("tokenizer.vocab_size=280", "data.csv_quotes=false"):
        directories.add(prepare_train_store(corpus, setting).directory)
    corpus.write_bytes(corpus.read_bytes().replace(b"cat", b"rat"))
    directories.add(prepare_train_store(corpus).directory)
    assert len(directories) == 4


def test_validation_file_in_the_training_directory_is_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "data/train.jsonl", make_documents(20))
    eval_path = write_jsonl(tmp_path / "data/valid.jsonl", make_documents(5, seed=1))
    config = make_tiny_config(tmp_path / "data", f"data.eval={eval_path}")
    summary = prepare_corpus(config).summarize()
    assert summary["documents"] == 20
    assert summary["skipped"] == {"file that is in data.eval": 1}


@pytest.mark.parametrize("cpu_count", [64, pytest.param(2, marks=pytest.mark.slow)])
def test_store_content_is_independent_of_its_parts(tmp_path, monkeypatch, cpu_count):
    texts = [*make_documents(59), "quoting <|endoftext|> here"]
    for index in range(6):
        write_jsonl(tmp_path / f"data/{index}.jsonl", ["", *texts[10 * index : 10 * index + 10]])
    expected_checksum = build_text_store(tmp_path / "data").checksum
    monkeypatch.setenv("JAXLLM_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(build, "PART_BYTES", 1)
    monkeypatch.setattr(build.os, "cpu_count", lambda: cpu_count)
    store = build_text_store(tmp_path / "data")
    assert read_stored_documents(store) == encode_documents(texts)
    assert store.checksum == expected_checksum
    assert store.skipped == {"empty": 6}


@pytest.mark.slow
def test_ray_cluster_builds_the_same_store(tmp_path):
    pytest.importorskip("ray")
    probe = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "true"]
    if subprocess.run(probe).returncode:
        pytest.skip("Ray is tested only in a network namespace")
    for index in range(4):
        texts = [*make_documents(20, seed=index), "<|endoftext|>"]
        write_jsonl(tmp_path / f"data/{index}.jsonl", texts)
    script = (
        "from jaxllm.data.prepare import build; build.PART_BYTES = 1; "
        "from jaxllm.cli import main; main()"
    )
    settings = (*TINY, f"data.train={tmp_path}/data", f"data.cache={tmp_path}/shared")
    arguments = ("data", "prepare", *settings, "--json", "--ray", "127.0.0.1:6379")
    launcher = Path(__file__).parents[2] / "scripts/two_ray_nodes.sh"
    result = subprocess.run(
        [launcher, sys.executable, "-c", script, *arguments], capture_output=True, timeout=300
    )
    assert result.returncode == 0, result.stderr.decode()
    actual = open_store(Path(json.loads(result.stdout)["stores"][0]))
    expected = prepare_train_store(tmp_path / "data")
    assert len(list(actual.directory.glob("*.tokens"))) == 4
    assert read_stored_documents(actual) == read_stored_documents(expected)
    assert actual.checksum == expected.checksum


def test_validation_split_is_cached(corpus, monkeypatch):
    expected = choose_validation_spans([build_text_store(corpus)], 0.2)
    assert len(choose_validation_spans([build_text_store(corpus)], 0.05)[0]) < len(expected[0])
    monkeypatch.delattr(TokenStore, "iter_document_tables")
    np.testing.assert_equal(choose_validation_spans([build_text_store(corpus)], 0.2), expected)


def test_text_in_the_run_directory_is_read_but_run_outputs_are_not(tmp_path):
    directory = tmp_path / "run"
    write_jsonl(directory / "hf.jsonl", make_documents(20))
    for output_name in ("metrics.jsonl", "hf/config.json"):
        write_jsonl(directory / output_name, ["1"], field="step")
    summary = prepare_corpus(make_tiny_config(directory, out=directory)).summarize()
    assert summary["documents"] == 20


def test_validation_text_may_change_on_resume_but_not_to_training_text(tmp_path, corpus, capsys):
    eval_path = write_jsonl(tmp_path / "valid.jsonl", make_documents(5, seed=1))
    config = make_tiny_config(corpus, f"data.eval={eval_path}")
    original = prepare_corpus(config)
    record = original.to_record()
    write_jsonl(eval_path, make_documents(7, seed=2))
    assert reopen_corpus(config, original.tokenizer, record).eval.store.document_count == 7
    assert "new or changed" in capsys.readouterr().err
    eval_path.unlink()
    assert reopen_corpus(config, original.tokenizer, record).eval.store.document_count == 5
    with pytest.raises(UserError, match="trains on it"):
        reopen_corpus(make_tiny_config(corpus, f"data.eval={corpus}"), original.tokenizer, record)
