"""Pretraining with `Trainer`: its metrics, checkpoints, report and errors."""

import math

import jax
import pytest

from jaxllm import Trainer, TrainingError, UserError
from jaxllm.train import checkpoint_state, loop
from tests.support import make_documents, make_tiny_config, read_metrics, write_jsonl


def test_a_run_learns_compiles_each_step_once_and_writes_its_results(
    corpus, tmp_path, capsys, monkeypatch
):
    output_directory = tmp_path / "<b>run"
    settings = [
        "train={epochs: 5, log_every: 10, eval_every: epoch}",
        "checkpoint={every: 10, keep: 2, keep_every: 30}",
        "optimizer.lr=1e-2",
    ]
    compilations = []
    compile_lowered = jax.stages.Lowered.compile

    def record_compilation(*arguments):
        compilations.append(arguments)
        return compile_lowered(*arguments)

    monkeypatch.setattr(jax.stages.Lowered, "compile", record_compilation)
    trainer = Trainer(make_tiny_config(corpus, *settings, out=output_directory))
    last_record = trainer.train()
    records = trainer.run.read_metrics()
    steps_per_epoch = trainer.setup.train.steps_per_epoch

    assert records[0]["loss"] == pytest.approx(math.log(288), abs=0.1)
    assert last_record["eval_loss"] < 3
    assert last_record["tokens"] == 5 * trainer.setup.train.token_count
    evaluated_steps = [record["step"] for record in records if "eval_loss" in record]
    assert evaluated_steps == [steps_per_epoch * epoch for epoch in range(1, 6)]
    assert trainer.evaluate()["eval_loss"] == last_record["eval_loss"]
    assert len(compilations) == 2  # the training step and the evaluation step

    last_step = 5 * steps_per_epoch
    saved_steps = [*range(10, last_step, 10), last_step]
    milestone_steps = [step for step in saved_steps if step % 30 == 0]
    assert trainer.run.list_steps() == sorted({*saved_steps[-2:], *milestone_steps})
    assert "is read 5 times" in capsys.readouterr().err
    report = (output_directory / "report.html").read_text()
    assert "&lt;b&gt;run" in report
    assert "<b>" not in report
    assert f"{last_record['eval_loss']:.4f}" in report


def test_bits_per_byte_divides_by_the_bytes_of_the_validation_text(corpus, tmp_path):
    texts = make_documents(9, seed=5)
    eval_path = write_jsonl(tmp_path / "eval.jsonl", texts)
    trainer = Trainer(make_tiny_config(corpus, f"data.eval={eval_path}"))
    metrics = trainer.evaluate()
    tokenizer = trainer.setup.corpus.tokenizer
    token_count = sum(len(tokenizer.encode(text)) + 1 for text in texts)
    total_bits = metrics["eval_loss"] * token_count / math.log(2)
    byte_count = len("".join(texts).encode())
    assert metrics["eval_bits_per_byte"] == pytest.approx(total_bits / byte_count)


def test_metrics_are_transferred_to_the_host_only_on_logged_steps(corpus, tmp_path, monkeypatch):
    steps_per_transfer = []
    device_get = jax.device_get

    def record_transfer(step_metrics):
        steps_per_transfer.append(len(step_metrics))
        return device_get(step_metrics)

    monkeypatch.setattr("jaxllm.trainer.export", lambda *_: None)
    monkeypatch.setattr(jax, "device_get", record_transfer)
    settings = ["train={steps: 20, log_every: 10}", "data.eval_fraction=0"]
    Trainer(make_tiny_config(corpus, *settings, out=tmp_path / "run")).train()
    assert steps_per_transfer == [1, 9, 10]


def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(corpus, tmp_path, monkeypatch):
    settings = ["train={steps: 40, eval_every: 40}", "checkpoint={every: 4, keep: 1}"]
    config = make_tiny_config(corpus, *settings, out=tmp_path / "run")

    def get_diverging_learning_rate(_config, step, _total_steps):
        return 1e30 if step == 6 else 1e-3

    with monkeypatch.context() as patch:
        patch.setattr(loop, "get_learning_rate", get_diverging_learning_rate)
        with pytest.raises(TrainingError, match=r"diverged at step 16.*step 4 is intact"):
            Trainer(config).train()
    is_non_finite = [record["grad_norm"] is None for record in read_metrics(tmp_path / "run")]
    assert is_non_finite == [False] * 6 + [True] * 10
    assert not (tmp_path / "run/hf").exists()
    assert Trainer(config).train()["skipped_steps"] == 0


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        (["", " "], [], "holds no text"),
        (["a few words"], [], "too little text"),
        (make_documents(5), ["data.drop_last=true", "train.batch_size=64"], "drop all of it"),
        (make_documents(50), ["model.vocab_size=100"], "below the tokenizer's"),
        (
            make_documents(5),
            ["data.train=[{path: a.txt, weight: 1}]"],
            "train.steps or train.tokens",
        ),
    ],
)
def test_invalid_input_is_rejected_before_compilation(
    tmp_path, monkeypatch, texts, settings, message
):
    monkeypatch.setattr(Trainer, "engine", None)
    corpus = write_jsonl(tmp_path / "a.jsonl", texts)
    with pytest.raises(UserError, match=message):
        Trainer(make_tiny_config(corpus, *settings, out=tmp_path / "run")).train()


def test_samples_are_escaped_in_the_log_and_the_report_and_do_not_affect_training(
    corpus, tmp_path, capsys
):
    settings = ["train={steps: 4, eval_every: 2}", "data.eval_fraction=0.05"]
    baseline_config = make_tiny_config(corpus, *settings, out=tmp_path / "baseline")
    baseline_record = Trainer(baseline_config).train()
    config = make_tiny_config(corpus, *settings, "train.sample_prompts=[<u>]", out=tmp_path / "run")
    last_record = Trainer(config).train()
    [sample] = last_record["samples"]
    assert sample.startswith("<u>")
    assert len(sample) > 3
    assert repr(sample) in capsys.readouterr().err
    assert "<samp>&lt;u&gt;" in (tmp_path / "run/report.html").read_text()
    assert last_record["eval_loss"] == baseline_record["eval_loss"]


def test_scanned_layers_are_saved_without_a_second_copy_on_the_devices(corpus, monkeypatch):
    engine = Trainer(make_tiny_config(corpus, "train.scan_layers=true")).engine
    state = engine.init_state()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # a CPU has no separate host memory
    groups = checkpoint_state.get_checkpoint_arrays(engine, state)
    memory_kinds = {
        array.sharding.memory_kind
        for arrays in groups.values()
        for name, array in arrays.items()
        if "layers." in name
    }
    assert memory_kinds == {"pinned_host"}
