"""The LM head fused with its cross-entropy, so that logits exist for one chunk of tokens only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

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

_MIN_CHUNK_TOKENS = 1024  # enough to saturate an accelerator
# ((losses, gradient of the hidden states), gradient of the LM head). Only training has gradients.
ChunkResult = tuple[tuple[PerToken, Hidden | None], HeadMatrix | None]
ChunkFunction = Callable[..., ChunkResult]


def compute_reference_cross_entropy(
    hidden: Hidden, lm_head: HeadMatrix, targets: Targets, weights: PerToken
) -> Float[Array, ""]:
    logits = jnp.einsum("...d,vd->...v", hidden, lm_head, preferred_element_type=jnp.float32)
    target_logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], axis=-1)
    return -(target_logprobs[..., 0] * weights).sum()


def compute_linear_cross_entropy(
    hidden: Hidden,
    lm_head: HeadMatrix | Weight,
    targets: Targets,
    weights: PerToken,
    max_logits_per_chunk: int,
    sparse: bool = False,
) -> Float[Array, ""]:
    """Computes the cross-entropy of `hidden @ lm_head.T` without materializing all logits.

    Args:
        hidden: the final hidden states, [*tokens, hidden_size].
        lm_head: [vocab_size, hidden_size].
        targets: token ids, [*tokens].
        weights: loss weights, [*tokens]. They get no gradient.
        max_logits_per_chunk: the largest number of logits that exist at a time.
        sparse: whether to skip the LM head for most tokens whose weight is 0.

    Returns:
        The sum over tokens of `weight * -log softmax(logits)[target]`.
    """

    def compute_chunk(
        training: bool, head: HeadShard, hidden: Hidden, targets: Targets, weights: PerToken
    ) -> ChunkResult:
        logits = head.compute_logits(hidden)
        logsumexp = head.compute_logsumexp(logits)
        d_hidden = None
        d_head = None
        if training:
            d_hidden, d_head = head.compute_cross_entropy_gradients(
                hidden, logits, logsumexp, targets, weights
            )
        losses = (logsumexp - head.gather_target_logits(logits, targets)) * weights
        return (losses, d_hidden), d_head

    return sum_chunked_loss(
        compute_chunk, max_logits_per_chunk, sparse, [lm_head], hidden, targets, weights
    )


def sum_chunked_loss(
    compute_chunk: ChunkFunction,
    max_logits_per_chunk: int,
    sparse: bool,
    lm_heads: list[HeadMatrix | Weight],
    *token_arrays: Array,
) -> Float[Array, ""]:
    """Sums a loss over chunks of tokens.

    In training, the forward pass computes the gradients while a chunk's logits exist, and the
    backward pass only scales them.

    Args:
        compute_chunk: `(training, *head_shards, *token_arrays)` to a `ChunkResult`.
        max_logits_per_chunk: how many logits may exist at a time, over all `lm_heads`.
        sparse: whether to skip chunks in which all weights are 0.
        lm_heads: only the first gets a gradient.
        *token_arrays: the hidden states first, and the loss weights last. Only the first gets a
            gradient.

    Returns:
        The sum of the losses of all tokens.
    """
    head_count = len(lm_heads)
    min_chunk_tokens = _MIN_CHUNK_TOKENS if sparse else None

    def compute_on_device(training: bool, *arguments: Any) -> ChunkResult:
        heads = arguments[:head_count]
        local_arrays = arguments[head_count:]
        chunks = TokenChunks.from_loss_mask(
            local_arrays[-1], heads[0], max_logits_per_chunk // head_count, min_chunk_tokens
        )
        (losses, d_hidden), d_head = chunks.map(
            partial(compute_chunk, training, *heads), *local_arrays
        )
        return (losses, jax.tree.map(heads[0].sum_over_shards, d_hidden)), d_head

    sequence_axis = token_arrays[-1].ndim - 1
    hidden, *other_arrays = (context.get_local_shard(x, sequence_axis) for x in token_arrays)
    lm_head, *frozen_heads = (to_weight(matrix, hidden.dtype) for matrix in lm_heads)
    other_arrays, frozen_heads = jax.lax.stop_gradient((other_arrays, frozen_heads))
    local_loss = _sum_losses(compute_on_device, hidden, lm_head, other_arrays, frozen_heads)
    return context.sum_over_shards(local_loss)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_losses(
    kernel: ChunkFunction,
    hidden: Hidden,
    lm_head: Weight,
    other_arrays: list[Array],
    frozen_heads: list[Weight],
) -> Array:
    (losses, _), _ = map_over_head_shards(
        partial(kernel, False), lm_head, hidden, *other_arrays, frozen_heads=frozen_heads
    )
    return losses.sum()


def _run_forward(
    kernel: ChunkFunction,
    hidden: Hidden,
    lm_head: Weight,
    other_arrays: list[Array],
    frozen_heads: list[Weight],
) -> tuple[Array, Any]:
    (losses, d_hidden), d_head = map_over_head_shards(
        partial(kernel, True), lm_head, hidden, *other_arrays, frozen_heads=frozen_heads
    )
    return losses.sum(), (d_hidden, lm_head, d_head)


def _run_backward(
    kernel: ChunkFunction, residuals: tuple[Hidden, Weight, HeadMatrix], cotangent: Array
) -> tuple[Any, ...]:
    d_hidden, lm_head, d_head = residuals
    scaled_d_hidden = (d_hidden * cotangent).astype(d_hidden.dtype)
    return scaled_d_hidden, lm_head.make_cotangent(d_head * cotangent), None, None


_sum_losses.defvjp(_run_forward, _run_backward)
