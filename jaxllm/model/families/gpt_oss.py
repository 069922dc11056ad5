"""gpt-oss: experts with a clamped SwiGLU, attention sinks, biases, and alternating windows."""

import jax
import jax.numpy as jnp

from jaxllm.model.families.llama import WINDOW_CONFIG_KEYS
from jaxllm.model.families.mixtral import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family
from jaxllm.model.feed_forward.moe import MoESpec
from jaxllm.model.layer_patterns import repeat_layer_types

_SWIGLU_LIMIT = 7
_SWIGLU_ALPHA = 1.702


def _apply_clamped_swish(gate: jax.Array) -> jax.Array:
    gate = jnp.minimum(gate, _SWIGLU_LIMIT)
    return gate * jax.nn.sigmoid(_SWIGLU_ALPHA * gate)


def _clamp_and_shift(up: jax.Array) -> jax.Array:
    return jnp.clip(up, -_SWIGLU_LIMIT, _SWIGLU_LIMIT) + 1


FAMILY = Family(
    activation=_apply_clamped_swish,
    up_activation=_clamp_and_shift,
    biased=("q", "k", "v", "out", "gate", "up", "down", "router"),
    has_sinks=True,
    get_layer=repeat_layer_types("sliding", "full", feed_forward=MoESpec()),
    architecture="GptOssForCausalLM",
    modules=MODULES
    | {
        "layers.{}.attention.sinks": "model.layers.{}.self_attn.sinks",
        "layers.{}.mlp.router": "model.layers.{}.mlp.router.weight",
        "layers.{}.mlp.router_bias": "model.layers.{}.mlp.router.bias",
        "layers.{}.mlp.experts.gate.bias": "model.layers.{}.mlp.experts.gate_up_proj_bias",
        "layers.{}.mlp.experts.up.bias": "model.layers.{}.mlp.experts.gate_up_proj_bias",
        "layers.{}.mlp.experts.down.bias": "model.layers.{}.mlp.experts.down_proj_bias",
    },
    interleaves_experts=True,
    config_keys=CONFIG_KEYS | WINDOW_CONFIG_KEYS,
    defaults={
        "context_length": 131072,
        "num_kv_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rope_theta": 150_000,
        "num_experts": 128,
        "experts_per_token": 4,
        "balance_weight": 1e-3,
    },
    default_rope={
        "rope_type": "yarn",
        "factor": 32,
        "beta_fast": 32,
        "beta_slow": 1,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    fixed_options={
        "attention_bias": (True,),
        "swiglu_limit": (_SWIGLU_LIMIT,),
        "swiglu_alpha": (_SWIGLU_ALPHA,),
    },
)
