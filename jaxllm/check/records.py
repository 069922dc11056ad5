"""Generated records from which a small model learns within a few steps."""

from typing import Any

Records = list[dict[str, Any]]

_REJECTED_REPLY = "No idea."
_QUESTIONS_AND_REPLIES = [(f"{a} + {b} =", f"It is {a + b}.") for a in range(8) for b in range(8)]

PROMPTS: Records = [{"prompt": question} for question, _ in _QUESTIONS_AND_REPLIES]
CHATS: Records = [
    {"prompt": question, "completion": reply} for question, reply in _QUESTIONS_AND_REPLIES
]
PAIRS: Records = [
    {"prompt": question, "chosen": reply, "rejected": _REJECTED_REPLY}
    for question, reply in _QUESTIONS_AND_REPLIES
]
UNPAIRED_PREFERENCES: Records = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair in PAIRS
    for side in ("chosen", "rejected")
]
LABELLED_TEXTS: Records = [
    {"text": f"{pair['prompt']} {pair[side]}", "label": side}
    for pair in PAIRS
    for side in ("chosen", "rejected")
]
