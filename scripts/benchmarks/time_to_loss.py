"""How soon a `-fast` recipe reaches the validation loss of one epoch of Llama with AdamW.

    python scripts/benchmarks/time_to_loss.py 10m --data 'corpus/*.jsonl.gz' [key=value ...]

The baseline is the standard recipe with a cosine schedule, at the best learning rate in `--rates`.
The fast recipe then trains for each fraction in `--shares` of that epoch. Settings apply to both,
so the tokenizer, split, model shape and batch size are the same. The output is JSON lines.
"""

import statistics
import tempfile
from typing import Any

from harness import make_parser, print_json

from jaxllm import Config, Trainer


def sum_training_seconds(records: list[dict[str, Any]]) -> float:
    """Derives the time spent in train steps from the tokens and throughput of metrics records."""
    seconds = 0.0
    previous_tokens = 0
    for record in records:
        seconds += (record["tokens"] - previous_tokens) / record["tokens_per_s"]
        previous_tokens = record["tokens"]
    return seconds


def train_recipe(recipe: str, *settings: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run_directory:
        config = Config.load(
            recipe, "train.eval_every=1e9", "checkpoint.every=1e9", *settings, out=run_directory
        )
        trainer = Trainer(config)
        final_metrics = trainer.train()
        records = trainer.run.read_metrics()
    result = {
        "recipe": recipe,
        "lr": trainer.config.optimizer.lr,
        "seed": trainer.config.seed,
        "tokens": final_metrics["tokens"],
        "eval_loss": round(final_metrics["eval_loss"], 4),
        "train_s": round(sum_training_seconds(records), 1),
        "compile_s": round(trainer.engine.compile_seconds, 1),
    }
    print_json(result)
    return result


def compute_mean(results: list[dict[str, Any]], key: str) -> float:
    return round(statistics.mean(result[key] for result in results), 4)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("recipe", choices=["10m", "124m"])
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--data", required=True)
    parser.add_argument("--rates", type=float, nargs="+", default=[1.5e-3, 3e-3, 6e-3])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5])
    parser.add_argument("--steps", type=int, help="the baseline's length (default: one epoch)")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    shared_settings = (f"data.train={arguments.data}", *arguments.settings)

    def get_length_setting(fraction: float) -> str:
        if arguments.steps:
            return f"train.steps={round(fraction * arguments.steps)}"
        return f"train.epochs={fraction}"

    def train_baseline(learning_rate: float, seed: int) -> dict[str, Any]:
        schedule = f"optimizer={{lr: {learning_rate}, schedule: cosine, warmup: 0.03}}"
        settings = (*shared_settings, schedule, get_length_setting(1), f"seed={seed}")
        return train_recipe(arguments.recipe, *settings)

    sweep_results = [train_baseline(learning_rate, 0) for learning_rate in arguments.rates]
    best_result = min(sweep_results, key=lambda result: result["eval_loss"])
    baseline_results = [best_result]
    for seed in range(1, arguments.seeds):
        baseline_results.append(train_baseline(best_result["lr"], seed))
    for fraction in arguments.shares:
        settings = (*shared_settings, get_length_setting(fraction))
        fast_results = [
            train_recipe(f"{arguments.recipe}-fast", *settings, f"seed={seed}")
            for seed in range(arguments.seeds)
        ]
        summary = {
            key: [compute_mean(baseline_results, key), compute_mean(fast_results, key)]
            for key in ("eval_loss", "train_s")
        }
        print_json({"share": fraction, "plain, fast": summary})


if __name__ == "__main__":
    main()
