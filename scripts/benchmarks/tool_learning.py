"""Trains a tiny model with GRPO to use a calculator, and prints its accuracy before and after.

    python scripts/benchmarks/tool_learning.py OUT [--seed 0]

The initial model is trained from scratch on sums of two three-digit numbers. 30% of its examples
call the calculator. The others give the sum directly, which so small a model fails to learn. GRPO
rewards only the correct sum. Accuracy is measured on a validation set.
"""

import random
from pathlib import Path
from typing import Any

from harness import make_parser, print_json

from jaxllm import Config, Trainer

VALIDATION_SIZE = 200
# Short markup keeps the sequences within 48 bytes.
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "@{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '=' }}"
    "{% endfor %}"
)


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def make_example(a: int, b: int, calls_tool: bool) -> dict[str, Any]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"{a}+{b}"}]
    if calls_tool:
        tool_call = {"name": "add", "arguments": {"a": a, "b": b}}
        messages.append({"role": "assistant", "tool_calls": [tool_call]})
        messages.append({"role": "tool", "content": str(a + b)})
    messages.append({"role": "assistant", "content": str(a + b)})
    return {"messages": messages, "tools": [{"name": "add"}]}


def run_sft(examples: list[dict[str, Any]], seed: int, directory: Path) -> None:
    template_path = directory / "template.jinja"
    template_path.write_text(CHAT_TEMPLATE)
    config = Config.load(
        "tiny-sft",
        "tokenizer.kind=byte",
        f"data.chat_template={template_path}",
        "data.eval_fraction=0",
        "model.context_length=64",
        "train.steps=500",
        seed=seed,
        out=directory / "sft",
    )
    Trainer(config, examples).train()


def run_grpo(prompts: list[dict[str, str]], seed: int, directory: Path) -> None:
    config = Config.load(
        "tiny-grpo",
        "grpo={rewards: exact_match, max_tokens: 36, tool_turns: 1}",
        "train={steps: 20, eval_every: 20}",
        "optimizer.lr=2e-4",
        seed=seed,
        init=directory / "sft",
        out=directory / "grpo",
    )
    trainer = Trainer(config, prompts[VALIDATION_SIZE:], prompts[:VALIDATION_SIZE], tools=[add])
    for phase, metrics in (("before", trainer.evaluate()), ("after", trainer.train())):
        print_json(
            {"when": phase, "right": metrics["eval_reward"], "calls": metrics["eval_tool_calls"]}
        )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rng = random.Random(arguments.seed)
    pair_indices = rng.sample(range(400 * 400), 4200)
    operands = [(100 + index // 400, 100 + index % 400) for index in pair_indices]
    examples = [make_example(a, b, rng.random() < 0.3) for a, b in operands[VALIDATION_SIZE:]]
    run_sft(examples, arguments.seed, arguments.out)
    prompts = [{"prompt": f"{a}+{b}", "answer": str(a + b)} for a, b in operands]
    run_grpo(prompts, arguments.seed, arguments.out)


if __name__ == "__main__":
    main()
