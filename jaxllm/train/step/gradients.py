"""Gradient accumulation: each device loops over its micro-batches, then one reduction follows.

The loss is differentiated with respect to a float32 placeholder of zeros in each `Weight`, and not
with respect to its value. A gradient has the type of its variable, so it is then float32 although
the value is bfloat16.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PRNGKeyArray

from jaxllm.data.layouts.sequences import Batch
from jaxllm.kernels.weight import Gradient, Weight
from jaxllm.model.spec import ModelSpec, Params
from jaxllm.parallel.mesh import BATCH_AXES, TENSOR, WEIGHT_AXES
from jaxllm.parallel.sharding import (
    get_auto_axes,
    get_mesh_axes,
    get_partition_spec,
    map_per_device,
)
from jaxllm.train.step.load_balancing import (
    RouterStats,
    compute_balancing_loss,
    compute_loss_with_routing,
)
from jaxllm.train.step.loss import Loss, LossFunction

_FP8_ALIGNMENT = 16  # cuBLAS's fp8 matmul requires dimensions that are multiples of this

Gradients = dict[str, Gradient]
LossAndGradients = tuple[Loss, Gradients]


class GatherSpecs(NamedTuple):
    """How the parameters are sharded inside the per-device function of a step.

    Attributes:
        manual_axis_sizes: the mesh axes with explicit collectives, which are all but `tensor`.
        partition_specs: each parameter's partitioning over those axes.
        sharded_axes: each parameter's `Weight.sharded_axis`.
    """

    manual_axis_sizes: dict[str, int]
    partition_specs: dict[str, P]
    sharded_axes: dict[str, int | None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FrozenModel:
    """A model that the step runs but does not train, such as a teacher.

    It is passed as an entry of the batch, because a closure would embed its weights in the
    compiled program as constants.
    """

    params: Params
    spec: ModelSpec = dataclasses.field(metadata={"static": True})


class FrozenModels(NamedTuple):
    """The frozen models of a batch and their sharding, each by its key in the batch."""

    global_models: dict[str, FrozenModel]
    specs: dict[str, FrozenModel]  # with a `PartitionSpec` for each parameter
    sharded_axes: dict[str, dict[str, int | None]]

    @classmethod
    def split_frozen_models(cls, batch: Batch) -> tuple[Batch, "FrozenModels"]:
        """Returns `batch` without its `FrozenModel` entries, and those with their sharding."""
        arrays: Batch = {}
        models = cls({}, {}, {})
        for name, entry in batch.items():
            if isinstance(entry, FrozenModel):
                gather_specs = get_gather_specs(entry.spec, entry.params)
                models.global_models[name] = entry
                models.specs[name] = FrozenModel(gather_specs.partition_specs, entry.spec)
                models.sharded_axes[name] = gather_specs.sharded_axes
            else:
                arrays[name] = entry
        return arrays, models

    def build_local_models(self, local_shards: dict[str, FrozenModel]) -> dict[str, FrozenModel]:
        """Wraps one device's shards in `Weight`s, which are all-gathered when they are used."""
        return {
            name: FrozenModel(_wrap_shards(model.params, self.sharded_axes[name]), model.spec)
            for name, model in local_shards.items()
        }


def accumulate_gradients(
    model_spec: ModelSpec,
    loss_fn: LossFunction,
    params: Params,
    precision_state: Params,
    batch: Batch,
    micro_batch_size: int,
    key: PRNGKeyArray,
) -> LossAndGradients:
    """Sums the loss and its gradient over all sequences of the global batch.

    Along the `context` axis every device contributes the same loss and the same weight, so the
    sum leaves their ratio unchanged.

    Args:
        model_spec: the model to differentiate.
        loss_fn: maps a model, a micro-batch and a random key to a `Loss`.
        params: the global parameters, in their storage type.
        precision_state: the fp8 scaling state of each matrix, or empty.
        batch: arrays with a leading batch axis, and any `FrozenModel` entries.
        micro_batch_size: the number of sequences that a device processes at a time.
        key: the step's random key, from which each device and micro-batch derives its own.

    Returns:
        The summed loss, and each parameter's float32 gradient, sharded like the parameter.
    """
    manual_axis_sizes, partition_specs, sharded_axes = get_gather_specs(model_spec, params)
    manual_axes = tuple(manual_axis_sizes)
    batch, frozen_models = FrozenModels.split_frozen_models(batch)

    def compute_on_device(
        local_params: Params,
        precision_state: Params,
        local_batch: Batch,
        key: PRNGKeyArray,
        frozen_shards: dict[str, FrozenModel],
    ) -> LossAndGradients:
        shards = _wrap_shards(local_params, sharded_axes)
        weights = {
            name: _prepare_weight(model_spec, name, shard, precision_state.get(name))
            for name, shard in shards.items()
        }
        if manual_axes:
            key = jax.random.fold_in(key, jax.lax.axis_index(BATCH_AXES))

        def compute_loss(placeholders: Gradients, micro_batch: Batch, index: Array) -> Loss:
            differentiable_weights = {
                name: dataclasses.replace(weight, grad_placeholder=placeholders[name])
                for name, weight in weights.items()
            }
            inputs = micro_batch | frozen_models.build_local_models(frozen_shards)
            return compute_loss_with_routing(
                model_spec.build(differentiable_weights),
                lambda model: loss_fn(model, inputs, jax.random.fold_in(key, index)),
            )

        micro_batches = jax.tree.map(
            lambda array: array.reshape(-1, micro_batch_size, *array.shape[1:]), local_batch
        )
        placeholders = {name: weight.grad_placeholder for name, weight in weights.items()}
        local_loss, local_gradients = _compute_local_gradients(
            model_spec, compute_loss, placeholders, micro_batches, manual_axes
        )
        gradients = {
            name: _reduce_gradient(
                local_gradients[name], shard, weights[name], manual_axes, partition_specs[name]
            )
            for name, shard in shards.items()
        }
        return jax.lax.psum(local_loss, manual_axes), gradients

    batch_spec = get_partition_spec(["batch"], batch["tokens"].shape)
    gradient_specs = {
        name: Gradient(spec, P())  # type: ignore[arg-type]
        for name, spec in partition_specs.items()
    }
    in_specs = (partition_specs, P(), batch_spec, P(), frozen_models.specs)
    out_specs = (P(), gradient_specs)
    compute = map_per_device(compute_on_device, in_specs, out_specs, auto_axes=[TENSOR])
    compute_params = model_spec.cast_for_compute(params)
    return compute(compute_params, precision_state, batch, key, frozen_models.global_models)


def get_gather_specs(model_spec: ModelSpec, params: Params) -> GatherSpecs:
    """Returns the sharding of `params` over the current mesh, without its `tensor` axis."""
    axis_sizes = {axis: size for axis, size in get_auto_axes().items() if axis != TENSOR}
    partition_specs = {
        name: get_partition_spec(param_spec.axes, params[name].shape, axis_sizes)
        for name, param_spec in model_spec.param_specs.items()
    }
    sharded_axes = {name: _find_sharded_axis(spec) for name, spec in partition_specs.items()}
    return GatherSpecs(axis_sizes, partition_specs, sharded_axes)


def _find_sharded_axis(partition_spec: P) -> int | None:
    """Returns the negative index of the first dimension that is sharded over `WEIGHT_AXES`."""
    for index, entry in enumerate(partition_spec):
        if get_mesh_axes(entry) & set(WEIGHT_AXES):
            return index - len(partition_spec)
    return None


def _wrap_shards(local_params: Params, sharded_axes: dict[str, int | None]) -> dict[str, Weight]:
    return {
        name: Weight(shard, sharded_axis=sharded_axes[name]) for name, shard in local_params.items()
    }


def _prepare_weight(
    model_spec: ModelSpec, name: str, weight: Weight, precision_state: Array | None
) -> Weight:
    """Gathers a shard if the gather policy says so, and attaches its gradient placeholder.

    Args:
        model_spec: provides the parameter's role, the gather policy and the precision.
        name: the name of the parameter.
        weight: this device's shard.
        precision_state: the parameter's fp8 scaling state, if it has one.
    """
    execution = model_spec.execution
    param_spec = model_spec.param_specs[name]
    is_lm_head = name == model_spec.lm_head_name
    is_embedding_matrix = param_spec.axes[0] == "vocab"
    stays_sharded = execution.gather_policy != "all" and (
        param_spec.role == "matrix" or (is_embedding_matrix and execution.gather_policy == "none")
    )
    if not stays_sharded:
        weight = Weight(weight.gather(weight.value))
        if is_lm_head and jax.default_backend() == "gpu":
            weight = _pad_lm_head(weight)
    zeros = jnp.zeros(weight.value.shape) if name in model_spec.trainable_specs else None
    is_tied = is_lm_head and name == "embedding"
    placeholder = Gradient(zeros, embedding_lookup=zeros if is_tied else None)
    weight = dataclasses.replace(weight, grad_placeholder=placeholder)
    return execution.precision.prepare_weight(weight, precision_state, is_lm_head)


def _pad_lm_head(weight: Weight) -> Weight:
    """Aligns the vocabulary once per step, or XLA would pad the logits of every micro-batch."""
    alignment = _FP8_ALIGNMENT * get_auto_axes().get(TENSOR, 1)
    padding = -len(weight.value) % alignment
    return Weight(jnp.pad(weight.value, [(0, padding), (0, 0)]), padding_rows=padding)


def _compute_local_gradients(
    model_spec: ModelSpec,
    compute_loss: Callable[[Gradients, Batch, Array], Loss],
    placeholders: Gradients,
    micro_batches: Batch,
    manual_axes: tuple[str, ...],
) -> LossAndGradients:
    """Differentiates the loss, plus any load-balancing loss, over one device's micro-batches.

    Args:
        model_spec: the model to differentiate.
        compute_loss: maps the placeholders, a micro-batch and its index to a `Loss`.
        placeholders: each weight's `grad_placeholder`.
        micro_batches: arrays of shape [micro_batch_count, micro_batch_size, ...].
        manual_axes: the mesh axes over which the router statistics are summed.

    Returns:
        The sums over these micro-batches. The loss excludes the load-balancing term.
    """
    config = model_spec.config
    uses_balancing_loss = bool(config.num_experts and config.balance_weight)
    micro_batch_count = len(micro_batches["tokens"])
    accumulated_router_stats = None
    if uses_balancing_loss and micro_batch_count > 1:
        # Each gradient depends on the expert counts of all micro-batches: an extra forward pass.
        micro_batch_stats = jax.lax.map(
            lambda inputs: RouterStats.from_loss(compute_loss(placeholders, *inputs)),
            (micro_batches, jnp.arange(micro_batch_count)),
        )
        accumulated_router_stats = jax.tree.map(lambda values: values.sum(0), micro_batch_stats)

    def compute_total(zeros: Gradients, micro_batch: Batch, index: Array) -> tuple[Array, Loss]:
        loss = compute_loss(zeros, micro_batch, index)
        if not uses_balancing_loss:
            return loss.total, loss
        global_stats = jax.lax.psum(
            accumulated_router_stats or RouterStats.from_loss(loss), manual_axes
        )
        return loss.total + compute_balancing_loss(config, loss, global_stats), loss

    def compute_gradients(micro_batch: Batch, index: Array) -> LossAndGradients:
        zeros = {name: optax.tree.zeros_like(value) for name, value in placeholders.items()}
        gradients, loss = jax.grad(compute_total, has_aux=True)(zeros, micro_batch, index)
        return loss, gradients

    return _sum_over_micro_batches(compute_gradients, micro_batches)


def _sum_over_micro_batches(
    compute_gradients: Callable[[Batch, Array], LossAndGradients], micro_batches: Batch
) -> LossAndGradients:
    # Under `jit`, `eval_shape` and the loop reuse one trace.
    compute_gradients = jax.jit(compute_gradients)

    def add_micro_batch(
        sums: LossAndGradients, inputs: tuple[Batch, Array]
    ) -> tuple[LossAndGradients, None]:
        loss_sum, gradient_sums = sums
        loss, gradients = compute_gradients(*inputs)
        loss_sum = optax.tree.add(loss_sum, loss)
        gradient_sums = {name: gradient_sums[name].add(grad) for name, grad in gradients.items()}
        return (loss_sum, gradient_sums), None

    first_inputs = (jax.tree.map(lambda array: array[0], micro_batches), jnp.int32(0))
    abstract_outputs = jax.eval_shape(compute_gradients, *first_inputs)
    zero_loss, zero_gradients = optax.tree.zeros_like(abstract_outputs)
    # A sum of two gradients has another pytree structure than one gradient, and the carry of a
    # scan must keep its structure. So the initial value is a sum too.
    sums = (zero_loss, {name: zeros.add(zeros) for name, zeros in zero_gradients.items()})
    micro_batch_count = len(micro_batches["tokens"])
    if micro_batch_count == 1:
        sums, _ = add_micro_batch(sums, first_inputs)
    else:
        indices = jnp.arange(micro_batch_count)
        sums, _ = jax.lax.scan(add_micro_batch, sums, (micro_batches, indices))
    return sums


def _reduce_gradient(
    gradient: Gradient,
    shard: Weight,
    prepared_weight: Weight,
    manual_axes: tuple[str, ...],
    partition_spec: P,
) -> Gradient:
    """Sums one parameter's gradient over all devices.

    The reduce-scatter within a node comes first, so that only a device's local shard crosses the
    inter-node network.

    Args:
        gradient: this device's gradient with respect to `prepared_weight`.
        shard: this device's shard of the parameter.
        prepared_weight: the result of `_prepare_weight`, which may be gathered and padded.
        manual_axes: the mesh axes to sum over.
        partition_spec: the parameter's partitioning over `manual_axes`.

    Returns:
        The gradient with the shape of `shard`.
    """
    total = gradient.total
    if total is not None and prepared_weight.sharded_axis is None:
        unpadded_length = len(total) - prepared_weight.padding_rows
        total = shard.reduce_scatter(total[:unpadded_length])
    partitioned_axes = get_mesh_axes(partition_spec)
    replicated_axes = tuple(axis for axis in manual_axes if axis not in partitioned_axes)
    return Gradient(jax.lax.psum(total, replicated_axes), jax.lax.pmax(gradient.amax, manual_axes))
