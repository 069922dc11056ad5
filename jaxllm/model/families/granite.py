"""Granite: Llama with multipliers on the embeddings, scores, residual branches and logits."""

from jaxllm.model.families.llama import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family

FAMILY = Family(
    architecture="GraniteForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS
    | {
        name: name
        for name in ("attention_multiplier", "embedding_multiplier", "residual_multiplier")
    }
    | {"logits_divisor": "logits_scaling"},
    defaults={"context_length": 2048, "norm_eps": 1e-6, "attention_multiplier": 1},
    gguf="GRANITE",
    gguf_interleaves=True,
)
