"""The train step: its gradients, its updates and its learning rate."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
import transformers
from jax._src.cudnn import fused_attention_stablehlo

from jaxllm import Trainer
from jaxllm.config import OptimizerConfig
from jaxllm.kernels.attention.dispatch import AttentionKernel
from jaxllm.tasks.pretrain import Pretrain
from jaxllm.train.step.optimizer import get_learning_rate
from tests.support import make_tiny_config
from tests.train.gradients import (
    BATCH_SIZE,
    assert_trees_close,
    load_uneven_batch,
    make_non_finite_batch,
    run_uneven_step,
)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("device_count", "settings"),
    [
        (1, ["train.micro_batch_size=6"]),
        (1, ["train.micro_batch_size=3"]),
        (1, ["train.micro_batch_size=5", "train.scan_layers=true"]),
        (8, []),
        (8, ["mesh={data: 2, fsdp: 4}", "train.micro_batch_size=1", "train.remat=full"]),
        (8, ["mesh={data: 2, fsdp: 2, tensor: 2}", "model.tie_embeddings=false"]),
        (1, ["train.remat=projections", "train.scan_layers=false"]),
        (1, ["train.remat=attention"]),
        (1, ["train.remat=qkv"]),
        pytest.param(1, ["train.remat=offload"], marks=pytest.mark.slow),
        (1, ["train.remat=full", "train.scan_layers=false"]),
    ],
    ids=str,
)
def test_gradients_do_not_depend_on_execution_settings(corpus, use_devices, device_count, settings):
    expected = run_uneven_step(corpus)
    use_devices(device_count)
    assert_trees_close(run_uneven_step(corpus, *settings), expected)


@pytest.mark.parametrize(
    ("gather_policy", "settings"),
    [
        ("tables", ["mesh={data: 2, fsdp: 4}", "train.remat=attention"]),
        ("none", ["mesh={fsdp: 4, tensor: 2}", "model={tie_embeddings: true, vocab_size: 293}"]),
    ],
)
def test_gradients_do_not_depend_on_the_gather_policy(corpus, use_devices, gather_policy, settings):
    model_settings = [setting for setting in settings if setting.startswith("model")]
    expected = run_uneven_step(corpus, *model_settings)
    use_devices(8)
    actual = run_uneven_step(
        corpus,
        *settings,
        "train.micro_batch_size=1",
        gather_policy=gather_policy,
        max_logits_per_chunk=2000,
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_gpu_code_paths_give_the_same_gradients(corpus, monkeypatch, precision, tolerance):
    """Covers the LM head's padding, its single pass over the logits, and optimization barriers."""
    settings = ["model={tie_embeddings: true, vocab_size: 293}", "train.micro_batch_size=6"]
    expected = run_uneven_step(corpus, *settings)
    train_settings = f"train={{batch_size: {BATCH_SIZE}, precision: {precision}}}"
    trainer = Trainer(make_tiny_config(corpus, *settings, train_settings))
    engine = trainer.engine
    batch = load_uneven_batch(trainer)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    compute_gradients = jax.jit(engine.step.compute_gradients)
    loss, grads, _ = compute_gradients(engine.init_state(), batch.arrays, jax.random.key(0))

    gradient_errors = [
        compute_relative_error(grads[name] / 10, first_moment)
        for name, first_moment in expected.first_moments.items()
    ]
    loss_error = abs(loss.total / loss.weight / expected.loss - 1)
    assert max(*gradient_errors, loss_error) < tolerance


def test_a_custom_loss_may_call_the_model_twice(corpus):
    def compute_loss_twice(model, batch, key):
        first = Pretrain().compute_loss(model, batch, key)
        second = Pretrain().compute_loss(model, batch, key)
        return first.total + second.total, 2 * first.weight

    def compute_grad_norm(loss=None):
        config = make_tiny_config(corpus, "train.micro_batch_size=2", "model.tie_embeddings=true")
        trainer = Trainer(config, loss=loss)
        engine = trainer.engine
        batch = engine.load_batch(trainer.setup.train, 1)
        _, metrics = engine.train(engine.init_state(), batch, 1, 0.0)
        return float(metrics["grad_norm"])

    assert compute_grad_norm(compute_loss_twice) == pytest.approx(compute_grad_norm(), rel=1e-5)


def test_bfloat16_keeps_float32_state_and_approximates_float32_gradients(corpus):
    actual = run_uneven_step(corpus, "train.precision=bfloat16", "train.micro_batch_size=3")
    expected = run_uneven_step(corpus)
    errors = jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected))
    assert 1e-4 < max(errors) < 0.03


def compute_unpacked_loss(hf_model, batches):
    """Returns the mean loss per target, with a separate forward pass for each segment."""
    token_losses = []
    for batch in batches:
        sequences = zip(batch["tokens"], batch["targets"], batch["segments"], strict=True)
        for tokens, targets, segments in sequences:
            for segment_id in set(segments) - {0}:
                in_segment = segments == segment_id
                logits = hf_model(torch.tensor(tokens[in_segment])[None]).logits[0]
                labels = torch.tensor(targets[in_segment]).long()
                losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
                token_losses.append(losses)
    return torch.cat(token_losses).mean()


@pytest.mark.parametrize("tie_embeddings", [False, True])
def test_twenty_steps_match_pytorch(corpus, tmp_path, tie_embeddings):
    settings = [
        "train={steps: 20, batch_size: 12, micro_batch_size: 6}",
        f"model.tie_embeddings={tie_embeddings}",
    ]
    # A step with a learning rate of 0 exports the initial weights.
    initial_config = make_tiny_config(
        corpus, *settings, "train.steps=1", "optimizer.lr=0", out=tmp_path / "initial"
    )
    Trainer(initial_config).train()
    optimizer_settings = "optimizer={lr: 1e-3, weight_decay: 0.1, schedule: constant, warmup: 0}"
    trainer = Trainer(make_tiny_config(corpus, *settings, optimizer_settings, out=tmp_path / "run"))
    trainer.train()
    assert trainer.setup.train.steps_per_epoch < 20  # the run includes an epoch's partial batch

    reference = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "initial/hf")
    gains = [param for param in reference.parameters() if param.ndim == 1]
    matrices = [param for param in reference.parameters() if param.ndim == 2]
    param_groups = [
        {"params": gains, "weight_decay": 0.0},
        {"params": matrices, "weight_decay": 0.1},
    ]
    adamw = torch.optim.AdamW(param_groups, lr=1e-3, betas=(0.9, 0.95))
    records = trainer.run.read_metrics()
    for record in records:
        loss = compute_unpacked_loss(reference, [trainer.batch(record["step"])])
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        assert record["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert record["grad_norm"] == pytest.approx(grad_norm.item(), abs=1e-4)

    exported = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "run/hf")
    torch.testing.assert_close(exported.state_dict(), reference.state_dict(), atol=2e-5, rtol=0)

    validation_data = trainer.setup.eval
    eval_steps = range(1, validation_data.steps_per_epoch + 1)
    eval_batches = [validation_data.get_batch(step) for step in eval_steps]
    expected_eval_loss = compute_unpacked_loss(reference, eval_batches).item()
    assert records[-1]["step"] == 20
    assert records[-1]["eval_loss"] == pytest.approx(expected_eval_loss, abs=1e-4)


def test_a_non_finite_step_donates_the_state_and_returns_it_unchanged(corpus):
    trainer = Trainer(make_tiny_config(corpus))
    engine = trainer.engine
    state = engine.init_state()
    batch = make_non_finite_batch(engine.load_batch(trainer.setup.train, 1))
    # It copies on the device first, because a NumPy view of `state` would prevent its donation.
    expected = jax.tree.map(lambda leaf: np.array(leaf + 0), state)
    next_state, metrics = engine.train(state, batch, 1, 1e-3)
    assert not metrics["finite"]
    assert state.params["embedding"].is_deleted()
    jax.tree.map(np.testing.assert_array_equal, next_state, expected)


@pytest.mark.parametrize("scan_layers", [False, True])
def test_a_batch_without_targets_applies_only_weight_decay_and_not_to_norms(corpus, scan_layers):
    settings = ["optimizer.weight_decay=0.5", f"train.scan_layers={scan_layers}"]
    trainer = Trainer(make_tiny_config(corpus, *settings))
    engine = trainer.engine
    batch = engine.load_batch(trainer.setup.train, 1)
    empty_batch = batch._replace(arrays=jax.tree.map(lambda array: 0 * array, batch.arrays))
    state, metrics = engine.train(engine.init_state(), empty_batch, 1, 0.1)
    assert metrics["loss"] == 0
    assert metrics["finite"]
    for name, initial_value in engine.init_state().params.items():
        decay_factor = 1 if "norm" in name else 0.95
        np.testing.assert_allclose(state.params[name], initial_value * decay_factor, rtol=1e-6)


def test_evaluation_does_not_depend_on_the_batch_size(corpus):
    def evaluate(batch_size):
        return Trainer(make_tiny_config(corpus, f"train.batch_size={batch_size}")).evaluate()

    expected = pytest.approx(evaluate(1), rel=1e-6)
    assert evaluate(4) == expected
    assert evaluate(13) == expected


@pytest.mark.parametrize(
    ("schedule", "hf_schedule", "hf_options"),
    [
        ("cosine", "cosine", {}),
        ("linear", "linear", {}),
        ("constant", "constant_with_warmup", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 20, "decay_type": "linear"}),
    ],
)
def test_schedules_match_transformers(schedule, hf_schedule, hf_options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = transformers.get_scheduler(hf_schedule, optimizer, 7, 100, hf_options)
    (get_hf_learning_rate,) = scheduler.lr_lambdas
    config = OptimizerConfig(lr=1.0, schedule=schedule, warmup=0.07)
    steps = range(1, 101)
    # The first step of transformers has a learning rate of 0, which jaxllm's warmup omits.
    expected = [get_hf_learning_rate(step if step <= 7 else step - 1) for step in steps]
    actual = [get_learning_rate(config, step, 100) for step in steps]
    assert actual == pytest.approx(expected)


def test_the_gpu_step_lowers_to_cudnn_on_a_mesh(corpus, use_devices, monkeypatch):
    """Lowering is the last stage that works without a GPU."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda _: True)
    use_devices(2)
    settings = ["train.precision=bfloat16", "train.remat=full", "train.micro_batch_size=1"]
    trainer = Trainer(make_tiny_config(corpus, *settings))
    engine = trainer.engine
    batch = engine.load_batch(trainer.setup.train, 1)
    inputs = (engine.abstract_state, batch.arrays, np.float32(0), np.zeros(2, np.uint32))
    for kernel in (AttentionKernel("cudnn-packed", 4), AttentionKernel("cudnn-masked")):
        spec = engine.step.spec.with_execution(attention=kernel)
        step = dataclasses.replace(engine.step, spec=spec)
        with jax.set_mesh(engine.mesh):
            traced = jax.jit(step.train).trace(*inputs)
            assert "dot_product_attention_bwd" in str(traced.jaxpr)
            assert "__cudnn$fmha" in traced.lower(lowering_platforms=("cuda",)).as_text()
