"""GPT-2: LayerNorm, learned position embeddings, biases, and an MLP without a gate."""

import jax

from jaxllm.model.family import Family
from jaxllm.model.feed_forward.mlp import MLPSpec
from jaxllm.model.layer_spec import LayerSpec
from jaxllm.model.mixers.attention import AttentionSpec

FAMILY = Family(
    norm="layer",
    activation=jax.nn.gelu,
    gated=False,
    biased=("q", "k", "v", "out", "up", "down"),
    learns_positions=True,
    get_layer=lambda config, layer_index: LayerSpec(AttentionSpec(rotates=False), MLPSpec()),
    supports_grouped_heads=False,
    supports_head_dim=False,
    supports_indivisible_hidden_size=False,
    architecture="GPT2LMHeadModel",
    modules={
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "layers.{}.attention_norm": "transformer.h.{}.ln_1",
        "layers.{}.attention.q": "transformer.h.{}.attn.c_attn",
        "layers.{}.attention.k": "transformer.h.{}.attn.c_attn",
        "layers.{}.attention.v": "transformer.h.{}.attn.c_attn",
        "layers.{}.attention.out": "transformer.h.{}.attn.c_proj",
        "layers.{}.mlp_norm": "transformer.h.{}.ln_2",
        "layers.{}.mlp.up": "transformer.h.{}.mlp.c_fc",
        "layers.{}.mlp.down": "transformer.h.{}.mlp.c_proj",
        "norm": "transformer.ln_f",
        "head": "lm_head",
        "score": "score",
    },
    transposed=False,
    config_keys={
        "vocab_size": "vocab_size",
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_layers": "n_layer",
        "num_heads": "n_head",
        "context_length": "n_positions",
        "norm_eps": "layer_norm_epsilon",
        "tie_embeddings": "tie_word_embeddings",
        "dropout": "resid_pdrop",
    },
    defaults={"context_length": 1024, "norm_eps": 1e-5, "tie_embeddings": True, "dropout": 0.1},
    fixed_options={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    get_extra_config=lambda config: {
        "activation_function": "gelu_new",
        "embd_pdrop": config.dropout,
        "attn_pdrop": 0.0,
    },
    gguf="GPT2",
)
