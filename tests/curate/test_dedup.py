import json
import random

import pytest

from jaxllm import UserError
from jaxllm.curate import job, parts
from tests.curate.planted import compute_jaccard, make_near_copy, make_prose


@pytest.fixture(autouse=True)
def many_parts_and_buckets(monkeypatch):
    monkeypatch.setattr(job, "PART_SIZE", 100_000)
    monkeypatch.setattr(parts, "_KEYS_PER_BUCKET", 1000)


@pytest.mark.parametrize("chinese", [False, True])
def test_only_copies_above_the_threshold_are_removed_and_name_their_original(run_curation, chinese):
    rng = random.Random(0)
    originals = [make_prose(rng, chinese, 20) for _ in range(100)]
    close = [make_near_copy(text, 0.9, rng) for text in originals]
    distant = [make_near_copy(text, 0.6, rng) for text in originals]
    kept, removed, summary = run_curation(originals + close + distant + originals[:5])
    assert [record["text"] for record in kept] == originals + distant
    assert summary["removed"] == {"exact_duplicate": 5, "near_duplicate": 100}
    for index, record in enumerate(removed):
        assert record["curation"]["of"].endswith(f"line {index % 100 + 1}")
        expected = compute_jaccard(record["text"], originals[index % 100])
        assert record["curation"].get("similarity", 1) == pytest.approx(expected, abs=0.1)


def test_distinct_texts_shorter_than_a_shingle_are_not_duplicates(run_curation):
    texts = ["!!!", "???", "one two", "two one", "天下", "学习"]
    kept, _, _ = run_curation([*texts, "One, TWO"], rules={"enabled": False})
    assert [record["text"] for record in kept] == texts


def test_line_deduplication_keeps_the_first_occurrence_code_and_structure(run_curation):
    rng = random.Random(0)
    footer = "All rights reserved by the publisher."
    rare_line = "This line is in just five documents."
    template = (
        "# A heading that every page has\n{}\n```\nprint the same line of code\n```\n"
        "A wrapped sentence begins with the\nword {}.\n" + "\n".join(["{}"] * 30)
    )
    bodies = [
        template.format(*(make_prose(rng, sentences=1)[:-1].lower() + "." for _ in range(32)))
        for _ in range(60)
    ]
    bodies[:5] = [f"{body}\n{rare_line}" for body in bodies[:5]]
    texts = [
        f"{body}\n\n{footer}\n\nWe use cookies on page {index}."
        for index, body in enumerate(bodies)
    ]
    kept, _, summary = run_curation(texts)
    assert [record["text"] for record in kept] == [f"{bodies[0]}\n\n{footer}", *bodies[1:]]
    assert summary["edits"] == {"boilerplate line": 60, "duplicate line": 59}


def test_a_document_of_only_duplicate_lines_is_removed(run_curation):
    rng = random.Random(0)
    line = make_prose(rng, sentences=3)
    _, removed, _ = run_curation(
        [f"{make_prose(rng)}\n{line}", f"Hello.\n{line}"], dedup={"lines": 1, "near": None}
    )
    assert [(record["text"], record["curation"]["reason"]) for record in removed] == [
        (f"Hello.\n{line}", "only_boilerplate")
    ]


def test_documents_that_quote_an_evaluation_set_are_removed(run_curation, tmp_path):
    rng = random.Random(0)
    long_item = make_prose(rng, sentences=3)
    chinese = make_prose(rng, True, 3)
    short_item = "Which gas do green plants take in from the air?"
    items = [
        {"question": long_item, "choices": {"text": [short_item, "All of the above"]}},
        {"question": chinese},
    ]
    eval_path = tmp_path / "evals.jsonl"
    eval_path.write_text("".join(json.dumps(item) + "\n" for item in items))
    matching = [" ".join(long_item.split()[3:16]).upper(), short_item, chinese[5:35]]
    non_matching = [" ".join(long_item.split()[3:15]), "All of the above", chinese[5:20]]
    texts = [f"{make_prose(rng)} {quote} {make_prose(rng)}" for quote in matching + non_matching]
    _, removed, _ = run_curation(texts, overlap={"files": str(eval_path)})
    assert [record["text"] for record in removed] == texts[:3]
    assert removed[1]["curation"]["shared"] == short_item[:-1]
    assert (
        len(run_curation(texts, overlap={"files": str(eval_path), "fields": ["choices"]})[1]) == 1
    )
    with pytest.raises(UserError, match="contains no text"):
        run_curation(texts, overlap={"files": str(eval_path), "fields": ["answer"]})
