"""Causal attention within documents: the reference implementation and the candidate kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from jaxllm.kernels.attention import blockwise_attention, cudnn
from jaxllm.kernels.attention.blockwise_attention import Sinks, apply_softcap
from jaxllm.kernels.attention.cudnn import Heads, Segments
from jaxllm.kernels.matmul import multiply_batched
from jaxllm.parallel import context
from jaxllm.parallel.accelerators import Accelerator
from jaxllm.parallel.sharding import get_partition_spec, map_per_device

Kind = Literal["reference", "blocked", "cudnn-masked", "cudnn-packed", "mosaic", "splash"]

_MAX_PACKED_SEGMENTS = 32  # with more, the masked kernel is as fast
_MAX_PACKED_SCRATCH_BYTES = 6 << 30
_MAX_MASKED_SEQ_LEN = 1 << 16  # its mask alone takes 8 GiB
_MIN_MOSAIC_FIRST_SEQ_LEN = 4096  # from here, skipping blocks likely beats reading a square mask
_MAX_REFERENCE_SCORE_BYTES = 4 << 30  # of one sequence, on an accelerator
_LARGE_BLOCK_TPUS = ("TPU v6 lite", "TPU7x")  # MaxText's recipes use Splash blocks of 2,048 there


class AttentionShape(NamedTuple):
    """What one device attends over in one call."""

    batch_size: int
    seq_len: int
    head_count: int
    kv_head_count: int
    head_size: int
    window: int | None = None
    segment_count: int = 1  # in a sequence; few sequences have more
    softcap: float | None = None
    has_sinks: bool = False

    @property
    def score_bytes(self) -> int:
        return 4 * self.batch_size * self.head_count * self.seq_len**2


def make_causal_mask(
    query_positions: Array, key_positions: Array, window: int | None
) -> Bool[Array, "..."]:
    """With a `window`, a query attends to that many keys, including the one at its position."""
    mask = key_positions <= query_positions
    if window:
        mask &= query_positions - key_positions < window
    return mask


def attend_dense(
    q: Heads,
    keys: Float[Array, "batch kv_heads head_size keys"],
    values: Float[Array, "batch kv_heads keys head_size"],
    mask: Bool[Array, "batch seq keys"],
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Heads:
    """Computes attention from the full matrix of scores."""
    batch_size, seq_len, head_count, head_size = q.shape
    kv_head_count = keys.shape[1]
    # The queries of one KV head form one matrix: batched matmuls are three times faster on a CPU.
    grouped_q = q.swapaxes(1, 2).reshape(batch_size, kv_head_count, -1, head_size)
    scores = multiply_batched(grouped_q, keys) * head_size**-0.5
    grouped_mask = jnp.tile(mask, (1, head_count // kv_head_count, 1))[:, None]
    scores = jnp.where(grouped_mask, apply_softcap(scores, softcap), -jnp.inf)
    probs = jax.nn.softmax(scores)
    if sinks is not None:
        sink_logits = sinks.repeat(seq_len).reshape(kv_head_count, -1)
        probs *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1) - sink_logits)[..., None]
    output = multiply_batched(probs.astype(values.dtype), values).astype(values.dtype)
    return output.reshape(batch_size, head_count, seq_len, head_size).swapaxes(1, 2)


def attend_reference(
    q: Heads,
    k: Heads,
    v: Heads,
    segment_mask: Bool[Array, "batch seq seq"],
    window: int | None,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Heads:
    """The reference implementation. It takes the arguments of `AttentionKernel.__call__`.

    Args:
        segment_mask: replaces `segments`. It is true where a query may attend to a key, before the
            causal mask is applied, [batch, queries, keys].
    """
    positions = jnp.arange(q.shape[1])
    mask = segment_mask & make_causal_mask(positions[:, None], positions, window)
    return attend_dense(q, k.transpose(0, 2, 3, 1), v.swapaxes(1, 2), mask, softcap, sinks)


@dataclass(frozen=True)
class AttentionKernel:
    """A training attention kernel. All kinds compute the same values, up to rounding.

    Attributes:
        kind: the implementation.
        max_segments: for cudnn-packed, the most segments that a sequence may have; otherwise 0.
        fallback_kernel: the kind for batches in which a sequence exceeds `max_segments`.
        block_size: for splash, the size of a block of queries and of keys.
    """

    kind: Kind = "reference"
    max_segments: int = 0
    fallback_kernel: Kind = "cudnn-masked"
    block_size: int = 512

    def __call__(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        segments: Segments,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Sinks = None,
    ) -> Heads:
        """Computes causal attention within each segment.

        Args:
            q: [batch, seq, heads, head_size].
            k: [batch, seq, kv_heads, head_size].
            v: [batch, seq, kv_heads, head_size].
            segments: segment ids, [batch, seq]. Unlike `q`, `k` and `v`, they are not sharded
                along `mesh.context`.
            window: the number of keys that a query attends to, if limited.
            softcap: bounds the scores, if set.
            sinks: each head's sink logit, [heads].

        Returns:
            An array with the shape and dtype of `q`.
        """
        if not window or window >= segments.shape[1]:
            window = None
        attend = partial(self._attend, window, softcap)
        shard_count = context.count_context_shards()
        if self.kind == "reference" and shard_count == 1:
            return attend(q, k, v, segments, sinks)
        qkv_spec = get_partition_spec(("batch", None, "heads"), k.shape)
        in_specs = (qkv_spec, qkv_spec, qkv_spec, P(qkv_spec[0]), P(qkv_spec[2]))
        attend_on_device = partial(context.attend_with_sharded_heads, attend, shard_count)
        return map_per_device(attend_on_device, in_specs, qkv_spec)(q, k, v, segments, sinks)

    def _attend(
        self,
        window: int | None,
        softcap: float | None,
        q: Heads,
        k: Heads,
        v: Heads,
        segments: Segments,
        sinks: Sinks,
    ) -> Heads:
        if self.kind == "reference":
            segment_mask = segments[:, :, None] == segments[:, None]
            output = attend_reference(q, k, v, segment_mask, window, softcap, sinks)
            return checkpoint_name(output, "attended")
        # cuDNN takes neither option, and is no candidate for a model that has one.
        options: dict[str, Any] = {}
        if softcap is not None:
            options["softcap"] = softcap
        if sinks is not None:
            options["sinks"] = sinks
        return self._load_implementation()(q, k, v, segments, window, **options)

    def _load_implementation(self) -> Callable[..., Heads]:
        """The Pallas kernels are imported on first use, because that is slow."""
        match self.kind:
            case "blocked":
                return blockwise_attention.attend
            case "splash":
                splash = import_module("jaxllm.kernels.attention.splash")
                return partial(splash.attend, block_size=self.block_size)
            case "mosaic":
                return import_module("jaxllm.kernels.attention.mosaic").attend
            case "cudnn-packed":
                return partial(cudnn.attend_packed, max_segments=self.max_segments)
            case _:
                return cudnn.attend_masked

    def __str__(self) -> str:
        if not self.max_segments:
            return self.kind
        return (
            f"{self.kind} ({self.fallback_kernel} for sequences of over "
            f"{self.max_segments} documents)"
        )

    @property
    def is_reference(self) -> bool:
        """Whether it is written in JAX alone, so that no driver or library can make it wrong."""
        return self.kind in ("reference", "blocked")

    def select_for_segments(self, max_segment_count: int) -> Self:
        """Returns the kernel for a batch whose sequences have up to that many segments."""
        if 0 < self.max_segments < max_segment_count:
            return type(self)(self.fallback_kernel)
        return self

    def estimate_scratch_bytes(self, shape: AttentionShape) -> int:
        """Returns the size of cuDNN's workspace, by a formula that was measured on an H100."""
        if not self.kind.startswith("cudnn"):
            return 0
        query_size = shape.batch_size * shape.seq_len * shape.head_count * shape.head_size
        return 8 * query_size * max(self.max_segments, 1)


def list_attention_kernels(
    accelerator: Accelerator, dtype: Any, shape: AttentionShape
) -> list[AttentionKernel]:
    """Lists the kernels that support `shape` in `dtype` on `accelerator`.

    Returns:
        The candidates, the likely fastest first. The last is the fallback, which runs everywhere.
    """
    fallback = _get_fallback_kernel(accelerator, shape)
    if dtype != jnp.bfloat16:
        return [fallback]
    if accelerator.platform == "tpu":
        kernels = [AttentionKernel("splash"), fallback]
        if accelerator.kind in _LARGE_BLOCK_TPUS and shape.seq_len % 1024 == 0:
            kernels.insert(0, AttentionKernel("splash", block_size=2048))
        return kernels

    modifies_scores = shape.softcap or shape.has_sinks  # JAX passes neither on to cuDNN
    has_cudnn = cudnn.is_supported(accelerator, dtype, shape.head_size) and not modifies_scores
    kernels = []
    if has_cudnn and shape.seq_len <= _MAX_MASKED_SEQ_LEN:
        kernels.append(AttentionKernel("cudnn-masked"))
    if _is_mosaic_supported(accelerator, shape):
        index = 0 if shape.seq_len >= _MIN_MOSAIC_FIRST_SEQ_LEN else len(kernels)
        kernels.insert(index, AttentionKernel("mosaic"))
    kernels.append(fallback)
    packed = AttentionKernel("cudnn-packed", shape.segment_count, fallback_kernel=kernels[0].kind)
    packed_fits = (
        shape.segment_count <= _MAX_PACKED_SEGMENTS
        and packed.estimate_scratch_bytes(shape) <= _MAX_PACKED_SCRATCH_BYTES
    )
    if has_cudnn and accelerator.capability >= 9 and packed_fits:
        kernels.insert(0, packed)
    return kernels


def _get_fallback_kernel(accelerator: Accelerator, shape: AttentionShape) -> AttentionKernel:
    if accelerator.platform == "cpu":
        is_long = shape.seq_len >= 2 * blockwise_attention.BLOCK_SIZE
    else:
        is_long = shape._replace(batch_size=1).score_bytes > _MAX_REFERENCE_SCORE_BYTES
    return AttentionKernel("blocked" if is_long else "reference")


def _is_mosaic_supported(accelerator: Accelerator, shape: AttentionShape) -> bool:
    """tokamax has kernels for Ampere, Ada, Hopper and data-center Blackwell, not capability 12."""
    return (
        8 <= accelerator.capability < 11
        and shape.head_size in (64, 128, 192, 256)
        and find_spec("tokamax") is not None
    )
