import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import write_shell_script

ROOT = Path(__file__).parents[1]

# Answers the version check, and creates environments that hold a copy of itself and a mock uv,
# which logs its arguments.
MOCK_PYTHON = """case "$1 $2" in
    -c*) [ "$3" = {version} ] ;;
    "-m venv")
        mkdir -p "$3/bin"
        cp "$0" "$3/bin/python"
        cp mock-uv "$3/bin/uv"
        cp mock-uv "$3/bin/pip" ;;
    *) exit 1 ;;
esac"""
LOG_ARGUMENTS = 'echo "$@" >>uv.log'


def write_mock_python(path, version):
    write_shell_script(path, MOCK_PYTHON.format(version=version))


@pytest.fixture
def clone_directory(tmp_path):
    """Has the set-up script, and a PATH whose only interpreter is a `python3` of version 3.15."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/setup.sh", tmp_path / "scripts")
    shutil.copy(ROOT / ".python-version", tmp_path)
    write_mock_python(tmp_path / "bin/python3", "3.15")
    write_shell_script(tmp_path / "mock-uv", LOG_ARGUMENTS)
    for name in ("bash", "cp", "dirname", "mkdir", "mktemp", "rm"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def run_setup(directory, **environment):
    environment["PATH"] = str(directory / "bin")
    command = [directory / "scripts/setup.sh", "dev"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_setup_finds_the_required_python_and_uses_pips_index(clone_directory):
    write_mock_python(clone_directory / "bin/python3.14", "3.14")
    assert run_setup(clone_directory, PIP_INDEX_URL="http://localhost/simple").returncode == 0
    assert "3.14" in (clone_directory / ".venv/bin/python").read_text()
    expected_arguments = (
        "--default-index http://localhost/simple --constraint constraints.txt --editable .[dev]"
    )
    assert expected_arguments in (clone_directory / "uv.log").read_text()


def test_setup_downloads_a_missing_python_with_uv(clone_directory):
    write_mock_python(clone_directory / "downloaded-python", "3.14")
    mock_uv = f"{LOG_ARGUMENTS}; ./downloaded-python -m venv .venv"
    write_shell_script(clone_directory / "bin/uv", mock_uv)
    assert run_setup(clone_directory).returncode == 0
    *_, venv_arguments, install_arguments = (clone_directory / "uv.log").read_text().splitlines()
    assert venv_arguments.endswith("--seed --python 3.14 .venv")
    assert install_arguments.startswith("pip install")


def test_setup_prints_a_one_line_hint_if_it_cannot_download_python(clone_directory):
    process = run_setup(clone_directory)
    assert process.returncode == 2
    assert process.stdout == ""
    assert process.stderr.count("\n") == 1
    assert "uv python install 3.14" in process.stderr


def test_setup_does_not_modify_an_environment_of_another_version(clone_directory):
    write_mock_python(clone_directory / ".venv/bin/python", "3.11")
    process = run_setup(clone_directory)
    assert process.returncode == 2
    assert process.stderr == ".venv does not have Python 3.14. Delete it and run this again.\n"
    assert "3.11" in (clone_directory / ".venv/bin/python").read_text()


@pytest.mark.slow
def test_the_speed_benchmark_and_its_peer_count_the_same_flops():
    script = ROOT / "scripts/benchmarks/train_speed.py"
    command = [sys.executable, script, "smoke", "--peer", "compiled"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr[-3000:]
    result = json.loads(process.stdout)
    (peer,) = result["peers"]
    matmul_flops = 6 * (2 * 36_864 + 32_768)  # the weights of two layers and of the LM head
    attention_flops = 6 * 2 * 64 * 128  # causal, in two layers of hidden size 64, over 128 tokens
    assert result["flops_per_token"] == matmul_flops + attention_flops
    assert peer["flops_per_token"] == matmul_flops + attention_flops
    assert peer["speedup"] == pytest.approx(result["tokens_per_s"] / peer["tokens_per_s"], abs=0.01)
