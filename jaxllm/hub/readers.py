"""Wrappers that dequantize weights and merge LoRA adapters while the weights are read."""

from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxllm.kernels import nf4
from jaxllm.model.lora import get_adapter_names, merge_adapter
from jaxllm.model.spec import ModelSpec, Params

# Maps per-layer parameter names with a `ShapeDtypeStruct` each to arrays with those shardings.
WeightReader = Callable[[Params], Params]


def read_dequantized(spec: ModelSpec, read: WeightReader, requested: Params) -> Params:
    """Reads parameters, and dequantizes those that are stored in NF4.

    Args:
        spec: The model as it is stored.
        read: Reads the stored arrays.
        requested: The `ShapeDtypeStruct` of each parameter to return.
    """
    quantized = {}
    for name, struct in requested.items():
        if name in spec.param_specs:
            storage_struct = spec.get_storage_struct(name)
            if storage_struct.dtype == nf4.PACKED_DTYPE:
                quantized[name] = _replicate_on_devices_of(storage_struct, struct)
    arrays = read(requested | quantized)
    for name in quantized:
        struct = requested[name]
        unpack = jax.jit(nf4.unpack, static_argnums=1, out_shardings=struct.sharding)
        arrays[name] = unpack(arrays[name], struct.shape[0]).astype(struct.dtype)
    return arrays


def read_merged(spec: ModelSpec, read: WeightReader, requested: Params) -> Params:
    """Reads parameters, and merges each one's LoRA adapter into it in float32.

    Args:
        spec: The model with its adapters.
        read: Reads base weights and adapter matrices.
        requested: The `ShapeDtypeStruct` of each parameter to return.
    """
    adapted = {
        name: struct.update(dtype=np.float32)
        for name, struct in requested.items()
        if get_adapter_names(name)[0] in spec.param_specs
    }
    adapters = {
        adapter_name: _replicate_on_devices_of(spec.get_storage_struct(adapter_name), struct)
        for name, struct in adapted.items()
        for adapter_name in get_adapter_names(name)
    }
    arrays = read(requested | adapted | adapters)
    for name in adapted:
        a_name, b_name = get_adapter_names(name)
        merged = merge_adapter(arrays[name], arrays[a_name], arrays[b_name], spec.lora.scale)
        arrays[name] = merged.astype(requested[name].dtype)
    return {name: arrays[name] for name in requested}


def _replicate_on_devices_of(
    struct: jax.ShapeDtypeStruct, reference: jax.ShapeDtypeStruct
) -> jax.ShapeDtypeStruct:
    """Returns `struct`, replicated on every device that has a shard of `reference`."""
    sharding = reference.sharding
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, P())
    return struct.update(sharding=sharding)
