"""Non-padding tokens per second in one epoch of SFT on Dolly, compared with TRL's SFTTrainer.

    python scripts/benchmarks/sft_speed.py dolly_15k.jsonl.gz --examples 128

Each side runs in its own process, on the same examples. `steady` excludes the first step, and so
jaxllm's compilation. `whole` runs from after the imports to the last step, and excludes saving.
"""

import argparse
import os
import random
import tempfile
from collections.abc import Callable
from typing import Any

from harness import (
    Times,
    iter_gzipped_jsonl,
    make_parser,
    print_json,
    read_clocks,
    run_sides_in_subprocesses,
)

TRL_MAX_LENGTH = 1024
TRL_OPTIONS = {
    "trl": {},
    "trl-float32": {"bf16": False, "gradient_checkpointing": False},
    "trl-packing": {"packing": True},
    "trl-packing-float32": {"packing": True, "bf16": False, "gradient_checkpointing": False},
}
SIDES = ["jaxllm", *TRL_OPTIONS]


def select_examples(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Returns random examples that neither side truncates."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    records = list(iter_gzipped_jsonl(arguments.dolly))
    examples = []
    for record in random.Random(0).sample(records, len(records)):
        question = "\n\n".join(filter(None, [record["instruction"], record["context"]]))
        prompt = [{"role": "user", "content": question}]
        completion = [{"role": "assistant", "content": record["response"]}]
        if len(tokenizer.apply_chat_template(prompt + completion)["input_ids"]) <= TRL_MAX_LENGTH:
            examples.append({"prompt": prompt, "completion": completion})
        if len(examples) == arguments.examples:
            break
    return examples


def run_jaxllm(
    arguments: argparse.Namespace,
    examples: list[dict[str, Any]],
    run_directory: str,
    record_progress: Callable[[float], None],
) -> None:
    import jaxllm

    settings = ("objective=sft", "train.epochs=1", "train.log_every=1", "data.eval_fraction=0")
    config = jaxllm.Config.load(
        None, *settings, *arguments.settings, init=arguments.model, out=run_directory
    )
    trainer = jaxllm.Trainer(
        config, examples, callbacks=[lambda event: record_progress(event.metrics["tokens"])]
    )
    record_progress(0)
    trainer.train()


def run_trl(
    arguments: argparse.Namespace,
    examples: list[dict[str, Any]],
    run_directory: str,
    record_progress: Callable[[float], None],
) -> None:
    import datasets
    import torch
    import transformers
    import trl

    class ProgressCallback(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if "loss" in logs:
                record_progress(logs["num_tokens"])

    options: dict[str, Any] = {
        "output_dir": run_directory,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": not torch.cuda.is_available(),
        **TRL_OPTIONS[arguments.side],
    }
    if options["use_cpu"] and options.get("packing"):
        # TRL concatenates a batch into one sequence. With its default of eight, the attention mask
        # is too large for a CPU.
        options["per_device_train_batch_size"] = 1
    record_progress(0)
    dataset = datasets.Dataset.from_list(examples)
    config = trl.SFTConfig(**options)
    callbacks: list[transformers.TrainerCallback] = [ProgressCallback()]
    trl.SFTTrainer(arguments.model, config, train_dataset=dataset, callbacks=callbacks).train()


def measure_side(arguments: argparse.Namespace) -> None:
    examples = select_examples(arguments)
    token_counts: list[float] = []
    timestamps: list[Times] = []

    def record_progress(token_count: float) -> None:
        token_counts.append(token_count)
        timestamps.append(read_clocks())

    run_side = run_jaxllm if arguments.side == "jaxllm" else run_trl
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAXLLM_CACHE"] = f"{directory}/cache"
        run_side(arguments, examples, f"{directory}/run", record_progress)
    start, first_step = timestamps[:2]
    last_step = timestamps[-1]
    total_tokens = token_counts[-1]
    steady_tokens = total_tokens - token_counts[1]
    print_json(
        {
            "side": arguments.side,
            "tokens": int(total_tokens),
            "steady": round(steady_tokens / (last_step.wall - first_step.wall), 1),
            "steady_per_cpu_second": round(steady_tokens / (last_step.cpu - first_step.cpu), 1),
            "whole": round(total_tokens / (last_step.wall - start.wall), 1),
        }
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("dolly", help="databricks-dolly-15k, as gzipped JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, help="the number of examples (default: all)")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--settings", nargs="+", default=[], help="overrides for jaxllm")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        measure_side(arguments)
    else:
        run_sides_in_subprocesses(arguments.sides)


if __name__ == "__main__":
    main()
