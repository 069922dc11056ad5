"""Compiles the functions of a `Step`, once for each attention kernel and batch shape."""

import dataclasses
import time
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from jaxllm.console import log_warning
from jaxllm.model.precision import FP8
from jaxllm.parallel.runtime import get_compiler_options, release_memory
from jaxllm.train.device_loader import DeviceBatch
from jaxllm.train.step.train_step import Step

StepFunction = Literal["train", "evaluate", "predict", "score"]


class StepCompiler:
    def __init__(self, mesh: Mesh) -> None:
        self.compile_seconds = 0.0
        self._mesh = mesh
        self._executables: dict[Any, jax.stages.Compiled] = {}
        self._last_function: StepFunction | None = None

    def compile(
        self,
        step: Step,
        function: StepFunction,
        batch: DeviceBatch,
        inputs: tuple[Any, ...],
        **jit_options: Any,
    ) -> jax.stages.Compiled:
        """Returns a cached or newly compiled executable.

        Args:
            step: The same in every call.
            function: The method of `step` to compile.
            batch: Determines the attention kernel and the micro-batch size.
            inputs: The method's arguments, concrete or abstract.
            **jit_options: Passed to `jax.jit`.
        """
        key: tuple[Any, ...] = (function, batch.kernel, batch.arrays["tokens"].shape)
        if function == "score":  # reference weights may have a lower precision
            key += tuple(param.dtype for param in inputs[0].values())
        if key not in self._executables:
            start_time = time.perf_counter()
            spec = step.spec.with_execution(attention=batch.kernel)
            step = dataclasses.replace(step, spec=spec, micro_batch_size=batch.micro_batch_size)
            with spec.execution.precision.enter_tracing(self._mesh):
                lowered = jax.jit(getattr(step, function), **jit_options).lower(*inputs)
            executable = lowered.compile(get_compiler_options(self._mesh.devices.flat[0].platform))
            if function == "train" and spec.execution.precision is FP8:
                _warn_without_fp8_kernels(executable)
            self._executables[key] = executable
            self.compile_seconds += time.perf_counter() - start_time
        if function != self._last_function:
            release_memory()
        self._last_function = function
        return self._executables[key]


def _warn_without_fp8_kernels(executable: jax.stages.Compiled) -> None:
    if "$f8" not in (executable.as_text() or ""):
        log_warning(
            "The compiler chose no fp8 kernel of cuBLAS for this step, so bfloat16 will be faster."
        )
