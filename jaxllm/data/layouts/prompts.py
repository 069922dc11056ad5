"""Prompts to sample from, and batches of sampled completions.

A prompt is stored as two documents: its tokens, then its record as JSON with a byte in each value.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from jaxllm.data.layouts.example_layouts import ExampleDataset
from jaxllm.data.layouts.examples import Examples
from jaxllm.data.layouts.sequences import Batch, Indices, build_segments
from jaxllm.data.store.token_store import TokenStore
from jaxllm.text.chat.conversations import Conversation


class PromptRecord(NamedTuple):
    ids: list[int]
    conversation: Conversation
    fields: dict[str, Any]
    location: str  # In its file, such as "line 3".

    @property
    def question(self) -> str:
        """The content of the last user message."""
        for message in reversed(self.conversation.messages):
            if message["role"] == "user":
                return message["content"]
        return ""

    @property
    def name(self) -> str:
        return f"the record at {self.location} ({self.question[:80]!r})"


@dataclass(frozen=True)
class Prompts(Examples):
    record_sizes: NDArray[np.int64] = field(kw_only=True)

    @classmethod
    def from_store(cls, store: TokenStore, has_class_labels: bool = False) -> Self:
        starts, lengths, _ = store.read_document_table()
        return cls(store, False, starts[::2], lengths[::2], record_sizes=lengths[1::2])

    def __getitem__(self, selection: NDArray) -> Self:
        return replace(super().__getitem__(selection), record_sizes=self.record_sizes[selection])

    def read(self, indices: Indices) -> list[PromptRecord]:
        starts = self.starts[indices]
        lengths = self.sizes[indices]
        stops = starts + lengths + self.record_sizes[indices]
        ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))
        prompts = []
        for (values, _), length in zip(self.store.read(ranges), lengths, strict=True):
            token_ids = values[:length].tolist()
            conversation, fields, location = json.loads(values[length:].astype(np.uint8).tobytes())
            prompts.append(PromptRecord(token_ids, Conversation(*conversation), fields, location))
        return prompts


class PromptDataset(ExampleDataset):
    """Prompts without completions. A batch's "prompt" has their records, and stays on the host."""

    examples: Prompts

    def take(self, indices: Indices) -> Batch:
        prompts = self.examples.read(indices)
        prompt_ids = [prompt.ids for prompt in prompts]
        batch = build_rollout_batch(prompt_ids, [[0]] * len(prompts), self.seq_len, weight=0)
        return batch | {"prompt": np.fromiter(prompts, object, len(prompts))}


def build_rollout_batch(
    prompts: Sequence[list[int]], completions: Sequence[list[int]], seq_len: int, weight: int = 1
) -> Batch:
    """Builds a sequence from each prompt and its completion.

    Args:
        prompts: The token ids of each prompt.
        completions: The token ids of each completion.
        seq_len: The padded length.
        weight: The loss weight of completion tokens. That of prompt tokens is 0.

    Returns:
        Arrays of shape [len(prompts), seq_len].
    """
    shape = (len(prompts), seq_len)
    tokens = np.zeros(shape, np.int32)
    targets = np.zeros(shape, np.int32)
    weights = np.zeros(shape, np.float32)
    lengths = np.zeros(len(prompts), np.int32)
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        token_ids = prompt + completion
        length = len(token_ids) - 1
        lengths[index] = length
        tokens[index, :length] = token_ids[:-1]
        targets[index, :length] = token_ids[1:]
        weights[index, len(prompt) - 1 : length] = weight
    is_segment_start = np.broadcast_to(np.arange(seq_len) == 0, shape)
    return {
        "tokens": tokens,
        "targets": targets,
        "weights": weights,
        **build_segments(is_segment_start, lengths),
    }


class InMemoryDataset:
    """The sequences of a batch that is already built."""

    def __init__(self, arrays: Batch) -> None:
        self.arrays = arrays
        self.token_count = int(np.count_nonzero(arrays["segments"]))

    def __len__(self) -> int:
        return len(self.arrays["tokens"])

    def take(self, indices: Indices) -> Batch:
        return {name: array[indices] for name, array in self.arrays.items()}
