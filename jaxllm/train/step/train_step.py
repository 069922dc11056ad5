"""The train step and the evaluation steps, as pure functions that every objective shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PRNGKeyArray

from jaxllm.config import OptimizerConfig
from jaxllm.data.layouts.sequences import Batch
from jaxllm.kernels.weight import Weight
from jaxllm.model.decoder import Decoder
from jaxllm.model.spec import ModelSpec, Params
from jaxllm.parallel.mesh import TENSOR
from jaxllm.parallel.sharding import get_partition_spec, map_per_device
from jaxllm.train.step.gradients import (
    FrozenModel,
    FrozenModels,
    accumulate_gradients,
    get_gather_specs,
)
from jaxllm.train.step.load_balancing import summarize_metrics
from jaxllm.train.step.loss import Loss, LossFunction, Predictions, to_loss
from jaxllm.train.step.optimizer import CustomOptimizer, make_optimizer
from jaxllm.train.step.step_objective import StepObjective


class TrainState(NamedTuple):
    params: Params
    optimizer: Any
    fp8_state: Params  # see `Precision.init_state`; empty in other precisions


@dataclass(frozen=True)
class Step:
    """The pure functions of a run, which `StepCompiler` compiles."""

    spec: ModelSpec
    objective: StepObjective
    optimizer: OptimizerConfig
    shard_count: int  # devices along the batch axis
    micro_batch_size: int  # sequences that one device processes at a time
    custom_optimizer: CustomOptimizer | None = None
    custom_loss: LossFunction | None = None

    @property
    def custom_components(self) -> list[str]:
        """The `Trainer` arguments that replace a default. A checkpoint stores only their names."""
        components = {"loss": self.custom_loss, "optimizer": self.custom_optimizer}
        return [name for name, component in components.items() if component is not None]

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        if self.custom_loss:
            return to_loss(self.custom_loss(model, batch, key))
        return self.objective.compute_loss(model, batch, key)

    def init_optimizer_state(self, params: Params) -> tuple[Any, Params]:
        """Returns the initial `TrainState.optimizer` and `TrainState.precision`."""
        matrices = {
            name: params[name]
            for name, spec in self.spec.param_specs.items()
            if spec.role == "matrix"
        }
        optimizer = make_optimizer(self.optimizer, self.spec, 0.0, self.custom_optimizer)
        optimizer_state = optimizer.init(self.get_trainable_params(params))
        return optimizer_state, self.spec.execution.precision.init_state(matrices)

    def get_trainable_params(self, params: Params) -> Params:
        """Drops the frozen parameters, which have neither gradients nor optimizer state."""
        return {name: params[name] for name in self.spec.trainable_specs}

    def train(
        self, state: TrainState, batch: Batch, learning_rate: Array, seed: Array
    ) -> tuple[TrainState, dict[str, Array]]:
        """Applies one update, or none if the loss or a gradient is not finite.

        Args:
            state: The state before the update.
            batch: The global batch.
            learning_rate: A scalar.
            seed: The dropout key's data, uint32 of shape [2].

        Returns:
            The next state, and scalar metrics that include `loss`, `grad_norm` and `finite`.
        """
        key = jax.random.wrap_key_data(seed)
        loss, grads, precision_state = self.compute_gradients(state, batch, key)
        grad_norm = optax.tree.norm(grads)
        max_norm = self.optimizer.max_grad_norm
        if max_norm:
            grads = optax.tree.scale(max_norm / jnp.maximum(grad_norm, max_norm), grads)

        optimizer = make_optimizer(self.optimizer, self.spec, learning_rate, self.custom_optimizer)
        previous = state._replace(params=self.get_trainable_params(state.params))
        updates, optimizer_state = optimizer.update(grads, state.optimizer, previous.params)
        params = optax.apply_updates(previous.params, updates)
        updated = TrainState(params, optimizer_state, precision_state)

        # Quantization saturates an infinity, which is then visible only in the precision state.
        is_finite = jnp.isfinite(grad_norm + loss.total + optax.tree.sum(precision_state))
        sums = {"loss": loss.total, **loss.metrics}
        means = {name: total / _get_denominator(loss.weight) for name, total in sums.items()}
        selected = optax.tree.where(is_finite, updated, previous)
        metrics = summarize_metrics(means) | {"grad_norm": grad_norm, "finite": is_finite}
        return selected._replace(params=state.params | selected.params), metrics

    def compute_gradients(
        self, state: TrainState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Loss, Params, Params]:
        """Accumulates gradients over all micro-batches and devices.

        Returns:
            The summed loss, the float32 gradient of its mean, and the next precision state.
        """
        loss, gradients = accumulate_gradients(
            self.spec,
            self.compute_loss,
            state.params,
            state.fp8_state,
            batch,
            self.micro_batch_size,
            key,
        )
        totals = {name: gradients[name].total for name in self.spec.trainable_specs}
        grads = optax.tree.scale(1 / _get_denominator(loss.weight), totals)
        return loss, grads, self.spec.execution.precision.update_state(state.fp8_state, gradients)

    def evaluate(self, params: Params, batch: Batch) -> Loss:
        """Sums the loss over `batch`. It never uses fp8, so it scores the exported model."""

        def evaluate_micro_batch(model: Decoder, micro_batch: Batch) -> Loss:
            return self.compute_loss(model, micro_batch, None)

        return jax.tree.map(jnp.sum, self._map_micro_batches(evaluate_micro_batch, params, batch))

    def predict(self, params: Params, batch: Batch) -> tuple[Loss, Predictions]:
        """Returns the result of `evaluate`, and the predictions in micro-batch order."""

        def predict_micro_batch(model: Decoder, micro_batch: Batch) -> tuple[Loss, Predictions]:
            loss = self.compute_loss(model, micro_batch, None)
            return loss, self.objective.predict(model, micro_batch)

        losses, predictions = self._map_micro_batches(predict_micro_batch, params, batch)
        loss = jax.tree.map(jnp.sum, losses)
        return loss, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), predictions)

    def score(self, params: Params, batch: Batch) -> Array:
        """Returns the objective's `score` of each sequence, in batch order."""
        scores = self._map_micro_batches(self.objective.score, params, batch)
        by_shard = scores.reshape(len(scores), self.shard_count, self.micro_batch_size, -1)
        return by_shard.swapaxes(0, 1).reshape(-1, *scores.shape[2:])

    def _map_micro_batches(
        self, function: Callable[[Decoder, Batch], Any], params: Params, batch: Batch
    ) -> Any:
        """Applies `function` to each micro-batch of each device's shard of `batch`.

        Returns:
            The results. Axis 0 is the micro-batch, and axis 1 concatenates the devices' results.
        """
        _, param_specs, sharded_axes = get_gather_specs(self.spec, params)
        batch, frozen_models = FrozenModels.split_frozen_models(batch)

        def run_on_device(
            local_params: Params, local_batch: Batch, local_frozen: dict[str, FrozenModel]
        ) -> Any:
            weights = {
                name: Weight(shard, sharded_axis=sharded_axes[name])
                for name, shard in local_params.items()
            }
            model = self.spec.build(weights)
            micro_batches = jax.tree.map(
                lambda x: x.reshape(-1, self.micro_batch_size, *x.shape[1:]), local_batch
            )

            def run_micro_batch(micro_batch: Batch) -> Any:
                inputs = micro_batch | frozen_models.build_local_models(local_frozen)
                return jax.tree.map(jnp.atleast_1d, function(model, inputs))

            return jax.lax.map(run_micro_batch, micro_batches)

        batch_spec = get_partition_spec(["batch"], batch["tokens"].shape)
        input_specs = (param_specs, batch_spec, frozen_models.specs)
        run = map_per_device(run_on_device, input_specs, P(None, *batch_spec), [TENSOR])
        return run(self.spec.cast_for_compute(params), batch, frozen_models.global_models)


def _get_denominator(weight: Array) -> Array:
    return jnp.where(weight > 0, weight, 1)
