"""Copies a batch from the host to the devices. Each host reads only its own devices' sequences."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.sequences import Batch, count_max_segments
from jaxllm.kernels.attention.cudnn import LANE_COUNT
from jaxllm.kernels.attention.dispatch import AttentionKernel
from jaxllm.parallel import hosts
from jaxllm.parallel.mesh import count_batch_shards
from jaxllm.parallel.sharding import get_batch_sharding

# Maps this host's part of a batch, its source and its step to further arrays for that part.
GetExtraArrays = Callable[[Batch, Batches, int], Batch]


class DeviceBatch(NamedTuple):
    """A batch on the devices, with its host-side metadata."""

    arrays: Batch
    on_host: Batch  # this host's part; each sequence is in the part of exactly one host
    token_count: int  # in `on_host`
    micro_batch_size: int  # sequences that one device processes at a time
    select_kernel: Callable[[], AttentionKernel]

    @property
    def kernel(self) -> AttentionKernel:
        """Selected on first use, which keeps the hosts' all-gather off the prefetch thread."""
        return self.select_kernel()


@dataclass(frozen=True)
class DeviceLoader:
    """Loads batches onto `mesh`.

    Attributes:
        micro_batch_size: The sequences that a device processes at a time, at `max_seq_len`.
        max_seq_len: A batch of shorter sequences gets a larger micro-batch. 0 disables that.
        kernel: The attention kernel, which may fall back for a batch with many segments.
    """

    mesh: Mesh
    micro_batch_size: int
    max_seq_len: int
    kernel: AttentionKernel

    def load(
        self, batches: Batches, step: int, get_extra_arrays: GetExtraArrays | None
    ) -> DeviceBatch:
        """Loads the batch of `step`, padded to a whole number of micro-batches on each device.

        Args:
            batches: The source of the batch.
            step: Counted from 1.
            get_extra_arrays: Adds arrays with the same leading axis as this host's part.
        """
        per_device_batch_size = self._get_per_device_batch_size(batches)
        padded_batch_size = count_batch_shards(self.mesh) * per_device_batch_size
        local_indices, is_counted = _get_local_indices(self.mesh, per_device_batch_size)
        batch = batches.get_batch(step, local_indices)
        if get_extra_arrays:
            batch |= get_extra_arrays(batch, batches, step)

        sharding = get_batch_sharding(self.mesh)
        arrays = {
            name: jax.make_array_from_process_local_data(
                sharding, array, (padded_batch_size, *array.shape[1:])
            )
            for name, array in batch.items()
        }
        on_host = batch
        if not is_counted.all():
            on_host = {name: array[is_counted] for name, array in batch.items()}
        segment_count = count_max_segments(batch["segments"]) if self.kernel.max_segments else 0

        @cache
        def select_kernel() -> AttentionKernel:
            if not self.kernel.max_segments:
                return self.kernel
            segment_counts = hosts.run_and_all_gather(lambda: segment_count)
            return self.kernel.select_for_segments(max(segment_counts))

        token_count = int(np.count_nonzero(on_host["segments"]))
        micro_batch_size = self._choose_micro_batch_size(batch, per_device_batch_size)
        return DeviceBatch(arrays, on_host, token_count, micro_batch_size, select_kernel)

    def get_abstract_batch(self, batches: Batches, get_extra_arrays: GetExtraArrays) -> DeviceBatch:
        """Returns the shapes that `load` gives for the step with the longest sequences."""
        per_device_batch_size = self._get_per_device_batch_size(batches)
        padded_batch_size = count_batch_shards(self.mesh) * per_device_batch_size
        step = batches.find_longest_step()
        sequence = batches.get_batch(step, range(1))
        sequence = sequence | get_extra_arrays(sequence, batches, step)
        sharding = get_batch_sharding(self.mesh)
        shapes = {
            name: jax.ShapeDtypeStruct(
                (padded_batch_size, *array.shape[1:]), array.dtype, sharding=sharding
            )
            for name, array in sequence.items()
        }
        micro_batch_size = self._choose_micro_batch_size(sequence, per_device_batch_size)
        return DeviceBatch(shapes, {}, 0, micro_batch_size, lambda: self.kernel)

    def _get_per_device_batch_size(self, batches: Batches) -> int:
        global_micro_batch_size = count_batch_shards(self.mesh) * self.micro_batch_size
        micro_batch_count = -(-batches.batch_size // global_micro_batch_size)
        return micro_batch_count * self.micro_batch_size

    def _choose_micro_batch_size(self, batch: Batch, per_device_batch_size: int) -> int:
        """Returns the largest divisor of `per_device_batch_size` within the token budget."""
        seq_len = batch["tokens"].shape[-1]
        if not self.kernel.is_reference:
            seq_len += -seq_len % LANE_COUNT
        max_size = min(self.micro_batch_size * self.max_seq_len // seq_len, per_device_batch_size)
        max_size = max(max_size, self.micro_batch_size)
        return next(size for size in range(max_size, 0, -1) if per_device_batch_size % size == 0)


@cache
def _get_local_indices(
    mesh: Mesh, per_device_batch_size: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Finds the sequences of a batch that this host's devices hold.

    Returns:
        Their indices in the padded batch, and for each whether this host counts it in metrics.
        A sequence may be replicated on several hosts, of which only the first counts it.
    """
    is_local = np.array(
        [device.process_index == jax.process_index() for device in mesh.devices.flat]
    )
    is_local = is_local.reshape(count_batch_shards(mesh), -1)
    is_local = np.repeat(is_local, per_device_batch_size, axis=0)
    indices = np.flatnonzero(is_local.any(axis=1))
    return indices, is_local[indices, 0]
