"""A decoder's parameters as a flat dictionary: their names, shapes, roles and initial values."""

import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxllm.config import ModelConfig
from jaxllm.config.lora import LoraConfig
from jaxllm.kernels import nf4
from jaxllm.model.decoder import Decoder
from jaxllm.model.execution import Execution
from jaxllm.model.layers import Role
from jaxllm.model.stacking import is_stacked, restack_layers, unstack_layers
from jaxllm.parallel.sharding import get_sharding

Params = dict[str, Any]
_NO_LORA = LoraConfig()


class ParamSpec(NamedTuple):
    shape: tuple[int, ...]
    role: Role
    axes: tuple[str, ...]  # the logical axes, with "layers" first in a stack
    init_mean_and_std: tuple[float, float]


class _AbstractDecoder(NamedTuple):
    """A decoder's graph, and the path and the declaration of each parameter by its name."""

    graph: Any
    params: dict[str, tuple[Any, nnx.Param]]


def _get_declared_std(spec: ParamSpec) -> float:
    _, std = spec.init_mean_and_std
    return std


@dataclass(frozen=True)
class ModelSpec:
    """Everything about a model but its parameters' values. It is hashable, so it can be static."""

    config: ModelConfig
    execution: Execution = Execution()
    lora: LoraConfig = _NO_LORA
    has_value_head: bool = False

    @cached_property
    def _abstract_decoder(self) -> _AbstractDecoder:
        decoder = Decoder(self.config, self.execution, self.lora, self.has_value_head)
        graph, state = nnx.split(decoder)
        params = {
            ".".join(map(str, path)): (path, param) for path, param in nnx.to_flat_state(state)
        }
        return _AbstractDecoder(graph, params)

    @cached_property
    def param_specs(self) -> dict[str, ParamSpec]:
        specs = {}
        for name, (_, param) in self._abstract_decoder.params.items():
            axes = ("layers", *param.axes) if is_stacked(name) else param.axes
            shape = param.get_value().shape
            specs[name] = ParamSpec(shape, param.role, axes, param.init_mean_and_std)
        return specs

    @cached_property
    def trainable_specs(self) -> dict[str, ParamSpec]:
        if not self.lora.rank:
            return dict(self.param_specs)
        fully_trained_names = ["score", "value"]
        if self.lora.embeddings:
            fully_trained_names += ["embedding", "head"]
        return {
            name: spec
            for name, spec in self.param_specs.items()
            if spec.role == "adapter" or name in fully_trained_names
        }

    @property
    def lm_head_name(self) -> str | None:
        """The name of the matrix that gives the logits, or None for a classifier."""
        if self.config.labels:
            return None
        return "embedding" if self.config.tie_embeddings else "head"

    def with_execution(self, **changes: Any) -> Self:
        return replace(self, execution=replace(self.execution, **changes))

    def count_params(self, *roles: Role) -> int:
        """Counts the parameters that have one of `roles`, or all parameters if none is given."""
        return sum(
            math.prod(spec.shape)
            for spec in self.param_specs.values()
            if not roles or spec.role in roles
        )

    def count_active_params(self, name: str) -> int:
        """Counts the elements of the parameter `name` that each token uses."""
        spec = self.param_specs[name]
        size = math.prod(spec.shape)
        if "expert" not in spec.axes:
            return size
        expert_count = spec.shape[spec.axes.index("expert")]
        return size * self.config.active_experts // expert_count

    def build(self, params: Params) -> Decoder:
        """Builds the decoder from a value for each name in `param_specs`."""
        graph, declared_params = self._abstract_decoder
        state = {
            path: param.replace(params[name]) for name, (path, param) in declared_params.items()
        }
        return nnx.merge(graph, nnx.from_flat_state(state))

    def cast_for_compute(self, params: Params) -> Params:
        """Casts parameters to a 16-bit compute type.

        Args:
            params: Some or all of the parameters.

        Returns:
            The same names. Quantized matrices stay packed, and nothing is cast up to float32: each
            layer converts such a matrix when it uses it.
        """
        dtype = self.execution.dtype
        cast_params = dict(params)
        if dtype == jnp.float32:
            return cast_params
        for name, value in params.items():
            if self._uses_compute_dtype(name) and value.dtype != nf4.PACKED_DTYPE:
                cast_params[name] = value.astype(dtype)
        return cast_params

    def _uses_compute_dtype(self, name: str) -> bool:
        """Norm gains, biases, gating matrices and position embeddings are used in float32."""
        return self.param_specs[name].role in ("matrix", "head", "adapter") or name == "embedding"

    def get_storage_struct(self, name: str) -> jax.ShapeDtypeStruct:
        """Returns the shape and type that a parameter has on the devices and in checkpoints."""
        spec = self.param_specs[name]
        if name in self.trainable_specs or not self._uses_compute_dtype(name):
            return jax.ShapeDtypeStruct(spec.shape, jnp.float32)
        is_dense_matrix = spec.role == "matrix" and len(set(spec.axes) - {"layers"}) == 2
        if self.lora.quantize and is_dense_matrix:
            return jax.ShapeDtypeStruct(nf4.get_packed_shape(spec.shape), nf4.PACKED_DTYPE)
        return jax.ShapeDtypeStruct(spec.shape, self.lora.dtype or self.execution.dtype)

    def get_abstract_params(self, mesh: Mesh) -> Params:
        """Returns each parameter's shape, storage type and sharding on `mesh`."""
        abstract_params = {}
        for name, spec in self.param_specs.items():
            struct = self.get_storage_struct(name)
            sharding = get_sharding(mesh, spec.axes, struct.shape)
            abstract_params[name] = struct.update(sharding=sharding)
        return abstract_params

    def get_abstract_compute_params(self, mesh: Mesh) -> Params:
        """Returns `get_abstract_params` with the types that `cast_for_compute` gives."""
        abstract_params = self.get_abstract_params(mesh)
        cast_params = jax.eval_shape(self.cast_for_compute, abstract_params)
        return {
            name: abstract_params[name].update(dtype=value.dtype)
            for name, value in cast_params.items()
        }

    def initialize(
        self,
        seed: int,
        mesh: Mesh,
        std: Callable[[ParamSpec], float] = _get_declared_std,
        names: Iterable[str] | None = None,
    ) -> Params:
        """Samples initial parameters directly into their shards.

        Args:
            seed: The random seed. A parameter's values depend only on it and the unrolled name.
            mesh: The mesh to shard the parameters over.
            std: Returns a parameter's standard deviation.
            names: The parameters to initialize, by default all.

        Returns:
            A float32 array for each name.
        """
        abstract_params = self.get_abstract_params(mesh)
        params: Params = {}
        for name in abstract_params if names is None else names:
            spec = self.param_specs[name]
            mean, _ = spec.init_mean_and_std
            abstract_param = {name: abstract_params[name]}
            layer_values = {}
            for layer_name, struct in unstack_layers(abstract_param).items():
                sample_normal = _make_normal_sampler(struct.shape, struct.sharding)
                name_hash = jnp.uint32(zlib.crc32(layer_name.encode()))
                layer_values[layer_name] = sample_normal(
                    jnp.uint32(seed), name_hash, mean, std(spec)
                )
            params |= restack_layers(layer_values, abstract_param)
        return params


@cache
def _make_normal_sampler(
    shape: tuple[int, ...], sharding: NamedSharding
) -> Callable[..., jax.Array]:
    def sample_normal(seed: jax.Array, name_hash: jax.Array, mean: float, std: float) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), name_hash)
        return mean + std * jax.random.normal(key, shape, jnp.float32)

    return jax.jit(sample_normal, out_shardings=sharding)
