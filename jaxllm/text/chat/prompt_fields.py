"""Assembles a prompt from a record's fields, in the same way for every layout and objective."""

import re
from typing import Any

from jaxllm.errors import UserError
from jaxllm.text.chat.messages import (
    MARKUP,
    Turn,
    read_field_turns,
    read_turns,
    to_messages,
    to_text,
)
from jaxllm.text.records.fields import UNUSED_FIELDS, Fields, Record, parse_field

CHAT_FIELDS = ("messages", "conversations", "conversation")
QUESTION_FIELDS = ("instruction", "prompt", "question", "problem")
# These are appended to the question. Without a question, the first of them is the question.
CONTEXT_FIELDS = ("input", "context", "passage", "text_pair", "contexts", "passages", "documents")
PROMPT_FIELDS = {*CHAT_FIELDS, *QUESTION_FIELDS, *CONTEXT_FIELDS}
_COMPOUND_SYSTEM_FIELDS = ("system_prompt", "system_message", "system_instruction", "sys_prompt")
SYSTEM_FIELDS = (
    "system",
    *_COMPOUND_SYSTEM_FIELDS,
    *(
        name.replace("_", separator)
        for name in _COMPOUND_SYSTEM_FIELDS
        for separator in ("", " ", "-")
    ),
    "instructions",
    "preamble",
)
HISTORY_FIELDS = ("history", "chat_history")
CHOICE_FIELDS = ("choices", "options")
FROM_MARKUP = "Chat markup, read as messages,"  # the heading of a diagnostic
_MAX_COINCIDENTAL_LENGTH = 40  # characters


def open_fields(record: Record) -> Fields:
    """Returns a record's fields, with `query` renamed and OpenAI's nested `input` flattened."""
    fields = Fields(record)
    # Next to a question, `query` is SQL and not the prompt.
    if "query" in fields.names and not fields.names & {*CHAT_FIELDS, *QUESTION_FIELDS, "input"}:
        fields.values = {
            "prompt" if name == "query" else name: value for name, value in fields.values.items()
        }
        fields.names.add("prompt")
    nested = fields.values.get("input")
    if isinstance(nested, str) and re.match(r"""\{\s*["']messages["']""", nested):
        nested = parse_field(nested, "input", dict)
    if isinstance(nested, dict) and "messages" in nested:
        del fields.values["input"]
        fields.values |= nested
    return fields


def consume_turns(fields: Fields, name: str, role: str) -> list[Turn]:
    """Reads the field `name` as messages, or else as the content of one message from `role`."""
    value = fields.consume(name)
    if isinstance(value, str) and MARKUP.match(value):
        fields.record.record_diagnostic(FROM_MARKUP, name)
    return read_field_turns(value, name, role)


def read_chat_turns(fields: Fields) -> list[Turn]:
    names = fields.list_populated(*CHAT_FIELDS)
    if not names:
        return []
    value = fields.consume(names[0])
    if isinstance(value, str) and MARKUP.match(value):
        return consume_turns(fields, names[0], "user")
    return read_turns(parse_field(value, names[0], list))


def mark_untrainable(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(trainable=False) for turn in turns]


def read_question_turns(fields: Fields) -> list[Turn]:
    """Joins the question fields, omitting any text that `prompt` already contains."""
    names = fields.list_populated(*QUESTION_FIELDS) or fields.list_populated(*CONTEXT_FIELDS)[:1]
    turns_by_name = {name: consume_turns(fields, name, "user") for name in names}
    for name, turns in turns_by_name.items():
        if to_messages(fields.consume(name), name):
            other_texts = [
                other_turns[0].content
                for other_name, other_turns in turns_by_name.items()
                if other_name != name
            ]
            return _append_to_question(turns, other_texts)

    texts = {name: turns[0].content for name, turns in turns_by_name.items()}
    # Alpaca's separate fields take precedence over a `prompt` that was rendered from them.
    is_alpaca = "instruction" in texts and fields.names & {"output", "response"}
    if is_alpaca and "prompt" in texts and texts["instruction"] in texts["prompt"]:
        del texts["prompt"]
    prompt = texts.get("prompt", "")
    parts = [text for name, text in texts.items() if name == "prompt" or text not in prompt]
    if not parts:
        return []
    return [Turn({"role": "user", "content": "\n\n".join(dict.fromkeys(parts))})]


def get_prompt_turns(fields: Fields) -> list[Turn]:
    """Returns the turns that precede the reply.

    A record may have both a question and a chat. UltraFeedback's `messages`, for example, repeats
    the question and appends the chosen reply.
    """
    chat = read_chat_turns(fields)
    while chat and chat[-1].role == "assistant":
        chat.pop()
    if chat and not fields.list_populated(*QUESTION_FIELDS):
        return chat
    question = read_question_turns(fields)
    if chat and len(question) == 1 and question[0].content.strip() in chat[-1].content:
        return chat
    if any(turn.role != "system" for turn in chat):
        fields.record.record_diagnostic(UNUSED_FIELDS, fields.list_populated(*CHAT_FIELDS)[0])
    return join_turns(_get_leading_system_turns(chat), question)


def join_turns(prompt: list[Turn], continuation: list[Turn]) -> list[Turn]:
    """Concatenates a prompt and its continuation.

    Args:
        prompt: The turns of the prompt.
        continuation: The following turns. If they start with a system or user turn, they are a
            complete conversation that repeats the prompt, and replace it.

    Raises:
        UserError: If such a conversation asks a different question than `prompt`.
    """
    if not continuation or continuation[0].role not in ("system", "user"):
        return prompt + continuation
    questions = _list_normalized_questions(prompt)
    repetitions = _list_normalized_questions(continuation)
    has_match = any(
        question in repetition or repetition in question
        for question in questions
        for repetition in repetitions
    )
    if questions and repetitions and not has_match:
        raise UserError(
            "the reply is a conversation that starts with another question than the prompt. "
            "To train on that conversation alone, omit the prompt, as in data.fields.prompt=null."
        )
    if continuation[0].role == "system":
        return list(continuation)
    return _get_leading_system_turns(prompt) + continuation


def add_prompt_fields(fields: Fields, turns: list[Turn]) -> list[Turn]:
    """Merges the history, context, answer choices and system prompt of a record into its turns."""
    history = _read_history(fields)
    question_names = fields.list_populated(*QUESTION_FIELDS, *CHAT_FIELDS)
    context_names = fields.list_populated(*CONTEXT_FIELDS)
    if not question_names:
        context_names = context_names[1:]  # the first one is the question
    context_texts: list[str] = []
    for name in context_names:
        value = fields.consume(name)
        if messages := to_messages(value, name):
            existing_messages = [turn.message for turn in turns]
            context_turns = mark_untrainable(read_turns(messages))
            history += [turn for turn in context_turns if turn.message not in existing_messages]
        elif _is_string_list(value):
            context_texts += value
        else:
            context_texts.append(to_text(value, name, structured=True))
    turns = _append_to_question(
        turns, context_texts, allow_duplicates=question_names == ["instruction"]
    )
    turns = _add_choices(fields, turns)
    system_turns = _get_leading_system_turns(turns)
    turns = system_turns + history + turns[len(system_turns) :]
    return _add_system_prompts(fields, turns)


def _get_leading_system_turns(turns: list[Turn]) -> list[Turn]:
    return turns[:1] if turns and turns[0].role == "system" else []


def _list_normalized_questions(turns: list[Turn]) -> list[str]:
    return ["".join(turn.content.split()) for turn in turns if turn.role == "user"]


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _contains_text(content: str, text: str) -> bool:
    """A short text may occur by chance, so it must fill a line or follow a label."""
    if text not in content:
        return False
    if len(text) > _MAX_COINCIDENTAL_LENGTH:
        return True
    return bool(re.search(rf"(^|: ){re.escape(text)}$", content, re.MULTILINE))


def _append_to_question(
    turns: list[Turn], texts: list[str], allow_duplicates: bool = False
) -> list[Turn]:
    """Appends texts to the first user turn, which is created if there is none.

    Args:
        turns: The turns, which are not modified.
        texts: The texts to append.
        allow_duplicates: Whether to append a text that a system or user turn already contains.
    """
    new_texts = [text for text in texts if text]
    if new_texts and not allow_duplicates:
        contents = [turn.content for turn in turns if turn.role in ("system", "user")]
        new_texts = [
            text
            for text in new_texts
            if not any(_contains_text(content, text) for content in contents)
        ]
    if not new_texts:
        return turns
    turns = list(turns)
    index = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
    if index is None:
        index = len(_get_leading_system_turns(turns))
        turns.insert(index, Turn({"role": "user", "content": ""}))
    question = turns[index]
    content = "\n\n".join(filter(None, [question.content, *new_texts]))
    turns[index] = question._replace(message=question.message | {"content": content})
    return turns


def _add_choices(fields: Fields, turns: list[Turn]) -> list[Turn]:
    for name in fields.list_populated(*CHOICE_FIELDS):
        if not _is_string_list(fields.values[name]):
            continue
        choices = fields.consume(name)
        questions = "".join(turn.content for turn in turns if turn.role == "user")
        if not all(choice in questions for choice in choices):
            turns = _append_to_question(turns, ["\n".join(choices)])
    return turns


def _add_system_prompts(fields: Fields, turns: list[Turn]) -> list[Turn]:
    for name in reversed(fields.list_populated(*SYSTEM_FIELDS)):
        system_turns = read_field_turns(fields.consume(name), name, "system")
        if any(turn.role != "system" for turn in system_turns):
            raise UserError(f"{name} holds a message of another role. Move it to the prompt.")
        text = "\n\n".join(turn.content for turn in system_turns)
        if not text:
            continue
        if not _get_leading_system_turns(turns):
            turns = [Turn({"role": "system", "content": text}), *turns]
        elif not _contains_text(turns[0].content, text):
            content = f"{text}\n\n{turns[0].content}" if turns[0].content else text
            turns = [Turn(turns[0].message | {"content": content}), *turns[1:]]
    return turns


def _read_history(fields: Fields) -> list[Turn]:
    """Alpaca's history pairs are trainable, as in LLaMA-Factory. History messages are not."""
    names = fields.list_populated(*HISTORY_FIELDS)
    name = names[0] if names else "history"
    history = parse_field(fields.consume(name), name, list)
    if to_messages(history, "history"):
        return mark_untrainable(read_turns(history))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(
            f"{name} must be a list of [question, reply] pairs. "
            f"To ignore it, set data.fields.{name}=null."
        )
    messages = []
    for question, reply in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": reply})
    return read_turns(messages)
