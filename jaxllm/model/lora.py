"""LoRA (Hu et al., 2021): a frozen matrix W acts as W + alpha / rank * A B, and A and B train."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from jaxllm.config.lora import LoraConfig
from jaxllm.kernels.matmul import matmul
from jaxllm.model.layers import Linear, apply_dropout, declare_param, read_param

_DROPOUT_MASK_INDEX = 2  # 0 and 1 are the masks of a block's residual branches


class AdaptedLinear(Linear):
    dropout_key: PRNGKeyArray | None

    def __init__(self, base: Linear, config: LoraConfig) -> None:
        assert config.rank
        self.weight = base.weight
        self.bias = base.bias
        self.scale = config.scale
        self.dropout_rate = config.dropout
        self.dropout_key = nnx.data(None)

        shape = base.weight.get_value().shape
        *expert_axes, input_axis, output_axis = zip(base.weight.axes, shape, strict=True)
        rank_axis = ("rank", config.rank)
        a_sizes = dict([*expert_axes, input_axis, rank_axis])
        b_sizes = dict([*expert_axes, rank_axis, output_axis])
        # A has the variance of peft's initializer. B is zero, so training starts at the base model.
        self.lora_a = declare_param("adapter", mean=0.0, std=(3 * shape[-2]) ** -0.5, **a_sizes)
        self.lora_b = declare_param("adapter", mean=0.0, std=0.0, **b_sizes)

    def get_matrix(self) -> Array:
        """Merges the adapter, as peft does for experts: low-rank grouped matmuls are slow."""
        weight = read_param(self.weight)
        return weight + self.scale * read_param(self.lora_a) @ read_param(self.lora_b)

    def __call__(
        self, x: Float[Array, "... fan_in"], shared_input_layer: Linear | None = None
    ) -> Float[Array, "... fan_out"]:
        adapter_input = apply_dropout(x, self.dropout_rate, self.dropout_key, 0)
        low_rank = matmul(adapter_input, self.lora_a.get_value())
        base_output = super().__call__(x, shared_input_layer)
        return base_output + matmul(self.scale * low_rank, self.lora_b.get_value())


def add_adapters(block: nnx.Module, config: LoraConfig) -> None:
    """Replaces each `Linear` in `block` that `config.targets` names by an `AdaptedLinear`."""
    target_names: set[str] = set(config.targets)
    if target_names & {"q", "k", "v"}:
        target_names.add("qkv")  # a fused projection
    for _, module in list(nnx.iter_modules(block)):
        for name in sorted(target_names):
            layer = getattr(module, name, None)
            if isinstance(layer, Linear):
                setattr(module, name, AdaptedLinear(layer, config))


def list_adapters(root: nnx.Module) -> list[AdaptedLinear]:
    return [module for _, module in nnx.iter_modules(root) if isinstance(module, AdaptedLinear)]


def with_dropout_keys[Module: nnx.Module](block: Module, key: PRNGKeyArray | None) -> Module:
    """Returns a copy of `block` in which each adapter has a dropout key derived from `key`."""
    if key is None or not any(adapter.dropout_rate for adapter in list_adapters(block)):
        return block
    block = jax.tree.map(lambda x: x, block)
    adapters = list_adapters(block)
    adapter_keys = jax.random.split(jax.random.fold_in(key, _DROPOUT_MASK_INDEX), len(adapters))
    for adapter, adapter_key in zip(adapters, adapter_keys, strict=True):
        adapter.dropout_key = adapter_key
    return block


def get_adapter_names(name: str) -> tuple[str, str]:
    """Returns the parameter names of A and B for the matrix `name`."""
    module_name = name.removesuffix(".weight")
    return f"{module_name}.lora_a", f"{module_name}.lora_b"


def merge_adapter(weight: Array, a: Array, b: Array, scale: float) -> Array:
    """Merges an adapter into its matrix.

    Args:
        weight: The frozen matrix, `[..., fan_in, fan_out]`.
        a: A, `[..., fan_in, rank]`.
        b: B, `[..., rank, fan_out]`.
        scale: `alpha / rank`.

    Returns:
        `weight + scale * a @ b`, sharded like `weight`.
    """
    return jax.jit(_add_low_rank, out_shardings=weight.sharding)(weight, a, b, scale)


def _add_low_rank(weight: Array, a: Array, b: Array, scale: float) -> Array:
    return weight + scale * jnp.matmul(a, b, precision="highest")
