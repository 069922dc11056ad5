"""How layers are grouped for `jax.lax.scan`, and how their parameters are stacked and named.

An unrolled layer's parameters have names like `layers.3.mlp.up.weight`. Scanned layers form stacks,
whose arrays have a leading axis of layers. The stack `stack_1_4` holds the layers 1, 5, 9 and so
on, and `stack` is short for `stack_0_1`. Checkpoints and exports always use the unrolled names.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxllm.model.layer_spec import LayerSpec

_STACK_PATTERN = re.compile(r"\bstack(?:_(?P<start>\d+)_(?P<step>\d+))?\.")


class LayerGroup(NamedTuple):
    """Consecutive layers whose specifications repeat.

    Attributes:
        indices: The layers' indices.
        period: The length of the pattern that repeats.
        shares_stack: Whether all layers form one stack, in which case the last repetition may be
            incomplete. Otherwise each position in the pattern has a stack.
    """

    indices: range
    period: int = 1
    shares_stack: bool = False

    @property
    def stacks(self) -> list[range]:
        """The layer indices of each stack."""
        if self.shares_stack:
            return [self.indices]
        return [self.indices[offset :: self.period] for offset in range(self.period)]


def plan_layer_groups(layers: Sequence[LayerSpec], scan: bool) -> list[LayerGroup]:
    """Partitions the layers into groups.

    Args:
        layers: The specification of each layer.
        scan: Whether to group layers. If False, each layer is a group.

    Returns:
        The groups, in order. A layer whose keys and values others read is always a group by itself,
        so that they are computed outside any scan.
    """
    layer_count = len(layers)
    if not scan:
        return [LayerGroup(range(index, index + 1)) for index in range(layer_count)]
    if len({layer.stacking_key for layer in layers}) == 1:
        period = next(n for n in range(1, layer_count + 1) if layers[n:] == layers[:-n])
        return [LayerGroup(range(layer_count), period, shares_stack=period > 1)]

    kv_sources = {layer.kv_source for layer in layers}
    keys = [index if index in kv_sources else layer for index, layer in enumerate(layers)]
    groups = []
    start = 0
    while start < layer_count:
        groups.append(_find_longest_group(keys, start))
        start = groups[-1].indices.stop
    return groups


def _find_longest_group(keys: Sequence[Hashable], start: int) -> LayerGroup:
    """Finds the longest group of two or more repetitions at `start`, or else takes one layer."""
    longest = LayerGroup(range(start, start + 1))
    for period in range(1, (len(keys) - start) // 2 + 1):
        pattern = keys[start : start + period]
        stop = start + period
        while keys[stop : stop + period] == pattern:
            stop += period
        if stop > start + period and stop > longest.indices.stop:
            longest = LayerGroup(range(start, stop), period)
    return longest


def get_stack_name(indices: range) -> str:
    if indices.start == 0 and indices.step == 1:
        return "stack"
    return f"stack_{indices.start}_{indices.step}"


def is_stacked(name: str) -> bool:
    return _STACK_PATTERN.search(name) is not None


def unstack_layers(arrays: Mapping[str, Any], to_host: bool = False) -> dict[str, Any]:
    """Splits each stacked array into one copy for each layer.

    Args:
        arrays: Parameters or optimizer state by name, as arrays or as `jax.ShapeDtypeStruct`s.
        to_host: Whether to move each stack's copies to host memory at once, because the devices
            may have no capacity for a second copy of the state.

    Returns:
        The arrays under their unrolled names.
    """
    unstacked: dict[str, Any] = {}
    for name, array in arrays.items():
        if is_stacked(name):
            layer_names = _list_layer_names(name, array.shape[0])
            unstacked.update(zip(layer_names, _unstack_array(array, to_host), strict=True))
        else:
            unstacked[name] = array
    return unstacked


def _unstack_array(array: Any, to_host: bool) -> Sequence[Any]:
    sharding = NamedSharding(array.sharding.mesh, P(*array.sharding.spec[1:]))
    if isinstance(array, jax.ShapeDtypeStruct):
        layer_count, *shape = array.shape
        return [jax.ShapeDtypeStruct(shape, array.dtype, sharding=sharding)] * layer_count
    layer_arrays = jax.jit(jnp.unstack, out_shardings=sharding)(array)
    if to_host and jax.default_backend() != "cpu":
        host_sharding = sharding.with_memory_kind("pinned_host")
        return jax.block_until_ready(jax.device_put(layer_arrays, host_sharding))
    return layer_arrays


def restack_layers(unstacked: dict[str, Any], abstract_arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Inverts `unstack_layers`.

    Args:
        unstacked: Arrays under their unrolled names. Entries are removed as they are used, so the
            model is never in memory twice.
        abstract_arrays: The name, shape and sharding of each array to return.

    Returns:
        An array for each entry of `abstract_arrays`.
    """
    arrays = {}
    for name, abstract_array in abstract_arrays.items():
        if is_stacked(name):
            stack = jax.jit(jnp.stack, out_shardings=abstract_array.sharding)
            layer_names = _list_layer_names(name, abstract_array.shape[0])
            arrays[name] = stack([unstacked.pop(layer_name) for layer_name in layer_names])
        else:
            arrays[name] = unstacked.pop(name)
    return arrays


def _list_layer_names(stacked_name: str, layer_count: int) -> list[str]:
    match = _STACK_PATTERN.search(stacked_name)
    assert match is not None
    start = int(match["start"] or 0)
    step = int(match["step"] or 1)
    return [
        _STACK_PATTERN.sub(f"layers.{start + step * offset}.", stacked_name, count=1)
        for offset in range(layer_count)
    ]
