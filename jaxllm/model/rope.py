"""Rotary position embeddings (Su et al., 2021), and their scaling to longer contexts."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm.config import ModelConfig

# The cosines and the sines of the rotation angles.
Rotation = tuple[Float[Array, "batch seq 1 pairs"], Float[Array, "batch seq 1 pairs"]]
Heads = Float[Array, "batch seq heads head_size"]
Frequencies = Float[np.ndarray, " pairs"]


class RopeSpec(NamedTuple):
    """What may differ between the RoPE tables of one model's layers."""

    local: bool = False  # unscaled, and with the base `rope_local_theta`
    head_size: int | None = None  # the config's if None


def with_head_size(config: ModelConfig, head_size: int | None) -> ModelConfig:
    """Returns the config of a layer with another head size, or `config` if that is None."""
    if head_size is None:
        return config
    return config.model_copy(update={"head_dim": head_size})


def compute_rope_frequencies(config: ModelConfig, local: bool = False) -> Frequencies:
    """Computes the angle by which each pair of features rotates per position.

    Args:
        config: The model's config.
        local: Whether to use `rope_local_theta` and no scaling, as some sliding-window layers do.

    Returns:
        The frequencies in radians, `[rotary_dim / 2]`. LongRoPE's factors depend on the
        document's length, so `compute_rotation` applies them.
    """
    theta = config.rope_theta
    if local and config.rope_local_theta:
        theta = config.rope_local_theta
    frequencies = theta ** (-np.arange(0, config.rotary_dim, 2) / config.rotary_dim)
    if local or config.rope_scaling == "longrope":
        return frequencies

    cycle_counts = config.rope_original_context * frequencies / (2 * np.pi)
    if config.rope_scaling == "llama3":
        bounds = [config.rope_low_freq_factor, config.rope_high_freq_factor]
        unscaled_fraction = np.interp(cycle_counts, bounds, [0, 1])
    elif config.rope_scaling == "yarn":
        unscaled_fraction = 1 - _compute_yarn_ramp(config, cycle_counts[0])
    else:
        unscaled_fraction = np.zeros_like(frequencies)
    return frequencies * (unscaled_fraction + (1 - unscaled_fraction) / config.rope_factor)


def _compute_yarn_ramp(config: ModelConfig, max_cycle_count: float) -> Frequencies:
    """Computes how much of the scaling applies to each frequency in YaRN (Peng et al., 2023).

    Args:
        config: The model's config.
        max_cycle_count: The cycles of the highest frequency within the original context.

    Returns:
        A ramp from 0, for the frequency that completes `rope_beta_fast` cycles, to 1, for the one
        that completes `rope_beta_slow`.
    """
    size = config.rotary_dim
    betas = np.array([config.rope_beta_fast or 32, config.rope_beta_slow or 1])
    bounds = size / 2 * np.log(max_cycle_count / betas) / np.log(config.rope_theta)
    ramp_start, ramp_end = bounds.tolist()
    if config.rope_truncate is not False:
        ramp_start = np.floor(ramp_start)
        ramp_end = np.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, size - 1)
    ramp_length = ramp_end - ramp_start or 1e-3
    return np.clip((np.arange(size // 2) - ramp_start) / ramp_length, 0, 1)


def get_attention_factor(config: ModelConfig) -> float:
    """Returns the factor on queries and keys that offsets a longer context's attention entropy."""
    if config.rope_scaling not in ("longrope", "yarn"):
        return 1
    if config.rope_attention_factor:
        return config.rope_attention_factor
    log_factor = math.log(max(config.rope_factor, 1))
    if config.rope_scaling == "yarn":
        return 1 + 0.1 * log_factor
    return (1 + log_factor / math.log(config.rope_original_context)) ** 0.5


def get_short_context_length(config: ModelConfig) -> int | None:
    """Returns the document length above which LongRoPE changes the frequencies of all tokens."""
    return config.rope_original_context if config.rope_scaling == "longrope" else None


def compute_rotation(
    config: ModelConfig,
    positions: Int[Array, "batch seq"],
    document_lengths: Int[Array, "batch #seq"],
    rope: RopeSpec = RopeSpec(),  # noqa: B008
) -> Rotation:
    """Computes the RoPE table of a batch.

    Args:
        config: The model's config.
        positions: Each token's position in its document, `[batch, seq]`.
        document_lengths: The length of each token's document, `[batch, seq]` or `[batch, 1]`.
        rope: The layer's variant of RoPE.

    Returns:
        The cosines and the sines, each `[batch, seq, 1, rotary_dim / 2]`, multiplied by the
        attention factor.
    """
    config = with_head_size(config, rope.head_size)
    frequencies = jnp.float32(compute_rope_frequencies(config, rope.local))
    attention_factor = 1 if rope.local else get_attention_factor(config)
    max_short_length = get_short_context_length(config)
    if max_short_length and not rope.local:
        short_factors = np.array(config.rope_short_factor, np.float32)
        long_factors = np.array(config.rope_long_factor, np.float32)
        is_long = document_lengths[:, :, None, None] > max_short_length
        frequencies /= jnp.where(is_long, long_factors, short_factors)
    # An elementwise float32 product, because bfloat16 or a TF32 matmul would round the positions.
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
    # XLA would recompute the table for every head, which costs a CPU an eighth of a small model's
    # step. It does materialize the result of a division, unless the divisor is a constant.
    divisor = jnp.minimum(abs(angles) + 1, 1) / attention_factor
    return jnp.cos(angles) / divisor, jnp.sin(angles) / divisor


def apply_rotation(x: Heads, rotation: Rotation) -> Heads:
    """Rotates the leading features of each head for which `rotation` has angles."""
    rotary_dim = 2 * rotation[0].shape[-1]
    if rotary_dim == x.shape[-1]:
        return _rotate_halves(x, rotation)
    rotated = _rotate_halves(x[..., :rotary_dim], rotation)
    return jnp.concatenate([rotated, x[..., rotary_dim:]], -1)


@jax.custom_vjp
def _rotate_halves(x: Heads, rotation: Rotation) -> Heads:
    """Rotates feature i together with feature i + head_size / 2, as transformers does.

    Swapping the halves by reversing an axis, with the inverse rotation as the gradient, takes one
    pass over the data in each direction.
    """
    cos, sin = rotation
    halves = x.reshape(*x.shape[:-1], 2, -1)
    signed_sin = sin[..., None, :] * np.array([[-1], [1]], np.float32)
    rotated = halves * cos[..., None, :] + halves[..., ::-1, :] * signed_sin
    return rotated.astype(x.dtype).reshape(x.shape)


def _rotate_halves_forward(x: Heads, rotation: Rotation) -> tuple[Heads, Rotation]:
    return _rotate_halves(x, rotation), rotation


def _rotate_halves_backward(rotation: Rotation, cotangent: Heads) -> tuple[Heads, None]:
    cos, sin = rotation
    return _rotate_halves(cotangent, (cos, -sin)), None


_rotate_halves.defvjp(_rotate_halves_forward, _rotate_halves_backward)
