"""Parses the tool calls and the reasoning in a reply.

The syntax of a call is inferred from the chat template, by rendering calls made of sentinels.
"""

import json
import os
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jaxllm.errors import UserError
from jaxllm.text.chat.conversations import Conversation
from jaxllm.text.chat.messages import Message
from jaxllm.text.chat.transcripts import ChatTemplate

_PROBE_NAME = "Zyx0q"
_PROBE_ID = "Zyx1qZyx1"
_PROBE_KEYS = ("Zyx2q", "Zyx3q")
_PROBE_VALUES = ("Zyx4q", "Zyx5q")
_PROBE_ARGUMENTS = dict(zip(_PROBE_KEYS, _PROBE_VALUES, strict=True))
_PROBE_CALL = {
    "type": "function",
    "id": _PROBE_ID,
    "function": {"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS},
}
_PROBE_PROPERTIES = {key: {"type": "string", "description": "a"} for key in _PROBE_KEYS}
_PROBE_SCHEMA = {
    "name": _PROBE_NAME,
    "description": "a",
    "parameters": {"type": "object", "properties": _PROBE_PROPERTIES},
}
_PROBE_QUESTION = {"role": "user", "content": "Hi"}
_JSON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class _CallSyntax(NamedTuple):
    """Patterns for the way in which a template writes tool calls.

    Attributes:
        first_call: Matches from the start of the calls to the first call's arguments.
        next_call: Matches from the end of one call's arguments to the next call's arguments.
        suffix: Matches the text after the last call's arguments.
        argument: Matches one argument, or is None if the arguments are one JSON object.
    """

    first_call: re.Pattern[str]
    next_call: re.Pattern[str]
    suffix: re.Pattern[str]
    argument: re.Pattern[str] | None


class ToolCallParser:
    def __init__(self, chat: ChatTemplate) -> None:
        self._chat = chat

    def parse(self, text: str, tools: Sequence[dict[str, Any]] = ()) -> Message:
        """Parses a generated reply.

        Args:
            text: The reply, with its special tokens except the stop token.
            tools: The tool schemas, which give the types of arguments that are not JSON.

        Returns:
            An assistant message, with `reasoning_content` and `tool_calls` if the reply has them.
            If any call is malformed, all calls remain in `content`.
        """
        message: Message = {"role": "assistant", "content": text}
        if "</think>" in text or text.lstrip().startswith("<think>"):
            reasoning, _, text = text.partition("</think>")
            reasoning = reasoning.strip().removeprefix("<think>").strip()
            text = text.lstrip()
            message["content"] = text
            if reasoning:
                message["reasoning_content"] = reasoning

        syntax = self._syntax
        match = syntax.first_call.search(text) if syntax else None
        if not (syntax and match):
            return message
        start = match.start()
        calls: list[dict[str, Any]] = []
        while match:
            if syntax.argument:
                arguments, end = _parse_keyed_arguments(text, match, syntax.argument, tools)
            elif result := _parse_json_arguments(text, match.end()):
                arguments, end = result
            else:
                return message
            function = {"name": match["name"], "arguments": arguments}
            calls.append({"type": "function", "id": f"call{len(calls):05}", "function": function})
            match = syntax.next_call.match(text, end)
        suffix = syntax.suffix.match(text, end)
        if not suffix:
            return message
        content = (text[:start] + text[suffix.end() :]).strip()
        return message | {"content": content, "tool_calls": calls}

    def encode_tool_results(
        self, prompt: Conversation, reply: Message, results: Sequence[Message]
    ) -> list[int]:
        """Encodes tool results as the template renders them.

        Args:
            prompt: The conversation that gives the tools and the template arguments.
            reply: The assistant message with the tool calls.
            results: One tool message per call.

        Returns:
            The token ids after the end marker of `reply`, through the next generation prompt.
        """
        sentinel = uuid.uuid4().hex
        markers = self._chat.markers
        calls = [
            call | {"function": call["function"] | {"arguments": {"a": sentinel}}}
            for call in reply["tool_calls"]
        ]
        messages: list[Message] = [
            _PROBE_QUESTION,
            {"role": "assistant", "content": "", "tool_calls": calls},
            *results,
        ]
        conversation = self._chat.mask_special_tokens(prompt._replace(messages=messages))
        rendered_reply = self._chat.render_turn(conversation, 1).reply
        end_marker = list(markers.find(rendered_reply))[-1][0]
        rendered = self._chat.render(conversation, len(messages), add_generation_prompt=True)
        after_calls = rendered.rpartition(sentinel)[2]
        after_reply = after_calls.partition(end_marker)[2]
        (tokens,) = markers.encode([(end_marker + after_reply, [])])
        return tokens.ids[1:].tolist()

    def validate_template(self) -> None:
        if not self._syntax:
            raise UserError(
                "The model's chat template writes no tool calls that can be parsed. Choose a model "
                "that was trained with tools, or fine-tune this one with data.chat_template=chatml."
            )

    @cached_property
    def _syntax(self) -> _CallSyntax | None:
        """The template's syntax for tool calls, or None if it has none that can be parsed."""
        argument_pattern = None
        try:
            prefix, name, after_name = self._render_probe_calls(1).partition(_PROBE_NAME)
            json_pattern = r"\{\s*" + _build_lenient_pattern(json.dumps(_PROBE_ARGUMENTS)[1:])
            if json_arguments := re.search(json_pattern, after_name):
                start, end = json_arguments.span()
            else:
                start, end, argument_pattern = _infer_keyed_syntax(after_name)
        except (UserError, ValueError):
            return None
        if not (prefix.strip() and name):
            return None
        suffix = after_name[end:]
        separator = suffix + prefix
        with suppress(UserError, IndexError):  # some templates accept only one call
            after_last_value = self._render_probe_calls(2).split(_PROBE_VALUES[1])[1]
            last_value_end = after_name.index(_PROBE_VALUES[1]) + len(_PROBE_VALUES[1])
            separator = after_last_value[end - last_value_end :]
        separator = separator.partition(_PROBE_NAME)[0]
        name_pattern = r"(?P<name>[\w.-]+)\s*" + _build_lenient_pattern(after_name[:start])
        return _CallSyntax(
            first_call=re.compile(r"\s*" + _build_lenient_pattern(prefix) + name_pattern),
            next_call=re.compile(r"\s*" + _build_lenient_pattern(separator) + name_pattern),
            suffix=re.compile(r"\s*" + _build_lenient_pattern(suffix)),
            argument=argument_pattern,
        )

    def _render_probe_calls(self, call_count: int) -> str:
        """Renders a reply with `call_count` calls, without its reasoning block and end marker."""
        tools = [{"type": "function", "function": _PROBE_SCHEMA}]
        message = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL] * call_count}
        conversation = Conversation([_PROBE_QUESTION, message], [], tools, {})
        reply = self._chat.render_turn(conversation, 1).reply
        end_marker = list(self._chat.markers.find(reply))[-1]
        return reply[: end_marker.start()].rpartition("</think>")[2]


def _parse_json_arguments(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    """Returns the JSON object at `start` and its end position, or None if it is invalid."""
    try:
        arguments, end = json.JSONDecoder().raw_decode(text, start)
        json.dumps(arguments, ensure_ascii=False).encode()  # raises for an unpaired surrogate
    except (ValueError, RecursionError):
        return None
    return (arguments, end) if isinstance(arguments, dict) else None


def _parse_keyed_arguments(
    text: str, call: re.Match[str], pattern: re.Pattern[str], tools: Sequence[dict[str, Any]]
) -> tuple[dict[str, Any], int]:
    """Returns the individually written arguments after `call`, and their end position."""
    schemas = (tool["function"] for tool in tools if tool["function"]["name"] == call["name"])
    schema: dict[str, Any] = next(schemas, {})
    properties = schema.get("parameters", {}).get("properties", {})
    arguments = {}
    end = call.end()
    while match := pattern.match(text, end):
        arguments[match["key"]] = _parse_value(match["value"], properties.get(match["key"], {}))
        end = match.end()
    return arguments, end


def _parse_value(text: str, schema: dict[str, Any]) -> Any:
    """Converts an argument to the type in its schema, which alone distinguishes 7 from "7"."""
    allowed_types = str([option.get("type") for option in (schema, *schema.get("anyOf", ()))])
    with suppress(ValueError, RecursionError):
        value = json.loads(_JSON_CONSTANTS.get(text, text))  # some templates write Python constants
        if "string" not in allowed_types or (value is None and "null" in allowed_types):
            return value
    return text


def _infer_keyed_syntax(text: str) -> tuple[int, int, re.Pattern[str]]:
    """Analyzes probe arguments that are written like `<key=a>1</key><key=b>2</key>`.

    Returns:
        The start and end positions of the arguments, and a pattern that matches one argument.

    Raises:
        ValueError: If `text` does not have such arguments.
    """
    first_key, second_key = map(text.index, _PROBE_KEYS)
    first_value, second_value = map(text.index, _PROBE_VALUES)
    infix = text[first_key + len(_PROBE_KEYS[0]) : first_value]
    separator = text[first_value + len(_PROBE_VALUES[0]) : second_key]
    # An argument's prefix is the longest common suffix of the texts before the two keys.
    prefix = os.path.commonprefix([text[:first_key][::-1], separator[::-1]])[::-1]  # noqa: RUF071
    prefix = prefix[max(prefix.rfind("<"), 0) :]
    suffix = separator.removesuffix(prefix).rstrip()
    if not (prefix.strip() and suffix):
        raise ValueError("the arguments have no delimiters")
    pattern = (
        rf"\s*{_build_lenient_pattern(prefix)}(?P<key>[\w.-]+){re.escape(infix)}"
        rf"(?P<value>.*?){re.escape(suffix)}"
    )
    start = first_key - len(prefix)
    end = second_value + len(_PROBE_VALUES[1]) + len(suffix)
    return start, end, re.compile(pattern, re.DOTALL)


def _build_lenient_pattern(text: str) -> str:
    """Returns a pattern for `text` with any whitespace between its tokens, and any call id."""
    return "".join(
        (r"[\w-]*" if token == _PROBE_ID else re.escape(token)) + r"\s*"
        for token in re.findall(r"\w+|\S", text)
    )
