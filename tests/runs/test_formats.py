"""Runs that earlier releases stored. The archives are never regenerated."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm import Config, Trainer, UserError, export
from jaxllm.text.records import documents
from tests.support import make_documents, read_metrics

# Each archive contains a run's training text, its checkpoint of step 3, the export of that
# checkpoint, and the metrics of all 6 steps.
ARCHIVES = sorted(Path(__file__).parent.glob("format-*.tar.xz"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_stored_run_exports_and_resumes_with_the_same_results(archive, tmp_path, monkeypatch):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    actual = load_file(export("run", "hf") / "model.safetensors")
    expected = load_file("step-3.safetensors")
    assert actual.keys() == expected.keys()
    # The rounding errors of merging an adapter depend on the processor.
    tolerance = 1e-7 if "lora" in archive.name else 0
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance)

    stored_records = read_metrics(tmp_path / "run")
    Trainer(Config.load("run/config.yaml")).train()
    for record, stored in zip(read_metrics(tmp_path / "run"), stored_records, strict=True):
        assert {key: record[key] for key in stored} == pytest.approx(stored, rel=1e-4)


def get_batch_tokens(trainer):
    return trainer.batch(2)["tokens"].tolist()


@pytest.mark.slow
def test_a_run_from_an_older_reader_resumes_from_its_token_store_or_else_branches(
    tmp_path, monkeypatch
):
    data_path = tmp_path / "a.jsonl"
    run_path = tmp_path / "run"
    cache_path = tmp_path / "cache"
    records = [{"text": f"{text}.<|endoftext|>{text}!"} for text in make_documents(60)]
    data_path.write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = (
        "model={hidden_size: 32, num_layers: 1, num_heads: 2}",
        "tokenizer.kind=byte",
        "data.seq_len=32",
        f"data.train={data_path}",
        f"data.cache={cache_path}",
        "train={steps: 2, sample_prompts: []}",
    )
    with monkeypatch.context() as patch:
        patch.setattr(documents, "_VERSION", 1)
        patch.setattr(documents, "_SEPARATOR", re.compile("never matches"))
        old_trainer = Trainer(Config.load(None, *settings, out=run_path))
        old_trainer.train()
    old_tokens = get_batch_tokens(old_trainer)
    new_trainer = Trainer(Config.load(None, *settings, out=tmp_path / "new"))
    assert get_batch_tokens(new_trainer) != old_tokens
    assert get_batch_tokens(Trainer(Config.load(run_path / "config.yaml"))) == old_tokens

    shutil.rmtree(cache_path)
    message = f"store is gone.*reads .*a.jsonl differently.*resume_from={run_path}"
    with pytest.raises(UserError, match=message):
        Trainer(Config.load(run_path / "config.yaml")).train()
    config = Config.load(None, "train.steps=3", resume_from=run_path, out=tmp_path / "branch")
    Trainer(config).train()
    assert read_metrics(tmp_path / "branch")[-1]["step"] == 3
