"""LoRA training and its exports, compared with peft and transformers."""

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import jaxllm
from jaxllm import Config, Trainer, UserError
from tests.chats import get_published_template, make_chats
from tests.hub.support import make_hf_model

IDS = np.random.default_rng(0).integers(5, 280, (2, 24))
SEGMENTS = np.ones_like(IDS)
POSITIONS = np.indices(IDS.shape)[1]


def compute_trainer_logits(trainer):
    """Runs the trainer's model on `IDS`, without merging its adapters."""
    with jax.set_mesh(trainer.engine.mesh):
        model = trainer.engine.step.spec.build(trainer._get_params())

        @jax.jit
        def compute_logits(ids, segments):
            return model.logits(model(ids, segments, POSITIONS))

        return np.asarray(compute_logits(IDS, SEGMENTS))


def compute_torch_logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(IDS)).logits.numpy()


@pytest.mark.parametrize(
    ("family", "device_count", "settings", "new_token_count"),
    [
        (
            "llama",
            4,
            ["mesh.tensor=2", "train.scan_layers=true", "objective=sft", "lora.embeddings=false"],
            0,
        ),
        ("gpt2", 1, ["lora.targets=q_proj,v,down", "data.text_field=text", "data.seq_len=32"], 0),
        ("qwen2", 1, ["objective=sft", "data.chat_template={}/llama.jinja"], 3),  # tied embeddings
    ],
)
def test_the_peft_adapter_and_the_merged_export_match_the_trained_model(
    tmp_path, use_devices, family, device_count, settings, new_token_count
):
    use_devices(device_count)
    base_model = make_hf_model(tmp_path / "base", family)
    (tmp_path / "llama.jinja").write_text(get_published_template("llama3"))
    config = Config.load(
        None,
        "lora={rank: 3, alpha: 5}",
        "train={steps: 3, batch_size: 2}",
        "optimizer.lr=0.03",
        "data.eval_fraction=0",
        *(setting.format(tmp_path) for setting in settings),
        init=tmp_path / "base",
        out=tmp_path / "run",
    )
    records = [record | {"text": str(record)} for record in make_chats(8, words=(1, 3))]
    trainer = Trainer(config, records)
    trainer.train()
    logits = compute_trainer_logits(trainer)
    base_logits = compute_torch_logits(base_model)
    assert np.abs(logits[..., :280] - base_logits[..., :280]).max() > 0.1

    adapter_directory = trainer.export(tmp_path / "adapter", format="peft")
    peft_model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter_directory)
    np.testing.assert_allclose(compute_torch_logits(peft_model), logits, atol=1e-4)
    merged_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf")
    np.testing.assert_allclose(compute_torch_logits(merged_model), logits, atol=1e-4)
    assert merged_model.config.vocab_size == base_model.config.vocab_size + new_token_count

    # Only the adapters, and embedding matrices with new tokens, have optimizer state.
    expected_names = {"lora_a", "lora_b"}
    if new_token_count:
        expected_names.add("embedding")
    first_moments = trainer.engine.abstract_state.optimizer["adam"].mu
    assert {name.rpartition(".")[2] for name in first_moments} == expected_names


def test_an_adapter_names_its_base_model_regardless_of_the_working_directory(tmp_path, monkeypatch):
    make_hf_model(tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    settings = ["objective=sft", "lora.rank=2", "train.steps=1", "data.eval_fraction=0"]
    Trainer(Config.load(None, *settings, "init=base", "out=run"), make_chats(4)).train()
    (tmp_path / "other/base").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "other")
    adapter_directory = jaxllm.export(tmp_path / "run", "adapter", format="peft")
    peft_config = peft.PeftConfig.from_pretrained(adapter_directory)
    assert peft_config.base_model_name_or_path == str(tmp_path / "base")


def test_lora_starts_from_the_base_model_and_only_a_lora_run_exports_an_adapter(tmp_path):
    base_model = make_hf_model(tmp_path / "base")
    config = Config.load(None, "objective=sft", "lora.rank=2", init=tmp_path / "base")
    trainer = Trainer(config, make_chats(4))
    expected_logits = compute_torch_logits(base_model)
    np.testing.assert_allclose(compute_trainer_logits(trainer), expected_logits, atol=1e-4)
    assert trainer.setup.config.optimizer.lr == 1e-4
    assert trainer.setup.config.lora.embeddings  # because the base model has no chat template
    with pytest.raises(UserError, match=r"lora\.rank"):
        jaxllm.export(tmp_path / "base", tmp_path / "adapter", format="peft")
