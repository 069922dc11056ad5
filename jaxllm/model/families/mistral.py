"""Mistral: Llama with a sliding window."""

from jaxllm.model.families.llama import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family

FAMILY = Family(
    architecture="MistralForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS | {"sliding_window": "sliding_window"},
    defaults={
        "context_length": 131072,
        "norm_eps": 1e-6,
        "num_kv_heads": 8,
        "sliding_window": 4096,
    },
    multimodal_parents=("mistral3",),
    gguf="LLAMA",
    gguf_interleaves=True,
)
