"""Calls a user's reward function, which may expect strings or TRL's lists of messages."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from jaxllm.data.layouts.prompts import PromptRecord
from jaxllm.text.chat.messages import Message


class RewardInput(NamedTuple):
    prompt: PromptRecord
    completion: str  # with tools, the last reply
    messages: Sequence[Message] = ()  # all messages after the prompt
    ids: Sequence[int] = ()


class RewardFunction:
    """Passes the function the keyword arguments that it declares, each a list over completions.

    Prompts and completions are strings until the function accesses one as a list of messages.
    From then on they are lists of messages.
    """

    def __init__(self, function: Callable[..., Any], expects_messages: bool) -> None:
        self._function = function
        self.expects_messages = expects_messages

    def __call__(self, inputs: Sequence[RewardInput]) -> Any:
        if not self.expects_messages:
            _ProbeCharacter.was_used_as_message = False
            prompts = [_ProbeString(item.prompt.question) for item in inputs]
            completions = [_ProbeString(item.completion) for item in inputs]
            try:
                values = self._call_function(inputs, prompts, completions)
                if not _ProbeCharacter.was_used_as_message:
                    return values
            except Exception:
                if not _ProbeCharacter.was_used_as_message:
                    with suppress(Exception):  # an empty string has no character to probe with
                        self._call_function(inputs[:1], [_ProbeString("a")], [_ProbeString("a")])
                if not _ProbeCharacter.was_used_as_message:
                    raise
            self.expects_messages = True
        prompt_messages = copy.deepcopy([item.prompt.conversation.messages for item in inputs])
        completion_messages = copy.deepcopy([item.messages for item in inputs])
        return self._call_function(inputs, prompt_messages, completion_messages)

    def _call_function(
        self, inputs: Sequence[RewardInput], prompts: list[Any], completions: list[Any]
    ) -> Any:
        arguments: dict[str, Any] = {"completion_ids": [list(item.ids) for item in inputs]}
        for field in dict.fromkeys(field for item in inputs for field in item.prompt.fields):
            arguments[field] = [item.prompt.fields.get(field) for item in inputs]
        arguments |= {"prompts": prompts, "completions": completions}
        parameters = inspect.signature(self._function).parameters
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: arguments[name] for name in parameters if name in arguments}
        return self._function(**arguments)


class _ProbeString(str):
    """A string whose characters record being used as messages, even if the error is caught."""

    def __getitem__(self, key: Any) -> str:
        text = super().__getitem__(key)
        return text if isinstance(key, slice) else _ProbeCharacter(text)

    def __iter__(self) -> Iterator[str]:
        return map(_ProbeCharacter, super().__iter__())

    def __reduce__(self) -> Any:
        return str, (str(self),)


class _ProbeCharacter(str):
    was_used_as_message = False

    def __getitem__(self, key: Any) -> str:
        _ProbeCharacter.was_used_as_message |= isinstance(key, str)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        message_keys = ("role", "content", "tool_calls", "reasoning_content")
        _ProbeCharacter.was_used_as_message |= key in message_keys
        return super().__contains__(key)

    def __getattr__(self, name: str) -> Any:
        _ProbeCharacter.was_used_as_message |= name == "get"
        return getattr("", name)
