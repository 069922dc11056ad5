"""The base class of GRPO and PPO."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array
from numpy.typing import NDArray

from jaxllm.config import Config
from jaxllm.config.align import RolloutConfig
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.sequences import Batch
from jaxllm.data.prepare.encoders import PromptEncoder
from jaxllm.errors import UserError
from jaxllm.model.decoder import Decoder
from jaxllm.tasks.rl.rollouts import RewardRollouts
from jaxllm.tasks.rl.sampling import PromptObjective
from jaxllm.tasks.shared.policy import PerToken, run_policy
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.train.components import Components
from jaxllm.train.objective import Defaults
from jaxllm.train.step.loss import Loss, Predictions


class OnPolicyObjective(PromptObjective):
    """Trains on rewarded completions with a clipped surrogate loss."""

    settings_key: ClassVar[str]
    settings: RolloutConfig
    defaults = Defaults(full_finetuning_lr=1e-6, lora_lr=1e-5)

    def __init__(self, settings: RolloutConfig) -> None:
        super().__init__(settings)
        self.batch_format = self.batch_format._replace(completion_count=settings.group_size)
        self.dataset_format = self.dataset_format._replace(
            build_encoder=self._build_encoder, keeps_fields=True
        )

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.settings.clip, 1 + self.settings.clip

    @abstractmethod
    def compute_targets(self, rollout: Batch, rewards: NDArray) -> Batch:
        """Computes, on the host, the inputs of the loss that depend on the whole rollout.

        Args:
            rollout: The sequences, with `sampled` (the sampler's log-probabilities) and `ended`
                (1 unless truncated). With a KL term, `reference` has the reference's `score`;
                with a value head, `current` has the policy's.
            rewards: Of shape [example]. NaN means that no reward applies.

        Returns:
            Arrays to add to `rollout`, including `advantages` of shape [example, seq].
        """

    def compute_token_losses(
        self, ratios: PerToken, advantages: PerToken, logprobs: PerToken
    ) -> PerToken:
        """Computes the policy-gradient loss of each token: -min(ratio A, clip(ratio) A).

        Args:
            ratios: The current probability over the probability at sampling, of shape
                [example, seq], or [example, 1] with `grpo.ratio=sequence`.
            advantages: Of shape [example, seq].
            logprobs: The current log-probabilities, of shape [example, seq], for subclasses.

        Returns:
            Finite losses of shape [example, seq]. Those outside the completions get weight 0.
        """
        clipped_ratios = jnp.clip(ratios, *self.clip_range)
        return -jnp.minimum(ratios * advantages, clipped_ratios * advantages)

    def compute_token_metrics(
        self, ratios: PerToken, advantages: PerToken, entropy: PerToken
    ) -> dict[str, PerToken]:
        is_clipped = jnp.clip(ratios, *self.clip_range) * advantages < ratios * advantages
        return {"clip_share": is_clipped, "entropy": entropy, "ratio": ratios}

    def score(self, model: Decoder, batch: Batch) -> Array:
        return run_policy(model, batch, self.settings.temperature).logprobs

    def predict(self, model: Decoder, batch: Batch) -> Predictions:
        return Predictions(self.score(model, batch), batch["targets"], batch["weights"] > 0)

    def build_components(self, config: Config) -> Components:
        rollouts = RewardRollouts(
            config, self.settings_key, self.compute_targets, self.has_value_head
        )
        return Components(rollouts=rollouts)

    def validate_config(self, config: Config) -> None:
        super().validate_config(config)
        if not (self.settings.rewards or config.resume_from):
            raise UserError(
                f"objective={config.objective} needs rewards, "
                f"as in {self.settings_key}.rewards=final_number."
            )

    def describe(self, config: Config, batches: Batches) -> Iterator[str]:
        settings = self.settings
        yield (
            f"Rollouts  {settings.group_size} completions of up to {settings.max_tokens:,} tokens "
            "for each prompt"
        )
        yield f"Updates   {settings.passes * settings.minibatches} a step"

    def _build_encoder(self, tokenizer: Tokenizer, config: Config) -> PromptEncoder:
        settings = getattr(config, self.settings_key)
        encoder = PromptEncoder(tokenizer, config.data).with_verifiers(settings.rewards)
        return encoder.with_tools(getattr(settings, "tools", ()))


def sum_over_tokens(weights: PerToken, losses: PerToken, metrics: dict[str, PerToken]) -> Loss:
    """Weights every sampled token equally, whatever the length of its completion."""
    sums = {name: (weights * value).sum() for name, value in metrics.items()}
    return Loss((weights * losses).sum(), weights.sum(), sums)
