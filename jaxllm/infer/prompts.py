"""Encodes prompts as token ids, and decodes generated ids as text."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jaxllm.errors import UserError
from jaxllm.text.chat.conversations import Conversation
from jaxllm.text.chat.messages import read_turns
from jaxllm.text.chat.tool_calls import ToolCallParser
from jaxllm.text.chat.transcripts import ChatTemplate
from jaxllm.text.tokenizer.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Conversation


def is_continuation(prompt: Prompt) -> bool:
    """Returns whether generation extends existing text, rather than starts a document or reply."""
    if isinstance(prompt, str):
        return bool(prompt)
    return to_conversation(prompt).has_partial_reply


def to_conversation(prompt: Prompt) -> Conversation:
    """Converts any prompt to a `Conversation`. A string becomes one user message."""
    if isinstance(prompt, Conversation):
        return prompt
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or not all(
        isinstance(message, Mapping) for message in messages
    ):
        raise UserError(
            "A prompt is a text, or a list of messages with role and content. "
            "For several prompts, use complete."
        )
    turns = read_turns([dict(message) for message in messages])
    return Conversation([turn.message for turn in turns], [], None, {})


class PromptCodec:
    """Converts between prompts and token ids. The chat template is loaded on first use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def tool_call_parser(self) -> ToolCallParser:
        return ToolCallParser(self.chat)

    def encode(self, prompt: Prompt) -> list[int]:
        """Encodes `prompt`. The name of a special token in a user's text is encoded as text.

        Args:
            prompt: a string, which is encoded like the start of a training document, or messages,
                which are rendered with the chat template.
        """
        try:
            if isinstance(prompt, str):
                return self._encode_text(prompt)
            return self.chat.encode_prompt(to_conversation(prompt))
        except (TypeError, UnicodeError):  # raised by `tokenizers` for a lone surrogate
            raise UserError("The prompt is not valid Unicode text. Check its encoding.") from None

    def decode(self, token_ids: Sequence[int], continuation: bool) -> str:
        """Decodes generated tokens.

        Args:
            token_ids: the new tokens only.
            continuation: whether they extend existing text. SentencePiece strips the leading
                space of a text, so a continuation is decoded behind a dummy prefix.
        """
        prefix_ids = self.tokenizer.encode("a") if continuation else []
        prefix_length = len(self.tokenizer.decode(prefix_ids))
        return self.tokenizer.decode([*prefix_ids, *token_ids])[prefix_length:]

    def _encode_text(self, text: str) -> list[int]:
        token_ids = self.tokenizer.encode(text)
        if self.tokenizer.bos_id is not None:
            return [self.tokenizer.bos_id, *token_ids]
        return token_ids or [self.tokenizer.eos_id]
