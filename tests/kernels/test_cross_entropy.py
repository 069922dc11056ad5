from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxllm.kernels.cross_entropy import (
    compute_linear_cross_entropy,
    compute_reference_cross_entropy,
)

CHUNKINGS = [(1, False), (400, False), (10**6, False), (200, True), (10**6, True)]
CHUNKED_LOSSES = [
    partial(compute_linear_cross_entropy, max_logits_per_chunk=max_logits_per_chunk, sparse=sparse)
    for max_logits_per_chunk, sparse in CHUNKINGS
]


@pytest.mark.parametrize("compute_loss", [compute_reference_cross_entropy, *CHUNKED_LOSSES])
def test_the_loss_and_both_gradients_match_pytorch(compute_loss):
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((3, 7, 16), np.float32)
    lm_head = rng.standard_normal((50, 16), np.float32)
    targets = rng.integers(0, 50, (3, 7))
    weights = rng.choice([0, 0.5, 1], (3, 7)).astype(np.float32)

    torch_hidden = torch.tensor(hidden, requires_grad=True)
    torch_head = torch.tensor(lm_head, requires_grad=True)
    logits = (torch_hidden @ torch_head.T).flatten(0, 1)
    token_losses = torch.nn.functional.cross_entropy(
        logits, torch.tensor(targets).flatten(), reduction="none"
    )
    expected = 0.3 * token_losses @ torch.tensor(weights).flatten()
    expected.backward()

    def compute_scaled_loss(hidden, lm_head):
        return 0.3 * compute_loss(hidden, lm_head, targets, weights)

    compute_with_gradients = jax.jit(jax.value_and_grad(compute_scaled_loss, (0, 1)))
    training_loss, (d_hidden, d_head) = compute_with_gradients(hidden, lm_head)
    evaluation_loss = jax.jit(compute_scaled_loss)(hidden, lm_head)
    np.testing.assert_allclose([training_loss, evaluation_loss], expected.item(), rtol=1e-5)
    np.testing.assert_allclose(d_hidden, torch_hidden.grad, atol=1e-5)
    np.testing.assert_allclose(d_head, torch_head.grad, atol=1e-5)


def test_the_logits_of_all_tokens_are_never_materialized():
    token_count = 8192
    vocab_size = 16384
    hidden = jax.ShapeDtypeStruct((token_count, 16), jnp.float32)
    lm_head = jax.ShapeDtypeStruct((vocab_size, 16), jnp.float32)
    targets = jax.ShapeDtypeStruct((token_count,), jnp.int32)
    weights = jax.ShapeDtypeStruct((token_count,), jnp.float32)
    grad_fn = jax.grad(partial(compute_linear_cross_entropy, max_logits_per_chunk=1 << 21), (0, 1))
    compiled = jax.jit(grad_fn).lower(hidden, lm_head, targets, weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * token_count * vocab_size / 10
