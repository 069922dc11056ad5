"""Enumerates the ways to execute a train step, from the fastest to the smallest."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, get_args

from jax.sharding import Mesh

from jaxllm.config import Config
from jaxllm.kernels import grouped
from jaxllm.kernels.attention.dispatch import AttentionKernel
from jaxllm.model.execution import REMAT_POLICIES, Execution, GatherPolicy
from jaxllm.model.precision import PRECISIONS
from jaxllm.parallel.accelerators import Topology
from jaxllm.parallel.mesh import count_batch_shards, count_weight_shards

# A CPU gains nothing from a larger micro-batch, and an accelerator idles on a smaller one.
SATURATION_TOKENS = 2048


class Candidate(NamedTuple):
    execution: Execution
    micro_batch_size: int


def iter_candidates(
    config: Config,
    topology: Topology,
    mesh: Mesh,
    batch_size: int,
    tokens_per_example: int,
    get_kernel: Callable[[int], AttentionKernel],
    allows_offload: bool,
) -> Iterator[Candidate]:
    """Yields the candidates that the settings allow, fastest first and smallest last.

    Args:
        config: The settings.
        topology: The hardware.
        mesh: The mesh over its devices.
        batch_size: The global batch size.
        tokens_per_example: The positions in one entry of the longest batch.
        get_kernel: Returns the preferred attention kernel for a micro-batch size.
        allows_offload: Whether `train.remat=auto` may choose `offload`.
    """
    per_device_batch_size = -(-batch_size // count_batch_shards(mesh))
    sizes = _list_micro_batch_sizes(config, topology, per_device_batch_size, tokens_per_example)
    kernels = {size: get_kernel(size) for size in sizes}
    fast_sizes = [size for size in sizes if size * tokens_per_example >= SATURATION_TOKENS]
    fast_sizes = fast_sizes or sizes[:1]
    # A larger micro-batch is not worth a slower attention kernel.
    fast_sizes = [size for size in fast_sizes if kernels[size] == kernels[fast_sizes[-1]]]
    all_sizes = sizes[sizes.index(fast_sizes[0]) :]
    precision = PRECISIONS[config.train.precision]
    grouped_kernel = grouped.list_grouped_matmul_kernels(topology.accelerator, precision.dtype)[0]

    remat_policies = list(REMAT_POLICIES)
    if config.train.remat != "auto":
        remat_policies = [config.train.remat]
    elif not allows_offload:
        remat_policies.remove("offload")
    for remat in remat_policies:
        is_last_resort = remat in (remat_policies[-1], "full")
        gather_policies = get_args(GatherPolicy)
        if count_weight_shards(mesh) == 1:
            gather_policies = gather_policies[:1]
        elif not is_last_resort:
            gather_policies = gather_policies[:2]
        scan = _should_scan_layers(config, topology, remat)
        max_logits_per_chunk = _get_chunk_logits(topology, remat)
        for gather_policy in gather_policies:
            allows_small_sizes = is_last_resort and gather_policy == gather_policies[-1]
            for size in all_sizes if allows_small_sizes else fast_sizes:
                execution = Execution(
                    precision,
                    kernels[size],
                    remat,
                    scan,
                    max_logits_per_chunk,
                    gather_policy,
                    grouped_kernel,
                )
                yield Candidate(execution, size)


def _list_micro_batch_sizes(
    config: Config, topology: Topology, per_device_batch_size: int, tokens_per_example: int
) -> list[int]:
    """Returns the sizes, in decreasing order, that need little or no padding."""
    if config.train.micro_batch_size != "auto":
        return [min(config.train.micro_batch_size, per_device_batch_size)]
    micro_batch_counts = range(1, per_device_batch_size + 1)
    even_sizes = dict.fromkeys(-(-per_device_batch_size // count) for count in micro_batch_counts)
    max_padding = per_device_batch_size // 16
    sizes = [size for size in even_sizes if -per_device_batch_size % size <= max_padding]
    # With experts, gradient accumulation costs a second forward pass.
    if topology.is_cpu and not config.model.num_experts:
        return [size for size in sizes if size * tokens_per_example <= SATURATION_TOKENS] or [1]
    return sizes


def _should_scan_layers(config: Config, topology: Topology, remat: str) -> bool:
    """A scan costs a GPU a fifth of its speed. It pays where memory is short, and on a TPU."""
    if config.train.scan_layers != "auto":
        return config.train.scan_layers
    compiles_slowly_unrolled = bool(config.model.num_experts) and config.model.num_layers > 16
    return topology.accelerator.platform == "tpu" or remat != "none" or compiles_slowly_unrolled


def _get_chunk_logits(topology: Topology, remat: str) -> int:
    if topology.is_cpu:
        return 1 << 23
    return 1 << 27 if remat in ("full", "offload") else 1 << 30
