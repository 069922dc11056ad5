"""An objective and a family each take one new file, and no change elsewhere."""

from unittest import mock

import pytest
import torch
import transformers

import jaxllm
from jaxllm import tasks
from jaxllm.model.families import register_family
from jaxllm.model.family import REGISTRY
from tests.support import make_tiny_config
from tests.toys.families.toy import FAMILY
from tests.toys.tasks.toy import Echo


@pytest.fixture
def toy_objective(monkeypatch):
    monkeypatch.setattr(tasks, "_OBJECTIVES", tasks.get_objectives())
    jaxllm.register_objective("toy", Echo)


@pytest.fixture
def toy_family():
    with mock.patch.dict(REGISTRY):
        register_family("toy", FAMILY)
        yield


def test_a_new_objective_trains_and_predicts(corpus, tmp_path, toy_objective):
    config = make_tiny_config(
        corpus, "objective=toy", "train.steps=60", "optimizer.lr=0.02", out=tmp_path
    )
    trainer = jaxllm.Trainer(config)
    final_metrics = trainer.train()
    assert final_metrics["eval_loss"] < 0.1
    assert final_metrics["echoed"] == 1
    assert trainer.predict(["the cat"], max_tokens=3)[0]["text"] == "catcatcat"


def test_a_new_family_trains_samples_and_exports(corpus, tmp_path, toy_family):
    config = make_tiny_config(
        corpus,
        "model={family: toy, num_layers: 4, sliding_window: 3}",
        "train={steps: 20, scan_layers: true}",
        "optimizer.lr=0.02",
        out=tmp_path,
    )
    trainer = jaxllm.Trainer(config)
    trainer.train()
    layer_types = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]
    reference = transformers.MinistralForCausalLM.from_pretrained(
        tmp_path / "hf", layer_types=layer_types
    )
    model = jaxllm.load(tmp_path / "hf")
    (completion,) = model.complete(["the cat"], max_tokens=20, temperature=0)
    prompt = model.prompter.encode("the cat")
    logits = reference(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
    expected_logprobs = logits.log_softmax(-1).max(-1).values.tolist()
    assert completion.logprobs == pytest.approx(expected_logprobs, abs=1e-5)
    # The trainer samples through the scanned layers, and the export through unrolled ones.
    assert trainer.predict(["the cat"], max_tokens=20)[0]["text"] == completion.text
