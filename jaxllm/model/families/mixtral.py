"""Mixtral: Mistral with experts. Most other mixtures share its names."""

from jaxllm.model.families import llama
from jaxllm.model.family import Family
from jaxllm.model.layer_patterns import get_moe_layer

MODULES = llama.MODULES | {
    "layers.{}.mlp.router": "model.layers.{}.mlp.gate.weight",
    "layers.{}.mlp.experts.gate.weight": "model.layers.{}.mlp.experts.gate_up_proj",
    "layers.{}.mlp.experts.up.weight": "model.layers.{}.mlp.experts.gate_up_proj",
    "layers.{}.mlp.experts.down.weight": "model.layers.{}.mlp.experts.down_proj",
}
CONFIG_KEYS = llama.CONFIG_KEYS | {
    "num_experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "balance_weight": "router_aux_loss_coef",
}

FAMILY = Family(
    get_layer=get_moe_layer,
    architecture="MixtralForCausalLM",
    modules=MODULES,
    published_names={
        "mlp": "block_sparse_moe",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    },
    config_keys=CONFIG_KEYS | {"sliding_window": "sliding_window"},
    defaults={
        "context_length": 131072,
        "num_kv_heads": 8,
        "rope_theta": 1e6,
        "num_experts": 8,
        "balance_weight": 1e-3,
    },
    gguf="LLAMA",
    gguf_interleaves=True,
)
