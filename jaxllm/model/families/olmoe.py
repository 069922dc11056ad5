"""OLMoE: Llama with experts, and QK-norm over all heads."""

from jaxllm.model.families.mixtral import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family
from jaxllm.model.layer_patterns import get_moe_layer

FAMILY = Family(
    qk_norm="all heads",
    supports_head_dim=False,
    get_layer=get_moe_layer,
    architecture="OlmoeForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS | {"num_experts": "num_experts", "normalize_experts": "norm_topk_prob"},
    defaults={
        "context_length": 4096,
        "num_experts": 64,
        "experts_per_token": 8,
        "normalize_experts": False,
    },
    fixed_options={"clip_qkv": ()},
    gguf="OLMOE",
    get_gguf_assumptions=lambda config: {
        "normalize_experts": False,
        "num_kv_heads": config.num_heads,
    },
)
