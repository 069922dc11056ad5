"""Qwen3 with experts in every layer."""

from jaxllm.model.families.mixtral import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family
from jaxllm.model.layer_patterns import get_moe_layer

FAMILY = Family(
    qk_norm="head",
    get_layer=get_moe_layer,
    architecture="Qwen3MoeForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS
    | {
        "num_experts": "num_experts",
        "intermediate_size": "moe_intermediate_size",
        "normalize_experts": "norm_topk_prob",
    },
    defaults={
        "context_length": 32768,
        "norm_eps": 1e-6,
        "num_kv_heads": 4,
        "intermediate_size": 768,
        "num_experts": 128,
        "experts_per_token": 8,
        "normalize_experts": False,
        "balance_weight": 1e-3,
    },
    fixed_options={"decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    gguf="QWEN3MOE",
    get_gguf_assumptions=lambda config: {"normalize_experts": True},
)
