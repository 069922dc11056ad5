"""Qwen3: Llama with a norm on each head's queries and keys."""

from jaxllm.model.families.llama import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family

FAMILY = Family(
    qk_norm="head",
    architecture="Qwen3ForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS,
    defaults={"context_length": 32768, "norm_eps": 1e-6, "head_dim": 128},
    gguf="QWEN3",
)
