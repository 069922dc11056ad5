"""What a layer specification can express, each shown by a family that exists only here."""

from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import rotate_half

from jaxllm import UserError
from jaxllm.config import MeshConfig, ModelConfig, OptimizerConfig
from jaxllm.hub.families import map_hf_tensors, to_stored_layout
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.sampler import sample
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.model.accounting import count_cache_bytes, count_flops_per_token
from jaxllm.model.execution import Execution
from jaxllm.model.families import get_family, get_family_by_name, register_family
from jaxllm.model.family import REGISTRY, Family
from jaxllm.model.feed_forward.mlp import MLPSpec
from jaxllm.model.feed_forward.moe import MoESpec
from jaxllm.model.layer_spec import FeedForwardSpec, LayerSpec
from jaxllm.model.layers import build_projection, declare_param, look_up_embeddings
from jaxllm.model.mixers.attention import AttentionSpec
from jaxllm.model.mixers.delta_net import DeltaNetSpec
from jaxllm.model.spec import ModelSpec
from jaxllm.model.stacking import plan_layer_groups, restack_layers, unstack_layers
from jaxllm.parallel.mesh import make_mesh
from jaxllm.tasks.pretrain import Pretrain
from jaxllm.train.step.train_step import Step, TrainState
from tests.support import get_small_tokenizer, make_random_weights

TOKENS = np.random.default_rng(0).integers(5, 300, (1, 13))
BATCH = {
    "tokens": TOKENS[:, :-1],
    "targets": TOKENS[:, 1:],
    "segments": np.ones((1, 12), int),
    "positions": np.arange(12)[None],
    "weights": np.ones((1, 12), np.float32),
}
DENSE_SIZE = 40
INPUT_SIZE = 6
SCANNED = Execution(scan=True, remat="full")


def get_dense_first_layer(config, index):
    return LayerSpec(AttentionSpec(), MLPSpec(DENSE_SIZE) if index == 0 else MoESpec())


def get_unequal_sizes_layer(config, index):
    key_size, value_size = (12, 4) if index < 2 else (4, 10)
    return LayerSpec(AttentionSpec(key_size=key_size, value_size=value_size), MLPSpec())


def get_shared_kv_layer(config, index):
    """As in Gemma 4, later layers read the last earlier layer that has their window."""
    attention = AttentionSpec(window=None if index % 2 else 3)
    return LayerSpec(attention, MLPSpec(), kv_source=None if index < 2 else index % 2)


class PerLayerEmbeddings(nnx.Module):
    def __init__(self, config, traits):
        self.embedding = declare_param(
            "embedding", std=0.02, vocab=config.vocab_size, features=config.num_layers * INPUT_SIZE
        )

    def __call__(self, tokens, embeddings):
        features = look_up_embeddings(self.embedding, tokens).astype(embeddings.dtype)
        return jnp.moveaxis(features.reshape(*tokens.shape, -1, INPUT_SIZE), 2, 0)


class InputGate(nnx.Module):
    def __init__(self, config, traits):
        self.gate = build_projection(
            config, traits, "gate", width=config.hidden_size, mlp=INPUT_SIZE
        )
        self.down = build_projection(
            config, traits, "down", mlp=INPUT_SIZE, width=config.hidden_size
        )

    def __call__(self, x, inputs):
        return self.down(jax.nn.silu(self.gate(x)) * inputs.per_layer_input)


@dataclass(frozen=True)
class InputGateSpec(FeedForwardSpec):
    def build(self, config, traits):
        return InputGate(config, traits)


def get_input_gate_layer(config, index):
    attention = AttentionSpec(window=None if index % 2 else 3)
    return LayerSpec(attention, MLPSpec(), extra_branch=InputGateSpec())


@pytest.fixture(scope="module", autouse=True)
def registered_families():
    with mock.patch.dict(REGISTRY):
        qwen3_moe = get_family_by_name("qwen3_moe")
        register_family("dense_first", replace(qwen3_moe, get_layer=get_dense_first_layer))
        register_family("unequal_sizes", Family(get_layer=get_unequal_sizes_layer))
        register_family("shared_kv", Family(get_layer=get_shared_kv_layer))
        register_family(
            "per_layer_inputs",
            Family(get_layer=get_input_gate_layer, build_per_layer_inputs=PerLayerEmbeddings),
        )
        yield


def make_config(family, num_layers, **settings):
    return ModelConfig(
        family=family,
        vocab_size=get_small_tokenizer().vocab_size,
        hidden_size=32,
        intermediate_size=16,
        num_layers=num_layers,
        num_heads=4,
        num_kv_heads=2,
        **settings,
    )


def compute_torch_logits(config, weights, tokens):
    """Computes the dense families of this file in PyTorch, without padding or a cache."""
    seq_len = len(tokens)
    distances = torch.arange(seq_len)[:, None] - torch.arange(seq_len)

    def normalize(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.norm_eps)

    def project(x, name):
        return x @ weights[f"{name}.weight"]

    def project_heads(x, name, head_count):
        return project(x, name).view(seq_len, head_count, -1).transpose(0, 1)

    def rotate(heads):
        exponents = torch.arange(0, heads.shape[-1], 2) / heads.shape[-1]
        angles = torch.outer(torch.arange(seq_len), config.rope_theta**-exponents).repeat(1, 2)
        return heads * angles.cos() + rotate_half(heads) * angles.sin()

    x = weights["embedding"][tokens]
    keys_and_values = {}
    for index, layer in enumerate(get_family(config).get_layer_specs(config)):
        prefix = f"layers.{index}"
        y = normalize(x, f"{prefix}.attention_norm")
        q = rotate(project_heads(y, f"{prefix}.attention.q", config.num_heads))
        if layer.kv_source is None:
            k = rotate(project_heads(y, f"{prefix}.attention.k", config.kv_heads))
            v = project_heads(y, f"{prefix}.attention.v", config.kv_heads)
            keys_and_values[index] = (k, v)
        else:
            k, v = keys_and_values[layer.kv_source]
        mask = (distances >= 0) & (distances < (layer.window or seq_len))
        attended = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        x = x + project(attended.transpose(0, 1).flatten(1), f"{prefix}.attention.out")

        y = normalize(x, f"{prefix}.mlp_norm")
        y = F.silu(project(y, f"{prefix}.mlp.gate")) * project(y, f"{prefix}.mlp.up")
        x = x + project(y, f"{prefix}.mlp.down")
        if layer.extra_branch:
            layer_inputs = weights["per_layer_inputs.embedding"][tokens].split(INPUT_SIZE, -1)
            y = F.silu(project(x, f"{prefix}.extra_branch.gate")) * layer_inputs[index]
            x = x + project(y, f"{prefix}.extra_branch.down")
    return normalize(x, "norm") @ weights["head"].T


def load_params(spec, weights, mesh):
    return restack_layers(dict(jax.device_put(weights)), spec.get_abstract_params(mesh))


def compute_train_step(spec, weights):
    """Returns the summed loss of `BATCH`, and the gradients of its mean by unrolled name."""
    mesh = make_mesh(MeshConfig())
    step = Step(spec, Pretrain(), OptimizerConfig(), 1, 1)
    state = TrainState(load_params(spec, weights, mesh), None, {})
    with jax.set_mesh(mesh):
        loss, gradients, _ = jax.jit(step.compute_gradients)(state, BATCH, jax.random.key(0))
    return loss, jax.device_get(unstack_layers(gradients))


def sample_greedily(spec, weights):
    mesh = make_mesh(MeshConfig())
    model = DeviceModel(spec, get_small_tokenizer(), 64, load_params(spec, weights, mesh), mesh)
    prompts = [TOKENS[0, :9].tolist(), TOKENS[0, 9:].tolist()]
    return zip(prompts, sample(model, prompts, 8, SamplingParams(temperature=0)), strict=True)


def assert_samples_match(spec, weights, compute_logits):
    for prompt, actual in sample_greedily(spec, weights):
        logits = compute_logits(torch.tensor(prompt + actual.tokens))[len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1).max(-1)
        assert actual.tokens == expected.indices.tolist()
        assert actual.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)


def backpropagate_loss(compute_logits):
    tokens = torch.tensor(TOKENS[0])
    loss = F.cross_entropy(compute_logits(tokens[:-1]), tokens[1:])
    loss.backward()
    return loss.item()


@pytest.mark.parametrize(
    "execution",
    [SCANNED, pytest.param(Execution(), marks=pytest.mark.slow)],
    ids=["scanned", "unrolled"],
)
@pytest.mark.parametrize(
    ("family", "num_layers"), [("unequal_sizes", 3), ("shared_kv", 6), ("per_layer_inputs", 5)]
)
def test_training_and_sampling_match_pytorch(family, num_layers, execution):
    config = make_config(family, num_layers)
    weights = make_random_weights(ModelSpec(config))
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    compute_logits = partial(compute_torch_logits, config, tensors)
    expected_loss = backpropagate_loss(compute_logits)

    spec = ModelSpec(config, execution)
    loss, gradients = compute_train_step(spec, weights)
    assert loss.total / loss.weight == pytest.approx(expected_loss, abs=1e-5)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(gradients[name], tensor.grad, atol=2e-5, err_msg=name)
    assert_samples_match(spec, weights, compute_logits)


def test_a_dense_layer_before_moe_layers_matches_transformers():
    config = make_config("dense_first", 3, num_experts=4, balance_weight=0)
    reference = transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(
            vocab_size=config.vocab_size,
            hidden_size=32,
            intermediate_size=DENSE_SIZE,
            moe_intermediate_size=16,
            num_hidden_layers=3,
            num_attention_heads=4,
            num_key_value_heads=2,
            num_experts=4,
            num_experts_per_tok=2,
            norm_topk_prob=True,
            rms_norm_eps=config.norm_eps,
            mlp_only_layers=[0],
        )
    )
    param_specs = ModelSpec(config).param_specs

    def to_hf_tensors(arrays):
        tensors = {}
        for hf_name, names in map_hf_tensors(config, param_specs).items():
            fused = np.concatenate([arrays[name] for name in names], -1)
            parts = [param_specs[name] for name in names]
            tensors[hf_name] = torch.tensor(to_stored_layout(config, parts, fused))
        return tensors

    def compute_logits(tokens):
        return reference(tokens[None]).logits[0]

    weights = make_random_weights(ModelSpec(config))
    reference.load_state_dict(to_hf_tensors(weights))
    expected_loss = backpropagate_loss(compute_logits)

    spec = ModelSpec(config, SCANNED)
    loss, gradients = compute_train_step(spec, weights)
    assert loss.total / loss.weight == pytest.approx(expected_loss, abs=1e-5)
    assert loss.metrics["routing.counts"].sum(1).tolist() == [2 * 12] * 2
    expected_gradients = {name: weight.grad for name, weight in reference.named_parameters()}
    torch.testing.assert_close(to_hf_tensors(gradients), expected_gradients, atol=2e-5, rtol=0)
    assert_samples_match(spec, weights, compute_logits)


def test_a_scanned_hybrid_trains_and_samples_as_the_unrolled_one():
    config = make_config("qwen3_5_text", 4, layer_types=("linear", "full"), dropout=0.1)
    unrolled = ModelSpec(config)
    scanned = ModelSpec(config, SCANNED)
    assert len(scanned.param_specs["stack_0_2.delta.qkv.weight"].shape) == 3
    weights = make_random_weights(unrolled)
    expected_loss, expected_gradients = compute_train_step(unrolled, weights)
    actual_loss, actual_gradients = compute_train_step(scanned, weights)
    assert actual_loss.total == pytest.approx(float(expected_loss.total), rel=1e-6)
    assert_close = partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-4)
    jax.tree.map(assert_close, actual_gradients, expected_gradients)

    @jax.jit
    def compute_unrolled_logits(params, tokens):
        model = unrolled.build(params)
        positions = jnp.arange(tokens.shape[1])[None]
        return model.logits(model(tokens, jnp.ones_like(tokens), positions))[0]

    def compute_logits(tokens):
        padded = np.pad(tokens.numpy(), (0, 20 - len(tokens)))[None]
        return torch.tensor(np.array(compute_unrolled_logits(weights, padded)[: len(tokens)]))

    assert_samples_match(scanned, weights, compute_logits)


def test_a_layer_that_reads_another_layers_keys_and_values_has_no_cache():
    keys_and_values_bytes = 2 * 2 * 256 * 8 * 4  # arrays x heads x slots x head size x float32
    actual = count_cache_bytes(make_config("shared_kv", 6), 256, jnp.float32)
    assert actual == 2 * keys_and_values_bytes


def test_attention_flops_count_the_key_and_value_sizes_without_padding():
    spec = ModelSpec(make_config("unequal_sizes", 1))
    matmul_flops = 6 * spec.count_params("matrix", "head")
    # passes x multiply-add x heads x (key size + value size) x mean key count
    attention_flops = 3 * 2 * 4 * (12 + 4) * (10 / 2)
    assert count_flops_per_token(spec, 10) == matmul_flops + attention_flops


@pytest.mark.parametrize("kv_sources", [(1, None), (None, 0, 1), (None, -1)])
def test_a_kv_source_must_be_an_earlier_layer_that_computes_keys_and_values(kv_sources):
    def get_layer(config, index):
        return LayerSpec(AttentionSpec(), MLPSpec(), kv_source=kv_sources[index])

    with pytest.raises(UserError, match="must be an earlier layer"):
        Family(get_layer=get_layer).validate_config(make_config("custom", len(kv_sources)))


LAYERS = {
    "F": LayerSpec(AttentionSpec(), MLPSpec()),
    "S": LayerSpec(AttentionSpec(window=4), MLPSpec()),
    "L": LayerSpec(DeltaNetSpec(), MLPSpec()),
    "M": LayerSpec(AttentionSpec(), MoESpec()),
}


@pytest.mark.parametrize(
    ("pattern", "expected_stacks"),
    [
        ("SSFSSFSS", [[0, 1, 2, 3, 4, 5, 6, 7]]),
        ("FFMMM", [[0, 1], [2, 3, 4]]),
        ("LLFLLFL", [[0, 3], [1, 4], [2, 5], [6]]),
    ],
)
def test_repeating_layers_are_stacked(pattern, expected_stacks):
    runs = plan_layer_groups([LAYERS[letter] for letter in pattern], scan=True)
    assert [list(stack) for run in runs for stack in run.stacks] == expected_stacks


@given(st.text("FSLM", min_size=1, max_size=5), st.integers(1, 4), st.text("FSLM", max_size=3))
def test_runs_cover_the_layers_in_order_and_each_repeats_its_pattern(pattern, repeats, prefix):
    layers = [LAYERS[letter] for letter in prefix + pattern * repeats]
    runs = plan_layer_groups(layers, scan=True)
    assert [index for run in runs for index in run.indices] == list(range(len(layers)))
    for run in runs:
        for index in run.indices[run.period :]:
            assert layers[index] == layers[index - run.period]
        for stack in run.stacks:
            assert len({layers[index].stacking_key for index in stack}) == 1
        assert len({len(stack) for stack in run.stacks}) == 1
