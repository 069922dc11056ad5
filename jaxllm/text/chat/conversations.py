"""Reads a record in any supported layout as a conversation, a preference pair or a prompt."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxllm.config import DataConfig
from jaxllm.errors import UserError
from jaxllm.text.chat.messages import (
    MARKUP,
    Message,
    Turn,
    read_turns,
    to_function_entry,
    to_messages,
)
from jaxllm.text.chat.prompt_fields import (
    CHAT_FIELDS,
    CHOICE_FIELDS,
    CONTEXT_FIELDS,
    HISTORY_FIELDS,
    PROMPT_FIELDS,
    QUESTION_FIELDS,
    SYSTEM_FIELDS,
    add_prompt_fields,
    consume_turns,
    get_prompt_turns,
    join_turns,
    mark_untrainable,
    open_fields,
    read_chat_turns,
    read_question_turns,
)
from jaxllm.text.chat.prompt_fields import FROM_MARKUP as FROM_MARKUP
from jaxllm.text.files.listing import File
from jaxllm.text.records.fields import (
    REPLY_FLAGS,
    UNUSED_FIELDS,
    Fields,
    Record,
    parse_bool,
    parse_field,
)
from jaxllm.text.records.reader import read_records
from jaxllm.text.records.token_ids import TokenizedRecord, has_token_ids

REPLY_FIELDS = ("completion", "output", "response")
PAIR_FIELDS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_TOOL_FIELDS = ("tools", "functions", "available_tools")
# Every field that this module reads.
FIELDS = {"text", "query", "chat_template_kwargs"}.union(
    PROMPT_FIELDS,
    SYSTEM_FIELDS,
    HISTORY_FIELDS,
    CHOICE_FIELDS,
    _TOOL_FIELDS,
    REPLY_FIELDS,
    REPLY_FLAGS,
    *PAIR_FIELDS,
)
# Any of these takes precedence over a record's `input_ids`.
MESSAGE_TEXT_FIELDS = {*PROMPT_FIELDS, "text"}
_SPEAKER_PREFIX = re.compile(r"\n\n(Human|Assistant): ?")
_LAYOUTS = (
    "messages (OpenAI), conversations (ShareGPT), instruction with output (Alpaca) or "
    "response (Dolly), or prompt with completion"
)


class Conversation(NamedTuple):
    """The input of a chat template.

    Attributes:
        messages: The messages, in the format of transformers.
        trained_indices: The indices in `messages` of the replies that are trained on.
        tools: The JSON schemas of the available tools, if any.
        arguments: Additional template variables.
    """

    messages: list[Message]
    trained_indices: list[int]
    tools: list[dict[str, Any]] | None
    arguments: dict[str, Any]

    @property
    def first_question(self) -> str:
        """Records with the same first question must be in the same split."""
        questions = (message["content"] for message in self.messages if message["role"] == "user")
        return next(questions, "")

    @property
    def has_partial_reply(self) -> bool:
        """Whether this prompt ends with the beginning of the reply."""
        return bool(self.messages) and self.messages[-1]["role"] == "assistant"

    def with_reply(self, text: str) -> "Conversation":
        """Returns a copy with `text` appended to the partial reply, or as a new reply."""
        messages = list(self.messages)
        if self.has_partial_reply:
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + text}
        else:
            messages.append({"role": "assistant", "content": text})
        return self._replace(messages=messages)


def read_conversation(record: Record) -> Conversation:
    """Reads a record for supervised fine-tuning.

    Args:
        record: A record in one of the layouts of `_LAYOUTS`, or with chat markup in `text`.

    Raises:
        RecordError: If the record has no such layout, or a field is invalid.
    """
    if not isinstance(record.value, dict):
        actual = "plain text" if isinstance(record.value, Iterator) else repr(record.value)[:60]
        raise record.make_error(
            f"expected a record with {_LAYOUTS}, but found {actual}. "
            "Plain text takes objective=pretrain."
        )
    with record.locate_errors():
        fields = open_fields(record)
        conversation = _build_conversation(fields, _read_conversation_turns(fields))
    fields.record_unused()
    return conversation


def _read_conversation_turns(fields: Fields) -> list[Turn]:
    turns = read_chat_turns(fields)
    reply_names = [name for name in REPLY_FIELDS if name in fields.names]
    reply_name = next(iter(fields.list_populated(*reply_names) or reply_names), None)
    if turns:
        if reply_name in fields.values and turns[-1].role != "assistant":
            return mark_untrainable(turns) + consume_turns(fields, reply_name, "assistant")
        return turns
    has_question = fields.names & {*QUESTION_FIELDS, *CONTEXT_FIELDS}
    if reply_name and (has_question or to_messages(fields.values.get(reply_name), reply_name)):
        question = mark_untrainable(read_question_turns(fields))
        return join_turns(question, consume_turns(fields, reply_name, "assistant"))
    if MARKUP.match(str(fields.values.get("text"))):
        return consume_turns(fields, "text", "user")
    if fields.names.intersection(CHAT_FIELDS):
        return []
    if "rejected" in fields.names:
        hint = "Preference pairs take objective=dpo or reward."
    else:
        hint = "Name them, as in data.fields.prompt=FIELD data.fields.completion=FIELD."
    raise fields.record.make_missing_error(f"a record for fine-tuning needs {_LAYOUTS}", hint)


def read_prompt(record: Record, unused_heading: str = UNUSED_FIELDS) -> Conversation:
    """Reads the prompt of a record.

    Args:
        record: The record to read.
        unused_heading: The heading of the diagnostic that lists unused fields.

    Returns:
        The prompt. The final replies of a chat field are removed, but a reply at the end of
        `prompt` stays, for the model to continue.
    """
    with record.locate_errors():
        fields = open_fields(record)
        if not fields.names & PROMPT_FIELDS:
            raise record.make_missing_error(
                "a record needs prompt, question, problem, instruction or messages",
                "Name the one that holds the prompt with data.fields.prompt=FIELD.",
            )
        prompt = _build_conversation(fields, get_prompt_turns(fields))
    fields.record_unused(unused_heading)
    return prompt._replace(trained_indices=[])


def read_pair(record: Record) -> tuple[Conversation, Conversation]:
    """Reads a preference pair.

    Returns:
        The chosen and the rejected conversation. Only the replies from the first differing
        message onward are trained on.
    """
    with record.locate_errors():
        fields = open_fields(record)
        names = _find_pair_fields(fields)
        if names is None:
            raise record.make_missing_error(
                "a preference needs chosen and rejected, or preferred_output and "
                "non_preferred_output",
                "Name them with data.fields.chosen=FIELD data.fields.rejected=FIELD.",
            )
        prompt = get_prompt_turns(fields)
        replies = [consume_turns(fields, name, "assistant") for name in names]
        are_single_replies = all(
            len(turns) == 1 and turns[0].role == "assistant" for turns in replies
        )
        # An empty prompt field is a missing value. It does not imply a prompt within the replies.
        if are_single_replies and not fields.names & PROMPT_FIELDS:
            replies = _split_implicit_prompt([turns[0].content for turns in replies])
        chosen = _build_conversation(fields, join_turns(prompt, replies[0]))
        rejected = _build_conversation(fields, join_turns(prompt, replies[1]))
    fields.record_unused()
    prefix_length = 0
    for chosen_message, rejected_message in zip(chosen.messages, rejected.messages, strict=False):
        if chosen_message != rejected_message:
            break
        prefix_length += 1
    return _exclude_prefix(chosen, prefix_length), _exclude_prefix(rejected, prefix_length)


def read_chosen(record: Record) -> Conversation:
    return read_pair(record)[0]


def read_unpaired_preference(record: Record) -> list[tuple[Conversation, bool]]:
    """Reads a record for KTO.

    Returns:
        `(conversation, is_desirable)` tuples: one for a labeled record, two for a preference
        pair. Only the last reply of each conversation is trained on.
    """
    fields = open_fields(record)
    if _find_pair_fields(fields):
        chosen, rejected = read_pair(record)
        examples = [(chosen, True), (rejected, False)]
    else:
        labels = {
            parse_bool(fields.values[name]) for name in fields.list_populated("label", "kto_tag")
        }
        if labels not in ({True}, {False}):
            raise record.make_missing_error(
                "a record for KTO needs a label that is true or false, or 1 or 0",
                "Name the field that holds it with data.fields.label=FIELD.",
            )
        examples = [(read_conversation(record), labels == {True})]
    return [
        (conversation._replace(trained_indices=conversation.trained_indices[-1:]), is_desirable)
        for conversation, is_desirable in examples
    ]


def read_message_texts(
    file: File,
    options: DataConfig,
    skipped: Counter[str],
    read: Callable[[Record], Conversation] = read_conversation,
) -> Iterator[list[str] | TokenizedRecord]:
    """Yields the tools and messages of each record as a document, for a tokenizer's sample."""
    for record in read_records(file, options, skipped):
        if has_token_ids(record, MESSAGE_TEXT_FIELDS):
            yield TokenizedRecord(record)
            continue
        conversation = read(record)
        values = [conversation.tools]
        for message in conversation.messages:
            # "thinking" duplicates "reasoning_content".
            values += [value for key, value in message.items() if key != "thinking"]
        texts = [
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for value in values
            if value
        ]
        yield ["\n".join(texts).encode(errors="ignore").decode()]


def _find_pair_fields(fields: Fields) -> tuple[str, str] | None:
    return next((names for names in PAIR_FIELDS if fields.names.issuperset(names)), None)


def _exclude_prefix(conversation: Conversation, prefix_length: int) -> Conversation:
    indices = [index for index in conversation.trained_indices if index >= prefix_length]
    return conversation._replace(trained_indices=indices)


def _build_conversation(fields: Fields, turns: list[Turn]) -> Conversation:
    """Combines `turns` with the record's other prompt fields, tools and template arguments."""
    turns = add_prompt_fields(fields, turns)
    if any(turn.role != "tool" and MARKUP.match(turn.content) for turn in turns):
        raise UserError(
            "a message is itself in chat markup, and would be wrapped twice. "
            "Remove the markers from it."
        )
    tools = None
    if tool_names := fields.list_populated(*_TOOL_FIELDS):
        entries = parse_field(fields.consume(tool_names[0]), tool_names[0], list)
        tools = [to_function_entry(entry, "tools") for entry in entries] or None
    return Conversation(
        messages=[turn.message for turn in turns],
        trained_indices=[
            index for index, turn in enumerate(turns) if turn.trainable and turn.role == "assistant"
        ],
        tools=tools,
        arguments=parse_field(fields.consume("chat_template_kwargs"), "chat_template_kwargs", dict),
    )


def _split_implicit_prompt(texts: list[str]) -> list[list[Turn]]:
    """Parses Human/Assistant transcripts, or else takes the common leading words as the prompt."""
    if all(text.lstrip().startswith("Human:") for text in texts):
        return [_parse_transcript(text) for text in texts]
    common_prefix = os.path.commonprefix(texts)  # noqa: RUF071 (these are texts, not paths)
    complete_words = re.match(r".*\S(?=\s)", common_prefix, re.DOTALL)
    prompt = complete_words[0] if complete_words else common_prefix
    question = Turn({"role": "user", "content": prompt})
    return [
        [question, Turn({"role": "assistant", "content": text[len(prompt) :]})] for text in texts
    ]


def _parse_transcript(text: str) -> list[Turn]:
    parts = _SPEAKER_PREFIX.split("\n\n" + text.lstrip())
    pairs = zip(parts[1::2], parts[2::2], strict=True)
    return read_turns([{"role": role, "content": content} for role, content in pairs])
