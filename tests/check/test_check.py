"""`jaxllm check`: it isolates failures, notices wrong results, and passes on a CPU."""

import json
import os
import pickle
import time
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
from typer.testing import CliRunner

from jaxllm.check import runner, training
from jaxllm.check.definition import Check, CheckFailed, require
from jaxllm.check.environment import describe_devices
from jaxllm.check.kernels import list_kernel_checks
from jaxllm.cli import app
from jaxllm.kernels import autotune
from jaxllm.kernels.attention import blockwise_attention
from jaxllm.kernels.registry import GROUPED_MATMUL
from jaxllm.parallel.accelerators import ACCELERATORS, Accelerator
from jaxllm.tasks import get_objectives
from tests.gpus import isolate_autotuning
from tests.support import run_cli

PASSING_CHECK = Check("passes", partial(dict, relative_error=0.001))


@pytest.fixture
def worker(tmp_path):
    with closing(runner.Worker(str(tmp_path))) as worker:
        yield worker


@pytest.mark.slow
def test_a_check_that_fails_crashes_or_hangs_does_not_stop_the_others(worker, monkeypatch):
    failing_checks = [Check("raises", partial(int, "x")), Check("crashes", partial(os._exit, 3))]
    results = list(runner.run_checks([*failing_checks, PASSING_CHECK], worker))
    assert [result.status for result in results] == ["failed", "failed", "passed"]
    assert results[0].message.startswith("ValueError: invalid literal")
    assert "crashed" in results[1].message
    assert results[2].measurements == {"relative_error": 0.001}

    monkeypatch.setattr(runner, "CHECK_TIMEOUT_SECONDS", 0.5)
    (result,) = runner.run_checks([Check("hangs", partial(time.sleep, 600))], worker)
    assert (result.status, result.message) == ("failed", "It did not finish within 0.5 seconds.")


def test_checks_that_do_not_finish_before_the_deadline_are_skipped(worker):
    checks = [Check("hangs", partial(time.sleep, 600)), PASSING_CHECK]
    results = runner.run_checks(checks, worker, deadline=time.monotonic() + 0.2)
    assert [result.status for result in results] == ["skipped", "skipped"]


def test_a_failure_is_listed_in_the_table_and_sets_the_exit_status(monkeypatch):
    wrong_check = Check("wrong", partial(require, False, "It is off by |x|."))
    monkeypatch.setattr(runner, "list_checks", lambda directory: [wrong_check, PASSING_CHECK])
    monkeypatch.setattr(runner.Worker, "call", lambda self, function, timeout_seconds: function())
    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == 1
    assert r"| wrong  | failed  |     0.0 | It is off by \|x\|. |" in result.stdout
    assert "| passes | passed  |     0.0 | relative error 0.001 |" in result.stdout
    assert " x cpu" in result.stdout
    assert "jaxlib 0." in result.stdout
    assert result.stdout.endswith("1 passed, 1 failed, 0 skipped\n")


def test_a_gpu_that_jax_does_not_use_is_a_failure(monkeypatch):
    monkeypatch.setattr("jax._src.hardware_utils.has_visible_nvidia_gpu", lambda: True)
    monkeypatch.setattr("jaxllm.check.environment._get_requested_platforms", lambda: None)
    monkeypatch.setattr("shutil.which", lambda program: None)
    with mock.patch("os.path.exists", return_value=False):
        assert describe_devices().endswith("x cpu")  # WSL 2 with a GPU of another vendor
    monkeypatch.setattr("shutil.which", lambda program: f"/usr/bin/{program}")
    with pytest.raises(CheckFailed, match="Install the cuda extra"):
        describe_devices()


def test_a_kernel_that_mixes_documents_fails_its_check(monkeypatch):
    attend = blockwise_attention.attend

    def attend_across_documents(q, k, v, segments, window):
        return attend(q, k, v, 0 * segments, window)

    isolate_autotuning(monkeypatch)
    monkeypatch.setattr(blockwise_attention, "attend", attend_across_documents)
    with pytest.raises(CheckFailed, match="differs from the reference"):
        next(list_kernel_checks(Accelerator("cpu", "cpu"))).run()


def test_a_check_whose_run_skips_a_kernel_fails(monkeypatch):
    def select_broken_kernel():
        def raise_error(*arguments):
            raise ValueError("it does not compile")

        autotune._measure_on_all_hosts(raise_error, GROUPED_MATMUL, "ragged-dot", None)

    monkeypatch.setattr(runner, "start_backend", lambda: None)
    with pytest.raises(CheckFailed, match="ragged-dot grouped matmul kernel is skipped"):
        runner._call_with_backend(select_broken_kernel)
    assert runner._call_with_backend(dict) == {}


def test_a_loss_curve_that_diverges_from_float32_fails_its_check():
    assert training._require_same_curve([2.0, 1.005], [2.0, 1.0], 0.01) == {
        "max_relative_difference": pytest.approx(0.005)
    }
    with pytest.raises(CheckFailed, match=r"2\.00%"):
        training._require_same_curve([2.0, 1.02], [2.0, 1.0], 0.01)


def test_every_fused_kernel_of_an_h100_is_checked():
    names = " ".join(check.name for check in list_kernel_checks(ACCELERATORS["h100"]))
    for kernel in (
        "cudnn-packed",
        "cudnn-masked",
        "mosaic, sinks",
        "decode attention: cudnn",
        "tokamax",
        "ragged-dot",
    ):
        assert kernel in names


def test_every_kernel_check_can_be_sent_to_the_worker_process():
    for check in list_kernel_checks(ACCELERATORS["h100"]):
        assert pickle.loads(pickle.dumps(check)).run.args == check.run.args


@pytest.mark.slow
def test_every_check_passes_on_a_cpu(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # optimized as a user's programs are
    report = json.loads(run_cli("check", "--json").stdout)
    results = {result["name"]: result for result in report["checks"]}
    assert report["passed"] and report["complete"]
    assert {result["status"] for result in results.values()} == {"passed"}
    assert {
        *get_objectives(),
        "resume",
        "sampling",
        "LoRA on nf4",
        "mixture of experts",
    } <= results.keys()
    assert results["speed of quickstart"]["measurements"].keys() >= {"tokens_per_s", "mfu"}
