"""Gemma 2: norms before and after each branch, a window on every other layer, and softcaps."""

from typing import Any

import jax

from jaxllm.config import ModelConfig
from jaxllm.model.families.llama import (
    CONFIG_KEYS,
    MODULES,
    OUTPUT_NORM_MODULES,
    WINDOW_CONFIG_KEYS,
)
from jaxllm.model.family import Family
from jaxllm.model.layer_patterns import repeat_layer_types


def _get_gguf_assumptions(config: ModelConfig) -> dict[str, Any]:
    is_27b = config.num_layers == 46
    return {
        "query_scalar": config.hidden_size // config.num_heads if is_27b else config.head_size,
        "attention_cap": config.attention_cap or 50,
        "logit_cap": config.logit_cap or 30,
        "tie_embeddings": True,
    }


FAMILY = Family(
    norm="rms+1",
    norms_output=True,
    activation=jax.nn.gelu,
    scales_embeddings=True,
    get_layer=repeat_layer_types("sliding", "full"),
    supports_indivisible_hidden_size=False,
    architecture="Gemma2ForCausalLM",
    modules=MODULES
    | OUTPUT_NORM_MODULES
    | {"layers.{}.mlp_norm": "model.layers.{}.pre_feedforward_layernorm"},
    config_keys=CONFIG_KEYS
    | WINDOW_CONFIG_KEYS
    | {
        "query_scalar": "query_pre_attn_scalar",
        "attention_cap": "attn_logit_softcapping",
        "logit_cap": "final_logit_softcapping",
    },
    defaults={
        "context_length": 8192,
        "norm_eps": 1e-6,
        "num_heads": 8,
        "num_kv_heads": 4,
        "head_dim": 256,
        "tie_embeddings": True,
        "sliding_window": 4096,
        "query_scalar": 256,
        "attention_cap": 50,
        "logit_cap": 30,
    },
    fixed_options={
        "hidden_activation": ("gelu_pytorch_tanh",),
        "hidden_act": ("gelu_pytorch_tanh", "gelu"),
    },
    get_extra_config=lambda config: {"hidden_activation": "gelu_pytorch_tanh"},
    gguf="GEMMA2",
    get_gguf_assumptions=_get_gguf_assumptions,
)
