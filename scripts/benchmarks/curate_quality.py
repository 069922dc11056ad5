"""Injects near-duplicates and junk among real documents, and counts what the defaults remove.

PYTHONPATH=. python scripts/benchmarks/curate_quality.py FILE.jsonl.gz...
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import iter_texts, write_jsonl

from jaxllm.curate.job import curate
from tests.curate.planted import compute_jaccard, make_junk, make_near_copy, read_documents

NEAR_DUPLICATES_PER_FILE = 150
JUNK_SOURCES_PER_FILE = 30


def make_synthetic_records(
    texts: list[str], corpus_name: str, rng: random.Random
) -> list[dict[str, str]]:
    records = []
    long_texts = [text for text in texts if len(text) > 300]
    for text in rng.sample(long_texts, min(len(long_texts), NEAR_DUPLICATES_PER_FILE)):
        near_copy = make_near_copy(text, 0.9, rng)
        if 0.89 <= compute_jaccard(text, near_copy) <= 0.91:
            records.append({"kind": f"near-duplicate: {corpus_name}", "text": near_copy})
    for text in rng.sample(long_texts, min(len(long_texts), JUNK_SOURCES_PER_FILE)):
        for kind, junk_text in make_junk(text, rng).items():
            records.append({"kind": f"{kind}: {corpus_name}", "text": junk_text})
    return records


def main() -> None:
    rng = random.Random(0)
    real_records = []
    synthetic_records = []
    for path in map(Path, sys.argv[1:]):
        texts = list(iter_texts([path]))
        kind = f"real: {path.parent.name}/{path.name}"
        real_records += [{"kind": kind, "text": text} for text in texts]
        synthetic_records += make_synthetic_records(texts, path.parent.name, rng)
    records = real_records + synthetic_records
    with tempfile.TemporaryDirectory() as directory:
        write_jsonl(Path(directory) / "in.jsonl", records)
        curate(f"{directory}/in.jsonl", f"{directory}/out")
        removed_records = read_documents(f"{directory}/out/removed")

    total_counts = Counter(record["kind"] for record in records)
    removed_counts = Counter(record["kind"] for record in removed_records)
    duplicate_counts: Counter[str] = Counter()
    similarities = []
    for record in removed_records:
        original_location = record["curation"].get("of")
        if not original_location:
            continue
        duplicate_counts[record["kind"]] += 1
        if record["kind"].startswith("real"):
            line_number = int(original_location.rpartition(" ")[2])
            similarities.append(compute_jaccard(record["text"], records[line_number - 1]["text"]))
    for kind, total in sorted(total_counts.items()):
        print(
            f"{kind:45} removed {removed_counts[kind]:5} of {total:5} "
            f"({removed_counts[kind] / total:6.1%}), {duplicate_counts[kind]} as duplicates"
        )
    print(
        f"Of {len(real_records):,} real documents, {len(similarities)} were removed as duplicates. "
        f"The lowest true Jaccard similarity among them is {min(similarities, default=1):.2f}."
    )


if __name__ == "__main__":
    main()
