"""Multi-host runs, with a real process for each host."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from jaxllm import Trainer, UserError
from jaxllm.data.batching.batches import Batches
from jaxllm.runs.run_directory import RunDirectory
from tests.chats import write_records
from tests.hosts import run_hosts, start_hosts
from tests.support import (
    TINY,
    make_cli_command,
    make_documents,
    make_tiny_config,
    read_metrics,
    write_jsonl,
)

pytestmark = pytest.mark.slow

ONE_LAYER = [*TINY, "model.num_layers=1"]
FOUR_DEVICE_MESHES = {
    "data": "{data: 4, fsdp: 1}",
    "fsdp": "{fsdp: 4}",
    "tensor": "{fsdp: 1, tensor: 4}",
    "mixed": "{data: 1, fsdp: 2, tensor: 2}",
    "context": "{data: 1, context: 4}",
}


class TruncatedDataset:
    """The first `sequence_count` sequences of `dataset`."""

    def __init__(self, dataset, sequence_count):
        self.take = dataset.take
        self._sequence_count = sequence_count

    def __len__(self):
        return self._sequence_count


def make_call_command(function, *arguments):
    """Returns a command that calls a function of this module, and prints its result as JSON.

    Args:
        function: receives `arguments` as strings, followed by the host's `cluster` setting.
        *arguments: its leading arguments.
    """
    name = function.__name__
    program = (
        f"import json, sys; from tests.train.test_hosts import {name}; "
        f"print(json.dumps({name}(*sys.argv[1:])))"
    )
    return [sys.executable, "-c", program, *arguments]


def parse_last_line(host_result):
    return json.loads(host_result.stdout.splitlines()[-1])


def approximate_records(records):
    return [pytest.approx(record, abs=1e-5) for record in records]


def train_and_validate(run_directory, corpus, mesh, *cluster_settings):
    """Trains on `mesh`, and returns the metrics on the first 1, 7 and 13 training sequences."""
    settings = [
        "train={steps: 5, batch_size: 6, eval_every: 5}",
        "model={num_layers: 1, num_kv_heads: 4}",
        f"mesh={mesh}",
        *cluster_settings,
    ]
    trainer = Trainer(make_tiny_config(corpus, *settings, out=run_directory))
    trainer.train()
    tokenizer = trainer.setup.corpus.tokenizer
    results = []
    for sequence_count in (1, 7, 13):
        dataset = TruncatedDataset(trainer.setup.train.sources[0], sequence_count)
        batches = Batches([dataset], 6)
        results.append(trainer.engine.validate(trainer._get_params(), batches, tokenizer))
    return results


def train_on_each_mesh(directory, corpus, cluster_setting):
    """Trains consecutive runs in one process, which also tests that the hosts stay synchronized."""
    return {
        name: train_and_validate(Path(directory) / name, corpus, mesh, cluster_setting)
        for name, mesh in FOUR_DEVICE_MESHES.items()
    }


def test_two_hosts_with_two_devices_each_match_one_device(corpus, tmp_path):
    command = make_call_command(train_on_each_mesh, tmp_path, corpus)
    primary, secondary = run_hosts(command, devices=2)
    expected_results = train_and_validate(tmp_path / "one", corpus, "{fsdp: 1}")
    expected_records = read_metrics(tmp_path / "one")
    results_by_mesh = parse_last_line(primary)
    for name in FOUR_DEVICE_MESHES:
        assert results_by_mesh[name] == approximate_records(expected_results)
        assert read_metrics(tmp_path / name) == approximate_records(expected_records)
        assert (tmp_path / name / "hf/model.safetensors").exists()
        assert len(list((tmp_path / name / "tensorboard").iterdir())) == 1
    assert primary.stderr.count("Training a tokenizer") == 1
    assert "tokenizer" not in secondary.stderr


def test_sigterm_on_one_of_two_hosts_saves_a_run_that_resumes_on_one_or_four(corpus, tmp_path):
    second_corpus = write_jsonl(tmp_path / "other.jsonl", make_documents(10, seed=1))
    mixture = f"data.train=[{{path: {corpus}, weight: 3}}, {{path: {second_corpus}, weight: 1}}]"
    settings = [*ONE_LAYER, mixture, "train.steps=40", "train.eval_every=20"]
    run = RunDirectory(tmp_path / "two")
    with start_hosts(make_cli_command("train", *settings, f"out={run.path}")) as hosts:
        hosts.wait_until(run.metrics.exists)
        hosts.wait_until(run.read_metrics)
        hosts.processes[1].terminate()
        assert [result.status for result in hosts.wait(60)] == [128 + signal.SIGTERM] * 2
    (saved_step,) = run.list_steps()
    assert saved_step < 40
    assert run.read_metrics()[-1]["step"] == saved_step

    shutil.copytree(run.path, tmp_path / "four")
    run_hosts(make_cli_command("train", *settings, f"out={tmp_path / 'four'}"), count=4)
    for run_directory in (run.path, tmp_path / "uninterrupted"):
        Trainer(make_tiny_config(corpus, *settings, out=run_directory)).train()
    expected = approximate_records(read_metrics(tmp_path / "uninterrupted"))
    assert read_metrics(run.path) == expected
    assert read_metrics(tmp_path / "four") == expected


def test_a_host_fails_when_its_peer_is_killed(corpus, tmp_path):
    run = RunDirectory(tmp_path / "run")
    command = make_cli_command(
        "train", *ONE_LAYER, f"data.train={corpus}", "train.steps=1e6", f"out={run.path}"
    )
    with start_hosts(command, get_arguments=lambda _: ["cluster.timeout=6"]) as hosts:
        hosts.wait_until(run.read_metrics)
        hosts.processes[1].kill()
        assert hosts.wait(60)[0].status != 0


def train_misconfigured_runs(directory, corpus, cluster_setting):
    """Starts four runs that cannot work on several hosts, and prints their errors."""
    host_index = cluster_setting[-2]  # the setting ends with `process_id: N}`
    host_directory = Path(directory) / host_index
    host_directory.mkdir()
    os.chdir(host_directory)
    # The same path resolves to a different directory on each host, as with local disks.
    local_disk = "/proc/self/cwd"
    shared_cache = f"{directory}/cache"
    for name, settings, cache_directory in [
        ("seed", [f"seed={host_index}"], shared_cache),
        ("out", [f"out={local_disk}/run"], shared_cache),
        ("cache", [], f"{local_disk}/cache"),
        ("data", ["data.train=missing.txt"], shared_cache),
    ]:
        os.environ["JAXLLM_CACHE"] = cache_directory
        try:
            config = make_tiny_config(corpus, f"out={directory}/{name}", cluster_setting, *settings)
            Trainer(config).train()
        except UserError as error:
            print(error)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_every_host_reports_a_misconfigured_cluster_before_step_one(corpus, tmp_path):
    for result in run_hosts(make_call_command(train_misconfigured_runs, tmp_path, corpus)):
        assert "seed is 0 and 1" in result.stdout
        assert "not share /proc/self/cwd/run" in result.stdout
        assert "not share the token store" in result.stdout
        assert "missing.txt" in result.stdout


def train_classifier_until_step_four(run_directory, data_path, *cluster_settings):
    """Stops a run from a callback, and returns the metrics of its best checkpoint."""

    def stop_at_step_four(event):
        if event.step == 4:
            event.stop()

    def count_labels(prediction):
        return {"count": len(prediction.label_ids)}

    settings = [
        "objective=classify",
        "train={steps: 9, batch_size: 6, eval_every: 2}",
        "model.num_layers=1",
        "data.eval_fraction=0.3",
        "checkpoint.best=eval_loss",
        *cluster_settings,
    ]
    config = make_tiny_config(data_path, *settings, out=run_directory)
    trainer = Trainer(config, callbacks=[stop_at_step_four], compute_metrics=count_labels)
    trainer.train()
    return trainer.evaluate()


def test_a_classifier_on_two_hosts_trains_and_stops_as_on_one(tmp_path):
    texts = make_documents(30, words=(1, 3)) + make_documents(8, words=(5, 6))
    records = [{"text": text, "label": len(text) % 3} for text in texts]
    data_path = write_records(tmp_path / "data.jsonl", records)
    command = make_call_command(train_classifier_until_step_four, tmp_path / "two", data_path)
    results = run_hosts(command)
    expected = train_classifier_until_step_four(tmp_path / "one", data_path)
    assert [parse_last_line(result) for result in results] == approximate_records([expected] * 2)
    assert read_metrics(tmp_path / "two") == approximate_records(read_metrics(tmp_path / "one"))
    assert RunDirectory(tmp_path / "two").list_steps()[-1] == 4


def test_two_hosts_generate_the_same_samples_as_one_device(corpus, tmp_path):
    settings = [*ONE_LAYER, "train={steps: 2, eval_every: 2, sample_prompts: [the, a]}"]
    command = make_cli_command(
        "train", *settings, f"data.train={corpus}", f"out={tmp_path / 'two'}", "--json"
    )
    primary, _ = run_hosts(command)
    expected = Trainer(make_tiny_config(corpus, *settings, out=tmp_path / "one")).train()
    assert parse_last_line(primary)["samples"] == expected["samples"]
