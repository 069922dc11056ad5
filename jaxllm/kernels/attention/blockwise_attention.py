"""FlashAttention's algorithm (Dao, 2023) in JAX alone, for long sequences on a CPU.

The sequences are concatenated and split into blocks. A block of queries visits only the blocks of
keys that it attends to, so the cost depends on the lengths of the documents, not on `seq_len`. No
scores are saved for the backward pass.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxllm.kernels.attention.cudnn import Heads, Segments

BLOCK_SIZE = 128
# The queries of the heads that share a KV head are concatenated along `position`.
Blocks = Float[Array, "block kv_head position head_size"]
FirstKeyIndices = Int[Array, "block position"]
Sinks = Float[Array, " heads"] | None  # for each head, the score of a key whose value is zero
MASKED_LOGIT = -1e30  # finite, so that differences and products with 0 give no NaN


class ScoreOptions(NamedTuple):
    window: int | None = None
    softcap: float | None = None
    sinks: Sinks = None


def find_first_keys(segments: Segments, window: int | None) -> Int[Array, "batch seq"]:
    """Returns the position of the first key that each query attends to."""
    positions = jnp.arange(segments.shape[1])
    starts_segment = jnp.diff(segments, prepend=-1) != 0
    segment_starts = jax.lax.cummax(jnp.where(starts_segment, positions, 0), axis=1)
    return jnp.maximum(segment_starts, positions - window + 1) if window else segment_starts


def apply_softcap(x: Array, softcap: float | None) -> Array:
    return softcap * jnp.tanh(x / softcap) if softcap else x


def get_sink_logits(sinks: Sinks, head_count: int, kv_head_count: int, query_count: int) -> Array:
    """Returns the initial maximum of an online softmax, [kv_heads, group_size * query_count, 1]."""
    sink_logits = jnp.full(head_count, MASKED_LOGIT) if sinks is None else sinks
    return sink_logits.repeat(query_count).reshape(kv_head_count, -1, 1)


def attend(
    q: Heads,
    k: Heads,
    v: Heads,
    segments: Segments,
    window: int | None,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Heads:
    """Takes the arguments of `AttentionKernel.__call__`, and computes in float32."""
    batch_size, seq_len, head_count, head_size = q.shape
    kv_head_count = k.shape[2]
    token_count = batch_size * seq_len
    padding = -token_count % BLOCK_SIZE
    first_keys = find_first_keys(segments, window) + seq_len * jnp.arange(batch_size)[:, None]
    # Each padding token attends only to itself.
    first_keys = jnp.concatenate([first_keys.ravel(), token_count + jnp.arange(padding)])

    def split_into_blocks(x: Heads) -> Blocks:
        tokens = jnp.pad(x.reshape(token_count, -1).astype(jnp.float32), [(0, padding), (0, 0)])
        blocks = tokens.reshape(-1, BLOCK_SIZE, *x.shape[2:])
        return blocks.swapaxes(1, 2).reshape(len(blocks), kv_head_count, -1, head_size)

    sink_logits = get_sink_logits(sinks, head_count, kv_head_count, BLOCK_SIZE)
    output = _attend_blocks(
        softcap,
        split_into_blocks(q) * head_size**-0.5,
        split_into_blocks(k),
        split_into_blocks(v),
        first_keys.reshape(-1, BLOCK_SIZE),
        sink_logits,
    )
    output = output.reshape(-1, head_count, BLOCK_SIZE, head_size).swapaxes(1, 2)
    output = output.reshape(-1, head_count, head_size)
    return output[:token_count].reshape(q.shape).astype(q.dtype)


def _compute_scores(
    q: Blocks,
    k: Blocks,
    first_keys: FirstKeyIndices,
    q_block: Array,
    k_block: Array,
    softcap: float | None,
) -> Array:
    """Returns the masked scores of the blocks at the indices `q_block` and `k_block`."""
    key_indices = k_block * BLOCK_SIZE + jnp.arange(BLOCK_SIZE)
    query_indices = q_block * BLOCK_SIZE + jnp.arange(BLOCK_SIZE)
    mask = (first_keys[q_block][:, None] <= key_indices) & (key_indices <= query_indices[:, None])
    scores = apply_softcap(jnp.einsum("hqd,hkd->hqk", q[q_block], k[k_block]), softcap)
    group_size = q.shape[2] // BLOCK_SIZE
    return jnp.where(jnp.tile(mask, (group_size, 1)), scores, MASKED_LOGIT)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_blocks(softcap: float | None, *inputs: Array) -> Blocks:
    return _run_forward(softcap, *inputs)[0]


def _run_forward(
    softcap: float | None,
    q: Blocks,
    k: Blocks,
    v: Blocks,
    first_keys: FirstKeyIndices,
    sink_logits: Array,
) -> tuple[Blocks, tuple[Array, ...]]:
    def attend_query_block(q_block: Array) -> tuple[Array, Array]:
        def add_key_block(k_block: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            output, sum_exp, max_logit = carry
            scores = _compute_scores(q, k, first_keys, q_block, k_block, softcap)
            new_max_logit = jnp.maximum(max_logit, scores.max(-1, keepdims=True))
            exp_scores = jnp.exp(scores - new_max_logit)
            rescale = jnp.exp(max_logit - new_max_logit)
            output = output * rescale + exp_scores @ v[k_block]
            sum_exp = sum_exp * rescale + exp_scores.sum(-1, keepdims=True)
            return output, sum_exp, new_max_logit

        carry = (jnp.zeros(q.shape[1:]), jnp.ones(sink_logits.shape), jnp.float32(sink_logits))
        first_block = first_keys[q_block, 0] // BLOCK_SIZE
        output, sum_exp, max_logit = jax.lax.fori_loop(
            first_block, q_block + 1, add_key_block, carry
        )
        return output / sum_exp, max_logit + jnp.log(sum_exp)

    results = jax.lax.map(attend_query_block, jnp.arange(len(q)))
    output, logsumexp = checkpoint_name(results, "attended")
    return output, (q, k, v, first_keys, sink_logits, output, logsumexp)


def _run_backward(
    softcap: float | None, residuals: tuple[Array, ...], d_output: Blocks
) -> tuple[Array | None, ...]:
    q, k, v, first_keys, sink_logits, output, logsumexp = residuals
    delta = (d_output * output).sum(-1, keepdims=True)  # the paper's D

    def backpropagate_query_block(
        kv_gradients: tuple[Blocks, Blocks], q_block: Array
    ) -> tuple[tuple[Blocks, Blocks], Array]:
        # XLA's fast CPU matmul needs an untransposed left operand, so d_k and d_v are transposed.
        q_transposed = q[q_block].mT
        d_output_transposed = d_output[q_block].mT

        def add_key_block(k_block: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            d_q, d_k, d_v = carry
            scores = _compute_scores(q, k, first_keys, q_block, k_block, softcap)
            probs = jnp.exp(scores - logsumexp[q_block])
            d_probs = jnp.einsum("hqd,hkd->hqk", d_output[q_block], v[k_block])
            d_scores = probs * (d_probs - delta[q_block])
            if softcap:
                d_scores *= jnp.maximum(1 - (scores / softcap) ** 2, 0)
            d_k = d_k.at[k_block].add(q_transposed @ d_scores)
            d_v = d_v.at[k_block].add(d_output_transposed @ probs)
            return d_q + d_scores @ k[k_block], d_k, d_v

        first_block = first_keys[q_block, 0] // BLOCK_SIZE
        carry = (jnp.zeros(q.shape[1:]), *kv_gradients)
        d_q, d_k, d_v = jax.lax.fori_loop(first_block, q_block + 1, add_key_block, carry)
        return (d_k, d_v), d_q

    zeros = (jnp.zeros_like(k.mT), jnp.zeros_like(v.mT))
    (d_k, d_v), d_q = jax.lax.scan(backpropagate_query_block, zeros, jnp.arange(len(q)))
    d_sinks = -(jnp.exp(sink_logits - logsumexp) * delta).sum(0)
    return d_q, d_k.mT, d_v.mT, None, d_sinks


_attend_blocks.defvjp(_run_forward, _run_backward)
