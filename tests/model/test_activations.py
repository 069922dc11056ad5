import jax
import numpy as np
import torch

from jaxllm.model.activations import silu


def test_silu_and_its_gradient_match_pytorch_also_where_the_exponential_overflows():
    values = np.random.default_rng(0).normal(0, 4, 100)
    x = np.float32([*values, -1e30, -200, -88, 0, 88, 200, 1e30])
    tensor = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.silu(tensor)
    expected.sum().backward()
    actual, gradient = jax.vmap(jax.value_and_grad(silu))(x)
    np.testing.assert_allclose(actual, expected.detach(), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(gradient, tensor.grad, atol=2e-6)
