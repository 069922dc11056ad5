"""Computes the loss and the metrics on validation batches."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial

import jax
import numpy as np

from jaxllm.data.batching.batches import Batches
from jaxllm.data.batching.prefetch import prefetch_batches
from jaxllm.data.layouts.sequences import Batch
from jaxllm.errors import UserError
from jaxllm.model.spec import Params
from jaxllm.parallel import hosts
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.train.components import ComputeMetrics, EvalPrediction, ShouldStop, StepRunner
from jaxllm.train.step.loss import Loss


def evaluate_batches(
    runner: StepRunner,
    params: Params,
    batches: Batches,
    tokenizer: Tokenizer,
    compute_metrics: ComputeMetrics | None,
    should_stop: ShouldStop,
) -> dict[str, float]:
    """Evaluates one epoch of `batches`. Every target counts once, whatever the batch size.

    Args:
        runner: The engine.
        params: The parameters to evaluate.
        batches: The validation data.
        tokenizer: Counts the targets' bytes. Bits per byte are comparable across tokenizers.
        compute_metrics: The user's function of all predictions, which runs on the primary host.
        should_stop: Is called after each batch.

    Returns:
        Metrics whose names start with `eval_`, or none if `should_stop` returned True.
    """
    spec = runner.step.objective.evaluation
    has_bits_per_byte = spec.has_bits_per_byte and not runner.step.custom_loss
    losses = []
    batch_predictions = []
    byte_count = 0
    steps = range(1, batches.steps_per_epoch + 1)
    with prefetch_batches(partial(runner.load_batch, batches), steps) as device_batches:
        for batch in device_batches:
            if spec.compute_metrics or compute_metrics:
                loss, (predictions, labels, mask) = jax.device_get(runner.predict(params, batch))
                batch_predictions.append((predictions[mask], labels[mask]))
            else:
                loss = runner.evaluate(params, batch)
            losses.append(loss)
            if has_bits_per_byte:
                byte_count += _count_target_bytes(tokenizer, batch.on_host)
            jax.block_until_ready(losses[-3:-2])  # keeps at most two batches queued
            if should_stop():
                return {}

    sums = _sum_losses(losses)
    weight = sums.pop("weight") or 1
    metrics = {name: total / weight for name, total in sums.items()}
    if has_bits_per_byte:
        global_byte_count = sum(hosts.run_and_all_gather(lambda: int(byte_count)))
        metrics["bits_per_byte"] = sums["loss"] / math.log(2) / max(global_byte_count, 1)
    if batch_predictions:
        prediction = EvalPrediction(*map(np.concatenate, zip(*batch_predictions, strict=True)))
        if spec.compute_metrics:
            metrics |= spec.compute_metrics(*prediction)
        if compute_metrics:
            metrics |= hosts.run_on_primary_and_broadcast(
                lambda: _to_floats(compute_metrics(prediction))
            )
    return {f"eval_{name}": value for name, value in metrics.items()}


def _count_target_bytes(tokenizer: Tokenizer, batch: Batch) -> int:
    loss_mask = batch["weights"] > 0
    return tokenizer.count_bytes(batch["tokens"][loss_mask], batch["targets"][loss_mask])


def _sum_losses(losses: list[Loss]) -> Counter[str]:
    """Sums in float64, on the host."""
    sums: Counter[str] = Counter()
    for loss in jax.device_get(losses):
        values = {"loss": loss.total, "weight": loss.weight, **loss.metrics}
        sums.update({name: float(value) for name, value in values.items()})
    return sums


def _to_floats(metrics: Mapping[str, float]) -> dict[str, float]:
    try:
        return {name.removeprefix("eval_"): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            f"compute_metrics must return names with a number each, not {repr(metrics)[:80]}."
        ) from None
