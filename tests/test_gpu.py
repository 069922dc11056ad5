"""`pytest -m gpu` runs these on an NVIDIA GPU, and fails without one. Otherwise they use mocks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import Trainer
from jaxllm.config import ModelConfig
from jaxllm.data.layouts.sequences import count_max_segments
from jaxllm.kernels.attention.dispatch import AttentionKernel, AttentionShape
from jaxllm.kernels.autotune import TOLERANCE, verify_kernel
from jaxllm.kernels.registry import ATTENTION, DECODE_ATTENTION
from jaxllm.model.rope import compute_rotation
from jaxllm.parallel.accelerators import ACCELERATORS, Topology
from tests.gpus import mock_h100
from tests.support import make_documents, make_tiny_config, read_metrics, write_jsonl


@pytest.fixture(autouse=True, params=[pytest.param("gpu", marks=pytest.mark.gpu), "cpu"])
def platform(request, monkeypatch):
    assert jax.default_backend() == request.param
    if request.param == "cpu":
        mock_h100(monkeypatch)


def make_kernel_or_skip(kind, max_segments, head_size=64):
    is_packed = kind == "cudnn-packed"
    needs_hopper = is_packed or head_size > 128
    if needs_hopper and Topology.from_local_devices().accelerator.capability < 9:
        pytest.skip("needs Hopper or later")
    return AttentionKernel(kind, max_segments if is_packed else 0)


@pytest.mark.parametrize("kind", ["cudnn-packed", "cudnn-masked"])
@pytest.mark.parametrize(
    ("seq_len", "head_size", "max_segments"), [(192, 64, 4), (256, 256, 16), (101, 32, 1)]
)
def test_cudnn_matches_the_reference_forward_and_backward(kind, seq_len, head_size, max_segments):
    kernel = make_kernel_or_skip(kind, max_segments, head_size)
    assert verify_kernel(ATTENTION, kernel, AttentionShape(1, seq_len, 4, 2, head_size)) < 0.01


@pytest.mark.parametrize("kind", ["cudnn-packed", "cudnn-masked"])
def test_changing_one_document_does_not_change_the_following_ones(kind):
    segments = np.repeat([[1, 2, 3]], [100, 1, 155], axis=1)
    attend = jax.jit(make_kernel_or_skip(kind, count_max_segments(segments)).__call__)
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 256, 4, 64), jnp.bfloat16)
    before = attend(q, k, v, segments)
    after = attend(q, k.at[0, 50].add(1), v.at[0, 50].add(1), segments)
    assert (before[:, 100:] == after[:, 100:]).all()
    assert (before[:, 50:100] != after[:, 50:100]).any()


@pytest.mark.parametrize(("head_count", "kv_head_count", "head_size"), [(9, 3, 64), (4, 4, 128)])
def test_cudnn_decoding_matches_the_reference_at_every_cache_length(
    head_count, kv_head_count, head_size
):
    shape = AttentionShape(8, 256, head_count, kv_head_count, head_size)
    assert verify_kernel(DECODE_ATTENTION, "cudnn", shape) < TOLERANCE


def test_mosaic_matches_the_reference_forward_and_backward(monkeypatch):
    base = pytest.importorskip("tokamax._src.ops.attention.base")
    if jax.default_backend() == "cpu":  # tokamax's reference implementation reads the same mask
        monkeypatch.setattr("jaxllm.kernels.attention.mosaic.KERNEL", base.DotProductAttention())
    elif Topology.from_local_devices().accelerator.capability >= 11:
        pytest.skip("tokamax has no kernel for this GPU")
    shape = AttentionShape(1, 200, 4, 2, 64, window=40)
    assert verify_kernel(ATTENTION, AttentionKernel("mosaic"), shape) < 0.01


def test_mosaic_gives_the_same_results_when_it_splits_large_value_heads(monkeypatch):
    base = pytest.importorskip("tokamax._src.ops.attention.base")
    monkeypatch.setattr(
        "jaxllm.kernels.attention.mosaic.get_accelerator", lambda device: ACCELERATORS["rtx4090"]
    )
    monkeypatch.setattr(
        "jaxllm.kernels.attention.mosaic._build_small_tile_kernel",
        lambda head_size: base.DotProductAttention(),
    )
    shape = AttentionShape(1, 128, 2, 1, 256, softcap=50.0)
    assert verify_kernel(ATTENTION, AttentionKernel("mosaic"), shape) < 0.01


def test_rope_is_exact_at_long_positions():
    positions = np.array([[257, 2049, 32767]])
    frequencies = 1e4 ** (-np.arange(32) / 32)
    cos, _ = jax.jit(partial(compute_rotation, ModelConfig(head_dim=64)))(positions, positions)
    np.testing.assert_allclose(cos[0, :, 0], np.cos(positions.T * frequencies), atol=4e-3)


@pytest.mark.parametrize("remat", ["none", "full"])
def test_bfloat16_on_cudnn_matches_float32_in_a_run_with_many_short_documents(
    tmp_path, monkeypatch, remat
):
    # On sequences this short, the reference might be the fastest.
    monkeypatch.setattr("jaxllm.kernels.registry._MAX_TIMED_FALLBACK_SCORE_BYTES", 0)
    documents = make_documents(60, words=(150, 300)) + make_documents(12, words=(1, 2))
    corpus = write_jsonl(tmp_path / "a.jsonl", documents)
    settings = (
        "model={hidden_size: 64, num_layers: 1}",
        "data.seq_len=128",
        "train.epochs=1",
        "train.micro_batch_size=2",
        f"train.remat={remat}",
    )
    loss_curves = []
    for precision in ("float32", "bfloat16"):
        run_directory = tmp_path / precision
        config = make_tiny_config(
            corpus, *settings, f"train.precision={precision}", out=run_directory
        )
        trainer = Trainer(config)
        trainer.train()
        loss_curves.append([record["loss"] for record in read_metrics(run_directory)])
    assert trainer.engine.step.spec.execution.attention.kind.startswith("cudnn")
    np.testing.assert_allclose(*loss_curves, rtol=0.02)
