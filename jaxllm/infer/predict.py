"""The implementations of `Trainer.predict`: continuations, replies, labels and rewards."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from jaxllm.config import DataConfig
from jaxllm.data.prepare.in_memory import Data, iter_records
from jaxllm.errors import UserError
from jaxllm.infer.classifier import classify
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.graders import RewardModel
from jaxllm.infer.model import Completion, Model, Options
from jaxllm.text.chat.conversations import read_conversation, read_prompt
from jaxllm.text.chat.transcripts import ChatTemplate
from jaxllm.text.files.formats import get_suffixes
from jaxllm.text.records.documents import get_record_text
from jaxllm.text.records.fields import Record, rename_fields
from jaxllm.text.records.labels import read_input
from jaxllm.text.records.reader import read_items


def predict_continuations(
    model: DeviceModel, data_config: DataConfig, records: list[Record], **options: Any
) -> list[dict[str, Any]]:
    """Continues the text of each record, greedily unless `options` set a temperature."""
    options.setdefault("temperature", 0)
    texts = [get_record_text(record, data_config.text_field) for record in records]
    return _to_predictions(Model(model).complete(texts, **options))


def predict_replies(
    model: DeviceModel, records: list[Record], **options: Any
) -> list[dict[str, Any]]:
    """Replies to the prompt of each record, greedily unless `options` set a temperature."""
    options.setdefault("temperature", 0)
    chat_template = ChatTemplate(model.tokenizer)
    parsed_options = Options(**options)
    prompts = [read_prompt(_to_prompt_record(record)) for record in records]
    for record, prompt in zip(records, prompts, strict=True):
        with record.locate_errors():
            chat_template.check_prompt(prompt)
    prompt_ids = [chat_template.encode_prompt(prompt) for prompt in prompts]
    continuations = [prompt.has_partial_reply for prompt in prompts]
    completions = Model(model).complete_ids(
        prompt_ids, continuations, range(len(prompts)), parsed_options
    )
    return _to_predictions(completions)


def predict_labels(
    model: DeviceModel, data_config: DataConfig, records: list[Record]
) -> list[dict[str, Any]]:
    excluded_fields = [data_config.label_field] if data_config.label_field else []
    texts = [read_input(record, data_config.text_field, excluded_fields) for record in records]
    return classify(model, texts)


def predict_rewards(model: DeviceModel, records: list[Record]) -> list[dict[str, Any]]:
    if not records:
        return []
    conversations = [read_conversation(record) for record in records]
    rewards = RewardModel(model)(conversations)
    return [{"reward": float(reward)} for reward in rewards]


def iter_input_records(data_config: DataConfig, data: Data) -> Iterator[Record]:
    """Yields the records of the `data` argument of `Trainer.predict`.

    Args:
        data_config: how to read files and rename fields.
        data: a path, a list of `Path` objects, or in-memory records. Strings in a list are texts.

    Raises:
        UserError: if `data` is a list of strings that all name data files, which is ambiguous.
    """
    if isinstance(data, str | os.PathLike):
        yield from read_items(os.fspath(data), data_config, Counter())
        return
    if isinstance(data, list | tuple) and data:
        if all(isinstance(item, os.PathLike) for item in data):
            for path in data:
                yield from iter_input_records(data_config, path)
            return
        if all(_is_data_file(item) for item in data):
            raise UserError(
                f"In a list, {data[0]!r} would be treated as a text. "
                "Pass files as pathlib.Path objects."
            )
    for record_number, value in enumerate(iter_records(data), 1):
        record = Record("The data", record_number, value, "record")
        yield rename_fields(record, data_config.fields)


def _is_data_file(item: Any) -> bool:
    if not isinstance(item, str | os.PathLike):
        return False
    return bool(get_suffixes(str(item))) and os.path.isfile(item)


def _to_predictions(completions: list[Completion]) -> list[dict[str, Any]]:
    return [{"text": completion.text, "finish": completion.finish} for completion in completions]


def _to_prompt_record(record: Record) -> Record:
    """Wraps a bare text or list of messages in a dictionary."""
    if isinstance(record.value, dict):
        return record
    field_name = "messages" if isinstance(record.value, list) else "prompt"
    return record._replace(value={field_name: record.value})
