import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax._src.cudnn import fused_attention_stablehlo

from jaxllm.config import MeshConfig
from jaxllm.data.layouts.sequences import count_max_segments
from jaxllm.kernels.attention import cudnn
from jaxllm.kernels.attention.dispatch import (
    AttentionKernel,
    AttentionShape,
    list_attention_kernels,
)
from jaxllm.parallel.accelerators import ACCELERATORS, Accelerator
from jaxllm.parallel.mesh import make_mesh
from tests.gpus import emulate_cudnn_attention


def test_the_reference_is_pytorch_attention_on_each_document_alone():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 20, head_count, 8), np.float32) for head_count in (4, 2, 2))
    actual = AttentionKernel()(q, k, v, np.repeat([[1, 2, 3, 0]], [1, 9, 6, 4], axis=1))
    for document in (slice(0, 1), slice(1, 10), slice(10, 16)):
        document_qkv = (torch.tensor(x[:, document]).transpose(1, 2) for x in (q, k, v))
        expected = torch.nn.functional.scaled_dot_product_attention(
            *document_qkv, is_causal=True, enable_gqa=True
        )
        np.testing.assert_allclose(actual[:, document], expected.transpose(1, 2), atol=1e-5)


def test_cudnn_receives_only_the_offsets_of_documents():
    segments = np.array([[1, 2, 2, 2, 0, 0], [0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 2]])
    lengths, offsets = cudnn.build_segment_table(segments, 3)
    assert lengths.tolist() == [[1, 3, 2], [6, -1, -1], [5, 1, -1]]
    assert offsets.tolist() == [[0, 1, 4, -1], [0, -1, -1, -1], [0, 5, -1, -1]]
    assert count_max_segments(segments) == 3


@pytest.mark.parametrize(
    ("accelerator_name", "dtype", "shape", "segment_count", "expected_kinds"),
    [
        (
            "h100",
            jnp.bfloat16,
            (32, 1024, 12, 12, 64),
            7,
            "cudnn-packed cudnn-masked mosaic reference",
        ),
        (
            "b200",
            jnp.bfloat16,
            (8, 1024, 8, 4, 256),
            7,
            "cudnn-packed cudnn-masked mosaic reference",
        ),
        ("h100", jnp.bfloat16, (8, 2048, 32, 8, 64), 64, "cudnn-masked mosaic reference"),
        ("h100", jnp.bfloat16, (4, 8192, 32, 8, 128), 10, "mosaic cudnn-masked blocked"),
        ("a100", jnp.bfloat16, (32, 1024, 12, 12, 64), 7, "cudnn-masked mosaic reference"),
        ("a100", jnp.bfloat16, (8, 1024, 8, 4, 256), 7, "mosaic reference"),
        ("rtx5090", jnp.bfloat16, (8, 1024, 8, 4, 64), 7, "cudnn-packed cudnn-masked reference"),
        ("h100", jnp.float32, (32, 1024, 12, 12, 64), 7, "reference"),
        ("h100", jnp.bfloat16, (32, 1024, 12, 12, 20), 7, "reference"),
        ("v6e", jnp.bfloat16, (32, 1024, 12, 12, 20), 7, "splash splash reference"),
        ("cpu", jnp.bfloat16, (32, 1024, 12, 12, 64), 7, "blocked"),
        ("cpu", jnp.float32, (32, 128, 12, 12, 64), 7, "reference"),
    ],
)
def test_the_candidates_depend_on_the_hardware_and_the_data(
    accelerator_name, dtype, shape, segment_count, expected_kinds
):
    accelerator = ACCELERATORS.get(accelerator_name, Accelerator("cpu", "cpu"))
    attention_shape = AttentionShape(*shape, segment_count=segment_count)
    candidates = list_attention_kernels(accelerator, dtype, attention_shape)
    assert [kernel.kind for kernel in candidates] == expected_kinds.split()


def test_a_batch_with_too_many_segments_gets_the_masked_kernel():
    packed = AttentionKernel("cudnn-packed", 4)
    assert packed.select_for_segments(4) == packed
    assert packed.select_for_segments(5) == AttentionKernel("cudnn-masked")


def test_cudnn_receives_the_sequences_and_heads_of_one_device(monkeypatch, use_devices):
    use_devices(4)
    query_shapes = []

    def record_and_attend(q, *arguments, **options):
        query_shapes.append(q.shape)
        return emulate_cudnn_attention(q, *arguments, **options)

    monkeypatch.setattr(fused_attention_stablehlo, "dot_product_attention", record_and_attend)
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 33, 4, 8), np.float32)
    segments = np.tile(np.repeat([1, 2], [10, 23]), (4, 1))
    attend = jax.jit(AttentionKernel("cudnn-packed", 2).__call__, static_argnums=4)
    with jax.set_mesh(make_mesh(MeshConfig(tensor=2))):
        actual = attend(q, k, v, segments, 5)
    np.testing.assert_allclose(actual, AttentionKernel()(q, k, v, segments, 5), atol=1e-5)
    assert query_shapes[0] == (2, 34, 2, 8)
