"""Frozen weights: their dtypes and quantization, and their single copy in a run directory."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from bitsandbytes import functional as bnb
from safetensors.numpy import load_file

from jaxllm import Config, Trainer, TrainingError, UserError, export
from jaxllm.config import MeshConfig, ModelConfig
from jaxllm.config.lora import LoraConfig
from jaxllm.hub.export import choose_export_dtype
from jaxllm.hub.load import open_model
from jaxllm.model.execution import Execution
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel.mesh import make_mesh
from jaxllm.runs import arrays, saver
from tests.hub.support import make_hf_model
from tests.support import make_documents, make_random_weights, read_metrics
from tests.train.test_lora import (
    IDS,
    POSITIONS,
    SEGMENTS,
    compute_torch_logits,
    compute_trainer_logits,
)

RECORDS = [{"text": text} for text in make_documents(8)]


def make_lora_trainer(directory, *settings, init="base", out="run"):
    config = Config.load(
        None,
        "lora.rank=2",
        "train={steps: 2, batch_size: 2}",
        "data={seq_len: 16, eval_fraction: 0}",
        "optimizer.lr=0.03",
        *settings,
        init=directory / init,
        out=directory / out,
    )
    return Trainer(config, RECORDS)


def make_peft_model(directory, family="llama", **lora_options):
    """Returns a random peft model, which is saved in `base` and `adapter` under `directory`."""
    base_model = make_hf_model(directory / "base", family)
    model = peft.get_peft_model(base_model, peft.LoraConfig(r=2, lora_alpha=3, **lora_options))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.2)
    model.peft_config["default"].base_model_name_or_path = str(directory / "base")
    model.save_pretrained(directory / "adapter")
    return model


@pytest.mark.slow
def test_frozen_weights_keep_their_dtype_are_saved_once_and_do_not_depend_on_init(
    tmp_path, monkeypatch
):
    make_hf_model(tmp_path / "base", dtype=torch.bfloat16)
    base_model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", dtype=torch.float32
    )
    trainer = make_lora_trainer(tmp_path, "checkpoint.every=1", out="uninterrupted")
    base_logits = compute_torch_logits(base_model)
    np.testing.assert_allclose(compute_trainer_logits(trainer), base_logits, atol=1e-4)
    frozen_matrix_dtypes = {
        weight.dtype.name
        for name, weight in trainer._get_params().items()
        if weight.ndim == 2 and "lora" not in name
    }
    assert frozen_matrix_dtypes == {"bfloat16"}
    trainer.train()
    checkpoints = tmp_path / "uninterrupted/checkpoints"
    stored_names = set(arrays.read_array_metadata(checkpoints / "2/arrays", "weights"))
    assert stored_names == set(trainer.engine.step.spec.trainable_specs)
    readable_names = trainer.run.open_checkpoint().read_shapes("weights").keys()
    assert {"embedding", "layers.0.mlp.up.lora_a"} <= readable_names

    # A failed run that saved only its frozen weights must not affect a run with different ones.
    other_model = make_hf_model(tmp_path / "other", dtype=torch.bfloat16)
    other_model.lm_head.weight.neg_()
    other_model.save_pretrained(tmp_path / "other")
    with monkeypatch.context() as patch, pytest.raises(TrainingError):
        patch.setattr(saver, "begin_saving", None)
        make_lora_trainer(tmp_path, "checkpoint.every=1", init="other").train()
    make_lora_trainer(tmp_path, "checkpoint.every=1").train()

    shutil.rmtree(tmp_path / "base")
    shutil.rmtree(tmp_path / "run/checkpoints/2")
    frozen_manifest = tmp_path / "run/checkpoints/frozen/manifest.json"
    modification_time = frozen_manifest.stat().st_mtime_ns
    Trainer(Config.load(tmp_path / "run/config.yaml")).train()
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "uninterrupted")
    assert frozen_manifest.stat().st_mtime_ns == modification_time

    # The copy's sibling directory holds the frozen weights of another run.
    checkpoint_copy = shutil.copytree(checkpoints / "2", tmp_path / "run/checkpoints/9")
    with pytest.raises(UserError, match="lacks its frozen weights"):
        open_model(checkpoint_copy)
    shutil.copytree(checkpoints / "frozen", checkpoint_copy / "frozen")
    actual = load_file(export(checkpoint_copy, tmp_path / "hf") / "model.safetensors")
    expected = load_file(tmp_path / "uninterrupted/hf/model.safetensors")
    np.testing.assert_equal(actual, expected)

    files = [path for path in (checkpoint_copy / "frozen/arrays").rglob("*") if path.is_file()]
    largest_file = max(files, key=lambda path: path.stat().st_size)
    largest_file.write_bytes(largest_file.read_bytes()[:-1] + b"?")
    with pytest.raises(UserError, match=r"frozen is corrupt"):
        open_model(checkpoint_copy)


@pytest.mark.slow
def test_nf4_matches_bitsandbytes_and_its_exports_match_the_trained_model(tmp_path, use_devices):
    use_devices(2)
    base_model = make_hf_model(tmp_path / "base")
    for layer in base_model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            codes, quant_state = bnb.quantize_4bit(layer.weight, blocksize=64, quant_type="nf4")
            layer.weight.copy_(bnb.dequantize_4bit(codes, quant_state))
    base_logits = compute_torch_logits(base_model)
    trainer = make_lora_trainer(
        tmp_path, "lora={quantize: nf4, dropout: 0.1}", "train.scan_layers=true", "train.remat=full"
    )
    np.testing.assert_allclose(compute_trainer_logits(trainer), base_logits, atol=1e-4)

    trainer.train()
    logits = compute_trainer_logits(trainer)
    assert np.abs(logits - base_logits).max() > 0.1
    merged_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf")
    np.testing.assert_allclose(compute_torch_logits(merged_model), logits, atol=1e-4)
    adapter_directory = trainer.export(tmp_path / "adapter", format="peft")
    peft_model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter_directory)
    np.testing.assert_allclose(compute_torch_logits(peft_model), logits, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "lora_options"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj"], "use_rslora": True}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_a_peft_adapter_can_be_trained_further_and_merged(tmp_path, family, lora_options):
    expected_logits = compute_torch_logits(make_peft_model(tmp_path, family, **lora_options))
    trainer = make_lora_trainer(tmp_path, init="adapter")
    np.testing.assert_allclose(compute_trainer_logits(trainer), expected_logits, atol=1e-4)
    assert trainer.setup.base_model == str(tmp_path / "base")
    trainable_params = trainer.engine.step.get_trainable_params(trainer._get_params())
    assert all(weight.any() for weight in trainable_params.values())

    merged_directory = export(tmp_path / "adapter", tmp_path / "merged")
    merged_model = transformers.AutoModelForCausalLM.from_pretrained(merged_directory)
    np.testing.assert_allclose(compute_torch_logits(merged_model), expected_logits, atol=1e-4)
    with pytest.raises(UserError, match=r"lora\.rank is 2, not 4"):
        make_lora_trainer(tmp_path, "lora.rank=4", init="adapter").batch(1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora"),
        ({"r": 3}, "should be"),
    ],
)
def test_an_unsupported_or_inconsistent_adapter_is_rejected(tmp_path, overrides, message):
    make_peft_model(tmp_path)
    config_path = tmp_path / "adapter/adapter_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    with pytest.raises(UserError, match=message):
        open_model(tmp_path / "adapter")


def test_a_merged_export_is_bfloat16_only_if_rounding_preserves_the_adapter(tmp_path):
    model = make_peft_model(tmp_path)
    assert choose_export_dtype(open_model(tmp_path / "adapter"), "bfloat16") == "bfloat16"
    assert choose_export_dtype(open_model(tmp_path / "adapter"), "float32") == "float32"
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data *= 1e-2
    model.save_pretrained(tmp_path / "small_adapter")
    assert choose_export_dtype(open_model(tmp_path / "small_adapter"), "bfloat16") == "float32"


def test_lora_dropout_applies_only_to_the_adapters_and_only_in_training():
    config = ModelConfig(vocab_size=288, hidden_size=16, num_layers=1, num_heads=2)
    model_spec = ModelSpec(config, Execution(), LoraConfig(rank=2, dropout=0.5))

    @jax.jit
    def measure_dropout_effect(params):
        model = model_spec.build(params)
        training_output = model(IDS, SEGMENTS, POSITIONS, jax.random.key(0))
        evaluation_output = model(IDS, SEGMENTS, POSITIONS)
        return abs(training_output - evaluation_output).max()

    with jax.set_mesh(make_mesh(MeshConfig())):
        params = make_random_weights(model_spec)
        assert measure_dropout_effect(params) > 0.01
        zero_adapters = {
            name: np.zeros_like(weight) for name, weight in params.items() if "lora_b" in name
        }
        assert measure_dropout_effect(params | zero_adapters) < 1e-5
