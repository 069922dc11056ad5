"""Proximal policy optimization (Schulman et al., 2017), with a value head on the policy."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpy.typing import NDArray

from jaxllm.config.align import PpoConfig
from jaxllm.data.layouts.sequences import Batch
from jaxllm.model.decoder import Decoder
from jaxllm.tasks.rl.on_policy import OnPolicyObjective, sum_over_tokens
from jaxllm.tasks.shared.policy import run_policy
from jaxllm.train.step.loss import Loss


class Ppo(OnPolicyObjective):
    settings_key = "ppo"
    settings: PpoConfig
    has_value_head = True

    def score(self, model: Decoder, batch: Batch) -> Float[Array, "example 2 seq"]:
        """Returns the log-probabilities and the values."""
        policy = run_policy(model, batch, self.settings.temperature)
        return jnp.stack([policy.logprobs, model.predict_values(policy.hidden)], axis=1)

    def compute_targets(self, rollout: Batch, rewards: NDArray) -> Batch:
        """Each token gets a KL penalty, and the last one the reward. NaN becomes the mean."""
        settings = self.settings
        mean_reward = np.nansum(rewards) / max(np.isfinite(rewards).sum(), 1)
        rewards = np.nan_to_num(rewards, nan=mean_reward)
        mask = rollout["weights"] > 0
        logprobs = rollout["current"][:, 0]
        values = rollout["current"][:, 1] * mask
        kl = logprobs - rollout["reference"][:, 0] if settings.kl else np.zeros_like(logprobs)
        is_last_token = mask & ~np.pad(mask[:, 1:], [(0, 0), (0, 1)])
        token_rewards = is_last_token * rewards[:, None] - settings.kl * kl
        advantages = compute_gae(token_rewards, values, mask, settings.gamma, settings.gae_lambda)
        sampled_advantages = advantages[mask]
        variance = sampled_advantages.var(ddof=min(len(sampled_advantages) - 1, 1))
        whitened = (advantages - sampled_advantages.mean()) / np.sqrt(variance + 1e-8)
        return {
            "advantages": whitened * mask,
            "values": values,
            "returns": advantages + values,
            "kl": kl,
        }

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        """The clipped surrogate loss + value_weight max((V - R)^2, (clip(V) - R)^2) / 2."""
        settings = self.settings
        policy = run_policy(model, batch, settings.temperature)
        ratios = jnp.exp(policy.logprobs - batch["sampled"])
        policy_losses = self.compute_token_losses(ratios, batch["advantages"], policy.logprobs)
        metrics = self.compute_token_metrics(ratios, batch["advantages"], policy.entropy)

        values = model.predict_values(policy.hidden)
        clipped_values = jnp.clip(
            values, batch["values"] - settings.value_clip, batch["values"] + settings.value_clip
        )
        returns = batch["returns"]
        value_losses = jnp.maximum((values - returns) ** 2, (clipped_values - returns) ** 2) / 2
        metrics["value_loss"] = value_losses
        if settings.kl:
            metrics["kl"] = batch["kl"]
        losses = policy_losses + settings.value_weight * value_losses
        return sum_over_tokens(batch["weights"], losses, metrics)


def compute_gae(
    rewards: NDArray, values: NDArray, mask: NDArray[np.bool_], gamma: float, gae_lambda: float
) -> NDArray:
    """Computes A(t) = r(t) + gamma V(t + 1) - V(t) + gamma lambda A(t + 1).

    Args:
        rewards: Each token's reward, of shape [example, seq].
        values: Each token's value, of the same shape.
        mask: True for sampled tokens. Elsewhere V and A are 0.
        gamma: The discount per token.
        gae_lambda: The lambda of generalized advantage estimation.

    Returns:
        The advantages, of shape [example, seq].
    """
    values = np.pad(np.where(mask, values, 0), [(0, 0), (0, 1)])
    td_errors = rewards + gamma * values[:, 1:] - values[:, :-1]
    advantages = np.zeros(values.shape)
    for position in reversed(range(mask.shape[1])):
        advantage = td_errors[:, position] + gamma * gae_lambda * advantages[:, position + 1]
        advantages[:, position] = np.where(mask[:, position], advantage, 0)
    return advantages[:, :-1]
