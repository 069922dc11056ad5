import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxllm.config import MeshConfig
from jaxllm.kernels.logprobs import compute_token_logprobs
from jaxllm.kernels.weight import to_weight
from jaxllm.parallel.mesh import make_mesh


@pytest.mark.parametrize(
    ("mesh", "max_logits_per_chunk", "scored_fraction", "softcap"),
    [
        ({}, 1 << 20, 0.5, None),
        ({}, 50 * 7, 0.3, 2),
        ({}, 50 * 7, 0, None),
        ({}, 1, 1, None),
        ({"data": 2, "fsdp": 2, "tensor": 2}, 150, 0.5, 2),
    ],
)
def test_logprobs_entropy_and_gradients_match_pytorch(
    use_devices, mesh, max_logits_per_chunk, scored_fraction, softcap
):
    rng = np.random.default_rng(0)
    hidden, lm_head, cotangent = (
        rng.normal(size=shape).astype(np.float32) for shape in [(4, 11, 8), (50, 8), (4, 11)]
    )
    targets = rng.integers(50, size=(4, 11))
    loss_mask = rng.random((4, 11)) < scored_fraction
    temperature = 0.6

    def compute_loss(hidden, lm_head):
        weight = dataclasses.replace(to_weight(lm_head, lm_head.dtype), softcap=softcap)
        logprobs, entropy = compute_token_logprobs(
            hidden,
            weight,
            jnp.array(targets),
            jnp.array(loss_mask),
            max_logits_per_chunk,
            temperature,
        )
        return (logprobs * cotangent).sum(), (logprobs, entropy)

    use_devices(8 if mesh else 1)
    with jax.set_mesh(make_mesh(MeshConfig(**mesh))):
        gradients, values = jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(hidden, lm_head)

    torch_hidden = torch.tensor(hidden, requires_grad=True)
    torch_head = torch.tensor(lm_head, requires_grad=True)
    torch_mask = torch.tensor(loss_mask)
    logits = torch_hidden @ torch_head.T
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    logprobs = distribution.log_prob(torch.tensor(targets)) * torch_mask
    logprobs.backward(torch.tensor(cotangent))
    entropy = distribution.entropy() * torch_mask
    expected_arrays = [logprobs, entropy, torch_hidden.grad, torch_head.grad]
    for actual, expected in zip([*values, *gradients], expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=2e-5, rtol=1e-5)
