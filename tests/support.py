"""Small corpora, configs and models that the tests share."""

import json
import random
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from jaxllm import Config
from jaxllm.config import TokenizerConfig
from jaxllm.text.tokenizer.bpe import train_bpe

WORDS = [
    "the",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "under",
    "a",
    "mat",
    "tree",
    "and",
    "slept.",
    "1984",
    "天下",
    "学习，",
]
HARD_TEXTS = [
    "Hello  world,   it's 1234567890 o'clock.\n\n\tIndented    text ",
    "学而时习之，不亦说乎？《论语》第1章 𠮷野家",
    "🙂 👩‍🔬🇨🇳 e\u0301 é ﬁ ＡＢＣ \x04\x7f",
    " leading space, 3.14159 and " + " " * 40 + "a long gap",
]
TINY = [
    "model={hidden_size: 32, intermediate_size: 64, num_layers: 2, num_heads: 4, num_kv_heads: 2}",
    "tokenizer.vocab_size=288",
    "data.seq_len=32",
    "train={batch_size: 4, log_every: 1, sample_prompts: []}",
]

_TIMING_AND_HARDWARE_METRICS = ("tokens_per_s", "mfu", "data_wait", "padding", "peak_memory_gib")


def mark_thorough(*cases):
    """Marks further parameter values of a test, which CI does not run."""
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]


def make_documents(count, seed=0, words=(3, 60)):
    """Returns `count` random texts. `words` is the inclusive range of their word counts."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(*words))) for _ in range(count)]


def write_jsonl(path, texts, field="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts]
    path.write_text("".join(lines), encoding="utf-8")
    return path


def write_shell_script(path, body):
    """Writes an executable `sh` script, such as the mock of a program."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def make_tiny_config(corpus, *settings, **keywords):
    return Config.load(None, *TINY, f"data.train={corpus}", *settings, **keywords)


@cache
def get_small_tokenizer():
    return train_bpe(make_documents(60) + HARD_TEXTS * 2, 400, TokenizerConfig())


def make_random_weights(model_spec, seed=0):
    """Samples every parameter, norm gains included, large enough that attention affects logits."""
    rng = np.random.default_rng(seed)
    weights = {}
    for name, param_spec in model_spec.param_specs.items():
        mean, std = (1, 0.3) if param_spec.role == "norm" else (0, 0.15)
        weights[name] = rng.normal(mean, std, param_spec.shape).astype(np.float32)
    return weights


def make_cli_command(*arguments):
    return [sys.executable, "-m", "jaxllm", *map(str, arguments)]


def run_cli(*arguments, status=0):
    """Runs `jaxllm` in a subprocess, and asserts that it exits with `status` and no traceback."""
    command = make_cli_command(*arguments)
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process


def read_metrics(run_directory):
    """Returns a run's metrics records, without the keys that depend on timing or hardware."""
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    return [
        {key: value for key, value in record.items() if key not in _TIMING_AND_HARDWARE_METRICS}
        for record in map(json.loads, lines)
    ]
