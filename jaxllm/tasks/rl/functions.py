"""Resolves the user's reward and tool functions, which a config only names."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from jaxllm.config import Config
from jaxllm.errors import UserError
from jaxllm.text.chat.tools import get_tool_schema, import_function
from jaxllm.train.components import Functions

_OBJECT_PREFIX = "<python>:"  # replaces the module name of a function that was passed as an object


def add_functions_to_config(
    config: Config, settings_key: str | None, rewards: Sequence[Any], tools: Sequence[Any]
) -> tuple[Config, Functions]:
    """Names the functions that were passed to `Trainer` in the objective's settings.

    Args:
        config: The user's settings.
        settings_key: The objective's section of `config`, if it has one.
        rewards: Reward functions.
        tools: Functions that the model may call.

    Returns:
        The config, which also holds each tool's JSON schema for the prompts, and the functions
        by their names in it.
    """
    section = getattr(config, settings_key) if settings_key else None
    functions: Functions = {}
    changes = {}
    for key, new_functions in (("rewards", rewards), ("tools", tools)):
        if new_functions and not hasattr(section, key):
            raise UserError(
                f"objective={config.objective} takes no {key}. "
                "Set objective=grpo, or leave them out."
            )
        if not (isinstance(new_functions, list | tuple) and all(map(callable, new_functions))):
            raise UserError(f"{key} must be a list of functions.")
        entries = [entry.model_dump() for entry in getattr(section, key, ())]
        for function in new_functions:
            name = _choose_function_name(function, functions)
            functions[name] = function
            if not any(entry["function"] == name for entry in entries):
                entries.append({"function": name})
        if key == "tools":
            for entry in entries:
                tool = resolve_function(entry["function"], "tool", functions)
                entry["json_schema"] = json.dumps(get_tool_schema(tool))
        if new_functions or (entries and key == "tools"):
            changes[f"{settings_key}.{key}"] = entries
    return config.replace(changes) if changes else config, functions


def _choose_function_name(function: Callable[..., Any], functions: Functions) -> str:
    name = _OBJECT_PREFIX + getattr(function, "__name__", type(function).__name__).strip("<>")
    return f"{name}_{len(functions) + 1}" if name in functions else name


def resolve_function(name: str, kind: str, functions: Functions) -> Callable[..., Any]:
    """Looks `name` up in `functions`, or imports it. `kind` is "reward" or "tool"."""
    if name in functions:
        return functions[name]
    if name.startswith(_OBJECT_PREFIX):
        raise UserError(
            f"The {kind} {name.removeprefix(_OBJECT_PREFIX)} came from a program. "
            f"Pass it in Trainer({kind}s=)."
        )
    return import_function(name, kind)


def check_functions_are_requested(config: Config, user_config: Config, settings_key: str) -> None:
    """Rejects a function that only a checkpoint names, since importing it would run its code."""
    for kind in ("reward", "tool"):
        requested_entries = getattr(getattr(user_config, settings_key), f"{kind}s", ())
        requested_names = {entry.function for entry in requested_entries}
        for entry in getattr(getattr(config, settings_key), f"{kind}s", ()):
            if entry.function and entry.function not in requested_names:
                raise UserError(
                    f"The checkpoint names the {kind} {entry.function}, but code that only a "
                    f"checkpoint names is never run. Set objective={config.objective} and "
                    f"{settings_key}.{kind}s yourself."
                )
