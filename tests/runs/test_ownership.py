"""A command modifies only files that jaxllm wrote."""

import json

import pytest

from jaxllm import Config, Trainer, UserError
from jaxllm.config.sweep import SweepConfig
from jaxllm.runs.metrics import read_metrics
from jaxllm.runs.report import write_report
from jaxllm.runs.run_directory import RunDirectory
from jaxllm.scaling.sweep import run_sweep
from tests.support import make_tiny_config

USER_CONTENT = '{"id": 7, "points": [], "format_version": 1}'


def start_training(config):
    Trainer(config).train()


def start_sweep(config):
    run_sweep(config, SweepConfig(grid={"seed": [1]}, target=1e9))


@pytest.mark.parametrize(
    ("command", "names"),
    [
        (start_training, ["run.json", "config.yaml"]),
        (start_training, ["checkpoints/100/weights", "config.yaml"]),
        (start_training, [".owner"]),
        (start_training, [".lock"]),
        (start_sweep, ["sweep.json"]),
        (start_sweep, ["sweep.json", "report.html"]),
        (start_sweep, ["target-1e+09.yaml"]),
    ],
)
def test_a_directory_with_conflicting_user_files_is_rejected_and_unchanged(
    tmp_path, corpus, command, names
):
    directory = tmp_path / "out"
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(USER_CONTENT)
    with pytest.raises(UserError, match=r"did not write it|not a jaxllm run"):
        command(make_tiny_config(corpus, "train.steps=1", out=directory))
    actual = {path: path.read_text() for path in directory.rglob("*") if path.is_file()}
    assert actual == {directory / name: USER_CONTENT for name in names}


def test_a_run_preserves_user_files_in_its_directory(tmp_path):
    run = RunDirectory(tmp_path)
    run.rewind(0, "")
    paths = [tmp_path / "report.html", tmp_path / ".draft.unfinished"]
    for path in paths:
        path.write_text(USER_CONTENT)
    with run.claim():
        write_report(run)
    assert [path.read_text() for path in paths] == [USER_CONTENT, USER_CONTENT]


def test_a_config_next_to_an_unrelated_run_json_keeps_its_out(tmp_path):
    (tmp_path / "run.json").write_text(USER_CONTENT)
    (tmp_path / "config.yaml").write_text("out: elsewhere")
    assert Config.load(tmp_path / "config.yaml").out == "elsewhere"


def test_corrupt_lines_of_metrics_are_skipped(tmp_path, capsys):
    first_line = json.dumps({"step": 1}).encode()
    last_line = b"\0" + json.dumps({"step": 3}).encode()
    corrupt_lines = [b"\0" * 9, b"{}", b'{"s\xff']
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"\n".join([first_line, *corrupt_lines, last_line, b""]))
    assert read_metrics(path) == [{"step": 1}, {"step": 3}]
    assert "corrupt lines" in capsys.readouterr().err
