"""The one decoder: embeddings, the layers that its family specifies, and the heads."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxllm.config import ModelConfig
from jaxllm.config.lora import LoraConfig
from jaxllm.errors import UserError
from jaxllm.kernels.attention.blockwise_attention import apply_softcap
from jaxllm.kernels.matmul import materialize_array
from jaxllm.kernels.weight import Weight, to_array, to_weight
from jaxllm.model.block import Block
from jaxllm.model.execution import Execution
from jaxllm.model.families import count_learned_positions, get_family
from jaxllm.model.layer_loop import Caches, LayerLoop
from jaxllm.model.layer_spec import AttentionFunction, LayerInputs, LayerSpec, RoutingSums
from jaxllm.model.layers import (
    INIT_STD,
    Hidden,
    TokenIds,
    apply_dropout,
    build_norm,
    declare_param,
    look_up_embeddings,
    read_param,
    scale_in_float32,
)
from jaxllm.model.lora import add_adapters, list_adapters
from jaxllm.model.mixers.attention import make_document_attention
from jaxllm.model.rope import compute_rotation
from jaxllm.model.stacking import get_stack_name, plan_layer_groups
from jaxllm.parallel import context
from jaxllm.parallel.sharding import gather_sequence, shard_sequence

Segments = Int[Array, "batch seq"]
Positions = Int[Array, "batch seq"]


class DecoderOutput(NamedTuple):
    hidden: Hidden
    caches: Caches
    routing: RoutingSums | None  # with a leading axis over the layers that have a router


class Decoder(nnx.Module):
    # Called with the router statistics of each call, so that no loss function has to return them.
    on_routing: Callable[[RoutingSums], None] | None = None

    def __init__(
        self,
        config: ModelConfig,
        execution: Execution,
        lora: LoraConfig,
        has_value_head: bool = False,
    ) -> None:
        assert config.vocab_size, "the tokenizer determines vocab_size"
        family = get_family(config)
        family.validate_config(config)
        self.config = config
        self.execution = execution
        hidden_size = config.hidden_size

        # The attributes' names are stored in checkpoints. `positions` is the position embedding,
        # `head` the LM head, `score` the classification head, and `value` PPO's value head.
        vocab_sizes = {"vocab": config.vocab_size, "width": hidden_size}
        self.embedding = declare_param("embedding", std=INIT_STD, **vocab_sizes)
        position_count = count_learned_positions(config)
        self.positions = (
            declare_param("embedding", std=INIT_STD / 2, position=position_count, width=hidden_size)
            if position_count
            else None
        )
        build_inputs = family.build_per_layer_inputs
        self.per_layer_inputs = build_inputs(config, family) if build_inputs else None
        self._declare_layers(lora)
        self.norm = build_norm(config, family)

        has_lm_head = not config.tie_embeddings and not config.labels
        self.head = declare_param("head", std=INIT_STD, **vocab_sizes) if has_lm_head else None
        # Zeros make all classes equally probable, however large pretrained hidden states are.
        self.score = (
            declare_param("head", label=len(config.labels), width=hidden_size)
            if config.labels
            else None
        )
        self.value = declare_param("head", width=hidden_size) if has_value_head else None

    def _declare_layers(self, lora: LoraConfig) -> None:
        """Sets `layers` to the unrolled blocks, or one attribute for each scanned stack."""
        family = get_family(self.config)
        layers = self._layer_specs
        stacks = self._list_stacks()
        blocks = [Block(self.config, family, layers[indices.start]) for indices in stacks]
        if lora.rank:
            for block in blocks:
                add_adapters(block, lora)
            if not any(list_adapters(block) for block in blocks):
                targets = " or ".join(lora.targets)
                raise UserError(f"This model has no matrix named {targets}. Change lora.targets.")
        if self.execution.scan:
            for indices, block in zip(stacks, blocks, strict=True):
                setattr(self, get_stack_name(indices), _add_layer_axis(block, len(indices)))
        else:
            self.layers = nnx.List(blocks)

    @property
    def _layer_specs(self) -> tuple[LayerSpec, ...]:
        return get_family(self.config).get_layer_specs(self.config)

    def _list_stacks(self) -> list[range]:
        groups = plan_layer_groups(self._layer_specs, self.execution.scan)
        return [indices for group in groups for indices in group.stacks]

    def _get_block(self, indices: range) -> Block:
        if self.execution.scan:
            return getattr(self, get_stack_name(indices))
        return self.layers[indices.start]

    def __call__(
        self,
        tokens: TokenIds,
        segments: Segments,
        positions: Positions,
        key: PRNGKeyArray | None = None,
    ) -> Hidden:
        """Computes the final hidden states of packed sequences.

        Args:
            tokens: The token ids, `[batch, seq]`.
            segments: Each token's document within its sequence, `[batch, seq]`. Padding is 0.
            positions: Each token's position in its document, `[batch, seq]`.
            key: The dropout key, or None for no dropout.

        Returns:
            The hidden states, `[batch, seq, hidden]`. Objectives multiply them by `output_matrix`
            in chunks of tokens.

        Raises:
            UserError: If the sequences are longer than the learned position embeddings.
        """
        seq_len = tokens.shape[1]
        position_count = count_learned_positions(self.config)
        if 0 < position_count < seq_len:
            raise UserError(
                f"Sequences of {seq_len} tokens exceed the {position_count} positions that this "
                "model learns. Raise model.context_length or lower data.seq_len."
            )
        output = self.forward(
            context.get_local_shard(tokens),
            context.get_local_shard(positions),
            context.get_local_shard(_compute_document_lengths(segments, positions)),
            context.get_local_shard(segments != 0),
            make_document_attention(self.execution.attention, segments),
            key=context.get_local_key(key),
        )
        if self.on_routing and output.routing:
            self.on_routing(context.sum_over_shards(output.routing))
        return context.gather_shards(output.hidden, seq_len)

    def create_caches(self, batch_size: int, cache_length: int) -> Caches:
        layers = self._layer_specs
        return {
            indices.start: layers[indices.start].create_cache(
                self.config, len(indices), batch_size, cache_length, self.execution.dtype
            )
            for indices in self._list_stacks()
        }

    def forward(
        self,
        tokens: TokenIds,
        positions: Positions,
        document_lengths: Int[Array, "batch #seq"],
        non_padding_mask: Bool[Array, "batch seq"],
        attend: AttentionFunction,
        caches: Caches | None = None,
        key: PRNGKeyArray | None = None,
    ) -> DecoderOutput:
        """Runs the embeddings, the layers and the final norm, in training, scoring or sampling.

        Args:
            tokens: The token ids, `[batch, seq]`.
            positions: Each token's position in its document, `[batch, seq]`.
            document_lengths: The length of each token's document, which LongRoPE depends on.
            non_padding_mask: False for padding, `[batch, seq]`.
            attend: Attention within documents, or over the cache.
            caches: The caches from `create_caches` or from the previous call, in sampling.
            key: The dropout key, or None for no dropout.

        Returns:
            The final hidden states, the new caches and the routers' statistics.
        """
        config = self.config
        layers = self._layer_specs
        x = self._embed_tokens(tokens, positions)
        per_layer_inputs = None
        if self.per_layer_inputs is not None:
            per_layer_inputs = self.per_layer_inputs(tokens, x)
        x = apply_dropout(x, config.dropout, key, mask_index=len(layers))

        rotations = {
            rope: compute_rotation(config, positions, document_lengths, rope)
            for rope in dict.fromkeys(layer.mixer.rope for layer in layers)
            if rope is not None
        }
        inputs = LayerInputs(
            attend, positions, non_padding_mask, self.execution.grouped_matmul, rotations
        )
        loop = LayerLoop(layers, self.execution, inputs, key)
        x, caches, routing = loop.run(self._get_block, x, caches or {}, per_layer_inputs)
        x = scale_in_float32(self.norm(shard_sequence(x)), 1 / config.logits_divisor)
        return DecoderOutput(gather_sequence(x), caches, routing)

    def _embed_tokens(self, tokens: TokenIds, positions: Positions) -> Hidden:
        x = look_up_embeddings(self.embedding, tokens)
        if self.positions is not None:
            x += look_up_embeddings(self.positions, positions)
        multiplier = self.config.embedding_multiplier
        if get_family(self.config).scales_embeddings:
            multiplier = self.config.hidden_size**0.5
        x = scale_in_float32(x, multiplier)
        return materialize_array(x.astype(self.execution.dtype))

    def class_scores(
        self,
        tokens: TokenIds,
        segments: Segments,
        positions: Positions,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch label"]:
        """Computes a classifier's logits from the last token of sequences of one document each."""
        assert self.score is not None
        last_indices = jnp.maximum(jnp.count_nonzero(segments, axis=1) - 1, 0)
        hidden = self(tokens, segments, positions, key)
        last_hidden = jnp.take_along_axis(hidden, last_indices[:, None, None], axis=1)[:, 0]
        matrix = read_param(self.score).astype(hidden.dtype)
        return jnp.matmul(last_hidden, matrix.T, preferred_element_type=jnp.float32)

    def predict_values(self, hidden: Hidden) -> Float[Array, "batch seq"]:
        """Applies PPO's value head, which estimates the return from each position."""
        assert self.value is not None
        return (hidden.astype(jnp.float32) * read_param(self.value)).sum(-1)

    @property
    def output_matrix(self) -> Float[Array, "vocab hidden"] | Weight:
        """The LM head or the tied embedding matrix, with the logits' softcap if there is one."""
        if self.config.labels:
            raise UserError(
                "This model is a classifier, and predicts no text. Use `jaxllm predict`."
            )
        param = self.embedding if self.head is None else self.head
        matrix = param.get_value()
        if not self.config.logit_cap:
            return matrix
        weight = to_weight(matrix, self.execution.dtype)
        return dataclasses.replace(weight, softcap=self.config.logit_cap)

    def logits(self, hidden: Hidden) -> Float[Array, "batch seq vocab"]:
        """Computes the float32 logits of all `hidden` states at once."""
        matrix = to_array(self.output_matrix)[: self.config.vocab_size].astype(hidden.dtype)
        logits = jnp.einsum("...d,vd->...v", hidden, matrix, preferred_element_type=jnp.float32)
        return apply_softcap(logits, self.config.logit_cap)


def _add_layer_axis(block: Block, layer_count: int) -> Block:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((layer_count, *x.shape), x.dtype), block)


def _compute_document_lengths(segments: Segments, positions: Positions) -> Int[Array, "batch seq"]:
    seq_len = segments.shape[1]
    is_last_token = jnp.diff(segments, append=-1) != 0
    boundary_indices = jnp.where(is_last_token, jnp.arange(seq_len), seq_len)
    last_indices = jax.lax.cummin(boundary_indices, 1, reverse=True)
    return jnp.take_along_axis(jnp.asarray(positions), last_indices, 1) + 1
