"""The numerics of fp8 training. A CPU rounds to 8 bits as a GPU does, only more slowly."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxllm import Trainer, UserError
from jaxllm.kernels import fp8
from jaxllm.kernels.weight import Gradient, Weight
from jaxllm.model.stacking import unstack_layers
from jaxllm.parallel.accelerators import Accelerator
from tests.support import make_tiny_config, read_metrics
from tests.train.gradients import make_non_finite_batch


@pytest.fixture
def fp8_on_cpu(monkeypatch):
    monkeypatch.setattr(Accelerator, "has_fp8", True)


def test_hardware_without_fp8_is_rejected(corpus):
    with pytest.raises(UserError, match=r"fp8 needs an NVIDIA GPU.*not cpu"):
        Trainer(make_tiny_config(corpus, "train.precision=fp8")).evaluate()


def round_with_pytorch(array, amax, dtype):
    """Quantizes `array` to `dtype` with a power-of-two scale for `amax`, and dequantizes it."""
    dtype_max = torch.finfo(dtype).max
    scale = np.float32(2 ** np.ceil(np.log2(amax / dtype_max)))
    quantized = torch.tensor(array / scale).clamp(-dtype_max, dtype_max).to(dtype)
    return quantized.float().numpy() * scale


def test_the_matmul_and_its_gradients_match_pytorch_float8():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((24, 32), np.float32)
    matrix = rng.standard_normal((32, 16), np.float32)
    cotangent = rng.standard_normal((24, 16), np.float32)
    cotangent *= 1e-7  # far below the unscaled range of e5m2
    input_amax = 1.5  # too low, so the largest inputs saturate
    cotangent_amax = 4e-7

    rounded_x = round_with_pytorch(x, input_amax, torch.float8_e4m3fn)
    rounded_matrix = round_with_pytorch(matrix, np.abs(matrix).max(), torch.float8_e4m3fn)
    rounded_cotangent = round_with_pytorch(cotangent, cotangent_amax, torch.float8_e5m2)
    expected_results = [
        rounded_x @ rounded_matrix,
        rounded_cotangent @ rounded_matrix.T,
        rounded_x.T @ rounded_cotangent,
        np.array([np.abs(x).max(), np.abs(cotangent).max()]),
    ]

    recent_amax = jnp.array([input_amax, cotangent_amax])
    operand = fp8.quantize_operand(Weight(jnp.asarray(matrix)), recent_amax)

    def multiply(x, grad_placeholder):
        return fp8.matmul(x, Weight(matrix, grad_placeholder, operand))

    output, vjp_fn = jax.vjp(multiply, x, Gradient(jnp.zeros(matrix.shape), jnp.zeros(2)))
    actual_results = [output, *jax.tree.leaves(vjp_fn(cotangent))]
    for actual, expected in zip(actual_results, expected_results, strict=True):
        tolerance = 1e-5 * np.abs(expected).min() + 1e-6 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=tolerance)


def run_first_step(corpus, *settings):
    """Returns the engine, the batch of step 1, and the state after that step."""
    trainer = Trainer(make_tiny_config(corpus, "train.precision=fp8", *settings))
    engine = trainer.engine
    batch = engine.load_batch(trainer.setup.train, 1)
    state, _ = engine.train(engine.init_state(), batch, 1, 1e-3)
    return engine, batch, state


@pytest.mark.slow
def test_amax_is_the_maximum_over_micro_batches_and_devices(corpus, fp8_on_cpu, use_devices):
    _, _, single_device_state = run_first_step(corpus)
    expected = single_device_state.fp8_state
    assert len(expected) == 14
    for amax_history in jax.device_get(expected).values():
        assert amax_history[-1].all()
        assert not amax_history[:-1].any()

    use_devices(2)
    _, _, sharded_state = run_first_step(corpus, "train.micro_batch_size=1", "train.remat=full")
    actual = unstack_layers(sharded_state.fp8_state)
    # A sum would be about 4 times as large.
    jax.tree.map(partial(np.testing.assert_allclose, rtol=0.15), actual, expected)


def test_a_skipped_step_leaves_the_amax_history_unchanged(corpus, fp8_on_cpu):
    engine, batch, state = run_first_step(corpus)
    expected = jax.device_get(jax.tree.map(jnp.copy, state.fp8_state))
    next_state, _ = engine.train(state, make_non_finite_batch(batch), 2, 1e-3)
    jax.tree.map(np.testing.assert_array_equal, next_state.fp8_state, expected)


def test_an_fp8_run_approximates_bfloat16_and_resumes_exactly(corpus, fp8_on_cpu, tmp_path):
    def train(precision):
        settings = [
            "train={steps: 40, eval_every: 40}",
            "checkpoint.every=20",
            f"train.precision={precision}",
        ]
        return Trainer(make_tiny_config(corpus, *settings, out=tmp_path / precision)).train()

    fp8_loss = train("fp8")["eval_loss"]
    bfloat16_loss = train("bfloat16")["eval_loss"]
    assert fp8_loss != bfloat16_loss
    assert fp8_loss == pytest.approx(bfloat16_loss, rel=0.005)

    uninterrupted_records = read_metrics(tmp_path / "fp8")
    shutil.rmtree(tmp_path / "fp8/checkpoints/40")
    train("fp8")
    assert read_metrics(tmp_path / "fp8") == uninterrupted_records


def test_a_branch_may_enable_fp8(corpus, fp8_on_cpu, tmp_path):
    Trainer(make_tiny_config(corpus, "train.steps=1", out=tmp_path / "parent")).train()
    settings = [f"resume_from={tmp_path / 'parent'}", "train={steps: 2, precision: fp8}"]
    last_record = Trainer(make_tiny_config(corpus, *settings, out=tmp_path / "branch")).train()
    assert last_record["skipped_steps"] == 0
