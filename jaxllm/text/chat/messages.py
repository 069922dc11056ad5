"""Converts field values to the messages that chat templates take, and rejects unknown content."""

import json
import re
from typing import Any, NamedTuple

from jaxllm.errors import UserError
from jaxllm.text.records.fields import REPLY_FLAGS, is_missing, parse_bool, parse_field

Message = dict[str, Any]
MAX_MESSAGES = 2000

_ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_BY_ALIAS = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases}

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_METADATA_KEYS = {
    "id",
    "index",
    "timestamp",
    "created_at",
    "annotations",
    "cache_control",
    "signature",
}
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call"}
_KNOWN_KEYS = {"role", "from", "name", "tool_call_id"}.union(
    _CONTENT_KEYS, _REASONING_KEYS, REPLY_FLAGS, _METADATA_KEYS
)
_IDENTIFYING_KEY_PAIRS = ({"role", "content"}, {"from", "value"}, {"role", "tool_calls"})

_PYTHON_OBJECT_TYPE = "jaxllm.object"  # replaces a Python object in an in-memory dataset
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_REASONING_PART_TYPES = ("reasoning", "reasoning_text", "thinking")
_PART_TYPES = (
    *_TEXT_PART_TYPES,
    *_REASONING_PART_TYPES,
    "refusal",
    "redacted_thinking",
    "tool_use",
    "tool_result",
    "image",
    "image_url",
    "input_image",
    "audio",
    "input_audio",
    "video",
    "file",
    "input_file",
    "document",
    _PYTHON_OBJECT_TYPE,
)

# The start of a string, such as a table cell, that may be serialized messages or content parts.
_SERIALIZED_OBJECT = re.compile(
    r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|messages|type|text|tool_calls)["']\s*:"""
)
_SERIALIZED_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)\W""")
_OPTIONAL_BOS = r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\|endoftext\|>|<｜begin▁of▁sentence｜>)?\s*"
_ROLE_HEADER = re.compile(
    r"<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n"
    r"|<start_of_turn>(\w+)\n|<\|(system|user|assistant)\|>\n"
)
_END_MARKER = re.compile(
    r"(?:(?:<\|(?:im_end|eot_id|end|endoftext|end_of_text)\|>|<end_of_turn>|<eos>|</s>)\s*){1,2}\Z"
)
# The start of a rendered conversation. The group `supported` matches markup that can be parsed.
MARKUP = re.compile(
    rf"{_OPTIONAL_BOS}(?:(?P<supported>{_ROLE_HEADER.pattern})"
    r"|\[INST\]|<｜User｜>|<\|(?:start|im_start)\|>(?:system|user)|<\|user\|>)"
)


class Turn(NamedTuple):
    """A normalized message, and whether its flags allow training on it."""

    message: Message
    trainable: bool = True

    @property
    def role(self) -> str:
        return self.message["role"]

    @property
    def content(self) -> str:
        return self.message["content"]


def to_messages(value: Any, field: str) -> list[Any] | None:
    """Extracts the messages from a field value.

    Args:
        value: A message, a list of messages, either one serialized, chat markup, or other content.
        field: The field name, for error messages.

    Returns:
        The unnormalized messages, or None if `value` is the content of a single message.
    """
    if isinstance(value, str) and MARKUP.match(value):
        return _parse_markup(value, field)
    if isinstance(value, str) and _SERIALIZED_OBJECT.match(value):
        try:
            value = parse_field(value, field, (list, dict))
        except UserError:
            if _SERIALIZED_MESSAGE_LIST.match(value):
                raise
    if isinstance(value, dict) and value.keys() == {"messages"}:
        value = value["messages"]
    elif isinstance(value, dict):
        # Any object may have a key called "role" or "from", so its value must be a role too.
        has_role = _get_role_alias(value) in _ROLE_BY_ALIAS
        has_content = value.keys() & {*_CONTENT_KEYS, "text", "parts", "message"}
        value = [value] if has_role and has_content else None
    if isinstance(value, list) and any(map(_is_message, value)):
        return value
    return None


def read_field_turns(value: Any, field: str, role: str) -> list[Turn]:
    """Reads a field value as messages, or else as the content of one message from `role`."""
    messages = to_messages(value, field)
    if messages is not None:
        return read_turns(messages)
    if _has_content_parts(value):
        return [_read_turn({"role": role, "content": value})]
    content = to_text(value, field, structured=role == "assistant" or field == "input")
    return [Turn({"role": role, "content": content})]


def read_turns(messages: list[Any]) -> list[Turn]:
    if len(messages) > MAX_MESSAGES:
        raise UserError(f"a conversation has more than {MAX_MESSAGES:,} messages. Split it.")
    return [_read_turn(message) for message in messages]


def to_text(value: Any, field: str, structured: bool = False) -> str:
    """Converts a field value to text.

    Args:
        value: A string, a number, text content parts, or a missing value.
        field: The field name, for error messages.
        structured: Whether to accept an object or a list without strings, such as an extracted
            answer, and convert it to JSON.

    Raises:
        UserError: If `value` has no unambiguous text.
    """
    if is_missing(value):
        return ""
    if isinstance(value, str):
        return value
    if _has_content_parts(value):
        text, reasoning = _join_content_parts(value, field)
        if not reasoning:
            return text
    elif value == [] and not structured:
        return ""
    elif isinstance(value, int | float) or (structured and _is_structured(value)):
        return _to_json(value, field)
    raise UserError(f"{field} must be text, not {repr(value)[:60]}. Store it as one string.")


def strip_end_marker(text: str) -> str:
    marker = _END_MARKER.search(text, max(len(text) - 64, 0))
    return text[: marker.start()] if marker else text


def to_function_entry(entry: Any, field: str) -> dict[str, Any]:
    """Normalizes a tool schema or a tool call to `{"type": "function", "function": {...}}`."""
    entry = parse_field(entry, field, dict)
    if "function" not in entry:
        entry = {"type": "function", "function": entry}
    function = entry["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"an entry of {field} names no function: {repr(function)[:60]}.")
    return entry


def _get_role_alias(message: Message) -> str:
    return str(message.get("role") or message.get("from")).lower()


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    has_role = str(value.get("role")).lower() in _ROLE_BY_ALIAS
    return has_role or any(value.keys() >= keys for keys in _IDENTIFYING_KEY_PAIRS)


def _is_structured(value: Any) -> bool:
    if isinstance(value, list):
        return not any(isinstance(item, str) for item in value)
    return isinstance(value, dict)


def _to_json(value: Any, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise UserError(f"{field} must be text, not {repr(value)[:60]}.") from None


def _read_turn(source: Any) -> Turn:
    """Normalizes a message in OpenAI's or ShareGPT's format."""
    if not isinstance(source, dict) or not source.keys() & {"role", "from"}:
        raise UserError(
            "a message needs role and content (or from and value), but one is "
            f"{repr(source)[:60]}. Name its keys with data.fields.role=KEY and "
            "data.fields.content=KEY."
        )
    alias = _get_role_alias(source)
    if alias not in _ROLE_BY_ALIAS:
        raise UserError(f"{alias[:40]!r} is not a role. Use {', '.join(_ROLE_ALIASES)}.")
    role = _ROLE_BY_ALIAS[alias]
    _reject_unknown_keys(source)
    trainable = _is_trainable(source)

    content = source.get("content")
    if is_missing(content):
        content = source.get("value")
    tool_calls = source.get("tool_calls") or source.get("function_call")
    if alias == "function_call":
        tool_calls = content
        content = None
    reasoning = ""
    if _has_content_parts(content):
        content, reasoning = _join_content_parts(content, "content")
    elif role == "tool" and isinstance(content, list | dict):
        content = _to_json(content, "content")
    is_structured_answer = (
        role == "assistant"
        and isinstance(content, dict)
        and not content.keys() & {"text", "parts", "content"}
    )
    message: Message = {"role": role, "content": to_text(content, "content", is_structured_answer)}

    tool_calls = parse_field(tool_calls, "tool_calls", (list, dict))
    if tool_calls:
        entries = tool_calls if isinstance(tool_calls, list) else [tool_calls]
        message["tool_calls"] = [_read_tool_call(entry) for entry in entries]
    for key in _REASONING_KEYS:
        if source.get(key):
            reasoning = to_text(source[key], key)
            break
    if reasoning:  # each template reads one of these keys
        message["reasoning_content"] = reasoning
        message["thinking"] = reasoning
    for key in ("name", "tool_call_id"):
        if source.get(key):
            message[key] = source[key]
    return Turn(message, trainable)


def _reject_unknown_keys(message: Message) -> None:
    for key, value in message.items():
        if key in _KNOWN_KEYS or is_missing(value) or value == []:
            continue
        name = str(key)[:40]
        if not message.keys() & _CONTENT_KEYS:
            raise UserError(
                f"a message has no content. If {name!r} holds it, set data.fields.content={name}."
            )
        raise UserError(
            f"a message has the unknown key {name!r}. To ignore it, set data.fields.{name}=null. "
            f"If it says whether to train on the message, set data.fields.weight={name}."
        )


def _is_trainable(message: Message) -> bool:
    trainable = True
    for name, value in message.items():
        if name not in REPLY_FLAGS or is_missing(value):
            continue
        flag = parse_bool(value)
        if flag is None:
            raise UserError(f"a message's {name} is 0 or 1, not {repr(value)[:40]}.")
        if flag is REPLY_FLAGS[name]:
            trainable = False
    return trainable


def _has_content_parts(value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    return any(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in parts)


def _join_content_parts(value: Any, field: str) -> tuple[str, str]:
    """Returns the text and the reasoning of one content part or a list of them."""
    texts: list[str] = []
    reasoning_texts: list[str] = []
    parts = value if isinstance(value, list) else [value]
    for part in parts:
        if not (isinstance(part, dict) and "type" in part):
            raise UserError(f"{field} mixes content parts with other values: {repr(value)[:60]}.")
        text_keys = (key for key in ("text", *_REASONING_KEYS) if isinstance(part.get(key), str))
        text_key = next(text_keys, None)
        if text_key is None or part["type"] not in (*_TEXT_PART_TYPES, *_REASONING_PART_TYPES):
            raise UserError(
                f"{field} has a part of type {part['type']!r}, and only text can be trained on."
            )
        for key, item in part.items():
            if key not in ("type", text_key) and key not in _METADATA_KEYS and not is_missing(item):
                raise UserError(
                    f"a part of {field} has the unknown key {str(key)[:40]!r}. Remove it."
                )
        if part["type"] in _TEXT_PART_TYPES:
            texts.append(part[text_key])
        else:
            reasoning_texts.append(part[text_key])
    return "".join(texts), "\n\n".join(reasoning_texts)


def _parse_markup(text: str, field: str) -> list[Message]:
    """Parses the output of a chat template into messages."""
    markup = MARKUP.match(text)
    if not (markup and markup["supported"]):
        raise UserError(
            f"{field} is already in chat markup, and would be wrapped twice. Store it as messages."
        )
    headers = list(_ROLE_HEADER.finditer(text))
    stops = [*(header.start() for header in headers[1:]), len(text)]
    messages = []
    for header, stop in zip(headers, stops, strict=True):
        content = strip_end_marker(text[header.end() : stop])
        messages.append({"role": header[header.lastindex or 0], "content": content})
    if not messages[-1]["content"].strip():  # a final header without text is a generation prompt
        messages.pop()
    return messages


def _read_tool_call(entry: Any) -> dict[str, Any]:
    """Parses a call's arguments: OpenAI stores JSON text, but servers pass templates an object."""
    call = to_function_entry(entry, "tool_calls")
    function = call["function"]
    argument_keys = ("arguments", "parameters", "args", "input")
    arguments = next((function[key] for key in argument_keys if key in function), None)
    unknown_keys = function.keys() - {"name", "id", "type", "arguments", "parameters"}
    if arguments is None and unknown_keys:
        raise UserError(
            f"a tool call has no arguments, but has {min(unknown_keys)[:40]!r}. "
            "Rename that to arguments."
        )
    if f'"{_PYTHON_OBJECT_TYPE}"' in json.dumps(arguments, default=str):
        raise UserError(
            f"the arguments of {function['name'][:40]} hold a Python object. "
            "Convert it to text or a number."
        )
    arguments = parse_field(arguments, "arguments", dict)
    return call | {"function": {"name": function["name"], "arguments": arguments}}
