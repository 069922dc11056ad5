"""Defaults that protect a run's model quality, its validation data and its progress."""

import os
import pty
import shutil
import signal
import subprocess
import time

import numpy as np
import peft
import pytest
import torch
import transformers

from jaxllm import Config, Trainer, UserError, export
from jaxllm.runs import migration
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.runs.run_directory import RunDirectory
from jaxllm.train.preemption import PreemptionHandler
from tests.support import TINY, make_cli_command, make_documents, make_tiny_config, write_jsonl


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The directory of a finished run, with the checkpoints of steps 10 and 20."""
    directory = tmp_path_factory.mktemp("base")
    corpus = write_jsonl(directory / "a.jsonl", make_documents(60))
    settings = ["train.steps=20", "optimizer.lr=0.01", "checkpoint.every=10"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXLLM_CACHE", str(directory / "cache"))
        Trainer(make_tiny_config(corpus, *settings, out=directory / "run")).train()
    return directory / "run"


def make_continued_pretrainer(init, corpus, *settings, **keywords):
    config = Config.load(
        None, *TINY[2:], f"data.train={corpus}", "train.steps=2", *settings, init=init, **keywords
    )
    return Trainer(config)


def test_continued_pretraining_has_a_low_learning_rate_and_reports_a_regression(
    base, corpus, tmp_path, capsys
):
    default_optimizer = make_continued_pretrainer(base, corpus).setup.config.optimizer
    assert default_optimizer.lr == 5e-5
    assert default_optimizer.weight_decay == 0

    trainer = make_continued_pretrainer(base, corpus, "optimizer.lr=1", out=tmp_path / "run")
    initial_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    logged_losses = [record.get("initial_eval_loss") for record in trainer.run.read_metrics()]
    assert logged_losses == [initial_loss, None]
    warning = f"ended worse than it began: its validation loss went from {initial_loss:.4f}"
    assert warning in capsys.readouterr().err


def test_training_duplicates_are_excluded_from_validation_unless_the_run_began_with_them(
    base, tmp_path, monkeypatch
):
    train_path = base.parent / "a.jsonl"
    unseen_texts = make_documents(5, seed=1)
    unseen_path = write_jsonl(tmp_path / "unseen.jsonl", unseen_texts)
    mixed_path = write_jsonl(tmp_path / "mixed.jsonl", [*make_documents(7), *unseen_texts])
    unseen_batches = Trainer(make_tiny_config(train_path, f"data.eval={unseen_path}")).setup.eval
    setup = Trainer(make_tiny_config(train_path, f"data.eval={mixed_path}")).setup
    assert setup.skipped == {"copy of a training example, in data.eval": 7}
    np.testing.assert_equal(setup.eval.get_batch(1), unseen_batches.get_batch(1))

    run_directory = shutil.copytree(base, tmp_path / "run")
    resumed_config = Config.load(run_directory / "config.yaml", f"data.eval={mixed_path}")
    assert Trainer(resumed_config).setup.eval.token_count == unseen_batches.token_count

    open_checkpoint = Checkpoint.open

    def open_without_eval_copies_key(directory):
        """Imitates a checkpoint of a release that did not exclude duplicates."""
        progress = dict(open_checkpoint(directory).progress)
        del progress["eval_copies"]
        return Checkpoint(directory, migration.migrate_progress(progress))

    monkeypatch.setattr(Checkpoint, "open", open_without_eval_copies_key)
    setup = Trainer(resumed_config).setup
    assert setup.eval.token_count == len(setup.corpus.eval.store) > unseen_batches.token_count
    assert setup.get_progress({"step": 20, "tokens": 1, "skipped_steps": 0})["eval_copies"]


@pytest.mark.slow
def test_an_adapter_export_includes_its_base_if_the_base_run_has_trained_further(
    base, corpus, tmp_path
):
    init = shutil.copytree(base, tmp_path / "init", ignore=shutil.ignore_patterns("20", "hf"))
    settings = ["lora.rank=2", "optimizer.lr=0.03", "data.eval_fraction=0"]
    make_continued_pretrainer(init, corpus, *settings, out=tmp_path / "run").train()

    def export_and_verify_adapter(name):
        """Returns the path of the base model that the exported adapter names."""
        adapter_directory = export(tmp_path / "run", tmp_path / name, format="peft")
        peft_model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter_directory)
        merged_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf")
        ids = torch.arange(9)[None]
        expected_logits = merged_model(ids).logits
        torch.testing.assert_close(peft_model(ids).logits, expected_logits, atol=1e-4, rtol=0)
        return peft_model.peft_config["default"].base_model_name_or_path

    # This export is of step 20, but the adapter was trained on step 10.
    shutil.copytree(base / "hf", init / "hf")
    assert export_and_verify_adapter("a") == str(tmp_path / "a/base")
    shutil.rmtree(init / "hf")
    export(init, init / "hf")
    assert export_and_verify_adapter("b") == str(init / "hf")


def test_a_checkpoint_is_due_after_15_minutes(monkeypatch):
    handler = PreemptionHandler(Config().checkpoint.minutes, lambda: None)
    start_time = time.monotonic()

    monkeypatch.setattr(time, "monotonic", lambda: start_time + 14 * 60)
    assert not handler.poll()
    assert not handler.save_due

    monkeypatch.setattr(time, "monotonic", lambda: start_time + 15 * 60)
    assert not handler.poll()
    assert handler.save_due


@pytest.mark.parametrize(
    ("inherited_handler", "should_stop"), [(lambda *_: None, True), (signal.SIG_IGN, False)]
)
def test_sighup_stops_a_run_unless_it_began_under_nohup(
    inherited_handler, should_stop, monkeypatch
):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    previous_handler = signal.signal(signal.SIGHUP, inherited_handler)
    try:
        with PreemptionHandler(None, lambda: None) as handler:
            signal.raise_signal(signal.SIGHUP)
            assert handler.poll() == should_stop
            assert handler.save_due == should_stop
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


@pytest.mark.slow
def test_a_run_saves_a_checkpoint_when_its_terminal_is_closed(corpus, tmp_path):
    run = RunDirectory(tmp_path / "run")
    master_fd, slave_fd = pty.openpty()
    settings = [
        f"data.train={corpus}",
        f"out={run.path}",
        "train.steps=1000000",
        "checkpoint.every=1000000",
    ]
    # The pseudoterminal becomes the controlling terminal of the training process.
    launcher = ["env", "--default-signal=HUP", "setsid", "--ctty"]
    command = launcher + make_cli_command("train", *TINY, *settings)
    with subprocess.Popen(command, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd) as process:
        os.close(slave_fd)
        try:
            while len(run.read_metrics()) < 3:
                os.read(master_fd, 1 << 16)
            os.close(master_fd)
            assert process.wait(60) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert run.list_steps() == [run.read_metrics()[-1]["step"]]


@pytest.mark.parametrize(
    "callback",
    [transformers.EarlyStoppingCallback(), transformers.EarlyStoppingCallback, lambda: 1],
)
def test_an_invalid_callback_is_rejected_before_training(callback):
    with pytest.raises(UserError, match="The callback"):
        Trainer(Config(), callbacks=[callback])
