"""Qwen3.5: Gated DeltaNet on three layers in four, and gated attention with partial RoPE."""

from jaxllm.config.model import LayerType
from jaxllm.model.families.llama import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family
from jaxllm.model.layer_patterns import repeat_layer_types
from jaxllm.model.mixers.delta_net import DeltaNetSpec

LAYER_TYPES: tuple[LayerType, ...] = ("linear", "linear", "linear", "full")
_DELTA_NET_MODULES = {
    "qkv": "in_proj_qkv",
    "convolution": "conv1d.weight",
    "write": "in_proj_b.weight",
    "step": "in_proj_a.weight",
    "step_bias": "dt_bias",
    "log_speed": "A_log",
    "norm": "norm",
    "gate": "in_proj_z",
    "out": "out_proj",
}

FAMILY = Family(
    norm="rms+1",
    qk_norm="head",
    gates_attention=True,
    get_layer=repeat_layer_types(*LAYER_TYPES, linear_mixer=DeltaNetSpec()),
    architecture="Qwen3_5ForCausalLM",
    modules=MODULES
    | {
        f"layers.{{}}.delta.{name}": f"model.layers.{{}}.linear_attn.{hf_name}"
        for name, hf_name in _DELTA_NET_MODULES.items()
    },
    config_keys=CONFIG_KEYS
    | {
        "layer_types": "layer_types",
        "rope_share": "partial_rotary_factor",
        "linear_key_heads": "linear_num_key_heads",
        "linear_value_heads": "linear_num_value_heads",
        "linear_key_size": "linear_key_head_dim",
        "linear_value_size": "linear_value_head_dim",
        "linear_taps": "linear_conv_kernel_dim",
    },
    defaults={
        "context_length": 32768,
        "norm_eps": 1e-6,
        "num_kv_heads": 4,
        "head_dim": 256,
        "rope_share": 0.25,
        "linear_key_heads": 16,
        "linear_value_heads": 32,
        "linear_key_size": 128,
        "linear_value_size": 128,
    },
    multimodal_parents=("qwen3_5",),
    loads_without_parent=True,
)
