"""Runs the steps of any objective on the devices, with sharded state and sharded batches."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxllm.config.train import InitialWeights
from jaxllm.data.batching.batches import Batches
from jaxllm.infer.device_model import DeviceModel
from jaxllm.model.spec import Params, ParamSpec
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.train.compilation import StepCompiler, StepFunction
from jaxllm.train.components import Components, ComputeMetrics, ShouldStop, StepResult
from jaxllm.train.device_loader import DeviceBatch, DeviceLoader
from jaxllm.train.evaluation import evaluate_batches
from jaxllm.train.step.loss import Loss, Predictions
from jaxllm.train.step.optimizer import get_mup_scales
from jaxllm.train.step.train_step import Step, TrainState

_OUTPUT_PROJECTION_AXES = (("heads", "width"), ("mlp", "width"))


class Engine:
    """Shards and runs a `Step`. What is specific to an objective is in its `components`.

    Args:
        step: The pure functions to run.
        mesh: The devices to run them on.
        seed: Seeds the initial weights and dropout.
        initial_weights: Overrides of the default initialization.
        max_seq_len: See `DeviceLoader`.
        components: The objective's batch preparer and rollouts.
    """

    def __init__(
        self,
        step: Step,
        mesh: Mesh,
        seed: int,
        initial_weights: InitialWeights,
        max_seq_len: int = 0,
        components: Components | None = None,
    ) -> None:
        self.step = step
        self.mesh = mesh
        self.seed = seed
        self.components = components or Components()
        self._initial_weights = initial_weights
        self._loader = DeviceLoader(
            mesh, step.micro_batch_size, max_seq_len, step.spec.execution.attention
        )
        self._compiler = StepCompiler(mesh)
        self._replicated = NamedSharding(mesh, P())
        self.abstract_state = self._build_abstract_state()
        self._state_shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)

    @property
    def compile_seconds(self) -> float:
        return self._compiler.compile_seconds

    def init_state(self, params: Params | None = None) -> TrainState:
        """Returns the state before step 1, with `params` or else with random weights."""
        params = params or self.step.spec.initialize(self.seed, self.mesh, self._get_initial_std)
        init = jax.jit(self.step.init_optimizer_state, out_shardings=self._state_shardings[1:])
        return TrainState(params, *init(params))

    def fetch_inputs(self, batches: Batches, step: int) -> Any:
        """Returns the `inputs` of `run_step`. The prefetch thread calls it."""
        if self.components.rollouts:
            return self.components.rollouts.get_prompts(batches, step)
        return self.load_batch(batches, step)

    def run_step(
        self, state: TrainState, inputs: Any, step: int, learning_rate: float
    ) -> StepResult:
        """Runs one step of the training loop, which with rollouts may apply several updates.

        Args:
            state: The state before the step. It is donated.
            inputs: The result of `fetch_inputs`.
            step: The step's number, counted from 1.
            learning_rate: Applies to every update of the step.

        Returns:
            The next state, the batch that was trained on, and scalar metrics.
        """
        if self.components.rollouts:
            return self.components.rollouts.run_step(self, state, inputs, step, learning_rate)
        state, metrics = self.train(state, inputs, step, learning_rate)
        return state, inputs, metrics

    def validate(
        self,
        params: Params,
        batches: Batches,
        tokenizer: Tokenizer,
        compute_metrics: ComputeMetrics | None = None,
        should_stop: ShouldStop = lambda: False,
    ) -> dict[str, float]:
        """Evaluates `params` on one epoch of `batches`.

        Returns:
            Metrics whose names start with `eval_`, or none if `should_stop`, which is called
            after each batch, returns True.
        """
        rollouts = self.components.rollouts
        if rollouts:
            return rollouts.validate(self, params, batches, compute_metrics, should_stop)
        return evaluate_batches(self, params, batches, tokenizer, compute_metrics, should_stop)

    def load_batch(self, batches: Batches, step: int, prepare: bool = True) -> DeviceBatch:
        """Loads the batch of `step`. With `prepare`, it includes the batch preparer's entries."""
        if not prepare:
            return self._loader.load(batches, step, None)
        preparer = self.components.preparer
        batch = self._loader.load(batches, step, preparer.get_extra_arrays)
        return preparer.add_frozen_models(self, batch, is_abstract=False)

    def get_abstract_batch(self, batches: Batches) -> DeviceBatch:
        """Returns the largest shapes that `load_batch` gives, which suffice for compilation."""
        preparer = self.components.preparer
        batch = self._loader.get_abstract_batch(batches, preparer.get_extra_arrays)
        return preparer.add_frozen_models(self, batch, is_abstract=True)

    def train(
        self, state: TrainState, batch: DeviceBatch, step: int, learning_rate: float
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """Dispatches one update asynchronously. `state` is donated and must not be used again."""
        batch = self.components.preparer.add_batch_statistics(self, state.params, batch)
        seed = np.array([self.seed, step], np.uint32)
        return self.compile_train_step(batch)(state, batch.arrays, np.float32(learning_rate), seed)

    def evaluate(self, params: Params, batch: DeviceBatch) -> Loss:
        batch = self.components.preparer.add_batch_statistics(self, params, batch)
        return self._run_forward("evaluate", params, batch)

    def predict(self, params: Params, batch: DeviceBatch) -> tuple[Loss, Predictions]:
        batch = self.components.preparer.add_batch_statistics(self, params, batch)
        return self._run_forward("predict", params, batch)

    def score(self, params: Params, batch: DeviceBatch) -> jax.Array:
        return self._run_forward("score", params, batch)

    def get_device_model(
        self, params: Params, tokenizer: Tokenizer, context_length: int
    ) -> DeviceModel:
        """Wraps `params` without a copy. The result is valid until the next update donates them."""
        spec = self.step.spec.with_execution(remat="none")
        return DeviceModel(spec, tokenizer, context_length, params, self.mesh)

    def compile_train_step(self, batch: DeviceBatch) -> jax.stages.Compiled:
        inputs = (self.abstract_state, batch.arrays, np.float32(0), np.zeros(2, np.uint32))
        out_shardings = (self._state_shardings, self._replicated)
        return self._compiler.compile(
            self.step, "train", batch, inputs, donate_argnums=0, out_shardings=out_shardings
        )

    def measure_peak_bytes(self, batch: DeviceBatch) -> int:
        """Returns the compiled train step's bytes per device, or 0 if XLA cannot make it fit."""
        try:
            memory: Any = self.compile_train_step(batch).memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return 0
        output_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes + output_bytes

    def _run_forward(self, function: StepFunction, params: Params, batch: DeviceBatch) -> Any:
        inputs = (params, batch.arrays)
        executable = self._compiler.compile(
            self.step, function, batch, inputs, out_shardings=self._replicated
        )
        return executable(*inputs)

    def _get_initial_std(self, spec: ParamSpec) -> float:
        is_block_output = spec.role == "matrix" and spec.axes[-2:] in _OUTPUT_PROJECTION_AXES
        if self._initial_weights.zero_outputs and is_block_output:
            return 0.0  # each block starts as the identity
        if self._initial_weights.embedding_std and spec.role == "embedding":
            return self._initial_weights.embedding_std
        mup_scales = get_mup_scales(self.step.optimizer, self.step.spec.config)
        return spec.init_mean_and_std[1] * mup_scales.std.get(spec.role, 1)

    def _build_abstract_state(self) -> TrainState:
        """Shards optimizer state like the matching parameter. By default jit would replicate it."""
        params = self.step.spec.get_abstract_params(self.mesh)

        def add_sharding(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            matching_param = params.get(getattr(path[-1], "key", "")) if path else None
            sharding: Any = self._replicated
            if matching_param is not None and matching_param.shape == leaf.shape:
                sharding = matching_param.sharding
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        shapes = jax.eval_shape(self.step.init_optimizer_state, params)
        return TrainState(params, *jax.tree.map_with_path(add_sharding, shapes))
