import inspect
import json.decoder
import random
import re
import textwrap
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm import UserError
from jaxllm.curate import rules
from jaxllm.curate.lines import Lines
from jaxllm.curate.mask import PREFILTER, mask_text
from jaxllm.curate.words import Words
from tests.curate.planted import make_junk, make_prose
from tests.support import write_jsonl

CLEAN_TEXTS = {
    "en": "The river rises in the hills north of the town and runs south for forty miles. "
    "In spring it floods the meadows, which farmers have used for hay since the Middle Ages. "
    "A stone bridge was built in 1742.",
    "zh": "这条河发源于城北的山中，向南流四十里入海。"
    "每到春天，河水漫过两岸的草地，农民世世代代在那里割草喂牛。",
    "ja": "この川は町の北の山から流れ出し、南へ六十キロほど下って海に注ぐ。"
    "春になると両岸の草地が水につかる。",
    "ko": "이 강은 마을 북쪽의 산에서 시작하여 남쪽으로 흘러 바다로 들어간다. "
    "봄이 되면 강물이 넘쳐 양쪽 들판이 물에 잠기고, "
    "농부들은 오래전부터 그곳에서 풀을 베어 소를 먹였다.",
    "th": "แม่น้ำสายนี้มีต้นกำเนิดจากภูเขาทางเหนือของเมือง และไหลลงไปทางใต้จนถึงทะเล ในฤดูฝนน้ำจะท่วมทุ่งหญ้าทั้งสองฝั่ง",
    "de": "Der Fluss entspringt in den Hügeln nördlich der Stadt und fließt sechzig Kilometer "
    "nach Süden. Im Frühjahr überschwemmt er die Wiesen, "
    "auf denen die Bauern seit dem Mittelalter Heu machen.",
}
C_CODE = """#include <stdio.h>
int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        if (argv[i][0] == '-') {
            continue;
        }
        printf("%d: %s\\n", i, argv[i]);
    }
    return 0;
}
"""


def test_clean_text_and_code_are_kept_unchanged_and_languages_are_identified(run_curation):
    code = [inspect.getsource(json.decoder), inspect.getsource(textwrap.TextWrapper), C_CODE]
    kept, removed, _ = run_curation([*CLEAN_TEXTS.values(), *code], annotate=True)
    assert not removed
    assert [record["text"] for record in kept] == [*CLEAN_TEXTS.values(), *code]
    assert [record["curation"]["language"] for record in kept[: len(CLEAN_TEXTS)]] == list(
        CLEAN_TEXTS
    )


def test_only_the_selected_languages_are_kept(run_curation):
    kept, _, summary = run_curation(list(CLEAN_TEXTS.values()), languages=["zh", "de"])
    assert [record["text"] for record in kept] == [CLEAN_TEXTS["zh"], CLEAN_TEXTS["de"]]
    assert summary["removed"] == {"language": 4}
    with pytest.raises(UserError, match="unsupported code 'english'"):
        run_curation(["a"], languages="english")


@pytest.mark.parametrize("chinese", [False, True])
def test_every_kind_of_junk_is_removed(run_curation, chinese):
    rng = random.Random(0)
    texts = [
        text for _ in range(3) for text in make_junk(make_prose(rng, chinese, 60), rng).values()
    ]
    kept, _, _ = run_curation(texts, dedup={"exact": False, "near": None, "lines": None})
    assert kept == []


def compute_metrics(texts):
    return dict(rules.compute_metrics(Words(texts), Lines(texts), np.array(["en"] * len(texts))))


@given(st.lists(st.lists(st.sampled_from(["a", "bb", "ccc"]), max_size=60), min_size=1, max_size=4))
def test_repetition_metrics_match_a_reference_implementation_of_gopher(documents):
    actual = compute_metrics([" ".join(words) for words in documents])
    for index, words in enumerate(documents):
        size = max(1, sum(len(word) + 1 for word in words))
        ngrams = {
            n: [tuple(words[i : i + n]) for i in range(len(words) - n + 1)] for n in range(2, 11)
        }
        top = [
            count * (len(" ".join(ngram)) + 1) / size / limit
            for n, limit in {2: 0.2, 3: 0.18, 4: 0.16}.items()
            for ngram, count in Counter(ngrams[n]).items()
            if count > 2
        ]
        repeated = []
        for n, limit in zip(range(5, 11), (0.15, 0.14, 0.13, 0.12, 0.11, 0.1), strict=True):
            covered = {
                i + k
                for i, ngram in enumerate(ngrams[n])
                if ngram in ngrams[n][:i]
                for k in range(n)
            }
            repeated.append(sum(len(words[i]) + 1 for i in covered) / size / limit)
        assert actual["words"][index] == len(words)
        assert actual["top_ngram"][index] == pytest.approx(max(top, default=0))
        assert actual["repeated_ngrams"][index] == pytest.approx(max(repeated))


@given(st.lists(st.text() | st.text("a学 .#…\n`|", max_size=50), min_size=1, max_size=4))
def test_the_metrics_of_a_text_do_not_depend_on_its_batch(texts):
    batched = compute_metrics(texts)
    for index, text in enumerate(texts):
        for name, unbatched in compute_metrics([text]).items():
            np.testing.assert_allclose(batched[name][index], unbatched[0], err_msg=name)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Write to a.b+c@mail.example.org.", "Write to <EMAIL>."),
        ("邮箱li@example.cn电话13812345678。", "邮箱<EMAIL>电话<PHONE>。"),
        ("+86 138 1234 5678 或 010-12345678", "<PHONE> 或 <PHONE>"),
        (
            "Call (415) 555-0123, 415-555-0123 or +44 20 7946 0958.",
            "Call <PHONE>, <PHONE> or <PHONE>.",
        ),
        ("From 203.0.113.9:80 and 2001:db8::8a2e:370:7334.", "From <IP>:80 and <IP>."),
        (
            "li@163.com(张三) jo@example.com:hunter2 _jo@example.com_",
            "<EMAIL>(张三) <EMAIL>:hunter2 _<EMAIL>_",
        ),
        (
            "josé@example.com, o'brien@example.ie, 邮箱-li＠x.com, so...jo@x.org",
            "<EMAIL>, <EMAIL>, 邮箱-<EMAIL>, so...<EMAIL>",
        ),
        (
            "13812345678/13912345678，86-13812345678，（010）12345678",
            "<PHONE>/<PHONE>，86-<PHONE>，<PHONE>",
        ),
        (
            "415 555 0123, 0161 496 0000, 01632 960123, 0755-1234 5678",
            "<PHONE>, <PHONE>, <PHONE>, <PHONE>",
        ),
        ("電話：０３－１２３４－５６７８。", "電話：<PHONE>。"),
        ("Call 415\u2011555\u20110123\xa0now", "Call <PHONE>\xa0now"),
        ("+44 20 7946 0958 2024", "<PHONE>"),
        (
            "8.8.4.4 - - GET\n93.184.216.34 answered 1.2.3.4 too",
            "<IP> - - GET\n<IP> answered <IP> too",
        ),
        (
            "4.3.2.1 Scope\n## 4.3.2.2 范围\nChrome/120.0.0.0, 15000000000元, 256 512 1024 2048",
            None,
        ),
        (
            "y = x@self.fc + h@self.weight\nz = q@k.data\n"
            "x@w.to(gpu), example.com/item/13812345678",
            None,
        ),
        ("On 2024-01-15 at 12:30:45, 1,234,567,890 of 3.14159265358979 and +1.23456789012", None),
        ("ISBN 978-0-7614-3415-3, version 1.2.3.4, 1.2.3.4.5, 127.0.0.1, 1700000000000", None),
        (
            "We upgraded the driver from 10.2.1.5 to 10.2.1.7, and it grew to 13912345678 cells",
            None,
        ),
        (
            "Firmware 2.4.1.9, Chrome/91.0.4.2, tool-1.2.3.4.tar.gz, 固件从3.1.0.2升级到3.1.0.5",
            None,
        ),
        ("I downloaded the driver from 93.184.216.34", "I downloaded the driver from <IP>"),
        (
            "She updated it from 203.0.113.9. Call 13912345678 today",
            "She updated it from <IP>. Call <PHONE> today",
        ),
        ("logo@2x.png, a @ b.T, x@w.sum(), git@example.com:me/repo, 1914-1918", None),
    ],
)
def test_pii_is_masked_and_other_numbers_are_not(run_curation, text, masked):
    assert run_curation([text], rules={"enabled": False})[0] == [{"text": masked or text}]


@given(
    st.lists(
        st.sampled_from(
            [*"+.-() :@a（－\xa0１＠é", "1", "20", "138", "415", "5550", "0123", "2001:"]
        ),
        max_size=12,
    )
)
def test_the_prefilter_matches_every_text_that_is_masked(pieces):
    text = "".join(pieces)
    assert mask_text(text, ["email", "phone", "ip"], Counter()) == text or re.search(
        PREFILTER, text
    )


def test_notices_are_removed_and_similar_sentences_are_kept(run_curation):
    story = "The king would not agree to the terms of the treaty.\nWe use cookies for the crust."
    notices = (
        "We use cookies to improve your experience.\n"
        "By signing up, you agree to our Terms of Service."
    )
    assert run_curation([f"{story}\n{notices}"], rules={"enabled": False})[0] == [{"text": story}]


def test_a_trained_classifier_removes_the_rejected_class(run_curation, tmp_path):
    rng = random.Random(0)

    def make_texts(topic, count):
        return [
            f"{make_prose(rng, sentences=3)} {' '.join(rng.sample(topic.split(), 4))}."
            for _ in range(count)
        ]

    river = "river meadow bridge valley stream flood"
    casino = "casino bonus jackpot poker 赌 博"
    example_files = {
        "positive": str(write_jsonl(tmp_path / "river.jsonl", make_texts(river, 60))),
        "negative": str(write_jsonl(tmp_path / "casino.jsonl", make_texts(casino, 20))),
    }
    rivers = make_texts(river, 20)
    casinos = make_texts(casino, 20)
    kept, _, summary = run_curation(rivers + casinos, quality=example_files)
    assert [record["text"] for record in kept] == rivers
    assert summary["accuracy"]["quality"] > 0.8
    assert [
        record["text"] for record in run_curation(rivers + casinos, harmful=example_files)[0]
    ] == casinos


def test_a_fasttext_model_scores_as_fasttext_does(run_curation, tmp_path):
    import fasttext

    (tmp_path / "train.txt").write_text(
        f"__label__good {CLEAN_TEXTS['en']}\n__label__bad {CLEAN_TEXTS['de']}\n" * 100
    )
    # Each thread initializes a tenth of the weights, so fewer than 11 leave some uninitialized.
    model = fasttext.train_supervised(
        str(tmp_path / "train.txt"), dim=10, lr=1, epoch=20, thread=11, verbose=0
    )
    path = str(tmp_path / "model.bin")
    model.save_model(path)
    kept, removed, _ = run_curation(
        [CLEAN_TEXTS["en"], CLEAN_TEXTS["de"]], harmful={"model": path, "label": "bad"}
    )
    assert kept == [{"text": CLEAN_TEXTS["en"]}]
    assert removed[0]["curation"]["harmful"] == pytest.approx(
        model.predict(CLEAN_TEXTS["de"])[1][0], abs=1e-3
    )
    with pytest.raises(UserError, match=r"no label 'toxic'.*__label__bad"):
        run_curation(["a"], harmful={"model": path, "label": "toxic"})
    vectors = fasttext.train_unsupervised(
        str(tmp_path / "train.txt"), dim=10, epoch=1, maxn=0, thread=11, verbose=0
    )
    vectors.save_model(path)
    with pytest.raises(UserError, match="Cannot load the fastText model"):
        run_curation(["a"], harmful={"model": path, "label": "river"})
    with pytest.raises(UserError, match="Cannot load the fastText model"):
        run_curation(["a"], harmful={"model": str(tmp_path / "train.txt"), "label": "bad"})


def test_every_field_of_a_kept_document_is_masked(run_curation, tmp_path):
    def make_record(email, escaped, phone, number, ip):
        unchanged_fields = {
            "id": "13812345678",
            "version": "10.2.1.5",
            "date": "2024-05-18T01:58:10Z",
            "score": 13812345678,
        }
        nested_fields = {"seen": [{"from": ip}], "votes": {email: 1}, "phones": [number]}
        return {
            "text": f"Ask {email}",
            "html": f"<p>{escaped} or {phone}</p>",
            "title": email,
            "meta": nested_fields,
        } | unchanged_fields

    record = make_record(
        "jo@example.com", "jo&#64;example.com", "415-555-2671", 4155552671, "203.0.113.9"
    )
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps(record))
    kept, _, summary = run_curation(path, rules={"enabled": False})
    assert kept == [make_record("<EMAIL>", "<EMAIL>", "<PHONE>", "<PHONE>", "<IP>")]
    assert summary["edits"] == {"email": 4, "phone": 2, "ip": 1}
