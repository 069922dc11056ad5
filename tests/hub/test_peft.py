"""Round trips through peft for adapters of MoE, hybrid and multimodal models."""

import dataclasses
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers

from jaxllm import export
from jaxllm.config.lora import LoraConfig
from jaxllm.hub.load import Adapter, open_model
from jaxllm.model.spec import ModelSpec
from tests.hub.support import make_hf_model
from tests.support import make_random_weights

TOKENS = torch.tensor(np.random.default_rng(0).integers(10, 300, (1, 20)))
VISION_CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}


def export_random_adapter(directory, **lora_settings):
    """Exports a random adapter for `directory/base` to `directory/adapter`.

    Returns:
        The model as peft loads it, and the adapter's parameters.
    """
    base = open_model(directory / "base")
    lora = LoraConfig(rank=2, alpha=2, **lora_settings)
    weights = make_random_weights(ModelSpec(base.config, lora=lora))
    adapter_params = {name: weight for name, weight in weights.items() if ".lora_" in name}

    def read(requested):
        base_structs = {name: requested[name] for name in requested if name not in adapter_params}
        return adapter_params | base.read(base_structs)

    adapter = Adapter(lora, str(directory / "base"), read)
    adapted = dataclasses.replace(base, read=read, adapter=adapter)
    export(adapted, directory / "adapter", format="peft")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        peft_model = peft.AutoPeftModelForCausalLM.from_pretrained(directory / "adapter")
    return peft_model, adapter_params


def assert_round_trip_matches_peft(directory, **lora_settings):
    peft_model, adapter_params = export_random_adapter(directory, **lora_settings)
    reopened = open_model(directory / "adapter")
    specs = ModelSpec(reopened.config, lora=reopened.adapter.lora).param_specs
    assert adapter_params.keys() == {name for name in specs if specs[name].role == "adapter"}
    export(reopened, directory / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(directory / "merged")
    torch.testing.assert_close(
        merged(TOKENS).logits, peft_model(input_ids=TOKENS).logits, atol=1e-4, rtol=0
    )


def test_an_adapter_of_a_text_model_loads_into_its_multimodal_parent(tmp_path):
    text_model = make_hf_model(tmp_path / "base", "gemma3_text")
    config = transformers.Gemma3Config(text_config=text_model.config, vision_config=VISION_CONFIG)
    multimodal_model = transformers.Gemma3ForConditionalGeneration(config)
    multimodal_model.model.language_model.load_state_dict(text_model.model.state_dict())
    multimodal_model.save_pretrained(tmp_path / "base")
    assert_round_trip_matches_peft(tmp_path, targets="q")


def test_an_adapter_of_a_hybrid_model_survives_a_round_trip(tmp_path):
    make_hf_model(tmp_path / "base", "qwen3_5_text")
    assert_round_trip_matches_peft(tmp_path, targets="q")


@pytest.mark.parametrize(("targets", "expected_dropout"), [("q,down", 0), ("q", 0.1)])
def test_dropout_is_exported_only_without_adapted_experts(tmp_path, targets, expected_dropout):
    make_hf_model(tmp_path / "base", "qwen3_moe")
    peft_model, _ = export_random_adapter(tmp_path, targets=targets, dropout=0.1)
    assert peft_model.peft_config["default"].lora_dropout == expected_dropout
