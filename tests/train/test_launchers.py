"""The launch scripts, with mocks of gcloud and Slurm."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import write_shell_script

SCRIPTS = Path(__file__).parents[2] / "scripts"
ARGUMENTS = ["124m", "data.train=[{path: 'gs://b/a b/*', weight: 1}]", "out=$(date);x"]
PRINT_ARGUMENTS = 'printf "%s\\n" "$@"'
# Runs the `--command` option, which is the last argument, locally.
MOCK_GCLOUD = 'for last; do :; done; touch called; bash -c "${last#--command=} wait"'


def run_launcher(directory, script_name, *arguments):
    """Runs a script in `directory`, whose mock programs come first on the PATH."""
    environment = {
        "PATH": f"{directory}:{os.defpath}",
        "PROJECT": "p",
        "ZONE": "z",
        "TPU": "v5e-16",
        "SLURM_JOB_ID": "7",
    }
    command = ["bash", SCRIPTS / script_name, *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_the_pod_launcher_passes_arguments_to_each_host_unchanged(tmp_path):
    write_shell_script(tmp_path / "gcloud", MOCK_GCLOUD)
    write_shell_script(tmp_path / "jaxllm-env/bin/jaxllm", PRINT_ARGUMENTS)

    dry_run = run_launcher(tmp_path, "tpu_pod.sh", "--dry-run", "create")
    create_command = shlex.split(dry_run.stdout)
    assert "--accelerator-type=v5litepod-16" in create_command
    assert "--runtime-version=v2-alpha-tpuv5-lite" in create_command
    assert "--spot" not in create_command
    assert not (tmp_path / "called").exists()

    run_launcher(tmp_path, "tpu_pod.sh", "train", *ARGUMENTS)
    assert (tmp_path / "jaxllm.log").read_text().splitlines() == ["train", *ARGUMENTS]


@pytest.mark.parametrize(("status", "scontrol_calls"), [(0, []), (1, []), (143, ["requeue 7"])])
def test_slurm_requeues_only_a_run_that_exits_on_sigterm(tmp_path, status, scontrol_calls):
    write_shell_script(tmp_path / "srun", f"shift; {PRINT_ARGUMENTS}; exit {status}")
    write_shell_script(tmp_path / "scontrol", 'echo "$@"')
    process = run_launcher(tmp_path, "train.sbatch", *ARGUMENTS)
    assert process.returncode == status
    assert process.stdout.splitlines() == ["jaxllm", "train", *ARGUMENTS, *scontrol_calls]


def test_a_pod_installs_the_tested_versions(tmp_path):
    dry_run = run_launcher(tmp_path, "tpu_pod.sh", "--dry-run", "install")
    # shlex does not support bash's $'...' quoting.
    last_line = dry_run.stdout.splitlines()[-1].replace("$'", "'")
    remote_command = shlex.split(last_line)[-1]
    assert "--constraint jaxllm-source/constraints.txt" in remote_command
