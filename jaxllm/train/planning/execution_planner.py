"""Chooses the kernels, and the fastest micro-batch size and remat policy that fit in memory."""

import dataclasses
import os
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from jaxllm.config import Config
from jaxllm.console import log_info
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.sequences import count_max_segments
from jaxllm.errors import UserError
from jaxllm.kernels import autotune
from jaxllm.kernels.attention import dispatch
from jaxllm.kernels.attention.dispatch import AttentionKernel, AttentionShape
from jaxllm.model.execution import get_attention_shape, select_grouped_matmul_kernel
from jaxllm.model.families import is_hybrid
from jaxllm.model.precision import PRECISIONS
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel import context, hosts
from jaxllm.parallel.accelerators import GIB, Topology
from jaxllm.parallel.mesh import CONTEXT, EXPERT, FSDP, TENSOR, count_batch_shards
from jaxllm.train.components import Components
from jaxllm.train.engine import Engine
from jaxllm.train.objective import Objective
from jaxllm.train.planning.candidates import SATURATION_TOKENS, Candidate, iter_candidates
from jaxllm.train.planning.memory import (
    count_device_bytes,
    count_state_bytes,
    estimate_working_bytes,
)
from jaxllm.train.step.gradients import FrozenModel
from jaxllm.train.step.loss import LossFunction
from jaxllm.train.step.optimizer import CustomOptimizer
from jaxllm.train.step.train_step import Step

_MIN_CPU_WORKING_BYTES = GIB  # what a step may always use on a CPU beside its state
_USABLE_MEMORY_FRACTION = 0.95  # the rest is for prefetched batches and fragmentation


class Workload(NamedTuple):
    """What has to fit in memory. `batches` have the shapes of the updates."""

    objective: Objective
    components: Components
    batches: Batches
    optimizer: CustomOptimizer | None
    loss: LossFunction | None

    @classmethod
    def from_objective(
        cls,
        config: Config,
        objective: Objective,
        batches: Batches,
        optimizer: CustomOptimizer | None = None,
        loss: LossFunction | None = None,
    ) -> Self:
        components = objective.build_components(config)
        if components.rollouts:
            batches = components.rollouts.get_largest_update()
        return cls(objective, components, batches, optimizer, loss)


class ExecutionPlan(NamedTuple):
    engine: Engine
    memory: dict[str, int]  # estimated bytes per device, by category
    total_bytes: int  # their sum or the compiler's count; 0 if the compiler ran out of memory


class ExecutionPlanner:
    """Searches for the fastest way to run a workload.

    Args:
        config: The settings, with all sizes resolved.
        workload: What to run.
        topology: The hardware, which may be compile-only.
        saved_kernel: The attention kernel that the run has used on this kind of accelerator.
    """

    def __init__(
        self,
        config: Config,
        workload: Workload,
        topology: Topology,
        saved_kernel: AttentionKernel | None = None,
    ) -> None:
        self.config = config
        self.workload = workload
        self.topology = topology
        self.mesh = topology.build_mesh(config.mesh)
        self._supports_context = not is_hybrid(config.model)
        self._validate_settings()
        self._saved_kernel = saved_kernel
        self._verified_kernels: dict[int, AttentionKernel] = {}  # by micro-batch size
        self._chooses_context = (
            config.mesh.context == "auto" and config.mesh.fsdp == -1 and self._supports_context
        )
        batches = workload.batches
        tokens = batches.get_batch(batches.find_longest_step(), range(1))["tokens"]
        self._seq_len = tokens.shape[-1]
        self._tokens_per_example = tokens.size

    @cached_property
    def memory_limit(self) -> int:
        """The bytes that a step may use on each device; 0 without a limit, as on a CPU."""
        device_limit = _USABLE_MEMORY_FRACTION * self.topology.memory_bytes
        user_limit = (self.config.train.memory_gib or 0) * GIB
        limits = [limit for limit in (device_limit, user_limit) if limit]
        return hosts.run_on_primary_and_broadcast(lambda: int(min(limits, default=0)))

    def build_engine(self) -> Engine:
        """Returns the engine of the fastest candidate that fits.

        Raises:
            UserError: If none fits.
        """
        state_bytes = _sum_state_bytes(self._create_engine(next(self._iter_candidates())))
        capacity = self.memory_limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if state_bytes > capacity:
            raise UserError(
                f"The weights, gradients and optimizer state take {state_bytes / GIB:.3g} GiB on "
                f"each device, which has {capacity / GIB:.3g} GiB. Spread them over more devices "
                "with mesh.fsdp, or train a smaller model."
            )
        if not self.memory_limit:
            return self._build_cpu_engine(state_bytes, capacity)

        planner, plan = self.find_best_plan(compile=True)
        if planner.fits(plan):
            context_size = planner.mesh.shape[CONTEXT]
            if context_size > self.mesh.shape[CONTEXT]:
                log_info(
                    f"A sequence of {self._seq_len:,} tokens does not fit on one device, "
                    f"so mesh.context={context_size}."
                )
            return plan.engine
        step = plan.engine.step
        required = f"{plan.total_bytes / GIB:.3g} GiB" if plan.total_bytes else "more"
        raise UserError(
            f"A step with a micro-batch of {step.micro_batch_size} x {self._seq_len} and remat "
            f"{step.spec.execution.remat} needs {required} on each device, which has "
            f"{self.memory_limit / GIB:.3g} GiB; {state_bytes / GIB:.3g} GiB of it is weights, "
            f"gradients and optimizer state. To fit, {planner.get_advice(plan)}."
        )

    def find_best_plan(self, compile: bool) -> tuple["ExecutionPlanner", ExecutionPlan]:
        """With `mesh.context=auto`, splits sequences over the fewest devices that make them fit.

        Args:
            compile: Whether the compiler verifies the memory estimate.

        Returns:
            The planner of the chosen mesh, and its plan, which may not fit.
        """
        planner = self
        while True:
            plan = planner._find_plan_by_estimate()
            next_planner = planner._double_context(plan)
            # Once sequences must be split, no device may be left with padding only.
            has_idle_devices = (
                planner is not self
                and count_batch_shards(planner.mesh) > self.workload.batches.batch_size
            )
            if compile and (not next_planner or (planner.fits(plan) and not has_idle_devices)):
                plan = planner._find_plan_by_compiling()
            if not next_planner or (planner.fits(plan) and not has_idle_devices):
                return planner, plan
            planner = next_planner

    def fits(self, plan: ExecutionPlan) -> bool:
        return 0 < plan.total_bytes <= self.memory_limit

    def get_advice(self, plan: ExecutionPlan) -> str:
        """Names the changes that could make `plan` fit."""
        options = [
            f"set train.{key}=auto"
            for key in ("micro_batch_size", "remat")
            if getattr(self.config.train, key) != "auto"
        ]
        # More devices shard the state, but without mesh.context each still has whole sequences.
        sequence_bytes = sum(plan.memory[key] for key in ("activations", "logits", "scratch"))
        shardable_bytes = sum(plan.memory.values()) - sequence_bytes
        if shardable_bytes < self.memory_limit:
            options.append("lower data.seq_len")
            if self._supports_context:
                options.append("split each sequence over more devices with mesh.context")
        sharding_advice = "set mesh.data=1" if self.mesh.shape["data"] > 1 else "use more devices"
        if sequence_bytes < self.memory_limit:
            options.append(sharding_advice)
        return ", or ".join(options) or f"both lower data.seq_len and {sharding_advice}"

    def _validate_settings(self) -> None:
        model = self.config.model
        accelerator = self.topology.accelerator
        sizes = self.mesh.shape
        if self.config.train.precision == "fp8" and not accelerator.has_fp8:
            raise UserError(
                "train.precision=fp8 needs an NVIDIA GPU from Hopper (H100) on, "
                f"not {accelerator.kind}. Set train.precision=auto."
            )
        if model.kv_heads % sizes[TENSOR]:
            raise UserError(
                f"mesh.tensor ({sizes[TENSOR]}) must divide model.num_kv_heads ({model.kv_heads})."
            )
        if (model.num_experts or 1) % sizes[EXPERT]:
            raise UserError(
                f"mesh.expert ({sizes[EXPERT]}) must divide model.num_experts "
                f"({model.num_experts})."
            )
        if sizes[CONTEXT] > 1 and not self._supports_context:
            raise UserError(
                "mesh.context cannot split the sequences of a model with DeltaNet layers. "
                "Set mesh.context=1."
            )

    def _build_cpu_engine(self, state_bytes: int, capacity: int) -> Engine:
        """A CPU shares its memory with other processes, so the step gets a modest budget."""
        budget = min(max(_MIN_CPU_WORKING_BYTES, state_bytes // 2), (capacity - state_bytes) // 2)
        for candidate in self._iter_candidates():
            if sum(self._estimate_working_bytes(self._create_engine(candidate)).values()) <= budget:
                break
        return self._create_engine(self._with_verified_kernels(candidate))

    @property
    def _may_double_context(self) -> bool:
        local_tokens = self._tokens_per_example // (2 * self.mesh.shape[CONTEXT])
        has_spare_devices = self.mesh.shape[FSDP] % 2 == 0
        return self._chooses_context and has_spare_devices and local_tokens >= SATURATION_TOKENS

    def _double_context(self, plan: ExecutionPlan) -> "ExecutionPlanner | None":
        """Takes the devices from `fsdp`, so that each keeps the size of its shard of the state."""
        if not self._may_double_context or _sum_state_bytes(plan.engine) > self.memory_limit:
            return None
        sizes = {"mesh.data": self.mesh.shape["data"], "mesh.context": 2 * self.mesh.shape[CONTEXT]}
        config = self.config.replace(sizes)
        planner = ExecutionPlanner(config, self.workload, self.topology, self._saved_kernel)
        planner._chooses_context = True
        return planner

    def _find_plan_by_estimate(self) -> ExecutionPlan:
        """Returns the first candidate whose estimate fits, or else the last."""
        for candidate in self._iter_candidates():
            plan = self._estimate_plan(candidate)
            if self.fits(plan):
                break
        return plan

    def _find_plan_by_compiling(self) -> ExecutionPlan:
        """Returns the first candidate whose compiled step fits, or else the last."""
        candidates = list(self._iter_candidates())
        # Compiling is slow, so candidates whose scaled estimate is too large are skipped.
        # Each compiled candidate recalibrates the scale.
        scale = 0.5 if self.topology.is_cpu else 0.8
        for candidate in candidates:
            estimate = self._estimate_plan(candidate)
            fixed_bytes = _sum_state_bytes(estimate.engine) + estimate.memory["frozen"]
            working_bytes = estimate.total_bytes - fixed_bytes
            is_too_large = fixed_bytes + scale * working_bytes > self.memory_limit
            if is_too_large and candidate != candidates[-1]:
                continue
            plan = self._compile_plan(candidate)
            if self.fits(plan):
                break
            log_info(
                f"A micro-batch of {candidate.micro_batch_size} with remat "
                f"{candidate.execution.remat} does not fit in {self.memory_limit / GIB:.3g} GiB."
            )
            if plan.total_bytes:
                scale = min((plan.total_bytes - fixed_bytes) / working_bytes, 2)
        return plan

    def _iter_candidates(self) -> Iterator[Candidate]:
        return iter_candidates(
            self.config,
            self.topology,
            self.mesh,
            self.workload.batches.batch_size,
            self._tokens_per_example,
            get_kernel=lambda micro_batch_size: self._list_kernels(micro_batch_size)[0],
            # Offloading frees nothing on a CPU, and is slower than splitting sequences further.
            allows_offload=not (self.topology.is_cpu or self._may_double_context),
        )

    @cached_property
    def _segment_count(self) -> int:
        """The 90th percentile, over 20 batches, of the most segments in one sequence."""
        if self.topology.is_cpu:
            return 1
        batches = self.workload.batches
        steps = np.linspace(1, max(batches.steps_per_epoch, 1), 20).astype(int).tolist()
        counts = {
            step: count_max_segments(batches.get_batch(step)["segments"]) for step in set(steps)
        }
        return sorted(counts[step] for step in steps)[17]

    def _get_attention_shape(self, micro_batch_size: int) -> AttentionShape:
        """Returns the shape before `mesh.context` splits the heads."""
        sequence_count = micro_batch_size * self._tokens_per_example // self._seq_len
        return get_attention_shape(
            self.config.model, self.mesh, sequence_count, self._seq_len, self._segment_count
        )

    def _get_kernel_shape(self, micro_batch_size: int) -> AttentionShape:
        """Returns the shape that one device's attention kernel receives."""
        shape = self._get_attention_shape(micro_batch_size)
        head_count, kv_head_count = context.count_local_heads(
            shape.head_count, shape.kv_head_count, self.mesh.shape[CONTEXT]
        )
        return shape._replace(head_count=head_count, kv_head_count=kv_head_count)

    def _list_kernels(self, micro_batch_size: int) -> list[AttentionKernel]:
        dtype = PRECISIONS[self.config.train.precision].dtype
        shape = self._get_kernel_shape(micro_batch_size)
        return dispatch.list_attention_kernels(self.topology.accelerator, dtype, shape)

    def _with_verified_kernels(self, candidate: Candidate) -> Candidate:
        if not self.topology.has_real_devices:
            return candidate
        execution, size = candidate
        grouped_kernel = select_grouped_matmul_kernel(self.config.model, self.mesh, execution.dtype)
        if size not in self._verified_kernels:
            self._verified_kernels[size] = autotune.select_attention_kernel(
                self._list_kernels(size), self._get_kernel_shape(size), self._saved_kernel
            )
        execution = dataclasses.replace(
            execution, attention=self._verified_kernels[size], grouped_matmul=grouped_kernel
        )
        return Candidate(execution, size)

    def _create_engine(self, candidate: Candidate) -> Engine:
        config = self.config
        workload = self.workload
        objective = workload.objective
        step = Step(
            spec=ModelSpec(
                config.model, candidate.execution, config.lora, objective.has_value_head
            ),
            objective=objective,
            optimizer=config.optimizer,
            shard_count=count_batch_shards(self.mesh),
            micro_batch_size=candidate.micro_batch_size,
            custom_optimizer=workload.optimizer,
            custom_loss=workload.loss,
        )
        max_seq_len = self._seq_len if config.train.micro_batch_size == "auto" else 0
        return Engine(
            step, self.mesh, config.seed, config.train.initial, max_seq_len, workload.components
        )

    def _estimate_working_bytes(self, engine: Engine) -> dict[str, int]:
        size = engine.step.micro_batch_size
        accumulates = size * count_batch_shards(self.mesh) < self.workload.batches.batch_size
        return estimate_working_bytes(engine, self._get_attention_shape(size), accumulates)

    def _estimate_plan(self, candidate: Candidate) -> ExecutionPlan:
        engine = self._create_engine(candidate)
        frozen_shapes = [
            component.get_frozen_shapes(engine) for component in engine.components.to_list()
        ]
        memory = count_state_bytes(engine)
        memory["frozen"] = count_device_bytes(frozen_shapes)
        memory |= self._estimate_working_bytes(engine)
        kernel_shape = self._get_kernel_shape(candidate.micro_batch_size)
        memory["scratch"] = candidate.execution.attention.estimate_scratch_bytes(kernel_shape)
        return ExecutionPlan(engine, memory, sum(memory.values()))

    def _compile_plan(self, candidate: Candidate) -> ExecutionPlan:
        engine, memory, _ = self._estimate_plan(self._with_verified_kernels(candidate))
        batch = engine.get_abstract_batch(self.workload.batches)
        total_bytes = engine.measure_peak_bytes(batch)
        if total_bytes:
            # A teacher is an argument of the step, so the compiler has counted it already.
            teachers = [entry for entry in batch.arrays.values() if isinstance(entry, FrozenModel)]
            total_bytes += memory["frozen"] - count_device_bytes(teachers)
            if not self.topology.has_real_devices:  # cuDNN reports its scratch only on a GPU
                total_bytes += memory["scratch"]
        # Hosts that chose different plans would run different programs, and deadlock.
        total_bytes = hosts.run_on_primary_and_broadcast(lambda: total_bytes)
        return ExecutionPlan(engine, memory, total_bytes)


def _sum_state_bytes(engine: Engine) -> int:
    return sum(count_state_bytes(engine).values())
