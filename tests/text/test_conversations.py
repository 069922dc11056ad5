import json

import pytest

from jaxllm import UserError
from jaxllm.text.chat.conversations import read_conversation
from jaxllm.text.records.fields import Record
from tests.chats import CALL, WEATHER, make_assistant_message, make_user_message


def read_value(value, unit="line"):
    return read_conversation(Record("chats.jsonl", 7, value, unit))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [make_user_message("Add.\n\n1 2"), make_assistant_message("3")], "id": 5},
        {"messages": json.dumps([make_user_message("Add.\n\n1 2"), make_assistant_message("3")])},
        {
            "messages": [
                make_user_message([{"type": "text", "text": "Add.\n\n1 2"}]),
                make_assistant_message("3", tool_calls=None),
            ]
        },
        {
            "conversations": [
                {"from": "human", "value": "Add.\n\n1 2"},
                {"from": "gpt", "value": "3"},
            ],
            "tools": "[]",
        },
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"Instruction": "Add.\n\n1 2", "Input": float("nan"), "Output": 3},
        {"instruction": "Add.", "context": "1 2", "response": "3", "category": "sums"},
        {"prompt": "Add.\n\n1 2", "completion": "3"},
        {"prompt": [make_user_message("Add.\n\n1 2")], "completion": [make_assistant_message("3")]},
    ],
)
def test_every_layout_gives_the_same_messages(record):
    assert read_value(record) == (
        [make_user_message("Add.\n\n1 2"), make_assistant_message("3")],
        [1],
        None,
        {},
    )


def test_tool_calls_are_the_same_from_openai_sharegpt_and_parquet():
    call = {"type": "function", "function": CALL["function"]}
    system = {"role": "system", "content": "Be brief."}
    result = {"role": "tool", "content": "sun"}
    serialized_function = {"name": "weather", "arguments": json.dumps({"city": "北京"})}
    expected = (
        [
            system,
            make_user_message("Well?"),
            make_assistant_message("", tool_calls=[call]),
            result,
            make_assistant_message("Sun."),
        ],
        [2, 4],
        [WEATHER],
        {},
    )

    turns = [
        ("human", "Well?"),
        ("function_call", json.dumps(serialized_function)),
        ("observation", "sun"),
        ("gpt", "Sun."),
    ]
    conversations = [{"from": speaker, "value": text} for speaker, text in turns]
    tools = json.dumps([WEATHER["function"]])
    assert (
        read_value({"conversations": conversations, "system": "Be brief.", "tools": tools})
        == expected
    )
    for call_fields in (
        {"tool_calls": [call | {"function": serialized_function}]},
        {"function_call": serialized_function},
    ):
        messages = [
            system,
            make_user_message("Well?"),
            make_assistant_message(None, **call_fields),
            result,
            make_assistant_message("Sun."),
        ]
        assert read_value({"messages": messages, "tools": [WEATHER]}) == expected
    tools_with_nulls = [WEATHER | {"function": WEATHER["function"] | {"strict": None}}]
    assert (
        read_value({"messages": messages, "tools": tools_with_nulls, "system": None}, "row")
        == expected
    )


def test_replies_in_a_prompt_or_with_weight_zero_are_not_trained():
    prompt = [make_user_message("a"), make_assistant_message("b"), make_user_message("c")]
    record = {"prompt": prompt, "completion": [make_assistant_message("d")]}
    assert read_value(record).trained_indices == [3]

    messages = [
        make_user_message("a"),
        make_assistant_message("b", weight=0),
        make_user_message("c"),
        make_assistant_message("d"),
    ]
    assert read_value({"messages": messages}).trained_indices == [3]

    record = {"instruction": "c", "output": "d", "history": [["a", "b"]], "system": "s"}
    assert read_value(record).trained_indices == [2, 4]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a", "answer": "b"}, "Its fields are: 'question', 'answer'"),
        (iter(["text"]), "objective=pretrain"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "'robot' is not a role"),
        ({"messages": [{"role": "user", "text": "a"}]}, "no content"),
        ({"messages": ["a"]}, "needs role and content"),
        ({"messages": "[{"}, "messages is not valid JSON"),
        ({"messages": [make_user_message([{"type": "image_url"}])]}, "'image_url'"),
        (
            {
                "messages": [
                    make_assistant_message("", tool_calls=[{"name": "f", "arguments": "{"}])
                ]
            },
            "arguments is not valid JSON",
        ),
        (
            {"messages": [make_assistant_message("", tool_calls=[{"arguments": "{}"}])]},
            "names no function",
        ),
        ({"messages": [make_assistant_message("a", weight=0.5)]}, "weight is 0 or 1"),
    ],
)
def test_an_invalid_record_is_reported_with_its_line(record, message):
    with pytest.raises(UserError, match=f"chats.jsonl, line 7: .*{message}"):
        read_value(record)


@pytest.mark.parametrize(
    "answer", [[{"type": "PER", "text": "Ann"}, {"type": "LOC", "text": "Paris"}], []]
)
def test_a_structured_answer_is_trained_as_its_json(answer):
    conversation = read_value({"instruction": "Find names.", "output": answer})
    assert json.loads(conversation.messages[-1]["content"]) == answer


def test_tool_arguments_under_another_key_are_read_or_rejected():
    def read_tool_call(**fields):
        reply = make_assistant_message("", tool_calls=[{"name": "w", **fields}])
        conversation = read_value({"messages": [make_user_message("Go."), reply]})
        return conversation.messages[1]["tool_calls"][0]

    assert read_tool_call(args={"city": "Oslo"})["function"]["arguments"] == {"city": "Oslo"}
    with pytest.raises(UserError, match="but has 'kwargs'"):
        read_tool_call(kwargs={"city": "Oslo"})
