import json
from collections import Counter

import numpy as np
import pyarrow
import pytest
import transformers
from pyarrow import parquet

from jaxllm import Trainer, UserError
from jaxllm.config import DataConfig, TokenizerConfig
from jaxllm.data.prepare.corpus import prepare_corpus
from jaxllm.text.files.listing import find_files
from jaxllm.text.records.text_sample import sample_text
from jaxllm.text.tokenizer.pretrained import load_tokenizer
from jaxllm.text.tokenizer.tokenizer_stats import (
    TokenizerStats,
    iter_token_segments,
    measure_tokenizer,
)
from jaxllm.text.tokenizer.training import train_tokenizer
from tests.support import HARD_TEXTS, make_documents, make_tiny_config, run_cli, write_jsonl


def train_on_texts(tmp_path, texts, **settings):
    files = find_files([str(write_jsonl(tmp_path / "text.jsonl", texts))], Counter())
    return train_tokenizer([files], TokenizerConfig(**settings), DataConfig())


def list_tokens(tokenizer, text):
    return [tokenizer.decode([token], keep_special=True) for token in tokenizer.encode(text)]


@pytest.mark.parametrize("kind", ["byte", "char", "word"])
def test_in_vocabulary_text_round_trips_and_its_bytes_are_counted(tmp_path, kind):
    texts = [*HARD_TEXTS, "▁ <0x41> <|unk|> '<|endoftext|>'"]
    tokenizer = train_on_texts(tmp_path, texts * 2, kind=kind)
    for text in texts:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        inputs = np.array([tokenizer.bos_id, *ids[:-1]])
        assert tokenizer.count_bytes(inputs, np.array(ids)) == len(text.encode())
        assert kind == "word" or len(ids) == len(text.encode() if kind == "byte" else text)
        assert "".join(segment for segment, _ in iter_token_segments(tokenizer, text)) == text


def test_rare_words_are_unknown_and_are_measured(tmp_path):
    tokenizer = train_on_texts(tmp_path, ["the cat, 天下", "the cat, 天下 once"], kind="word")
    expected_tokens = ["the", " cat", "<|unk|>", ",", "下", "<|unk|>"]
    assert list_tokens(tokenizer, "the cat once,下天") == expected_tokens
    assert measure_tokenizer(tokenizer, ["the cat once cat"]) == TokenizerStats(
        vocab_size=11,
        bytes=16,
        tokens=4,
        bytes_per_token=4.0,
        unknown_rate=0.25,
        vocabulary_used=3 / 11,
        round_trip=False,
    )


def test_a_special_token_that_is_an_ordinary_word_is_rejected(tmp_path):
    with pytest.raises(UserError, match="'user' could be a token of ordinary text"):
        train_on_texts(tmp_path, ["user user"], special_tokens=["user"])


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("byte", marks=pytest.mark.slow),
        pytest.param("char", marks=pytest.mark.slow),
        "word",
    ],
)
def test_each_kind_trains_a_model_that_transformers_loads(tmp_path, corpus, kind):
    trainer = Trainer(
        make_tiny_config(corpus, f"tokenizer.kind={kind}", "train.steps=2", out=tmp_path / "run")
    )
    trainer.train()
    tokenizer = trainer.setup.corpus.tokenizer
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    text = "the cat sat on 天下 zebras"
    assert exported(text).input_ids == [tokenizer.bos_id, *tokenizer.encode(text)]
    assert load_tokenizer(str(tmp_path / "run")).fingerprint == tokenizer.fingerprint
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf")
    assert model(**exported(text, return_tensors="pt")).logits.shape[-1] == tokenizer.vocab_size


def test_a_tokenizer_that_does_not_suit_the_corpus_logs_a_warning(tmp_path, capsys):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghij"), 6)) for _ in range(600)]
    english = [" ".join(rng.choice(words, 100)) for _ in range(50)]
    for kind, expected_warning in {
        "bpe": "1.00 bytes a token",
        "word": "does not know 100.0%",
    }.items():
        train_on_texts(tmp_path, english, kind=kind, vocab_size=1500).save(tmp_path / kind)
        for texts in (english, ["学而时习之"] * 9):
            capsys.readouterr()
            path = write_jsonl(tmp_path / "a.jsonl", texts)
            prepare_corpus(make_tiny_config(path, f"tokenizer.path={tmp_path / kind}"))
            stderr = capsys.readouterr().err
            if texts is english:
                assert "warning" not in stderr
            else:
                assert expected_warning in stderr


def test_the_cli_trains_a_tokenizer_and_reports_its_statistics(tmp_path):
    text = "".join(make_documents(9)) + "\x1b[2J[bold]"
    data = tmp_path / "a.txt"
    data.write_text(text, encoding="gb18030")
    encoding = ("--set", "data.encoding=gb18030")
    out = tmp_path / "char"
    run_cli("tokenizer", "train", data, "--out", out, "--kind", "char", *encoding)
    assert "already holds" in run_cli("tokenizer", "train", data, "--out", out, status=2).stderr
    result = run_cli("tokenizer", "stats", out, "--data", data, "--json", *encoding)
    stats = json.loads(result.stdout)[str(out)]
    assert stats["vocab_size"] == len(set(text)) + 6
    assert stats["tokens"] == len(text)
    assert stats["bytes"] == len(text.encode())
    data.write_text("a\x1b[2J")
    assert "a|\\x1b|[|2|J|" in run_cli("tokenizer", "stats", out, "--data", data).stdout


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "parquet"])
def test_a_file_larger_than_the_read_budget_is_sampled_throughout(tmp_path, suffix):
    rng = np.random.default_rng(0)
    path = tmp_path / f"a.{suffix}"
    texts = [f"<{index // 2500}> 学 {rng.bytes(100).hex()}" for index in range(10_000)]
    if suffix == "parquet":
        parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=500)
    else:
        write_jsonl(path, texts)
    sample = "".join(
        sample_text(find_files([str(path)], Counter()), DataConfig(), 200_000, read_factor=2)
    )
    assert all(sample.count(f"<{quarter}>") > 100 for quarter in range(4))
