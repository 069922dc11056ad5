"""Ministral 3: Mistral with YaRN, and queries that are scaled up beyond the original context."""

from dataclasses import replace

from jaxllm.model.families.mistral import FAMILY as MISTRAL

FAMILY = replace(
    MISTRAL,
    architecture="Ministral3ForCausalLM",
    config_keys={**MISTRAL.config_keys, "rope_query_growth": "llama_4_scaling_beta"},
    defaults={"context_length": 262144, "num_kv_heads": 8, "head_dim": 128},
    default_rope={
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "attention_factor": 1,
        "beta_fast": 32,
        "beta_slow": 1,
        "llama_4_scaling_beta": 0.1,
    },
    gguf=None,
)
