"""Qwen3.5 with routed experts and a shared expert."""

from dataclasses import replace

from jaxllm.model.families import mixtral
from jaxllm.model.families.qwen3_5_text import FAMILY as DENSE
from jaxllm.model.families.qwen3_5_text import LAYER_TYPES
from jaxllm.model.feed_forward.moe import MoESpec
from jaxllm.model.layer_patterns import repeat_layer_types
from jaxllm.model.mixers.delta_net import DeltaNetSpec

FAMILY = replace(
    DENSE,
    get_layer=repeat_layer_types(
        *LAYER_TYPES, linear_mixer=DeltaNetSpec(), feed_forward=MoESpec(has_shared_expert=True)
    ),
    architecture="Qwen3_5MoeForCausalLM",
    modules={**DENSE.modules, **mixtral.MODULES}
    | {
        f"layers.{{}}.mlp.shared.{name}": f"model.layers.{{}}.mlp.shared_expert.{name}_proj"
        for name in ("gate", "up", "down")
    }
    | {"layers.{}.mlp.shared_gate": "model.layers.{}.mlp.shared_expert_gate.weight"},
    config_keys={**DENSE.config_keys, **mixtral.CONFIG_KEYS}
    | {
        "num_experts": "num_experts",
        "intermediate_size": "moe_intermediate_size",
        "shared_expert_size": "shared_expert_intermediate_size",
    },
    defaults={
        **DENSE.defaults,
        "num_kv_heads": 2,
        "intermediate_size": 512,
        "shared_expert_size": 512,
    }
    | {"num_experts": 256, "experts_per_token": 8, "balance_weight": 1e-3},
    forced_split=r"?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+",
    multimodal_parents=("qwen3_5_moe",),
)
