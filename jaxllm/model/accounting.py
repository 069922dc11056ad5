"""A model's cost in floating-point operations and in cache memory."""

from functools import cache

import jax
from jax.typing import DTypeLike

from jaxllm.config import ModelConfig
from jaxllm.model.families import get_family
from jaxllm.model.spec import ModelSpec


def count_flops_per_token(spec: ModelSpec, seq_len: int) -> int:
    """Counts the FLOPs of the forward and the backward pass.

    Args:
        spec: The model.
        seq_len: The length of the sequences.

    Returns:
        6 for each trainable parameter in a matmul and 4 for each frozen one, counting only the
        active experts, plus what each mixer reports. Embedding lookups and remat are not counted.
    """
    matmul_names = [
        name
        for name, param_spec in spec.param_specs.items()
        if param_spec.role in ("matrix", "gating", "adapter")
    ]
    if spec.lm_head_name:
        matmul_names.append(spec.lm_head_name)
    flops = 0
    for name in matmul_names:
        flops_per_param = 6 if name in spec.trainable_specs else 4
        flops += flops_per_param * spec.count_active_params(name)
    for layer in get_family(spec.config).get_layer_specs(spec.config):
        flops += layer.mixer.count_flops_per_token(spec.config, seq_len)
    return flops


@cache
def count_cache_bytes(config: ModelConfig, cache_length: int, dtype: DTypeLike) -> int:
    """Counts the bytes of one sequence's sampling cache, over all layers."""
    layers = get_family(config).get_layer_specs(config)
    caches = jax.eval_shape(
        lambda: [layer.create_cache(config, 1, 1, cache_length, dtype) for layer in layers]
    )
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(caches))


@cache
def count_prefill_scores(config: ModelConfig, cache_length: int) -> int:
    """Counts the attention scores for one prompt token in the layer that has the most."""
    layers = get_family(config).get_layer_specs(config)
    return max(layer.mixer.count_prefill_scores(config, cache_length) for layer in layers)
