"""Compares each family with transformers and peft, with every weight random."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jaxllm import UserError, export
from jaxllm.config import MeshConfig, ModelConfig
from jaxllm.config.lora import LoraConfig
from jaxllm.hub.families import from_hf_config, map_hf_tensors, to_hf_config, to_stored_layout
from jaxllm.hub.load import open_model
from jaxllm.hub.peft import write_adapter
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.sampler import sample
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.kernels.cross_entropy import compute_linear_cross_entropy
from jaxllm.model.execution import Execution
from jaxllm.model.families import get_family_by_name, is_hybrid
from jaxllm.model.spec import ModelSpec
from jaxllm.model.stacking import unstack_layers
from jaxllm.parallel.mesh import make_mesh
from tests.hub.support import NEWER, make_hf_model
from tests.hub.test_export import make_random_model
from tests.support import HARD_TEXTS, make_random_weights

SEQ_LEN = 120
TOKENS = np.random.default_rng(0).integers(0, 300, (1, SEQ_LEN))
# The second document starts inside a chunk of the delta rule. Only the first is long for LongRoPE.
BOUNDARY = 94
SEGMENTS = np.where(np.arange(SEQ_LEN) < BOUNDARY, 1, 2)[None]
POSITIONS = np.r_[:BOUNDARY, : SEQ_LEN - BOUNDARY][None]
UNMARKED_FAMILIES = ("gemma2", "qwen3_5_moe_text")


def mark_families(mark):
    return [pytest.param(name, marks=() if name in UNMARKED_FAMILIES else mark) for name in NEWER]


def compute_logits_by_document(reference):
    documents = np.split(TOKENS, [BOUNDARY], axis=1)
    return torch.cat([reference(torch.tensor(document)).logits for document in documents], dim=1)


@pytest.mark.parametrize("family", mark_families(pytest.mark.slow))
def test_packed_documents_get_the_logits_and_gradients_of_transformers(tmp_path, family):
    reference = make_hf_model(tmp_path, family).requires_grad_(True)
    expected_logits = compute_logits_by_document(reference)
    targets = np.roll(TOKENS, -1)
    torch.nn.functional.cross_entropy(expected_logits[0], torch.tensor(targets[0])).backward()
    saved = open_model(tmp_path)
    spec = ModelSpec(saved.config, Execution(scan=True))

    def compute_loss(params, tokens):
        model = spec.build(params)
        hidden = model(tokens, SEGMENTS, POSITIONS)
        total = compute_linear_cross_entropy(
            hidden, model.output_matrix, targets, jnp.ones((1, SEQ_LEN)), 1 << 20
        )
        return total / SEQ_LEN, model.logits(hidden)

    compute_gradients = jax.jit(jax.grad(compute_loss, has_aux=True))
    params = saved.load_weights(spec, make_mesh(MeshConfig()))
    gradients, logits = compute_gradients(params, TOKENS)
    np.testing.assert_allclose(logits, expected_logits.detach(), atol=1e-4, rtol=0)

    gradients = jax.device_get(unstack_layers(gradients))
    param_specs = ModelSpec(saved.config).param_specs
    names_by_hf_name = map_hf_tensors(saved.config, param_specs)
    for hf_name, weight in reference.named_parameters():
        names = names_by_hf_name[hf_name]
        fused = np.concatenate([gradients[name] for name in names], -1)
        actual = to_stored_layout(saved.config, [param_specs[name] for name in names], fused)
        tolerance = 1e-4 * min(weight.grad.abs().max(), 1)
        np.testing.assert_allclose(actual, weight.grad, atol=tolerance, rtol=1e-5, err_msg=hf_name)

    _, changed_logits = compute_gradients(params, np.where(SEGMENTS == 1, TOKENS[:, ::-1], TOKENS))
    # The first document determines which tile of an expert a token is in, and tiles round
    # differently.
    rounding_tolerance = 1e-5 if saved.config.num_experts else 0
    np.testing.assert_allclose(
        changed_logits[:, BOUNDARY:], logits[:, BOUNDARY:], atol=rounding_tolerance, rtol=0
    )


@pytest.mark.parametrize("family", NEWER)
def test_an_export_holds_the_tensors_and_the_model_that_were_imported(tmp_path, family):
    expected_logits = make_hf_model(tmp_path / "in", family)(torch.tensor(TOKENS)).logits
    export(tmp_path / "in", tmp_path / "out")
    expected_tensors = load_file(tmp_path / "in/model.safetensors")
    actual_tensors = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(actual_tensors, expected_tensors, atol=0, rtol=0)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    actual_logits = reloaded(torch.tensor(TOKENS)).logits
    torch.testing.assert_close(actual_logits, expected_logits, atol=1e-6, rtol=0)

    saved = open_model(tmp_path / "out")
    assert to_hf_config(saved.config, 160) == to_hf_config(open_model(tmp_path / "in").config, 160)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tmp_path / "out", split_special_tokens=True
    )
    text = " ".join([*HARD_TEXTS, "कि q̣̇"])
    assert tokenizer(text, add_special_tokens=False).input_ids == saved.tokenizer.encode(text)


@pytest.mark.slow
@pytest.mark.parametrize("family", mark_families(pytest.mark.thorough))
def test_greedy_tokens_match_transformers(tmp_path, family):
    reference = make_hf_model(tmp_path, family)
    prompts = [TOKENS[0, :85].tolist(), TOKENS[0, 85:90].tolist()]
    model = DeviceModel.from_saved(open_model(tmp_path))
    samples = sample(model, prompts, 64, SamplingParams(temperature=0))
    for prompt, actual in zip(prompts, samples, strict=True):
        logits = reference(torch.tensor([prompt + actual.tokens])).logits[0, len(prompt) - 1 : -1]
        assert len(actual.tokens) == 64
        assert actual.tokens == logits.argmax(-1).tolist()
        expected_logprobs = logits.log_softmax(-1).max(-1).values.tolist()
        assert actual.logprobs == pytest.approx(expected_logprobs, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", mark_families(pytest.mark.thorough))
def test_a_model_from_scratch_and_its_adapter_give_the_same_logits_in_peft(tmp_path, family):
    expert_count = 3 if "num_experts_per_tok" in NEWER[family] else None
    saved = make_random_model(family=family, num_layers=4, num_experts=expert_count)
    export(saved, tmp_path / "base")
    spec = ModelSpec(saved.config, lora=LoraConfig(rank=3, alpha=1.5))
    params = make_random_weights(spec, 1) | saved.read(ModelSpec(saved.config).param_specs)
    adapted = dataclasses.replace(
        saved,
        read=lambda names: {name: params[name] for name in names},
        adapter=saved.adapter._replace(lora=spec.lora),
    )
    write_adapter(adapted, tmp_path, np.float32, str(tmp_path / "base"))
    base_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    expected = compute_logits_by_document(peft.PeftModel.from_pretrained(base_model, tmp_path))

    @jax.jit
    def compute_logits(params):
        model = spec.build(params)
        return model.logits(model(TOKENS, SEGMENTS, POSITIONS))

    errors = np.abs(compute_logits(params) - expected.detach().numpy())
    assert errors.mean() < 2e-5
    # For the hybrid, the two agree within 1e-7 in float64, and PyTorch's float32 result differs
    # from that by 2.3e-4.
    assert errors.max() < (5e-4 if is_hybrid(saved.config) else 1e-4)


@pytest.mark.parametrize("family", NEWER)
def test_omitted_config_keys_get_the_defaults_of_transformers(family):
    def round_trip(hf_config):
        config = from_hf_config(hf_config, "model")
        return to_hf_config(config, config.context_length)

    minimal = {
        "model_type": family,
        "vocab_size": 64,
        "hidden_size": 256,
        "num_hidden_layers": 12,
        "num_attention_heads": 32,
        "intermediate_size": 64,
    }
    complete_json = transformers.AutoConfig.for_model(**minimal).to_json_string(use_diff=False)
    assert round_trip(minimal) == round_trip(json.loads(complete_json))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_is_extracted_from_a_multimodal_model(tmp_path, capsys, prefix):
    make_hf_model(tmp_path / "in", "gemma3_text")
    config_path = tmp_path / "in/config.json"
    weights_path = tmp_path / "in/model.safetensors"
    text_config = json.loads(config_path.read_text())
    expected = load_file(weights_path)
    config_path.write_text(json.dumps({"model_type": "gemma3", "text_config": text_config}))
    tensors = {name.replace("model.", prefix, 1): tensor for name, tensor in expected.items()}
    tensors["vision_tower.patches.weight"] = torch.ones(3)
    save_file(tensors, weights_path)

    export(tmp_path / "in", tmp_path / "out")
    assert "only the text model is loaded, without vision_tower" in "".join(capsys.readouterr())
    actual = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    exported_config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert type(exported_config) is transformers.Gemma3TextConfig


def test_an_image_token_without_an_embedding_is_dropped(tmp_path):
    vocab_size = make_hf_model(tmp_path, "gemma3_text").config.vocab_size
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    assert open_model(tmp_path).tokenizer.vocab_size == vocab_size == len(tokenizer) - 1


def test_a_setting_of_another_family_is_rejected_with_the_families_that_have_it():
    with pytest.raises(UserError, match=r"llama has no model.logit_cap.*gemma2, gemma3_text"):
        get_family_by_name("llama").validate_config(ModelConfig(logit_cap=30))


def test_mistral_with_windows_on_some_layers_is_ministral_as_in_transformers(tmp_path):
    hf_config = NEWER["ministral"] | {"model_type": "mistral", "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(hf_config))
    expected = transformers.AutoConfig.from_pretrained(tmp_path)
    actual = to_hf_config(from_hf_config(hf_config, "model"), 160)
    assert actual["model_type"] == expected.model_type
    assert actual["layer_types"] == expected.layer_types
