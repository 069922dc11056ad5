import jax
import numpy as np
import optax
import pytest
import torch

from jaxllm import Trainer
from jaxllm.config import ModelConfig, OptimizerConfig
from jaxllm.model.spec import ModelSpec, unstack_layers
from jaxllm.train.step.optimizer import make_optimizer
from tests.support import make_random_weights, make_tiny_config

MODEL_SPEC = ModelSpec(
    ModelConfig(vocab_size=40, hidden_size=16, intermediate_size=48, num_layers=2, num_heads=2)
)
GRADIENT_SEEDS = (1, 2, 3)
LEARNING_RATE = 0.01


def apply_random_gradients(config):
    optimizer = make_optimizer(config, MODEL_SPEC, LEARNING_RATE)
    update = jax.jit(optimizer.update)
    params = make_random_weights(MODEL_SPEC)
    state = optimizer.init(params)
    for seed in GRADIENT_SEEDS:
        updates, state = update(make_random_weights(MODEL_SPEC, seed), state, params)
        params = optax.apply_updates(params, updates)
    return params


def test_matrices_match_pytorch_muon_and_other_parameters_match_adamw():
    actual = apply_random_gradients(OptimizerConfig(name="muon"))

    initial_params = make_random_weights(MODEL_SPEC)
    tensors = {name: torch.tensor(value) for name, value in initial_params.items()}
    matrix_names = [name for name in tensors if name.startswith("layers") and "norm" not in name]
    muon = torch.optim.Muon(
        [tensors[name] for name in matrix_names],
        lr=LEARNING_RATE,
        weight_decay=0.1,
        adjust_lr_fn="match_rms_adamw",
    )
    adamw_groups = [
        {"params": [tensor], "weight_decay": 0.1 if tensor.ndim == 2 else 0.0}
        for name, tensor in tensors.items()
        if name not in matrix_names
    ]
    adamw = torch.optim.AdamW(adamw_groups, lr=LEARNING_RATE, betas=(0.9, 0.95))
    for seed in GRADIENT_SEEDS:
        for name, gradient in make_random_weights(MODEL_SPEC, seed).items():
            tensors[name].grad = torch.tensor(gradient)
        muon.step()
        adamw.step()

    for name, tensor in tensors.items():
        expected = tensor.numpy()
        update_norm = np.linalg.norm(expected - initial_params[name])
        relative_error = np.linalg.norm(actual[name] - expected) / update_norm
        tolerance = 0.04 if name in matrix_names else 1e-4  # PyTorch orthogonalizes in bfloat16
        assert relative_error < tolerance, name


def test_lr_scale_multiplies_the_update_of_each_role():
    lr_scale = {"embedding": 30, "head": 0}
    initial_params = make_random_weights(MODEL_SPEC)
    unscaled_params = apply_random_gradients(OptimizerConfig(weight_decay=0))
    scaled_params = apply_random_gradients(OptimizerConfig(weight_decay=0, lr_scale=lr_scale))
    for name, initial in initial_params.items():
        actual = scaled_params[name] - initial
        expected = lr_scale.get(name, 1) * (unscaled_params[name] - initial)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_a_muon_step_is_invariant_to_scanning_and_sharding(corpus, use_devices):
    def train_one_step(*settings):
        trainer = Trainer(make_tiny_config(corpus, "optimizer.name=muon", *settings))
        engine = trainer.engine
        state = engine.init_state()
        batch = engine.load_batch(trainer.setup.train, 1)
        state, _ = engine.train(state, batch, 1, LEARNING_RATE)
        return unstack_layers(state.params)

    expected = train_one_step()
    use_devices(4)
    for name, actual in train_one_step("train.scan_layers=true").items():
        if name.startswith("layers"):
            np.testing.assert_allclose(actual, expected[name], atol=2e-5)


def test_initial_settings_scale_the_embeddings_and_zero_the_output_projections(corpus):
    config = make_tiny_config(corpus, "train.initial={embedding_std: 1, zero_outputs: true}")
    params = jax.device_get(Trainer(config).engine.init_state().params)
    assert params["embedding"].std() == pytest.approx(1, rel=0.05)
    zero_names = {name.split(".", 2)[2] for name, value in params.items() if not value.any()}
    assert zero_names == {"attention.out.weight", "mlp.down.weight"}
