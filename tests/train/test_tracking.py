import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxllm import Trainer, UserError
from jaxllm.runs.metrics import write_metrics
from jaxllm.runs.report import write_comparison_report
from jaxllm.runs.run_directory import RunDirectory
from tests.support import make_tiny_config


def test_tensorboard_shows_each_step_of_a_resumed_run_once(corpus, tmp_path):
    config = make_tiny_config(corpus, "train.steps=6", "checkpoint.every=3", out=tmp_path / "run")
    trainer = Trainer(config)
    trainer.train()
    shutil.rmtree(trainer.run.checkpoints / "6")
    trainer.train()
    events = EventAccumulator(str(trainer.run.tensorboard)).Reload().Scalars("loss")
    records = trainer.run.read_metrics()
    expected = [(record["step"], pytest.approx(record["loss"])) for record in records]
    assert [(event.step, event.value) for event in events] == expected


@pytest.mark.slow
def test_wandb_logs_the_metrics_in_offline_mode(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    config = make_tiny_config(corpus, "train.steps=3", "track.wandb=demo", out=tmp_path / "run")
    trainer = Trainer(config)
    last_record = trainer.train()
    pytest.importorskip("wandb").teardown()
    run_id = trainer.run.get_run_id()
    (log_path,) = trainer.run.path.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    assert repr(last_record["eval_loss"]).encode() in log_path.read_bytes()


def test_a_report_compares_runs_and_overwrites_only_reports(tmp_path):
    run_paths = [str(tmp_path / name) for name in ("<b>一", "two")]
    for learning_rate, path in enumerate(run_paths, 1):
        run = RunDirectory(path)
        run.path.mkdir()
        run.config.write_text(f"seed: 0\noptimizer: {{lr: {learning_rate}}}")
        write_metrics(run.metrics, [{"step": 1, "tokens": 9, "loss": learning_rate + 0.25}])
    output_path = str(tmp_path / "page.html")
    html = write_comparison_report(run_paths, output_path).read_text(encoding="utf-8")
    for fragment in ("&lt;b&gt;一", "1.2500", "2.2500", "<td>optimizer.lr<td>1<td>2"):
        assert fragment in html
    assert "<td>seed" not in html

    write_comparison_report(run_paths[:1], output_path)
    with pytest.raises(UserError, match="is not a report"):
        write_comparison_report(run_paths, str(run.config))
    with pytest.raises(UserError, match="is not a run directory"):
        write_comparison_report([str(tmp_path)])
