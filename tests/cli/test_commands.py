import json

import pytest

from jaxllm.text.tokenizer.tokenizer import Tokenizer
from tests.support import TINY, make_documents, run_cli, write_jsonl


@pytest.mark.slow
def test_prepare_show_train_and_export_use_the_same_tokens(tmp_path):
    texts = make_documents(30)
    corpus = write_jsonl(tmp_path / "a.jsonl", [*texts, ""])
    settings = (
        *TINY,
        f"data.train={corpus}",
        "data.shuffle=false",
        "data.eval_fraction=0",
        f"out={tmp_path / 'run'}",
    )
    summary = json.loads(run_cli("data", "prepare", *settings, "--json").stdout)
    batch = json.loads(run_cli("data", "show", *settings, "--step", 1, "--json").stdout)
    training = run_cli("train", *settings, "train.epochs=1", "--json")
    run_cli("export", tmp_path / "run", tmp_path / "model", "--dtype", "bfloat16")

    tokenizer = Tokenizer.open(tmp_path / "model")
    expected_ids = []
    for text in texts:
        expected_ids += [*tokenizer.encode(text), tokenizer.eos_id]
    assert summary["documents"] == 30
    assert summary["tokens"] == len(expected_ids)
    assert summary["skipped"] == {"empty": 1}
    assert [token for sequence in batch["targets"] for token in sequence] == expected_ids[:128]
    assert json.loads(training.stdout)["tokens"] == len(expected_ids)
    assert "Training a tokenizer" not in training.stderr
    assert "\x1b" not in training.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data", "prepare", "data.train=missing.txt"], "No file found at missing.txt"),
        (["train", "10x"], "neither a YAML file nor a recipe"),
        (["train", "data.train=a.txt"], "Set out"),
    ],
)
def test_a_user_error_exits_with_status_2_and_one_line(arguments, message):
    process = run_cli(*arguments, status=2)
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1
    assert process.stdout == ""
