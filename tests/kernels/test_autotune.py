import time

import jax
import jax.numpy as jnp
import pytest

from jaxllm import Trainer
from jaxllm.kernels import autotune, registry
from jaxllm.kernels.attention import cudnn
from jaxllm.kernels.attention.dispatch import AttentionKernel, AttentionShape
from jaxllm.parallel.accelerators import ACCELERATORS, Accelerator
from jaxllm.train import checkpoint_state
from tests.gpus import isolate_autotuning, mock_cudnn, mock_h100
from tests.support import make_tiny_config

PACKED = AttentionKernel("cudnn-packed", 4)
MASKED = AttentionKernel("cudnn-masked")
REFERENCE = AttentionKernel()
PACKED_WITH_REFERENCE_FALLBACK = AttentionKernel("cudnn-packed", 4, "reference")
CANDIDATES = (PACKED, MASKED, REFERENCE)
SHAPE = AttentionShape(2, 32, 2, 1, 8, window=20, segment_count=4)
EXPERT_SHAPE = registry.GroupedMatmulShape(8, 16)


def attend_across_documents(q, k, v, segments, window, **_):
    return REFERENCE(q, k, v, 0 * segments, window)


def raise_not_implemented(*_, **__):
    raise NotImplementedError("no engine for this graph")


def mock_measurements(monkeypatch, seconds_by_kernel, wrong_kernels=()):
    """Replaces verification and timing, and returns the list in which their calls are recorded."""
    calls = []

    def verify_kernel(operation, kernel, shape):
        calls.append(("verify", kernel))
        if kernel in wrong_kernels:
            raise autotune.KernelMismatchError("is wrong.")
        return 0.0

    def time_kernel(operation, kernel, shape):
        calls.append(("time", kernel))
        return seconds_by_kernel[kernel]

    isolate_autotuning(monkeypatch)
    monkeypatch.setattr(autotune, "verify_kernel", verify_kernel)
    monkeypatch.setattr(autotune, "time_kernel", time_kernel)
    return calls


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [((1, 2, 3), PACKED), ((2, 1, 3), MASKED), ((1, 3, 2), PACKED_WITH_REFERENCE_FALLBACK)],
)
def test_the_fastest_correct_kernel_is_selected(monkeypatch, seconds, expected):
    kinds = [kernel.kind for kernel in CANDIDATES]
    mock_h100(monkeypatch, dict(zip(kinds, seconds, strict=True)))
    assert autotune.select_attention_kernel(CANDIDATES, SHAPE) == expected


@pytest.mark.parametrize(
    ("replacements", "expected_kernel", "expected_warning"),
    [
        (
            {"attend_packed": attend_across_documents},
            MASKED,
            "cudnn-packed attention kernel is skipped, which may lower the throughput: it differs",
        ),
        (
            {"attend_masked": raise_not_implemented},
            PACKED_WITH_REFERENCE_FALLBACK,
            "NotImplementedError: no engine",
        ),
        (
            {"attend_packed": raise_not_implemented, "attend_masked": attend_across_documents},
            REFERENCE,
            "cudnn-masked attention kernel is skipped",
        ),
    ],
)
def test_a_faulty_kernel_is_reported_once_and_skipped_even_if_it_was_saved(
    monkeypatch, capsys, replacements, expected_kernel, expected_warning
):
    mock_h100(monkeypatch)
    for name, replacement in replacements.items():
        monkeypatch.setattr(cudnn, name, replacement)
    actual = autotune.select_attention_kernel(CANDIDATES, SHAPE, saved_kernel=PACKED)
    assert actual == expected_kernel
    assert capsys.readouterr().err.count(expected_warning) == 1


@pytest.mark.parametrize("operation", registry.OPERATIONS.values(), ids=registry.OPERATIONS.keys())
def test_nothing_is_verified_or_timed_on_a_cpu(monkeypatch, operation):
    calls = mock_measurements(monkeypatch, {})
    for shape in operation.check_shapes.values():
        autotune.select_kernel(operation, Accelerator("cpu", "cpu"), jnp.bfloat16, shape)
    assert calls == []


def test_only_a_saved_kernel_is_verified_if_it_passes(monkeypatch):
    calls = mock_measurements(monkeypatch, {})
    assert autotune.select_attention_kernel(CANDIDATES, SHAPE, saved_kernel=MASKED) == MASKED
    assert calls == [("verify", MASKED)]


def test_a_selection_is_cached_within_the_process(monkeypatch):
    seconds = {PACKED: 2, MASKED: 1, REFERENCE: 3}
    calls = mock_measurements(monkeypatch, seconds)
    assert autotune.select_attention_kernel(CANDIDATES, SHAPE) == MASKED
    calls.clear()
    seconds[PACKED] = 0.5
    assert autotune.select_attention_kernel(list(CANDIDATES), SHAPE) == MASKED
    assert calls == []


def test_a_kernel_is_ranked_by_its_slowest_host_and_skipped_if_it_fails_on_any(monkeypatch):
    mock_measurements(monkeypatch, {PACKED: 1, MASKED: 2, REFERENCE: 3})
    # The second host verifies both fused kernels, and then times all three candidates.
    remote_outcomes = iter(
        [{"result": 0}, {"result": 0}, {"result": 9}, {"error": "failed."}, {"result": 3}]
    )
    monkeypatch.setattr(
        autotune.hosts, "run_and_all_gather", lambda function: [function(), next(remote_outcomes)]
    )
    ranking = autotune.rank_kernels(registry.ATTENTION, CANDIDATES, SHAPE)
    assert ranking == (REFERENCE, PACKED, REFERENCE)


@pytest.mark.parametrize(
    ("wrong_kernels", "expected"),
    [((), "ragged-dot"), (("ragged-dot",), "tokamax"), (("ragged-dot", "tokamax"), "tiled")],
)
def test_the_experts_get_the_fastest_fused_kernel_and_the_loop_only_if_none_passes(
    monkeypatch, wrong_kernels, expected
):
    mock_measurements(monkeypatch, {"tokamax": 3, "ragged-dot": 2, "tiled": 1}, wrong_kernels)
    candidates = ["tokamax", "ragged-dot", "tiled"]
    assert autotune.rank_kernels(registry.GROUPED_MATMUL, candidates, EXPERT_SHAPE)[0] == expected


@pytest.mark.slow
def test_a_correct_grouped_matmul_passes_verification_and_timing(monkeypatch, capsys):
    isolate_autotuning(monkeypatch)
    ranking = autotune.rank_kernels(registry.GROUPED_MATMUL, ["ragged-dot", "tiled"], EXPERT_SHAPE)
    assert ranking == ("ragged-dot", "tiled")
    assert capsys.readouterr().err == ""


def test_a_kernel_is_timed_at_the_full_shape(monkeypatch):
    mock_cudnn(monkeypatch)
    query_shapes = set()
    attend_masked = cudnn.attend_masked

    def attend_slowly(q, *arguments, **options):
        def record_and_sleep():
            query_shapes.add(q.shape)
            time.sleep(0.01)

        jax.debug.callback(record_and_sleep)
        return attend_masked(q, *arguments, **options)

    monkeypatch.setattr(cudnn, "attend_masked", attend_slowly)
    assert autotune.time_kernel(registry.ATTENTION, MASKED, SHAPE._replace(batch_size=3)) >= 0.01
    assert query_shapes == {(3, 32, 2, 8)}


@pytest.mark.parametrize(
    ("saved_accelerator", "expected_kind"), [("h100", "cudnn-masked"), ("a100", "cudnn-packed")]
)
def test_a_run_keeps_its_kernel_when_it_resumes_on_the_same_accelerator(
    corpus, tmp_path, monkeypatch, saved_accelerator, expected_kind
):
    seconds_by_kind = {"cudnn-packed": 2, "cudnn-masked": 1, "reference": 3}
    mock_h100(monkeypatch, seconds_by_kind)
    monkeypatch.setattr(
        checkpoint_state, "get_accelerator", lambda device: ACCELERATORS[saved_accelerator]
    )
    config = make_tiny_config(
        corpus, "train={steps: 1, precision: bfloat16}", "model.num_layers=1", out=tmp_path / "run"
    )
    Trainer(config).train()
    seconds_by_kind["cudnn-packed"] = 0.5
    autotune._rank_kernels.cache_clear()  # as in a new process
    assert Trainer(config).engine.step.spec.execution.attention.kind == expected_kind
