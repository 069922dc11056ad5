import json

import pytest

from jaxllm.errors import UserError
from jaxllm.text.chat.conversations import read_pair, read_prompt
from jaxllm.text.records.fields import Record
from tests.chats import WEATHER, make_assistant_message, make_user_message

QUESTION = make_user_message("Sky?")
CHOSEN = make_assistant_message("Blue.")
REJECTED = make_assistant_message("Green.")
SYSTEM = {"role": "system", "content": "Be brief."}


def make_record(value, unit="line"):
    return Record("pairs", 3, value, unit)


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."},
        {"Question": "Sky?", "system": "", "Chosen": "Blue.", "Rejected": "Green."},
        {"prompt": [QUESTION], "chosen": [CHOSEN], "rejected": [REJECTED]},
        {"chosen": [QUESTION, CHOSEN], "rejected": [QUESTION, REJECTED]},
        {
            "prompt": "Sky?",
            "chosen": [QUESTION, CHOSEN],
            "rejected": [QUESTION, REJECTED],
            "messages": [QUESTION, CHOSEN],
        },
        {
            "input": {"messages": [QUESTION], "tools": []},
            "preferred_output": [CHOSEN],
            "non_preferred_output": [REJECTED],
        },
        {
            "instruction": "Sky?",
            "input": "",
            "output": "Grey.",
            "chosen": "Blue.",
            "rejected": "Green.",
        },
        {
            "chosen": "\n\nHuman: Sky?\n\nAssistant: Blue.",
            "rejected": "Human: Sky?\n\nAssistant: Green.",
        },
        {
            "conversations": [{"from": "human", "value": "Sky?"}],
            "chosen": {"from": "gpt", "value": "Blue."},
            "rejected": {"from": "gpt", "value": "Green."},
        },
    ],
)
def test_every_layout_gives_the_same_pair(value):
    assert [conversation[:2] for conversation in read_pair(make_record(value))] == [
        ([QUESTION, CHOSEN], [1]),
        ([QUESTION, REJECTED], [1]),
    ]


def test_an_instruction_and_its_question_are_joined():
    assert read_prompt(make_record({"instruction": "Solve.", "question": "2+2?"})).messages == [
        make_user_message("Solve.\n\n2+2?")
    ]


def test_a_table_may_hold_messages_as_json():
    value = {
        "prompt": json.dumps([QUESTION]),
        "chosen": json.dumps([CHOSEN]),
        "rejected": json.dumps([REJECTED]),
    }
    assert [conversation.messages for conversation in read_pair(make_record(value, "row"))] == [
        [QUESTION, CHOSEN],
        [QUESTION, REJECTED],
    ]


def test_common_turns_are_not_trained_and_system_and_tools_are_preserved():
    prefix = [QUESTION, REJECTED, make_user_message("Sure?")]
    value = {
        "system": "Be brief.",
        "tools": [WEATHER],
        "chosen": [*prefix, CHOSEN],
        "rejected": [*prefix, REJECTED],
    }
    chosen, rejected = read_pair(make_record(value))
    assert chosen[:3] == ([SYSTEM, *prefix, CHOSEN], [4], [WEATHER])
    assert rejected.trained_indices == [4]


def test_a_blank_prompt_is_not_taken_from_the_replies():
    chosen, _ = read_pair(
        make_record({"prompt": "", "chosen": "It is blue.", "rejected": "It is green."})
    )
    assert chosen.messages == [make_assistant_message("It is blue.")]


def test_an_implicit_prompt_ends_at_the_last_common_word():
    chosen, rejected = read_pair(
        make_record({"chosen": "The sky is blue.", "rejected": "The sky is black."})
    )
    assert chosen.messages == [make_user_message("The sky is"), make_assistant_message(" blue.")]
    assert rejected.messages[1] == make_assistant_message(" black.")


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": "Sky?"},
        {"prompt": [QUESTION], "answer": 3},
        {"question": "Sky?", "answer": "#### 3"},
        {"instruction": "Sky?", "output": "Blue."},
        {"messages": [QUESTION, CHOSEN]},
    ],
)
def test_every_layout_gives_the_same_prompt(value):
    assert read_prompt(make_record(value)).messages == [QUESTION]


@pytest.mark.parametrize("read", [read_pair, read_prompt])
@pytest.mark.parametrize(
    ("value", "message"), [({"text": "a"}, "fields are: 'text'"), ("a", "named fields")]
)
def test_an_unknown_layout_is_rejected_with_its_line(read, value, message):
    with pytest.raises(UserError, match=f"pairs, line 3: .*{message}"):
        read(make_record(value))
