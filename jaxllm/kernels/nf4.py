"""Matrices in QLoRA's 4-bit NormalFloat (Dettmers et al., 2023), rounded as bitsandbytes does.

64 consecutive weights along the input dimension share a float32 scale. A packed matrix is one
array of 32-bit words, so it is sharded, stacked and stored like any other array. Each block of a
column holds its codes, eight to a word, and then its scale.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxllm.errors import UserError

PACKED_DTYPE = jnp.uint32
Packed = UInt32[Array, "words fan_out"]
Matrix = Float[Array, "fan_in fan_out"]
_WEIGHTS_PER_SCALE = 64
_CODES_PER_WORD = 8
_CODE_SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)[:, None]
# Quantiles of the normal distribution, from the paper's appendix E.
_NEGATIVE_LEVELS = -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036
_POSITIVE_LEVELS = 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1
_LEVELS = np.array([*_NEGATIVE_LEVELS, 0, *_POSITIVE_LEVELS], np.float32)
_THRESHOLDS = (_LEVELS[1:] + _LEVELS[:-1]) / 2


def _get_block_size(fan_in: int) -> int:
    return math.gcd(fan_in, _WEIGHTS_PER_SCALE)


def get_packed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    *layers, fan_in, fan_out = shape
    if fan_in % _CODES_PER_WORD:
        raise UserError(
            f"lora.quantize=nf4 needs input sizes that are multiples of {_CODES_PER_WORD}, "
            f"but a matrix of this model has {fan_in}."
        )
    return *layers, fan_in // _CODES_PER_WORD + fan_in // _get_block_size(fan_in), fan_out


def pack(matrix: Matrix) -> Packed:
    """Quantizes a matrix.

    If 64 does not divide `fan_in`, the weights of one scale continue into the next column, and
    the scale is stored with each of their smaller blocks.

    Args:
        matrix: [fan_in, fan_out].

    Returns:
        An array with the shape `get_packed_shape(matrix.shape)`.
    """
    fan_in, fan_out = matrix.shape
    block_size = _get_block_size(fan_in)
    blocks_per_scale = _WEIGHTS_PER_SCALE // block_size
    blocks = matrix.astype(jnp.float32).reshape(-1, block_size, fan_out)

    block_amax = jnp.abs(blocks).max(1).T.ravel()  # in column-major order
    padded_amax = jnp.pad(block_amax, (0, -len(block_amax) % blocks_per_scale))
    shared_amax = padded_amax.reshape(-1, blocks_per_scale).max(1)
    scales = jnp.repeat(shared_amax, blocks_per_scale)[: len(block_amax)]
    scales = scales.reshape(fan_out, -1).T[:, None]

    normalized = blocks * (1 / jnp.maximum(scales, 1e-37))
    codes: Any = sum((normalized > threshold).astype(PACKED_DTYPE) for threshold in _THRESHOLDS)
    shifted_codes = codes.reshape(len(codes), -1, _CODES_PER_WORD, fan_out) << _CODE_SHIFTS
    code_words = shifted_codes.sum(2, dtype=PACKED_DTYPE)
    scale_words = jax.lax.bitcast_convert_type(scales, PACKED_DTYPE)
    return jnp.concatenate([code_words, scale_words], axis=1).reshape(-1, fan_out)


def unpack(packed: Packed, fan_in: int) -> Matrix:
    """Dequantizes a matrix. Levels are selected bit by bit, as a gather would not vectorize.

    Args:
        packed: the result of `pack`.
        fan_in: the number of rows before packing.

    Returns:
        [fan_in, fan_out] in float32.
    """
    blocks = packed.reshape(fan_in // _get_block_size(fan_in), -1, 1, packed.shape[-1])
    codes = blocks[:, :-1] >> _CODE_SHIFTS
    scales = jax.lax.bitcast_convert_type(blocks[:, -1:], jnp.float32)
    # The lowest bit selects by arithmetic: for `where`, JAX would broadcast each constant into an
    # array and keep it.
    level_pairs = _LEVELS.view(np.uint32).reshape(-1, 2)
    levels = [(codes & 1) * (even ^ odd) ^ even for even, odd in level_pairs]
    for bit in (2, 4, 8):
        levels = [
            jnp.where(codes & bit != 0, odd, even)
            for even, odd in zip(levels[::2], levels[1::2], strict=True)
        ]
    return (levels[0].view(jnp.float32) * scales).reshape(fan_in, -1)
