"""A simulated TPU pod: each host has a local disk, and a JAX process index that may differ."""

import json
import signal
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm import Trainer
from jaxllm.runs.run_directory import RunDirectory
from tests.hosts import run_hosts, start_hosts
from tests.support import TINY, make_cli_command, make_tiny_config, read_metrics

pytestmark = pytest.mark.slow

PRINT_INDICES = """
import sys, jax, jaxllm
from jaxllm.parallel import cluster, hosts
cluster.join_cluster(jaxllm.Config.load(None, sys.argv[1]).cluster)
print([hosts.get_host_index(), jax.process_index()])
"""


def test_the_simulated_cluster_reverses_the_process_indices():
    results = run_hosts([sys.executable, "-c", PRINT_INDICES])
    indices = [json.loads(result.stdout.splitlines()[-1]) for result in results]
    assert indices == [[0, 1], [1, 0]]


@pytest.mark.parametrize("swapped", [True, False])
def test_two_hosts_train_stop_resume_and_export(corpus, tmp_path, monkeypatch, swapped):
    settings = [
        *TINY,
        "model.num_layers=1",
        "train={steps: 60, eval_every: 30}",
        f"data.cache={tmp_path / 'shared'}",
    ]
    run = RunDirectory(tmp_path / "two")
    command = make_cli_command("train", *settings, f"data.train={corpus}", f"out={run.path}")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")

    def get_environment(host_index):
        return {"JAXLLM_CACHE": str(tmp_path / f"disk{host_index}")}

    with start_hosts(command, env=get_environment, swapped=swapped) as hosts:
        hosts.wait_until(run.read_metrics)
        hosts.processes[1].terminate()
        assert [result.status for result in hosts.wait(60)] == [128 + signal.SIGTERM] * 2
    assert run.list_steps()[-1] < 60
    with start_hosts(command, env=get_environment, swapped=swapped) as hosts:
        assert [result.status for result in hosts.wait(120)] == [0, 0], hosts.read_output()

    Trainer(make_tiny_config(corpus, *settings, out=tmp_path / "one")).train()
    expected_records = read_metrics(tmp_path / "one")
    assert read_metrics(run.path) == [
        pytest.approx(record, abs=1e-4) for record in expected_records
    ]
    actual_weights = load_file(tmp_path / "two/hf/model.safetensors")
    expected_weights = load_file(tmp_path / "one/hf/model.safetensors")
    assert actual_weights.keys() == expected_weights.keys()
    for name, expected in expected_weights.items():
        np.testing.assert_allclose(actual_weights[name], expected, atol=1e-4)
