"""Text classification from the hidden state of the last token."""

from typing import Any

import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray
from numpy.typing import NDArray

from jaxllm.config import Config
from jaxllm.data.layouts.sequences import Batch
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.prepare.encoders import ClassEncoder
from jaxllm.infer import predict
from jaxllm.infer.device_model import DeviceModel
from jaxllm.model.decoder import Decoder
from jaxllm.tasks.shared.examples import UNPACKED_LAYOUTS, ExampleObjective
from jaxllm.text.records.fields import Record
from jaxllm.text.records.labels import read_inputs
from jaxllm.train.objective import Constraints
from jaxllm.train.step.loss import Loss, Predictions
from jaxllm.train.step.step_objective import EvaluationSpec


def compute_class_metrics(predicted: NDArray, labels: NDArray) -> dict[str, float]:
    """Computes accuracy and macro-F1.

    Args:
        predicted: The predicted class of each example, of shape [example].
        labels: The true class of each example, of shape [example].

    Returns:
        `accuracy`, and `macro_f1`: the mean F1 of the classes that occur in either argument.
    """
    class_count = max(predicted.max(), labels.max()) + 1
    predicted_counts = np.bincount(predicted, minlength=class_count)
    total_counts = predicted_counts + np.bincount(labels, minlength=class_count)
    true_positives = np.bincount(labels[predicted == labels], minlength=class_count)
    occurs = total_counts > 0
    f1 = 2 * true_positives[occurs] / total_counts[occurs]
    return {"accuracy": float(true_positives.sum() / len(labels)), "macro_f1": float(f1.mean())}


class Classify(ExampleObjective):
    """A sequence holds one text. Only its last token has a weight, and its target is the class."""

    constraints = Constraints(
        UNPACKED_LAYOUTS, ("data.overlong", "data.label_field", "model.labels")
    )
    dataset_format = DatasetFormat(
        lambda tokenizer, config: ClassEncoder(tokenizer, config.data, config.model.labels or ()),
        read_inputs,
        is_labelled=True,
    )
    evaluation = EvaluationSpec(
        compute_metrics=lambda logits, labels: compute_class_metrics(logits.argmax(1), labels)
    )
    highlights_targets = True

    def get_planning_sizes(self, seq_len: int) -> dict[str, Any]:
        return super().get_planning_sizes(seq_len) | {"model.labels": ["0", "1"]}

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        """-log softmax(logits)[label]."""
        logits = model.class_scores(batch["tokens"], batch["segments"], batch["positions"], key)
        labels = _get_labels(batch)
        weights = batch["weights"].sum(1)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        is_correct = logits.argmax(1) == labels
        metrics = {"accuracy": (weights * is_correct).sum()}
        return Loss((weights * losses).sum(), weights.sum(), metrics)

    def predict(self, model: Decoder, batch: Batch) -> Predictions:
        logits = model.class_scores(batch["tokens"], batch["segments"], batch["positions"])
        return Predictions(logits, _get_labels(batch), batch["weights"].any(1))

    def predict_records(
        self, model: DeviceModel, config: Config, records: list[Record], **options: Any
    ) -> list[dict[str, Any]]:
        return predict.predict_labels(model, config.data, records)


def _get_labels(batch: Batch) -> Int[Array, " example"]:
    return (batch["targets"] * (batch["weights"] > 0)).sum(1)
