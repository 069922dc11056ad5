import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr


def copy_to_new_repository(repository):
    ignore = shutil.ignore_patterns(".*", "__pycache__", "tests", "scratch")
    shutil.copytree(ROOT, repository, ignore=ignore)
    shutil.rmtree(repository / "runs", ignore_errors=True)
    shutil.copy(ROOT / ".gitignore", repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run_command("git", "init", cwd=repository)
    run_command("git", "add", ".", cwd=repository)
    run_command("git", *identity, "commit", "-mx", cwd=repository)


@pytest.mark.slow
def test_an_install_from_a_git_url_trains_quickstart_outside_the_checkout(tmp_path):
    """pip builds and installs the wheel. The dependencies come from the test environment."""
    repository = tmp_path / "repository"
    install_directory = tmp_path / "site"
    copy_to_new_repository(repository)
    pip_install = [sys.executable, "-m", "pip", "install", "--no-deps"]
    run_command(*pip_install, "--target", install_directory, f"git+{repository.as_uri()}")
    shutil.rmtree(repository)

    # -S skips the .pth file that points at the checkout.
    installed_cli = [sys.executable, "-S", install_directory / "bin/jaxllm"]
    python_path = f"{install_directory}{os.pathsep}{sysconfig.get_path('purelib')}"
    environment = os.environ | {"PYTHONPATH": python_path}
    arguments = ["train", "quickstart", "train.steps=3"]
    run_command(*installed_cli, *arguments, cwd=tmp_path, env=environment)
    assert (tmp_path / "runs/quickstart/hf/model.safetensors").exists()
