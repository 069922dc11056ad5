import jax
import numpy as np
import pytest
import torch
import transformers

from jaxllm import Config, UserError
from jaxllm.config import MeshConfig, ModelConfig
from jaxllm.hub.families import to_hf_config
from jaxllm.model.accounting import count_flops_per_token
from jaxllm.model.execution import Execution
from jaxllm.model.rope import compute_rotation
from jaxllm.model.spec import ModelSpec
from jaxllm.model.stacking import unstack_layers
from jaxllm.parallel.mesh import make_mesh
from tests.support import make_random_weights

SMALL_CONFIG = ModelConfig(
    vocab_size=64, hidden_size=32, intermediate_size=48, num_layers=2, num_heads=4, num_kv_heads=2
)


def test_changing_one_document_changes_no_logit_of_the_others():
    spec = ModelSpec(SMALL_CONFIG)
    model = spec.build(jax.device_put(make_random_weights(spec)))
    segments = np.repeat([[1, 2, 3]], 6, axis=1)
    positions = np.tile(np.arange(6), (1, 3))
    compute_logits = jax.jit(lambda tokens: model.logits(model(tokens, segments, positions))[0])
    tokens = np.arange(18)[None]
    changed_tokens = np.where(tokens == 7, 40, tokens)
    is_changed = np.any(compute_logits(tokens) != compute_logits(changed_tokens), axis=1)
    assert np.flatnonzero(is_changed).tolist() == [7, 8, 9, 10, 11]


def test_initial_weights_are_sharded_and_equal_in_every_layout(use_devices):
    unsharded = ModelSpec(SMALL_CONFIG).initialize(3, make_mesh(MeshConfig()))
    use_devices(8)
    sharded = ModelSpec(SMALL_CONFIG, Execution(scan=True)).initialize(3, make_mesh(MeshConfig()))
    for name in ("embedding", "stack.mlp.up.weight"):
        assert sharded[name].addressable_shards[0].data.size == sharded[name].size // 8
    jax.tree.map(np.testing.assert_array_equal, unstack_layers(sharded), unsharded)
    assert not np.array_equal(
        unsharded["layers.0.mlp.up.weight"], unsharded["layers.1.mlp.up.weight"]
    )
    assert unsharded["embedding"].std() == pytest.approx(0.02, rel=0.1)


def test_rope_matches_float64_at_large_positions():
    positions = np.array([[257, 2049, 32767]])
    cos, _ = compute_rotation(ModelConfig(head_dim=64), positions, positions)
    frequencies = 1e4 ** (-np.arange(32) / 32)
    np.testing.assert_allclose(cos[0, :, 0], np.cos(positions.T * frequencies), atol=4e-3)


def test_flops_match_the_analytic_count():
    layer_params = 32 * 32 + 2 * 32 * 16 + 32 * 32 + 3 * 32 * 48
    # passes x matmuls x multiply-add x hidden size x mean key count
    attention_flops = 3 * 2 * 2 * 32 * (10 / 2)
    expected = 6 * (2 * layer_params + 64 * 32) + 2 * attention_flops
    assert count_flops_per_token(ModelSpec(SMALL_CONFIG), 10) == expected


@pytest.mark.parametrize(
    ("recipe", "expected_millions"),
    [("10m", 10), ("124m", 124), ("wide-1.2b", 1272), ("llama-1b", 1236), ("llama-8b", 8030)],
)
def test_recipes_have_the_parameter_count_of_transformers(recipe, expected_millions):
    config = Config.load(recipe)
    model_config = config.replace({"model.vocab_size": config.tokenizer.vocab_size}).model
    hf_config = transformers.LlamaConfig(**to_hf_config(model_config, 8))
    with torch.device("meta"):
        reference = transformers.LlamaForCausalLM(hf_config)
    assert ModelSpec(model_config).count_params() == reference.num_parameters()
    assert round(reference.num_parameters() / 1e6) == expected_millions


@pytest.mark.parametrize("axis_sizes", [{"fsdp": 3}, {"data": -1}, {"data": 0}, {"data": 16}])
def test_a_mesh_that_does_not_match_the_device_count_is_rejected(use_devices, axis_sizes):
    use_devices(8)
    with pytest.raises(UserError, match="8 device"):
        make_mesh(MeshConfig(**axis_sizes))
