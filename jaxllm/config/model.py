"""The settings of the decoder's architecture."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from jaxllm.config.section import Count, FractionBelowOne, NonNegative, Positive, Section

LayerType = Literal["full", "sliding", "linear"]


class ModelConfig(Section):
    # The architecture, by its `model_type` in transformers.
    family: str = "llama"
    # The vocabulary size; the tokenizer's if unset. A larger value pads the embedding matrices.
    vocab_size: Count | None = None
    # The size of the residual stream.
    hidden_size: Count = 256
    # The intermediate size of the MLP, or of one expert. If unset, it is 4 x `hidden_size`, divided
    # among the active experts.
    intermediate_size: Count | None = None
    # The number of decoder layers.
    num_layers: Count = 6
    # The number of query heads.
    num_heads: Count = 8
    # The number of key-value heads; `num_heads` if unset. Fewer gives grouped-query attention.
    num_kv_heads: Count | None = None
    # The size of an attention head; `hidden_size / num_heads` if unset.
    head_dim: Count | None = None
    # The context length for sampling and exports, if it is longer than `data.seq_len`.
    context_length: Count | None = None
    # The number of tokens that each token attends to, including itself.
    sliding_window: Count | None = None
    # The attention type of each layer, repeated over the layers; the family's pattern if unset.
    layer_types: Annotated[tuple[LayerType, ...], Field(min_length=1)] | None = None
    # The base of the RoPE frequencies.
    rope_theta: Positive = 10_000.0
    # The RoPE scaling method, which extends the context.
    rope_scaling: Literal["linear", "llama3", "yarn", "longrope"] | None = None
    # The factor by which `rope_scaling` extends the context.
    rope_factor: Positive = 1.0
    # The context length before scaling (`original_max_position_embeddings`).
    rope_original_context: Count = 8192
    # `llama3` fully scales the frequencies that complete fewer cycles than this in the original
    # context.
    rope_low_freq_factor: Positive = 1.0
    # `llama3` does not scale the frequencies that complete more cycles than this in the original
    # context.
    rope_high_freq_factor: Positive = 4.0
    # The counterpart of `rope_low_freq_factor` for `yarn`; 1 if unset.
    rope_beta_slow: Positive | None = None
    # The counterpart of `rope_high_freq_factor` for `yarn`; 32 if unset.
    rope_beta_fast: Positive | None = None
    # Whether `yarn` rounds its correction range to integer dimensions; true if unset.
    rope_truncate: bool | None = None
    # `longrope`'s factor for each frequency, in documents within the original context.
    rope_short_factor: tuple[Positive, ...] | None = None
    # `longrope`'s factor for each frequency, in documents longer than the original context.
    rope_long_factor: tuple[Positive, ...] | None = None
    # Multiplies queries and keys. If unset, `yarn` and `longrope` derive it.
    rope_attention_factor: Positive | None = None
    # The RoPE base in sliding-window layers; `rope_theta` if unset.
    rope_local_theta: Positive | None = None
    # The fraction of each head's dimensions that RoPE rotates (`partial_rotary_factor`).
    rope_share: Annotated[float, Field(gt=0, le=1)] | None = None
    # Scales queries by 1 + this x log(1 + floor(position / `rope_original_context`)).
    rope_query_growth: NonNegative | None = None
    # Attention scores are divided by its square root (`query_pre_attn_scalar`); the head size if
    # unset.
    query_scalar: Count | None = None
    # Multiplies attention scores, instead of the division that `query_scalar` sets.
    attention_multiplier: Positive | None = None
    # Multiplies the embeddings.
    embedding_multiplier: Positive = 1.0
    # Multiplies the outputs of attention and the MLP before the residual addition.
    residual_multiplier: Positive = 1.0
    # Divides the logits.
    logits_divisor: Positive = 1.0
    # Soft-caps an attention score x to `cap * tanh(x / cap)` (`attention_softcap`).
    attention_cap: Positive | None = None
    # Soft-caps a logit x to `cap * tanh(x / cap)` (`logit_softcap`).
    logit_cap: Positive | None = None
    # The number of experts in each MoE layer.
    num_experts: Count | None = None
    # The number of experts that each token is routed to (top-k); 2 if unset.
    experts_per_token: Count | None = None
    # Normalizes a token's routing weights to sum to 1 (`norm_topk_prob`).
    normalize_experts: bool = True
    # The intermediate size of the shared expert; that of the routed experts if unset.
    shared_expert_size: Count | None = None
    # The coefficient of the load-balancing loss (`router_aux_loss_coef`).
    balance_weight: NonNegative = 0.01
    # The number of key heads in Gated DeltaNet; `num_kv_heads` if unset.
    linear_key_heads: Count | None = None
    # The number of value heads in Gated DeltaNet; `num_heads` if unset.
    linear_value_heads: Count | None = None
    # The size of a key head in Gated DeltaNet; the attention head size if unset.
    linear_key_size: Count | None = None
    # The size of a value head in Gated DeltaNet; the attention head size if unset.
    linear_value_size: Count | None = None
    # The kernel size of Gated DeltaNet's convolution (`linear_conv_kernel_size`).
    linear_taps: Count = 4
    # The dropout rate on the embeddings and on the outputs of attention and the MLP.
    dropout: FractionBelowOne = 0.0
    # The epsilon of the normalization layers.
    norm_eps: Positive = 1e-5
    # Ties the LM head to the embedding matrix.
    tie_embeddings: bool = False
    # A classifier's class labels, in order; those in `data.train` if unset.
    labels: tuple[str, ...] | None = None

    @property
    def mlp_size(self) -> int:
        return self.intermediate_size or 4 * self.hidden_size // self.active_experts

    @property
    def active_experts(self) -> int:
        return self.experts_per_token or min(self.num_experts or 1, 2)

    @property
    def linear_heads(self) -> tuple[int, int]:
        """The numbers of key heads and of value heads in Gated DeltaNet."""
        return self.linear_key_heads or self.kv_heads, self.linear_value_heads or self.num_heads

    @property
    def linear_sizes(self) -> tuple[int, int]:
        """The sizes of a key head and of a value head in Gated DeltaNet."""
        return self.linear_key_size or self.head_size, self.linear_value_size or self.head_size

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_heads

    @property
    def rotary_dim(self) -> int:
        return int(self.head_size * (self.rope_share or 1))

    @property
    def score_scale(self) -> float:
        return self.attention_multiplier or (self.query_scalar or self.head_size) ** -0.5

    @model_validator(mode="after")
    def _validate_architecture(self) -> Self:
        if self.hidden_size % self.num_heads and self.head_dim is None:
            raise ValueError(
                f"model.hidden_size ({self.hidden_size}) must be a multiple of "
                f"model.num_heads ({self.num_heads})."
            )
        if self.num_heads % self.kv_heads:
            raise ValueError(
                f"model.num_heads ({self.num_heads}) must be a multiple of "
                f"model.num_kv_heads ({self.kv_heads})."
            )
        if self.active_experts > (self.num_experts or 1):
            raise ValueError(
                f"model.experts_per_token needs model.num_experts of {self.active_experts} or more."
            )
        key_head_count, value_head_count = self.linear_heads
        if value_head_count % key_head_count:
            raise ValueError(
                "model.linear_value_heads must be a multiple of model.linear_key_heads, "
                f"but they are {value_head_count} and {key_head_count}."
            )
        if self.labels is not None and (
            not self.labels or len(set(self.labels)) < len(self.labels)
        ):
            raise ValueError("model.labels must name each class once.")
        return self

    @model_validator(mode="after")
    def _validate_rope(self) -> Self:
        if self.rope_factor != 1 and not self.rope_scaling:
            raise ValueError(
                "model.rope_factor needs model.rope_scaling, "
                "which is linear, llama3, yarn or longrope."
            )
        factor_counts = {len(self.rope_short_factor or ()), len(self.rope_long_factor or ())}
        frequency_count = self.rotary_dim // 2
        if self.rope_scaling == "longrope" and factor_counts != {frequency_count}:
            raise ValueError(
                f"longrope needs {frequency_count} numbers in model.rope_short_factor and "
                "model.rope_long_factor."
            )
        if self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise ValueError(
                f"model.rope_high_freq_factor ({self.rope_high_freq_factor}) must be above "
                f"model.rope_low_freq_factor ({self.rope_low_freq_factor})."
            )
        return self
