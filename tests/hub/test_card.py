"""A model card reveals none of the user's paths, function names or dataset names."""

from types import SimpleNamespace

import peft
import pytest

from jaxllm import Config
from jaxllm.hub import card
from jaxllm.runs.run_directory import RunDirectory
from tests.hub.support import make_hf_model


@pytest.mark.parametrize("base_path", ["/home/me/jaxllm/runs/secret/hf", "jaxllm/secret"])
def test_the_path_that_peft_wrote_into_a_card_is_not_inherited(tmp_path, base_path):
    model = make_hf_model(tmp_path / "base")
    model.name_or_path = base_path
    model.config.name_or_path = base_path
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    adapted.create_or_update_model_card(tmp_path)
    assert f"base_model: {base_path}" in (tmp_path / "README.md").read_text()
    assert card._read_inherited_metadata(str(tmp_path)) == {}


def test_results_omit_metrics_named_after_functions_or_datasets(tmp_path, monkeypatch):
    public = {"loss": 0.5, "reward": 1.5, "eval_reward": 2.5, "eval_loss": -2.5}
    private = {"reward_secret": 1.0, "eval_reward_secret": 1.0, "eval_patients_loss": 1.0}
    record = {"step": 1} | public | private
    monkeypatch.setattr(RunDirectory, "read_metrics", lambda self: [record])
    config = Config(data={"eval_sets": {"patients": "a.jsonl"}})
    progress = {"step": 1, "tokens": 9}
    checkpoint = SimpleNamespace(
        config=config, progress=progress, step=1, directory=tmp_path / "checkpoints/1"
    )
    assert card._collect_results(checkpoint).keys() == {*public, *progress}
