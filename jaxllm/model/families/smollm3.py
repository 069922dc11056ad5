"""SmolLM3: Llama without RoPE on every fourth layer."""

from jaxllm.config import ModelConfig
from jaxllm.model.families.llama import CONFIG_KEYS, MODULES
from jaxllm.model.family import Family
from jaxllm.model.feed_forward.mlp import MLPSpec
from jaxllm.model.layer_spec import LayerSpec
from jaxllm.model.mixers.attention import AttentionSpec

_NO_ROPE_INTERVAL = 4


def _get_layer(config: ModelConfig, layer_index: int) -> LayerSpec:
    rotates = (layer_index + 1) % _NO_ROPE_INTERVAL != 0
    return LayerSpec(AttentionSpec(rotates=rotates), MLPSpec())


FAMILY = Family(
    get_layer=_get_layer,
    architecture="SmolLM3ForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS,
    defaults={
        "context_length": 32768,
        "norm_eps": 1e-6,
        "num_kv_heads": 4,
        "tie_embeddings": True,
        "rope_theta": 2e6,
    },
    fixed_options={"no_rope_layer_interval": (_NO_ROPE_INTERVAL,)},
    gguf="SMOLLM3",
    gguf_interleaves=True,
)
