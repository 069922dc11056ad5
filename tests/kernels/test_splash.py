from functools import partial

import jax
import numpy as np
import pytest
import torch

from jaxllm.config import MeshConfig
from jaxllm.kernels.attention import splash
from jaxllm.kernels.attention.dispatch import AttentionKernel, AttentionShape
from jaxllm.kernels.autotune import verify_kernel
from jaxllm.kernels.registry import ATTENTION
from jaxllm.parallel.mesh import make_mesh


@pytest.mark.parametrize(
    ("seq_len", "head_size", "window", "device_count"), [(200, 24, None, 4), (384, 128, 70, 1)]
)
def test_splash_matches_the_reference_with_its_gradients(
    monkeypatch, use_devices, seq_len, head_size, window, device_count
):
    monkeypatch.setattr(splash, "attend", partial(splash.attend, interpret=True))
    use_devices(device_count)
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (
        rng.standard_normal((2, seq_len, head_count, head_size), np.float32)
        for head_count in (4, 2, 2, 4)
    )
    segments = np.zeros((2, seq_len), np.int32)
    segments[0] = np.repeat([1, 2, 3, 0], [1, 140, seq_len - 150, 9])

    def run_kernel(kind, *qkv):
        attend = partial(AttentionKernel(kind), segments=segments, window=window)
        output, vjp_fn = jax.vjp(attend, *qkv)
        return output, *vjp_fn(cotangent)

    with jax.set_mesh(make_mesh(MeshConfig(tensor=min(device_count, 2)))):
        splash_results = jax.jit(partial(run_kernel, "splash"))(q, k, v)
        reference_results = jax.jit(partial(run_kernel, "reference"))(q, k, v)
    for actual, expected in zip(splash_results, reference_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("kind", ["blocked", pytest.param("splash", marks=pytest.mark.slow)])
def test_a_softcap_and_sinks_give_the_results_of_the_reference(monkeypatch, kind):
    monkeypatch.setattr(splash, "attend", partial(splash.attend, interpret=True))
    shape = AttentionShape(2, 200, 4, 2, 16, window=70, softcap=2.0, has_sinks=True)
    assert verify_kernel(ATTENTION, AttentionKernel(kind), shape) < 0.01


def test_a_window_includes_the_query_and_the_preceding_keys():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 9, 2, 8), np.float32)
    actual = AttentionKernel()(q, k, v, np.ones((1, 9), np.int32), window=3)
    last_three_tokens = (torch.tensor(x[:, -3:]).transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*last_three_tokens, is_causal=True)
    np.testing.assert_allclose(actual[:, -1], expected[:, :, -1], atol=1e-5)
