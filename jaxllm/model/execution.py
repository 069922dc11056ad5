"""How the decoder is executed. Except for the precision, no option changes its results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax

from jaxllm.config import ModelConfig
from jaxllm.kernels import autotune, registry
from jaxllm.kernels.attention import cudnn
from jaxllm.kernels.attention.decode_attention import DecodeKernel
from jaxllm.kernels.attention.dispatch import AttentionKernel, AttentionShape
from jaxllm.kernels.grouped import GroupedMatmulKernel
from jaxllm.model.families import get_family
from jaxllm.model.precision import FLOAT32, Precision
from jaxllm.parallel.accelerators import get_accelerator
from jaxllm.parallel.mesh import TENSOR

GatherPolicy = Literal["all", "tables", "none"]
# The activations that a layer saves for the backward pass in addition to its input. The fastest
# policy comes first, and the one that needs the least memory last.
REMAT_POLICIES: dict[str, tuple[str, ...] | None] = {
    "none": None,
    "projections": ("qkv", "attended", "attention_out", "mlp"),
    "attention": ("qkv", "attended", "attention_out"),
    "qkv": ("qkv",),
    "full": (),
    "offload": (),  # and the input is offloaded to host memory
}
_DECODE_SAMPLE_BATCH_SIZE = 8


@dataclass(frozen=True)
class Execution:
    """The options of a compiled decoder.

    Attributes:
        precision: the dtypes of the computation.
        attention: the kernel for training and scoring.
        remat: a key of `REMAT_POLICIES`.
        scan: whether the layers are scanned instead of unrolled.
        max_logits_per_chunk: the largest number of logits that the loss holds at a time.
        gather_policy: which sharded parameters a train step all-gathers once, and not in every
            micro-batch. Their gradients are then also reduced once, which takes more memory.
            `all` gathers every parameter once, `tables` the embedding matrices and the small
            parameters such as norms, and `none` only the small parameters.
        grouped_matmul: the kernel of the experts.
    """

    precision: Precision = FLOAT32
    attention: AttentionKernel = AttentionKernel()
    remat: str = "none"
    scan: bool = False
    max_logits_per_chunk: int = 1 << 23
    gather_policy: GatherPolicy = "all"
    grouped_matmul: GroupedMatmulKernel = "tiled"

    @property
    def dtype(self) -> Any:
        return self.precision.dtype

    def apply_remat(self, layer: Callable[..., Any], is_scanned: bool) -> Callable[..., Any]:
        saved_names = REMAT_POLICIES[self.remat]
        if saved_names is None:
            return layer
        policies = jax.checkpoint_policies
        if self.remat == "offload":
            policy = policies.save_and_offload_only_these_names(
                names_which_can_be_saved=[],
                names_which_can_be_offloaded=["input"],
                offload_src="device",
                offload_dst="pinned_host",
            )
        else:
            policy = policies.save_only_these_names(*saved_names)
        if "attended" in saved_names:
            policy = policies.save_from_both_policies(policy, _is_fused_attention)
        # Outside a scan, XLA would merge the recomputation with the forward pass.
        return jax.checkpoint(layer, policy=policy, prevent_cse=not is_scanned)


def _is_fused_attention(primitive: Any, *inputs: Any, **_: Any) -> bool:
    """A remat policy for cuDNN and Mosaic, whose softmax statistics have no checkpoint name."""
    # tokamax wraps its forward pass in `remat_opt`.
    is_mosaic = primitive.name == "remat_opt" and any(x.ndim == 4 for x in inputs)
    return primitive is cudnn.FORWARD_PRIMITIVE or is_mosaic


def get_attention_shape(
    config: ModelConfig, mesh: Any, batch_size: int, seq_len: int, segment_count: int
) -> AttentionShape:
    """Returns what one device attends over in one call.

    Args:
        config: the model.
        mesh: its `tensor` axis divides the heads.
        batch_size: the number of sequences that the device processes at a time.
        seq_len: their length.
        segment_count: the number of segments that few sequences exceed.
    """
    window = config.sliding_window
    return AttentionShape(
        batch_size=batch_size,
        seq_len=seq_len,
        head_count=config.num_heads // mesh.shape[TENSOR],
        kv_head_count=config.kv_heads // mesh.shape[TENSOR],
        head_size=config.head_size,
        window=window if window and window < seq_len else None,
        segment_count=segment_count,
        softcap=config.attention_cap,
        has_sinks=get_family(config).has_sinks,
    )


def select_grouped_matmul_kernel(config: ModelConfig, mesh: Any, dtype: Any) -> GroupedMatmulKernel:
    """Autotunes the experts' kernel on one device's shard of this model's matrices."""
    if not config.num_experts:
        return Execution.grouped_matmul
    expert_size = config.mlp_size
    if expert_size % mesh.shape[TENSOR] == 0:
        expert_size //= mesh.shape[TENSOR]
    shape = registry.GroupedMatmulShape(config.hidden_size, expert_size)
    accelerator = get_accelerator(mesh.devices.flat[0])
    return autotune.select_kernel(registry.GROUPED_MATMUL, accelerator, dtype, shape)


def select_decode_kernel(
    config: ModelConfig, mesh: Any, dtype: Any, cache_length: int
) -> DecodeKernel:
    """Autotunes decode attention on the KV cache of a few sequences."""
    shape = get_attention_shape(config, mesh, _DECODE_SAMPLE_BATCH_SIZE, cache_length, 1)
    accelerator = get_accelerator(mesh.devices.flat[0])
    return autotune.select_kernel(registry.DECODE_ATTENTION, accelerator, dtype, shape)
