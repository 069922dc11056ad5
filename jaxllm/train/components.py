"""The interfaces of what an objective adds to the engine: batch preparation and rollouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxllm.config import Config
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.prompts import PromptRecord
from jaxllm.data.layouts.sequences import Batch
from jaxllm.infer.device_model import DeviceModel
from jaxllm.model.spec import Params
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.train.device_loader import DeviceBatch
from jaxllm.train.step.loss import Loss, Predictions
from jaxllm.train.step.train_step import Step, TrainState

Functions = dict[str, Callable[..., Any]]  # passed to `Trainer`, by their names in the config
StepResult = tuple[TrainState, DeviceBatch, dict[str, Any]]  # next state, trained batch, metrics
ShouldStop = Callable[[], bool]


class EvalPrediction(NamedTuple):
    """A classifier's scores and class for each example, or each trained token's argmax and id."""

    predictions: NDArray
    label_ids: NDArray


ComputeMetrics = Callable[[EvalPrediction], Mapping[str, float]]


class StepRunner(Protocol):
    """The part of `Engine` that components and the evaluation call."""

    step: Step
    mesh: Mesh
    seed: int

    def load_batch(self, batches: Batches, step: int, prepare: bool = True) -> DeviceBatch: ...

    def train(
        self, state: TrainState, batch: DeviceBatch, step: int, learning_rate: float
    ) -> tuple[TrainState, dict[str, jax.Array]]: ...

    def evaluate(self, params: Params, batch: DeviceBatch) -> Loss: ...

    def predict(self, params: Params, batch: DeviceBatch) -> tuple[Loss, Predictions]: ...

    def score(self, params: Params, batch: DeviceBatch) -> jax.Array: ...

    def get_device_model(
        self, params: Params, tokenizer: Tokenizer, context_length: int
    ) -> DeviceModel: ...


class RunContext(NamedTuple):
    """What components read of a run. `ResolvedRun` documents the fields."""

    config: Config
    tokenizer: Tokenizer
    train: Batches
    eval: Batches | None
    remaining_steps: range
    saved_progress: dict[str, Any]
    init_directory: str | None
    base_model: str | None


class Component:
    """The lifecycle hooks of batch preparers and rollouts. Each does nothing by default."""

    def load_models(self, mesh: Mesh, user_config: Config, functions: Functions) -> None:
        """Loads auxiliary models, such as a teacher. It is called again if the mesh changes.

        Args:
            mesh: The devices to shard the models over.
            user_config: The settings that the user gave, without those from a checkpoint.
            functions: The rewards and tools that were passed to `Trainer`.
        """

    def get_frozen_shapes(self, runner: StepRunner) -> Any:
        """Returns abstract arrays for all that the component keeps on the devices."""
        return ()

    def on_train_begin(
        self, runner: StepRunner, run: RunContext, params: Params, checkpoint: Checkpoint | None
    ) -> None:
        """Is called with the parameters of `checkpoint`, or the initial ones if it is None.

        Args:
            runner: The engine.
            run: The run that is about to be trained or evaluated.
            params: Valid only during the call, since the next update donates them.
            checkpoint: The run's own, or the one that it branches from.
        """

    def get_checkpoint_arrays(self, runner: StepRunner) -> dict[str, Params]:
        """Returns further groups of arrays for every checkpoint."""
        return {}

    def get_frozen_arrays(self) -> dict[str, Params]:
        """Returns further groups of arrays that a run saves once."""
        return {}

    def get_progress(self, runner: StepRunner) -> dict[str, Any]:
        """Returns further entries for a checkpoint's progress.json."""
        return {}


class BatchPreparer(Component):
    """Adds what a loss needs to each batch. The base class adds nothing."""

    def prepare_eval_data(
        self, runner: StepRunner, run: RunContext, params: Params, batches: Batches
    ) -> None:
        """Is called before an evaluation on `batches` that are not the run's validation data."""

    def get_extra_arrays(self, batch: Batch, batches: Batches, step: int) -> Batch:
        """Returns further arrays for `batch`, which is this host's part of `step` of `batches`."""
        return {}

    def add_frozen_models(
        self, runner: StepRunner, batch: DeviceBatch, is_abstract: bool
    ) -> DeviceBatch:
        """Adds `FrozenModel` entries. With `is_abstract`, no model may have been loaded.

        Returns:
            `batch` with the models among its arrays; with `is_abstract`, as shapes.
        """
        return batch

    def add_batch_statistics(
        self, runner: StepRunner, params: Params, batch: DeviceBatch
    ) -> DeviceBatch:
        """Adds values that depend on the current `params` and on the global batch."""
        return batch


class Rollouts(Component, ABC):
    """Trains on the model's own completions of a batch of prompts."""

    samples: list[str]  # completions from the last step, for display

    @abstractmethod
    def get_largest_update(self) -> Batches:
        """Returns dummy batches with the largest shapes of an update, for memory planning."""

    @abstractmethod
    def get_prompts(self, batches: Batches, step: int) -> list[PromptRecord]: ...

    @abstractmethod
    def run_step(
        self,
        runner: StepRunner,
        state: TrainState,
        prompts: list[PromptRecord],
        step: int,
        learning_rate: float,
    ) -> StepResult: ...

    @abstractmethod
    def validate(
        self,
        runner: StepRunner,
        params: Params,
        batches: Batches,
        compute_metrics: ComputeMetrics | None,
        should_stop: ShouldStop,
    ) -> dict[str, float]:
        """Implements `Engine.validate` for batches of prompts."""


class Components(NamedTuple):
    preparer: BatchPreparer = BatchPreparer()
    rollouts: Rollouts | None = None

    def to_list(self) -> list[Component]:
        return [self.preparer, self.rollouts] if self.rollouts else [self.preparer]
