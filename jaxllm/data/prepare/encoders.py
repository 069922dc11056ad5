"""Encodes records as the documents of a token store, one for each example.

The values are `MaskedTokenIds`. A text's class follows it as a last value, which is a target and
never an input. The upper half of a document's hash is the hash of its prompt.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from jaxllm import storage
from jaxllm.config import DataConfig
from jaxllm.config.align import RewardConfig, ToolConfig
from jaxllm.data.store.loss_mask import pack_loss_mask
from jaxllm.text.chat import verifiers
from jaxllm.text.chat.conversations import (
    FROM_MARKUP,
    MESSAGE_TEXT_FIELDS,
    Conversation,
    read_conversation,
    read_pair,
    read_prompt,
)
from jaxllm.text.chat.messages import Message, strip_end_marker
from jaxllm.text.chat.transcripts import ChatTemplate, Transcript
from jaxllm.text.files.listing import File
from jaxllm.text.records.documents import get_reading_options
from jaxllm.text.records.fields import (
    CHAT_FLAGS,
    FLAGS,
    MAX_EXAMPLE_CHARACTERS,
    REPLY_FLAGS,
    Record,
    get_all_fields,
    get_field,
    is_missing,
    is_withheld,
)
from jaxllm.text.records.labels import (
    find_label_field,
    may_mean_none,
    normalize_label,
    read_input,
    read_label,
)
from jaxllm.text.records.reader import read_records
from jaxllm.text.records.token_ids import TokenizedRecord, has_token_ids
from jaxllm.text.tokenizer.tokenizer import Tokenizer

EncodedDocument = tuple[NDArray[np.uint32], int]  # The values and the hash.
_MAX_GROUP_SIZE = 512


class ChatEncoder:
    kind = "chat"  # Part of the fingerprint, which names the store.
    flags = REPLY_FLAGS

    def __init__(self, tokenizer: Tokenizer, options: DataConfig) -> None:
        self._chat = ChatTemplate(tokenizer, options.template_args, training=True)
        self._options = options
        self._vocab_size = tokenizer.vocab_size
        self.fingerprint = storage.compute_fingerprint(
            self.kind, 1, tokenizer.fingerprint, self._chat.definition, get_reading_options(options)
        )

    def iter_documents(self, file: File, skipped: Counter[str]) -> Iterator[EncodedDocument]:
        """Yields the documents of `file`, and counts the skipped records in `skipped`."""
        for group in iter_groups(self._iter_examples(file, skipped), _get_example_size):
            transcripts = [
                example for example, _ in group if not isinstance(example, TokenizedRecord)
            ]
            encodings = iter(self._chat.markers.encode(transcripts))
            for example, prompt in group:
                if isinstance(example, TokenizedRecord):
                    values = pack_loss_mask(example.ids, example.loss_mask)
                else:
                    values = pack_loss_mask(*next(encodings))
                yield make_document(values, prompt)

    def _iter_examples(
        self, file: File, skipped: Counter[str]
    ) -> Iterator[tuple[Transcript | TokenizedRecord, str]]:
        """Yields each example with the text that identifies its prompt."""
        for record in self._iter_records(file, skipped):
            if not has_token_ids(record, MESSAGE_TEXT_FIELDS):
                conversation = self._strip_end_markers(record, read_conversation(record))
                conversation = exclude_untrainable_replies(conversation, skipped)
                for transcript in self._render_transcripts(record, conversation):
                    yield transcript, conversation.first_question
                continue
            tokenized = TokenizedRecord(record)
            if not tokenized.loss_mask[1:].any():
                skipped["no reply to learn"] += 1
                continue
            token_ids = tokenized.get_validated_ids(self._vocab_size)
            prompt_length = tokenized.loss_mask.argmax()
            prompt_ids = token_ids[:prompt_length] if prompt_length > 1 else token_ids
            yield tokenized, str(prompt_ids.tolist())

    def _iter_records(self, file: File, skipped: Counter[str]) -> Iterator[Record]:
        is_plain = self._options.chat_template == "plain"
        for record in read_records(file, self._options, skipped):
            if is_withheld(record, self.flags, skipped):
                continue
            yield record
            # The consumer has now parsed the record, and recorded any markup in `skipped`.
            if is_plain and any(FROM_MARKUP in reason for reason in skipped):
                raise record.make_error(
                    "the plain template would lose this text's chat markup. "
                    "Unset data.chat_template."
                )

    def _strip_end_markers(self, record: Record, conversation: Conversation) -> Conversation:
        """Removes the end marker of each reply, unless it is quoted as part of a sentence."""
        messages = list(conversation.messages)
        for index in conversation.trained_indices:
            text = messages[index]["content"]
            stripped = strip_end_marker(text.rstrip().removesuffix(self._chat.end_marker or ""))
            if stripped == text.rstrip() or re.search(r"\w \Z", stripped[-2:]) or "<s>" in stripped:
                continue
            record.record_diagnostic("End markers taken off replies", text[len(stripped) :].strip())
            messages[index] = messages[index] | {"content": stripped}
        return conversation._replace(messages=messages)

    def _render_transcripts(self, record: Record, conversation: Conversation) -> list[Transcript]:
        with record.locate_errors():
            transcripts = self._chat.render_transcripts(conversation)
            for transcript in transcripts:
                transcript.text.encode()  # Raises on a lone surrogate while its location is known.
                for marker in self._chat.markers.find_quoted_tokens(transcript.text):
                    record.record_diagnostic("Special tokens that stay text", marker)
        return transcripts


def _get_example_size(item: tuple[Transcript | TokenizedRecord, str]) -> int:
    example, _ = item
    return len(example.ids if isinstance(example, TokenizedRecord) else example.text)


class PairEncoder(ChatEncoder):
    """Writes the format of `layouts/pairs.py`."""

    kind = "pairs"
    flags = CHAT_FLAGS

    def _iter_examples(self, file: File, skipped: Counter[str]) -> Iterator[tuple[Transcript, str]]:
        for record in self._iter_records(file, skipped):
            chosen, rejected = (self._strip_end_markers(record, side) for side in read_pair(record))
            if chosen.messages == rejected.messages:
                skipped["pair of equal replies"] += 1
            elif not (_has_reply(chosen) and _has_reply(rejected)):
                skipped["pair with a side that has no reply"] += 1
            elif not all(_has_prompt(side, side.trained_indices[0]) for side in (chosen, rejected)):
                skipped["pair without a prompt"] += 1
            else:
                first, second, *extra_transcripts = [
                    *self._render_transcripts(record, chosen),
                    *self._render_transcripts(record, rejected),
                ]
                if extra_transcripts:
                    skipped["pair with several replies, which the chat template rewrites"] += 1
                else:
                    yield first, chosen.first_question
                    yield second, chosen.first_question


class ScoredPairEncoder(PairEncoder):
    """Appends a value to each side, to make an input of the last token, which gives the score."""

    kind = "scored pairs"

    def iter_documents(self, file: File, skipped: Counter[str]) -> Iterator[EncodedDocument]:
        for values, document_hash in super().iter_documents(file, skipped):
            yield np.pad(values, (0, 1)), document_hash


class PromptEncoder(ChatEncoder):
    """Writes the format of `layouts/prompts.py`."""

    kind = "prompts"
    flags = CHAT_FLAGS
    _verifier_fields: Sequence[tuple[str, str]] = ()
    _tools: Sequence[dict] = ()

    def with_tools(self, tools: Sequence[ToolConfig]) -> Self:
        """Offers `tools` in every prompt, instead of the tools of its record."""
        self._tools = [json.loads(tool.json_schema) for tool in tools if tool.json_schema]
        if tools:
            self.fingerprint = storage.compute_fingerprint(self.fingerprint, self._tools)
        return self

    def with_verifiers(self, rewards: Sequence[RewardConfig]) -> Self:
        """Validates each answer during encoding, as a run cannot resume with corrected data."""
        self._verifier_fields = [
            (reward.verifier, reward.field) for reward in rewards if reward.verifier
        ]
        self.fingerprint = storage.compute_fingerprint(self.fingerprint, self._verifier_fields)
        return self

    def _check_answers(self, record: Record) -> None:
        fields = get_all_fields(record)
        for verifier, field in self._verifier_fields:
            answer = get_field(fields, field)
            if is_missing(answer):
                raise record.make_error(
                    f"there is no {field!r}. Add it, or set the reward's field to one it has."
                )
            try:
                getattr(verifiers, verifier)("", answer)
            except ValueError as error:
                raise record.make_error(f"{error}. Repair or remove the record.") from None

    def iter_documents(self, file: File, skipped: Counter[str]) -> Iterator[EncodedDocument]:
        for record in self._iter_records(file, skipped):
            prompt = read_prompt(record, "Fields that only the rewards see")
            prompt = prompt._replace(tools=list(self._tools) or prompt.tools)
            if not any(
                message["content"].strip()
                for message in prompt.messages
                if message["role"] not in ("system", "assistant")
            ):
                skipped["empty prompt"] += 1
                continue
            self._check_answers(record)
            with record.locate_errors():
                self._chat.check_prompt(prompt)
                stored_record = [prompt, get_all_fields(record), f"{record.unit} {record.line}"]
                serialized = json.dumps(stored_record, ensure_ascii=False, default=str).encode()
                token_ids = self._chat.encode_prompt(prompt)
            record_values = np.frombuffer(serialized, np.uint8).astype(np.uint32)
            yield make_document(np.array(token_ids, np.uint32), prompt.first_question)
            yield make_document(record_values, prompt.first_question)


def _has_content(reply: Message) -> bool:
    return bool(reply["content"].strip() or "tool_calls" in reply or "reasoning_content" in reply)


def _has_reply(conversation: Conversation) -> bool:
    return any(_has_content(conversation.messages[index]) for index in conversation.trained_indices)


def _has_prompt(conversation: Conversation, reply_index: int) -> bool:
    return any(message["content"] for message in conversation.messages[:reply_index])


def exclude_untrainable_replies(conversation: Conversation, skipped: Counter[str]) -> Conversation:
    """Excludes replies that are empty or have no prompt from the loss, and counts them."""
    if not conversation.trained_indices:
        skipped["no reply to learn"] += 1
    trained_indices = []
    for index in conversation.trained_indices:
        if not _has_content(conversation.messages[index]):
            skipped["empty reply"] += 1
        elif not _has_prompt(conversation, index):
            skipped["reply without a prompt"] += 1
        else:
            trained_indices.append(index)
    return conversation._replace(trained_indices=trained_indices)


class ClassEncoder:
    def __init__(self, tokenizer: Tokenizer, options: DataConfig, labels: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._class_by_label = {label: index for index, label in enumerate(labels)}
        self._class_by_normalized_label = {
            normalize_label(label): index for label, index in self._class_by_label.items()
        }
        self.fingerprint = storage.compute_fingerprint(
            "classify",
            1,
            tokenizer.fingerprint,
            labels,
            options.label_field,
            get_reading_options(options),
        )

    def iter_documents(self, file: File, skipped: Counter[str]) -> Iterator[EncodedDocument]:
        prefix = [] if self._tokenizer.bos_id is None else [self._tokenizer.bos_id]
        examples = self._iter_labelled_texts(file, skipped)
        for group in iter_groups(examples, lambda example: len(example[0])):
            encodings = self._tokenizer.encode_batch([text for text, _ in group])
            for token_ids, (text, class_index) in zip(encodings, group, strict=True):
                inputs = [*prefix, *token_ids]
                loss_mask = [False] * len(inputs) + [True]
                yield make_document(pack_loss_mask([*inputs, class_index], loss_mask), text)

    def _iter_labelled_texts(self, file: File, skipped: Counter[str]) -> Iterator[tuple[str, int]]:
        for record in read_records(file, self._options, skipped):
            if is_withheld(record, FLAGS, skipped):
                continue
            field = find_label_field(record, self._options.label_field)
            label = read_label(record, field)
            text = read_input(record, self._options.text_field, [field])
            if not text.strip():
                skipped["empty"] += 1
            elif label in self._class_by_label:
                yield text, self._class_by_label[label]
            elif normalize_label(label) in self._class_by_normalized_label:
                record.record_diagnostic("Other spellings of labels", label)
                yield text, self._class_by_normalized_label[normalize_label(label)]
            elif may_mean_none(label):
                skipped[f"no label ({label})" if label else "no label"] += 1
            else:
                raise record.make_error(
                    f"the label {label[:60]!r} is not among the model's "
                    f"{len(self._class_by_label)}, which come from data.train. "
                    "Correct it, or list all of them in model.labels."
                )


Encoder = Tokenizer | ChatEncoder | ClassEncoder  # A tokenizer alone encodes plain text.


def make_document(values: NDArray[np.uint32], prompt: str) -> EncodedDocument:
    normalized_prompt = " ".join(prompt.casefold().split())
    prompt_hash = xxhash.xxh32_intdigest(normalized_prompt.encode())
    return values, prompt_hash << 32 | xxhash.xxh32_intdigest(values.tobytes())


def iter_groups[T](
    items: Iterable[T], get_size: Callable[[T], int] = lambda item: 0
) -> Iterator[list[T]]:
    """Yields groups that the tokenizer can encode on all cores with bounded memory.

    Args:
        items: The items to group.
        get_size: Returns the size of an item in characters.
    """
    group = []
    total_size = 0
    for item in items:
        group.append(item)
        total_size += get_size(item)
        if len(group) == _MAX_GROUP_SIZE or total_size > MAX_EXAMPLE_CHARACTERS:
            yield group
            group = []
            total_size = 0
    if group:
        yield group
