"""Samples the next token from logits. The filters match transformers' in order and in result."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxllm.errors import UserError

Logits = Float[Array, "batch vocab"]

_VOCAB_BLOCK_SIZE = 128
_PROBABILITY_BITS = 30  # the higher bits of a float32 between 0 and 1 are zero


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SamplingParams:
    """The sampling parameters, as inputs of a compiled program.

    Only a change of `top_k`, or of which fields are None, causes a recompilation.
    """

    temperature: float = 1.0  # 0 selects greedy decoding
    top_k: int = field(default=0, metadata={"static": True})  # 0 disables the filter
    top_p: float | None = None
    repetition_penalty: float | None = None

    def validate(self) -> "SamplingParams":
        """Validates the parameters.

        Returns:
            A copy in which the filters that would have no effect are disabled.

        Raises:
            UserError: if a parameter is out of range.
        """
        top_k = self.top_k
        top_p = 1.0 if self.top_p is None else float(self.top_p)
        penalty = 1.0 if self.repetition_penalty is None else float(self.repetition_penalty)
        for name, is_valid, valid_range in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", top_k >= 0, "0 or more"),
            ("top_p", 0 < top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", 0 < penalty < math.inf, "above 0"),
        ):
            if not is_valid:
                value = getattr(self, name)
                raise UserError(f"{name} cannot be {value}. It must be {valid_range}.")
        if self.temperature == 0:  # neither filter can remove the argmax
            top_k = 0
            top_p = 1.0
        return SamplingParams(
            temperature=float(self.temperature),
            top_k=top_k,
            top_p=None if top_p == 1 else top_p,
            repetition_penalty=None if penalty == 1 else penalty,
        )

    @property
    def effective_temperature(self) -> Array:
        """The temperature, or 1 for greedy decoding."""
        return jnp.where(self.temperature > 0, self.temperature, 1)

    def filter_logits(self, logits: Logits, seen: Bool[Array, "batch vocab"] | None) -> Logits:
        """Applies the repetition penalty, the temperature, top-k and top-p, in that order.

        Args:
            logits: the model's output for the next token.
            seen: which tokens occur in each sequence so far, or None to apply no penalty.

        Returns:
            The scaled logits, with -inf for the tokens that the filters remove.
        """
        penalty = self.repetition_penalty
        if seen is not None and penalty is not None:
            penalized_logits = jnp.where(logits < 0, logits * penalty, logits / penalty)
            logits = jnp.where(seen, penalized_logits, logits)
        logits = logits / self.effective_temperature
        if 0 < self.top_k < logits.shape[1]:
            top_logits, _ = jax.lax.top_k(logits, self.top_k)
            logits = jnp.where(logits >= top_logits.min(1, keepdims=True), logits, -jnp.inf)
        if self.top_p is not None:
            nucleus_mask = _compute_nucleus_mask(jax.nn.softmax(logits), self.top_p)
            logits = jnp.where(nucleus_mask, logits, -jnp.inf)
        return logits

    def sample_tokens(self, filtered_logits: Logits, keys: PRNGKeyArray) -> Int[Array, " batch"]:
        """Samples one token for each sequence, with one random key for each."""
        sampled_tokens = jax.vmap(_sample_categorical)(keys, filtered_logits)
        greedy_tokens = jnp.argmax(filtered_logits, axis=1)
        return jnp.where(self.temperature > 0, sampled_tokens, greedy_tokens)


def _sample_categorical(key: PRNGKeyArray, logits: Float[Array, " vocab"]) -> Int[Array, ""]:
    """Samples a block of the vocabulary, then a token within it, both by the Gumbel-max trick.

    Generating a random number for every token would take longer than running a small model.
    """
    padding = -len(logits) % _VOCAB_BLOCK_SIZE
    padded_logits = jnp.pad(logits, (0, padding), constant_values=-jnp.inf)
    blocks = padded_logits.reshape(-1, _VOCAB_BLOCK_SIZE)
    noise = jax.random.gumbel(key, (len(blocks) + _VOCAB_BLOCK_SIZE,))
    block_index = jnp.argmax(jax.nn.logsumexp(blocks, axis=1) + noise[_VOCAB_BLOCK_SIZE:])
    offset = jnp.argmax(blocks[block_index] + noise[:_VOCAB_BLOCK_SIZE])
    return block_index * _VOCAB_BLOCK_SIZE + offset


def _compute_nucleus_mask(
    probs: Float[Array, "batch vocab"], top_p: float
) -> Bool[Array, "batch vocab"]:
    """Selects the smallest set of tokens whose probabilities sum to at least `top_p`.

    Positive floats are ordered like their bit patterns, so a bitwise binary search finds the
    threshold without a sort.
    """
    prob_bits = jax.lax.bitcast_convert_type(probs, jnp.int32)

    def update_threshold(iteration: Array, threshold: Array) -> Array:
        candidate = threshold | (1 << (_PROBABILITY_BITS - 1 - iteration))
        total_prob = jnp.where(prob_bits >= candidate, probs, 0).sum(1, keepdims=True)
        return jnp.where(total_prob >= top_p, candidate, threshold)

    initial_threshold = jnp.zeros((len(probs), 1), jnp.int32)
    threshold = jax.lax.fori_loop(0, _PROBABILITY_BITS, update_threshold, initial_threshold)
    return prob_bits >= threshold
