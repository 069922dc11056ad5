"""Runs an objective and its PyTorch reference on the same random model and the same batch."""

from typing import NamedTuple

import jax
import numpy as np
import torch
import transformers

from jaxllm.config import MeshConfig
from jaxllm.data.layouts.prompts import build_rollout_batch
from jaxllm.hub.families import is_transposed, map_hf_tensors
from jaxllm.hub.load import open_model
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel.mesh import make_mesh
from tests.hub.support import make_hf_model

TRL_ARGUMENTS = {"use_cpu": True, "bf16": False, "report_to": []}


class LossAndGradients(NamedTuple):
    loss: float
    metrics: dict
    gradients: dict  # by transformers' parameter names


def load_hf_model(directory):
    """Loads from a directory, since TRL looks for the tokenizer there."""
    make_hf_model(directory)
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def make_uneven_batch(batch_size, seq_len=20):
    """Returns prompts and replies of unequal lengths."""
    rng = np.random.default_rng(0)

    def sample_token_lists():
        return [rng.integers(1, 300, rng.integers(1, 9)).tolist() for _ in range(batch_size)]

    prompts = sample_token_lists()
    replies = sample_token_lists()
    return build_rollout_batch(prompts, replies, seq_len)


def to_torch_sequences(batch):
    """Converts a batch to the unshifted inputs of transformers.

    Returns:
        The token ids, the attention mask and the completion mask, each [example, seq + 1].
    """
    input_ids = np.concatenate([batch["tokens"][:, :1], batch["targets"]], axis=1)
    attention_mask = np.pad(batch["segments"] > 0, [(0, 0), (1, 0)], constant_values=True)
    completion_mask = np.pad(batch["weights"] > 0, [(0, 0), (1, 0)], constant_values=False)
    return [torch.tensor(array).long() for array in (input_ids, attention_mask, completion_mask)]


def compute_loss_and_gradients(directory, objective, batch, **value_head_params):
    """Differentiates the objective's mean loss.

    Args:
        directory: The model.
        objective: Provides the loss.
        batch: Its inputs.
        **value_head_params: Parameters of a value head, which `directory` lacks.
    """
    saved = open_model(directory)
    spec = ModelSpec(saved.config, has_value_head=bool(value_head_params))
    params = saved.load_weights(spec, make_mesh(MeshConfig())) | value_head_params
    batch = jax.device_put(batch)

    def compute_mean_loss(params):
        loss = objective.compute_loss(spec.build(params), batch, jax.random.key(0))
        metrics = {name: total / loss.weight for name, total in loss.metrics.items()}
        return loss.total / loss.weight, metrics

    differentiate = jax.jit(jax.value_and_grad(compute_mean_loss, has_aux=True))
    (loss, metrics), gradients = jax.device_get(differentiate(params))
    param_specs = ModelSpec(saved.config).param_specs
    hf_gradients = {name: gradients[name] for name in value_head_params}
    for hf_name, [name] in map_hf_tensors(saved.config, param_specs).items():
        is_stored_transposed = is_transposed(saved.config, param_specs[name])
        hf_gradients[hf_name] = gradients[name].T if is_stored_transposed else gradients[name]
    return LossAndGradients(loss, metrics, hf_gradients)


def assert_matches_torch(actual, expected_loss, model, **extra_params):
    expected_loss.backward()
    np.testing.assert_allclose(actual.loss, expected_loss.item(), atol=1e-5)
    params = dict(model.named_parameters()) | extra_params
    expected_gradients = {name: param.grad.numpy() for name, param in params.items()}
    assert actual.gradients.keys() == expected_gradients.keys()
    assert max(np.abs(gradient).max() for gradient in expected_gradients.values()) > 0.01
    for name, expected in expected_gradients.items():
        np.testing.assert_allclose(actual.gradients[name], expected, atol=1e-5, err_msg=name)
