"""Group relative policy optimization (Shao et al., 2024).

The loss is a mean over tokens, as in DAPO (Yu et al., 2025).
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import NDArray

from jaxllm.config.align import GrpoConfig
from jaxllm.data.layouts.sequences import Batch
from jaxllm.model.decoder import Decoder
from jaxllm.tasks.rl.on_policy import OnPolicyObjective, sum_over_tokens
from jaxllm.tasks.shared.policy import run_policy
from jaxllm.train.step.loss import Loss


class Grpo(OnPolicyObjective):
    """To change the policy-gradient term of the loss, override `compute_token_losses`."""

    settings_key = "grpo"
    settings: GrpoConfig

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.settings.clip, 1 + (self.settings.clip_high or self.settings.clip)

    def compute_targets(self, rollout: Batch, rewards: NDArray) -> Batch:
        settings = self.settings
        advantages = compute_group_advantages(
            rewards.reshape(-1, settings.group_size), divide_by_std=settings.normalize != "dr_grpo"
        )
        weights = rollout["weights"]
        if settings.skip_cut:
            weights = weights * rollout["ended"][:, None]
        token_fraction = max(weights.sum(), 1) / (len(weights) * settings.max_tokens)
        return {
            "advantages": advantages.reshape(-1, 1) * weights,
            "weights": weights,
            "token_fraction": np.full(len(weights), token_fraction),
        }

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        """The clipped surrogate loss + kl KL(policy, reference)."""
        settings = self.settings
        weights = batch["weights"]
        policy = run_policy(model, batch, settings.temperature)
        token_log_ratios = (policy.logprobs - batch["sampled"]) * weights
        log_ratios = token_log_ratios
        if settings.ratio == "sequence":  # GSPO (Zheng et al., 2025)
            lengths = jnp.maximum(weights.sum(1, keepdims=True), 1)
            log_ratios = token_log_ratios.sum(1, keepdims=True) / lengths
        ratios = jnp.exp(log_ratios)
        losses = self.compute_token_losses(ratios, batch["advantages"], policy.logprobs)
        metrics = self.compute_token_metrics(ratios, batch["advantages"], policy.entropy)
        if settings.kl:
            difference = batch["reference"] - policy.logprobs
            # The importance ratio makes the gradient that of the KL, although samples are fixed.
            metrics["kl"] = jnp.exp(token_log_ratios) * (jnp.expm1(difference) - difference)
            losses += settings.kl * metrics["kl"]
        if settings.normalize == "tokens":
            return sum_over_tokens(weights, losses, metrics)

        # Dr. GRPO (Liu et al., 2025) divides by `max_tokens` for each completion. The metrics
        # are rescaled so that they remain means over the sampled tokens.
        token_fraction = jnp.where(batch["token_fraction"] > 0, batch["token_fraction"], 1)
        metrics = {name: value / token_fraction[:, None] for name, value in metrics.items()}
        max_token_count = batch["segments"].any(1).sum() * settings.max_tokens
        loss = sum_over_tokens(weights, losses, metrics)
        return loss._replace(weight=jnp.float32(max_token_count))


def compute_group_advantages(rewards: NDArray, divide_by_std: bool = True) -> NDArray[np.float64]:
    """Computes (r - mean) / (std + 1e-4) within each group.

    Args:
        rewards: Of shape [group, completion]. As in TRL, the mean and the std exclude a NaN.
        divide_by_std: If False, the rewards are only centered.

    Returns:
        Advantages of the same shape, 0 where the reward is NaN.
    """
    masked = np.ma.masked_invalid(rewards.astype(np.float64))
    masked = masked - masked.max(1, keepdims=True)  # so that equal rewards give exactly 0
    scale = masked.std(1, ddof=1, keepdims=True) + 1e-4 if divide_by_std else 1
    return ((masked - masked.mean(1, keepdims=True)) / scale).filled(0)
