"""The settings of the mesh, cluster, checkpoints and trackers. All may change on resume."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from jaxllm.config.section import Count, Positive, Section


class MeshConfig(Section):
    # Data parallelism: shards the batch and replicates the training state. `auto` follows the nodes
    # or slices.
    data: int | Literal["auto"] = "auto"
    # Shards the batch, the weights and the optimizer state. -1 uses the remaining devices.
    fsdp: int = -1
    # Expert parallelism: shards the batch and the experts. It must divide `model.num_experts`.
    expert: int = 1
    # Context parallelism: shards each sequence, and the training state. `auto` uses it if a
    # sequence does not fit in memory.
    context: Count | Literal["auto"] = "auto"
    # Tensor parallelism: shards attention heads and MLP columns. It must divide
    # `model.num_kv_heads`.
    tensor: int = 1


class ClusterConfig(Section):
    # The `host:port` of process 0; detected if unset.
    coordinator: str | None = None
    # The number of processes; detected if unset. 1 disables detection.
    num_processes: Count | None = None
    # This process's index, from 0; detected if unset.
    process_id: Annotated[int, Field(ge=0)] | None = None
    # The heartbeat timeout in seconds, after which a host is considered dead.
    timeout: Count = 100

    @field_validator("coordinator")
    @classmethod
    def _validate_coordinator(cls, address: str | None) -> str | None:
        if address is None:
            return None
        _, separator, port = address.rpartition(":")
        if not separator or not port.isdecimal():
            raise ValueError(f"cluster.coordinator={address} needs a port, as in node1:8476.")
        return address


class CheckpointConfig(Section):
    # The number of steps between checkpoints. The last step is always saved.
    every: Count = 500
    # Also saves when this many minutes have passed since the last save. `null` disables that.
    minutes: Positive | None = 15
    # The number of most recent checkpoints to keep.
    keep: Count = 3
    # Steps that are multiples of this are also saved, and never deleted.
    keep_every: Count | None = None
    # A metric, such as `eval_loss`, whose best checkpoint becomes the run's model.
    best: str | None = None
    # Whether the minimum or the maximum of `best` is best (`best_mode`); inferred from the metric's
    # name if unset.
    best_is: Literal["lowest", "highest"] | None = None


class TrackConfig(Section):
    # Writes TensorBoard event files to the run directory.
    tensorboard: bool = True
    # A Weights & Biases project to log to. It needs the `wandb` extra.
    wandb: str | None = None
