"""One layer of the decoder: residual branches around a token mixer and a feed-forward block."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import PRNGKeyArray

from jaxllm.config import ModelConfig
from jaxllm.model.layer_spec import KeysAndValues, LayerCache, LayerInputs, LayerSpec, RoutingSums
from jaxllm.model.layers import Hidden, RMSNorm, apply_dropout, build_norm, scale_in_float32
from jaxllm.model.traits import Traits
from jaxllm.parallel.sharding import gather_sequence, shard_sequence

# A block's dropout masks. LoRA's adapters use index 2.
_MIXER_MASK_INDEX = 0
_FEED_FORWARD_MASK_INDEX = 1
_EXTRA_BRANCH_MASK_INDEX = 3


class BlockOutput(NamedTuple):
    hidden: Hidden
    cache: LayerCache | None
    kv: KeysAndValues | None
    routing: RoutingSums | None


class Block(nnx.Module):
    """A layer's modules. Their attribute names are checkpoint keys, whichever mixer it has."""

    def __init__(self, config: ModelConfig, traits: Traits, layer: LayerSpec) -> None:
        self.config = config
        self.attention_norm = build_norm(config, traits) if traits.norms_input else None
        self.mlp_norm = build_norm(config, traits) if traits.norms_input else None
        self.attention_output_norm = build_norm(config, traits) if traits.norms_output else None
        self.mlp_output_norm = build_norm(config, traits) if traits.norms_output else None
        build_mixer = layer.mixer.build if layer.kv_source is None else layer.mixer.build_kv_reader
        setattr(self, layer.mixer.module_name, build_mixer(config, traits))
        self.mlp = layer.feed_forward.build(config, traits)
        self.extra_branch = layer.extra_branch.build(config, traits) if layer.extra_branch else None

    def __call__(
        self,
        x: Hidden,
        layer: LayerSpec,
        inputs: LayerInputs,
        cache: LayerCache | None,
        key: PRNGKeyArray | None,
    ) -> BlockOutput:
        """Applies the layer.

        Args:
            x: The residual stream, `[batch, seq, hidden]`.
            layer: The layer's specification.
            inputs: The layer's other inputs.
            cache: The mixer's cache in sampling, and otherwise None.
            key: The layer's dropout key, or None for no dropout.

        Returns:
            The new residual stream, and the other outputs of the mixer and the feed-forward block.
        """

        def compute_update(output: Hidden, norm: RMSNorm | None, mask_index: int) -> Hidden:
            update = _apply_norm(norm, shard_sequence(output))
            update = apply_dropout(update, self.config.dropout, key, mask_index)
            return scale_in_float32(update, self.config.residual_multiplier)

        mixer = getattr(self, layer.mixer.module_name)
        mixer_input = gather_sequence(_apply_norm(self.attention_norm, x))
        mixed = layer.mixer.apply(mixer, mixer_input, inputs, cache)
        x += compute_update(mixed.hidden, self.attention_output_norm, _MIXER_MASK_INDEX)

        mlp_input = gather_sequence(_apply_norm(self.mlp_norm, x))
        mlp_output, routing = layer.feed_forward.apply(self.mlp, mlp_input, inputs)
        x += compute_update(mlp_output, self.mlp_output_norm, _FEED_FORWARD_MASK_INDEX)

        if layer.extra_branch is not None:
            output, _ = layer.extra_branch.apply(self.extra_branch, gather_sequence(x), inputs)
            x += compute_update(output, None, _EXTRA_BRANCH_MASK_INDEX)
        return BlockOutput(x, mixed.cache, mixed.kv, routing)


def _apply_norm(norm: RMSNorm | None, x: Hidden) -> Hidden:
    return x if norm is None else norm(x)
