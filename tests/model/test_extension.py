"""Families that are defined and registered outside the package."""

import shutil
import sys
from dataclasses import dataclass, replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from transformers.models.arcee.modeling_arcee import ArceeMLP

import jaxllm
from jaxllm.config import ModelConfig
from jaxllm.infer.sampler import sample
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.model.families import get_family_by_name, register_family
from jaxllm.model.family import REGISTRY, Family
from jaxllm.model.feed_forward.mlp import MLPSpec
from jaxllm.model.feed_forward.moe import MoESpec
from jaxllm.model.layer_spec import LayerSpec, MixerOutput, MixerSpec
from jaxllm.model.layers import build_projection
from jaxllm.model.mixers.attention import AttentionSpec
from jaxllm.model.spec import ModelSpec
from tests.support import make_random_weights, make_tiny_config, read_metrics

# A custom activation.
SQUARED_RELU = Family(activation=lambda x: jax.nn.relu(x) ** 2, gated=False)


# A custom mixer, on every other layer.
class TokenShift(nnx.Module):
    """Projects the hidden state of the previous token in the document."""

    def __init__(self, config, traits):
        size = config.hidden_size
        self.out = build_projection(config, traits, "out", heads=size, width=size)

    def __call__(self, x, inputs, cache):
        last = jnp.zeros_like(x[:, :1]) if cache is None else cache.read()
        previous = jnp.concatenate([last, x[:, :-1]], axis=1)
        previous = jnp.where(inputs.positions[..., None] > 0, previous, 0)
        if cache is not None:
            cache = cache.write(x[:, -1:])
        return MixerOutput(self.out(previous), cache)


@dataclass(frozen=True)
class TokenShiftSpec(MixerSpec):
    def build(self, config, traits):
        return TokenShift(config, traits)

    def create_cache(self, config, layer_count, batch_size, cache_length, dtype):
        return jnp.zeros((layer_count, batch_size, 1, config.hidden_size), dtype)


def get_layer(config, layer_index):
    return LayerSpec(AttentionSpec() if layer_index % 2 else TokenShiftSpec(), MLPSpec())


@pytest.fixture(autouse=True)
def registered_families():
    with mock.patch.dict(REGISTRY):
        register_family("squared_relu", SQUARED_RELU)
        register_family("token_shift", Family(get_layer=get_layer))
        yield


def test_a_custom_activation_gives_the_mlp_of_transformers():
    sizes = {"hidden_size": 32, "intermediate_size": 48}
    spec = ModelSpec(ModelConfig(family="squared_relu", vocab_size=8, num_layers=1, **sizes))
    weights = make_random_weights(spec)
    reference = ArceeMLP(transformers.ArceeConfig(hidden_act="relu2", **sizes))
    for name in ("up", "down"):
        matrix = torch.tensor(weights[f"layers.0.mlp.{name}.weight"].T)
        reference.get_submodule(f"{name}_proj").load_state_dict({"weight": matrix})
    x = np.random.default_rng(0).standard_normal((1, 5, 32), np.float32)
    actual = spec.build(jax.device_put(weights)).layers[0].mlp(jnp.asarray(x))
    np.testing.assert_allclose(actual, reference(torch.tensor(x)).detach(), atol=1e-5)


def test_identical_experts_without_a_gate_give_the_dense_mlp():
    def get_moe_layer(config, layer_index):
        return LayerSpec(AttentionSpec(), MoESpec())

    settings = ("num_experts", "normalize_experts")
    register_family(
        "gateless_moe", replace(SQUARED_RELU, get_layer=get_moe_layer, extra_settings=settings)
    )
    sizes = {"vocab_size": 8, "num_layers": 1, "hidden_size": 32, "intermediate_size": 48}
    dense_spec = ModelSpec(ModelConfig(family="squared_relu", **sizes))
    moe_spec = ModelSpec(
        ModelConfig(family="gateless_moe", num_experts=4, normalize_experts=True, **sizes)
    )
    dense_weights = make_random_weights(dense_spec)
    moe_weights = {}
    for name, weight in make_random_weights(moe_spec).items():
        dense_weight = dense_weights.get(name.replace("experts.", ""), weight)
        moe_weights[name] = np.broadcast_to(dense_weight, weight.shape)

    tokens = jnp.arange(8)[None]
    inputs = (tokens, jnp.ones_like(tokens), tokens)
    expected = dense_spec.build(jax.device_put(dense_weights))(*inputs)
    actual = moe_spec.build(jax.device_put(moe_weights))(*inputs)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "matrix_name"),
    [
        ("token_shift", "stack_0_2.mixer.out.weight"),
        pytest.param("squared_relu", "stack.mlp.up.weight", marks=pytest.mark.slow),
    ],
)
def test_a_custom_family_trains_shards_resumes_and_samples(
    corpus, tmp_path, use_devices, family, matrix_name
):
    def make_trainer(output_directory):
        config = make_tiny_config(
            corpus,
            f"model={{family: {family}, num_layers: 4}}",
            "train={steps: 20, scan_layers: true}",
            "checkpoint={every: 10, keep: 2}",
            "mesh={fsdp: 2, tensor: 2}",
            "optimizer.lr=0.01",
            out=output_directory,
        )
        return jaxllm.Trainer(config)

    use_devices(4)
    trainer = make_trainer(tmp_path / "run")
    trainer.train()
    expected_metrics = read_metrics(tmp_path / "run")
    assert expected_metrics[-1]["loss"] < expected_metrics[0]["loss"] - 1
    matrix = trainer.engine.abstract_state.params[matrix_name]
    assert np.prod(matrix.sharding.shard_shape(matrix.shape)) == matrix.size // 4

    _, last_checkpoint = sorted((tmp_path / "run/checkpoints").iterdir())
    shutil.rmtree(last_checkpoint)
    make_trainer(tmp_path / "run").train()
    assert last_checkpoint.exists()
    assert read_metrics(tmp_path / "run") == expected_metrics

    use_devices(1)
    model = jaxllm.load(tmp_path / "run").on_devices
    prompt = model.tokenizer.encode("the cat sat")
    (actual,) = sample(model, [prompt], 8, SamplingParams(temperature=0))

    @jax.jit
    def compute_logprobs(params, tokens):
        decoder = model.spec.build(params)
        hidden = decoder(tokens, jnp.ones_like(tokens), jnp.arange(tokens.shape[1])[None])
        return jax.nn.log_softmax(decoder.logits(hidden))[0, len(prompt) - 1 : -1]

    expected = compute_logprobs(model.params, np.array([prompt + actual.tokens]))
    assert actual.tokens == expected.argmax(-1).tolist()
    assert actual.logprobs == pytest.approx(expected.max(-1).tolist(), abs=1e-5)


@pytest.mark.parametrize("name", ["llama", "token_shift"])
def test_a_registered_name_is_rejected(name):
    registered = get_family_by_name(name)
    with pytest.raises(jaxllm.UserError, match="already registered"):
        register_family(name, SQUARED_RELU)
    assert get_family_by_name(name) is registered


def test_an_unknown_family_is_not_imported_and_the_error_says_how_to_register_it(
    tmp_path, monkeypatch
):
    (tmp_path / "my_family.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(jaxllm.UserError, match=r"register_family.*--plugin MODULE"):
        get_family_by_name("my_family")
    assert "my_family" not in sys.modules


def test_a_family_accepts_an_optional_setting_only_if_it_names_it():
    config = ModelConfig(family="custom", sliding_window=4)
    Family(extra_settings=("sliding_window",)).validate_config(config)
    with pytest.raises(jaxllm.UserError, match=r"custom has no model\.sliding_window"):
        Family().validate_config(config)
