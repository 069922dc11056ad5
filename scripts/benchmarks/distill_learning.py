"""Trains a small teacher, then a smaller student with and without distillation, at equal tokens.

    python scripts/benchmarks/distill_learning.py OUT tinyshakespeare.txt [--seeds 0 1]

Each model's loss is printed for the last twentieth of the text, which is excluded from training.
"""

from pathlib import Path

from harness import make_parser, print_json

import jaxllm
from jaxllm import Config, Trainer

SHARED_SETTINGS = (
    "data={seq_len: 64, eval_fraction: 0}",
    "optimizer.lr=5e-3",
    "train.sample_prompts=[]",
)
TEACHER_SETTINGS = (
    "model={hidden_size: 64, intermediate_size: 192, num_layers: 2, num_heads: 2}",
    "tokenizer.vocab_size=512",
    "train={batch_size: 16, steps: 1200}",
)
STUDENT_SETTINGS = (
    "model={hidden_size: 48, intermediate_size: 96, num_layers: 1, num_heads: 2}",
    "train={batch_size: 4, steps: 800}",
)


def train_and_evaluate(directory: Path, name: str, *settings: str) -> None:
    config = Config.load(None, *SHARED_SETTINGS, *settings, out=directory / name)
    metrics = Trainer(config, directory / "train.txt").train()
    model = jaxllm.load(directory / name)
    print_json(
        {
            "run": name,
            "tokens": metrics["tokens"],
            "parameters": model.on_devices.spec.count_params(),
            "loss": model.evaluate(directory / "test.txt")["loss"],
        }
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    arguments = parser.parse_args()
    directory = arguments.out
    text = arguments.text.read_text(encoding="utf-8")
    test_start = -len(text) // 20
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "train.txt").write_text(text[:test_start], encoding="utf-8")
    (directory / "test.txt").write_text(text[test_start:], encoding="utf-8")

    train_and_evaluate(directory, "teacher", *TEACHER_SETTINGS)
    teacher = directory / "teacher"
    distill_settings = ("objective=distill", f"distill.teacher={teacher}")
    for seed in arguments.seeds:
        settings = (*STUDENT_SETTINGS, f"seed={seed}")
        train_and_evaluate(directory, f"alone-{seed}", *settings, f"tokenizer.path={teacher}")
        train_and_evaluate(directory, f"distilled-{seed}", *settings, *distill_settings)


if __name__ == "__main__":
    main()
