"""Ministral 8B: Mistral with a window on the layers that `layer_types` names."""

from jaxllm.model.families.llama import CONFIG_KEYS, MODULES, WINDOW_CONFIG_KEYS
from jaxllm.model.family import Family
from jaxllm.model.layer_patterns import repeat_layer_types

FAMILY = Family(
    get_layer=repeat_layer_types("sliding"),
    architecture="MinistralForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS | WINDOW_CONFIG_KEYS,
    defaults={
        "context_length": 131072,
        "norm_eps": 1e-6,
        "num_kv_heads": 8,
        "sliding_window": 4096,
    },
)
