"""Locates the replies in a rendered conversation, and rejects a template that drops content.

A reply is the text that a template appends to the prompt that a server would send, up to its end
marker. This works for any template, without `{% generation %}` tags. The rendered text is searched
for message content only to check that none is lost.
"""

import itertools
import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jaxllm.errors import UserError
from jaxllm.text.chat.conversations import Conversation
from jaxllm.text.chat.messages import Message
from jaxllm.text.chat.special_tokens import Spans, SpecialTokenEncoder
from jaxllm.text.chat.template import render_template
from jaxllm.text.tokenizer.tokenizer import Tokenizer

DATE_SETTING = "chat_template_date"  # the tokenizer setting with the start date of its run
_TEMPLATE_HINT = (
    "Set data.chat_template to chatml, which renders all of it, or to a file with another template."
)
_THINK_TAG = re.compile(r"(\s*</?think>\s*)")
_FORMATTING = re.compile(r"\s+|</?think>|/(?:no_)?think")  # what a template may alter in a text
_SENTINEL = "Zyx0q"
_SAMPLE_CONVERSATION = Conversation(
    [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _SENTINEL}], [1], None, {}
)


class Transcript(NamedTuple):
    """A rendered conversation.

    Attributes:
        text: The text, in which `SpecialTokenEncoder.mask` has masked the special tokens that
            occur within messages.
        reply_spans: The character ranges to train on.
    """

    text: str
    reply_spans: Spans


class RenderedTurn(NamedTuple):
    """A reply with its end marker, the prompt that a server sends for it, and the text after it."""

    prompt: str
    reply: str
    suffix: str


class _Placeholder(NamedTuple):
    message_index: int
    description: str


class ChatTemplate:
    """The chat template of a tokenizer.

    Args:
        tokenizer: The tokenizer, whose settings hold the template.
        arguments: Additional template variables.
        training: Whether the template sees the run's start date instead of today's, so that a
            resumed run renders the same text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        arguments: Mapping[str, Any] | None = None,
        training: bool = False,
    ) -> None:
        template = tokenizer.settings.get("chat_template")
        self._templates: dict[str, Any] = {"default": template}
        if isinstance(template, list):
            self._templates = {entry["name"]: entry["template"] for entry in template}
        if not self._templates.get("default"):
            raise UserError(
                "This model has no chat template. Let it continue a text with "
                "`jaxllm generate --prompt`."
            )
        self.markers = SpecialTokenEncoder(tokenizer)
        self._variables = {
            key: value for key, value in tokenizer.settings.items() if key.endswith("_token")
        }
        self._variables |= arguments or {}
        date = tokenizer.settings.get(DATE_SETTING) if training else None
        self._clock = {"strftime_now": datetime.fromisoformat(date).strftime} if date else {}
        self.definition = (self._templates, self._variables, date)
        self._validated_signatures: set[Any] = set()

    def render_sample(self) -> str:
        """Renders one question and one reply, which shows the template's special tokens."""
        return self.render(_SAMPLE_CONVERSATION, 2)

    def render_transcripts(
        self, conversation: Conversation, sampled: bool = False
    ) -> list[Transcript]:
        """Renders a conversation for training.

        Args:
            conversation: The conversation to render.
            sampled: Whether a model generated the replies, whose text is then not validated.

        Returns:
            One transcript, or several if the template rewrites a reply when another follows it.

        Raises:
            UserError: If the template drops content or gives a reply no end marker.
        """
        self._validate_structure(conversation, sampled)
        conversation = self.mask_special_tokens(conversation)
        transcripts: list[Transcript] = []
        index_pairs = list(itertools.pairwise([-1, *conversation.trained_indices]))
        for previous_index, index in reversed(index_pairs):
            prompt, reply, suffix = self.render_turn(conversation, index)
            if not sampled:
                for prompt_index in range(previous_index + 1, index):
                    _check_message_text(conversation, prompt_index, prompt, is_reply=False)
                _check_message_text(conversation, index, reply, is_reply=True)
            text = prompt + reply
            if not (transcripts and transcripts[-1].text.startswith(text)):
                transcripts.append(Transcript(text + suffix, []))
            transcripts[-1].reply_spans.insert(0, (len(prompt), len(text)))
        return transcripts[::-1]

    def mask_special_tokens(self, conversation: Conversation) -> Conversation:
        return Conversation(*self.markers.mask(list(conversation)))

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """Returns the token ids that prompt for a reply, or for the rest of a partial reply."""
        (tokens,) = self.markers.encode([(self.render_prompt(conversation), [])])
        return tokens.ids.tolist()

    def render_prompt(self, conversation: Conversation) -> str:
        """Returns the masked text of `encode_prompt`, for `markers` to encode."""
        conversation = self.mask_special_tokens(conversation)
        message_count = len(conversation.messages)
        if not conversation.has_partial_reply:
            return self.render(conversation, message_count, add_generation_prompt=True)
        rendered = self.render(conversation.with_reply(_SENTINEL), message_count)
        prompt, sentinel, _ = rendered.rpartition(_SENTINEL)
        if not sentinel:
            raise UserError(
                f"the chat template drops the reply that the prompt begins. {_TEMPLATE_HINT}"
            )
        return prompt

    def check_prompt(self, conversation: Conversation) -> None:
        """Raises a `UserError` if the template would drop a part of the prompt."""
        completed = conversation.with_reply("a")
        completed = completed._replace(trained_indices=[len(completed.messages) - 1])
        self._validate_structure(completed, sampled=True, prompt_only=True)

    def render(
        self, conversation: Conversation, message_count: int, add_generation_prompt: bool = False
    ) -> str:
        """Renders the first `message_count` messages."""
        template = self._templates["default"]
        if conversation.tools:
            template = self._templates.get("tool_use") or template
        variables: dict[str, Any] = {
            **self._clock,
            **self._variables,
            **conversation.arguments,
            "messages": conversation.messages[:message_count],
            "tools": conversation.tools,
            "add_generation_prompt": add_generation_prompt,
        }
        return render_template(template, **variables)

    def render_turn(self, conversation: Conversation, index: int) -> RenderedTurn:
        """Renders the conversation through the reply at `index`, and locates that reply."""
        prompt = self.render(conversation, index, add_generation_prompt=True)
        rendered = self.render(conversation, index + 1)
        start = len(prompt)
        if not rendered.startswith(prompt):
            # Mistral's template moves the system prompt into the last question, and omits it once
            # that is answered. The reply then starts after the prompt's final header.
            header_start = max((marker.start() for marker in self.markers.find(prompt)), default=0)
            header = prompt[header_start:]
            if rendered.count(header) != prompt.count(header):
                raise UserError(
                    f"the chat template prompts for a reply with {prompt[-40:]!r}, but renders "
                    f"message {index + 1} without that. Check the template's arguments, and "
                    "whether it expects reasoning_content."
                )
            start = rendered.rindex(header) + len(header)
        markers = list(self.markers.find(rendered, start))
        ends = [marker.end() for marker in markers if marker[0] == self.end_marker]
        if not ends and markers and not rendered[markers[-1].end() :].strip():
            ends = [markers[-1].end()]  # tool calls may have a different end marker
        if not ends:
            raise UserError(
                f"the chat template gives message {index + 1} no end marker. {_TEMPLATE_HINT}"
            )
        return RenderedTurn(prompt, rendered[start : ends[-1]], rendered[ends[-1] :])

    @cached_property
    def end_marker(self) -> str | None:
        """The first special token after the text of a reply."""
        after_reply = self.render_sample().partition(_SENTINEL)[2]
        return next((marker[0] for marker in self.markers.find(after_reply)), None)

    def _validate_structure(
        self, conversation: Conversation, sampled: bool, prompt_only: bool = False
    ) -> None:
        """Renders a unique placeholder for each part, and checks that all of them appear.

        The result depends only on the conversation's structure, so each is checked once.
        """
        signature = (_get_signature(conversation, sampled), prompt_only)
        if signature in self._validated_signatures:
            return
        probe, placeholders = _substitute_placeholders(conversation, sampled)
        for previous_index, index in itertools.pairwise([-1, *probe.trained_indices]):
            reply = None
            if prompt_only:
                prompt = self.render(probe, index, add_generation_prompt=True)
            else:
                prompt, reply, _ = self.render_turn(probe, index)
            for placeholder, (message_index, description) in placeholders.items():
                if message_index == index:
                    is_dropped = reply is not None and placeholder not in reply
                elif max(previous_index, 0) <= message_index < index:
                    # Templates omit the reasoning of earlier turns deliberately.
                    is_dropped = placeholder not in prompt and not description.startswith(
                        "reasoning"
                    )
                else:
                    continue
                if is_dropped:
                    raise UserError(f"the chat template drops {description}. {_TEMPLATE_HINT}")
        self._validated_signatures.add(signature)


def _get_signature(conversation: Conversation, sampled: bool) -> tuple[Any, ...]:
    """Returns a hashable description of the conversation's structure, without its text."""
    message_signatures = []
    for message in conversation.messages:
        segments = [
            text if is_tag else bool(text)
            for is_tag, text in _split_at_think_tags(message, sampled)
        ]
        call_count = len(message.get("tool_calls", ()))
        message_signatures.append((message["role"], call_count, *message, *segments))
    tool_count = len(conversation.tools or ())
    return (
        *message_signatures,
        *conversation.trained_indices,
        tool_count,
        repr(conversation.arguments),
    )


def _check_message_text(
    conversation: Conversation, index: int, rendered: str, is_reply: bool
) -> None:
    """Checks that `rendered` has each word of a message in order, verbatim or JSON-escaped."""
    message = conversation.messages[index]
    if is_reply:
        texts = [message.get("reasoning_content", ""), message["content"]]
    elif message["role"] == "assistant":  # templates omit earlier reasoning deliberately
        texts = [message["content"].rpartition("</think>")[2]]
    else:
        texts = [message["content"]]
    for text in texts:
        if text.strip() in rendered:
            continue
        position = 0
        for word in filter(None, _FORMATTING.split(text)):
            for form in (word, json.dumps(word, ensure_ascii=False)[1:-1], json.dumps(word)[1:-1]):
                start = rendered.find(form, position)
                if start >= 0:
                    position = start + len(form)
                    break
            else:
                raise UserError(
                    f"the chat template would cut {word[:40]!r} from message {index + 1}. "
                    f"{_TEMPLATE_HINT}"
                )


def _split_at_think_tags(message: Message, sampled: bool) -> list[tuple[bool, str]]:
    """Returns the content as `(is_tag, text)` segments. Only a reply from a dataset is split."""
    content = message["content"]
    if sampled or message["role"] != "assistant" or "think>" not in content:
        return [(False, content)]
    return [(index % 2 == 1, text) for index, text in enumerate(_THINK_TAG.split(content))]


def _substitute_placeholders(
    conversation: Conversation, sampled: bool
) -> tuple[Conversation, dict[str, _Placeholder]]:
    """Replaces each text, tool call and tool name with a unique word.

    Returns:
        The new conversation, and for each word the part that it replaces.
    """
    placeholders: dict[str, _Placeholder] = {}

    def add_placeholder(message_index: int, description: str) -> str:
        word = f"Zyx{len(placeholders)}q"
        placeholders[word] = _Placeholder(message_index, description)
        return word

    def update_function(entry: dict[str, Any], **changes: Any) -> dict[str, Any]:
        return entry | {"function": entry["function"] | changes}

    def substitute_message(index: int, message: Message) -> Message:
        description = f"the content of a message with role: {message['role']}"
        if message["role"] == "tool":
            description = "the results of tools (role: tool)"
        *reasoning_segments, (_, answer) = _split_at_think_tags(message, sampled)
        content = ""
        for is_tag, text in reasoning_segments:
            content += (
                text if is_tag or not text else add_placeholder(index, "reasoning before </think>")
            )
        if answer:
            content += add_placeholder(index, description)
        message = message | {"content": content}
        if "reasoning_content" in message:
            message["reasoning_content"] = add_placeholder(index, "reasoning_content")
            message["thinking"] = message["reasoning_content"]
        if "tool_calls" in message:
            message["tool_calls"] = [
                update_function(
                    call,
                    name=add_placeholder(index, "tool_calls"),
                    arguments={"a": add_placeholder(index, "the arguments of tool_calls")},
                )
                for call in message["tool_calls"]
            ]
        return message

    messages = [
        substitute_message(index, message) for index, message in enumerate(conversation.messages)
    ]
    tools = conversation.tools
    if tools:
        tools = [update_function(tool, name=add_placeholder(0, "tools")) for tool in tools]
    return conversation._replace(messages=messages, tools=tools), placeholders
