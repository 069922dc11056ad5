"""Per-token log-probabilities, for losses that are not linear in them.

Logits exist for one chunk of tokens at a time, and the backward pass recomputes them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxllm.kernels.chunking import TokenChunks
from jaxllm.kernels.lm_head import (
    HeadMatrix,
    HeadShard,
    Hidden,
    PerToken,
    Targets,
    map_over_head_shards,
)
from jaxllm.kernels.weight import Weight, to_weight
from jaxllm.parallel import context

_MIN_CHUNK_TOKENS = 256


def compute_token_logprobs(
    hidden: Hidden,
    lm_head: HeadMatrix | Weight,
    targets: Targets,
    loss_mask: Bool[Array, "*tokens"],
    max_logits_per_chunk: int,
    temperature: float,
) -> tuple[PerToken, PerToken]:
    """Scores `targets` under `softmax(hidden @ lm_head.T / temperature)`.

    Args:
        hidden: the final hidden states, [*tokens, hidden_size].
        lm_head: [vocab_size, hidden_size].
        targets: token ids, [*tokens].
        loss_mask: the tokens to score, [*tokens]. The others are sorted to the end, so that the
            LM head skips prompts and padding.
        max_logits_per_chunk: the largest number of logits that exist at a time.
        temperature: divides the logits.

    Returns:
        The log-probability of each target, and the entropy of each softmax, which has no
        gradient. Both are 0 outside `loss_mask`.
    """
    sequence_axis = loss_mask.ndim - 1
    local_hidden, local_targets, local_mask = (
        context.get_local_shard(x, sequence_axis) for x in (hidden, targets, loss_mask)
    )
    head_weight = to_weight(lm_head, hidden.dtype)
    local_results = _score_tokens(
        max_logits_per_chunk, temperature, local_hidden, head_weight, local_targets, local_mask
    )
    logprobs, entropy = (
        context.gather_shards(x, loss_mask.shape[-1], sequence_axis) for x in local_results
    )
    entropy = jax.lax.stop_gradient(entropy)
    return jnp.where(loss_mask, logprobs, 0), jnp.where(loss_mask, entropy, 0)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _score_tokens(
    max_logits_per_chunk: int, temperature: float, *inputs: Any
) -> tuple[PerToken, PerToken]:
    return _run_forward(max_logits_per_chunk, temperature, *inputs)[0]


def _run_forward(
    max_logits_per_chunk: int,
    temperature: float,
    hidden: Hidden,
    lm_head: Weight,
    targets: Targets,
    loss_mask: Array,
) -> tuple[Any, Any]:
    def compute_chunk(head: HeadShard, hidden: Hidden, targets: Targets) -> tuple[Any, None]:
        logits = head.compute_logits(hidden, in_float32=True) / temperature
        logsumexp = head.compute_logsumexp(logits)
        probs = jnp.exp(head.mask_padding(logits) - logsumexp[:, None])
        entropy = logsumexp - head.sum_over_shards((probs * logits).sum(1))
        logprobs = head.gather_target_logits(logits, targets) - logsumexp
        return (logprobs, entropy, logsumexp), None

    def compute_on_device(head: HeadShard, loss_mask: Array, *arrays: Array) -> tuple[Any, Any]:
        chunks = TokenChunks.from_loss_mask(
            loss_mask, head, max_logits_per_chunk, _MIN_CHUNK_TOKENS
        )
        return chunks.map(partial(compute_chunk, head), *arrays)

    (logprobs, entropy, logsumexp), _ = map_over_head_shards(
        compute_on_device, lm_head, loss_mask, hidden, targets
    )
    return (logprobs, entropy), (lm_head, loss_mask, hidden, targets, logsumexp)


def _run_backward(
    max_logits_per_chunk: int,
    temperature: float,
    residuals: Any,
    cotangents: tuple[PerToken, PerToken],
) -> tuple[Any, ...]:
    def compute_chunk(
        head: HeadShard, hidden: Hidden, targets: Targets, logsumexp: PerToken, weights: PerToken
    ) -> tuple[Hidden, HeadMatrix]:
        logits = head.compute_logits(hidden, in_float32=True) / temperature
        return head.compute_cross_entropy_gradients(
            hidden, logits, logsumexp, targets, weights, temperature
        )

    def compute_on_device(head: HeadShard, loss_mask: Array, *arrays: Array) -> tuple[Hidden, Any]:
        chunks = TokenChunks.from_loss_mask(
            loss_mask, head, max_logits_per_chunk, _MIN_CHUNK_TOKENS
        )
        d_hidden, d_head = chunks.map(partial(compute_chunk, head), *arrays)
        return head.sum_over_shards(d_hidden), d_head

    lm_head, *token_arrays = residuals
    d_logprobs, _ = cotangents
    weights = -d_logprobs / temperature  # a log-probability is a negated cross-entropy
    d_hidden, d_head = map_over_head_shards(compute_on_device, lm_head, *token_arrays, weights)
    return d_hidden, lm_head.make_cotangent(d_head), None, None


_score_tokens.defvjp(_run_forward, _run_backward)
