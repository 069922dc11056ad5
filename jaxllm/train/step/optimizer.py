"""The optimizer, the muP scales and the learning rate schedule."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jaxtyping import ArrayLike

from jaxllm.config import ModelConfig, OptimizerConfig
from jaxllm.errors import UserError
from jaxllm.model.spec import ModelSpec
from jaxllm.train.step.muon import scale_by_muon

# An optax optimizer, or a function from a step's learning rate to one, such as `optax.adamw`.
type CustomOptimizer = (
    optax.GradientTransformation | Callable[[ArrayLike], optax.GradientTransformation]
)


def make_optimizer(
    config: OptimizerConfig,
    model_spec: ModelSpec,
    learning_rate: ArrayLike,
    custom_optimizer: CustomOptimizer | None = None,
) -> optax.GradientTransformation:
    """Builds the optimizer for one step.

    Args:
        config: the optimizer's settings.
        model_spec: provides the role of each trainable parameter.
        learning_rate: the learning rate of this step. It is an input of the compiled step, so
            changing the schedule causes no recompilation.
        custom_optimizer: replaces the optimizer that `config` describes.

    Returns:
        A transformation of the gradients of the trainable parameters.
    """
    if callable(custom_optimizer):
        return custom_optimizer(learning_rate)
    if custom_optimizer is not None:
        return custom_optimizer

    roles = {name: spec.role for name, spec in model_spec.trainable_specs.items()}
    # The names in the chain are checkpoint keys.
    preconditioners: list[tuple[str, Any]]
    adam = optax.scale_by_adam(*config.betas, eps=config.eps)
    if config.name == "muon":
        muon = scale_by_muon(config.momentum, model_spec.execution.dtype)
        adam_mask = {name: role != "matrix" for name, role in roles.items()}
        muon_mask = {name: role == "matrix" for name, role in roles.items()}
        preconditioners = [
            ("adam", optax.masked(adam, adam_mask)),
            ("muon", optax.masked(muon, muon_mask)),
        ]
    else:
        preconditioners = [("adam", adam)]

    mup_lr_scales = get_mup_scales(config, model_spec.config).lr
    lr_scales = {
        name: getattr(config.lr_scale, role, 1.0) * mup_lr_scales.get(role, 1)
        for name, role in roles.items()
    }
    scale_by_role = optax.stateless(
        lambda updates, _: jax.tree.map(operator.mul, updates, lr_scales)
    )
    decay_mask = {
        name: role not in ("norm", "bias") and lr_scales[name] > 0 for name, role in roles.items()
    }
    return optax.named_chain(
        *preconditioners,
        # Precedes weight decay, so that a higher learning rate does not also decay a role faster.
        ("roles", scale_by_role),
        ("decay", optax.add_decayed_weights(config.weight_decay, decay_mask)),
        ("rate", optax.scale_by_learning_rate(learning_rate)),
    )


class MupScales(NamedTuple):
    """Multipliers by parameter role. The default for an absent role is 1."""

    std: dict[str, float]  # of the initial standard deviation
    lr: dict[str, float]  # of the learning rate


def get_mup_scales(config: OptimizerConfig, model: ModelConfig) -> MupScales:
    """Returns the scales of muP (Yang et al., 2022, arXiv 2203.03466).

    With them, a learning rate tuned at `config.mup_width` transfers to other hidden sizes at a
    fixed head size. They affect only the initialization and the learning rates, so neither the
    forward pass nor an export needs a multiplier.

    Raises:
        UserError: if muP is enabled and the LM head is tied to the embedding matrix.
    """
    if not config.mup_width:
        return MupScales({}, {})
    if model.tie_embeddings:
        raise UserError(
            "optimizer.mup_width scales the LM head but not the embedding matrix. "
            "Set model.tie_embeddings=false."
        )
    width_ratio = config.mup_width / model.hidden_size
    # At a fixed RMS, the spectral norm of an update is proportional to the hidden size for AdamW,
    # and to its square root for Muon.
    matrix_lr_scale = width_ratio**0.5 if config.name == "muon" else width_ratio
    return MupScales(
        std={"matrix": width_ratio**0.5, "head": width_ratio},
        lr={"matrix": matrix_lr_scale, "head": width_ratio, "gating": width_ratio},
    )


def to_step_count(length: float, total_steps: int) -> int:
    """Converts `length`, a number of steps or a fraction of `total_steps` if below 1, to steps."""
    if length < 1:
        return math.ceil(round(length * total_steps, 6))
    return int(length)


def get_learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """Evaluates the schedule, which is nonzero at both the first and the last step.

    Args:
        config: the peak learning rate, the warmup and the decay.
        step: the step number, from 1 to `total_steps`.
        total_steps: the length of the run.
    """
    warmup_steps = to_step_count(config.warmup, total_steps)
    if step <= warmup_steps:
        return config.lr * step / warmup_steps

    decay_start = warmup_steps
    if config.schedule == "wsd":
        decay_start = max(warmup_steps, total_steps - to_step_count(config.decay, total_steps))
    decay_progress = max(step - 1 - decay_start, 0)
    if config.schedule == "constant":
        decay_factor = 1.0
    elif config.schedule == "cosine":
        decay_factor = (1 + math.cos(math.pi * (decay_progress / (total_steps - decay_start)))) / 2
    else:
        decay_factor = 1 - decay_progress / (total_steps - decay_start)
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * decay_factor)
