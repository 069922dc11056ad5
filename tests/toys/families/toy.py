"""A family in one file: Llama with a window on two layers in three, which is a Ministral."""

from jaxllm.model.families.llama import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family
from jaxllm.model.layer_patterns import repeat_layer_types

FAMILY = Family(
    get_layer=repeat_layer_types("sliding", "sliding", "full"),
    architecture="ToyForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS | {"sliding_window": "sliding_window"},
)
