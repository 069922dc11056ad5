"""Times `jaxllm curate` with the default settings on a corpus and on one ten times as large.

    python scripts/benchmarks/curate_growth.py --megabytes 20 FILE.jsonl.gz...

The documents are random samples of the files' sentences, and a tenth of them are duplicates.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from harness import iter_texts, make_parser

SENTENCE_PATTERN = re.compile(r"\w[^.。\n]{10,300}[.。]")


def write_corpus(path: Path, sentences: list[str], byte_count: float) -> None:
    rng = random.Random(0)
    recent_texts: deque[str] = deque(maxlen=100)
    with path.open("wb") as file:
        while file.tell() < byte_count:
            paragraphs = [" ".join(rng.choices(sentences, k=4)) for _ in range(rng.randint(1, 12))]
            text = "\n\n".join(paragraphs)
            if recent_texts and rng.random() < 0.1:
                text = rng.choice(recent_texts)
            recent_texts.append(text)
            file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")


def measure_curation(sentences: list[str], megabytes: float, directory: Path) -> None:
    corpus_path = directory / "corpus.jsonl"
    write_corpus(corpus_path, sentences, megabytes * 1e6)
    options = ["--out", directory / "out", "--workers", "1"]
    command = [sys.executable, "-m", "jaxllm", "curate", corpus_path, *options]
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"jaxllm curate failed with exit code {os.waitstatus_to_exitcode(status)}.")
    summary = json.loads((directory / "out/summary.json").read_text())
    print(
        f"{megabytes:.0f} MB: {usage.ru_utime + usage.ru_stime:.1f} CPU s, "
        f"{time.monotonic() - start:.1f} s, peak {usage.ru_maxrss / 1024:.0f} MiB, "
        f"kept {summary['kept']:,} of {summary['documents']:,}",
        flush=True,
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--megabytes", type=float, default=20)
    arguments = parser.parse_args()
    sentences = []
    for text in iter_texts(arguments.files):
        sentences += SENTENCE_PATTERN.findall(text)
    for megabytes in (arguments.megabytes, 10 * arguments.megabytes):
        with tempfile.TemporaryDirectory() as directory:
            measure_curation(sentences, megabytes, Path(directory))


if __name__ == "__main__":
    main()
