"""Seconds per DPO step or full GRPO iteration, compared with TRL (without vLLM) at equal settings.

    python scripts/benchmarks/align_speed.py dpo instruction-data-with-preference.json --steps 4
    python scripts/benchmarks/align_speed.py grpo gsm8k_train.jsonl.gz --steps 3 --batch-size 1

Each side runs in its own process: float32 on a CPU, bfloat16 on a GPU, with no gradient
checkpointing. `steady` excludes the first step. `whole` includes loading, compilation and DPO's
reference log-probabilities, which both sides precompute.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import fsspec
from harness import Times, make_parser, print_json, read_clocks, run_sides_in_subprocesses


def iter_records(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    with fsspec.open(arguments.data, "rt", compression="infer", encoding="utf-8") as file:
        if arguments.method == "dpo":
            records = json.load(file)
        else:
            records = [json.loads(line) for line in file]
    for record in records[: arguments.steps * arguments.batch_size]:
        question = record.get("question") or f"{record['instruction']}\n\n{record['input']}".strip()
        replies = {
            field: [{"role": "assistant", "content": record[field]}]
            for field in ("chosen", "rejected")
            if field in record
        }
        yield {"prompt": [{"role": "user", "content": question}]} | replies


def reward_brevity(completions: list[Any], **_: Any) -> list[float]:
    return [-len(str(completion)) / 100 for completion in completions]


def run_jaxllm(
    arguments: argparse.Namespace, run_directory: str, record_time: Callable[[], None]
) -> None:
    import jaxllm

    settings: dict[str, Any] = {
        "objective": arguments.method,
        "init": arguments.model,
        "out": run_directory,
        "train": {"batch_size": arguments.batch_size, "steps": arguments.steps, "log_every": 1},
    }
    if arguments.method == "grpo":
        settings["grpo"] = {
            "rewards": "__main__:reward_brevity",
            "max_tokens": arguments.max_tokens,
        }
    config = jaxllm.Config.load(
        None, "data.eval_fraction=0", "data.layout=padded", *arguments.settings, **settings
    )
    record_time()
    records = list(iter_records(arguments))
    jaxllm.Trainer(config, records, callbacks=[lambda _: record_time()]).train()


def run_trl(
    arguments: argparse.Namespace, run_directory: str, record_time: Callable[[], None]
) -> None:
    import datasets
    import torch
    import transformers
    import trl

    class TimingCallback(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            record_time()

    has_gpu = torch.cuda.is_available()
    options: dict[str, Any] = {
        "max_steps": arguments.steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": not has_gpu,
        "bf16": has_gpu,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": "float32"},
    }
    trainer_arguments: dict[str, Any] = {
        "train_dataset": datasets.Dataset.from_list(list(iter_records(arguments))),
        "callbacks": [TimingCallback()],
    }
    record_time()
    if arguments.method == "dpo":
        options["per_device_train_batch_size"] = arguments.batch_size
        dpo_config = trl.DPOConfig(run_directory, precompute_ref_log_probs=True, **options)
        trl.DPOTrainer(arguments.model, args=dpo_config, **trainer_arguments).train()
    else:
        options["per_device_train_batch_size"] = 8 * arguments.batch_size
        options["max_completion_length"] = arguments.max_tokens
        grpo_config = trl.GRPOConfig(run_directory, num_generations=8, **options)
        trl.GRPOTrainer(arguments.model, reward_brevity, grpo_config, **trainer_arguments).train()


def measure_side(arguments: argparse.Namespace) -> None:
    timestamps: list[Times] = []
    run_side = run_jaxllm if arguments.side == "jaxllm" else run_trl
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAXLLM_CACHE"] = f"{directory}/cache"
        run_side(arguments, f"{directory}/run", lambda: timestamps.append(read_clocks()))
    start, first_step = timestamps[:2]
    last_step = timestamps[-1]
    steady_step_count = arguments.steps - 1
    print_json(
        {
            "side": arguments.side,
            "steady": round((last_step.wall - first_step.wall) / steady_step_count, 2),
            "steady_cpu": round((last_step.cpu - first_step.cpu) / steady_step_count, 2),
            "whole": round(last_step.wall - start.wall, 2),
        }
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("method", choices=["dpo", "grpo"])
    parser.add_argument(
        "data", help="for dpo, Alpaca records with chosen and rejected; for grpo, GSM8K"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--batch-size", type=int, default=8, help="pairs, or prompts with 8 completions each"
    )
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--settings", nargs="+", default=[], help="overrides for jaxllm")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        measure_side(arguments)
    else:
        run_sides_in_subprocesses(["jaxllm", "trl"])


if __name__ == "__main__":
    main()
