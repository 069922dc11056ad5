"""Compares the memory estimate of `jaxllm plan` with the GPU compiler's memory analysis.

    python scripts/benchmarks/plan_accuracy.py [CASE ...]

It needs the cuda extra, but no GPU.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
from harness import print_json

from jaxllm import Config
from jaxllm.hub.families import to_hf_config
from jaxllm.scaling.plan import plan_run


class Case(NamedTuple):
    recipe: str  # If `settings` has an objective, the recipe only gives the shape of `init`.
    hardware: str
    micro_batch_size: int
    remat: str
    settings: tuple[str, ...] = ()


LORA = ("objective=sft", "lora.rank=16")
CASES = {
    "small": Case("10m", "h100x1", 64, "none"),
    "one-pass": Case("124m", "h100x8", 32, "none"),
    "muon": Case("124m-fast", "h100x1", 16, "projections"),
    "wide": Case("wide-1.2b", "h100x1", 4, "full"),
    "fp8": Case("wide-1.2b", "h100x1", 4, "none", ("train.precision=fp8",)),
    "accumulated": Case("llama-1b", "h100x1", 4, "none"),
    "ampere": Case("llama-1b", "a100x4", 8, "attention"),
    "tensor": Case("llama-1b", "h100x8", 8, "qkv", ("mesh.tensor=2",)),
    "nodes": Case("llama-8b", "h100x32", 1, "projections"),
    "long": Case("llama-8b", "h100x8", 1, "full", ("data.seq_len=32768",)),
    "long-tensor": Case(
        "llama-8b",
        "h100x8",
        1,
        "full",
        ("data.seq_len=65536", "mesh.tensor=8", "train.batch_size=4"),
    ),
    "lora": Case("llama-8b", "h100x1", 1, "full", (*LORA, "data.seq_len=2048")),
    "lora-split": Case("llama-1b", "h100x4", 2, "attention", (*LORA, "data.seq_len=4096")),
    "pairs": Case("llama-1b", "h100x8", 2, "projections", ("objective=dpo", "data.seq_len=2048")),
}


def write_hf_config(recipe: str, directory: Path) -> None:
    """Makes `directory` usable as `init`, with the model shape of `recipe` and no weights."""
    config = Config.load(recipe)
    model_config = config.model.model_copy(update={"vocab_size": config.tokenizer.vocab_size})
    hf_config = to_hf_config(model_config, config.data.seq_len)
    (directory / "config.json").write_text(json.dumps(hf_config))


def compare_memory(name: str) -> dict[str, Any]:
    case = CASES[name]
    settings = [
        *case.settings,
        f"train.micro_batch_size={case.micro_batch_size}",
        f"train.remat={case.remat}",
    ]
    with tempfile.TemporaryDirectory() as directory:
        if any(setting.startswith("objective=") for setting in settings):
            write_hf_config(case.recipe, Path(directory))
            config = Config.load(None, *settings, f"init={directory}")
        else:
            config = Config.load(case.recipe, *settings)
        estimated_bytes = plan_run(config, case.hardware)["memory"]["total"]
        compiled_bytes = plan_run(config, case.hardware, compile=True)["memory"]["total"]
    return {
        "case": name,
        "estimate_gib": round(estimated_bytes / 2**30, 2),
        "compiler_gib": round(compiled_bytes / 2**30, 2),
        "error": round(estimated_bytes / compiled_bytes - 1, 3),
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    for case_name in sys.argv[1:] or CASES:
        print_json(compare_memory(case_name))
