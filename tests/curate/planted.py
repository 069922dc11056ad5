"""Synthetic prose, junk and near-duplicates, for the tests and for the quality benchmark."""

import gzip
import json
import re
from pathlib import Path

_WORD = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")


def read_documents(directory):
    files = sorted(Path(directory).glob("*.jsonl.gz"))
    return [
        json.loads(line)
        for file in files
        for line in gzip.decompress(file.read_bytes()).splitlines()
    ]


def compute_shingles(text):
    words = _WORD.findall(text.lower())
    return set(zip(*(words[offset:] for offset in range(5)), strict=False))


def compute_jaccard(first, second):
    first_shingles = compute_shingles(first)
    second_shingles = compute_shingles(second)
    return len(first_shingles & second_shingles) / max(1, len(first_shingles | second_shingles))


def make_near_copy(text, similarity, rng):
    """Replaces scattered words, each of which changes five shingles."""
    words = list(_WORD.finditer(text))
    count = round((len(words) - 4) * (1 - similarity) / (1 + similarity) / 5)
    for word in sorted(rng.sample(words[4:-4:5], count), key=lambda word: -word.start()):
        if word[0] >= "\u3400":
            replacement = chr(rng.randrange(0x4E00, 0x9FA0))
        else:
            replacement = "".join(rng.choices("etaoinshr", k=6))
        text = text[: word.start()] + replacement + text[word.end() :]
    return text


def make_prose(rng, chinese=False, sentences=12):
    """Returns sentences of random words."""
    if chinese:
        clauses = [
            "".join(chr(rng.randrange(0x4E00, 0x5E00)) for _ in range(9))
            for _ in range(2 * sentences)
        ]
        return "".join(clause + "，。"[index % 2] for index, clause in enumerate(clauses))

    def make_word():
        content_word = "".join(rng.choices("etaoinshrdlu", k=rng.randint(3, 8)))
        return rng.choice(["the", "of", "and", *[content_word] * 9])

    return " ".join(
        " ".join(make_word() for _ in range(12)).capitalize() + "." for _ in range(sentences)
    )


def make_junk(text, rng):
    """Returns one text of each kind of junk, built from the words of `text`."""
    words = _WORD.findall(text)
    space = "" if sum(word >= "\u3400" for word in words) > len(words) / 2 else " "
    stop = "." if space else "。"

    def make_phrase(min_words=2, max_words=6):
        start = rng.randrange(len(words))
        return space.join(words[start : start + rng.randint(min_words, max_words)])

    def make_url():
        host = f"www.example{rng.randrange(99)}.com"
        return f"https://{host}/{rng.choice(['news', 'p', 'tag'])}/{rng.randrange(10**6)}"

    def make_symbols(max_length):
        return "".join(
            rng.choices("!@#$%^&*()_+-=[]{};:|<>?/~★☆◆♥→！￥【】", k=rng.randint(2, max_length))
        )

    indices = range(rng.randint(15, 60))
    return {
        "link list/bare": "\n".join(make_url() for _ in indices),
        "link list/titled": "\n".join(f"{make_phrase()} - {make_url()}" for _ in indices),
        "link list/markdown": "\n".join(
            f"{index + 1}. [{make_phrase()}]({make_url()})" for index in indices
        ),
        "link list/one line": " ".join(f"{make_phrase()}, {make_url()}" for _ in indices),
        "link list/menu": rng.choice([" | ", "\n", " > "]).join(make_phrase() for _ in indices),
        "link list/bullets": "\n".join(f"• {make_phrase()}{stop}" for _ in indices),
        "repeated text/line": f"{make_phrase(8, 20)}{stop}\n" * len(indices),
        "repeated text/sentence": f"{make_phrase(8, 20)}{stop}{space}" * len(indices),
        "repeated text/paragraph": space.join([text[:600]] * rng.randint(2, 5)),
        "repeated text/template": "".join(
            f"{space.join(words[:10])} {index}{stop}\n" for index in indices
        ),
        "symbol spam/pure": "\n".join(make_symbols(40) for _ in indices),
        "symbol spam/mixed": " ".join(f"{make_phrase(1, 3)} {make_symbols(14)}" for _ in indices),
        "symbol spam/runs": " ".join(
            f"{make_phrase(1, 3)}{rng.choice('!$*★#=~') * rng.randint(5, 12)}" for _ in indices
        ),
        "symbol spam/hashtags": " ".join(f"#{make_phrase(1, 3)}" for _ in indices) + stop,
        "symbol spam/ellipses": "".join(
            f"{make_phrase()}{rng.choice(['... ', '……'])}" for _ in indices
        ),
    }
