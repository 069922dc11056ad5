"""Short runs of small models through the public API. Each writes below its `directory`."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm.check.definition import Measurements, require
from jaxllm.check.records import PROMPTS, Records
from jaxllm.config import Config
from jaxllm.config.sources import flatten
from jaxllm.infer import scoring
from jaxllm.infer.model import load
from jaxllm.train.callbacks import Event
from jaxllm.trainer import Trainer

# One layer keeps compilation short. A head size of 64 and a hidden size of 128 are the smallest
# that every fused kernel supports.
_MODEL = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_layers": 1,
    "num_heads": 2,
    "num_kv_heads": 1,
}
_PRETRAINING = {
    "model": _MODEL,
    "tokenizer": {"vocab_size": 512},
    "data": {"train": "sample:python", "seq_len": 128},
    "optimizer": {"lr": 3e-3},
}
_STEP_COUNT = 20
_COMMON_SETTINGS = {
    "train": {"steps": _STEP_COUNT, "batch_size": 8, "log_every": 1, "sample_prompts": []},
    "data.eval_fraction": 0,
    "cluster.num_processes": 1,
    "track.tensorboard": False,
}
_CURVE_TOLERANCES = {"bfloat16": 0.01, "fp8": 0.03}  # relative to the float32 loss of the same step
_RESUME_TOLERANCE = 1e-3  # a GPU's reductions are not bitwise reproducible
_LOGPROB_TOLERANCE = 0.05  # nats for each token, in bfloat16 against float32


def _build_trainer(
    output_directory: Path, *settings: dict[str, Any], **trainer_options: Any
) -> Trainer:
    """Later `settings` override earlier ones."""
    flat_settings: dict[str, Any] = {}
    for overrides in (_COMMON_SETTINGS, *settings):
        flat_settings |= flatten(overrides)
    return Trainer(Config.load(None, out=output_directory, **flat_settings), **trainer_options)


def _train(trainer: Trainer, metric: str = "loss") -> list[float]:
    """Trains to the end, and returns `metric` of every step."""
    skipped_count = trainer.train()["skipped_steps"]
    require(skipped_count == 0, f"{skipped_count} steps had a non-finite loss or gradient.")
    return [record[metric] for record in trainer.run.read_metrics()]


def _train_base_model(directory: Path) -> Trainer:
    """Pretrains in float32, which uses no fused kernel. A second call finds the run finished."""
    trainer = _build_trainer(directory / "base", _PRETRAINING, {"train.precision": "float32"})
    if not trainer.run.hf.exists():
        _train(trainer)
    return trainer


def _require_falling_loss(losses: Sequence[float]) -> Measurements:
    final_loss = statistics.mean(losses[-3:])
    require(
        final_loss < 0.95 * losses[0],
        f"The loss went from {losses[0]:.4g} to {final_loss:.4g}, and did not fall.",
    )
    return {"first_loss": losses[0], "final_loss": final_loss}


def _require_same_curve(
    actual: Sequence[float], expected: Sequence[float], tolerance: float
) -> Measurements:
    difference = max(
        abs(loss / expected_loss - 1) for loss, expected_loss in zip(actual, expected, strict=True)
    )
    require(
        difference < tolerance,
        f"The losses differ by up to {difference:.2%}, above the limit of {tolerance:.1%}.",
    )
    return {"max_relative_difference": difference}


def _get_kernel_names(trainer: Trainer) -> Measurements:
    execution = trainer.engine.step.spec.execution
    names: Measurements = {"attention": execution.attention.kind}
    if trainer.setup.config.model.num_experts:
        names["grouped_matmul"] = execution.grouped_matmul
    return names


def check_pretraining(directory: Path) -> Measurements:
    records = _train_base_model(directory).run.read_metrics()
    return _require_falling_loss([record["loss"] for record in records])


def check_precision(directory: Path, precision: str) -> Measurements:
    """The loss curve in `precision` must follow that in float32."""
    expected = [record["loss"] for record in _train_base_model(directory).run.read_metrics()]
    trainer = _build_trainer(directory / precision, _PRETRAINING, {"train.precision": precision})
    measurements = _require_same_curve(_train(trainer), expected, _CURVE_TOLERANCES[precision])
    return measurements | _get_kernel_names(trainer)


class _Interrupted(Exception):
    pass


def _interrupt_after_checkpoint(event: Event) -> None:
    if event.step == _STEP_COUNT // 2 + 2:
        raise _Interrupted


def check_resume(directory: Path) -> Measurements:
    """A resumed run with scanned and rematerialized layers must match an uninterrupted one."""
    checkpoint_step = _STEP_COUNT // 2
    settings = {
        "model.num_layers": 2,
        "train": {"scan_layers": True, "remat": "full"},
        "checkpoint.every": checkpoint_step,
    }
    expected = _train(_build_trainer(directory / "uninterrupted", _PRETRAINING, settings))
    with suppress(_Interrupted):
        _build_trainer(
            directory / "resumed", _PRETRAINING, settings, callbacks=[_interrupt_after_checkpoint]
        ).train()
    trainer = _build_trainer(directory / "resumed", _PRETRAINING, settings)
    first_step = trainer.setup.completed_steps
    require(
        first_step == checkpoint_step,
        f"The run resumed after step {first_step}, not {checkpoint_step}.",
    )
    return _require_same_curve(_train(trainer), expected, _RESUME_TOLERANCE)


def check_architecture(directory: Path, model_settings: dict[str, Any]) -> Measurements:
    trainer = _build_trainer(
        directory / model_settings["family"], _PRETRAINING, {"model": model_settings}
    )
    return _require_falling_loss(_train(trainer)) | _get_kernel_names(trainer)


def check_fine_tuning(
    directory: Path,
    name: str,
    settings: dict[str, Any],
    records: Records,
    first_loss: float | None = None,
) -> Measurements:
    """The loss must fall, and start at `first_loss` if the objective's formula gives one."""
    base_settings = {"init": _train_base_model(directory).run.path, "optimizer.lr": 3e-3}
    losses = _train(_build_trainer(directory / name, base_settings, settings, train_data=records))
    if first_loss is not None:
        require(
            abs(losses[0] - first_loss) < 0.02,
            f"The first loss is {losses[0]:.4f}, not {first_loss:.4f}.",
        )
    return _require_falling_loss(losses)


def check_distillation(directory: Path) -> Measurements:
    teacher_settings = {
        "objective": "distill",
        "distill.teacher": _train_base_model(directory).run.path,
    }
    student_settings = {key: value for key, value in _PRETRAINING.items() if key != "tokenizer"}
    trainer = _build_trainer(directory / "distill", student_settings, teacher_settings)
    return _require_falling_loss(_train(trainer))


def _reward_letter_e(completions: list[str], **_: Any) -> list[float]:
    return [float(completion.count("e")) for completion in completions]


def check_reinforcement_learning(directory: Path, objective: str) -> Measurements:
    """The policy must learn to write a rewarded letter more often."""
    settings = {
        "objective": objective,
        "init": _train_base_model(directory).run.path,
        "optimizer.lr": 3e-3,
        objective: {"max_tokens": 4, "group_size": 8, "passes": 1},
    }
    trainer = _build_trainer(
        directory / objective, settings, train_data=PROMPTS, rewards=[_reward_letter_e]
    )
    rewards = _train(trainer, "reward")
    final_reward = statistics.mean(rewards[-3:])
    require(
        final_reward > 1.5 * rewards[0],
        f"The mean reward went from {rewards[0]:.3g} to {final_reward:.3g}, "
        "and did not rise by half.",
    )
    return {"first_reward": rewards[0], "final_reward": final_reward}


def check_sampling(directory: Path) -> Measurements:
    """Decoding with a KV cache must give the log-probabilities of an uncached float32 pass."""
    model_directory = str(_train_base_model(directory).run.hf)
    model = load(model_directory)
    prompts = [
        "The",
        "A class definition is an executable statement that",
        "Sequences and mappings",
    ]
    completions = model.complete(prompts, max_tokens=24, temperature=1.0, seed=0)
    windows = []
    for prompt, completion in zip(prompts, completions, strict=True):
        token_ids = model.prompter.encode(prompt)
        for token_id in completion.tokens:
            token_ids = [*token_ids, token_id]
            windows.append(scoring.Window(token_ids, scored_count=1))
    float32_model = load(model_directory, dtype="float32")
    expected = [score.logprob for score in scoring.score_windows(float32_model.on_devices, windows)]
    actual = np.concatenate([completion.logprobs for completion in completions])
    difference = float(np.abs(actual - expected).max())
    require(
        difference < _LOGPROB_TOLERANCE,
        f"A sampled token's log-probability is off by {difference:.3g}.",
    )
    return {"max_logprob_difference": difference}


def measure_speed(directory: Path, recipe: str, per_device_batch_size: int) -> Measurements:
    """Trains the model of `recipe`, and takes the median throughput after a warm-up."""
    recipe_config = Config.load(recipe)
    settings = {
        "model": recipe_config.model.model_dump(exclude_unset=True),
        # The sample corpus is too short to fill the tokenizer's vocabulary.
        "model.vocab_size": recipe_config.tokenizer.vocab_size,
        "tokenizer.vocab_size": recipe_config.tokenizer.vocab_size,
        "data": {"train": "sample:python", "seq_len": recipe_config.data.seq_len},
        "train": {
            "steps": 60,
            "log_every": 10,
            "batch_size": per_device_batch_size * jax.local_device_count(),
        },
        "optimizer.lr": 3e-4,
    }
    trainer = _build_trainer(directory / "speed", settings)
    tokens_per_second = statistics.median(_train(trainer, "tokens_per_s")[1:])
    mfu_values = [record["mfu"] for record in trainer.run.read_metrics()[1:]]
    # The peak FLOP/s of a CPU is unknown.
    mfu = None if None in mfu_values else statistics.median(mfu_values)
    return {"tokens_per_s": round(tokens_per_second), "mfu": mfu} | _get_kernel_names(trainer)
