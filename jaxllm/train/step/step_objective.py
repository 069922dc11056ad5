"""The part of an objective that the compiled steps and the evaluation use."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from jaxtyping import Array, PRNGKeyArray
from numpy.typing import NDArray

from jaxllm.data.layouts.sequences import Batch
from jaxllm.model.decoder import Decoder
from jaxllm.train.step.loss import Loss, Predictions


class EvaluationSpec(NamedTuple):
    """What an evaluation reports besides the loss and its metrics.

    Attributes:
        has_bits_per_byte: Whether the loss is the negative log-likelihood of the text.
        sample_prompts: The default of `train.sample_prompts`.
        compute_metrics: Maps all predictions and labels to metrics that are not sums, such as F1.
    """

    has_bits_per_byte: bool = False
    sample_prompts: tuple[str, ...] = ()
    compute_metrics: Callable[[NDArray, NDArray], dict[str, float]] | None = None


class StepObjective(Protocol):
    """`Objective` implements and documents these members."""

    evaluation: EvaluationSpec

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss: ...

    def predict(self, model: Decoder, batch: Batch) -> Predictions: ...

    def score(self, model: Decoder, batch: Batch) -> Array: ...
