"""Converts between an engine's state and the groups of named arrays that a checkpoint stores."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.model.spec import Params, restack_layers, unstack_layers
from jaxllm.parallel.accelerators import get_accelerator
from jaxllm.parallel.runtime import release_memory
from jaxllm.runs import migration
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.train.engine import Engine
from jaxllm.train.step.train_step import TrainState

_WEIGHTS_GROUP = "weights"
_OPTIMIZER_GROUP = "optimizer"
_PRECISION_GROUP = "fp8"


def get_checkpoint_arrays(engine: Engine, state: TrainState) -> dict[str, Params]:
    """Returns the groups that every checkpoint stores."""
    release_memory()
    groups = to_groups(
        {
            _WEIGHTS_GROUP: engine.step.get_trainable_params(state.params),
            _OPTIMIZER_GROUP: state.optimizer,
            _PRECISION_GROUP: state.fp8_state,
        }
    )
    for component in engine.components.to_list():
        groups |= component.get_checkpoint_arrays(engine)
    return groups


def get_frozen_arrays(engine: Engine, state: TrainState) -> dict[str, Params]:
    """Returns the groups that no step changes, which a run saves once."""
    trainable_specs = engine.step.spec.trainable_specs
    frozen_params = {name: x for name, x in state.params.items() if name not in trainable_specs}
    groups = to_groups({_WEIGHTS_GROUP: frozen_params})
    for component in engine.components.to_list():
        groups |= component.get_frozen_arrays()
    return groups


def get_engine_progress(engine: Engine) -> dict[str, Any]:
    """Returns the entries of progress.json that record how the engine computes its steps."""
    accelerator = get_accelerator(engine.mesh.devices.flat[0])
    kernel = migration.to_stored_kernel(engine.step.spec.execution.attention)
    progress = {"own": engine.step.custom_components, "attention": {accelerator.kind: kernel}}
    for component in engine.components.to_list():
        progress |= component.get_progress(engine)
    return progress


def restore_params(engine: Engine, checkpoint: Checkpoint) -> Params:
    return read_group(checkpoint, _WEIGHTS_GROUP, engine.abstract_state.params)


def restore_state(engine: Engine, checkpoint: Checkpoint) -> TrainState:
    abstract_state = engine.abstract_state
    params = restore_params(engine, checkpoint)
    optimizer_state = read_group(checkpoint, _OPTIMIZER_GROUP, abstract_state.optimizer)
    if checkpoint.config.train.precision == engine.step.spec.execution.precision.name:
        precision_state = read_group(checkpoint, _PRECISION_GROUP, abstract_state.fp8_state)
    else:  # a branch may enable fp8
        precision_state = jax.tree.map(
            lambda x: jnp.zeros(x.shape, device=x.sharding), abstract_state.fp8_state
        )
    return TrainState(params, optimizer_state, precision_state)


def read_group(checkpoint: Checkpoint, group: str, abstract_tree: Any) -> Any:
    """Reads one group of a checkpoint.

    Args:
        checkpoint: Stores each layer's arrays separately.
        group: The group's name.
        abstract_tree: A pytree of abstract arrays, whose layers may be stacked.

    Returns:
        Arrays with the structure, shapes and shardings of `abstract_tree`.
    """
    abstract_arrays = _flatten_with_names(abstract_tree)
    arrays: Params = {}
    if abstract_arrays:
        stored_arrays = checkpoint.read(group, unstack_layers(abstract_arrays))
        arrays = restack_layers(stored_arrays, abstract_arrays)
    return jax.tree.unflatten(jax.tree.structure(abstract_tree), arrays.values())


def to_groups(trees: dict[str, Any]) -> dict[str, Params]:
    """Flattens each pytree to named arrays with unstacked layers, and drops the empty ones."""
    groups = {group: _flatten_with_names(tree) for group, tree in trees.items()}
    return {
        group: unstack_layers(arrays, to_host=True) for group, arrays in groups.items() if arrays
    }


def _flatten_with_names(tree: Any) -> Params:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
