"""Detects the cluster of a run and connects to it. Outside a cluster, it opens no connection."""

import os
from typing import NamedTuple

import jax
from jax._src import cloud_tpu_init, clusters  # JAX's parsers of node lists have no public name

from jaxllm.config import ClusterConfig
from jaxllm.console import log_info, mute_console
from jaxllm.errors import UserError
from jaxllm.parallel import hosts

_INITIALIZATION_TIMEOUT_SECONDS = 1800  # for all hosts to connect
_REQUIRED_SETTINGS = ("coordinator", "num_processes", "process_id")


class ClusterSpec(NamedTuple):
    """The leading arguments of `jax.distributed.initialize`."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    local_device_ids: list[int] | None = None  # among the visible GPUs; None takes all


def join_cluster(config: ClusterConfig) -> None:
    """Initializes `jax.distributed`, unless the program has. Call it before using any device."""
    spec = None if jax.distributed.is_initialized() else detect_cluster(config)
    if spec:
        assert spec.coordinator
        log_info(
            f"Host {spec.process_id} of {spec.num_processes} is connecting to the coordinator "
            f"at {spec.coordinator}."
        )
        # The service would swallow SIGTERM outside the training loop.
        jax.config.update("jax_enable_preemption_service", False)
        is_loopback = spec.coordinator.startswith(("127.", "localhost:", "[::1]"))
        jax.distributed.initialize(
            *spec,
            cluster_detection_method="deactivate",
            coordinator_bind_address=spec.coordinator if is_loopback else None,
            initialization_timeout=_INITIALIZATION_TIMEOUT_SECONDS,
            heartbeat_timeout_seconds=config.timeout,
            shutdown_timeout_seconds=config.timeout,
        )
    if hosts.get_host_index() > 0:
        mute_console()


def detect_cluster(config: ClusterConfig) -> ClusterSpec | None:
    """Completes the settings under `cluster` from the scheduler's environment.

    Returns:
        The cluster, or None for a single process.

    Raises:
        UserError: if a setting is missing or out of range.
    """
    if config.num_processes == 1:
        return None
    overrides = config.model_dump(exclude={"timeout"}, exclude_none=True)
    spec = _detect_open_mpi() or _detect_slurm()
    if spec is None and len(overrides) < len(_REQUIRED_SETTINGS):
        spec = _detect_cloud_tpu()
    spec = (spec or ClusterSpec())._replace(**overrides)
    if not overrides and (spec.num_processes or 1) == 1:
        return None
    if spec.coordinator is None or spec.num_processes is None or spec.process_id is None:
        missing = [f"cluster.{key}" for key in _REQUIRED_SETTINGS if getattr(spec, key) is None]
        raise UserError(
            f"A run on several hosts needs {' and '.join(missing)} too. "
            "The coordinator is HOST:PORT."
        )
    if spec.process_id >= spec.num_processes:
        raise UserError(
            f"cluster.process_id={spec.process_id} is zero-based, so it must be below "
            f"{spec.num_processes}."
        )
    return spec


def _detect_open_mpi() -> ClusterSpec | None:
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return None
    world_size, rank, local_size, local_rank = (
        int(os.environ[f"OMPI_COMM_WORLD_{name}"])
        for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
    )
    coordinator = None
    if "OMPI_MCA_orte_hnp_uri" in os.environ:  # Open MPI 5 does not export the address of rank 0
        coordinator = clusters.OmpiCluster.get_coordinator_address(None, None)
    return ClusterSpec(coordinator, world_size, rank, _assign_gpus(local_rank, local_size))


def _detect_slurm() -> ClusterSpec | None:
    """Requires `srun`: one process of a batch script is no cluster, whatever its task count."""
    if not clusters.SlurmCluster.is_env_present():
        return None
    task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ["SLURM_NTASKS"])
    node_count = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    tasks_per_node = -(-task_count // node_count)
    coordinator = clusters.SlurmCluster.get_coordinator_address(None, None)
    gpu_indices = _assign_gpus(int(os.environ["SLURM_LOCALID"]), tasks_per_node)
    return ClusterSpec(coordinator, task_count, int(os.environ["SLURM_PROCID"]), gpu_indices)


def _detect_cloud_tpu() -> ClusterSpec | None:
    if not cloud_tpu_init.running_in_cloud_tpu_vm:
        return None
    parameters = clusters.ClusterEnv.auto_detect_unset_distributed_params(
        None, None, None, None, None, _INITIALIZATION_TIMEOUT_SECONDS
    )
    return ClusterSpec(*parameters[:3])


def _assign_gpus(local_rank: int, tasks_per_node: int) -> list[int] | None:
    """Divides a node's GPUs among its tasks. JAX would give each task one, even a node's only task.

    Returns:
        This task's indices among the visible GPUs, or None for all of them.
    """
    if tasks_per_node == 1:
        return None
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return [local_rank]
    gpus_per_task = len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) // tasks_per_node
    if gpus_per_task == 0:  # the scheduler has already divided them
        return None
    return list(range(local_rank * gpus_per_task, (local_rank + 1) * gpus_per_task))
