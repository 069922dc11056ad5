"""The compiler flags of each TPU generation. The values are those of MaxText's recipes."""

_ASYNC_ALL_GATHER = {
    "xla_tpu_overlap_compute_collective_tc": "true",
    "xla_enable_async_all_gather": "true",
}
# Overlaps FSDP's all-gathers with the matmuls. libtpu rejects it on v5p.
_CONTINUATION_FUSION = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
# Runs collectives on a SparseCore, which leaves the TensorCore to the matmuls.
_SPARSE_CORE_COLLECTIVES = {
    "xla_tpu_enable_sparse_core_collective_offload_all_gather": "true",
    "xla_tpu_enable_sparse_core_collective_offload_all_reduce": "true",
    "xla_tpu_use_single_sparse_core_for_all_gather_offload": "true",
}
_FLAGS_BY_GENERATION = {
    "v4": {"xla_enable_async_all_gather": "true"},
    "v5e": _ASYNC_ALL_GATHER | _CONTINUATION_FUSION,
    "v5p": _ASYNC_ALL_GATHER | {"xla_tpu_enable_async_collective_fusion": "false"},
    "v6e": _ASYNC_ALL_GATHER | _CONTINUATION_FUSION | {"xla_tpu_scoped_vmem_limit_kib": "98304"},
    "tpu7x": _SPARSE_CORE_COLLECTIVES | {"xla_tpu_scoped_vmem_limit_kib": "61440"},
}
# Overlaps the transfers to and from host memory with the computation.
_HOST_OFFLOAD_FLAGS = {
    "xla_tpu_enable_all_experimental_scheduler_features": "true",
    "xla_tpu_enable_scheduler_memory_pressure_tracking": "true",
    "xla_tpu_host_transfer_overlap_limit": "24",
    "xla_tpu_aggressive_opt_barrier_removal": "ENABLED",
    "xla_lhs_prioritize_async_depth_over_stall": "ENABLED",
    "xla_tpu_enable_ag_backward_pipelining": "true",
    "xla_should_allow_loop_variant_parameter_in_chain": "ENABLED",
    "xla_should_add_loop_invariant_op_in_chain": "ENABLED",
    "xla_max_concurrent_host_send_recv": "100",
    "xla_tpu_scheduler_percent_shared_memory_limit": "100",
    "xla_latency_hiding_scheduler_rerun": "2",
}


def build_libtpu_args(generation: str, user_args: str, host_offload: bool = False) -> str:
    """Returns the value of LIBTPU_INIT_ARGS.

    Args:
        generation: the name of a member of JAX's `TpuVersion`, such as "v6e".
        user_args: the variable's current value. Its flags override the defaults.
        host_offload: whether the step offloads activations to host memory.
    """
    defaults = _FLAGS_BY_GENERATION.get(generation, {})
    if host_offload:
        defaults = defaults | _HOST_OFFLOAD_FLAGS
    user_flags = user_args.split()
    overridden_names = {flag.lstrip("-").partition("=")[0] for flag in user_flags}
    default_flags = [
        f"--{name}={value}" for name, value in defaults.items() if name not in overridden_names
    ]
    return " ".join(default_flags + user_flags)
