"""Exposes the user's Python functions as tools: derives their schemas and dispatches calls.

A model's output is only ever validated as data, never evaluated.
"""

import functools
import inspect
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pydantic

from jaxllm.errors import UserError
from jaxllm.text.chat.messages import Message, to_function_entry
from jaxllm.text.records.fields import parse_field

Tool = Callable[..., Any] | dict[str, Any]  # a function or its JSON schema
TOOL_ERROR_PREFIX = "Error: "  # starts the result of a failed call


def import_function(name: str, kind: str) -> Callable[..., Any]:
    """Imports a function, also from the current directory.

    Args:
        name: `module:function`.
        kind: What the function is for, such as "tool", for error messages.
    """
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:  # the user's module may raise anything
        raise UserError(
            f"Cannot import the {kind} {name}: {type(error).__name__}: {error}. "
            "Put its module in the current directory or on PYTHONPATH, and name it without .py."
        ) from None
    if not callable(function):
        raise UserError(f"The {kind} {name} is not a function.")
    return function


def open_tools(source: str) -> list[Tool]:
    """Loads tools from `module:function` or from a JSON file of schemas."""
    if re.fullmatch(r"[\w.]+:[\w.]+", source):
        return [import_function(source, "tool")]
    try:
        schemas = parse_field(Path(source).read_text(encoding="utf-8-sig"), source, (list, dict))
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot read the tools in {source}: {error}. Give a JSON file or module:function."
        ) from None
    if isinstance(schemas, dict):
        schemas = [schemas]
    return [get_tool_schema(schema) for schema in schemas]


def get_tool_schema(tool: Tool) -> dict[str, Any]:
    """Returns the JSON schema of a tool, in OpenAI's format.

    Args:
        tool: A schema, or a function with type annotations and a Google-style docstring.

    Raises:
        UserError: If the function is a lambda or async, or its parameters have no JSON types.
    """
    if not callable(tool):
        return to_function_entry(tool, "tools")
    try:
        name = tool.__name__
        parameters = _build_adapter(tool).json_schema()
        properties = parameters["properties"]
    except (AttributeError, KeyError, NameError, pydantic.PydanticUserError):
        raise UserError(
            f"The tool {tool!r} must be a function whose arguments have names and JSON types."
        ) from None
    if not name.isidentifier() or inspect.iscoroutinefunction(tool):
        raise UserError(f"The tool {name} is a lambda or async. Define it with a plain def.")

    docstring = inspect.getdoc(tool) or ""
    summary, *parts = re.split(r"^(Args|Returns|Raises):\n", docstring, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    for key, schema in properties.items():
        schema.pop("title", None)
        entry_pattern = rf"^( +){key}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)"
        entry = re.search(entry_pattern, sections.get("Args", ""), re.MULTILINE)
        if entry:
            schema["description"] = " ".join(entry[2].split())
    parameters.pop("additionalProperties", None)
    function = {
        "name": name,
        "description": summary.strip(),
        "parameters": {"type": "object"} | parameters,
    }
    return {"type": "function", "function": function}


def _build_adapter(function: Any) -> pydantic.TypeAdapter[Any]:
    if not inspect.ismethod(function):
        return pydantic.TypeAdapter(function)

    # pydantic resolves quoted annotations in the right module only for a plain function.
    @functools.wraps(function)
    def call_method(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return _build_adapter(call_method)


class ToolRegistry:
    """Calls functions by name, with validated arguments."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self._adapters = {function.__name__: _build_adapter(function) for function in functions}
        if len(self._adapters) < len(functions):
            raise UserError("Two tools have the same name. Rename one.")

    def __contains__(self, name: str) -> bool:
        return name in self._adapters

    def run_calls(self, replies: Sequence[Message]) -> list[list[Message]]:
        """Runs the tool calls of assistant messages.

        Returns:
            For each reply, one tool message per call, with its result or its error.
        """
        return [
            [make_tool_message(call, self._run(**call["function"])) for call in reply["tool_calls"]]
            for reply in replies
        ]

    def _run(self, name: str, arguments: dict[str, Any]) -> str:
        if name not in self:
            return f"{TOOL_ERROR_PREFIX}there is no tool named {name[:60]}."
        try:
            result = self._adapters[name].validate_python(arguments)  # also calls the function
            text = (
                result
                if isinstance(result, str)
                else json.dumps(result, ensure_ascii=False, default=str)
            )
        except pydantic.ValidationError as error:
            problems = [
                f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()
            ]
            text = TOOL_ERROR_PREFIX + "; ".join(problems)
        except Exception as error:  # the user's function may raise anything
            text = f"{TOOL_ERROR_PREFIX}{type(error).__name__}: {error}"
        return text.encode(errors="replace").decode()


def make_tool_message(call: dict[str, Any], text: str) -> Message:
    return {
        "role": "tool",
        "name": call["function"]["name"],
        "tool_call_id": call["id"],
        "content": text,
    }
