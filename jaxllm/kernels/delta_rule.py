"""The gated delta rule (Yang et al., 2024, arXiv 2412.06464), a chunk of tokens at a time.

For each token, each head computes

    S <- exp(decay) S;    S <- S + beta k (v - S^T k)^T;    output = S^T q.

The corrections within a chunk solve one triangular system, so only S passes between chunks.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxllm.kernels.attention.cudnn import Heads

State = Float[Array, "batch heads key_size value_size"]
PerHead = Float[Array, "batch seq heads"]
CHUNK_SIZE = 64


def apply_delta_rule(
    q: Heads,
    k: Heads,
    v: Heads,
    decay: PerHead,
    beta: PerHead,
    starts_document: Bool[Array, "batch seq"],
    state: State,
) -> tuple[Heads, State]:
    """Applies the recurrence in float32.

    Args:
        q: [batch, seq, heads, key_size].
        k: [batch, seq, heads, key_size].
        v: [batch, seq, heads, value_size].
        decay: the logarithm of the forget gate, [batch, seq, heads].
        beta: the write strength, [batch, seq, heads].
        starts_document: the tokens before which the state is reset to zero, [batch, seq].
        state: the state before the first token, [batch, heads, key_size, value_size].

    Returns:
        The output, [batch, seq, heads, value_size], and the state after the last token.
    """
    batch_size, head_count, _, value_size = state.shape
    seq_len = q.shape[1]
    chunk_size = min(seq_len, CHUNK_SIZE)

    def split_into_chunks(x: Array) -> Array:
        """To [chunk, batch, heads, position, features]. Padding neither decays nor writes."""
        x = jnp.pad(jnp.float32(x), [(0, 0), (0, -seq_len % chunk_size), (0, 0), (0, 0)])
        return x.reshape(len(x), -1, chunk_size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    q, k, v, decay, beta, document_starts = map(
        split_into_chunks,
        (q, k, v, decay[..., None], beta[..., None], starts_document[..., None, None]),
    )
    document_indices = jnp.cumsum(document_starts, axis=-2)
    mask = (document_indices == document_indices.mT) & jnp.tri(chunk_size, dtype=bool)
    # Summed within each document, so that no rounding error crosses a boundary.
    cumulative_decay = jnp.where(mask, decay.mT, 0).sum(-1, keepdims=True)
    pairwise_decay = jnp.exp(jnp.where(mask, cumulative_decay - cumulative_decay.mT, -jnp.inf))
    # The fraction of the chunk's initial state that reaches each position.
    state_decay = jnp.where(document_indices == 0, jnp.exp(cumulative_decay), 0)

    # The paper's U and W: a chunk's corrections are U - W S for its initial state S.
    u = beta * v
    w = beta * state_decay * k
    if chunk_size > 1:
        inverse = _invert_unit_lower_triangular(beta * pairwise_decay * (k @ k.mT))
        u = inverse @ u
        w = inverse @ w

    def advance_state(
        state: State, chunk: tuple[Array, Array, Array, Array]
    ) -> tuple[State, tuple[State, Array]]:
        u, w, final_state_decay, decayed_keys = chunk
        corrections = u - w @ state
        return final_state_decay * state + decayed_keys @ corrections, (state, corrections)

    chunks = (u, w, state_decay[..., -1:, :], pairwise_decay[..., -1:, :] * k.mT)
    chunk_outputs: tuple[State, Array]
    final_state, chunk_outputs = jax.lax.scan(advance_state, state, chunks)
    initial_states, corrections = chunk_outputs
    inter_chunk_output = (state_decay * q) @ initial_states
    intra_chunk_output = (pairwise_decay * (q @ k.mT)) @ corrections
    output = (inter_chunk_output + intra_chunk_output).transpose(1, 0, 3, 2, 4)
    return output.reshape(batch_size, -1, head_count, value_size)[:, :seq_len], final_state


def apply_reference_delta_rule(
    q: Heads,
    k: Heads,
    v: Heads,
    decay: PerHead,
    beta: PerHead,
    starts_document: Bool[Array, "batch seq"],
    state: State,
) -> tuple[Heads, State]:
    """The recurrence token by token, with the arguments and results of `apply_delta_rule`."""

    def advance_state(state: State, token: tuple[Array, ...]) -> tuple[State, Array]:
        q, k, v, decay, beta, starts_document = token
        decayed_state = jnp.exp(decay)[..., None, None] * state
        state = jnp.where(starts_document[:, None, None, None], 0, decayed_state)
        correction = beta[..., None] * (v - jnp.einsum("bhkv,bhk->bhv", state, k))
        state += k[..., :, None] * correction[..., None, :]
        return state, jnp.einsum("bhkv,bhk->bhv", state, q)

    tokens = tuple(jnp.swapaxes(x, 0, 1) for x in (q, k, v, decay, beta, starts_document))
    state, output = jax.lax.scan(advance_state, state, tokens)
    return output.swapaxes(0, 1), state


def _invert_unit_lower_triangular(system: Array) -> Array:
    """Inverts the identity plus the strictly lower triangle of `system`."""
    if jax.default_backend() == "cpu":  # the solve would call LAPACK, which can hang a train step
        return _invert_by_doubling(jnp.tril(system, -1))
    identity = jnp.broadcast_to(jnp.eye(system.shape[-1]), system.shape)
    return jax.lax.linalg.triangular_solve(
        system, identity, left_side=True, lower=True, unit_diagonal=True
    )


@jax.custom_jvp
def _invert_by_doubling(strictly_lower: Array) -> Array:
    """Each level merges the inverses of adjacent diagonal blocks into one of twice the size."""
    size = strictly_lower.shape[-1]
    indices = np.arange(size)
    differing_bits = indices[:, None] ^ indices  # the highest is the level that joins two indices
    inverse = jnp.eye(size) - strictly_lower * (differing_bits == 1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= inverse @ (strictly_lower * (differing_bits >> level == 1)) @ inverse
    return inverse


_invert_by_doubling.defjvps(lambda tangent, inverse, _: -inverse @ tangent @ inverse)
