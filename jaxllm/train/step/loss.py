"""The values that a loss function returns to the train step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxllm.data.layouts.sequences import Batch
from jaxllm.errors import UserError
from jaxllm.model.decoder import Decoder

LossFunction = Callable[[Decoder, Batch, PRNGKeyArray | None], tuple]

_RESERVED_METRIC_NAMES = {
    "loss",
    "weight",
    "step",
    "lr",
    "tokens",
    "grad_norm",
    "finite",
    "padding",
    "mfu",
    "skipped_steps",
}
_INVALID_RESULT_MESSAGE = (
    "loss must return (sum, weight) or (sum, weight, {name: sum}), all scalars. A mean would "
    "depend on the micro-batch size, so the train step divides by the total weight itself."
)


class Loss(NamedTuple):
    """Sums over examples. The step adds them over micro-batches and devices, and divides once."""

    total: Float[Array, ""]
    weight: Float[Array, ""]  # the denominator, which must not depend on the parameters
    metrics: dict[str, Float[Array, ""]]


class Predictions(NamedTuple):
    """The inputs of metrics such as F1. Each array has a leading axis of examples."""

    predictions: Array
    labels: Array
    mask: Bool[Array, "example ..."]  # selects from `predictions` and `labels`


def to_loss(result: Any) -> Loss:
    """Validates the result of a custom loss function, and casts it to float32.

    Args:
        result: `(sum, weight)` or `(sum, weight, {name: sum})`.

    Raises:
        UserError: if `result` has another structure, a value is not a scalar, or a metric has a
            reserved name.
    """
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise UserError(_INVALID_RESULT_MESSAGE)
    total, weight = result[:2]
    metrics = result[2] if len(result) == 3 else {}
    if not isinstance(metrics, dict):
        raise UserError(_INVALID_RESULT_MESSAGE)
    if any(jnp.ndim(value) for value in (total, weight, *metrics.values())):
        raise UserError(_INVALID_RESULT_MESSAGE)
    reserved_names = _RESERVED_METRIC_NAMES & metrics.keys()
    if reserved_names:
        raise UserError(
            f"loss returns a metric named {min(reserved_names)}, which the trainer logs itself. "
            "Rename it."
        )
    float32_metrics = {name: jnp.float32(value) for name, value in metrics.items()}
    return Loss(jnp.float32(total), jnp.float32(weight), float32_metrics)
