import shutil
import signal
import subprocess
import time

import pytest

from jaxllm import Config, Trainer, TrainingError, UserError, export
from jaxllm.runs import arrays
from jaxllm.runs.run_directory import RunDirectory
from tests.support import (
    TINY,
    make_cli_command,
    make_documents,
    make_tiny_config,
    read_metrics,
    run_cli,
    write_jsonl,
)

SETTINGS = ("train={steps: 12, eval_every: 4}", "checkpoint.every=4")


def read_exported_weights(directory):
    return (directory / "model.safetensors").read_bytes()


class StoppedRun:
    """A run of 12 steps on two files, reset to its checkpoint of step 8."""

    def __init__(self, parent_directory):
        self.data_directory = parent_directory / "data"
        self.directory = parent_directory / "run"
        for seed, name in enumerate("ab"):
            write_jsonl(self.data_directory / f"{name}.jsonl", make_documents(20, seed=seed))
        self.expected_metrics = self.resume()
        self.expected_weights = read_exported_weights(self.directory / "hf")
        shutil.rmtree(self.directory / "checkpoints/12")
        shutil.rmtree(self.directory / "hf")

    def resume(self, *settings):
        """Trains to the last step, and returns all metrics."""
        config = make_tiny_config(self.data_directory, *SETTINGS, *settings, out=self.directory)
        Trainer(config).train()
        return read_metrics(self.directory)


@pytest.fixture
def stopped_run(tmp_path):
    return StoppedRun(tmp_path)


@pytest.mark.slow
def test_a_run_killed_twice_is_bitwise_identical(corpus, tmp_path):
    other_path = write_jsonl(tmp_path / "other.jsonl", make_documents(10, seed=1))
    mixture = f"data.train=[{{path: {corpus}, weight: 3}}, {{path: {other_path}, weight: 1}}]"
    arguments = ["train", *TINY, mixture, "train.steps=300", "checkpoint.every=25"]
    run_cli(*arguments, f"out={tmp_path / 'reference'}")
    run = RunDirectory(tmp_path / "killed")
    command = make_cli_command(*arguments, f"out={run.path}")
    for kill_step in (60, 150):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and len(run.read_metrics()) < kill_step:
                time.sleep(0.005)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert "Resuming after step" in run_cli(*arguments, f"out={run.path}").stderr
    assert read_metrics(run.path) == read_metrics(tmp_path / "reference")
    assert read_exported_weights(run.hf) == read_exported_weights(tmp_path / "reference/hf")
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["250", "275", "300"]


def test_a_checkpoint_is_portable_between_meshes_and_layer_layouts(stopped_run, use_devices):
    shutil.rmtree(stopped_run.directory / "checkpoints/8")
    use_devices(4)
    stopped_run.resume("train.remat=full", "train.scan_layers=true")
    shutil.rmtree(stopped_run.directory / "checkpoints/12")
    use_devices(1)
    actual = stopped_run.resume("train.micro_batch_size=2")
    assert actual == [pytest.approx(record, rel=1e-5) for record in stopped_run.expected_metrics]


def test_changed_settings_are_rejected_by_name_and_the_stored_config_resumes(stopped_run):
    for setting in ("optimizer.lr=0.5", "train.steps=13", "model.rope_theta=5", "seed=1"):
        key = setting.partition("=")[0]
        with pytest.raises(UserError, match=f"Cannot resume.*{key} was"):
            stopped_run.resume(setting)
    Trainer(Config.load(stopped_run.directory / "config.yaml")).train()
    assert read_metrics(stopped_run.directory) == stopped_run.expected_metrics
    assert read_exported_weights(stopped_run.directory / "hf") == stopped_run.expected_weights


def test_changed_and_added_files_are_rejected_by_name(stopped_run):
    data_directory = stopped_run.data_directory
    write_jsonl(data_directory / "c.jsonl", ["new"])
    with pytest.raises(UserError, match=r"c\.jsonl was added"):
        stopped_run.resume()
    (data_directory / "c.jsonl").rename(data_directory / "b.jsonl")
    with pytest.raises(UserError, match=r"b\.jsonl changed"):
        stopped_run.resume()
    with pytest.raises(UserError, match=r"b\.jsonl is no longer among"):
        stopped_run.resume(f"data.train={data_directory / 'a.jsonl'}")


def test_moved_files_rebuild_the_same_store_after_the_cache_is_cleared(
    stopped_run, cache, tmp_path
):
    shutil.rmtree(cache)
    moved_directory = stopped_run.data_directory.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"a\.jsonl is missing"):
        stopped_run.resume()
    (moved_directory / "a.jsonl").rename(moved_directory / "z.jsonl")
    assert stopped_run.resume(f"data.train={moved_directory}") == stopped_run.expected_metrics


def test_raw_files_are_not_needed_while_the_token_store_exists(stopped_run):
    shutil.rmtree(stopped_run.data_directory)
    assert stopped_run.resume() == stopped_run.expected_metrics


def test_a_flipped_bit_is_detected_and_the_previous_checkpoint_is_used(stopped_run, capsys):
    paths = (stopped_run.directory / "checkpoints/8/arrays").rglob("*")
    largest_path = max(paths, key=lambda path: path.stat().st_size)
    content = bytearray(largest_path.read_bytes())
    content[len(content) // 2] ^= 1
    largest_path.write_bytes(content)
    assert stopped_run.resume() == stopped_run.expected_metrics
    assert "fails its checksum" in capsys.readouterr().err
    assert (stopped_run.directory / "checkpoints/damaged/8").is_dir()


def test_a_failed_last_save_fails_the_run_and_keeps_earlier_checkpoints(stopped_run, monkeypatch):
    def raise_disk_full():
        raise OSError("No space left on device")

    monkeypatch.setattr(arrays, "write_arrays", lambda *_: raise_disk_full)
    with pytest.raises(TrainingError, match="No space left"):
        stopped_run.resume("checkpoint.keep=1")
    checkpoints = stopped_run.directory / "checkpoints"
    assert sorted(path.name for path in checkpoints.iterdir()) == ["4", "8"]


def test_a_copied_checkpoint_exports_without_its_run(stopped_run, tmp_path):
    shutil.copytree(stopped_run.directory / "checkpoints/4", tmp_path / "copy")
    from_copy = export(tmp_path / "copy", tmp_path / "a")
    from_run = export(stopped_run.directory, tmp_path / "b", step=4)
    assert read_exported_weights(from_copy) == read_exported_weights(from_run)
    with pytest.raises(UserError, match="It has: 4, 8"):
        export(stopped_run.directory, tmp_path / "c", step=5)


def test_a_second_process_in_the_run_directory_is_rejected(corpus, tmp_path):
    with RunDirectory(tmp_path / "run").claim():
        result = run_cli("train", f"data.train={corpus}", f"out={tmp_path / 'run'}", status=2)
    assert "Another process" in result.stderr


@pytest.mark.parametrize("name", ["config.yaml", "hf/model.safetensors", "report.html"])
def test_user_files_are_not_overwritten(corpus, tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("user content")
    with pytest.raises(UserError, match="not a jaxllm run"):
        Trainer(make_tiny_config(corpus, out=tmp_path / "out")).train()
    assert path.read_text() == "user content"
