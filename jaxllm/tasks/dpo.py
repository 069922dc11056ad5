"""Direct preference optimization (Rafailov et al., 2023), and its variants IPO, SimPO and ORPO."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import NDArray

from jaxllm.config import Config
from jaxllm.config.align import DpoConfig
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.sequences import Batch
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.prepare.encoders import PairEncoder
from jaxllm.data.store.loss_mask import get_token_ids, pack_loss_mask
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.perplexity import score_masked_examples
from jaxllm.model.decoder import Decoder
from jaxllm.tasks.shared.pairwise import (
    PerExample,
    PerSide,
    ReferenceObjective,
    ScoreReference,
    count_reply_tokens,
    flatten_sides,
    get_pair_mask,
    to_mean_metrics,
)
from jaxllm.tasks.shared.policy import run_policy
from jaxllm.tasks.shared.reference_scores import ReferenceScores
from jaxllm.text.chat.conversations import read_chosen, read_message_texts
from jaxllm.train.components import BatchPreparer, Components
from jaxllm.train.step.loss import Loss, Predictions


class Dpo(ReferenceObjective):
    """The losses of `dpo.loss`. To change the loss, override `compute_pair_losses`."""

    settings_key = "dpo"
    settings: DpoConfig
    dataset_format = DatasetFormat(
        lambda tokenizer, config: PairEncoder(tokenizer, config.data),
        partial(read_message_texts, read=read_chosen),
        is_chat=True,
    )

    def compute_rewards(self, logprobs: PerSide, lengths: PerSide, batch: Batch) -> PerSide:
        """beta log(p / p_reference), or beta log(p) / length for SimPO and ORPO.

        Args:
            logprobs: Each reply's log-probability, of shape [example, 2], chosen first.
            lengths: Each reply's token count, at least 1, of the same shape.
            batch: Holds `reference`, of the same shape, if the loss uses one.
        """
        if _uses_reference(self.settings):
            return self.settings.beta * (logprobs - batch["reference"])
        return self.settings.beta * logprobs / lengths

    def compute_pair_losses(self, rewards: PerSide, lengths: PerSide) -> PerExample:
        """Computes the loss of each pair.

        With m the chosen reward minus the rejected reward, and e the label smoothing:

            DPO:                          -(1 - e) log sigmoid(m) - e log sigmoid(-m)
            SimPO (Meng et al., 2024):    the same, with m - gamma for m
            IPO (Azar et al., 2023):      (m - 1/2)^2 / beta^2, each reward divided by its length
            ORPO (Hong et al., 2024):     -beta log sigmoid(log odds ratio)

        ORPO's negative log-likelihood term is added by the caller.

        Args:
            rewards: The result of `compute_rewards`, of shape [example, 2], chosen first.
            lengths: Each reply's token count, at least 1, of the same shape.

        Returns:
            The losses, of shape [example]. Those of padding are discarded.
        """
        settings = self.settings
        if settings.loss == "ipo":
            return ((_get_margin(rewards / lengths) - 0.5) / settings.beta) ** 2
        if settings.loss == "orpo":
            # A reply of probability 1 would have infinite odds.
            mean_logprobs = jnp.minimum(rewards / settings.beta, -1e-7)
            log_odds = mean_logprobs - jnp.log(-jnp.expm1(mean_logprobs))
            return -settings.beta * jax.nn.log_sigmoid(_get_margin(log_odds))
        margin = _get_margin(rewards)
        if settings.loss == "simpo":
            margin -= settings.gamma
        epsilon = settings.label_smoothing
        return -(1 - epsilon) * jax.nn.log_sigmoid(margin) - epsilon * jax.nn.log_sigmoid(-margin)

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        reply_weights = batch["weights"]
        if self.settings.loss != "orpo":
            return self._sum_pair_losses(self.score(model, batch), reply_weights.sum(2), batch)
        # ORPO's likelihood term covers the chosen side's prompt too.
        weights = reply_weights.at[:, 0].set(batch["segments"][:, 0] > 0)
        policy = run_policy(model, flatten_sides(batch | {"weights": weights}))
        token_logprobs = policy.logprobs.reshape(reply_weights.shape)
        logprobs = (token_logprobs * reply_weights).sum(2)
        batch = batch | {"chosen_logprob": token_logprobs[:, 0].sum(1)}
        return self._sum_pair_losses(logprobs, reply_weights.sum(2), batch)

    def predict(self, model: Decoder, batch: Batch) -> Predictions:
        mask = get_pair_mask(batch) > 0
        lengths = jnp.maximum(batch["weights"].sum(2), 1)
        rewards = self.compute_rewards(self.score(model, batch), lengths, batch)
        return Predictions(rewards, jnp.zeros(len(mask), int), mask)

    def build_components(self, config: Config) -> Components:
        if _uses_reference(self.settings):
            return Components(ReferenceScores(lambda stored: _uses_reference(stored.dpo)))
        if self.settings.loss == "orpo":
            return Components(_MeanChosenLength())
        return Components()

    def evaluate_examples(
        self, model: DeviceModel, examples: list[NDArray], score_reference: ScoreReference
    ) -> dict[str, float]:
        logprobs = score_masked_examples(model, examples).reshape(-1, 2)
        batch: dict[str, Any] = {}
        if _uses_reference(self.settings):
            batch["reference"] = score_reference()
        if self.settings.loss == "orpo":
            chosen = [pack_loss_mask(get_token_ids(example), True) for example in examples[::2]]
            batch["chosen_logprob"] = score_masked_examples(model, chosen)
            batch["mean_length"] = np.mean([len(example) - 1 for example in chosen])
        return to_mean_metrics(self._sum_pair_losses(logprobs, count_reply_tokens(examples), batch))

    def _sum_pair_losses(self, logprobs: Any, lengths: Any, batch: Batch) -> Loss:
        """Takes each reply's log-probability and token count, both of shape [example, 2]."""
        mask = lengths.any(1)
        lengths = jnp.maximum(lengths, 1)
        rewards = self.compute_rewards(logprobs, lengths, batch)
        losses = self.compute_pair_losses(rewards, lengths)
        if self.settings.loss == "orpo":
            losses -= batch["chosen_logprob"] / batch["mean_length"]
        chosen, rejected = rewards.T
        values = {
            "loss": losses,
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        sums = {name: jnp.where(mask, value, 0.0).sum() for name, value in values.items()}
        total = sums.pop("loss")
        return Loss(total, mask.sum(dtype=jnp.float32), sums)


class _MeanChosenLength(BatchPreparer):
    """ORPO's likelihood is a mean over the global batch's tokens, which no micro-batch sees."""

    def get_extra_arrays(self, batch: Batch, batches: Batches, step: int) -> Batch:
        lengths = np.count_nonzero(batches.get_batch(step)["segments"][:, 0], axis=1)
        mean_length = np.float32(lengths[lengths > 0].mean())
        return {"mean_length": np.full(len(batch["tokens"]), mean_length)}


def _uses_reference(settings: DpoConfig) -> bool:
    return settings.loss not in ("simpo", "orpo")


def _get_margin(values: PerSide) -> PerExample:
    return values[:, 0] - values[:, 1]
