"""Completions that are each labelled desirable or undesirable, for KTO.

An example is stored as two documents: itself, and its prompt with another example's completion.
A first token is never a target, so its loss mask bit stores whether the example is desirable.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from jaxllm.data.layouts.pairs import PairDataset, Pairs
from jaxllm.data.layouts.sequences import Batch, Indices
from jaxllm.data.prepare.encoders import (
    ChatEncoder,
    EncodedDocument,
    exclude_untrainable_replies,
    iter_groups,
    make_document,
)
from jaxllm.data.store.loss_mask import get_loss_mask, pack_loss_mask
from jaxllm.text.chat.conversations import read_unpaired_preference
from jaxllm.text.chat.transcripts import Transcript
from jaxllm.text.files.listing import File
from jaxllm.text.records.fields import CHAT_FLAGS


class UnpairedPreferenceEncoder(ChatEncoder):
    kind = "judged 2"
    flags = CHAT_FLAGS

    def iter_documents(self, file: File, skipped: Counter[str]) -> Iterator[EncodedDocument]:
        examples = self._iter_labelled_transcripts(file, skipped)
        for group in iter_groups(examples, lambda example: len(example[0].text)):
            encodings = self._chat.markers.encode([transcript for transcript, _, _ in group])
            all_values = [pack_loss_mask(*encoding) for encoding in encodings]
            prompts = []
            completions = []
            for values in all_values:
                prompt_length = get_loss_mask(values).argmax()
                prompts.append(values[:prompt_length])
                completions.append(values[prompt_length:])
            prompt_keys = [prompt.tobytes() for prompt in prompts]
            for index, (_, question, is_desirable) in enumerate(group):
                # The prompt is a view, so this labels both documents.
                all_values[index][0] |= is_desirable
                yield make_document(all_values[index], question)
                mismatched_completion = completions[_find_mismatched_index(prompt_keys, index)]
                yield make_document(np.append(prompts[index], mismatched_completion), question)

    def _iter_labelled_transcripts(
        self, file: File, skipped: Counter[str]
    ) -> Iterator[tuple[Transcript, str, bool]]:
        for record in self._iter_records(file, skipped):
            for conversation, is_desirable in read_unpaired_preference(record):
                conversation = self._strip_end_markers(record, conversation)
                conversation = exclude_untrainable_replies(conversation, skipped)
                for transcript in self._render_transcripts(record, conversation):
                    yield transcript, conversation.first_question, is_desirable


def _find_mismatched_index(prompt_keys: list[bytes], index: int) -> int:
    """Returns the index of a distant example, with a different prompt if there is one."""
    # Adjacent records often have the same prompt, as do the halves of pairs that TRL unpaired.
    count = len(prompt_keys)
    distant_index = index - count // 2
    for candidate in range(distant_index, distant_index + count):
        if prompt_keys[candidate % count] != prompt_keys[index]:
            return candidate % count
    return distant_index


class UnpairedPreferences(Pairs):
    """Only the example itself has to fit in a sequence. Its mismatched side is truncated."""

    def has_trainable_tokens(self, indices: Indices) -> list[bool]:
        examples, _ = self.split_sides()
        return examples.has_trainable_tokens(indices)

    def fit_to_length(
        self,
        seq_len: int,
        overlong: str | None,
        source_name: str,
        skipped: Counter[str],
        completion_length: int = 0,
    ) -> Self:
        examples = replace(self, sizes=self.side_sizes[:, 0])
        examples = Pairs.fit_to_length(examples, seq_len, overlong, source_name, skipped)
        return replace(examples, sizes=examples.side_sizes.max(1), max_length=seq_len)


class UnpairedPreferenceDataset(PairDataset):
    def take(self, indices: Indices) -> Batch:
        first_values = [values[0] for values in self._sides[0].examples.read_values(indices)]
        is_desirable = get_loss_mask(np.array(first_values, np.uint32))
        return super().take(indices) | {"desirable": is_desirable.astype(np.float32)}
