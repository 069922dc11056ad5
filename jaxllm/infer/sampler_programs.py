"""The compiled programs of the sampler: prefill, decode, and the management of their caches."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from jaxllm.infer.decode_batch import (
    UNUSED,
    DecodeState,
)
from jaxllm.infer.device_model import replicate_tree
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.kernels.attention.decode_attention import CachePositions, DecodeKernel
from jaxllm.model.decoder import Decoder, DecoderOutput
from jaxllm.model.layer_loop import Caches
from jaxllm.model.mixers.attention import make_cached_attention
from jaxllm.model.spec import ModelSpec, Params
from jaxllm.parallel.runtime import BackendJit
from jaxllm.parallel.sharding import get_partition_spec, map_per_device


@dataclass(frozen=True)
class StaticArguments:
    """The static arguments of the compiled programs."""

    spec: ModelSpec
    tokenizer_vocab_size: int  # the embedding matrix may have more entries, which decode to no text
    kernel: DecodeKernel


@partial(jax.jit, static_argnums=(0, 2, 3))
def create_caches(
    static_arguments: StaticArguments, params: Params, batch_size: int, cache_length: int
) -> Caches:
    return static_arguments.spec.build(params).create_caches(batch_size, cache_length)


@jax.jit
def select_caches(caches: Caches, batch_indices: Array) -> Caches:
    return jax.tree.map(lambda array: array[:, batch_indices], caches)


@partial(BackendJit, static_argnums=(0, 1), donate_argnums=3)
def run_prefill(
    static_arguments: StaticArguments,
    chunk_size: int,
    params: Params,
    caches: Caches,
    state: DecodeState,
    source_cache_indices: Int[Array, " batch"],
) -> Caches:
    """Runs all but the last token of each prompt into new caches, and copies them to the batch.

    Args:
        static_arguments: The static arguments.
        chunk_size: The tokens of each prompt in one forward pass. Prompts are left-padded to a
            multiple of it, so that a recurrent state ends with the prompt.
        params: The parameters.
        caches: The batch's caches, which are donated.
        state: The sequences to prefill.
        source_cache_indices: See `Admission`.

    Returns:
        The batch's new caches.
    """
    model = static_arguments.spec.build(params)
    prefill_lengths = state.start_index - 1
    chunk_count = (prefill_lengths.max() + chunk_size - 1) // chunk_size

    def prefill_chunk(chunk_index: Array, new_caches: Caches) -> Caches:
        offsets_from_end = (chunk_index - chunk_count) * chunk_size + jnp.arange(chunk_size)
        positions = prefill_lengths[:, None] + offsets_from_end
        return _run_decoder(model, static_arguments.kernel, new_caches, state, positions).caches

    def get_cache_spec(array: Array) -> P:
        return get_partition_spec((None, "batch", "heads")[: array.ndim], array.shape)

    empty_caches = model.create_caches(*state.tokens.shape)
    new_caches = jax.lax.fori_loop(0, chunk_count, prefill_chunk, empty_caches)
    cache_specs = jax.tree.map(get_cache_spec, caches)
    in_specs = (cache_specs, cache_specs, get_partition_spec(["batch"], source_cache_indices.shape))
    return map_per_device(_copy_caches, in_specs, cache_specs)(
        caches, new_caches, source_cache_indices
    )


def _copy_caches(caches: Caches, new_caches: Caches, source_cache_indices: Array) -> Caches:
    """Overwrites in place the cache of each sequence on one device that has a source."""
    is_unchanged = source_cache_indices == UNUSED
    target_indices = jnp.argsort(is_unchanged)

    def copy_sequence(iteration: Array, caches: Caches) -> Caches:
        target_index = target_indices[iteration]

        def copy_array(target: Array, source: Array) -> Array:
            update = source[:, source_cache_indices[target_index]]
            return jax.lax.dynamic_update_index_in_dim(target, update, target_index, 1)

        return jax.tree.map(copy_array, caches, new_caches)

    return jax.lax.fori_loop(0, (~is_unchanged).sum(), copy_sequence, caches)


class _DecodeCarry(NamedTuple):
    step_count: Int[Array, ""]
    caches: Caches
    state: DecodeState
    seen_tokens: Bool[Array, "batch vocab"] | None  # for the repetition penalty


@partial(BackendJit, static_argnums=0, donate_argnums=3)
def run_decode(
    static_arguments: StaticArguments,
    sampling_params: SamplingParams,
    params: Params,
    caches: Caches,
    state: DecodeState,
    max_steps: Int[Array, ""],
    idle_limit: Int[Array, ""],
    is_stop_token: Bool[Array, " vocab"],
    seed: Array,
) -> tuple[Caches, DecodeState]:
    """Appends one token to each unfinished sequence in every step of a loop.

    Args:
        static_arguments: The static arguments.
        sampling_params: The temperature and the filters.
        params: The parameters.
        caches: The batch's caches, which are donated.
        state: The sequences.
        max_steps: The number of steps that ends the loop.
        idle_limit: The number of idle sequences that ends the loop.
        is_stop_token: Whether each token ends a sequence, `[vocab]`.
        seed: The random seed.

    Returns:
        The new caches, and the new state replicated on all devices.
    """
    model = static_arguments.spec.build(params)
    slot_indices = jnp.arange(state.tokens.shape[1])
    token_ids = jnp.arange(len(is_stop_token))
    sequence_keys = jax.vmap(partial(jax.random.fold_in, jax.random.key(seed)))(state.sample_id)

    def mark_seen_tokens(tokens: Array, length: Array) -> Array:
        return jnp.zeros(len(token_ids), bool).at[tokens].max(slot_indices < length)

    def run_step(carry: _DecodeCarry) -> _DecodeCarry:
        step_count, caches, state, seen_tokens = carry
        is_active = state.next_index < state.end_index
        positions = jnp.where(is_active, state.next_index - 1, -1)[:, None]
        output = _run_decoder(model, static_arguments.kernel, caches, state, positions)
        logits = model.logits(output.hidden[:, 0])
        decodable_logits = jnp.where(
            token_ids < static_arguments.tokenizer_vocab_size, logits, -jnp.inf
        )
        filtered_logits = sampling_params.filter_logits(decodable_logits, seen_tokens)
        keys = jax.vmap(jax.random.fold_in)(sequence_keys, state.next_index - state.start_index)
        tokens = sampling_params.sample_tokens(filtered_logits, keys)

        temperature = sampling_params.effective_temperature
        token_logits = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
        logprobs = token_logits / temperature - jax.nn.logsumexp(logits / temperature, axis=1)
        is_next_slot = slot_indices == state.next_index[:, None]
        has_stopped = is_active & is_stop_token[tokens]
        state = state._replace(
            tokens=jnp.where(is_next_slot, tokens[:, None], state.tokens),
            logprobs=jnp.where(is_next_slot, logprobs[:, None], state.logprobs),
            next_index=state.next_index + is_active,
            end_index=jnp.where(has_stopped, state.next_index + 1, state.end_index),
        )
        if seen_tokens is not None:
            seen_tokens |= token_ids == tokens[:, None]
        return _DecodeCarry(step_count + 1, output.caches, state, seen_tokens)

    def should_continue(carry: _DecodeCarry) -> Array:
        idle_count = (carry.state.next_index >= carry.state.end_index).sum()
        return (carry.step_count < max_steps) & (idle_count < idle_limit)

    seen_tokens = None
    if sampling_params.repetition_penalty is not None:
        seen_tokens = jax.vmap(mark_seen_tokens)(state.tokens, state.next_index)
    carry = _DecodeCarry(jnp.int32(0), caches, state, seen_tokens)
    carry = jax.lax.while_loop(should_continue, run_step, carry)
    return carry.caches, replicate_tree(carry.state)


def _run_decoder(
    model: Decoder,
    kernel: DecodeKernel,
    caches: Caches,
    state: DecodeState,
    positions: CachePositions,
) -> DecoderOutput:
    """Runs the decoder on the tokens at `positions`, which are negative for padding."""
    clipped_positions = jnp.maximum(positions, 0)
    return model.forward(
        tokens=jnp.take_along_axis(state.tokens, clipped_positions, axis=1),
        positions=clipped_positions,
        document_lengths=state.end_index[:, None] - 1,
        non_padding_mask=positions >= 0,
        attend=make_cached_attention(kernel, positions),
        caches=caches,
    )
