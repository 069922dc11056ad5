"""Phi-3 and Phi-4: Mistral with fused projections, LongRoPE, and partial RoPE."""

from jaxllm.model.families.llama import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family

FAMILY = Family(
    supports_head_dim=False,
    architecture="Phi3ForCausalLM",
    modules=MODULES
    | {f"layers.{{}}.attention.{part}": "model.layers.{}.self_attn.qkv_proj" for part in "qkv"}
    | {f"layers.{{}}.mlp.{part}": "model.layers.{}.mlp.gate_up_proj" for part in ("gate", "up")},
    config_keys=CONFIG_KEYS
    | {
        "sliding_window": "sliding_window",
        "rope_share": "partial_rotary_factor",
        "rope_original_context": "original_max_position_embeddings",
    },
    defaults={"context_length": 4096, "rope_original_context": 4096},
    rope_types={"default": "default", "longrope": "longrope", "su": "longrope", "yarn": "longrope"},
    adopted_code=("configuration_phi3", "modeling_phi3"),
    gguf="PHI3",
)
