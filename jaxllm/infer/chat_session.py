"""An interactive chat with a message history."""

import json
from collections.abc import Iterator
from typing import Any

from jaxllm.console import log_warning
from jaxllm.infer.model import Model, Options
from jaxllm.text.chat.messages import Message
from jaxllm.text.chat.tools import ToolRegistry, make_tool_message

_MAX_REPLIES_PER_MESSAGE = 16


class ChatSession:
    """Keeps the history of a chat, and executes the tools that are Python functions.

    Args:
        model: a model with a chat template.
        system: the content of the system message, if any.
        **options: the fields of `Options`.
    """

    def __init__(self, model: Model, system: str | None = None, **options: Any) -> None:
        self.model = model
        self.options = options
        self.turns: list[Message] = []
        self._system_messages = [{"role": "system", "content": system}] if system else []
        self._tools = options.get("tools", ())
        # Validate the template, the options and the tools before the user types anything.
        model.prompter.chat.render_sample()
        model.get_sampling_params(Options(**options))
        self._tool_registry = ToolRegistry([tool for tool in self._tools if callable(tool)])
        model.add_tools("Hi", self._tools)

    def reply(self, text: str) -> Iterator[str]:
        """Streams the response to `text`. The history changes only if the stream is exhausted.

        Args:
            text: a user message or, if the last reply called a tool that is only a schema, the
                result of that call.
        """
        turns = list(self.turns)
        pending_calls = _get_pending_calls(turns)
        if pending_calls:
            turns.append(make_tool_message(pending_calls[0], text))
        else:
            turns.append({"role": "user", "content": text})

        for _ in range(_MAX_REPLIES_PER_MESSAGE):
            yield from self._run_pending_calls(turns)
            pending_calls = _get_pending_calls(turns)
            if pending_calls:
                yield f"[type the result of {pending_calls[0]['function']['name']}]"
                break
            turns = self._truncate_history(turns)
            if not self._tools:
                yield from self._stream_reply(turns)
                break
            message = self.model.reply(self._system_messages + turns, **self.options)
            turns.append(message)
            yield _format_reply(message)
            if not message.get("tool_calls"):
                break
        else:
            log_warning(
                f"The model called tools {_MAX_REPLIES_PER_MESSAGE} times without answering, "
                "so this exchange is dropped from the history."
            )
            return
        self.turns = turns

    def _run_pending_calls(self, turns: list[Message]) -> Iterator[str]:
        """Appends tool results to `turns`, up to the first call of a tool that is only a schema."""
        for call in _get_pending_calls(turns):
            if call["function"]["name"] not in self._tool_registry:
                return
            (tool_messages,) = self._tool_registry.run_calls([{"tool_calls": [call]}])
            turns += tool_messages
            yield f"[{turns[-1]['name']} gave {turns[-1]['content']}]\n"

    def _stream_reply(self, turns: list[Message]) -> Iterator[str]:
        """Yields a reply in chunks, and then appends it to `turns`."""
        chunks = []
        for chunk in self.model.stream(self._system_messages + turns, **self.options):
            chunks.append(chunk)
            yield chunk
        turns.append({"role": "assistant", "content": "".join(chunks)})

    def _truncate_history(self, turns: list[Message]) -> list[Message]:
        """Drops the oldest exchanges until the reply fits. The last exchange is never dropped."""
        context_length = self.model.on_devices.context_length
        max_prompt_length = Options(**self.options).get_max_prompt_length(context_length)
        user_indices = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        for start in user_indices:
            prompt = self.model.add_tools(self._system_messages + turns[start:], self._tools)
            if len(self.model.prompter.encode(prompt)) <= max_prompt_length:
                break
        if start:
            log_warning(
                f"The chat exceeds the model's context of {context_length:,} tokens, "
                "so its oldest messages are dropped."
            )
        return turns[start:]


def _get_pending_calls(turns: list[Message]) -> list[dict[str, Any]]:
    """Returns the tool calls of the last reply that have no result yet."""
    for result_count, turn in enumerate(reversed(turns)):
        if turn["role"] != "tool":
            return turn.get("tool_calls", [])[result_count:]
    return []


def _format_reply(message: Message) -> str:
    """Returns the content of `message`, followed by one line of JSON for each tool call."""
    content = message["content"] or ""
    calls = message.get("tool_calls")
    if not calls:
        return content
    lines = [content] if content else []
    lines += [json.dumps(call["function"], ensure_ascii=False) for call in calls]
    return "\n".join(lines) + "\n"
