"""The common values of `Family.get_layer`."""

from collections.abc import Callable

from jaxllm.config import ModelConfig
from jaxllm.config.model import LayerType
from jaxllm.model.feed_forward.mlp import MLPSpec
from jaxllm.model.feed_forward.moe import MoESpec
from jaxllm.model.layer_spec import FeedForwardSpec, LayerSpec, MixerSpec
from jaxllm.model.mixers.attention import AttentionSpec

type LayerPattern = Callable[[ModelConfig, int], LayerSpec]

_MLP = MLPSpec()


def get_dense_layer(config: ModelConfig, layer_index: int) -> LayerSpec:
    """Returns attention, with the config's sliding window if it has one, and an MLP."""
    return LayerSpec(AttentionSpec(config.sliding_window), _MLP)


def get_moe_layer(config: ModelConfig, layer_index: int) -> LayerSpec:
    """Returns attention, with the config's sliding window if it has one, and experts."""
    return LayerSpec(AttentionSpec(config.sliding_window), MoESpec())


def repeat_layer_types(
    *default_types: LayerType,
    feed_forward: FeedForwardSpec = _MLP,
    linear_mixer: MixerSpec | None = None,
    local_rope: bool = False,
) -> LayerPattern:
    """Makes a pattern that repeats a sequence of layer types.

    Args:
        *default_types: The sequence, unless the config has `layer_types`.
        feed_forward: The feed-forward block of every layer.
        linear_mixer: The mixer of the `linear` layers.
        local_rope: Whether the layers with a sliding window use local RoPE.

    Returns:
        A function from the config and a layer's index to its specification.
    """

    def get_layer(config: ModelConfig, layer_index: int) -> LayerSpec:
        layer_types = config.layer_types or default_types
        layer_type = layer_types[layer_index % len(layer_types)]
        if layer_type == "linear" and linear_mixer is not None:
            return LayerSpec(linear_mixer, feed_forward)
        window = config.sliding_window if layer_type == "sliding" else None
        attention = AttentionSpec(window, local_rope=local_rope and window is not None)
        return LayerSpec(attention, feed_forward)

    return get_layer
