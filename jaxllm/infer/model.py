"""The text-level inference API that `jaxllm.load` returns."""

import dataclasses
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxllm.errors import UserError
from jaxllm.hub.generation import GENERATION_CONFIG_KEY, get_stop_ids
from jaxllm.hub.load import open_model
from jaxllm.infer import sampler
from jaxllm.infer.classifier import classify
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.perplexity import evaluate_text
from jaxllm.infer.prompts import Prompt, PromptCodec, is_continuation, to_conversation
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.parallel.runtime import enable_compilation_cache, start_backend
from jaxllm.text.chat.messages import Message
from jaxllm.text.chat.tools import Tool, get_tool_schema

_STOP_STRING_POLL_INTERVAL = 16  # decoding steps between searches for stop strings on the host


class Completion(NamedTuple):
    """The output for one prompt.

    Attributes:
        text: the generated text, without the stop token or stop string.
        tokens: the generated token ids, including those of the stop token or stop string.
        logprobs: the log-probability of each of `tokens`.
        finish: the finish reason, "stop" or "length", or None while generation is in progress.
    """

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish: str | None


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `Model.generate`, `complete`, `reply` and `stream`.

    A sampling parameter that is None takes its value from the model's generation config.

    Attributes:
        stop: strings that end a completion. The name of a special token denotes that token.
        seed: the random seed. None selects a random one.
        batch_size: the number of prompts sampled at once. None derives it from the device memory.
        tools: functions or JSON schemas to render in the prompt. They are never executed.
    """

    max_tokens: int = 128
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    stop: str | Sequence[str] = ()
    seed: int | None = None
    batch_size: int | None = None
    tools: Sequence[Tool] = ()

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise UserError(f"batch_size cannot be {self.batch_size}. It must be 1 or more.")

    def resolve_seed(self) -> Self:
        """Returns these options with a random seed if they have none."""
        if self.seed is not None:
            return self
        return dataclasses.replace(self, seed=secrets.randbits(32))

    def get_max_prompt_length(self, context_length: int) -> int:
        """Returns what remains after reserving `max_tokens`, or at most half of the context."""
        return context_length - min(self.max_tokens, context_length // 2)


class _StopConditions(NamedTuple):
    token_ids: list[int]  # detected on the device
    strings: list[str]  # detected on the host


def load(source: str | Path, step: int | None = None, dtype: str = "auto") -> "Model":
    """Loads a model onto the devices.

    Args:
        source: a run directory, a checkpoint, a Hugging Face directory or a hub name.
        step: the checkpoint of a run to load. The default is the best one, or else the latest.
        dtype: "float32", "bfloat16", or "auto" for float32 on a CPU and bfloat16 elsewhere.
    """
    start_backend()
    enable_compilation_cache()
    return Model(DeviceModel.from_saved(open_model(source, step), dtype))


def has_tool_calls_or_reasoning(message: Message) -> bool:
    return bool(message.keys() - {"role", "content"})


class Model:
    """Generates, classifies and scores text with a model that is on the devices."""

    def __init__(self, on_devices: DeviceModel) -> None:
        self.on_devices = on_devices
        self.tokenizer = on_devices.tokenizer
        self.prompter = PromptCodec(self.tokenizer)

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """Returns the generated text for one prompt.

        Args:
            prompt: a text to continue, or a list of messages with `role` and `content` to reply to.
            **options: the fields of `Options`.
        """
        return self.complete([prompt], **options)[0].text

    def complete(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """Generates for any number of prompts, in batches.

        Args:
            prompts: texts or lists of messages, as for `generate`.
            **options: the fields of `Options`.

        Returns:
            One completion for each prompt, in the same order.
        """
        if isinstance(prompts, str):
            raise UserError("complete takes a list of prompts. For one prompt, use generate.")
        parsed_options = Options(**options)
        prompts = [self.add_tools(prompt, parsed_options.tools) for prompt in prompts]
        prompt_ids = [self.prompter.encode(prompt) for prompt in prompts]
        continuations = [is_continuation(prompt) for prompt in prompts]
        return self.complete_ids(prompt_ids, continuations, range(len(prompts)), parsed_options)

    def reply(self, prompt: Prompt, **options: Any) -> Message:
        """Generates an assistant message, with any `tool_calls` and `reasoning_content`.

        Args:
            prompt: a list of messages, or the text of one user message.
            **options: the fields of `Options`.
        """
        (completion,) = self.complete([to_conversation(prompt)], **options)
        return self.message(completion, options.get("tools", ()))

    def message(self, completion: Completion, tools: Sequence[Tool] = ()) -> Message:
        """Parses the completion of a chat prompt into an assistant message.

        Args:
            completion: a result of `complete`.
            tools: their schemas provide the argument types for formats other than JSON.
        """
        if completion.finish != "stop":
            text = self.tokenizer.decode(completion.tokens, keep_special=True)
        elif completion.tokens[-1] in get_stop_ids(self.tokenizer):
            text = self.tokenizer.decode(completion.tokens[:-1], keep_special=True)
        else:  # truncated by the caller's `stop`
            text = completion.text
        schemas = [get_tool_schema(tool) for tool in tools]
        message = self.prompter.tool_call_parser.parse(text, schemas)
        if has_tool_calls_or_reasoning(message) or "</think>" in text:
            return message
        return message | {"content": completion.text}

    def add_tools(self, prompt: Prompt, tools: Sequence[Tool]) -> Prompt:
        """Attaches the schemas of `tools`, if any, to `prompt`. A text becomes a user message.

        Raises:
            UserError: if the chat template does not render tools.
        """
        if not tools:
            return prompt
        conversation = to_conversation(prompt)
        schemas = [*(conversation.tools or ()), *map(get_tool_schema, tools)]
        conversation = conversation._replace(tools=schemas)
        self.prompter.tool_call_parser.validate_template()
        self.prompter.chat.check_prompt(conversation)
        return conversation

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yields the text of `generate` in chunks, as it is decoded.

        No chunk ends inside a character or contains the start of a stop string.

        Args:
            prompt: a text or a list of messages, as for `generate`.
            **options: the fields of `Options`.
        """
        parsed_options = Options(**options).resolve_seed()
        prompt = self.add_tools(prompt, parsed_options.tools)
        stop_strings = self._get_stop_conditions(parsed_options).strings
        holdback_length = max(map(len, stop_strings), default=1) - 1
        updates = self._iter_completions(
            [self.prompter.encode(prompt)],
            [is_continuation(prompt)],
            [0],
            parsed_options,
            poll_interval=1,
        )
        emitted_length = 0
        for _, completion in updates:
            stable_length = len(completion.text)
            if not completion.finish:
                stable_length -= holdback_length
            if stable_length > emitted_length:
                yield completion.text[emitted_length:stable_length]
                emitted_length = stable_length

    def classify(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """Labels `texts` with a classifier.

        Returns:
            For each text, its `label`, that label's probability as `score`, and all `logits`.
        """
        if isinstance(texts, str):
            raise UserError("classify takes a list of texts.")
        return classify(self.on_devices, texts)

    def evaluate(self, data: str | Path, **options: Any) -> dict[str, float]:
        """Returns the loss, perplexity and bits per byte on the text in some files.

        Args:
            data: a file, directory or glob.
            **options: the keyword arguments of `evaluate_text`.
        """
        return evaluate_text(self.on_devices, str(data), **options)

    def complete_ids(
        self,
        prompt_ids: Sequence[list[int]],
        continuations: Sequence[bool],
        prompt_indices: Sequence[int],
        options: Options,
        token_limits: Sequence[int] | None = None,
    ) -> list[Completion]:
        """Generates for prompts that are already encoded.

        Args:
            prompt_ids: the token ids of each prompt.
            continuations: `is_continuation` of each prompt.
            prompt_indices: each prompt's random key is derived from the seed and this index, so
                its result does not depend on the other prompts.
            options: the sampling options.
            token_limits: a `max_tokens` for each prompt, which overrides that of `options`.

        Returns:
            One completion for each prompt, in the same order.
        """
        has_stop_strings = bool(self._get_stop_conditions(options).strings)
        poll_interval = _STOP_STRING_POLL_INTERVAL if has_stop_strings else None
        updates = self._iter_completions(
            prompt_ids,
            continuations,
            prompt_indices,
            options.resolve_seed(),
            poll_interval,
            token_limits,
        )
        completions = dict(updates)  # keeps the last update of each prompt
        return [completions[index] for index in range(len(prompt_ids))]

    def get_sampling_params(self, options: Options) -> SamplingParams:
        """Returns the model's generation config, overridden by `options` and validated."""
        generation_config = self.tokenizer.settings.get(GENERATION_CONFIG_KEY, {})
        values: dict[str, Any] = {"temperature": 1.0 if generation_config.get("do_sample") else 0.8}
        for field in dataclasses.fields(SamplingParams):
            value = getattr(options, field.name)
            if value is None:
                value = generation_config.get(field.name)
            if value is not None:
                values[field.name] = value
        return SamplingParams(**values).validate()

    def _iter_completions(
        self,
        prompt_ids: Sequence[list[int]],
        continuations: Sequence[bool],
        prompt_indices: Sequence[int],
        options: Options,
        poll_interval: int | None,
        token_limits: Sequence[int] | None = None,
    ) -> Iterator[tuple[int, Completion]]:
        """Yields an index into `prompt_ids` and its completion so far, on each sampler update."""
        stop_conditions = self._get_stop_conditions(options)
        finished_indices: set[int] = set()  # the sampler reads this to cancel sequences
        updates = sampler.stream_samples(
            self.on_devices,
            prompt_ids,
            token_limits or options.max_tokens,
            self.get_sampling_params(options),
            stop_conditions.token_ids,
            options.seed or 0,
            prompt_indices,
            options.batch_size,
            poll_interval,
            finished_indices,
        )
        for samples in updates:
            for index, sample in samples.items():
                completion = self._decode_sample(
                    sample, continuations[index], stop_conditions.strings
                )
                yield index, completion
                if completion.finish:
                    finished_indices.add(index)
            if len(finished_indices) == len(prompt_ids):
                return

    def _decode_sample(
        self, sample: sampler.Sample, continuation: bool, stop_strings: list[str]
    ) -> Completion:
        """Decodes `sample`, and truncates it at the first of `stop_strings`."""
        has_stop_token = sample.finish == "stop"
        text_ids = sample.tokens[:-1] if has_stop_token else sample.tokens
        text = self.prompter.decode(text_ids, continuation)
        stop_offsets = [text.index(stop) for stop in stop_strings if stop in text]
        if not stop_offsets:
            if not has_stop_token:
                text = text.rstrip("\ufffd")  # an incomplete UTF-8 character decodes as U+FFFD
            return Completion(text, sample.tokens, sample.logprobs, sample.finish)

        # Keep the shortest prefix of the tokens that contains a stop string.
        token_count = len(sample.tokens)
        while token_count:
            shorter_text = self.prompter.decode(sample.tokens[: token_count - 1], continuation)
            if not any(stop in shorter_text for stop in stop_strings):
                break
            token_count -= 1
        return Completion(
            text=text[: min(stop_offsets)],
            tokens=sample.tokens[:token_count],
            logprobs=sample.logprobs[:token_count],
            finish="stop",
        )

    def _get_stop_conditions(self, options: Options) -> _StopConditions:
        conditions = _StopConditions(get_stop_ids(self.tokenizer), [])
        stops = [options.stop] if isinstance(options.stop, str) else options.stop
        for stop in filter(None, stops):
            token_id = self.tokenizer.get_token_id(stop)
            # Only a special token decodes to the empty string.
            if token_id is not None and not self.tokenizer.decode([token_id]):
                conditions.token_ids.append(token_id)
            else:
                conditions.strings.append(stop)
        return conditions
