"""The specification of a layer, and the interfaces of token mixers and feed-forward blocks.

A specification is a frozen dataclass. It builds and applies its module, and reports its cache, its
FLOPs and its activation memory, so the decoder, the sampler and the planner treat all alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxllm.config import ModelConfig
from jaxllm.kernels.attention.blockwise_attention import ScoreOptions
from jaxllm.kernels.attention.dispatch import AttentionShape
from jaxllm.kernels.grouped import GroupedMatmulKernel
from jaxllm.model.layers import Hidden
from jaxllm.model.rope import Heads, RopeSpec, Rotation
from jaxllm.model.traits import Traits

type KeysAndValues = tuple[Heads, Heads]


class LayerCache(NamedTuple):
    """One layer's entry in the cache of a stack of layers.

    Attributes:
        arrays: A pytree from `MixerSpec.create_cache`, with arrays of shape `[layers, batch, ...]`.
        layer_offset: The layer's index along their first axis.
    """

    arrays: Any
    layer_offset: Int[Array, ""]

    def read(self) -> Any:
        """Returns the layer's arrays, `[batch, ...]`."""
        return jax.tree.map(
            lambda x: jax.lax.dynamic_index_in_dim(x, self.layer_offset, keepdims=False),
            self.arrays,
        )

    def write(self, layer_arrays: Any) -> Self:
        """Returns the cache with the layer's arrays replaced by `layer_arrays`, `[batch, ...]`."""
        arrays = jax.tree.map(
            lambda x, update: jax.lax.dynamic_update_index_in_dim(x, update, self.layer_offset, 0),
            self.arrays,
            layer_arrays,
        )
        return self._replace(arrays=arrays)


# Maps queries, keys, values, score options and a cache to the attention output and the new cache.
type AttentionFunction = Callable[
    [Heads, Heads, Heads, ScoreOptions, LayerCache | None], tuple[Heads, LayerCache | None]
]


class LayerInputs(NamedTuple):
    """What a layer receives besides the hidden states.

    Attributes:
        attend: Causal attention within documents, or over the cache in sampling.
        positions: Each token's position in its document. A recurrent mixer resets its state at
            position 0. In sampling, padding precedes the prompt and has position 0.
        non_padding_mask: False for padding.
        grouped_matmul: The kernel for a mixture's experts.
        rotations: The RoPE tables of each `MixerSpec.rope`.
        shared_kv: The keys and values of the layer `LayerSpec.kv_source`.
        per_layer_input: This layer's slice of the output of `Family.build_per_layer_inputs`.
    """

    attend: AttentionFunction
    positions: Int[Array, "batch seq"]
    non_padding_mask: Bool[Array, "batch seq"]
    grouped_matmul: GroupedMatmulKernel
    rotations: Mapping[RopeSpec, Rotation]
    shared_kv: KeysAndValues | None = None
    per_layer_input: Float[Array, "batch seq features"] | None = None


class MixerOutput(NamedTuple):
    hidden: Hidden
    cache: LayerCache | None = None
    kv: KeysAndValues | None = None  # for the layers that name this one as their `kv_source`


class RoutingSums(NamedTuple):
    """A router's statistics, summed over the tokens that are not padding."""

    counts: Float[Array, "*layers experts"]  # the tokens that selected each expert
    probabilities: Float[Array, "*layers experts"]


class StepLayout(NamedTuple):
    """How a train step is laid out on one device."""

    attention_shape: AttentionShape
    materializes_scores: bool  # whether the attention kernel stores all scores
    tensor_shards: int
    expert_shards: int
    itemsize: int  # the bytes of an element of the compute type


@dataclass(frozen=True)
class ActivationSizes:
    """A module's activations for one token on one device, in elements of the compute type.

    Attributes:
        total: All that the backward pass needs, if nothing is rematerialized.
        by_name: The parts of `total` that have a `checkpoint_name`, which remat policies can save.
        scratch: Temporaries that exist for only one layer at a time.
    """

    total: int
    by_name: Mapping[str, int] = field(default_factory=dict)
    scratch: int = 0


class MixerSpec(ABC):
    """A token mixer. A subclass is a frozen dataclass that defines `build` and `create_cache`.

    Attributes:
        module_name: The module's name in parameter names, and so in checkpoints.
        is_recurrent: False only if tokens interact through `LayerInputs.attend` alone. That lets
            `mesh.context` split sequences, and scoring share a prefix between continuations.
        window: How many tokens a token attends to, itself included, if that is limited.
    """

    module_name: ClassVar[str] = "mixer"
    is_recurrent: ClassVar[bool] = True
    window: int | None = None

    @property
    def rope(self) -> RopeSpec | None:
        """The RoPE table that the module reads from `LayerInputs.rotations`."""
        return None

    @property
    def stacking_key(self) -> Hashable:
        """Equal for specifications that build the same module and the same cache."""
        return self

    @abstractmethod
    def build(self, config: ModelConfig, traits: Traits) -> nnx.Module:
        """Builds the module, which declares its parameters with `declare_param`."""

    def build_kv_reader(self, config: ModelConfig, traits: Traits) -> nnx.Module:
        """Builds the module for a layer that takes its keys and values from another layer."""
        raise NotImplementedError(f"{type(self).__name__} does not support LayerSpec.kv_source.")

    def apply(
        self, module: Any, x: Hidden, inputs: LayerInputs, cache: LayerCache | None
    ) -> MixerOutput:
        """Applies the module.

        Args:
            module: The result of `build`, with its parameters.
            x: The normalized hidden states, `[batch, seq, hidden]`.
            inputs: The positions and the other inputs of the layer.
            cache: The state after the previous tokens in sampling, and None in training.

        Returns:
            The update of the residual stream, `[batch, seq, hidden]`, and the new cache.
        """
        return module(x, inputs, cache)

    @abstractmethod
    def create_cache(
        self,
        config: ModelConfig,
        layer_count: int,
        batch_size: int,
        cache_length: int,
        dtype: DTypeLike,
    ) -> Any:
        """Creates the empty sampling cache of `layer_count` such layers.

        Returns:
            A pytree of arrays of shape `[layer_count, batch_size, ...]`, for sequences of up to
            `cache_length` tokens.
        """

    def count_flops_per_token(self, config: ModelConfig, seq_len: int) -> int:
        """Counts the forward and backward FLOPs other than those of multiplying by parameters."""
        return 0

    def count_prefill_scores(self, config: ModelConfig, cache_length: int) -> int:
        """Counts the temporaries for each prompt token that grow with `cache_length`."""
        return 0

    def estimate_activations(self, config: ModelConfig, context: StepLayout) -> ActivationSizes:
        """Estimates the activations. The default is four arrays of `hidden_size` features."""
        return ActivationSizes(4 * config.hidden_size)


class FeedForwardSpec(ABC):
    """A block that transforms each token separately. A subclass is a frozen dataclass.

    Its FLOPs are those of multiplying by its parameters, which are counted from their shapes.
    """

    @abstractmethod
    def build(self, config: ModelConfig, traits: Traits) -> nnx.Module:
        """Builds the module, which declares its parameters with `declare_param`."""

    def apply(
        self, module: Any, x: Hidden, inputs: LayerInputs
    ) -> tuple[Hidden, RoutingSums | None]:
        """Applies the module.

        Args:
            module: The result of `build`, with its parameters.
            x: The hidden states, `[batch, seq, hidden]`.
            inputs: The other inputs of the layer.

        Returns:
            The update of the residual stream, and the router's statistics if there is a router.
        """
        return module(x, inputs), None

    def estimate_activations(self, config: ModelConfig, context: StepLayout) -> ActivationSizes:
        """Estimates the activations. The default is four arrays of `hidden_size` features."""
        return ActivationSizes(4 * config.hidden_size)


@dataclass(frozen=True)
class LayerSpec:
    """What one layer of the decoder consists of.

    Attributes:
        mixer: The token mixer.
        feed_forward: The feed-forward block.
        kv_source: The index of an earlier layer whose keys and values the mixer reads. The layer
            then has no key and value projections and no cache.
        extra_branch: A third residual branch after the feed-forward block, without the family's
            norms. Gemma 4 injects `LayerInputs.per_layer_input` in such a branch.
    """

    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    kv_source: int | None = None
    extra_branch: FeedForwardSpec | None = None

    @property
    def window(self) -> int | None:
        return self.mixer.window

    @property
    def has_rope(self) -> bool:
        """Whether the layer applies RoPE."""
        return self.mixer.rope is not None

    @property
    def is_recurrent(self) -> bool:
        """Whether the layer has a recurrent mixer instead of softmax attention."""
        return self.mixer.is_recurrent

    @property
    def stacking_key(self) -> Hashable:
        """Equal for layers whose parameters and caches can be stacked."""
        has_kv_source = self.kv_source is not None
        return self.mixer.stacking_key, self.feed_forward, has_kv_source, self.extra_branch

    def create_cache(
        self,
        config: ModelConfig,
        layer_count: int,
        batch_size: int,
        cache_length: int,
        dtype: DTypeLike,
    ) -> Any:
        """Creates the mixer's cache, or returns None if the layer reads another layer's."""
        if self.kv_source is not None:
            return None
        return self.mixer.create_cache(config, layer_count, batch_size, cache_length, dtype)

    def estimate_activations(
        self, config: ModelConfig, context: StepLayout
    ) -> list[ActivationSizes]:
        """Estimates the activations of each residual branch."""
        branches = [self.mixer, self.feed_forward, self.extra_branch]
        return [
            branch.estimate_activations(config, context)
            for branch in branches
            if isinstance(branch, MixerSpec | FeedForwardSpec)
        ]
