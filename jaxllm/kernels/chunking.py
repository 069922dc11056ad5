"""Splits one device's tokens into chunks, which bounds the memory of their logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxllm.kernels.lm_head import HeadMatrix, HeadShard

_MAX_CHUNKS_FOR_SKIPPING = 8


@dataclass(frozen=True)
class TokenChunks:
    """A partition of one device's tokens into chunks of equal size.

    Attributes:
        token_shape: the leading dimensions of every per-token array.
        chunk_count: the number of chunks.
        order: if set, the permutation that sorts the tokens outside the loss mask to the end.
        active_chunk_count: with `order`, the number of chunks that must be computed.
    """

    token_shape: tuple[int, ...]
    chunk_count: int
    order: Int[Array, " tokens"] | None = None
    active_chunk_count: Array | None = None

    @classmethod
    def from_loss_mask(
        cls,
        loss_mask: Array,
        head: HeadShard,
        max_logits_per_chunk: int,
        min_chunk_tokens: int | None,
    ) -> Self:
        """Chooses the chunks.

        Args:
            loss_mask: nonzero for the tokens that must be computed, [*tokens].
            head: the shard whose logits are computed.
            max_logits_per_chunk: the largest number of logits in a chunk.
            min_chunk_tokens: None computes every token. Otherwise the tokens are split further,
                down to this size, so that chunks outside `loss_mask` can be skipped.
        """
        token_count = loss_mask.size
        logit_count = token_count * len(head.matrix)
        chunk_count = min(token_count, -(-logit_count // max_logits_per_chunk))
        if min_chunk_tokens is None:
            return cls(loss_mask.shape, chunk_count)
        skippable_count = min(token_count // min_chunk_tokens, _MAX_CHUNKS_FOR_SKIPPING)
        chunk_count = max(chunk_count, skippable_count)
        chunk_size = -(-token_count // chunk_count)
        active_chunk_count = -(-jnp.count_nonzero(loss_mask) // chunk_size)
        if head.shard_count > 1:
            # A chunk then contains collectives, which all devices must run equally often.
            manual_axes = jax.sharding.get_abstract_mesh().manual_axes
            active_chunk_count = jax.lax.pmax(active_chunk_count, manual_axes)
        order = jnp.argsort(loss_mask.ravel() == 0)
        return cls(loss_mask.shape, chunk_count, order, active_chunk_count)

    def map(
        self, compute_chunk: Callable[..., tuple[Any, HeadMatrix | None]], *token_arrays: Array
    ) -> tuple[Any, HeadMatrix | None]:
        """Calls `compute_chunk` on each chunk of `token_arrays`.

        Args:
            compute_chunk: returns a pytree of per-token arrays, and the LM head's gradient or None.
            *token_arrays: each has the shape [*token_shape, ...].

        Returns:
            The per-token arrays of all tokens, with 0 for skipped ones, and the summed gradient.
        """
        chunked_arrays = [self._split(x) for x in token_arrays]
        compute_chunk = jax.jit(compute_chunk)  # one trace serves `eval_shape` and the loop
        first_chunk = [x[0] for x in chunked_arrays]
        if self.chunk_count == 1:
            results, d_head = compute_chunk(*first_chunk)
            return jax.tree.map(self._restore_order, results), d_head

        def accumulate_chunk(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            results, d_head = carry
            chunk_results, chunk_d_head = compute_chunk(*(x[index] for x in chunked_arrays))
            d_head = jax.tree.map(jnp.add, d_head, chunk_d_head)
            results = jax.tree.map(lambda x, chunk: x.at[index].set(chunk), results, chunk_results)
            return results, d_head

        abstract_results, abstract_d_head = jax.eval_shape(compute_chunk, *first_chunk)
        initial_carry = (
            jax.tree.map(
                lambda x: jnp.zeros((self.chunk_count, *x.shape), x.dtype), abstract_results
            ),
            jax.tree.map(jnp.zeros_like, abstract_d_head),
        )
        stop = self.chunk_count if self.active_chunk_count is None else self.active_chunk_count
        results, d_head = jax.lax.fori_loop(0, stop, accumulate_chunk, initial_carry)
        results = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)
        return jax.tree.map(self._restore_order, results), d_head

    def _split(self, x: Array) -> Array:
        """[*token_shape, ...] to [chunk_count, chunk_size, ...], padded with zeros."""
        x = jnp.asarray(x).reshape(-1, *x.shape[len(self.token_shape) :])
        if self.order is not None:
            x = x.at[self.order].get(unique_indices=True, mode="promise_in_bounds")
        x = jnp.pad(x, [(0, -len(x) % self.chunk_count)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(self.chunk_count, -1, *x.shape[1:])

    def _restore_order(self, x: Array) -> Array:
        """[padded tokens, ...] to [*token_shape, ...]."""
        x = x[: math.prod(self.token_shape)] if self.order is None else x[jnp.argsort(self.order)]
        return x.reshape(*self.token_shape, *x.shape[1:])
