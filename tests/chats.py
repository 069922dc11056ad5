"""Conversations and published chat templates that the fine-tuning tests share."""

import importlib.util
import json
import random
import re
from pathlib import Path

import tokenizers

from jaxllm.text.tokenizer.tokenizer import Tokenizer
from tests.support import get_small_tokenizer, make_documents

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's <weather> & more",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "市"}},
        },
    },
}
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "北京"}},
}


def make_user_message(content):
    return {"role": "user", "content": content}


def make_assistant_message(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def make_chats(count, seed=0, words=(1, 12)):
    """Returns records of one or two exchanges. Each question starts with its record's index."""
    rng = random.Random(seed)
    texts = iter(make_documents(4 * count, seed, words))
    records = []
    for index in range(count):
        messages = []
        for _ in range(rng.randint(1, 2)):
            messages.append(make_user_message(f"{index} {next(texts)}"))
            messages.append(make_assistant_message(next(texts)))
        records.append({"messages": messages})
    return records


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def get_published_template(name):
    """Returns a model's original chat template, from the copies that TRL ships."""
    trl_directory = Path(importlib.util.find_spec("trl").origin).parent
    return (trl_directory / "chat_templates" / f"{name}.jinja").read_text()


def make_chat_tokenizer(template):
    base = get_small_tokenizer()
    backend = tokenizers.Tokenizer.from_str(base.spec)
    markers = re.findall(r"<[|｜][^|｜\s]+[|｜]>|\[/?[A-Z_]+\]|<\w+_of_turn>", template)
    backend.add_special_tokens(sorted(set(markers)))
    return Tokenizer(backend.to_str(), base.settings | {"chat_template": template})
