"""File layouts of a layer's experts, which transformers 5 holds in two fused tensors.

Most published models store one tensor per matrix per expert. gpt-oss stores the fused tensors,
quantized to MXFP4.
"""

from collections.abc import Callable, Container
from operator import itemgetter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxllm.config import ModelConfig
from jaxllm.model.families import get_family

_FUSED_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_MXFP4_BLOCK_SIZE = 32
_E8M0_EXPONENT_BIAS = 127


class FileLayout(NamedTuple):
    """The tensors in a file that make up one in-memory tensor of transformers.

    Attributes:
        shapes: The shape of each stored tensor, by name.
        join: Builds the in-memory tensor from the stored ones, in the order of `shapes`.
        dtypes: The safetensors dtypes that the stored tensors may have.
    """

    shapes: dict[str, list[int]]
    join: Callable[[list[np.ndarray]], np.ndarray] = itemgetter(0)
    dtypes: tuple[str, ...] = ("F32", "F16", "BF16")


def get_published_layout(config: ModelConfig, name: str, shape: list[int]) -> FileLayout:
    """Returns the layout that exports use.

    Args:
        config: The model.
        name: The name of the in-memory tensor.
        shape: Its shape; [experts, out, in] for fused experts.

    Returns:
        A layout whose stored tensors are consecutive slices of the in-memory tensor.
    """
    family = get_family(config)
    module, _, parameter = name.rpartition(".")

    def to_published_name(tensor_name: str) -> str:
        return ".".join(family.published_names.get(part, part) for part in tensor_name.split("."))

    if not module.endswith(".experts") or family.interleaves_experts:
        return FileLayout({to_published_name(name): shape})
    projections = _FUSED_PROJECTIONS[parameter]
    names = [
        to_published_name(f"{module}.{expert_index}.{projection}.weight")
        for expert_index in range(shape[0])
        for projection in projections
    ]
    matrix_shape = [shape[1] // len(projections), shape[2]]
    return FileLayout(
        dict.fromkeys(names, matrix_shape), lambda matrices: np.stack(matrices).reshape(shape)
    )


def detect_layout(
    stored_names: Container[str], config: ModelConfig, name: str, shape: list[int]
) -> FileLayout:
    """Returns the layout of the tensor `name` in files that contain `stored_names`."""
    if name in stored_names:
        return FileLayout({name: shape})
    has_blocks = f"{name}_blocks" in stored_names
    if has_blocks and get_family(config).interleaves_experts and len(shape) == 3:
        scales_shape = [shape[0], shape[2], shape[1] // _MXFP4_BLOCK_SIZE]
        blocks_shape = [*scales_shape, _MXFP4_BLOCK_SIZE // 2]
        shapes = {f"{name}_blocks": blocks_shape, f"{name}_scales": scales_shape}
        return FileLayout(shapes, _dequantize_mxfp4, ("U8",))
    return get_published_layout(config, name, shape)


def _dequantize_mxfp4(tensors: list[np.ndarray]) -> np.ndarray:
    """Decodes MXFP4 to bfloat16, which represents every value exactly.

    Args:
        tensors: The blocks, uint8 [experts, out, in / 32, 16], with two values per byte and the
            first in the low nibble; and the scales, uint8 [experts, out, in / 32], each the
            biased exponent that the 32 values of a block share.

    Returns:
        The weights, [experts, in, out].
    """
    blocks, scales = tensors
    nibble_values = np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])
    all_bytes = np.arange(256)
    nibbles = np.stack([all_bytes & 15, all_bytes >> 4], axis=-1)
    exponents = all_bytes[:, None, None] - _E8M0_EXPONENT_BIAS
    with np.errstate(over="ignore"):
        lookup_table = np.ldexp(nibble_values[nibbles], exponents).astype(jnp.bfloat16)
    values = lookup_table[scales[..., None], blocks]
    return values.reshape(*blocks.shape[:2], -1).mT
