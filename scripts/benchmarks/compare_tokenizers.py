"""Compares a trained 8,192-token vocabulary with GPT-2's, by bytes per token and bits per byte.

    python scripts/benchmarks/compare_tokenizers.py FILE.jsonl.gz... [--steps 150]

The same small model is trained for the same steps with each tokenizer, and evaluated on text that
is excluded from the training of both the model and the tokenizer.
"""

import json
import random
import tempfile
from pathlib import Path

from harness import iter_texts, make_parser
from prepare_speed import write_documents

import jaxllm
from jaxllm.data.prepare.corpus import prepare_corpus
from jaxllm.text.tokenizer.tokenizer_stats import measure_tokenizer

TOKENIZERS = {"own": {"vocab_size": 8192}, "gpt2": {"path": "openai-community/gpt2"}}


def compare_tokenizers(documents: list[str], step_count: int, directory: Path) -> None:
    validation_texts = [text[:500] for text in documents[:100]]
    data = {
        "train": write_documents(directory / "train.jsonl", documents[100:]),
        "eval": write_documents(directory / "eval.jsonl", validation_texts),
        "seq_len": 128,
    }
    for name, tokenizer_settings in TOKENIZERS.items():
        config = jaxllm.Config.load(
            out=directory / name,
            data=data,
            tokenizer=tokenizer_settings,
            model={"hidden_size": 48, "num_layers": 2, "num_heads": 2},
            train={"steps": step_count, "batch_size": 8, "eval_every": step_count},
            optimizer={"lr": 5e-3},
        )
        stats = measure_tokenizer(prepare_corpus(config).tokenizer, validation_texts)
        jaxllm.Trainer(config).train()
        metrics = json.loads((directory / name / "metrics.jsonl").read_text().splitlines()[-1])
        print(
            f"{name}: {stats}, loss {metrics['eval_loss']:.3f}, "
            f"{metrics['eval_bits_per_byte']:.3f} bits per byte",
            flush=True,
        )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    documents = sorted(set(iter_texts(arguments.inputs)))
    random.Random(0).shuffle(documents)
    with tempfile.TemporaryDirectory() as directory:
        compare_tokenizers(documents, arguments.steps, Path(directory))


if __name__ == "__main__":
    main()
