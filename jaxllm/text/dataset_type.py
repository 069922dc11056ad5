"""Detects the type of a dataset, for the commands that accept several types."""

from collections import Counter
from typing import Any, Literal

from jaxllm.config import DataConfig
from jaxllm.text.chat.conversations import PAIR_FIELDS, REPLY_FIELDS
from jaxllm.text.chat.prompt_fields import CHAT_FIELDS, PROMPT_FIELDS
from jaxllm.text.files.listing import find_files
from jaxllm.text.records.reader import read_records


def detect_dataset_type(pattern: str, options: DataConfig) -> Literal["text", "chats", "pairs"]:
    """Classifies a dataset by the field names of its first record.

    Args:
        pattern: The path, glob or name of the dataset.
        options: The reading options. If `text_field` is set, the dataset is text.

    Returns:
        "pairs" for preference pairs, "chats" for conversations without a `text` field, and
        otherwise "text".
    """
    value = _read_first_value(pattern, options)
    if options.text_field or not isinstance(value, dict):
        return "text"
    names = {str(name).lower() for name in value}
    if any(names.issuperset(pair) for pair in PAIR_FIELDS):
        return "pairs"
    has_chat = names.intersection(CHAT_FIELDS)
    has_prompt_and_reply = names & PROMPT_FIELDS and names.intersection(REPLY_FIELDS)
    if (has_chat or has_prompt_and_reply) and "text" not in names:
        return "chats"
    return "text"


def _read_first_value(pattern: str, options: DataConfig) -> Any:
    for file in find_files([pattern], Counter(), any_name=bool(options.format)):
        for record in read_records(file, options, Counter()):
            return record.value
    return None
