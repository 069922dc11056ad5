"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), on replies with a binary label."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import NDArray

from jaxllm.config import Config
from jaxllm.config.align import KtoConfig
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.examples import Examples
from jaxllm.data.layouts.sequences import Batch
from jaxllm.data.layouts.unpaired_preferences import (
    UnpairedPreferenceDataset,
    UnpairedPreferenceEncoder,
    UnpairedPreferences,
)
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.store.loss_mask import get_loss_mask
from jaxllm.data.store.token_store import TokenStore
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.perplexity import score_masked_examples
from jaxllm.model.decoder import Decoder
from jaxllm.model.spec import Params
from jaxllm.parallel.sharding import get_batch_sharding
from jaxllm.tasks.shared.pairwise import (
    PerExample,
    ReferenceObjective,
    ScoreReference,
    count_reply_tokens,
    get_pair_mask,
    to_mean_metrics,
)
from jaxllm.tasks.shared.reference_scores import ReferenceScores
from jaxllm.text.chat.conversations import read_message_texts, read_unpaired_preference
from jaxllm.train.components import Components, StepRunner
from jaxllm.train.device_loader import DeviceBatch
from jaxllm.train.objective import BatchFormat
from jaxllm.train.step.loss import Loss, Predictions


class Kto(ReferenceObjective):
    """An example's second side is its prompt with another example's reply, for the baseline."""

    settings_key = "kto"
    settings: KtoConfig
    dataset_format = DatasetFormat(
        lambda tokenizer, config: UnpairedPreferenceEncoder(tokenizer, config.data),
        partial(read_message_texts, read=lambda record: read_unpaired_preference(record)[0][0]),
        is_chat=True,
    )
    batch_format = BatchFormat(unit="examples", side_count=2)
    dataset_class = UnpairedPreferenceDataset
    dataset_types = ("pairs", "chats")

    def read_examples(self, store: TokenStore) -> Examples:
        return UnpairedPreferences.from_store(store)

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        return self._sum_losses(self._compute_log_ratios(model, batch), get_pair_mask(batch), batch)

    def predict(self, model: Decoder, batch: Batch) -> Predictions:
        rewards = self.settings.beta * self._compute_log_ratios(model, batch)
        return Predictions(rewards, batch["desirable"], get_pair_mask(batch) > 0)

    def build_components(self, config: Config) -> Components:
        return Components(_KlBaseline())

    def evaluate_examples(
        self, model: DeviceModel, examples: list[NDArray], score_reference: ScoreReference
    ) -> dict[str, float]:
        logprobs = score_masked_examples(model, examples).reshape(-1, 2)
        reference = score_reference()
        lengths = count_reply_tokens(examples)
        mismatched = {"weights": lengths[:, 1:, None], "reference": reference[:, 1:]}
        batch = {
            "baseline": estimate_kl_baseline(logprobs[:, 1:], mismatched),
            # The loss mask of an example's first token stores its label.
            "desirable": get_loss_mask(np.array([example[0] for example in examples[::2]])),
        }
        log_ratios = (logprobs - reference)[:, 0]
        return to_mean_metrics(self._sum_losses(log_ratios, np.ones(len(lengths)), batch))

    def _sum_losses(self, log_ratios: Any, mask: Any, batch: Batch) -> Loss:
        """weight (1 - sigmoid(sign beta (log ratio - baseline))); sign is -1 if undesirable.

        Args:
            log_ratios: log(p / p_reference) of each example's own reply, of shape [example].
            mask: 1 for an example and 0 for padding, of the same shape.
            batch: Holds `desirable` and `baseline`, of the same shape.
        """
        settings = self.settings
        is_desirable = batch["desirable"] > 0
        sign = jnp.where(is_desirable, 1, -1)
        margin = sign * settings.beta * (log_ratios - batch["baseline"])
        weights = jnp.where(is_desirable, settings.desirable_weight, settings.undesirable_weight)
        losses = weights * jax.nn.sigmoid(-margin)
        metrics = {"accuracy": margin > 0, "margin": margin, "kl": batch["baseline"]}
        sums = {name: (mask * value).sum() for name, value in metrics.items()}
        return Loss((mask * losses).sum(), mask.sum(), sums)

    def _compute_log_ratios(self, model: Decoder, batch: Batch) -> PerExample:
        matched = {name: array[:, :1] for name, array in batch.items() if array.ndim > 1}
        return (self.score(model, matched) - matched["reference"])[:, 0]


def estimate_kl_baseline(logprobs: Any, mismatched: Batch) -> PerExample:
    """Estimates KL(policy, reference) from prompts with other examples' replies.

    Args:
        logprobs: The policy's log-probabilities of those replies, of shape [example, 1].
        mismatched: Their `weights` [example, 1, seq] and `reference` scores [example, 1].

    Returns:
        The mean log ratio, clamped at 0 and repeated for each example.
    """
    mask = get_pair_mask(mismatched)
    log_ratios = (logprobs - mismatched["reference"])[:, 0]
    mean = (mask * log_ratios).sum() / jnp.maximum(mask.sum(), 1)
    return jnp.full(len(mask), jnp.maximum(mean, 0))


class _KlBaseline(ReferenceScores):
    """The baseline is a mean over the global batch, so it is computed before the step."""

    def get_extra_arrays(self, batch: Batch, batches: Batches, step: int) -> Batch:
        zeros = np.zeros(len(batch["tokens"]), np.float32)
        arrays = super().get_extra_arrays(batch, batches, step)
        # The dummy batch of a plan without data has no labels.
        return arrays | {"baseline": zeros, "desirable": batch.get("desirable", zeros)}

    def add_batch_statistics(
        self, runner: StepRunner, params: Params, batch: DeviceBatch
    ) -> DeviceBatch:
        sharding = get_batch_sharding(runner.mesh)
        mismatched = jax.jit(_get_mismatched_sides, out_shardings=sharding)(batch.arrays)
        logprobs = runner.score(params, batch._replace(arrays=mismatched))
        baseline = jax.jit(estimate_kl_baseline, out_shardings=sharding)(logprobs, mismatched)
        return batch._replace(arrays=batch.arrays | {"baseline": baseline})


def _get_mismatched_sides(batch: Batch) -> Batch:
    return {name: array[:, 1:] for name, array in batch.items() if array.ndim > 1}
