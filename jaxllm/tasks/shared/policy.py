"""A model's log-probabilities of given replies, for preference and RL objectives."""

from typing import NamedTuple

from jaxtyping import Array, Float

from jaxllm.data.layouts.sequences import Batch
from jaxllm.kernels.logprobs import compute_token_logprobs
from jaxllm.model.decoder import Decoder, Hidden

PerToken = Float[Array, "example seq"]


class PolicyOutput(NamedTuple):
    logprobs: PerToken  # 0 outside the replies
    entropy: PerToken
    hidden: Hidden


def run_policy(model: Decoder, batch: Batch, temperature: float = 1.0) -> PolicyOutput:
    """Scores the targets of `batch` that have a positive weight, always without dropout.

    Args:
        model: The policy or its reference.
        batch: Arrays of shape [example, seq].
        temperature: Divides the logits.
    """
    hidden = model(batch["tokens"], batch["segments"], batch["positions"])
    logprobs, entropy = compute_token_logprobs(
        hidden,
        model.output_matrix,
        batch["targets"],
        batch["weights"] > 0,
        model.execution.max_logits_per_chunk,
        temperature,
    )
    return PolicyOutput(logprobs, entropy, hidden)
