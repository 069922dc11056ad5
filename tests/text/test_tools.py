"""Tool schemas, parsing of tool calls under published templates, and their execution."""

import json
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from transformers.utils import get_json_schema

from jaxllm.errors import UserError
from jaxllm.text.chat.chat_tokenizer import prepare_chat_tokenizer
from jaxllm.text.chat.conversations import Conversation
from jaxllm.text.chat.tool_calls import ToolCallParser
from jaxllm.text.chat.tools import ToolRegistry, get_tool_schema, make_tool_message
from jaxllm.text.chat.transcripts import ChatTemplate
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from tests.chats import get_published_template, make_user_message
from tests.support import get_small_tokenizer

MARKERS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "</s>",
    "[TOOL_CALLS]",
]


def divide(a: float, b: int = 1, note: str = ""):
    """Divides two numbers.

    Args:
        a: The first,
            over two lines.
        b: The second.
        note: Why.
    """
    return a / b


def load_chat_template(name):
    if name == "chatml":
        return ChatTemplate(prepare_chat_tokenizer(get_small_tokenizer(), name, {}))
    backend = Backend.from_str(get_small_tokenizer().spec)
    backend.add_special_tokens(MARKERS)
    overrides = {"chat_template": get_published_template(name), "bos_token": ""}
    return ChatTemplate(Tokenizer(backend.to_str(), get_small_tokenizer().settings | overrides))


def make_tool_call_message(*argument_sets):
    calls = [
        {
            "type": "function",
            "id": f"call{index:05}",
            "function": {"name": "divide", "arguments": arguments},
        }
        for index, arguments in enumerate(argument_sets)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def test_the_schema_matches_transformers():
    actual = get_tool_schema(divide)
    for schema in actual["function"]["parameters"]["properties"].values():
        schema.pop("default", None)
    assert actual == get_json_schema(divide)


@pytest.mark.parametrize(
    "name", ["chatml", "qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "mistral_7b_v0_3"]
)
def test_rendered_calls_are_parsed_and_encoded_results_match_the_template(name):
    chat = load_chat_template(name)
    parser = ToolCallParser(chat)
    tools = [get_tool_schema(divide)]
    reply = make_tool_call_message({"a": 1.5, "note": "7"}, {"a": 2, "note": 'x "}\n天下'})
    if "llama" in name:  # its template accepts only one call
        reply["tool_calls"].pop()
    results = [make_tool_message(call, "0.5 <|im_end|>") for call in reply["tool_calls"]]
    conversation = Conversation([make_user_message("Hi"), reply, *results], [], tools, {})
    text = chat.render_turn(conversation, 1).reply.removesuffix(chat.end_marker)
    assert parser.parse(text, tools) == reply
    assert "tool_calls" not in parser.parse(text[: text.rindex("note")], tools)
    result_ids = parser.encode_tool_results(conversation, reply, results)
    end_marker_ids = chat.markers.encode([(chat.end_marker, [])])[0].ids
    assert chat.encode_prompt(conversation)[-len(result_ids) - 1 :] == [
        *end_marker_ids,
        *result_ids,
    ]


CHATML_PARSER = ToolCallParser(load_chat_template("chatml"))


@given(
    st.dictionaries(
        st.text(max_size=5), st.text() | st.integers() | st.lists(st.booleans()), max_size=3
    )
)
def test_any_arguments_round_trip_and_reasoning_is_extracted(arguments):
    call = json.dumps({"name": "divide", "arguments": arguments}, separators=(",", ":"))
    expected = make_tool_call_message(arguments) | {"content": "So:", "reasoning_content": "Hm."}
    assert (
        CHATML_PARSER.parse(f"<think>\nHm.\n</think>\n\nSo: <tool_call>{call}</tool_call>")
        == expected
    )


def test_a_template_without_tool_calls_is_rejected():
    chat = ChatTemplate(prepare_chat_tokenizer(get_small_tokenizer(), "plain", {}))
    with pytest.raises(UserError, match="writes no tool calls"):
        ToolCallParser(chat).validate_template()


def test_arguments_are_validated_and_errors_become_tool_results(tmp_path):
    reply = make_tool_call_message(
        {"a": 1, "b": 4},
        {"a": 1, "b": 0},
        {"a": f"open('{tmp_path}/x', 'w')"},
        {"a": 1, "c": 2},
        {},
    )
    reply["tool_calls"][-1]["function"]["name"] = "eval"
    results = [message["content"] for message in ToolRegistry([divide]).run_calls([reply])[0]]
    assert results[:2] == ["0.25", "Error: ZeroDivisionError: division by zero"]
    assert [text[:10] for text in results[2:]] == ["Error: a: ", "Error: c: ", "Error: the"]
    assert not list(tmp_path.iterdir())


def test_non_json_arguments_are_parsed_with_their_schema_types():
    def divide(code: str | None, unit: str | None, word: str, exact: bool): ...

    chat = load_chat_template("qwen3_coder")
    tools = [get_tool_schema(divide)]
    reply = make_tool_call_message({"code": "7", "unit": None, "word": "None", "exact": False})
    conversation = Conversation([make_user_message("Hi"), reply], [], tools, {})
    text = chat.render_turn(conversation, 1).reply.removesuffix(chat.end_marker)
    assert ToolCallParser(chat).parse(text, tools) == reply


def test_a_method_with_quoted_annotations_is_a_tool():
    class Service:
        def divide(self, side: "Literal['left', 'right']"):
            return side[0]

        def use_undefined_type(self, value: "Undefined"): ...

    registry = ToolRegistry([Service().divide])
    [[result]] = registry.run_calls([make_tool_call_message({"side": "left"})])
    assert result["content"] == "l"
    with pytest.raises(UserError, match="JSON types"):
        get_tool_schema(Service().use_undefined_type)
