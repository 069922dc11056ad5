"""Gemma 3: Gemma 2 with QK-norm for softcaps, and local attention on five layers in six."""

from dataclasses import replace
from typing import Any

from jaxllm.config import ModelConfig
from jaxllm.model.families.gemma2 import FAMILY as GEMMA2
from jaxllm.model.layer_patterns import repeat_layer_types


def _get_gguf_assumptions(config: ModelConfig) -> dict[str, Any]:
    is_27b = config.num_layers == 62
    return {"query_scalar": config.hidden_size // config.num_heads if is_27b else config.head_size}


FAMILY = replace(
    GEMMA2,
    qk_norm="head",
    get_layer=repeat_layer_types(*("sliding",) * 5, "full", local_rope=True),
    architecture="Gemma3ForCausalLM",
    config_keys={name: key for name, key in GEMMA2.config_keys.items() if name != "attention_cap"}
    | {"rope_local_theta": "rope_local_base_freq"},
    defaults={name: value for name, value in GEMMA2.defaults.items() if not name.endswith("_cap")}
    | {"vocab_size": 262208, "context_length": 131072, "rope_theta": 1e6, "rope_local_theta": 1e4},
    multimodal_parents=("gemma3",),
    gguf="GEMMA3",
    get_gguf_assumptions=_get_gguf_assumptions,
)
