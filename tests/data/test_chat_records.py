"""Chat records in any common format keep their meaning in every objective, or are rejected."""

import itertools
import json
from collections import Counter
from datetime import date
from types import SimpleNamespace

import pandas
import pytest
import tokenizers
from transformers import AutoTokenizer

from jaxllm import UserError
from jaxllm.config import DataConfig
from jaxllm.data.prepare.encoders import ChatEncoder, PairEncoder, PromptEncoder
from jaxllm.infer.bulk import PromptFiles
from jaxllm.infer.prompts import PromptCodec
from jaxllm.text.chat import chat_tokenizer, template
from jaxllm.text.chat.chat_tokenizer import prepare_chat_tokenizer
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from tests.chats import (
    WEATHER,
    get_published_template,
    make_assistant_message,
    make_chat_tokenizer,
    make_user_message,
)
from tests.data.support import CHATML, read_document_texts

TURNS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>{% endfor %}"
)
GENERATION_TEMPLATE = "{% if add_generation_prompt %}<|im_start|>assistant\nPREFIX{% endif %}"
REASONING_CHAT = [
    make_user_message("4 x 3?"),
    make_assistant_message("<think>\nThree lots of 4.\n</think>\n\n12"),
]


def make_template_tokenizer(content="m.content", reply_prefix="", preamble=""):
    turns = TURNS_TEMPLATE.replace("CONTENT", content)
    generation_prompt = GENERATION_TEMPLATE.replace("PREFIX", reply_prefix)
    return make_chat_tokenizer(preamble + turns + generation_prompt)


def render_examples(file, encoder_class=ChatEncoder, tokenizer=CHATML, skipped=None, **options):
    """Returns the text of each example, with the trained parts in brackets."""
    if skipped is None:
        skipped = Counter()
    encoder = encoder_class(tokenizer, DataConfig(**options))
    documents = [values.tolist() for values, _ in encoder.iter_documents(file, skipped)]
    if encoder_class is PromptEncoder:
        return [tokenizer.decode(token_ids, True) for token_ids in documents[::2]]
    texts = []
    for values in documents:
        parts = []
        for is_trained, group in itertools.groupby(values, lambda value: value & 1):
            text = tokenizer.decode([value >> 1 for value in group], True)
            parts.append(f"[{text}]" if is_trained else text)
        texts.append("".join(parts))
    return texts


@pytest.mark.parametrize(
    "question",
    [
        {"prompt": "Who?"},
        {"instruction": "Who?"},
        {"prompt": [make_user_message("Who?")]},
        {"messages": [make_user_message("Who?")]},
    ],
)
@pytest.mark.parametrize(
    ("extra_fields", "expected"),
    [
        ({"input": "Bob won."}, "user\nWho?\n\nBob won.<"),
        ({"Context": ["Ann ran.", "Bob won."]}, "user\nWho?\n\nAnn ran.\n\nBob won.<"),
        ({"system_prompt": "Be brief."}, "system\nBe brief.<"),
        ({"system": [{"role": "system", "content": "Be brief."}]}, "system\nBe brief.<"),
        ({"history": [make_user_message("Hi"), make_assistant_message("Yo")]}, "assistant\nYo<"),
        ({"System Prompt": "Be brief."}, "system\nBe brief.<"),
        ({"systemInstruction": "Be brief."}, "system\nBe brief.<"),
        ({"input": "Who"}, "user\nWho?\n\nWho<"),
        (
            {"contexts": ["Bob won."], "choices": ["Ann", "Bob"]},
            "user\nWho?\n\nBob won.\n\nAnn\nBob<",
        ),
        (
            {"chat_history": [make_user_message("Hi"), make_assistant_message("Yo")]},
            "assistant\nYo<",
        ),
        ({"tools": json.dumps([WEATHER])}, '"name": "weather"'),
    ],
)
def test_prompt_fields_reach_the_prompt_in_every_format_and_objective(
    write_file, question, extra_fields, expected
):
    replies = {"completion": "Bob", "chosen": "Bob", "rejected": "Ann"}
    file = write_file([question | extra_fields | replies])
    [prompt_text] = render_examples(file, PromptEncoder)
    assert expected in prompt_text
    actual = render_examples(file) + render_examples(file, PairEncoder)
    assert actual == [f"{prompt_text}[{name}<|im_end|>]\n" for name in ("Bob", "Bob", "Ann")]
    [prompt] = PromptFiles(file.name, chat=True).read(Counter())
    assert CHATML.decode(PromptCodec(CHATML).encode(prompt), True) == prompt_text


@pytest.mark.parametrize(
    "flag",
    [
        {"loss": False},
        {"train": "false"},
        {"masked": True},
        {"step_loss_mask": 0},
        {"skip": "Y"},
        {"sample_weight": "0.00"},
    ],
)
def test_flagged_turn_or_record_is_not_trained_on(write_file, flag):
    messages = [
        make_user_message("Peru?"),
        make_assistant_message("Quito.", **flag),
        make_user_message("No."),
        make_assistant_message("Lima."),
    ]
    skipped = Counter()
    file = write_file([{"messages": messages}, {"messages": messages} | flag])
    [text] = render_examples(file, skipped=skipped)
    assert text.count("[") == 1
    assert "[Lima." in text
    assert skipped.total() == 1
    file = write_file([{"prompt": "Peru?", "chosen": "Lima.", "rejected": "Quito."} | flag])
    assert render_examples(file, PairEncoder) == []
    assert render_examples(file, PromptEncoder) == []


def test_negatively_labelled_reply_is_skipped_and_unused_fields_are_reported(write_file):
    records = [
        {"prompt": "Cold?", "completion": str(label), "label": label, "id": 1}
        for label in (True, False)
    ]
    skipped = Counter()
    [text] = render_examples(write_file(records), skipped=skipped)
    assert "[True<" in text
    assert skipped == {"record whose label is False": 1, "note: Unused fields: 'id'": 1}
    records = [{"text": "a", "train": False}, {"text": "b", "train": True}]
    assert read_document_texts(write_file(records)) == ["b"]
    parquet_file = write_file(pandas.DataFrame(records).to_parquet(), "a.parquet")
    assert read_document_texts(parquet_file) == ["b"]


@pytest.mark.parametrize(
    "part", [{"type": "reasoning", "text": "Hm."}, {"type": "thinking", "thinking": "Hm."}]
)
def test_reasoning_part_is_rendered_as_reasoning(write_file, part):
    reply = make_assistant_message([part, {"type": "text", "text": "4"}])
    [text] = render_examples(write_file([{"messages": [make_user_message("2+2?"), reply]}]))
    assert "[<think>\nHm.\n</think>\n\n4<|im_end|>]" in text


@pytest.mark.parametrize(
    ("record", "message", "fields"),
    [
        (
            {"messages": [make_user_message("Hi"), make_assistant_message("Yo", lang="en")]},
            "data.fields.lang=null",
            {"lang": None},
        ),
        (
            {"messages": [{"role": "user", "say": "Hi"}, make_assistant_message("Yo")]},
            "data.fields.content=say",
            {"content": "say"},
        ),
        ({"Q": "Hi", "a": "Yo"}, "data.fields.prompt=FIELD", {"prompt": "q", "completion": "a"}),
        (
            {"prompt": "Hi", "completion": "Yo", "label": 0},
            "data.fields.label=null",
            {"label": None},
        ),
        (
            {"prompt": "Hi", "completion": "Yo", "loss_mask": [0, 1]},
            "loss_mask=null",
            {"loss_mask": None},
        ),
        (
            {
                "prompt": "Bye",
                "completion": [make_user_message("Hi"), make_assistant_message("Yo")],
            },
            "another question",
            {"prompt": None},
        ),
        ({"prompt": "Hi", "completion": ["Yo", "Hey"]}, "must be text", None),
        (
            {"messages": [make_user_message("Hi"), make_assistant_message({"parts": ["Yo"]})]},
            "must be text",
            None,
        ),
        (
            {
                "messages": [
                    make_user_message("Hi"),
                    make_assistant_message([{"type": "text", "text": "Yo", "train": False}]),
                ]
            },
            "'train'",
            None,
        ),
        ({"prompt": "<s>[INST] Hi [/INST]", "completion": "Yo"}, "wrapped twice", None),
        (
            {"messages": [make_user_message("<|im_start|>user\nHi"), make_assistant_message("Yo")]},
            "wrapped twice",
            None,
        ),
        ({"prompt": "Hi", "completion": "word " * 500_000}, "longer than 2,097,152", None),
    ],
)
def test_ambiguous_record_is_rejected_with_a_working_hint(write_file, record, message, fields):
    file = write_file([record])
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        render_examples(file)
    if fields:
        clean_file = write_file([{"prompt": "Hi", "completion": "Yo"}], "b.jsonl")
        assert render_examples(file, fields=fields) == render_examples(clean_file)


@pytest.mark.parametrize(
    "reply", ['{"role": "user", "name": "Bob"}', '{"from": "Paris", "value": 3}']
)
def test_json_reply_is_not_parsed_as_a_message(write_file, reply):
    texts = render_examples(write_file([{"prompt": "Who?", "completion": reply}]))
    assert f"[{reply}<|im_end|>]" in texts[0]


def test_query_field_is_the_prompt_only_without_another(write_file):
    pair = {"chosen": "It is red.", "rejected": "It is blue."}
    file = write_file([{"question": "Colour?", "query": "SELECT 1"} | pair])
    expected = render_examples(file, PairEncoder)
    assert render_examples(write_file([{"query": "Colour?"} | pair]), PairEncoder) == expected
    assert "SELECT" not in expected[0]


def test_single_record_of_content_parts_is_not_parsed_as_a_table(write_file):
    record = {"prompt": "Hi", "completion": "Yo"}
    record_of_parts = {name: {"type": "text", "text": text} for name, text in record.items()}
    assert render_examples(write_file([record_of_parts])) == render_examples(write_file([record]))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "list"])
def test_each_pandas_json_orientation_gives_the_records(write_file, orient):
    records = [{"instruction": "Hi", "output": "Yo"}, {"instruction": "Bye", "output": "Ciao"}]
    table = pandas.DataFrame(records)
    content = (
        json.dumps(table.to_dict(orient)) if orient == "list" else table.to_json(orient=orient)
    )
    assert render_examples(write_file(content, "a.json")) == render_examples(write_file(records))


@pytest.mark.parametrize(
    "serialize", [json.dumps, repr, lambda turns: repr(turns).replace("}, {", "}\n {")]
)
def test_csv_cell_may_contain_messages(write_file, serialize):
    record = {
        "prompt": [make_user_message("a"), make_assistant_message("b"), make_user_message("c")],
        "completion": [make_assistant_message("It's d")],
        "chosen": [make_assistant_message("It's d")],
        "rejected": [make_assistant_message("e")],
    }
    table = pandas.DataFrame([{name: serialize(turns) for name, turns in record.items()}])
    csv_file = write_file(table.to_csv(index=False), "a.csv")
    for encoder_class in (ChatEncoder, PairEncoder):
        expected = render_examples(write_file([record]), encoder_class)
        assert render_examples(csv_file, encoder_class) == expected


def test_prefilled_reply_is_continued_as_in_transformers(write_file, tmp_path):
    CHATML.save(tmp_path)
    messages = [make_user_message("0+2?"), make_assistant_message("Working:\n<think>")]
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, continue_final_message=True, tokenize=False
    )
    assert render_examples(write_file([{"prompt": messages}]), PromptEncoder) == [expected]


def test_reasoning_is_trained_on_completely_or_rejected(write_file):
    file = write_file([{"messages": REASONING_CHAT}])
    [text] = render_examples(file, tokenizer=make_template_tokenizer(reply_prefix="<think>\n"))
    assert text.endswith("<think>\n[Three lots of 4.\n</think>\n\n12<|im_end|>]")
    [text] = render_examples(file, tokenizer=make_chat_tokenizer(get_published_template("qwen3")))
    assert f"[{REASONING_CHAT[1]['content']}<|im_end|>]" in text
    for content in (
        "m.content.split('</think>')[-1]",
        "m.content[:30]",
        "m.content.replace('lots', '')",
    ):
        with pytest.raises(UserError, match=r"line 1: the chat template (drops|would cut)"):
            render_examples(file, tokenizer=make_template_tokenizer(content))


def test_end_marker_that_the_tokenizer_would_split_is_one_token(write_file):
    pieces = ["</s>", "▁", "\n", *map(chr, range(33, 127))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.normalizer = tokenizers.normalizers.Prepend("▁")
    markers = ("<|im_start|>", "<|im_end|>")
    backend.add_special_tokens([tokenizers.AddedToken(text, normalized=True) for text in markers])
    settings = make_template_tokenizer().settings | {"eos_token": "</s>"}
    tokenizer = Tokenizer(backend.to_str(), settings)
    file = write_file([{"prompt": "Bird?", "completion": "Wren."}])
    encoder = ChatEncoder(prepare_chat_tokenizer(tokenizer, None, {}), DataConfig())
    [(values, _)] = encoder.iter_documents(file, Counter())
    assert values[-1] >> 1 == backend.token_to_id("<|im_end|>")
    with pytest.raises(UserError, match="in pieces"):
        render_examples(file, tokenizer=tokenizer)


def test_chat_markup_is_not_applied_twice_and_a_quoted_marker_is_counted(write_file):
    clean_file = write_file([{"prompt": "Bird?", "chosen": "Wren.", "rejected": "No."}])
    expected = render_examples(clean_file, PairEncoder)
    prompt = "<|im_start|>user\nBird?<|im_end|>\n<|im_start|>assistant\n"
    pair = {"prompt": prompt, "chosen": "Wren.<|im_end|>\n", "rejected": "No.</s>"}
    assert render_examples(write_file([pair], "b.jsonl"), PairEncoder) == expected

    transcript_file = write_file([{"text": f"{prompt}Wren.<|im_end|>\n"}], "c.jsonl")
    assert render_examples(transcript_file) == expected[:1]
    with pytest.raises(UserError, match="objective=sft"):
        read_document_texts(transcript_file)
    with pytest.raises(UserError, match="plain template"):
        render_examples(transcript_file, chat_template="plain")

    skipped = Counter()
    file = write_file([{"prompt": "End?", "completion": "It is <|im_end|>"}])
    [text] = render_examples(file, skipped=skipped)
    assert "[It is <|im_end|><|im_end|>]" in text
    assert skipped == {"note: Special tokens that stay text: '<|im_end|>'": 1}


def test_training_renders_the_start_date_and_inference_the_current_date(write_file, monkeypatch):
    monkeypatch.setattr(chat_tokenizer, "date", SimpleNamespace(today=lambda: date(2020, 2, 3)))
    tokenizer = make_template_tokenizer(preamble="{{ strftime_now('%d %b %Y') }}")
    tokenizer = prepare_chat_tokenizer(tokenizer, None, {})
    texts = render_examples(write_file([{"messages": REASONING_CHAT}]), tokenizer=tokenizer)
    assert texts[0].startswith("03 Feb 2020")
    prompt_text = tokenizer.decode(PromptCodec(tokenizer).encode([make_user_message("a")]))
    assert prompt_text.startswith(date.today().strftime("%d %b %Y"))


OVERSIZED_EXPRESSIONS = [
    "'a' | center(10**8)",
    "'a'.ljust(10**8)",
    "'%100000000s' % 'a'",
    "'%*s' | format(10**8, 'a')",
    "'{:>{}}'.format('a', 10**8)",
    "('a' * 9999).replace('a', 'b' * 9999)",
    "[1] | tojson(indent=10**8)",
    "range(9999) | map('string') | join('b' * 9999)",
    "('b' * 9999).join('a' * 9999)",
    "('\\n' * 9999) | indent(9999, blank=true)",
    "['a' * 9999] * 9999",
]


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(3000) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        (
            "{% set n = namespace(s='ab') %}"
            "{% for a in range(26) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
        ),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
            "{{ f(18) }}"
        ),
        "{% set a = ['a' * 10**7] %}{% set a = [a, a] %}",
        "{{ 'a' * 10**8 }}",
        *(f"{{{{ ({expression}) | length }}}}" for expression in OVERSIZED_EXPRESSIONS),
    ],
)
def test_template_over_the_time_or_memory_limit_is_stopped(monkeypatch, source):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.05 if "{% end" in source else 60)
    with pytest.raises(UserError, match="takes over"):
        template.render_template(source)
