"""Signals, timed saves and buckets, in one process."""

import itertools
import shutil
import signal

import pytest

from jaxllm import Config, Trainer, TrainingError, UserError
from jaxllm.runs.run_directory import RunDirectory
from jaxllm.train.engine import Engine
from tests.support import make_tiny_config, read_metrics

SETTINGS = ("train={steps: 8, eval_every: 4}", "data.eval_fraction=0.3")


def inject_signal(patch, method_name, call_number, signal_number):
    """Raises a signal at the start of the given call, counted from 1, of an `Engine` method."""
    method = getattr(Engine, method_name)
    call_numbers = itertools.count(1)

    def call_with_signal(*arguments):
        if next(call_numbers) == call_number:
            signal.raise_signal(signal_number)
        return method(*arguments)

    patch.setattr(Engine, method_name, call_with_signal)


def test_signals_during_compilation_training_and_evaluation_lose_no_progress(
    corpus, tmp_path, monkeypatch
):
    Trainer(make_tiny_config(corpus, *SETTINGS, out=tmp_path / "reference")).train()
    expected = read_metrics(tmp_path / "reference")
    trainer = Trainer(make_tiny_config(corpus, *SETTINGS, out=tmp_path / "run"))
    original_handler = signal.getsignal(signal.SIGTERM)
    for method_name, call_number, signal_number, saved_step in [
        ("compile_train_step", 1, signal.SIGTERM, 1),
        ("train", 2, signal.SIGINT, 3),
        ("evaluate", 2, signal.SIGTERM, 4),
        ("train", 4, signal.SIGTERM, 8),
    ]:
        exception = SystemExit if signal_number == signal.SIGTERM else KeyboardInterrupt
        with monkeypatch.context() as patch, pytest.raises(exception):
            inject_signal(patch, method_name, call_number, signal_number)
            trainer.train()
        assert trainer.run.list_steps()[-1] == saved_step
        assert "eval_loss" not in trainer.run.read_metrics()[-1]
    assert trainer.evaluate()["eval_loss"] == expected[-1]["eval_loss"]
    trainer.train()
    assert read_metrics(tmp_path / "run") == expected
    assert signal.getsignal(signal.SIGTERM) == original_handler


def test_an_evaluation_that_is_rerun_after_a_signal_can_be_the_best(corpus, tmp_path, monkeypatch):
    for goal, best_step in (("highest", 4), ("lowest", 8)):
        checkpoint_settings = f"checkpoint={{best: eval_loss, best_is: {goal}, keep: 1}}"
        config = make_tiny_config(corpus, *SETTINGS, checkpoint_settings, out=tmp_path / goal)
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            inject_signal(patch, "train", best_step, signal.SIGTERM)
            Trainer(config).train()
        Trainer(config).train()
        assert RunDirectory(tmp_path / goal).open_model_checkpoint().step == best_step


def test_a_moved_run_keeps_its_checkpoint_settings_when_they_are_omitted(corpus, tmp_path):
    settings = ("train.steps=5", "checkpoint={minutes: 1e-9, keep: 100}")
    Trainer(make_tiny_config(corpus, *settings, out=tmp_path / "first")).train()
    run = RunDirectory((tmp_path / "first").rename(tmp_path / "moved"))
    assert Config.load(run.config).out == str(run.path)
    shutil.rmtree(run.checkpoints / "5")
    shutil.rmtree(run.hf)
    Trainer(make_tiny_config(corpus, "train.steps=5", out=run.path)).train()
    assert run.list_steps() == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_without_any_local_files(
    corpus, tmp_path, s3_bucket, cache, monkeypatch
):
    settings = (*SETTINGS, "checkpoint={every: 2, keep: 2}")
    Trainer(make_tiny_config(corpus, *settings, out=tmp_path / "reference")).train()
    with pytest.raises(UserError, match="Cannot write to"):
        Trainer(make_tiny_config(corpus, *settings, out=f"{s3_bucket}-absent/run")).train()
    config = make_tiny_config(corpus, *settings, out=f"{s3_bucket}/run")
    run = RunDirectory(f"{s3_bucket}/run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        inject_signal(patch, "train", 5, signal.SIGTERM)
        Trainer(config).train()
    assert run.list_steps() == [4, 5]

    shutil.rmtree(cache)
    corpus.unlink()
    (run.checkpoints / "5/progress.json").write_text("corrupt")
    for name in ("6.unfinished", "6/arrays/partial"):  # what a kill during a save leaves
        (run.checkpoints / name).write_text("")
    Trainer(config).train()
    assert read_metrics(run.path) == read_metrics(tmp_path / "reference")
    expected_weights = (tmp_path / "reference/hf/model.safetensors").read_bytes()
    assert (run.hf / "model.safetensors").read_bytes() == expected_weights
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["6", "8", "damaged"]
    assert (run.checkpoints / "damaged/5/progress.json").read_text() == "corrupt"

    with (
        run.claim(),
        RunDirectory(run.path).claim(),
        pytest.raises(TrainingError, match="taken over"),
    ):
        run.check_owned()
