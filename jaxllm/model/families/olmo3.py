"""OLMo 3: OLMo 2 with a window, and unscaled RoPE, on three layers in four."""

from dataclasses import replace

from jaxllm.model.families.llama import CONFIG_KEYS, WINDOW_CONFIG_KEYS
from jaxllm.model.families.olmo2 import FAMILY as OLMO2
from jaxllm.model.layer_patterns import repeat_layer_types

FAMILY = replace(
    OLMO2,
    get_layer=repeat_layer_types("sliding", "sliding", "sliding", "full", local_rope=True),
    architecture="Olmo3ForCausalLM",
    config_keys=CONFIG_KEYS | WINDOW_CONFIG_KEYS | {"rope_local_theta": "rope_local_base_freq"},
    defaults={"context_length": 2048, "sliding_window": 4096, "rope_theta": 5e5},
)
