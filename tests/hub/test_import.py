import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jaxllm import Config, UserError, export
from jaxllm.config import MeshConfig
from jaxllm.hub.init import inherit_model_config
from jaxllm.hub.load import from_checkpoint, open_model
from jaxllm.model.execution import Execution
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel.mesh import make_mesh
from jaxllm.runs.checkpoint import Checkpoint, begin_saving
from jaxllm.text.tokenizer.pretrained import load_tokenizer
from tests.hub.support import FAMILIES, LLAMA3, TOKENS, compute_logits, make_hf_model
from tests.support import HARD_TEXTS


def compute_imported_logits(saved, tokens=TOKENS):
    spec = ModelSpec(saved.config, Execution(scan=True))
    return compute_logits(spec, saved.load_weights(spec, make_mesh(MeshConfig())), tokens)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def inherit_from(config, saved):
    return inherit_model_config(
        config, saved.config, saved.context_length, saved.tokenizer.vocab_size
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_an_import_matches_the_logits_of_transformers_and_exports_the_same_tensors(
    tmp_path, family
):
    expected = make_hf_model(tmp_path / "in", family)(torch.tensor(TOKENS)).logits
    actual = compute_imported_logits(open_model(tmp_path / "in"))
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)

    export(tmp_path / "in", tmp_path / "out")
    original_tensors = load_file(tmp_path / "in/model.safetensors")
    exported_tensors = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(exported_tensors, original_tensors, atol=0, rtol=0)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(reloaded(torch.tensor(TOKENS)).logits, expected)
    assert reloaded.config.max_position_embeddings == 160


def test_bfloat16_files_load_as_float32_sharded_over_the_mesh(tmp_path, use_devices):
    hf_model = make_hf_model(tmp_path, dtype=torch.bfloat16, max_shard_size="20kB")
    use_devices(4)
    saved = open_model(tmp_path)
    spec = ModelSpec(saved.config, Execution(scan=True))
    weight = saved.load_weights(spec, make_mesh(MeshConfig()))["stack.mlp.up.weight"]
    assert weight.dtype == np.float32
    assert weight.addressable_shards[0].data.size == weight.size // 4
    np.testing.assert_array_equal(weight[1], hf_model.model.layers[1].mlp.up_proj.weight.float().T)


def test_rope_is_read_in_the_format_of_transformers_4(tmp_path):
    make_hf_model(tmp_path)
    expected = open_model(tmp_path).config
    update_json(
        tmp_path / "config.json",
        rope_parameters=None,
        rope_theta=500,
        rope_scaling={"rope_type": "llama3", **LLAMA3},
    )
    assert open_model(tmp_path).config == expected
    assert (expected.rope_theta, expected.rope_factor) == (500, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "type bert.*SmolLM2"),
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "rope_type=dynamic"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, "layer_types"),
        (
            {"original_max_position_embeddings": 32},
            "two values of original_max_position_embeddings",
        ),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ({"compression_config": {"format": "int-quantized"}}, "compression_config"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        (
            {"rope_parameters": {"full_attention": {"rope_theta": 5}}},
            "separate RoPE parameters for full_attention",
        ),
        ({"num_hidden_layers": 3}, r"model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, r"model.layers.1.input_layernorm.weight is not part"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[80, 48\], not \[64, 48\]"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"rms_norm_eps": "small"}, "norm_eps cannot be"),
    ],
)
def test_unsupported_or_inconsistent_options_are_rejected_by_name(tmp_path, changes, message):
    make_hf_model(tmp_path)
    update_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        open_model(tmp_path)


def test_tied_embeddings_may_be_stored_twice(tmp_path):
    make_hf_model(tmp_path, "qwen2")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, tmp_path / "model.safetensors")
    assert open_model(tmp_path).config.tie_embeddings


def test_truncated_or_pickled_weights_are_rejected(tmp_path):
    make_hf_model(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"Cannot read .*model.safetensors"):
        open_model(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="never read"):
        open_model(tmp_path)


def test_a_byte_without_an_embedding_is_replaced_with_a_warning(tmp_path, capsys):
    make_hf_model(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["model"]["vocab"]["unused"] = spec["model"]["vocab"].pop("ą")  # the byte 0x05
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    saved = open_model(tmp_path)
    assert saved.tokenizer.vocab_size == saved.config.vocab_size
    assert saved.tokenizer.decode(saved.tokenizer.encode("a\x05b\x06")) == "a\ufffdb\x06"
    assert "U+0005" in capsys.readouterr().err
    with pytest.raises(UserError, match="embeddings for 300"):
        load_tokenizer(str(tmp_path), 300)


def test_a_checkpoint_preserves_the_context_length_and_the_generation_config(tmp_path):
    make_hf_model(tmp_path / "in")
    update_json(
        tmp_path / "in/generation_config.json", do_sample=True, temperature=0.6, eos_token_id=[4, 0]
    )
    saved = open_model(tmp_path / "in")
    config = inherit_from(Config.load(None, "data.seq_len=32"), saved)
    weights = saved.load_weights(ModelSpec(config.model), make_mesh(MeshConfig()))
    progress = {"step": 1, "tokens": 32, "sources": []}
    finish = begin_saving(tmp_path / "1", {"weights": weights}, progress, config, saved.tokenizer)
    finish()

    export(from_checkpoint(Checkpoint.open(tmp_path / "1")), tmp_path / "out")
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert hf_model.config.max_position_embeddings == 160
    assert hf_model.generation_config.temperature == 0.6
    assert hf_model.generation_config.eos_token_id == [4, 0]


def test_a_run_may_extend_the_context_but_not_reshape_the_model(tmp_path):
    hf_model = make_hf_model(tmp_path, "gpt2")
    saved = open_model(tmp_path)
    message = r"model.hidden_size is 48, not 256; model.num_layers is 2, not 3"
    with pytest.raises(UserError, match=message):
        inherit_from(Config.load(None, "model.hidden_size=256", "model.num_layers=3"), saved)

    config = Config.load(None, "data.seq_len=200", "model.dropout=0", "model.num_layers=2")
    config = inherit_from(config, saved)
    assert (config.model.context_length, config.model.dropout) == (200, 0)
    actual = saved.load_weights(ModelSpec(config.model), make_mesh(MeshConfig()))["positions"]
    np.testing.assert_array_equal(actual, hf_model.transformer.wpe.weight[np.arange(200) % 160])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_models_match_the_token_ids_and_logits_of_transformers(name):
    saved = open_model(name)
    text = " ".join(HARD_TEXTS).replace("\x04", "")
    tokens = np.array([saved.tokenizer.encode(text)])
    assert tokens[0].tolist() == transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = hf_model.requires_grad_(False)(torch.tensor(tokens)).logits
    np.testing.assert_allclose(compute_imported_logits(saved, tokens), expected, atol=1e-3, rtol=0)
