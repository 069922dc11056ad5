"""Runs the examples in the README and the docs as written, but with tiny models and few steps."""

import dataclasses
import json
import os
import random
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

import jaxllm
from jaxllm import Config, Trainer, export, tasks, trainer
from jaxllm.cli import app
from jaxllm.cli.common import load_config
from jaxllm.config.curate import CurateConfig
from jaxllm.config.section import list_section_keys
from jaxllm.config.sweep import SweepConfig
from jaxllm.infer.model import Completion, Options
from jaxllm.model.family import REGISTRY
from tests.chats import make_chats, write_records
from tests.curate.planted import make_prose
from tests.support import make_documents, write_jsonl

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
DOC_PAGES = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, *DOC_PAGES]
HUB_MODEL_NAMES = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen3-0.6B",
    "openai-community/gpt2",
)
TINY_MODEL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_layers": 1,
    "num_heads": 2,
    "num_kv_heads": 2,
}
# These commands need a bucket, a cluster, CUDA or a dataset download, so only their options and
# settings are validated. `jaxllm check` has separate tests.
PARSE_ONLY_COMMAND = re.compile(r"gs://|/shared/|--ray|--compile|^..check|cluster\.|--tasks")
# These programs need a cloud, a cluster or another project, so only their names are checked.
EXTERNAL_PROGRAMS = (
    "gcloud",
    "hf",
    "vllm",
    "llama-completion",
    "python3.14",
    "sbatch",
    "source",
    "tail",
)
# For each page, the runs that it assumes to exist, and the fixture run that each is a copy of.
PREREQUISITE_RUNS = {
    "alignment": {"sft": "chat"},
    "checkpoints": {"a": "long"},
    "distillation": {"book": "long"},
    "evaluation": {"book": "long"},
    "export": {"book": "long"},
    "generation": {"book": "long", "chat": "chat"},
    "training": {"a": "long", "b": "chat"},
}
# With no program on its PATH, bash records each command instead of running it. It exits on errors.
BASH_PRELUDE = """set -euo pipefail
exec 3>&1
record_command() { printf '%s\\0' "$@" END >&3; }
command_not_found_handle() { record_command "$@"; }
source() { record_command source "$@"; }
srun() { while [[ $1 == -* ]]; do shift; done; "$@"; }
"""


class CodeBlock(NamedTuple):
    language: str
    code: str


def read_page(page):
    return page.read_text(encoding="utf-8")


def read_code_blocks(page):
    matches = re.findall(r"^```(bash|python|yaml)\n(.*?)^```", read_page(page), re.S | re.M)
    return [CodeBlock(*match) for match in matches]


def list_commands(page, directory):
    """Expands the bash blocks of a page.

    Args:
        page: the path of a Markdown file.
        directory: bash's working directory.

    Returns:
        For each command, its program and its arguments. Another code block is the program
        `python-block` or `yaml-block`, with its index in `read_code_blocks` as the argument.
    """
    lines = [BASH_PRELUDE]
    for script in re.findall(r"(?m)(?:^|&& )(scripts/\S+)", read_page(page)):
        lines.append(f'{script}() {{ record_command {script} "$@"; }}')
    for index, block in enumerate(read_code_blocks(page)):
        if block.language == "bash":
            lines.append(block.code)
        else:
            lines.append(f"record_command {block.language}-block {index}")
    command = [shutil.which("bash"), "-c", "\n".join(lines)]
    process = subprocess.run(command, cwd=directory, env={"PATH": "/none"}, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
    recorded_commands = process.stdout.decode().split("\0END\0")[:-1]
    return [recorded.split("\0") for recorded in recorded_commands]


def validate_settings(arguments):
    load_config([argument for argument in arguments if "=" in argument])


def assert_script_has_options(script, arguments):
    source = (ROOT / script).read_text()
    options = [argument.partition("=")[0] for argument in arguments if argument.startswith("--")]
    for option in options:
        identifier = option.removeprefix("--").replace("-", "_")
        assert option in source or identifier in source, (script, option)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_of_other_programs_name_existing_scripts_options_and_extras(page, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for program, *arguments in list_commands(page, tmp_path):
        if program == "pip":
            extras = re.fullmatch(r"\.(?:\[(.*)\])?", arguments[-1])[1].split(",")
            assert set(extras) <= set(project["optional-dependencies"])
        elif program == "python":
            assert_script_has_options(arguments[0], arguments)
        elif program.startswith("scripts/"):
            assert os.access(ROOT / program, os.X_OK)
            validate_settings(arguments)
        else:
            assert program in ("jaxllm", "python-block", "yaml-block", *EXTERNAL_PROGRAMS)


def scale_down_context(argument):
    """The pages' models have a context of 8,192 tokens, and the tests' models one of 1,024."""
    pattern = r"(seq_len=|original_context: )(8192|32768)"
    return re.sub(pattern, lambda match: f"{match[1]}{int(match[2]) // 8}", argument)


def shrink_config(config):
    if config.resume_from:
        return config
    overrides = {"train": {"steps": 2, "batch_size": 2, "sample_prompts": []}}
    if not config.init:
        overrides["model"] = TINY_MODEL
        overrides["data.seq_len"] = min(config.data.seq_len or 64, 64)
    return config.replace(overrides)


def write_pretraining_files(directory):
    rng = random.Random(0)
    english = [make_prose(rng) for _ in range(30)]
    chinese = [make_prose(rng, chinese=True) for _ in range(30)]
    for name in ("book.txt", "story.txt", "held_out.txt"):
        (directory / name).write_text("\n\n".join(rng.sample(english, 10)), encoding="utf-8")
    for name in ("corpus", "crawl", "papers", "web", "maths"):
        texts = rng.sample(english, 20) + make_documents(20, seed=len(name))
        write_jsonl(directory / name / "a.jsonl", texts)
    write_jsonl(directory / "zh/a.jsonl", chinese)
    write_jsonl(directory / "corpus.jsonl", make_documents(3, words=(2, 5)))

    (directory / "archives").mkdir()
    with tarfile.open(directory / "archives/a.jsonl.tar.gz", "w:gz") as archive:
        archive.add(directory / "corpus/a.jsonl", "a.jsonl")
    subprocess.run(["gzip", write_jsonl(directory / "dump.jsonl", english[:3])], check=True)

    for seed, name in enumerate(("train.bin", "val.bin")):
        token_ids = np.random.default_rng(seed).integers(5, 250, 2000)
        token_ids.astype("<u2").tofile(directory / name)


def write_fine_tuning_files(directory):
    write_records(directory / "chats.jsonl", make_chats(20, words=(1, 3)))
    prompt_records = [
        {"prompt": f"{index} cat", "answer": f"#### {index}", "chosen": "sat", "rejected": "ran"}
        for index in range(20)
    ]
    for name in ("pairs", "gsm8k", "prompts"):
        write_records(directory / f"{name}.jsonl", prompt_records)
    for seed, name in enumerate(("train", "test", "new")):
        texts = make_documents(40, seed, words=(1, 3))
        rows = [f"{index} {text},{'abcd'[index % 4]}\n" for index, text in enumerate(texts)]
        (directory / f"{name}.csv").write_text("text,category\n" + "".join(rows), encoding="utf-8")


def train_fixture_runs():
    """Trains `fixtures/long` and `fixtures/chat` in the working directory."""
    pretraining_settings = [
        "data={train: corpus, seq_len: 16}",
        "train={steps: 1000, batch_size: 1, eval_every: 1000}",
        "optimizer.schedule=wsd",
        "checkpoint.keep_every=500",
        "tokenizer.vocab_size=300",
    ]
    model = TINY_MODEL | {"context_length": 1024}
    Trainer(Config.load(None, *pretraining_settings, model=model, out="fixtures/long")).train()
    sft_settings = [
        "objective=sft",
        "init=fixtures/long",
        "data.train=chats.jsonl",
        "train.steps=2",
        "out=fixtures/chat",
    ]
    Trainer(Config.load(None, *sft_settings)).train()


@pytest.fixture(scope="module")
def user_directory(tmp_path_factory):
    """Has the files that the pages name, and tiny models under the names of Hub models."""
    directory = tmp_path_factory.mktemp("home")
    write_pretraining_files(directory)
    write_fine_tuning_files(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXLLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(directory)
        train_fixture_runs()
        for name in HUB_MODEL_NAMES:
            export("fixtures/chat", name)
    return directory


def validate_yaml_block(page, code):
    defaults = {"objective": "grpo", "init": "a"} if page.stem == "alignment" else {}
    config_class = CurateConfig if page.stem == "curation" else Config
    config_class.load(None, **(defaults | yaml.safe_load(code)))


def run_jaxllm_command(arguments):
    arguments = [scale_down_context(argument) for argument in arguments]
    if PARSE_ONLY_COMMAND.search(json.dumps(arguments)):
        validate_settings(arguments)
        arguments.append("--help")
    result = CliRunner().invoke(app, arguments, input="Hello\n", catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)


def run_python_block(code, namespace):
    """A block whose first line is a comment with a file name is saved as that file instead."""
    if file_name := re.match(r"# (\w+\.py)\n", code):
        Path(file_name[1]).write_text(code, encoding="utf-8")
    else:
        exec(code, namespace)


@pytest.fixture
def restored_registries(monkeypatch):
    monkeypatch.setattr(tasks, "_OBJECTIVES", tasks.get_objectives())
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(REGISTRY):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("restored_registries")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.stem
)
def test_the_examples_of_a_page_run(page, user_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(user_directory, tmp_path / "home"))
    for run_name, fixture_name in PREREQUISITE_RUNS.get(page.stem, {}).items():
        shutil.copytree(f"fixtures/{fixture_name}", f"runs/{run_name}")
    resolve_run = trainer.resolve_run

    def resolve_tiny_run(config, *arguments):
        return resolve_run(shrink_config(config), *arguments)

    monkeypatch.setattr(trainer, "resolve_run", resolve_tiny_run)
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")

    blocks = read_code_blocks(page)
    namespace = {}  # shared by the Python blocks of the page
    for program, *arguments in list_commands(page, tmp_path):
        if program == "python-block":
            run_python_block(blocks[int(arguments[0])].code, namespace)
        elif program == "yaml-block":
            validate_yaml_block(page, blocks[int(arguments[0])].code)
        elif program == "jaxllm":
            run_jaxllm_command(arguments)


def read_anchors(path):
    text = path.read_text(encoding="utf-8", errors="replace")  # a link may point at an image
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_and_scripts_that_a_page_names_exist(page):
    text = read_page(page)
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target_path = page.parent / (target or page.name)
        assert target_path.is_file()
        if anchor:
            assert anchor in read_anchors(target_path)
    scripts = re.findall(r"\bscripts/[\w/]+\.\w+", text)
    assert [script for script in scripts if not (ROOT / script).exists()] == []


def test_the_settings_page_matches_the_config_schema():
    """The generator also raises if a field has no comment."""
    generator = runpy.run_path(str(ROOT / "scripts/make_settings.py"))
    expected = generator["render_page"]()
    assert read_page(generator["PAGE"]) == expected, "Run python scripts/make_settings.py"


NAMES_BY_REFERENCE_PAGE = {
    "curation": [key for key in list_section_keys(CurateConfig) if not key.startswith("data")],
    "sweeps": list_section_keys(SweepConfig),
    "api": [
        *jaxllm.__all__,
        *Completion._fields,
        *(field.name for field in dataclasses.fields(Options)),
    ],
}


@pytest.mark.parametrize("page_name", NAMES_BY_REFERENCE_PAGE)
def test_a_reference_page_documents_every_name(page_name):
    code_spans = re.findall(r"`+[^`]+`+", read_page(ROOT / f"docs/{page_name}.md"))
    documented_names = set(re.findall(r"\w+", " ".join(code_spans)))
    expected_names = {name.rpartition(".")[2] for name in NAMES_BY_REFERENCE_PAGE[page_name]}
    assert expected_names - documented_names == set()


def test_the_readme_links_to_every_page():
    text = read_page(README)
    assert [page.name for page in DOC_PAGES if f"({page.relative_to(ROOT)})" not in text] == []
