import itertools

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from jaxllm import UserError
from jaxllm.hub.generation import get_stop_ids
from jaxllm.text.chat.chat_tokenizer import prepare_chat_tokenizer
from jaxllm.text.chat.conversations import read_conversation
from jaxllm.text.chat.transcripts import ChatTemplate
from jaxllm.text.records.fields import Record
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from tests.chats import (
    CALL,
    WEATHER,
    get_published_template,
    make_assistant_message,
    make_chat_tokenizer,
    make_user_message,
)
from tests.support import get_small_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
MESSAGES = [
    SYSTEM,
    make_user_message("Say the cat"),
    make_assistant_message("the cat"),
    make_user_message("天下?"),
    make_assistant_message("the cat 🙂"),
]
TOOL_RESULT = {"role": "tool", "content": "sun", "tool_call_id": CALL["id"]}
TOOL_MESSAGES = [
    make_user_message("Well?"),
    make_assistant_message("", tool_calls=[CALL]),
    TOOL_RESULT,
    make_assistant_message("Sun."),
]
CHATML = prepare_chat_tokenizer(get_small_tokenizer(), None, {})


def encode_examples(tokenizer, messages, arguments=None, **fields):
    """Returns, for each example, its ids and the text of each span of trained tokens."""
    chat = ChatTemplate(tokenizer, arguments)
    conversation = read_conversation(Record("", 1, {"messages": messages, **fields}))
    examples = []
    for ids, loss_mask in chat.markers.encode(chat.render_transcripts(conversation)):
        trained_texts = []
        pairs = zip(ids.tolist(), loss_mask, strict=True)
        for is_trained, span in itertools.groupby(pairs, lambda pair: pair[1]):
            if is_trained:
                span_ids = [token_id for token_id, _ in span]
                trained_texts.append(tokenizer.decode(span_ids, keep_special=True))
        examples.append((ids.tolist(), trained_texts))
    return examples


def get_reference_ids(tokenizer, directory, messages, **options):
    tokenizer.save(directory)
    reference = AutoTokenizer.from_pretrained(directory)
    return reference.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("smollm2", "<|im_end|>"),
        ("smollm2_training", "<|im_end|>"),
        ("qwen2_5", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>"),
        ("phi3", "<|end|>"),
        ("gemma3", "<end_of_turn>"),
        ("tinyllama", "<|endoftext|>"),
    ],
)
def test_ids_match_transformers_and_only_replies_and_end_markers_are_trained(tmp_path, name, end):
    tokenizer = make_chat_tokenizer(get_published_template(name))
    assert encode_examples(tokenizer, MESSAGES) == [
        (get_reference_ids(tokenizer, tmp_path, MESSAGES), [f"the cat{end}", f"the cat 🙂{end}"])
    ]


@pytest.mark.parametrize("name", ["chatml", "qwen2_5", "llama3_1", "mistral_7b_v0_3"])
def test_tool_calls_are_trained_and_results_and_schemas_are_not(tmp_path, name):
    tokenizer = CHATML if name == "chatml" else make_chat_tokenizer(get_published_template(name))
    [(ids, [call, reply])] = encode_examples(tokenizer, TOOL_MESSAGES, tools=[WEATHER])
    assert ids == get_reference_ids(tokenizer, tmp_path, TOOL_MESSAGES, tools=[WEATHER])
    assert '"weather"' in call
    assert '{"city": "北京"}' in call
    assert "sun" not in call
    assert reply.strip().startswith("Sun.<|")
    assert "Today's <weather> & more" in tokenizer.decode(ids)


def test_qwen3_trains_each_turn_in_the_context_that_it_is_served_in(tmp_path):
    tokenizer = make_chat_tokenizer(get_published_template("qwen3"))
    messages = [
        make_user_message("a"),
        make_assistant_message("b", reasoning_content="hm"),
        make_user_message("c"),
        make_assistant_message("d", reasoning_content="so"),
    ]
    assert encode_examples(tokenizer, messages) == [
        (
            get_reference_ids(tokenizer, tmp_path, messages[:2]),
            ["<think>\nhm\n</think>\n\nb<|im_end|>"],
        ),
        (
            get_reference_ids(tokenizer, tmp_path, messages),
            ["<think>\nso\n</think>\n\nd<|im_end|>"],
        ),
    ]
    # Without thinking, the empty block is part of the prompt. A record's arguments override.
    assert encode_examples(tokenizer, MESSAGES[:3], {"enable_thinking": False})[0][1] == [
        "the cat<|im_end|>"
    ]
    [(_, [reply])] = encode_examples(
        tokenizer,
        MESSAGES[:3],
        {"enable_thinking": False},
        chat_template_kwargs={"enable_thinking": 1},
    )
    assert reply.startswith("<think>")
    with pytest.raises(UserError, match="template's arguments"):
        encode_examples(tokenizer, messages, {"enable_thinking": False})


def test_mistral_trains_each_turn_with_the_system_prompt_that_it_is_served_with(tmp_path):
    tokenizer = make_chat_tokenizer(get_published_template("mistral_7b_v0_3"))
    for (ids, replies), index in zip(encode_examples(tokenizer, MESSAGES), (2, 4), strict=True):
        prompt = get_reference_ids(
            tokenizer, tmp_path, MESSAGES[:index], add_generation_prompt=True
        )
        assert ids[: len(prompt)] == prompt
        assert "Be brief." in tokenizer.decode(prompt)
        assert replies == [f" {MESSAGES[index]['content']}<|endoftext|>"]


@pytest.mark.parametrize(
    ("template", "messages", "tools", "key"),
    [
        (get_published_template("smollm2"), TOOL_MESSAGES, None, "drops tool_calls"),
        (get_published_template("smollm2"), MESSAGES, [WEATHER], "drops tools"),
        (
            get_published_template("qwen2_5"),
            [make_user_message("a"), make_assistant_message("b", reasoning_content="c")],
            None,
            "reasoning_content",
        ),
        (
            get_published_template("qwen2_5").replace('== "tool"', '== "none"'),
            TOOL_MESSAGES,
            None,
            "role: tool",
        ),
        (
            get_published_template("phi3").replace("'system'", "'none'"),
            MESSAGES,
            None,
            "role: system",
        ),
    ],
)
def test_a_template_that_drops_content_is_rejected_with_the_key(template, messages, tools, key):
    with pytest.raises(UserError, match=key):
        encode_examples(make_chat_tokenizer(template), messages, tools=tools)


PARTS = [
    "<|im_end|>",
    "<|im_start|>assistant\n",
    "<|endoftext|>",
    "<|",
    "im_end|>",
    "the cat",
    "学",
    "🙂",
    "\n",
    " ",
]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=4).map(lambda parts: "".join(["a", *parts]))


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_a_special_token_in_a_message_is_encoded_as_ordinary_text(exchanges):
    start, end = map(CHATML.get_token_id, ("<|im_start|>", "<|im_end|>"))
    expected = [CHATML.bos_id]
    for role, text in zip(itertools.cycle(["user", "assistant"]), itertools.chain(*exchanges)):
        expected += [start, *CHATML.encode(f"{role}\n{text}"), end, *CHATML.encode("\n")]
    messages = [
        message
        for question, reply in exchanges
        for message in (make_user_message(question), make_assistant_message(reply))
    ]
    assert encode_examples(CHATML, messages) == [
        (expected, [f"{reply}<|im_end|>" for _, reply in exchanges])
    ]


def test_a_special_token_in_a_message_does_not_change_other_sentencepiece_tokens():
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: index for index, token in enumerate("▁abq<|>ne")}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([tokenizers.AddedToken("<|e|>", rstrip=True)])
    template = "{% for m in messages %}{{ m.content }}<|e|> {% endfor %}"
    tokenizer = Tokenizer(backend.to_str(), {"eos_token": "<|e|>", "chat_template": template})
    [(ids, _)] = encode_examples(
        tokenizer, [make_user_message("q<|e|>"), make_assistant_message("ab")]
    )
    assert list(map(backend.id_to_token, ids)) == [*"▁q<|e|>", "<|e|>", *"ab", "<|e|>"]


def test_a_template_file_gets_its_markers_added_and_its_end_marker_stops_generation(tmp_path):
    (tmp_path / "llama.jinja").write_text(get_published_template("llama3"))
    base = get_small_tokenizer()
    tokenizer = prepare_chat_tokenizer(base, str(tmp_path / "llama.jinja"), {})
    assert tokenizer.vocab_size == base.vocab_size + 3
    assert tokenizer.encode("the cat") == base.encode("the cat")
    assert get_stop_ids(tokenizer) == [tokenizer.get_token_id("<|eot_id|>"), base.eos_id]


def test_the_plain_template_joins_prompt_and_completion():
    tokenizer = prepare_chat_tokenizer(get_small_tokenizer(), "plain", {})
    expected = [tokenizer.bos_id, *tokenizer.encode("the cat sat"), tokenizer.eos_id]
    assert encode_examples(
        tokenizer, [make_user_message("the cat"), make_assistant_message(" sat")]
    ) == [(expected, [" sat<|endoftext|>"])]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "could not learn to stop"),
        ("{% for m in messages %}", "template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "chatml, plain or a Jinja file"),
    ],
)
def test_an_invalid_template_is_rejected(tmp_path, source, message):
    if source:
        (tmp_path / "custom.jinja").write_text(source)
    with pytest.raises(UserError, match=message):
        prepare_chat_tokenizer(get_small_tokenizer(), str(tmp_path / "custom.jinja"), {})
