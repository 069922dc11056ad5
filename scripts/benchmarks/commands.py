"""Wall-clock seconds of each command and Python call, on a small input and one ten times larger.

    python scripts/benchmarks/commands.py passages.jsonl.gz

Each record needs a short `text`. Chats, pairs, labels and prompts are derived from the records:
the larger input from all of them, and the smaller from a tenth. Each size starts with empty
caches. The model has 0.9M parameters, so that the times show the overhead around it.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import fsspec
from harness import make_parser, print_json, time_call, write_jsonl

MODEL = "'model={hidden_size: 96, num_layers: 2, num_heads: 3}' tokenizer.path=tokens"
FINE_TUNE = "init=base data.train=tasks.jsonl data.overlong=drop train.steps=10 train.batch_size=8"
GRPO = "'grpo={rewards: exact_match, max_tokens: 8}'"
COMMANDS = {
    "--help": "--help",
    "curate": "curate text.jsonl --out clean",
    "tokenizer train": "tokenizer train text.jsonl --out tokens --vocab-size 3072",
    "tokenizer stats": "tokenizer stats tokens --data text.jsonl",
    "data prepare": f"data prepare data.train=text.jsonl {MODEL}",
    "data show": f"data show data.train=text.jsonl {MODEL}",
    "plan": "plan llama-8b",
    "train, one epoch": (
        f"train data.train=text.jsonl {MODEL} data.seq_len=256 train.epochs=1 out=base"
    ),
    "train, finished": "train base/config.yaml",
    "train sft, 10 steps": f"train objective=sft {FINE_TUNE} out=sft",
    "train dpo, 10 steps": f"train objective=dpo {FINE_TUNE} out=dpo",
    "train grpo, 10 steps": f"train objective=grpo {FINE_TUNE} out=grpo {GRPO}",
    "train classify, 10 steps": f"train objective=classify {FINE_TUNE} out=classify",
    "eval --data": "eval base --data text.jsonl",
    "generate --prompt": "generate base --prompt The --max-tokens 64",
    "generate --file": "generate base --file tasks.jsonl --max-tokens 16 --out completions.jsonl",
    "predict": "predict classify tasks.jsonl --out labelled.csv",
    "export": "export base exported",
    "export --format gguf": "export base base.gguf --format gguf",
    "report": "report base sft dpo",
    "cache": "cache",
}


def write_inputs(directory: Path, texts: list[str]) -> None:
    task_records = []
    for index, text in enumerate(texts):
        midpoint = len(text) // 2
        task_records.append(
            {
                "prompt": text[:midpoint],
                "completion": text[midpoint:],
                "chosen": text[midpoint:],
                "rejected": texts[index - 1][-60:],
                "answer": "4",
                "text": text,
                "label": index % 5,
            }
        )
    write_jsonl(directory / "text.jsonl", [{"text": text} for text in texts])
    write_jsonl(directory / "tasks.jsonl", task_records)


def time_python_calls() -> None:
    """Runs in the working directory that holds the outputs of `COMMANDS`."""
    import jaxllm

    records = [json.loads(line) for line in Path("tasks.jsonl").read_text().splitlines()]
    texts = [record["text"] for record in records]
    prompts = [record["prompt"] for record in records]
    models = {}
    trainer = jaxllm.Trainer(jaxllm.Config.load("classify/config.yaml"))
    calls = {
        "load": lambda: models.update(base=jaxllm.load("base")),
        "Model.complete": lambda: models["base"].complete(prompts, max_tokens=16),
        "Model.evaluate": lambda: models["base"].evaluate("text.jsonl"),
        "Model.classify": lambda: jaxllm.load("classify").classify(texts),
        "Trainer.evaluate": lambda: trainer.evaluate(records),
        "Trainer.predict": lambda: trainer.predict(records),
        "Trainer.export": lambda: trainer.export("from-python"),
    }
    print_json({name: round(time_call(call).wall, 1) for name, call in calls.items()})


def run_python(directory: str, *arguments: str) -> str:
    environment = os.environ | {"JAXLLM_CACHE": f"{directory}/cache"}
    process = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, cwd=directory, env=environment
    )
    if process.returncode:
        sys.exit(f"{shlex.join(arguments)} failed: {process.stderr[-2000:]}")
    return process.stdout


def time_commands_and_calls(texts: list[str]) -> dict[str, float]:
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), texts)
        for name, command in COMMANDS.items():
            run_command = partial(run_python, directory, "-m", "jaxllm", *shlex.split(command))
            seconds[name] = round(time_call(run_command).wall, 1)
        return seconds | json.loads(run_python(directory, os.path.abspath(__file__), "--calls"))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("passages", help="a JSON Lines file")
    arguments = parser.parse_args()
    with fsspec.open(arguments.passages, "rt", compression="infer", encoding="utf-8") as file:
        passages = [json.loads(line)["text"] for line in file]
    small_seconds = time_commands_and_calls(passages[: len(passages) // 10])
    large_seconds = time_commands_and_calls(passages)
    megabytes = sum(len(text.encode()) for text in passages) / 1e6
    print(f"{len(passages):,} records, {megabytes:.1f} MB")
    for name in small_seconds:
        print(f"{name:26}{small_seconds[name]:7}{large_seconds[name]:7}")


if __name__ == "__main__":
    if "--calls" in sys.argv:
        time_python_calls()
    else:
        main()
