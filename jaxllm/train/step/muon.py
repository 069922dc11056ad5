"""Muon: orthogonalized momentum (Jordan et al., 2024), scaled to AdamW's RMS (arXiv 2502.16982)."""

import math
from collections import defaultdict
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxllm.model.spec import Params
from jaxllm.parallel.mesh import BATCH_AXES
from jaxllm.parallel.sharding import constrain_sharding, get_auto_axes

_ADAMW_UPDATE_RMS = 0.2


def scale_by_muon(momentum: float, dtype: Any) -> optax.GradientTransformation:
    """Builds the Muon transformation for matrices, or stacks of matrices.

    Args:
        momentum: the decay of the Nesterov momentum.
        dtype: the type of the orthogonalization only. The state and the updates are float32.
    """
    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: _orthogonalize_updates(updates, dtype)),
    )


def _orthogonalize_updates(updates: Any, dtype: Any) -> Params:
    """Batches the matrices by shape, because kernel launches would dominate for single ones."""
    names_by_shape = defaultdict(list)
    for name, update in updates.items():
        if not isinstance(update, optax.MaskedNode):
            names_by_shape[update.shape[-2:]].append(name)
    shard_count = math.prod(get_auto_axes().get(axis, 1) for axis in BATCH_AXES)
    new_updates = dict(updates)
    for shape, names in names_by_shape.items():
        stacks = [updates[name].reshape(-1, *shape).astype(dtype) for name in names]
        end_offsets = np.cumsum([len(stack) for stack in stacks])
        # Each device receives complete matrices, so the iteration needs no communication.
        padding = jnp.zeros((-end_offsets[-1] % shard_count, *shape), dtype)
        matrices = constrain_sharding(jnp.concatenate([*stacks, padding]), "batch")
        *orthogonal_stacks, _ = jnp.split(_orthogonalize(matrices), end_offsets)
        scale = _ADAMW_UPDATE_RMS * max(shape) ** 0.5
        for name, stack in zip(names, orthogonal_stacks, strict=True):
            new_updates[name] = stack.reshape(updates[name].shape).astype(jnp.float32) * scale
    return new_updates


def _orthogonalize(matrices: Float[Array, "count fan_in fan_out"]) -> Any:
    """Runs optax's Newton-Schulz iteration, which is public only as Muon with zero momentum."""
    dimension_numbers = optax.contrib.MuonDimensionNumbers(1, 2)
    transformation = optax.contrib.scale_by_muon(
        beta=0, nesterov=False, weight_dimension_numbers=dimension_numbers
    )
    orthogonal_matrices, _ = transformation.update(matrices, transformation.init(matrices))
    return orthogonal_matrices
