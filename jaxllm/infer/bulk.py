"""Resumable batch generation over files of prompts, as for synthetic data or corpus rewriting."""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxllm import storage
from jaxllm.config import DataConfig
from jaxllm.console import log_warning, show_progress
from jaxllm.errors import UserError
from jaxllm.infer.model import Completion, Model, Options, has_tool_calls_or_reasoning
from jaxllm.infer.prompts import Prompt, is_continuation
from jaxllm.text.chat.conversations import (
    CHAT_FIELDS,
    PROMPT_FIELDS,
    QUESTION_FIELDS,
    Conversation,
    read_prompt,
)
from jaxllm.text.chat.messages import to_messages
from jaxllm.text.diagnostics import log_skipped
from jaxllm.text.files.formats import get_suffixes
from jaxllm.text.records.fields import Record
from jaxllm.text.records.reader import read_items

OutputRecord = dict[str, Any]

_BATCHES_PER_CHUNK = 16  # results are written after each chunk of prompts
_OUTPUT_KEYS = ["prompt", "text", "tokens", "finish"]  # the first keys of every output record


@dataclasses.dataclass(frozen=True)
class PromptFiles:
    """Reads one prompt from each record, or each line of plain text.

    Args:
        pattern: a file, directory or glob.
        field: the field that contains the prompt. By default it is detected.
        template: a string in which `{text}` is replaced with the text of each prompt.
        chat: whether a plain text is sent as a user message.
        data_config: how to read the files.
    """

    pattern: str
    field: str | None = None
    template: str = "{text}"
    chat: bool = False
    data_config: DataConfig = dataclasses.field(default_factory=DataConfig)

    def __post_init__(self) -> None:
        if "{text}" not in self.template:
            raise UserError("--template must contain {text}, the placeholder for each prompt.")
        if self.data_config.template_args:
            raise UserError(
                "data.template_args has no effect on generation. "
                "Set chat_template_kwargs in each record instead."
            )

    def read(self, skipped: Counter[str]) -> Iterator[Prompt]:
        for record in read_items(self.pattern, self.data_config, skipped):
            if record.value != "":
                yield self._parse_record(record)

    def build_prompt(self, text: str) -> Prompt:
        """Applies `template` and `chat` to a plain text."""
        text = self._apply_template(text)
        return [{"role": "user", "content": text}] if self.chat else text

    def count_prompts(self) -> int:
        """Parses all files, so that an invalid record fails the job before generation starts."""
        skipped: Counter[str] = Counter()
        prompt_count = sum(1 for _ in self.read(skipped))
        if not prompt_count:
            raise UserError(f"{self.pattern} contains no prompts. Check the file.")
        log_skipped(skipped, self.pattern)
        return prompt_count

    def _apply_template(self, text: str) -> str:
        return self.template.replace("{text}", text)

    def _parse_record(self, record: Record) -> Prompt:
        """Returns a plain text, or a chat if there is a system text, a tool or an earlier turn."""
        fields = self._get_prompt_fields(record)
        conversation = read_prompt(record._replace(value=fields))
        if any(to_messages(fields[name], name) for name in fields.keys() & PROMPT_FIELDS):
            return conversation
        *history, last_message = conversation.messages or [{"role": "user", "content": ""}]
        requires_chat_template = history or conversation.tools or conversation.arguments
        if last_message["role"] == "user" and not requires_chat_template:
            return self.build_prompt(last_message["content"])
        last_message = last_message | {"content": self._apply_template(last_message["content"])}
        return conversation._replace(messages=[*history, last_message])

    def _get_prompt_fields(self, record: Record) -> dict[str, Any]:
        """Returns the fields in lower case, with the prompt under a name that is standard."""
        value = record.value if isinstance(record.value, dict) else {"prompt": record.value}
        fields = {name.lower(): field_value for name, field_value in value.items()}
        standard_names = {*CHAT_FIELDS, *QUESTION_FIELDS}
        if not self.field and fields.keys() & standard_names:
            return fields
        candidate_names = [self.field.lower()] if self.field else ["text", "content"]
        for name in candidate_names:
            if name in fields:
                prompt = fields.pop(name)
                prompt_name = name if name in CHAT_FIELDS else "prompt"
                other_fields = {key: fields[key] for key in fields if key not in standard_names}
                return other_fields | {prompt_name: prompt}
        if self.field or not fields.keys() & PROMPT_FIELDS:
            raise record.make_missing_error(
                f"no field {self.field or 'prompt, messages or text'}", "Choose one with --field."
            )
        return fields


def complete_files(
    model: Model, files: PromptFiles, prompt_count: int, options: Options, start_index: int = 0
) -> Iterator[OutputRecord]:
    """Yields an output record for each prompt, in order.

    Args:
        model: the model to sample from.
        files: the prompts. One that fills the context gets a record whose `text` is None.
        prompt_count: the number of prompts in `files`, for the progress bar.
        options: the sampling options.
        start_index: the number of leading prompts to skip, when a job resumes.
    """
    options = options.resolve_seed()
    device_model = model.on_devices
    default_batch_size = 128 if device_model.is_on_cpu else 256 * device_model.mesh.size
    chunk_size = _BATCHES_PER_CHUNK * (options.batch_size or default_batch_size)
    prompts = itertools.islice(files.read(Counter()), start_index, None)
    completed_count = start_index
    overlong_count = 0
    with show_progress(prompt_count, min_interval_seconds=30) as update_progress:
        for chunk in itertools.batched(prompts, chunk_size):
            records = _complete_chunk(model, chunk, completed_count, options)
            yield from records
            completed_count += len(records)
            overlong_count += sum(record["text"] is None for record in records)
            update_progress(
                completed_count, f"Completed {completed_count:,} of {prompt_count:,} prompts"
            )
    if overlong_count:
        log_warning(
            f"{overlong_count:,} prompts fill the context of {device_model.context_length:,} "
            "tokens, so their text is null."
        )


def _complete_chunk(
    model: Model, chunk: Sequence[Prompt], start_index: int, options: Options
) -> list[OutputRecord]:
    """Completes consecutive prompts, the first of which has `start_index` in the job."""
    prompts = {
        index: model.add_tools(prompt, options.tools)
        for index, prompt in enumerate(chunk, start_index)
    }
    for index, prompt in prompts.items():
        if isinstance(prompt, Conversation):
            _check_conversation(model, prompt, index)
    prompt_ids = {index: model.prompter.encode(prompt) for index, prompt in prompts.items()}
    context_length = model.on_devices.context_length
    valid_indices = [index for index in prompts if len(prompt_ids[index]) < context_length]
    completions = model.complete_ids(
        [prompt_ids[index] for index in valid_indices],
        [is_continuation(prompts[index]) for index in valid_indices],
        valid_indices,
        options,
    )
    completions_by_index = dict(zip(valid_indices, completions, strict=True))

    records = []
    for index, original_prompt in enumerate(chunk, start_index):
        record = {"prompt": _to_json_value(original_prompt)}
        completion = completions_by_index.get(index)
        if completion is None:
            record.update(text=None, tokens=[], finish="prompt too long")
        else:
            record.update(text=completion.text, tokens=completion.tokens, finish=completion.finish)
            record.update(parse_message_field(model, prompts[index], completion))
        records.append(record)
    return records


def _check_conversation(model: Model, conversation: Conversation, index: int) -> None:
    """Checks that the chat template renders every field, with a hint that suits `generate`."""
    try:
        model.prompter.chat.check_prompt(conversation)
    except UserError as error:
        reason, _, _ = str(error).partition(". Set ")
        raise UserError(
            f"Prompt {index + 1:,}: {reason}. Choose another model, or leave that field out, "
            "as in --set data.fields.tools=null."
        ) from None


def parse_message_field(model: Model, prompt: Prompt, completion: Completion) -> dict[str, Any]:
    """Returns `{"message": reply}` for a chat reply with tool calls or reasoning, or else `{}`."""
    if isinstance(prompt, str):
        return {}
    message = model.message(completion, getattr(prompt, "tools", None) or ())
    return {"message": message} if has_tool_calls_or_reasoning(message) else {}


def prepare_output_file(output_path: Path, files: PromptFiles, resume: bool) -> int:
    """Validates `output_path`, and removes the incomplete last line of an interrupted job.

    Returns:
        The number of prompts whose records are already in the file.

    Raises:
        UserError: if the file exists and `resume` is false, or it is not the output for `files`.
            The file is then left unchanged.
    """
    if get_suffixes(output_path.name) not in ([], ["jsonl"], ["json"], ["txt"]):
        raise UserError(
            f"The output format is JSON Lines, but the extension of {output_path} denotes "
            "another. End its name with .jsonl."
        )
    storage.check_writable(output_path.parent)
    if not output_path.exists():
        return 0
    if not resume:
        raise UserError(
            f"{output_path} already exists. Choose a new file, or add --resume to finish this one."
        )
    prompts = files.read(Counter())
    record_count = 0
    complete_bytes = 0
    with storage.report_write_errors(output_path), output_path.open("r+b") as stream:
        for line in stream:
            prompt = next(prompts, None)
            if prompt is None or not _is_output_line(line, _to_json_value(prompt)):
                raise UserError(
                    f"Line {record_count + 1:,} of {output_path} does not answer that prompt of "
                    f"{files.pattern}."
                )
            if line.endswith(b"\n"):
                record_count += 1
                complete_bytes += len(line)
        stream.truncate(complete_bytes)
    return record_count


def write_records(output_path: Path, records: Iterator[OutputRecord], append: bool) -> None:
    """Writes line-buffered JSON Lines, so that an interrupted job keeps its results."""
    # The first record precedes `open`, so that a job that fails to start creates no file.
    first_records = list(itertools.islice(records, 1))
    mode = "a" if append else "x"
    with (
        storage.report_write_errors(output_path),
        output_path.open(mode, encoding="utf-8", buffering=1) as stream,
    ):
        stream.writelines(map(_format_line, itertools.chain(first_records, records)))


def _is_output_line(line: bytes, prompt: Prompt) -> bool:
    """Returns whether `line` is the output record for `prompt`, or a truncated copy of it."""
    try:
        record = json.loads(line)
    except ValueError:
        if line.endswith(b"\n"):
            return False
        dummy_line = _format_line({"prompt": prompt, "text": 0}).encode()
        expected_prefix = dummy_line.removesuffix(b"0}\n")
        return line.startswith(expected_prefix) or expected_prefix.startswith(line)
    if not isinstance(record, dict):
        return False
    return list(record)[: len(_OUTPUT_KEYS)] == _OUTPUT_KEYS and record["prompt"] == prompt


def _to_json_value(prompt: Prompt) -> Any:
    return prompt.messages if isinstance(prompt, Conversation) else prompt


def _format_line(record: OutputRecord) -> str:
    return json.dumps(record, ensure_ascii=False) + "\n"
