"""Builds the data for every stage of end_to_end.sh from curated text in any language.

    train.jsonl.gz      the text, without the validation passages
    held_out.jsonl.gz   every fiftieth passage, or fewer of a large corpus, for validation
    chats.jsonl         sentence prefixes with their suffixes, and questions with noisy answers
    pairs.jsonl         a sentence's true suffix, preferred to the suffix of another sentence
    questions.jsonl     which of four digits is the largest, with the answer for a reward function

The data exercises each stage, but does not produce a useful assistant.
"""

import argparse
import gzip
import itertools
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxllm import storage

# Up to 10,000 characters, extended by at most 2,000 to the end of the line.
PASSAGE_PATTERN = re.compile(r"[\s\S]{1,10000}[^\n]{0,2000}\n?")
SENTENCE_PATTERN = re.compile(r"[^.!?。！？]+[.!?。！？]")
MAX_VALIDATION_CHARACTERS = 500_000


class Sentence(NamedTuple):
    prefix: str
    suffix: str

    @property
    def prompt(self) -> str:
        return f"Go on: {self.prefix}"


def iter_passages(directory: Path) -> Iterator[str]:
    for path in sorted(directory.glob("*.jsonl.gz")):
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            for record in map(json.loads, lines):
                yield from PASSAGE_PATTERN.findall(record.get("text") or record["content"])


def iter_sentences(passage: str) -> Iterator[Sentence]:
    """Yields the sentences of 30 to 120 bytes, split near the middle, at a space if possible."""
    for match in SENTENCE_PATTERN.findall(passage):
        text = " ".join(match.split())
        if 30 <= len(text.encode()) <= 120:
            midpoint = len(text) // 2
            space_index = text.find(" ", midpoint)
            split_index = space_index + 1 if space_index >= 0 else midpoint
            yield Sentence(text[:split_index].strip(), text[split_index:])


def format_record(record: dict[str, str]) -> str:
    return json.dumps(record, ensure_ascii=False) + "\n"


def write_jsonl(path: Path, records: list[dict[str, str]]) -> None:
    path.write_text("".join(map(format_record, records)), encoding="utf-8")


def split_text(
    input_directory: Path, output_directory: Path, sample_size: int, rng: random.Random
) -> list[Sentence]:
    """Writes the training and validation splits.

    Returns:
        A uniform (reservoir) sample of at most `sample_size` sentences of the training split.
    """
    reservoir: list[Sentence] = []
    sentence_count = 0
    validation_count = 0
    character_count = sum(map(len, iter_passages(input_directory)))
    validation_interval = max(50, character_count // MAX_VALIDATION_CHARACTERS)
    train_path = output_directory / "train.jsonl.gz"
    validation_path = output_directory / "held_out.jsonl.gz"
    with (
        gzip.open(train_path, "wt", compresslevel=1, encoding="utf-8") as train_file,
        gzip.open(validation_path, "wt", encoding="utf-8") as validation_file,
    ):
        for passage_index, passage in enumerate(iter_passages(input_directory)):
            line = format_record({"text": passage})
            if passage_index % validation_interval == 1:
                validation_file.write(line)
                validation_count += 1
                continue
            train_file.write(line)
            for sentence in iter_sentences(passage):
                sentence_count += 1
                if len(reservoir) < sample_size:
                    reservoir.append(sentence)
                    continue
                index = rng.randrange(sentence_count)
                if index < sample_size:
                    reservoir[index] = sentence
    if not validation_count or len(reservoir) < 20:
        sys.exit(f"error: {input_directory} holds too little text. Provide about 20 kB or more.")
    return reservoir


def format_question(digits: tuple[str, ...]) -> str:
    return f"Largest of {' '.join(digits)}?"


def write_examples(input_directory: Path, output_directory: Path, max_count: int) -> None:
    rng = random.Random(0)
    sentences = split_text(input_directory, output_directory, 2 * max_count, rng)
    rng.shuffle(sentences)
    permutations = list(itertools.permutations("0123456789", 4))
    digit_tuples = rng.sample(permutations, min(2 * max_count, len(permutations)))

    chats = [
        {"prompt": sentence.prompt, "completion": sentence.suffix} for sentence in sentences[::2]
    ]
    for digits in digit_tuples[::2]:
        noisy_answer = rng.choice([max(digits), max(digits), *digits])  # Correct half of the time.
        chats.append({"prompt": format_question(digits), "completion": noisy_answer})
    write_jsonl(output_directory / "chats.jsonl", chats)

    chosen_sentences = sentences[1::2]
    rejected_sentences = chosen_sentences[1:] + chosen_sentences[:1]
    pairs = [
        {"prompt": chosen.prompt, "chosen": chosen.suffix, "rejected": rejected.suffix}
        for chosen, rejected in zip(chosen_sentences, rejected_sentences, strict=True)
    ]
    write_jsonl(output_directory / "pairs.jsonl", pairs)

    questions = [
        {"prompt": format_question(digits), "answer": max(digits)} for digits in digit_tuples[1::2]
    ]
    write_jsonl(output_directory / "questions.jsonl", questions)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kept", type=Path, help="the kept/ directory of jaxllm curate")
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--count", type=int, default=4000, help="the maximum number of examples of each kind"
    )
    arguments = parser.parse_args()
    with storage.write_atomically(arguments.out) as output_directory:
        output_directory.mkdir(parents=True)
        write_examples(arguments.kept, output_directory, arguments.count)


if __name__ == "__main__":
    main()
