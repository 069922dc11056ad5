"""The MLP of a dense layer."""

from dataclasses import dataclass

from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxllm.config import ModelConfig
from jaxllm.kernels.matmul import fan_out_input
from jaxllm.model.layer_spec import ActivationSizes, FeedForwardSpec, LayerInputs, StepLayout
from jaxllm.model.layers import Hidden, build_projection
from jaxllm.model.traits import Traits


class MLP(nnx.Module):
    """A gated or plain MLP. With `expert=count`, it holds the matrices of that many experts."""

    def __init__(
        self, config: ModelConfig, traits: Traits, intermediate_size: int, **expert_axis: int
    ) -> None:
        up_sizes = {**expert_axis, "width": config.hidden_size, "mlp": intermediate_size}
        down_sizes = {**expert_axis, "mlp": intermediate_size, "width": config.hidden_size}
        self.activation = traits.activation
        self.up_activation = traits.up_activation
        self.gate = build_projection(config, traits, "gate", **up_sizes) if traits.gated else None
        self.up = build_projection(config, traits, "up", **up_sizes)
        self.down = build_projection(config, traits, "down", **down_sizes)

    def __call__(self, x: Hidden) -> Hidden:
        if self.gate is None:
            return self.down(self.apply_activation(self.up(x), None))
        up_input, gate_input = fan_out_input(x, 2)
        up = self.up(up_input)
        gate = self.gate(gate_input, shared_input_layer=self.up)
        return self.down(self.apply_activation(up, gate))

    def apply_activation(self, up: Array, gate: Array | None) -> Array:
        up, gate = checkpoint_name((up, gate), "mlp")
        if gate is None:
            return self.activation(up)
        activated_gate = self.activation(gate)
        if self.up_activation is not None:
            up = self.up_activation(up)
        return activated_gate * up


@dataclass(frozen=True)
class MLPSpec(FeedForwardSpec):
    """An MLP with `intermediate_size` features, by default those of the config."""

    intermediate_size: int | None = None

    def build(self, config: ModelConfig, traits: Traits) -> MLP:
        return MLP(config, traits, self.intermediate_size or config.mlp_size)

    def apply(self, module: MLP, x: Hidden, inputs: LayerInputs) -> tuple[Hidden, None]:
        return module(x), None

    def estimate_activations(self, config: ModelConfig, context: StepLayout) -> ActivationSizes:
        local_size = (self.intermediate_size or config.mlp_size) // context.tensor_shards
        return ActivationSizes(total=3 * local_size, by_name={"mlp": 2 * local_size})
