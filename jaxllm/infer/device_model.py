"""A model whose weights are on the devices, ready for inference."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.config import MeshConfig, ModelConfig
from jaxllm.errors import UserError
from jaxllm.hub.load import SavedModel
from jaxllm.model.execution import Execution, select_grouped_matmul_kernel
from jaxllm.model.precision import BFLOAT16, FLOAT32
from jaxllm.model.spec import ModelSpec, Params
from jaxllm.parallel.mesh import count_batch_shards, make_mesh
from jaxllm.parallel.sharding import constrain_sharding, get_batch_sharding
from jaxllm.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class DeviceModel:
    """A model's sharded parameters, with its tokenizer and mesh.

    During training, `params` are the run's float32 parameters. The code that runs the model then
    casts them to the compute type, once per call.
    """

    spec: ModelSpec
    tokenizer: Tokenizer
    context_length: int
    params: Params
    mesh: Mesh
    origin: Any = None  # see `SavedModel`

    @classmethod
    def from_saved(cls, saved: SavedModel, dtype: str = "auto", mesh: Mesh | None = None) -> Self:
        """Reads the weights of `saved` onto the devices.

        Args:
            saved: the opened checkpoint or Hugging Face model.
            dtype: "float32", "bfloat16", or "auto" for float32 on a CPU and bfloat16 elsewhere.
            mesh: the mesh to shard over. By default it is chosen from the model's size.
        """
        if dtype not in ("auto", "float32", "bfloat16"):
            raise UserError(f"dtype cannot be {dtype}. Choose float32, bfloat16 or auto.")
        if dtype == "auto":
            dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        precision = BFLOAT16 if dtype == "bfloat16" else FLOAT32
        spec = ModelSpec(saved.config, Execution(precision))
        mesh = mesh or _make_inference_mesh(spec)
        grouped_matmul = select_grouped_matmul_kernel(saved.config, mesh, spec.execution.dtype)
        spec = spec.with_execution(grouped_matmul=grouped_matmul)
        params: Params = {}
        for param_group in saved.read_in_groups(spec.get_abstract_params(mesh)):
            params |= spec.cast_for_compute(param_group)
        return cls(spec, saved.tokenizer, saved.context_length, params, mesh, saved.origin)

    @property
    def config(self) -> ModelConfig:
        return self.spec.config

    @property
    def dtype(self) -> Any:
        return self.spec.execution.dtype

    @property
    def is_on_cpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"

    def round_up_batch_size(self, batch_size: int) -> int:
        """Rounds `batch_size` up to a multiple of the number of batch shards."""
        return batch_size + -batch_size % count_batch_shards(self.mesh)

    def shard_batch(self, array: np.ndarray) -> jax.Array:
        """Shards `array` along its leading axis. Every host must pass the same values."""
        sharding = get_batch_sharding(self.mesh)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def enter_context(self) -> AbstractContextManager[None]:
        """Returns the mesh and precision context in which the model must be traced."""
        return self.spec.execution.precision.enter_tracing(self.mesh)


def get_device_shapes(config: ModelConfig, mesh: Mesh) -> Params:
    """Returns the abstract parameters that `DeviceModel.from_saved` loads on an accelerator."""
    return ModelSpec(config, Execution(BFLOAT16)).get_abstract_compute_params(mesh)


def replicate_tree(tree: Any) -> Any:
    """Replicates the arrays in `tree`, so that every host can read them."""
    return jax.tree.map(constrain_sharding, tree)


def round_up_to_power_of_two(size: int, minimum: int = 1) -> int:
    """Rounds `size` up to a power of two, so that few compiled shapes cover all sizes."""
    return max(minimum, 1 << (size - 1).bit_length())


def _make_inference_mesh(spec: ModelSpec) -> Mesh:
    """Builds the mesh with the least communication on which the weights fit in half the memory.

    The order of preference is replication, tensor parallelism over the KV heads, and then FSDP.
    """
    devices = jax.devices()
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    budget_bytes = memory_stats.get("bytes_limit", math.inf) / 2
    param_bytes = spec.count_params() * spec.execution.dtype.dtype.itemsize
    axis_sizes: dict[str, Any] = {"data": 1, "fsdp": 1, "tensor": 1}
    if param_bytes >= budget_bytes:
        axis_sizes["tensor"] = math.gcd(len(devices), spec.config.kv_heads)
    remaining_axis = "data" if param_bytes / axis_sizes["tensor"] < budget_bytes else "fsdp"
    axis_sizes[remaining_axis] = -1
    return make_mesh(MeshConfig(**axis_sizes), devices)
