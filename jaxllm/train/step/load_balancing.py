"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), and its metrics.

For one layer, the loss is `num_experts * sum(token_fraction * mean_probability)`, where the sum is
over experts and both factors cover the global batch. Given the global token counts it is a sum over
tokens, so its gradient does not depend on the split into micro-batches and devices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.config import ModelConfig
from jaxllm.model.decoder import Decoder
from jaxllm.model.feed_forward.moe import RoutingSums
from jaxllm.train.step.loss import Loss

_COUNTS_KEY = "routing.counts"
_PROBABILITIES_KEY = "routing.probabilities"


class RouterStats(NamedTuple):
    """The sums over the global batch that every micro-batch's gradient depends on."""

    loss_weight: Float[Array, ""]
    token_counts: Float[Array, "layers experts"]

    @classmethod
    def from_loss(cls, loss: Loss) -> "RouterStats":
        return jax.lax.stop_gradient(cls(loss.weight, loss.metrics[_COUNTS_KEY]))


def compute_loss_with_routing(model: Decoder, loss_fn: Callable[[Decoder], tuple]) -> Loss:
    """Returns `loss_fn(model)`, with the routing of all its forward passes added as metrics."""
    routings: list[RoutingSums] = []
    model.on_routing = routings.append
    loss = Loss(*loss_fn(model))
    if not routings:
        return loss
    counts, probabilities = zip(*routings, strict=True)
    sums: dict[str, Any] = {_COUNTS_KEY: sum(counts), _PROBABILITIES_KEY: sum(probabilities)}
    return loss._replace(metrics=loss.metrics | sums)


def compute_balancing_loss(
    config: ModelConfig, loss: Loss, global_stats: RouterStats
) -> Float[Array, ""]:
    """Computes one micro-batch's contribution to the load-balancing loss.

    Args:
        config: provides `active_experts` and the coefficient `balance_weight`.
        loss: the micro-batch's result of `compute_loss_with_routing`.
        global_stats: the sums over the global batch.

    Returns:
        The mean over layers, multiplied by the loss weight that the step later divides by.
    """
    counts = global_stats.token_counts
    expert_count = counts.shape[1]
    token_count = jnp.maximum(counts[0].sum() / config.active_experts, 1)
    token_fractions = counts / token_count
    expert_terms = token_fractions * loss.metrics[_PROBABILITIES_KEY] / token_count
    layer_losses = expert_terms.sum(1) * expert_count
    return config.balance_weight * global_stats.loss_weight * layer_losses.mean()


def summarize_metrics(means: dict[str, Array]) -> dict[str, Array]:
    """Replaces the routing arrays in `means` with scalars that equal 1 under uniform routing."""
    if _COUNTS_KEY not in means:
        return means
    metrics = dict(means)
    load = _normalize_per_layer(metrics.pop(_COUNTS_KEY))
    probabilities = _normalize_per_layer(metrics.pop(_PROBABILITIES_KEY))
    metrics["balance"] = (load * probabilities).mean()
    for statistic, layer_values in (("max", load.max(1)), ("min", load.min(1))):
        for layer_index, value in enumerate(layer_values):
            metrics[f"expert_load/{statistic}/{layer_index}"] = value
    return metrics


def _normalize_per_layer(values: Float[Array, "layers experts"]) -> Float[Array, "layers experts"]:
    return values / jnp.maximum(values.mean(1, keepdims=True), 1e-30)
