import jax
import numpy as np
import pytest
import torch

from jaxllm.config import MeshConfig
from jaxllm.kernels.attention.dispatch import AttentionKernel
from jaxllm.parallel.mesh import make_mesh


def make_segments(rng, seq_len):
    positions = np.arange(seq_len)
    boundaries = np.sort(rng.integers(0, seq_len, 4))
    random_documents_and_padding = (boundaries.searchsorted(positions, side="right") + 1) % 5
    one_token_documents = positions + 1
    one_document = np.ones_like(positions)
    only_padding = np.zeros_like(positions)
    return np.stack([random_documents_and_padding, one_token_documents, one_document, only_padding])


def run_pytorch(arrays, segments, window):
    seq_len = segments.shape[1]
    positions = np.arange(seq_len)
    mask = (segments[:, :, None] == segments[:, None]) & np.tri(seq_len, dtype=bool)
    mask &= positions[:, None] - positions < (window or seq_len)
    *inputs, cotangent = (torch.tensor(x, requires_grad=True) for x in arrays)
    output = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in inputs), torch.tensor(mask)[:, None], enable_gqa=True
    ).transpose(1, 2)
    return output, *torch.autograd.grad(output, inputs, cotangent)


@pytest.mark.parametrize(
    ("seq_len", "window", "device_count"), [(256, None, 1), (333, 140, 1), (300, None, 4)]
)
def test_outputs_and_gradients_match_pytorch_on_packed_sequences(
    use_devices, seq_len, window, device_count
):
    use_devices(device_count)
    kernel = AttentionKernel("blocked")

    @jax.jit
    def run_kernel(q, k, v, cotangent, segments):
        output, vjp_fn = jax.vjp(lambda *qkv: kernel(*qkv, segments, window), q, k, v)
        return output, *vjp_fn(cotangent)

    for seed in range(5):
        rng = np.random.default_rng(seed)
        arrays = [
            3 * rng.standard_normal((4, seq_len, head_count, 8), np.float32)
            for head_count in (4, 2, 2, 4)
        ]
        segments = make_segments(rng, seq_len)
        with jax.set_mesh(make_mesh(MeshConfig(tensor=min(device_count, 2)))):
            results = run_kernel(*arrays, segments)
        for actual, expected in zip(results, run_pytorch(arrays, segments, window), strict=True):
            np.testing.assert_allclose(actual, expected.detach(), atol=1e-3, rtol=1e-4)
