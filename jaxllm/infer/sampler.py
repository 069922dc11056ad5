"""Generates token ids with continuous batching: a finished sequence takes the next prompt.

A token's slot in its sequence's cache is its position. Only the batch size and the cache length,
each rounded up to a power of two, are static. Lengths, the seed, the temperature and the stop
tokens are inputs of the compiled programs.
"""

import math
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from jaxllm.errors import UserError
from jaxllm.infer.decode_batch import (
    REFILL_DIVISOR,
    UNUSED,
    Admission,
    DecodeState,
    admit_prompts,
    get_max_batch_size,
)
from jaxllm.infer.device_model import DeviceModel, round_up_to_power_of_two
from jaxllm.infer.sampler_programs import (
    StaticArguments,
    create_caches,
    run_decode,
    run_prefill,
    select_caches,
)
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.model.accounting import count_prefill_scores
from jaxllm.model.execution import select_decode_kernel
from jaxllm.model.rope import get_short_context_length
from jaxllm.model.spec import Params
from jaxllm.parallel.mesh import count_batch_shards

_MIN_CACHE_LENGTH = 256
_MAX_PREFILL_SCORES = 1 << 27  # attention scores on one device for a chunk of the prompts
_MIN_TOKENS_TO_SHRINK = 64  # the remaining tokens that justify compiling a smaller batch size


class Sample(NamedTuple):
    """The tokens generated for one prompt.

    Attributes:
        tokens: The new tokens, including the stop token.
        logprobs: Their `log_softmax(logits / temperature)` before top-k, top-p and the repetition
            penalty, which is what a trainer computes for them.
        finish: "stop", "length", or None while generation continues.
    """

    tokens: list[int]
    logprobs: list[float]
    finish: str | None


def sample(
    model: DeviceModel,
    prompts: Sequence[Sequence[int]],
    max_tokens: int | Sequence[int],
    choice: SamplingParams = SamplingParams(),  # noqa: B008
    stop_ids: Sequence[int] = (),
    seed: int = 0,
    rows: int | None = None,
) -> list[Sample]:
    """Generates a continuation of each prompt.

    Args:
        model: The model.
        prompts: The token ids of each prompt.
        max_tokens: The limit on new tokens, for all prompts or for each. A sample also ends when
            it fills the model's context.
        choice: The temperature and the filters.
        stop_ids: The tokens that end a sample.
        seed: The random seed.
        rows: The batch size, by default the largest that fits in memory.

    Returns:
        A sample for each prompt, in order.

    Raises:
        UserError: If an argument is invalid, or the model's logits are not finite.
    """
    prompt_indices = range(len(prompts))
    samples: dict[int, Sample] = {}
    for finished in stream_samples(
        model, prompts, max_tokens, choice, stop_ids, seed, prompt_indices, rows
    ):
        samples |= finished
    return [samples[index] for index in prompt_indices]


def stream_samples(
    model: DeviceModel,
    prompts: Sequence[Sequence[int]],
    max_tokens: int | Sequence[int],
    sampling_params: SamplingParams,
    stop_ids: Sequence[int],
    seed: int,
    sample_ids: Sequence[int],
    batch_size: int | None = None,
    yield_interval: int | None = None,
    stopped_indices: Container[int] = (),
) -> Iterator[dict[int, Sample]]:
    """Generates like `sample`, and yields the samples as they finish.

    Args:
        model: The model.
        prompts: The token ids of each prompt.
        max_tokens: The limit on new tokens, for all prompts or for each.
        sampling_params: The temperature and the filters.
        stop_ids: The tokens that end a sample.
        seed: The random seed.
        sample_ids: An integer for each prompt, which with `seed` determines its random numbers.
        batch_size: The batch size, by default the largest that fits in memory.
        yield_interval: If set, unfinished samples are also yielded, after at most so many tokens.
        stopped_indices: The caller stops a sample by adding its prompt's index to this container.

    Yields:
        Samples by the index of their prompt.
    """
    token_limits = np.broadcast_to(max_tokens, len(prompts)).tolist()
    _validate_request(model, prompts, min(token_limits, default=1), seed)
    end_indices = [
        min(len(prompt) + token_limit, _get_max_length(model, len(prompt)))
        for prompt, token_limit in zip(prompts, token_limits, strict=True)
    ]
    request = _Request(
        prompts=prompts,
        end_indices=end_indices,
        sample_ids=sample_ids,
        sampling_params=sampling_params.validate(),
        is_stop_token=np.isin(np.arange(model.config.vocab_size or 0), stop_ids),
        seed=seed,
    )
    params = model.spec.cast_for_compute(model.params)
    for max_batch_size, waiting in _queue_prompts(model, request, batch_size).items():
        # No reference outlives the statement, so a cache is freed before the next is allocated.
        yield from _Scheduler(model, params, request, waiting, max_batch_size).run(
            yield_interval, stopped_indices
        )


def _validate_request(
    model: DeviceModel, prompts: Sequence[Sequence[int]], max_tokens: int, seed: int
) -> None:
    if max_tokens < 1 or not 0 <= seed < 2**32:
        raise UserError(
            f"max_tokens ({max_tokens}) must be 1 or more, and seed ({seed}) from 0 to 2^32 - 1."
        )
    context_length = model.context_length
    vocab_size = model.tokenizer.vocab_size
    for prompt_number, prompt in enumerate(prompts, 1):
        if not 0 < len(prompt) < context_length:
            raise UserError(
                f"Prompt {prompt_number} has {len(prompt):,} tokens. The model's context length is "
                f"{context_length:,}, so a prompt must have 1 to {context_length - 1:,}."
            )
        if min(prompt) < 0 or max(prompt) >= vocab_size:
            raise UserError(
                f"Prompt {prompt_number} has an id outside the vocabulary of {vocab_size:,}."
            )


def _get_max_length(model: DeviceModel, prompt_length: int) -> int:
    """Returns the limit on a prompt and its sample together."""
    # Beyond LongRoPE's short context all keys change, which would need another prefill.
    max_short_length = get_short_context_length(model.config)
    if max_short_length and prompt_length <= max_short_length:
        return min(max_short_length + 1, model.context_length)
    return model.context_length


class _Request(NamedTuple):
    prompts: Sequence[Sequence[int]]
    end_indices: Sequence[int]
    sample_ids: Sequence[int]
    sampling_params: SamplingParams
    is_stop_token: Bool[np.ndarray, " vocab"]
    seed: int


def _queue_prompts(
    model: DeviceModel, request: _Request, batch_size: int | None
) -> dict[int, deque[int]]:
    """Groups the prompts, so that a few long ones do not force a small batch on all others.

    Returns:
        For each maximum batch size, the indices of its prompts. The longest come first, and equal
        prompts are adjacent.
    """
    prompts = request.prompts
    cache_lengths = [
        round_up_to_power_of_two(end_index, _MIN_CACHE_LENGTH) for end_index in request.end_indices
    ]
    batch_sizes = {
        length: batch_size or get_max_batch_size(model, length) for length in set(cache_lengths)
    }
    order = sorted(range(len(prompts)), key=lambda i: (-len(prompts[i]), list(prompts[i])))
    queues: dict[int, deque[int]] = {}
    for index in order:
        queues.setdefault(batch_sizes[cache_lengths[index]], deque()).append(index)
    return queues


class _Scheduler:
    """Runs a queue of prompts through one batch and its cache."""

    def __init__(
        self,
        model: DeviceModel,
        params: Params,
        request: _Request,
        waiting: deque[int],
        max_batch_size: int,
    ) -> None:
        batch_size = min(max_batch_size, round_up_to_power_of_two(len(waiting)))
        batch_size = model.round_up_batch_size(batch_size)
        max_length = max(request.end_indices[index] for index in waiting)
        cache_length = round_up_to_power_of_two(max_length, _MIN_CACHE_LENGTH)
        kernel = select_decode_kernel(model.config, model.mesh, model.dtype, cache_length)
        self._model = model
        self._params = params
        self._request = request
        self._waiting = waiting
        self._cache_length = cache_length
        self._static_arguments = StaticArguments(model.spec, model.tokenizer.vocab_size, kernel)
        self._state = DecodeState.create_empty(batch_size, cache_length)
        self._prompt_indices = np.full(batch_size, UNUSED)  # the prompt that each sequence serves
        with model.enter_context():
            self._caches = create_caches(self._static_arguments, params, batch_size, cache_length)

    @property
    def _is_free(self) -> np.ndarray:
        return self._prompt_indices == UNUSED

    def run(
        self, yield_interval: int | None, stopped_indices: Container[int]
    ) -> Iterator[dict[int, Sample]]:
        while self._waiting or not self._is_free.all():
            while self._waiting and self._is_free.any():
                self._admit_and_prefill()
            while not self._waiting and self._can_shrink() and self._is_free.mean() >= 0.5:
                self._halve_batch()
            self._decode(yield_interval or self._cache_length)

            state = self._state
            is_finished = state.next_index >= state.end_index
            is_reported = ~self._is_free if yield_interval else ~self._is_free & is_finished
            reported = np.flatnonzero(is_reported).tolist()
            yield {int(self._prompt_indices[index]): self._get_sample(index) for index in reported}
            for index in reported:
                if is_finished[index] or self._prompt_indices[index] in stopped_indices:
                    self._prompt_indices[index] = UNUSED
                    state.end_index[index] = state.next_index[index]

    def _admit_and_prefill(self) -> None:
        request = self._request
        state = self._state
        shard_count = count_batch_shards(self._model.mesh)
        admission = admit_prompts(self._waiting, request.prompts, self._is_free, shard_count)
        for batch_index, prompt_index in admission.prompt_indices.items():
            prompt = request.prompts[prompt_index]
            self._prompt_indices[batch_index] = prompt_index
            state.tokens[batch_index, : len(prompt)] = prompt
            state.start_index[batch_index] = len(prompt)
            state.next_index[batch_index] = len(prompt)
            state.end_index[batch_index] = request.end_indices[prompt_index]
            state.sample_id[batch_index] = request.sample_ids[prompt_index]
        self._prefill(admission)

    def _prefill(self, admission: Admission) -> None:
        model = self._model
        state = self._state.select_sequences(admission.prefill_indices)
        state.start_index[admission.prefill_indices == UNUSED] = 1  # nothing to prefill
        local_prompt_count = len(admission.prefill_indices) // count_batch_shards(model.mesh)
        score_count = local_prompt_count * count_prefill_scores(model.config, self._cache_length)
        chunk_size = round_up_to_power_of_two(_MAX_PREFILL_SCORES // max(score_count, 1), 16)
        chunk_size = min(chunk_size, 32 if model.is_on_cpu else _MIN_CACHE_LENGTH // 2)
        with model.enter_context():
            inputs = jax.tree.map(model.shard_batch, (state, admission.source_cache_indices))
            self._caches = run_prefill(
                self._static_arguments, chunk_size, self._params, self._caches, *inputs
            )

    def _can_shrink(self) -> bool:
        """Returns whether a smaller batch would save more CPU time than compiling it takes."""
        batch_size = len(self._prompt_indices)
        max_remaining_tokens = (self._state.end_index - self._state.next_index).max()
        return (
            self._model.is_on_cpu
            and self._model.mesh.size == 1
            and batch_size >= 16
            and batch_size % 2 == 0
            and max_remaining_tokens >= _MIN_TOKENS_TO_SHRINK
        )

    def _halve_batch(self) -> None:
        active_first = np.argsort(self._is_free, kind="stable")
        batch_indices = active_first[: len(active_first) // 2]
        self._state = self._state.select_sequences(batch_indices)
        self._prompt_indices = self._prompt_indices[batch_indices]
        self._caches = select_caches(self._caches, batch_indices)

    def _decode(self, max_steps: int) -> None:
        """Decodes until enough sequences are idle to refill the batch, to halve it, or to end."""
        request = self._request
        batch_size = len(self._prompt_indices)
        if self._waiting:
            idle_limit = math.ceil(batch_size / REFILL_DIVISOR)
        elif self._can_shrink():
            idle_limit = batch_size // 2
        else:
            idle_limit = batch_size
        with self._model.enter_context():
            self._caches, state = run_decode(
                self._static_arguments,
                request.sampling_params,
                self._params,
                self._caches,
                jax.tree.map(self._model.shard_batch, self._state),
                np.int32(max_steps),
                np.int32(idle_limit),
                request.is_stop_token,
                np.uint32(request.seed),
            )
        self._state = jax.tree.map(np.array, state)

    def _get_sample(self, batch_index: int) -> Sample:
        state = self._state
        generated = slice(state.start_index[batch_index], state.next_index[batch_index])
        tokens = state.tokens[batch_index, generated]
        logprobs = state.logprobs[batch_index, generated]
        if np.isnan(logprobs).any():
            raise UserError(
                "The model's logits are not finite. Use an earlier checkpoint, or float32."
            )
        if state.next_index[batch_index] < state.end_index[batch_index]:
            finish_reason = None
        elif self._request.is_stop_token[tokens[-1]]:
            finish_reason = "stop"
        else:
            finish_reason = "length"
        return Sample(tokens.tolist(), logprobs.tolist(), finish_reason)
