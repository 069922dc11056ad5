"""The host's bookkeeping for continuous batching: which request each sequence of a batch serves."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxllm.infer.device_model import DeviceModel, round_up_to_power_of_two
from jaxllm.model.accounting import count_cache_bytes
from jaxllm.parallel.mesh import count_batch_shards

UNUSED = -1
# A refill prefills batch_size / REFILL_DIVISOR prompts, as a single one would underuse a device.
REFILL_DIVISOR = 8
_CPU_CACHE_BYTES = 2 << 30


class DecodeState(NamedTuple):
    """The sequences of a batch. The host holds these arrays, and the devices hold the cache."""

    tokens: Int[Any, "batch slots"]
    logprobs: Float[Any, "batch slots"]
    start_index: Int[Any, " batch"]  # the slot of the first generated token
    next_index: Int[Any, " batch"]  # the slot of the next one
    end_index: Int[Any, " batch"]  # the exclusive limit, which a stop token lowers
    sample_id: Int[Any, " batch"]  # with the seed, it determines a sequence's random numbers

    @classmethod
    def create_empty(cls, batch_size: int, cache_length: int) -> Self:
        tokens = np.zeros((batch_size, cache_length), np.int32)
        logprobs = np.zeros((batch_size, cache_length), np.float32)
        return cls(tokens, logprobs, *np.zeros((4, batch_size), np.int32))

    def select_sequences(self, batch_indices: np.ndarray) -> Self:
        return type(self)(*(array[batch_indices] for array in self))


class Admission(NamedTuple):
    """The prompts that enter a batch together.

    Attributes:
        prompt_indices: The prompt that each admitted sequence takes, by its batch index.
        prefill_indices: The batch indices to prefill, padded with `UNUSED` on each device.
        source_cache_indices: For each sequence of the batch, which of its device's prefilled
            caches it copies, or `UNUSED`.
    """

    prompt_indices: dict[int, int]
    prefill_indices: np.ndarray
    source_cache_indices: np.ndarray


def admit_prompts(
    waiting: deque[int], prompts: Sequence[Sequence[int]], is_free: np.ndarray, shard_count: int
) -> Admission:
    """Assigns waiting prompts to free sequences. Equal prompts on a device share one prefill.

    Args:
        waiting: The indices of the waiting prompts, with equal prompts adjacent. The admitted
            ones are removed.
        prompts: All prompts.
        is_free: Whether each sequence of the batch is free, `[batch]`.
        shard_count: The number of shards that the batch is split into.

    Returns:
        The assignments, and the prefills that they need.
    """
    shard_size = len(is_free) // shard_count
    max_prefill_count = math.ceil(shard_size / REFILL_DIVISOR)
    prompt_indices: dict[int, int] = {}
    prefill_indices = np.full((shard_count, max_prefill_count), UNUSED)
    source_cache_indices = np.full(len(is_free), UNUSED, np.int32)
    for shard, is_free_in_shard in enumerate(is_free.reshape(shard_count, shard_size)):
        free_indices = shard * shard_size + np.flatnonzero(is_free_in_shard)
        prefill_count = 0
        previous_prompt = None
        for batch_index in free_indices[: len(waiting)].tolist():
            prompt = list(prompts[waiting[0]])
            if prompt != previous_prompt:
                if prefill_count == max_prefill_count:
                    break
                prefill_indices[shard, prefill_count] = batch_index
                prefill_count += 1
                previous_prompt = prompt
            prompt_indices[batch_index] = waiting.popleft()
            source_cache_indices[batch_index] = prefill_count - 1
    return Admission(prompt_indices, prefill_indices.ravel(), source_cache_indices)


def get_max_batch_size(model: DeviceModel, cache_length: int) -> int:
    """Chooses the largest batch whose caches fit in a third of the free device memory.

    Args:
        model: The model.
        cache_length: The slots of each sequence.

    Returns:
        The global batch size. Each batch shard has a power of two of sequences, which is at most
        128 on a CPU and 256 on an accelerator.
    """
    memory_stats = model.mesh.local_devices[0].memory_stats() or {}
    memory_limit = memory_stats.get("bytes_limit")
    if memory_limit:
        params = jax.tree.leaves(model.params)
        weight_bytes = sum(param.addressable_shards[0].data.nbytes for param in params)
        cache_budget = (memory_limit - weight_bytes) // 3
    else:
        cache_budget = _CPU_CACHE_BYTES
    sequence_bytes = max(count_cache_bytes(model.config, cache_length, model.dtype), 1)
    rounded_down = round_up_to_power_of_two(cache_budget // sequence_bytes + 1) // 2
    max_shard_size = 128 if model.is_on_cpu else 256
    return min(max(rounded_down, 1), max_shard_size) * count_batch_shards(model.mesh)
