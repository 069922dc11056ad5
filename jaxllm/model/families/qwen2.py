"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from jaxllm.model.families.llama import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family

FAMILY = Family(
    biased=("q", "k", "v"),
    architecture="Qwen2ForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS,
    defaults={"context_length": 32768, "norm_eps": 1e-6},
    fixed_options={"attention_bias": (False, True)},  # transformers does not read it
    forced_split=r"?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+",
    gguf="QWEN2",
)
