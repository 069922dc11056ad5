"""The LM head as the losses use it.

Each device computes the logits of its local tokens, and along `tensor` of its vocabulary shard.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxllm.kernels import fp8
from jaxllm.kernels.attention.blockwise_attention import MASKED_LOGIT, apply_softcap
from jaxllm.kernels.matmul import contract, materialize_array, sum_outer_products
from jaxllm.kernels.weight import Weight
from jaxllm.parallel.mesh import BATCH_AXES, TENSOR
from jaxllm.parallel.sharding import (
    get_auto_axes,
    get_mesh_axes,
    get_partition_spec,
    map_per_device,
)

Hidden = Float[Array, "*tokens hidden"]
HeadMatrix = Float[Array, "vocab hidden"]
Targets = Int[Array, "*tokens"]
PerToken = Float[Array, "*tokens"]
Logits = Float[Array, "tokens local_vocab"]


@dataclass(frozen=True)
class HeadShard:
    """One device's rows of the LM head.

    Attributes:
        matrix: the rows, [local_vocab, hidden_size].
        vocab_size: the number of rows over all shards, without padding.
        shard_count: the number of devices that split the vocabulary.
        softcap: bounds the logits, if set.
        fp8_layouts: in fp8 training, the quantized `matrix` and its transpose.
    """

    matrix: HeadMatrix
    vocab_size: int
    shard_count: int
    softcap: float | None = None
    fp8_layouts: tuple[fp8.Quantized, fp8.Quantized] | None = None

    @property
    def token_ids(self) -> Int[Array, " local_vocab"]:
        local_size = len(self.matrix)
        offset = local_size * jax.lax.axis_index(TENSOR) if self.shard_count > 1 else 0
        return jnp.arange(local_size) + offset

    def sum_over_shards(self, x: Array) -> Array:
        return jax.lax.psum(x, TENSOR) if self.shard_count > 1 else x

    def compute_logits(self, hidden: Hidden, in_float32: bool = False) -> Logits:
        """The logits have the dtype of `hidden`, unless `in_float32` is set and fp8 is off."""
        if self.fp8_layouts:
            logits = fp8.multiply_quantized(
                _quantize_hidden(hidden), self.fp8_layouts[0], (1, 1), hidden.dtype
            )
        elif in_float32:
            logits = jnp.einsum(
                "td,vd->tv", hidden, self.matrix, preferred_element_type=jnp.float32
            )
        else:
            logits = contract("td,vd->tv", hidden, self.matrix)
        if self.softcap:
            logits = apply_softcap(logits.astype(jnp.float32), self.softcap).astype(logits.dtype)
        return materialize_array(logits)

    def mask_padding(self, logits: Logits) -> Logits:
        """Returns float32 logits in which the vocabulary's padding has probability 0."""
        if self.vocab_size < len(self.matrix) * self.shard_count:
            logits = jnp.where(self.token_ids < self.vocab_size, logits, MASKED_LOGIT)
        return logits.astype(jnp.float32)

    def compute_logsumexp(self, logits: Logits) -> PerToken:
        """Reduces over the vocabulary of all shards."""
        logits = self.mask_padding(logits)
        if jax.default_backend() == "gpu":  # the maximum and the sum take one pass over the logits
            max_logit, sum_exp = jax.lax.reduce(
                (logits, jnp.ones_like(logits)), (MASKED_LOGIT, 0.0), _merge_softmax_stats, (1,)
            )
            local_logsumexp = max_logit + jnp.log(sum_exp)
        else:
            local_logsumexp = jax.nn.logsumexp(logits, axis=1)
        if self.shard_count == 1:
            return local_logsumexp
        return jax.nn.logsumexp(jax.lax.all_gather(local_logsumexp, TENSOR), axis=0)

    def gather_target_logits(self, logits: Logits, targets: Targets) -> PerToken:
        """Gathers before the cast to float32, so that no float32 copy of `logits` is written."""
        indices = (targets - self.token_ids[0])[:, None]
        local_logits = jnp.take_along_axis(
            logits, indices, axis=1, mode="fill", fill_value=0, wrap_negative_indices=False
        )
        return self.sum_over_shards(local_logits[:, 0].astype(jnp.float32))

    def compute_cross_entropy_gradients(
        self,
        hidden: Hidden,
        logits: Logits,
        logsumexp: PerToken,
        targets: Targets,
        weights: PerToken,
        temperature: float = 1,
    ) -> tuple[Hidden, HeadMatrix]:
        """Calls `backpropagate` for the loss `-log softmax(logits)[target]`."""
        probs = jnp.exp(self.mask_padding(logits) - logsumexp[:, None])
        d_logits = probs - (targets[:, None] == self.token_ids)
        return self.backpropagate(hidden, logits, d_logits, weights, temperature)

    def backpropagate(
        self,
        hidden: Hidden,
        logits: Logits,
        d_logits: Logits,
        weights: PerToken,
        temperature: float = 1,
    ) -> tuple[Hidden, HeadMatrix]:
        """Computes the gradients of a weighted sum of per-token losses.

        Args:
            hidden: [tokens, hidden_size].
            logits: after the softcap and the division by `temperature`, [tokens, local_vocab].
            d_logits: the gradient of each token's unweighted loss, [tokens, local_vocab].
            weights: [tokens].
            temperature: what `logits` have been divided by.

        Returns:
            The gradient of `hidden`, which still needs `sum_over_shards`, and that of `matrix`.
        """
        d_logits *= weights[:, None]
        if self.softcap:
            tanh = logits.astype(jnp.float32) * (temperature / self.softcap)
            d_logits *= jnp.maximum(1 - tanh**2, 0)
        if self.fp8_layouts:
            # No entry exceeds its token's weight, so the scale needs no amax history.
            fp8_d_logits = fp8.quantize(d_logits, jnp.abs(weights).max(), fp8.BACKWARD_DTYPE)
            fp8_hidden = _quantize_hidden(hidden)
            d_matrix = fp8.multiply_quantized(fp8_d_logits, fp8_hidden, (0, 0), jnp.float32)
            d_hidden = fp8.multiply_quantized(
                fp8_d_logits, self.fp8_layouts[1], (1, 1), hidden.dtype
            )
            return d_hidden, d_matrix
        d_logits = d_logits.astype(hidden.dtype)
        return contract("tv,vd->td", d_logits, self.matrix), sum_outer_products(d_logits, hidden)


def map_over_head_shards(
    kernel: Callable[..., tuple[Any, HeadMatrix | None]],
    lm_head: Weight,
    *token_arrays: Array,
    frozen_heads: Sequence[Weight] = (),
) -> tuple[Any, Any]:
    """Runs `kernel` on each device, with its `HeadShard` and its sequences.

    Args:
        kernel: `(head_shard, *frozen_head_shards, *token_arrays)` to a pytree of per-token arrays
            and the gradient of `head_shard.matrix`, or None.
        lm_head: [vocab_size, hidden_size].
        *token_arrays: each is sharded along its first dimension, the batch.
        frozen_heads: other models' LM heads. Each is truncated or padded to the rows of `lm_head`.

    Returns:
        The per-token arrays, and the gradient of the gathered `lm_head` or None.
    """
    matrix = lm_head.gather(lm_head.value)
    shard_count = get_auto_axes().get(TENSOR, 1)
    vocab_size = len(matrix) - lm_head.padding_rows
    padded_vocab_size = len(matrix) + -len(matrix) % shard_count
    batch_spec = get_partition_spec(["batch"], token_arrays[0].shape)
    batch_axes = tuple(axis for axis in BATCH_AXES if axis in get_mesh_axes(batch_spec))
    vocab_spec = get_partition_spec(["logit"], [shard_count])

    def pad_vocab(x: Array, axis: int = 0) -> Array:
        pad_widths = [(0, 0), (0, 0)]
        pad_widths[axis] = (0, padded_vocab_size - x.shape[axis])
        return jnp.pad(x, pad_widths)

    fp8_arrays = None
    fp8_specs = None
    if lm_head.fp8:
        fp8_values = lm_head.gather(lm_head.fp8.values)
        fp8_transposed = lm_head.gather(lm_head.fp8.transposed, transposed=True)
        fp8_arrays = (pad_vocab(fp8_values), pad_vocab(fp8_transposed, axis=1), lm_head.fp8.scale)
        fp8_specs = (vocab_spec, P(None, *vocab_spec), P())

    frozen_matrices = [head.gather(head.value)[:vocab_size] for head in frozen_heads]
    frozen_vocab_sizes = [len(x) for x in frozen_matrices]
    frozen_matrices = [pad_vocab(x) for x in frozen_matrices]

    def run_on_device(
        local_matrix: HeadMatrix,
        local_fp8_arrays: Any,
        local_frozen_matrices: list[HeadMatrix],
        *local_arrays: Array,
    ) -> tuple[Any, HeadMatrix | None]:
        fp8_layouts = None
        if local_fp8_arrays:
            values, transposed, scale = local_fp8_arrays
            fp8_layouts = (fp8.Quantized(values, scale), fp8.Quantized(transposed, scale))
        shard = HeadShard(local_matrix, vocab_size, shard_count, lm_head.softcap, fp8_layouts)
        frozen_shards = [
            HeadShard(x, frozen_vocab_sizes[index], shard_count, frozen_heads[index].softcap)
            for index, x in enumerate(local_frozen_matrices)
        ]
        results, d_matrix = kernel(shard, *frozen_shards, *local_arrays)
        return results, jax.lax.psum(d_matrix, batch_axes)

    in_specs = (vocab_spec, fp8_specs, vocab_spec, *(batch_spec for _ in token_arrays))
    run = map_per_device(run_on_device, in_specs, (batch_spec, vocab_spec))
    results, d_matrix = run(pad_vocab(matrix), fp8_arrays, frozen_matrices, *token_arrays)
    return results, None if d_matrix is None else d_matrix[: len(matrix)]


def _quantize_hidden(hidden: Hidden) -> fp8.Quantized:
    return fp8.quantize(hidden, jnp.abs(hidden).max(), fp8.FORWARD_DTYPE)


def _merge_softmax_stats(
    left: tuple[Array, Array], right: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Merges two pairs of a maximum and the sum of `exp(logit - maximum)`, with a single `exp`."""
    left_max, left_sum = left
    right_max, right_sum = right
    rescale = jnp.exp(-jnp.abs(left_max - right_max))
    is_left_larger = left_max > right_max
    max_logit = jnp.maximum(left_max, right_max)
    sum_of_larger = jnp.where(is_left_larger, left_sum, right_sum)
    sum_of_smaller = jnp.where(is_left_larger, right_sum, left_sum)
    return max_logit, sum_of_larger + rescale * sum_of_smaller
