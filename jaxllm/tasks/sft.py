"""Supervised fine-tuning: next-token prediction on the assistant's replies."""

from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.prepare.encoders import ChatEncoder
from jaxllm.tasks.shared.examples import CHAT_SETTINGS, ExampleObjective
from jaxllm.tasks.shared.next_token import NextTokenObjective
from jaxllm.text.chat.conversations import read_message_texts
from jaxllm.train.objective import BatchFormat, Constraints, Defaults


class Sft(ExampleObjective, NextTokenObjective):
    constraints = Constraints(("packed", "grouped", "padded"), CHAT_SETTINGS)
    defaults = Defaults(full_finetuning_lr=2e-5)
    dataset_format = DatasetFormat(
        lambda tokenizer, config: ChatEncoder(tokenizer, config.data),
        read_message_texts,
        is_chat=True,
    )
    batch_format = BatchFormat(typical_document_length=256)
    highlights_targets = True
    has_sparse_targets = True
