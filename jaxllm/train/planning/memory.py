"""A quick estimate of a step's memory on each device, fitted to XLA's programs for an H100."""

import math
from typing import Any

import jax
import numpy as np

from jaxllm.kernels.attention.dispatch import AttentionShape
from jaxllm.model.execution import REMAT_POLICIES
from jaxllm.model.families import get_family
from jaxllm.model.layer_spec import LayerSpec, StepLayout
from jaxllm.model.spec import ModelSpec, ParamSpec
from jaxllm.parallel.mesh import CONTEXT, EXPERT, TENSOR, count_weight_shards
from jaxllm.train.engine import Engine

_FLOAT32_BYTES = 4


def count_device_bytes(tree: Any) -> int:
    """Counts the bytes of one device's shards of the arrays in `tree`."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(tree)
    )


def count_state_bytes(engine: Engine) -> dict[str, int]:
    """Counts the exact bytes of the train state on one device, which only the mesh can reduce."""
    state = engine.abstract_state
    return {
        "weights": count_device_bytes(state.params),
        "gradients": count_device_bytes(engine.step.get_trainable_params(state.params)),
        "optimizer": count_device_bytes(state[1:]),
    }


def estimate_working_bytes(
    engine: Engine, shape: AttentionShape, accumulates: bool
) -> dict[str, int]:
    """Estimates the memory that a step needs on one device in addition to the train state.

    Args:
        engine: The engine, which supplies the model, its execution options and the mesh.
        shape: The shape of a device's micro-batch, before `mesh.context` splits its sequences.
        accumulates: Whether the step accumulates gradients over several micro-batches.

    Returns:
        The bytes by category.
    """
    spec = engine.step.spec
    mesh = engine.mesh
    itemsize = spec.execution.dtype.dtype.itemsize

    copy_bytes = 0
    if itemsize == 2:
        params = engine.abstract_state.params.values()
        float32_params = [param for param in params if param.dtype == np.float32]
        copy_bytes = count_device_bytes(float32_params) // 2

    gathered_bytes = 0
    if count_weight_shards(mesh) > 1:
        unsharded_bytes = _estimate_gathered_bytes(spec, accumulates, mesh.shape[EXPERT])
        gathered_bytes += unsharded_bytes // mesh.shape[TENSOR]
    if accumulates and spec.execution.scan:
        gathered_bytes += _estimate_scan_bytes(engine)

    logit_count = 0
    if spec.lm_head_name:
        local_token_count = shape.batch_size * shape.seq_len // mesh.shape[CONTEXT]
        logit_count = local_token_count * (spec.config.vocab_size or 0) // mesh.shape[TENSOR]
        logit_count = min(logit_count, spec.execution.max_logits_per_chunk)

    return {
        "bfloat16_copies": copy_bytes,
        "gathered": gathered_bytes,
        "activations": _estimate_activation_bytes(engine, shape),
        "logits": 2 * itemsize * logit_count,  # a chunk and its gradient
    }


def _estimate_activation_bytes(engine: Engine, shape: AttentionShape) -> int:
    """Sums what all layers save for the backward pass and the working set of the largest one."""
    spec = engine.step.spec
    config = spec.config
    mesh_shape = engine.mesh.shape
    attention_kind = spec.execution.attention.kind
    context = StepLayout(
        attention_shape=shape,
        materializes_scores=attention_kind == "reference",
        tensor_shards=mesh_shape[TENSOR],
        expert_shards=mesh_shape[EXPERT],
        itemsize=spec.execution.dtype.dtype.itemsize,
    )
    layers = get_family(config).get_layer_specs(config)
    layer_sizes = [_estimate_layer_sizes(spec, layer, context) for layer in layers]
    saved_sizes, working_sizes = zip(*layer_sizes, strict=True)
    elements_per_token = sum(saved_sizes) + max(working_sizes)
    if context.tensor_shards > 1:
        # One layer's gathered sequences, with their gradients and transposes.
        elements_per_token += 8 * config.hidden_size

    token_count = shape.batch_size * shape.seq_len
    element_count = token_count // mesh_shape[CONTEXT] * elements_per_token
    if mesh_shape[CONTEXT] > 1:
        # The final hidden states of the unsplit sequences, and their gradient.
        element_count += 2 * token_count * config.hidden_size
    if attention_kind == "cudnn-masked":
        element_count += 2 * shape.batch_size * shape.seq_len**2
    return context.itemsize * element_count


def _estimate_layer_sizes(
    spec: ModelSpec, layer: LayerSpec, context: StepLayout
) -> tuple[int, int]:
    """Estimates one layer's activations for one token.

    Args:
        spec: The model, which supplies the remat policy.
        layer: The layer.
        context: The step's layout on a device.

    Returns:
        The elements that the layer saves for the backward pass, and those of its working set.
    """
    hidden_size = spec.config.hidden_size
    # Between matmuls, each device along `tensor` holds a shard of the residual stream.
    residual_size = hidden_size // context.tensor_shards
    branches = layer.estimate_activations(spec.config, context)
    # Each branch also has an input from the residual stream, and its normalized copy.
    working_size = sum(2 * hidden_size + branch.total + branch.scratch for branch in branches)

    saved_names = REMAT_POLICIES[spec.execution.remat]
    if saved_names is None:
        saved_size = sum(residual_size + hidden_size + branch.total for branch in branches)
    elif spec.execution.remat == "offload":
        saved_size = 0
    else:
        saved_size = residual_size
        for branch in branches:
            saved_size += sum(branch.by_name.get(name, 0) for name in saved_names)
    return saved_size, working_size


def _estimate_scan_bytes(engine: Engine) -> int:
    """Estimates a scan's stacked micro-batch gradients and one iteration's gathered experts."""
    spec = engine.step.spec
    expert_shards = engine.mesh.shape[EXPERT]
    tensor_shards = engine.mesh.shape[TENSOR]
    matrices = {
        name: param for name, param in spec.trainable_specs.items() if param.role == "matrix"
    }
    if spec.execution.gather_policy == "all":  # the gradients are unsharded, like the weights
        size = sum(_count_gathered_elements(param, expert_shards) for param in matrices.values())
        return _FLOAT32_BYTES * size // tensor_shards

    gradient_bytes = count_device_bytes([engine.abstract_state.params[name] for name in matrices])
    layer_expert_size = sum(
        math.prod(param.shape[1:]) for param in matrices.values() if "expert" in param.axes
    )
    bytes_per_element = _FLOAT32_BYTES + spec.execution.dtype.dtype.itemsize
    return gradient_bytes + bytes_per_element * layer_expert_size // (expert_shards * tensor_shards)


def _estimate_gathered_bytes(spec: ModelSpec, accumulates: bool, expert_shards: int) -> int:
    """Estimates the gathered weights that a device holds, and their float32 gradient sums."""
    execution = spec.execution
    total_bytes = 0
    for name, param in spec.param_specs.items():
        is_lm_head = name == spec.lm_head_name
        is_gathered_once = execution.gather_policy == "all" or (
            execution.gather_policy == "tables" and param.role != "matrix"
        )
        size = _count_gathered_elements(param, expert_shards)
        if is_gathered_once or is_lm_head:
            total_bytes += size * execution.dtype.dtype.itemsize
        has_gradient_sum = is_lm_head or (is_gathered_once and (accumulates or execution.scan))
        if has_gradient_sum and name in spec.trainable_specs:
            total_bytes += size * _FLOAT32_BYTES
    return total_bytes


def _count_gathered_elements(param: ParamSpec, expert_shards: int) -> int:
    """Counts a gathered parameter's elements on a device. Experts stay sharded along `expert`."""
    size = math.prod(param.shape)
    return size // expert_shards if "expert" in param.axes else size
