"""Runs the tiny- recipes, and prints each method's validation accuracy before and after training.

    python scripts/benchmarks/align_learning.py OUT grpo ppo --seeds 0 1 2
    python scripts/benchmarks/align_learning.py OUT dpo reward --pairs PREFERENCES.json

GRPO and PPO learn to output the largest of four digits, from an SFT model whose targets were a
random one of the four. DPO and the reward model start from SFT on the `output` field of their
training pairs. The seed also determines the split.
"""

import argparse
import itertools
import json
import random
import time
from typing import Any, NamedTuple

import fsspec
from harness import make_parser, print_json

from jaxllm import Config, Trainer

DIGITS_SFT_SETTINGS = [
    "tokenizer.kind=byte",
    "data.chat_template=plain",
    "model.context_length=16",
    "train.steps=4000",
]


class Splits(NamedTuple):
    sft: list[dict[str, Any]]
    train: list[dict[str, Any]]
    validation: list[dict[str, Any]]


def make_digit_splits(rng: random.Random) -> Splits:
    questions = rng.sample(list(itertools.permutations("0123456789", 4)), 3300)
    records = [{"prompt": "".join(digits), "answer": max(digits)} for digits in questions]
    train = records[300:]
    sft = [
        {"prompt": record["prompt"], "completion": rng.choice(record["prompt"])} for record in train
    ]
    return Splits(sft, train, validation=records[:300])


def read_preference_splits(rng: random.Random, path: str) -> Splits:
    with fsspec.open(path, compression="infer") as file:
        records = json.load(file)
    questions = sorted({record["instruction"] for record in records})
    validation_questions = set(rng.sample(questions, len(questions) // 6))
    train = [record for record in records if record["instruction"] not in validation_questions]
    validation = [record for record in records if record["instruction"] in validation_questions]
    return Splits(train, train, validation)


def run_method(method: str, seed: int, arguments: argparse.Namespace) -> None:
    rng = random.Random(seed)
    uses_pairs = method in ("dpo", "reward")
    if uses_pairs:
        splits = read_preference_splits(rng, arguments.pairs)
        sft_directory = f"{arguments.out}/pairs-sft-{seed}"
        sft_settings = ["tokenizer.vocab_size=2048"]
        metric = "eval_accuracy"
    else:
        splits = make_digit_splits(rng)
        sft_directory = f"{arguments.out}/digits-sft-{seed}"
        sft_settings = DIGITS_SFT_SETTINGS
        metric = "eval_reward"
    sft_config = Config.load(
        "tiny-sft", *sft_settings, "data.eval_fraction=0", seed=seed, out=sft_directory
    )
    Trainer(sft_config, splits.sft).train()

    run_directory = f"{arguments.out}/{method}-{seed}"
    config = Config.load(
        f"tiny-{method}", *arguments.settings, seed=seed, init=sft_directory, out=run_directory
    )
    trainer = Trainer(config, splits.train, splits.validation)
    cpu_start = time.process_time()
    accuracy_before = None if uses_pairs else trainer.evaluate()[metric]
    accuracy_after = trainer.train()[metric]
    print_json(
        {
            "method": method,
            "seed": seed,
            "before": accuracy_before,
            "after": accuracy_after,
            "held_out": trainer.setup.eval.sequence_count,
            "cpu_seconds": round(time.process_time() - cpu_start),
        }
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("out")
    parser.add_argument("methods", nargs="+", choices=["dpo", "reward", "grpo", "ppo"])
    parser.add_argument(
        "--pairs",
        help="instruction-data-with-preference.json of Raschka's LLMs-from-scratch, chapter 7",
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--settings", nargs="+", default=[], help="overrides for the methods' runs")
    arguments = parser.parse_args()
    for seed, method in itertools.product(arguments.seeds, arguments.methods):
        run_method(method, seed, arguments)


if __name__ == "__main__":
    main()
