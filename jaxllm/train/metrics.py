"""Collects each step's results without blocking on the device, and builds metrics records."""

import math
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxllm.model.accounting import count_flops_per_token
from jaxllm.parallel import hosts
from jaxllm.parallel.accelerators import get_accelerator
from jaxllm.runs.metrics import MetricsRecord
from jaxllm.train.device_loader import DeviceBatch
from jaxllm.train.engine import Engine

# Enough queued work to keep the devices busy, and little enough to handle a signal promptly.
_MAX_QUEUED_SECONDS = 1.0


class MetricsCollector:
    """Counts tokens, skipped steps and time.

    Args:
        engine: The engine that runs the steps.
        seq_len: The sequence length for the FLOP count.
        progress: The progress of the checkpoint that the run continues from, or empty.
    """

    def __init__(self, engine: Engine, seq_len: int, progress: dict[str, Any]) -> None:
        self.token_count: int = progress.get("tokens", 0)
        self.skipped_steps: int = progress.get("skipped_steps", 0)
        self.consecutive_skipped_steps = 0
        self.seconds_per_step = 0.0
        self._engine = engine
        # For each step since the last record: its token and position counts, and its metrics.
        self._pending: list[tuple[tuple[int, int], dict[str, jax.Array]]] = []
        self._mfu_per_token_rate = _get_mfu_per_token_rate(engine, seq_len)
        self.restart_clock()

    def restart_clock(self) -> None:
        """Excludes the time since the last record, spent evaluating or saving, from throughput."""
        self._start_time = self._read_clock()
        self._data_wait_seconds = 0.0

    def time_data_wait(self, batches: Iterator[Any]) -> Iterator[Any]:
        request_time = time.perf_counter()
        for batch in batches:
            self._data_wait_seconds += time.perf_counter() - request_time
            yield batch
            request_time = time.perf_counter()

    def add_step(self, batch: DeviceBatch, metrics: dict[str, jax.Array]) -> None:
        """Blocks only if more than `_MAX_QUEUED_SECONDS` of work is queued on the devices."""
        segments = batch.on_host["segments"]
        position_count = int(segments[..., 0].astype(bool).sum()) * segments.shape[-1]
        self._pending.append(((batch.token_count, position_count), metrics))
        max_queued_steps = 1 + int(_MAX_QUEUED_SECONDS / (self.seconds_per_step or math.inf))
        if len(self._pending) > max_queued_steps:
            jax.block_until_ready(self._pending[-1 - max_queued_steps][1])

    def build_record(self, step: int, learning_rate: float) -> MetricsRecord:
        """Blocks until the pending steps have finished.

        Returns:
            The loss and metrics of `step` alone, and the throughput since the last record.
        """
        step_counts, step_metrics = zip(*jax.device_get(self._pending), strict=True)
        seconds = self._read_clock() - self._start_time
        data_wait_seconds = self._data_wait_seconds
        self._pending = []
        self.restart_clock()
        for metrics in step_metrics:
            if metrics.pop("finite"):
                self.consecutive_skipped_steps = 0
            else:
                self.skipped_steps += 1
                self.consecutive_skipped_steps += 1

        per_host_results = hosts.run_and_all_gather(
            lambda: [*np.sum(step_counts, axis=0).tolist(), self._get_peak_bytes()]
        )
        token_count, position_count, _ = np.sum(per_host_results, axis=0).tolist()
        peak_bytes = max(result[-1] for result in per_host_results)
        self.token_count += token_count
        self.seconds_per_step = seconds / len(step_counts)
        token_rate = token_count / seconds
        # A complete optax optimizer, which is a tuple, has its own learning rate.
        ignores_learning_rate = isinstance(self._engine.step.custom_optimizer, tuple)
        return {
            "step": step,
            **{name: float(value) for name, value in step_metrics[-1].items()},
            "lr": None if ignores_learning_rate else learning_rate,
            "tokens": self.token_count,
            "tokens_per_s": round(token_rate, 1),
            "mfu": self._mfu_per_token_rate and round(token_rate * self._mfu_per_token_rate, 4),
            "data_wait": round(data_wait_seconds / seconds, 4),
            "padding": round(1 - token_count / position_count, 4),
            "peak_memory_gib": round(peak_bytes / 2**30, 3),
            "skipped_steps": self.skipped_steps,
        }

    def get_counters(self, step: int) -> MetricsRecord:
        """Returns what a checkpoint stores of a step that has no record."""
        if self._pending:
            self.build_record(step, 0)
        return {"step": step, "tokens": self.token_count, "skipped_steps": self.skipped_steps}

    def _get_peak_bytes(self) -> int:
        """Returns the maximum over local devices, or on a CPU the peak resident set size."""
        device_stats = [device.memory_stats() or {} for device in self._engine.mesh.local_devices]
        device_bytes = max(stats.get("peak_bytes_in_use", 0) for stats in device_stats)
        rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
        return device_bytes or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit_bytes

    def _read_clock(self) -> float:
        return time.perf_counter() - self._engine.compile_seconds


def _get_mfu_per_token_rate(engine: Engine, seq_len: int) -> float | None:
    peak_flops = get_accelerator(engine.mesh.local_devices[0]).tflops * 1e12
    # A step with rollouts is mostly sampling, which the FLOP count excludes.
    if not peak_flops or engine.components.rollouts:
        return None
    return count_flops_per_token(engine.step.spec, seq_len) / (peak_flops * engine.mesh.size)
