"""Times `jaxllm data prepare`: against its peers, on growing inputs, and on many tiny documents.

    python scripts/benchmarks/prepare_speed.py peers FILE.jsonl.gz...
    python scripts/benchmarks/prepare_speed.py growth FILE.jsonl.gz... [--megabytes 10]
    python scripts/benchmarks/prepare_speed.py tiny [--files 10000]

Each measurement covers a whole process, including its start-up, with an empty cache.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness import iter_texts, make_parser

JAXLLM = [sys.executable, "-m", "jaxllm"]
ENCODER_SCRIPT = """
import itertools, json, sys, tokenizers
encoder = tokenizers.Tokenizer.from_file(sys.argv[2] + "/tokenizer.json")
lines = open(sys.argv[1], "rb")
while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 1000)]:
    ids = [encoding.ids for encoding in encoder.encode_batch_fast(texts, add_special_tokens=False)]
"""
# Avoids transformers, whose import alone takes seconds, and uses the encoder's fastest method.
TUNED_DATASETS_SCRIPT = """
import sys, datasets, tokenizers
encoder = tokenizers.Tokenizer.from_file(sys.argv[2] + "/tokenizer.json")
def encode(batch):
    encodings = encoder.encode_batch_fast(batch["text"], add_special_tokens=False)
    return {"ids": [encoding.ids for encoding in encodings]}
data = datasets.Dataset.from_json(sys.argv[1], cache_dir=sys.argv[3])
data.map(encode, batched=True, remove_columns=data.column_names)
"""
DEFAULT_DATASETS_SCRIPT = """
import sys, datasets, transformers
encoder = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
data = datasets.Dataset.from_json(sys.argv[1], cache_dir=sys.argv[3])
data.map(
    lambda batch: encoder(batch["text"], return_attention_mask=False),
    batched=True,
    remove_columns=data.column_names,
)
"""
PEER_SCRIPTS = {
    "encoder": ENCODER_SCRIPT,
    "datasets, tuned": TUNED_DATASETS_SCRIPT,
    "datasets": DEFAULT_DATASETS_SCRIPT,
}


def measure_command(label: str, command: Sequence[object], cache_directory: Path) -> None:
    """Runs `command`, and prints its wall-clock time, CPU time and peak memory."""
    environment = os.environ | {
        "JAXLLM_CACHE": str(cache_directory),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    start = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    wall_seconds = time.monotonic() - start
    cpu_seconds = usage.ru_utime + usage.ru_stime
    peak_mib = usage.ru_maxrss / 1024
    print(f"{label:34}{wall_seconds:7.1f} s{cpu_seconds:7.1f} CPU s{peak_mib:7.0f} MiB", flush=True)


def write_documents(path: Path, documents: list[str], byte_count: float | None = None) -> Path:
    """Writes `documents` as JSON Lines.

    Args:
        path: The file to write.
        documents: The texts.
        byte_count: If given, the size at which to stop. To reach it, the documents are repeated
            with their characters shuffled.

    Returns:
        `path`.
    """
    rng = random.Random(0)
    texts: Iterable[str] = documents
    if byte_count:
        shuffled = ("".join(rng.sample(text, len(text))) for text in itertools.cycle(documents))
        texts = itertools.chain(documents, shuffled)
    with path.open("wb") as file:
        for text in texts:
            file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
            if byte_count and file.tell() >= byte_count:
                break
    return path


def build_prepare_command(data_path: Path, tokenizer_directory: Path) -> list[object]:
    settings = [f"data.train={data_path}", f"tokenizer.path={tokenizer_directory}"]
    return [*JAXLLM, "data", "prepare", *settings]


def build_tokenizer_command(
    data_path: Path, output_directory: Path, sample_bytes: float
) -> list[object]:
    options = ["--vocab-size", 8192, "--set", f"tokenizer.sample_bytes={int(sample_bytes)}"]
    return [*JAXLLM, "tokenizer", "train", data_path, "--out", output_directory, *options]


def measure_peers(directory: Path, arguments: argparse.Namespace) -> None:
    data_path = write_documents(directory / "data.jsonl", list(iter_texts(arguments.inputs)))
    tokenizer_directory = directory / "tokenizer"
    command = build_tokenizer_command(data_path, tokenizer_directory, 4e6)
    measure_command("tokenizer train", command, directory)
    print(f"{data_path.stat().st_size / 1e6:.0f} MB")
    command = build_prepare_command(data_path, tokenizer_directory)
    measure_command("data prepare", command, directory)
    for index, (name, script) in enumerate(PEER_SCRIPTS.items()):
        peer_cache = directory / str(index)
        command = [sys.executable, "-c", script, data_path, tokenizer_directory, peer_cache]
        measure_command(name, command, directory)


def measure_growth(directory: Path, arguments: argparse.Namespace) -> None:
    documents = list(iter_texts(arguments.inputs))
    random.Random(0).shuffle(documents)
    base_size = arguments.megabytes * 1e6
    for size in (base_size, 10 * base_size):
        data_path = write_documents(directory / f"{size}.jsonl", documents, size)
        command = build_tokenizer_command(data_path, directory / f"tokenizer-{size}", base_size)
        measure_command(f"tokenizer train, {size / 1e6:g} MB", command, directory)
        command = build_prepare_command(data_path, directory / f"tokenizer-{base_size}")
        measure_command(f"data prepare, {size / 1e6:g} MB", command, directory)


def measure_tiny_documents(directory: Path, arguments: argparse.Namespace) -> None:
    """Each file has 1,000 documents of four words and an EOS token."""
    rng = random.Random(0)
    data_directory = directory / "data"
    data_directory.mkdir()
    vocabulary = ["".join(rng.choices("abcdefghijklmnop", k=4)) for _ in range(300)]
    for file_index in range(arguments.files):
        words = rng.choices(vocabulary, k=4000)
        texts = (" ".join(words[start : start + 4]) for start in range(0, len(words), 4))
        content = "".join(f'{{"text": "{text}"}}\n' for text in texts)
        (data_directory / f"{file_index:05}.jsonl").write_text(content)
    settings = [
        f"data.train={data_directory}",
        "tokenizer.vocab_size=2048",
        "tokenizer.sample_bytes=1e6",
    ]
    command = [*JAXLLM, "data", "prepare", *settings]
    measure_command(f"data prepare, {arguments.files:,} files", command, directory)
    (index_path,) = directory.glob("stores/*/store.json")
    shards = json.loads(index_path.read_text())["shards"]
    print({key: sum(shard[key] for shard in shards) for key in ("documents", "tokens")}, flush=True)
    settings += [
        "model={hidden_size: 32, num_layers: 1, num_heads: 2}",
        "train.steps=20",
        "data.eval_fraction=0.0005",
        f"out={directory / 'run'}",
    ]
    measure_command("train, 20 steps", [*JAXLLM, "train", *settings], directory)


def main() -> None:
    cases = {"peers": measure_peers, "growth": measure_growth, "tiny": measure_tiny_documents}
    parser = make_parser(__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("inputs", nargs="*")
    parser.add_argument("--megabytes", type=float, default=10)
    parser.add_argument("--files", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        cases[arguments.case](Path(directory), arguments)


if __name__ == "__main__":
    main()
