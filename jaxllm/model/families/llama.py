"""Llama, whose module names and config keys most other families share."""

from jaxllm.model.family import Family

MODULES = {
    "embedding": "model.embed_tokens",
    "layers.{}.attention_norm": "model.layers.{}.input_layernorm",
    "layers.{}.attention.q": "model.layers.{}.self_attn.q_proj",
    "layers.{}.attention.k": "model.layers.{}.self_attn.k_proj",
    "layers.{}.attention.v": "model.layers.{}.self_attn.v_proj",
    "layers.{}.attention.out": "model.layers.{}.self_attn.o_proj",
    "layers.{}.attention.q_norm": "model.layers.{}.self_attn.q_norm",
    "layers.{}.attention.k_norm": "model.layers.{}.self_attn.k_norm",
    "layers.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
    "layers.{}.mlp.gate": "model.layers.{}.mlp.gate_proj",
    "layers.{}.mlp.up": "model.layers.{}.mlp.up_proj",
    "layers.{}.mlp.down": "model.layers.{}.mlp.down_proj",
    "norm": "model.norm",
    "head": "lm_head",
    "score": "score",
}
OUTPUT_NORM_MODULES = {
    "layers.{}.attention_output_norm": "model.layers.{}.post_attention_layernorm",
    "layers.{}.mlp_output_norm": "model.layers.{}.post_feedforward_layernorm",
}
CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
WINDOW_CONFIG_KEYS = {"sliding_window": "sliding_window", "layer_types": "layer_types"}

FAMILY = Family(
    supports_indivisible_hidden_size=False,
    architecture="LlamaForCausalLM",
    modules=MODULES,
    config_keys=CONFIG_KEYS,
    defaults={"context_length": 2048, "norm_eps": 1e-6},
    gguf="LLAMA",
    gguf_interleaves=True,
)
