"""A dropless mixture of experts: sort tokens by expert, run grouped matmuls, and combine.

Each device sorts its local tokens. Along `mesh.expert`, the devices all-gather their tokens, each
applies its local experts, and a reduce-scatter sums the outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from jaxllm.config import ModelConfig
from jaxllm.kernels.grouped import GroupedMatmulKernel, TokenFeatures, grouped_matmul
from jaxllm.kernels.matmul import fan_out_input
from jaxllm.model.feed_forward.mlp import MLP
from jaxllm.model.layer_spec import (
    ActivationSizes,
    FeedForwardSpec,
    LayerInputs,
    RoutingSums,
    StepLayout,
)
from jaxllm.model.layers import INIT_STD, Hidden, declare_param, read_param
from jaxllm.model.lora import list_adapters
from jaxllm.model.traits import Traits
from jaxllm.parallel.mesh import EXPERT, TENSOR
from jaxllm.parallel.sharding import get_partition_spec, map_per_device

RouterLogits = Float[Array, "batch seq experts"]


class MoE(nnx.Module):
    def __init__(self, config: ModelConfig, traits: Traits, shared_expert_size: int) -> None:
        assert config.num_experts
        expert_count = config.num_experts
        hidden_size = config.hidden_size
        self.config = config
        self.router = declare_param(
            "gating", std=INIT_STD, gating_output=expert_count, width=hidden_size
        )
        has_router_bias = "router" in traits.biased
        self.router_bias = (
            declare_param("bias", gating_output=expert_count) if has_router_bias else None
        )
        self.experts = MLP(config, traits, config.mlp_size, expert=expert_count)
        self.shared = MLP(config, traits, shared_expert_size) if shared_expert_size else None
        self.shared_gate = (
            declare_param("gating", std=INIT_STD, gating_output=1, width=hidden_size)
            if shared_expert_size
            else None
        )

    def __call__(self, x: Hidden, inputs: LayerInputs) -> tuple[Hidden, RoutingSums]:
        apply_routed: Callable = partial(self._apply_routed_experts, inputs.grouped_matmul)
        sharded_axis = getattr(self.experts.up.weight.get_value(), "sharded_axis", None)
        if sharded_axis is not None or list_adapters(self.experts):
            # Recompute gathered or merged matrices in the backward pass, or those of all layers
            # would stay in memory.
            policy = jax.checkpoint_policies.save_only_these_names("mlp")
            apply_routed = jax.checkpoint(apply_routed, policy=policy)
        y, routing = apply_routed(x, inputs.non_padding_mask)
        if self.shared is not None and self.shared_gate is not None:
            shared_weight = jax.nn.sigmoid(_compute_router_logits(x, self.shared_gate))
            y += (shared_weight * self.shared(x)).astype(y.dtype)
        return y, routing

    def _apply_routed_experts(
        self, kernel: GroupedMatmulKernel, x: Hidden, non_padding_mask: Bool[Array, "batch seq"]
    ) -> tuple[Hidden, RoutingSums]:
        router_logits = _compute_router_logits(x, self.router)
        if self.router_bias is not None:
            router_logits += read_param(self.router_bias)
        weights, weight_specs = self._collect_expert_weights()
        batch_spec = get_partition_spec(["batch"], x.shape)
        in_specs = (weight_specs, batch_spec, batch_spec, batch_spec)
        route = map_per_device(partial(self._route_local_tokens, kernel), in_specs, batch_spec)
        y, sequence_routing = route(weights, x, router_logits, non_padding_mask)
        return y, jax.tree.map(lambda sums: sums.sum(0), sequence_routing)

    def _collect_expert_weights(self) -> tuple[dict[str, Array], dict[str, P]]:
        """Returns the experts' matrices and biases, and their layouts with `width` gathered."""
        weights = {}
        specs = {}
        for name in ("gate", "up", "down"):
            linear = getattr(self.experts, name)
            if linear is None:  # a family without a gate projection
                continue
            axes = [None if axis == "width" else axis for axis in linear.weight.axes]
            weights[name] = linear.get_matrix()
            specs[name] = get_partition_spec(axes, weights[name].shape)
            if linear.bias is not None:
                expert_axis, _, output_axis = axes
                bias = read_param(linear.bias)
                weights[f"{name}_bias"] = bias
                specs[f"{name}_bias"] = get_partition_spec([expert_axis, output_axis], bias.shape)
        return weights, specs

    def _route_local_tokens(
        self,
        kernel: GroupedMatmulKernel,
        weights: dict[str, Array],
        x: Hidden,
        router_logits: RouterLogits,
        non_padding_mask: Bool[Array, "batch seq"],
    ) -> tuple[Hidden, RoutingSums]:
        """Selects the experts of one device's tokens, and applies them.

        Args:
            kernel: The grouped matmul kernel.
            weights: The device's shard of the experts' matrices and biases.
            x: The hidden states, `[batch, seq, hidden]`.
            router_logits: `[batch, seq, experts]`.
            non_padding_mask: `[batch, seq]`.

        Returns:
            The output, `[batch, seq, hidden]`, and each sequence's statistics, `[batch, experts]`.
        """
        config = self.config
        expert_count = router_logits.shape[-1]
        local_expert_count, _, local_mlp_size = weights["up"].shape
        probabilities = jax.nn.softmax(router_logits)
        _, expert_ids = jax.lax.top_k(jax.lax.stop_gradient(router_logits), config.active_experts)
        is_selected = expert_ids[..., None] == jnp.arange(expert_count)
        routing_weights = (probabilities[..., None, :] * is_selected).sum(-1)
        if config.normalize_experts:
            routing_weights /= routing_weights.sum(-1, keepdims=True)

        def sum_over_tokens(values: Array) -> Array:
            return jnp.where(non_padding_mask[..., None], values, 0.0).sum(1)

        routing = RoutingSums(sum_over_tokens(is_selected.sum(2)), sum_over_tokens(probabilities))

        is_expert_parallel = local_expert_count < expert_count
        if is_expert_parallel:
            x, routing_weights, expert_ids = jax.lax.all_gather(
                (x, routing_weights, expert_ids), EXPERT, tiled=True
            )
            # Renumber the experts so that the local ones sort first.
            first_local_id = local_expert_count * jax.lax.axis_index(EXPERT)
            expert_ids = (expert_ids - first_local_id) % expert_count
        tokens = x.reshape(-1, x.shape[-1])
        y = self._apply_local_experts(
            kernel, weights, tokens, routing_weights.ravel(), expert_ids.ravel()
        )
        y = y.reshape(x.shape)
        if is_expert_parallel:
            y = jax.lax.psum_scatter(y, EXPERT, tiled=True)
        if local_mlp_size < config.mlp_size:
            y = jax.lax.psum(y, TENSOR)
        return y, routing

    def _apply_local_experts(
        self,
        kernel: GroupedMatmulKernel,
        weights: dict[str, Array],
        tokens: TokenFeatures,
        routing_weights: Float[Array, " assignments"],
        expert_ids: Int[Array, " assignments"],
    ) -> TokenFeatures:
        """Applies one device's experts to the tokens that are assigned to them.

        Args:
            kernel: The grouped matmul kernel.
            weights: The device's shard of the experts' matrices and biases.
            tokens: `[tokens, hidden]`.
            routing_weights: The weight of each assignment, `[tokens * active_experts]`.
            expert_ids: Its expert. An assignment to an expert of another device contributes zero.

        Returns:
            The weighted sum of each token's expert outputs, `[tokens, hidden]`.
        """
        local_expert_count, _, local_mlp_size = weights["up"].shape
        order = jnp.argsort(expert_ids)
        inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        permutation = _Permutation(order, inverse.reshape(len(tokens), -1))
        expert_one_hot = expert_ids[order, None] == jnp.arange(local_expert_count)
        group_sizes = expert_one_hot.sum(0)
        sorted_weights = routing_weights.at[order].get(unique_indices=True)[:, None]

        def project(name: str, x: TokenFeatures, bias_scale: Any = 1.0) -> TokenFeatures:
            y = grouped_matmul(kernel, x, weights[name], group_sizes)
            bias = weights.get(f"{name}_bias")
            if bias is None:
                return y
            return (y + (expert_one_hot * bias_scale) @ bias).astype(y.dtype)

        dispatched = _dispatch_tokens(tokens, permutation)
        if "gate" in weights:
            up_input, gate_input = fan_out_input(dispatched, 2)
            up = project("up", up_input)
            activated = self.experts.apply_activation(up, project("gate", gate_input))
        else:
            activated = self.experts.apply_activation(project("up", dispatched), None)
        # Weighting the down projection's input spares the backward pass from saving its output.
        weighted = (activated * sorted_weights).astype(tokens.dtype)
        # Each device along `tensor` adds its fraction of the bias.
        bias_scale = sorted_weights * local_mlp_size / self.config.mlp_size
        return _combine_tokens(project("down", weighted, bias_scale), permutation)


@dataclass(frozen=True)
class MoESpec(FeedForwardSpec):
    """A mixture of the config's experts, optionally with a gated expert that takes every token."""

    has_shared_expert: bool = False

    def get_shared_expert_size(self, config: ModelConfig) -> int:
        if not self.has_shared_expert:
            return 0
        return config.shared_expert_size or config.mlp_size

    def build(self, config: ModelConfig, traits: Traits) -> MoE:
        return MoE(config, traits, self.get_shared_expert_size(config))

    def apply(self, module: MoE, x: Hidden, inputs: LayerInputs) -> tuple[Hidden, RoutingSums]:
        return module(x, inputs)

    def estimate_activations(self, config: ModelConfig, context: StepLayout) -> ActivationSizes:
        # A device has capacity for the tokens of all devices along `mesh.expert`.
        assignment_count = config.active_experts * context.expert_shards
        intermediate_size = assignment_count * config.mlp_size // context.tensor_shards
        dispatched_size = assignment_count * config.hidden_size
        return ActivationSizes(
            total=3 * intermediate_size + dispatched_size, by_name={"mlp": 2 * intermediate_size}
        )


def _compute_router_logits(x: Hidden, matrix: nnx.Param) -> RouterLogits:
    """Multiplies in float32, because rounding would change which experts are selected."""
    return jnp.einsum("btd,ed->bte", x.astype(jnp.float32), read_param(matrix), precision="highest")


class _Permutation(NamedTuple):
    """The order of the assignments of tokens to experts, when they are sorted by expert."""

    order: Int[Array, " assignments"]
    inverse: Int[Array, "tokens active_experts"]


# Dispatching and combining are each other's gradient, so both passes gather and neither scatters.
@jax.custom_vjp
def _dispatch_tokens(tokens: TokenFeatures, permutation: _Permutation) -> TokenFeatures:
    token_indices = permutation.order // permutation.inverse.shape[1]
    return tokens.at[token_indices].get(mode="promise_in_bounds")


@jax.custom_vjp
def _combine_tokens(outputs: TokenFeatures, permutation: _Permutation) -> TokenFeatures:
    total = jnp.float32(0)
    for indices in permutation.inverse.T:
        total += outputs.at[indices].get(mode="promise_in_bounds").astype(jnp.float32)
    return total.astype(outputs.dtype)


_dispatch_tokens.defvjp(
    lambda tokens, permutation: (_dispatch_tokens(tokens, permutation), permutation),
    lambda permutation, cotangent: (_combine_tokens(cotangent, permutation), None),
)
_combine_tokens.defvjp(
    lambda outputs, permutation: (_combine_tokens(outputs, permutation), permutation),
    lambda permutation, cotangent: (_dispatch_tokens(cotangent, permutation), None),
)
