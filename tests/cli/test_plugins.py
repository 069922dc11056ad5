import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from jaxllm import UserError
from jaxllm.cli import app
from tests.support import make_cli_command, run_cli

# Each import appends the module's name to a file in the current directory.
LOGGING_PLUGIN = """
with open("imports.txt", "a") as log:
    print(__name__, file=log)
"""


def list_commands(command, prefix=()):
    if not hasattr(command, "commands"):
        return [prefix]
    return [
        path
        for name, subcommand in command.commands.items()
        for path in list_commands(subcommand, (*prefix, name))
    ]


PLUGIN_COMMANDS = [
    path
    for path in list_commands(typer.main.get_command(app))
    if path not in (("cache",), ("check",))
]


@pytest.fixture(autouse=True)
def isolated_imports(tmp_path, monkeypatch):
    """Runs a test in `tmp_path`, and afterwards unloads the plugins that it imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("sample_plugin")]:
        del sys.modules[name]


def write_plugin(path, source=LOGGING_PLUGIN):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)


def read_imports(directory):
    return (directory / "imports.txt").read_text().split()


def invoke_cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("is_global", [False, True], ids=["after", "before"])
@pytest.mark.parametrize("command", PLUGIN_COMMANDS, ids=" ".join)
def test_each_command_imports_the_plugin_before_it_runs(tmp_path, command, is_global):
    write_plugin(tmp_path / "sample_plugin.py", "raise LookupError('raised by the plugin')")
    option = ("--plugin", "sample_plugin")
    required_options = {
        ("predict",): ("--out", "labels.csv"),
        ("curate",): ("--out", "curated"),
        ("tokenizer", "train"): ("--out", "tokenizer"),
        ("tokenizer", "stats"): ("--data", "text.txt"),
    }.get(command, ())
    positionals = ("input", "output") if command in (("export",), ("predict",)) else ("input",)
    arguments = (*command, *positionals, *required_options)
    with pytest.raises(LookupError, match="raised by the plugin"):
        invoke_cli(*((*option, *arguments) if is_global else (*arguments, *option)))


def test_plugins_are_imported_once_and_in_order_by_name_or_path(tmp_path):
    write_plugin(tmp_path / "sample_plugin_a.py")
    write_plugin(tmp_path / "extensions/sample_plugin_b.py")
    write_plugin(tmp_path / "sample_plugin_package/module.py")
    with pytest.raises(UserError, match="missing"):
        invoke_cli(
            *("--plugin", "sample_plugin_package.module", "train", "missing.yaml"),
            *("--plugin", "extensions/sample_plugin_b.py"),
            *("--plugin", "sample_plugin_a"),
            *("--plugin", "sample_plugin_a.py"),
        )
    expected = ["sample_plugin_package.module", "sample_plugin_b", "sample_plugin_a"]
    assert read_imports(tmp_path) == expected


def test_the_plugin_is_imported_before_the_config_is_loaded(tmp_path):
    source = "import pathlib; pathlib.Path('run.yaml').write_text('data: {seq_len: 96}')"
    write_plugin(tmp_path / "sample_plugin.py", source)
    result = invoke_cli("plan", "run.yaml", "train.steps=1", "--plugin", "sample_plugin", "--json")
    assert json.loads(result.stdout)["seq_len"] == 96


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sample_plugin_missing", "Cannot find the plugin module 'sample_plugin_missing'"),
        ("sample_plugin_missing.module", "Cannot find the plugin module"),
        ("./sample_plugin", "Cannot find the plugin module"),
        ("", "Cannot find the plugin module"),
        ("missing.py", "Cannot find the plugin file missing.py"),
        ("extensions/json.py", "shadowed by another module named json"),
        ("extensions/sample.v2.py", "has a dot in its module name"),
    ],
)
def test_a_plugin_that_cannot_be_found_is_a_user_error(tmp_path, source, message):
    write_plugin(tmp_path / "extensions/json.py")
    write_plugin(tmp_path / "extensions/sample.v2.py")
    with pytest.raises(UserError, match=message):
        invoke_cli("train", "--plugin", source)


def test_a_missing_dependency_of_the_plugin_keeps_its_traceback(tmp_path):
    write_plugin(tmp_path / "sample_plugin.py", "import sample_plug")
    command = make_cli_command("train", "--plugin", "sample_plugin")
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == 1
    assert 'sample_plugin.py", line 1' in process.stderr
    assert "No module named 'sample_plug'" in process.stderr


@pytest.mark.parametrize("command", ["cache", "check"])
def test_a_command_that_would_ignore_the_plugin_rejects_it(command):
    with pytest.raises(UserError, match=f"no effect on `jaxllm {command}`"):
        invoke_cli("--plugin", "sample_plugin", command)


def test_help_does_not_import_the_plugin(tmp_path):
    write_plugin(tmp_path / "sample_plugin.py")
    option = ("--plugin", "sample_plugin")
    result = invoke_cli(*option, "train", *option, "--help")
    assert "--plugin MODULE" in result.stdout
    assert not (tmp_path / "imports.txt").exists()


def test_plan_selects_the_cpu_before_it_imports_a_plugin(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    source = "import jax; print(jax.config.jax_platforms); raise SystemExit"
    write_plugin(tmp_path / "sample_plugin.py", source)
    assert run_cli("--plugin", "sample_plugin", "plan").stdout == "cpu\n"


def test_the_registration_functions_are_imported_without_initializing_a_backend(tmp_path):
    """After its backend is initialized, JAX cannot join a cluster or change its device count."""
    source = """
import jax
from jaxllm import register_family, register_objective

jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count("cpu"))
raise SystemExit
"""
    write_plugin(tmp_path / "sample_plugin.py", source)
    assert run_cli("train", "--plugin", "sample_plugin").stdout == "3\n"
