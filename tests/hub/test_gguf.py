"""The content of GGUF files. scripts/check_llama_cpp.py runs them in llama.cpp."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from jaxllm import UserError, export
from jaxllm.hub.load import SavedModel
from jaxllm.model.spec import ModelSpec
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from tests.hub.support import TOKENS, make_hf_model
from tests.hub.test_export import compute_saved_logits, make_random_model
from tests.support import get_small_tokenizer


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_transformers_reads_the_same_model_from_the_file(tmp_path, family):
    saved = make_random_model(
        family=family, rope_theta=500, hidden_size=256, num_heads=2, num_kv_heads=1, num_layers=1
    )
    export(saved, tmp_path / "model.gguf", "float32", format="gguf")
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf")
    hf_logits = hf_model.requires_grad_(False)(torch.tensor(TOKENS)).logits
    np.testing.assert_allclose(hf_logits, compute_saved_logits(saved), atol=2e-3)


@pytest.mark.parametrize(
    ("dtype", "expected_types"),
    [("f16", ["F16", "F16"]), ("bf16", ["BF16", "BF16"]), ("q8_0", ["Q8_0", "F16"])],
)
def test_each_dtype_preserves_the_weights_and_partial_blocks_use_float16(
    tmp_path, dtype, expected_types
):
    hf_layer = make_hf_model(tmp_path / "hf", "gpt2").transformer.h[1]
    path = export(tmp_path / "hf", tmp_path / "new/model.gguf", dtype, format="gguf")
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    hf_modules = {
        "blk.1.ffn_down.weight": hf_layer.mlp.c_proj,
        "blk.1.attn_qkv.weight": hf_layer.attn.c_attn,
    }
    assert [tensors[name].tensor_type.name for name in hf_modules] == expected_types
    for name, module in hf_modules.items():
        actual = gguf.dequantize(tensors[name].data, tensors[name].tensor_type)
        np.testing.assert_allclose(actual, module.weight.T, atol=4e-3)
    assert reader.get_field("tokenizer.ggml.pre").contents() == "qwen2"
    assert reader.get_field("tokenizer.ggml.add_bos_token").contents()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "gpt_oss", "num_experts": 2}, "gpt_oss model cannot be exported"),
        ({"family": "olmoe", "num_experts": 2}, "normalize_experts"),
        ({"family": "gemma3_text", "query_scalar": 3}, "query_scalar"),
        (
            {"family": "olmo3", "sliding_window": 4, "layer_types": ["full", "sliding"]},
            "layer_types",
        ),
        (
            {"rope_scaling": "yarn", "rope_factor": 2, "rope_attention_factor": 1},
            "rope_scaling=yarn",
        ),
    ],
)
def test_settings_that_llama_cpp_would_ignore_are_rejected(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        export(make_random_model(**settings), tmp_path / "model.gguf", format="gguf")


def test_an_unknown_pre_tokenizer_and_an_overflow_are_rejected_and_leave_no_files(tmp_path):
    tokenizer = get_small_tokenizer()
    modified_tokenizer = Tokenizer(tokenizer.spec.replace("'ll|", ""), tokenizer.settings)
    with pytest.raises(UserError, match="would split text differently"):
        export(make_random_model(modified_tokenizer), tmp_path / "model.gguf", format="gguf")

    config = make_random_model().config
    large_weights = {
        name: np.full(spec.shape, 1e5, np.float32)
        for name, spec in ModelSpec(config).param_specs.items()
    }
    saved = SavedModel(config, tokenizer, 96, lambda requested: large_weights)
    with pytest.raises(UserError, match="too large for float16"):
        export(saved, tmp_path / "model.gguf", format="gguf")
    assert not list(tmp_path.iterdir())
