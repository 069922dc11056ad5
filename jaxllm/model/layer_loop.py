"""The one loop over the layers, which serves training, scoring and sampling."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxllm.model.block import Block, BlockOutput
from jaxllm.model.execution import Execution
from jaxllm.model.layer_spec import KeysAndValues, LayerCache, LayerInputs, LayerSpec, RoutingSums
from jaxllm.model.layers import Hidden
from jaxllm.model.lora import with_dropout_keys
from jaxllm.model.stacking import LayerGroup, plan_layer_groups
from jaxllm.parallel.sharding import shard_sequence

# The cache of each stack, by the index of its first layer. An unrolled layer is a stack of one.
type Caches = dict[int, Any]


class _LayerData(NamedTuple):
    """The arrays that belong to one layer, or to a stack with a leading axis of layers."""

    block: Block
    layer_index: Int[Array, "*layers"]
    cache_offset: Int[Array, "*layers"]
    per_layer_input: Float[Array, "*layers batch seq features"] | None


class _Carry(NamedTuple):
    hidden: Hidden
    caches: Caches


class LayerLoop:
    """One pass over a decoder's layers. It scans over each `LayerGroup` of several layers."""

    def __init__(
        self,
        layers: Sequence[LayerSpec],
        execution: Execution,
        inputs: LayerInputs,
        key: PRNGKeyArray | None,
    ) -> None:
        self._layers = layers
        self._execution = execution
        self._inputs = inputs
        self._key = key
        self._groups = plan_layer_groups(layers, execution.scan)
        stacks = [stack for group in self._groups for stack in group.stacks]
        self._stack_by_layer = {index: stack for stack in stacks for index in stack}
        self._kv_sources = {layer.kv_source for layer in layers}
        self._shared_kv: dict[int | None, KeysAndValues | None] = {}
        # Equal layers share one function, so that JAX traces it only once.
        self._get_layer_function = cache(self._build_layer_function)

    def run(
        self,
        get_block: Callable[[range], Block],
        hidden: Hidden,
        caches: Caches,
        per_layer_inputs: Float[Array, "layers batch seq features"] | None,
    ) -> tuple[Hidden, Caches, RoutingSums | None]:
        """Applies all layers.

        Args:
            get_block: Returns the block of a stack's layer indices, which is stacked if scanned.
            hidden: The embeddings, `[batch, seq, hidden]`.
            caches: The caches in sampling, and otherwise an empty dictionary.
            per_layer_inputs: An input for each layer, if the family has them.

        Returns:
            The last layer's output, the new caches, and the statistics of the layers that have a
            router, `[routed layers, experts]`.
        """
        carry = _Carry(hidden, caches)
        routings = []
        for group in self._groups:
            stacks = [
                self._collect_layer_data(get_block(indices), indices, per_layer_inputs)
                for indices in group.stacks
            ]
            carry, routing = self._apply_group(group, carry, stacks)
            routings.append(routing)
        return carry.hidden, carry.caches, _join_routings(jnp.concatenate, routings)

    def _locate_cache(self, layer_index: int) -> tuple[int, int]:
        """Returns the key in `Caches` of the cache that a layer uses, and its offset in it."""
        kv_source = self._layers[layer_index].kv_source
        owner_index = layer_index if kv_source is None else kv_source
        stack = self._stack_by_layer[owner_index]
        return stack.start, stack.index(owner_index)

    def _collect_layer_data(
        self, block: Block, indices: range, per_layer_inputs: Array | None
    ) -> _LayerData:
        cache_offsets = [self._locate_cache(index)[1] for index in indices]
        if not self._execution.scan:
            layer_input = None if per_layer_inputs is None else per_layer_inputs[indices.start]
            return _LayerData(block, jnp.int32(indices.start), jnp.int32(0), layer_input)
        selection = slice(indices.start, indices.stop, indices.step)
        layer_inputs = None if per_layer_inputs is None else per_layer_inputs[selection]
        return _LayerData(block, jnp.array(indices), jnp.array(cache_offsets), layer_inputs)

    def _apply_group(
        self, group: LayerGroup, carry: _Carry, stacks: list[_LayerData]
    ) -> tuple[_Carry, RoutingSums | None]:
        apply_pattern = partial(self._apply_pattern, group)
        if not self._execution.scan:
            return apply_pattern(carry, stacks)
        if len(group.indices) == 1:
            return self._apply_pattern(group._replace(shares_stack=True), carry, stacks)

        scanned_count = len(group.indices) - len(group.indices) % group.period
        scanned_stacks = stacks
        if group.shares_stack:
            scanned_stacks = jax.tree.map(
                lambda x: x[:scanned_count].reshape(-1, group.period, *x.shape[1:]), stacks
            )
        carry, routing = jax.lax.scan(apply_pattern, carry, scanned_stacks)
        routings = [jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), routing)]
        if scanned_count < len(group.indices):
            carry, routing = apply_pattern(carry, jax.tree.map(lambda x: x[scanned_count:], stacks))
            routings.append(routing)
        return carry, _join_routings(jnp.concatenate, routings)

    def _apply_pattern(
        self, group: LayerGroup, carry: _Carry, stacks: list[_LayerData]
    ) -> tuple[_Carry, RoutingSums | None]:
        """Applies one repetition of a group's pattern.

        Args:
            group: The group.
            carry: The hidden states and the caches.
            stacks: One layer's data for each position in the pattern. If `group.shares_stack`, it
                is instead one entry with a leading axis of positions.

        Returns:
            The new carry, and the routers' statistics, `[routed layers, experts]`.
        """
        pattern_entries: list[tuple[_LayerData, int | None]]
        if group.shares_stack:
            (stack,) = stacks
            pattern_entries = [(stack, offset) for offset in range(len(stack.layer_index))]
        else:
            pattern_entries = [(data, None) for data in stacks]

        hidden = carry.hidden
        caches = dict(carry.caches)
        routings = []
        is_scanned = len(group.indices) > 1
        # A scan traces one repetition of the pattern, so `zip` stops after the first. The later
        # repetitions have the same specifications, and their own parameters in `data`.
        for layer_index, (data, offset) in zip(group.indices, pattern_entries, strict=False):
            layer = self._layers[layer_index]
            is_kv_source = layer_index in self._kv_sources
            cache_key, _ = self._locate_cache(layer_index)
            apply_layer = self._get_layer_function(layer, is_kv_source, offset, is_scanned)
            shared_kv = self._shared_kv.get(layer.kv_source)
            output = apply_layer(hidden, caches.get(cache_key), shared_kv, data)
            hidden = output.hidden
            routings.append(output.routing)
            if output.cache is not None:
                caches[cache_key] = output.cache.arrays
            if is_kv_source:
                self._shared_kv[layer_index] = output.kv
        return _Carry(hidden, caches), _join_routings(jnp.stack, routings)

    def _build_layer_function(
        self, layer: LayerSpec, returns_kv: bool, offset: int | None, is_scanned: bool
    ) -> Callable[..., BlockOutput]:
        """Builds the function that applies one layer under the remat policy.

        Args:
            layer: The layer's specification.
            returns_kv: Whether later layers read its keys and values.
            offset: The layer's index in the data, if that is stacked. It is sliced inside the
                remat, or the backward pass would save a second copy of all weights.
            is_scanned: Whether the layer's group is scanned.
        """

        def apply_layer(
            hidden: Hidden, cache_arrays: Any, shared_kv: KeysAndValues | None, data: _LayerData
        ) -> BlockOutput:
            if offset is not None:
                data = jax.tree.map(lambda x: x[offset], data)
            key = None if self._key is None else jax.random.fold_in(self._key, data.layer_index)
            block = with_dropout_keys(data.block, key)
            inputs = self._inputs._replace(
                shared_kv=shared_kv, per_layer_input=data.per_layer_input
            )
            cache = None if cache_arrays is None else LayerCache(cache_arrays, data.cache_offset)
            hidden = checkpoint_name(shard_sequence(hidden), "input")
            output = block(hidden, layer, inputs, cache, key)
            return output if returns_kv else output._replace(kv=None)

        return self._execution.apply_remat(apply_layer, is_scanned)


def _join_routings(
    join: Callable[[Sequence[Array]], Array], routings: Sequence[RoutingSums | None]
) -> RoutingSums | None:
    """Stacks or concatenates the statistics of the layers that have a router."""
    present = [routing for routing in routings if routing is not None]
    if not present:
        return None
    return jax.tree.map(lambda *arrays: join(arrays), *present)
