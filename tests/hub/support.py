"""Random models built by transformers, so that nothing in them comes from the code under test."""

import copy

import jax
import numpy as np
import torch
import transformers

from tests.support import get_small_tokenizer

torch.set_num_threads(1)  # on such small models, more threads only add synchronization

TOKENS = np.random.default_rng(0).integers(0, 300, (2, 96))
SHAPE = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": SHAPE | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "mistral": SHAPE | {"sliding_window": 9},
    "qwen2": SHAPE
    | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen3": SHAPE | {"head_dim": 16},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 6, "n_positions": 160},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
SLIDING = "sliding_attention"
FULL = "full_attention"
WINDOWS = SHAPE | {"head_dim": 16, "sliding_window": 9, "layer_types": [SLIDING, FULL]}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.3],
    "long_factor": [1.5, 3.0, 7.0],
}
EXPERTS = SHAPE | {"num_experts_per_tok": 2}
DELTA = {"head_dim": 16, "layer_types": ["linear_attention", FULL], "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
# Like `FAMILIES`, but only tests/model/test_families.py runs all of these.
NEWER = {
    "gemma2": WINDOWS
    | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWS
    | {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING], "query_pre_attn_scalar": 16}
    | {
        "rope_theta": 900.0,
        "rope_local_base_freq": 70.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": SHAPE
    | {"sliding_window": 9, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 80}
    | {"rope_parameters": LONGROPE},
    "smollm3": SHAPE | {"num_hidden_layers": 4},
    "olmo2": SHAPE | {"rope_parameters": YARN | {"attention_factor": 1.3, "beta_fast": 4.0}},
    "olmo3": WINDOWS | {"rope_scaling": YARN},
    "granite": SHAPE
    | {
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
    },
    "ministral": WINDOWS | {"layer_types": [FULL, SLIDING]},
    "ministral3": SHAPE
    | {
        "head_dim": 16,
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
    },
    "mixtral": EXPERTS | {"num_local_experts": 4, "sliding_window": 9},
    "qwen3_moe": EXPERTS
    | {"num_experts": 6, "head_dim": 16, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "olmoe": EXPERTS | {"num_experts": 5, "num_experts_per_tok": 3},
    "gpt_oss": EXPERTS
    | WINDOWS
    | {"num_local_experts": 4, "hidden_size": 64, "intermediate_size": 32},
    "qwen3_5_text": SHAPE | DELTA,
    "qwen3_5_moe_text": EXPERTS
    | DELTA
    | {"num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 20},
}


def make_hf_model(directory, family="llama", spare_rows=0, dtype=torch.float32, **save_options):
    """Builds a random model with transformers, and saves it with a tokenizer.

    Args:
        directory: Where the model is saved.
        family: A key of `FAMILIES` or `NEWER`.
        spare_rows: The number of rows in the embedding matrix beyond the tokenizer's vocabulary.
        dtype: The dtype of the weights.
        **save_options: Passed to `save_pretrained`.

    Returns:
        The PyTorch model, in evaluation mode.
    """
    tokenizer = get_small_tokenizer()
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=tokenizer.vocab_size + spare_rows,
        bos_token_id=tokenizer.bos_id,
        eos_token_id=tokenizer.eos_id,
        pad_token_id=None,
        **copy.deepcopy((FAMILIES | NEWER)[family]),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        is_norm_scale = weight.ndim == 1 and name.endswith("weight")
        if is_norm_scale:
            weight.normal_(1, 0.3)
        else:
            weight.normal_(0, 0.15)
        if name.endswith("A_log"):
            weight -= 3  # otherwise the recurrent state would decay within one chunk
    model.save_pretrained(directory, **save_options)
    tokenizer.save(directory)
    return model


def compute_logits(spec, params, tokens):
    """Returns jaxllm's logits for `tokens`, [batch, seq], with one document per sequence."""
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)

    @jax.jit
    def run_forward(params):
        model = spec.build(params)
        return model.logits(model(tokens, np.ones_like(tokens), positions))

    return run_forward(params)
