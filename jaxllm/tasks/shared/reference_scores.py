"""Scores each reply once under the initial weights, and stores the scores in each checkpoint."""

import json
from collections.abc import Callable

import jax
import numpy as np
import optax
import xxhash
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from jaxllm.config import Config
from jaxllm.console import show_progress
from jaxllm.data.batching.batches import Batches
from jaxllm.data.batching.prefetch import prefetch_batches
from jaxllm.data.layouts.example_layouts import GroupedBatches
from jaxllm.data.layouts.sequences import Batch
from jaxllm.errors import UserError
from jaxllm.hub.load import open_model
from jaxllm.model.spec import Params
from jaxllm.runs import migration
from jaxllm.runs.checkpoint import REFERENCE_GROUP, Checkpoint
from jaxllm.tasks.shared.checksum import compute_checksum
from jaxllm.train.components import BatchPreparer, RunContext, StepRunner
from jaxllm.train.device_loader import DeviceBatch

BatchLocation = tuple[Batches, int]  # a source of batches, and a step
_MISSING_SCORES = (
    "The run stored the reference's scores when it began, "
    "but some of the remaining replies have none."
)


class ReferenceScores(BatchPreparer):
    """Adds `reference`, the objective's `score` under the initial weights, to each batch.

    A score is keyed by the hash of its sequence, so it depends on no file, order or batch size.

    Args:
        uses_reference: Returns whether a run with the given config stored reference scores.
    """

    def __init__(self, uses_reference: Callable[[Config], bool] = lambda config: True) -> None:
        self._uses_reference = uses_reference
        self._keys: NDArray[np.uint64] | None = None  # sorted
        self._scores: NDArray[np.float32] = np.zeros(0, np.float32)
        self._reference_fingerprint: NDArray[np.uint32] = np.zeros(
            0, np.uint32
        )  # of the reference model

    def on_train_begin(
        self, runner: StepRunner, run: RunContext, params: Params, checkpoint: Checkpoint | None
    ) -> None:
        locations = _list_all_batches(run.eval)
        if not run.saved_progress:
            locations = _list_remaining_batches(run) + locations
        if checkpoint:
            self._restore_scores(runner, checkpoint)
            self._score_missing(runner, run, params, locations)
        elif self._keys is None:
            self._reference_fingerprint = _compute_reference_fingerprint(runner, run, params)
            self._add_scores(runner, params, locations)

    def prepare_eval_data(
        self, runner: StepRunner, run: RunContext, params: Params, batches: Batches
    ) -> None:
        self._score_missing(runner, run, params, _list_all_batches(batches))

    def get_extra_arrays(self, batch: Batch, batches: Batches, step: int) -> Batch:
        scores = self._look_up_scores(batch)
        if scores is None:
            raise UserError(f"{_MISSING_SCORES} Start a new run with init.")
        return {"reference": scores}

    def get_checkpoint_arrays(self, runner: StepRunner) -> dict[str, Params]:
        assert self._keys is not None
        host_arrays = {
            "keys": self._keys.view("<u4"),
            "scores": self._scores,
            "identity": self._reference_fingerprint,
        }
        replicated = NamedSharding(runner.mesh, P())
        arrays = {
            name: jax.make_array_from_callback(array.shape, replicated, array.__getitem__)
            for name, array in host_arrays.items()
        }
        return {REFERENCE_GROUP: arrays}

    def _restore_scores(self, runner: StepRunner, checkpoint: Checkpoint) -> None:
        if not self._uses_reference(checkpoint.config):
            raise UserError(
                f"{checkpoint.directory} had a loss without a reference. Start a new run with init."
            )
        replicated = NamedSharding(runner.mesh, P())
        abstract_arrays = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=replicated)
            for name, array in checkpoint.read_shapes(REFERENCE_GROUP).items()
        }
        stored = jax.device_get(checkpoint.read(REFERENCE_GROUP, abstract_arrays))
        self._keys = np.array(stored["keys"]).view("<u8")
        self._scores = stored["scores"]
        self._reference_fingerprint = migration.get_reference_identity(stored)

    def _look_up_scores(self, batch: Batch) -> NDArray[np.float32] | None:
        """Returns scores of shape [example, side]: zeros before scoring, None if one is missing."""
        non_padding_mask = batch["weights"].any(2)
        scores = np.zeros(non_padding_mask.shape, np.float32)
        if self._keys is not None:
            keys = _hash_sequences(batch)[non_padding_mask]
            indices = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
            if (self._keys[indices] != keys).any():
                return None
            scores[non_padding_mask] = self._scores[indices]
        return scores

    def _score_missing(
        self, runner: StepRunner, run: RunContext, params: Params, locations: list[BatchLocation]
    ) -> None:
        """Scores the batches that lack a score. `params` may already have been trained."""
        missing = [
            (batches, step)
            for batches, step in locations
            if self._look_up_scores(batches.get_batch(step)) is None
        ]
        if not missing:
            return
        source = run.init_directory or run.config.init or ""
        spec = runner.step.spec
        trains_only_adapters = all(x.role == "adapter" for x in spec.trainable_specs.values())
        if trains_only_adapters and not run.base_model:  # the frozen weights are the reference
            zero_adapters = optax.tree.zeros_like(runner.step.get_trainable_params(params))
            reference_params = params | zero_adapters
        else:
            try:
                reference_params = open_model(source).load_weights(spec, runner.mesh, runner.seed)
            except UserError as error:
                raise UserError(
                    f"{_MISSING_SCORES} Scoring them needs the model in init. {error}"
                ) from None
        if not np.array_equal(
            _compute_reference_fingerprint(runner, run, reference_params),
            self._reference_fingerprint,
        ):
            raise UserError(
                f"{_MISSING_SCORES} {source}, with this run's model.rope_ settings, is not known "
                "to be that reference. Keep the data and the length as they were, or start a new "
                "run with init."
            )
        self._add_scores(runner, reference_params, missing)

    def _add_scores(
        self, runner: StepRunner, params: Params, locations: list[BatchLocation]
    ) -> None:
        """Updates the table only at the end, so that an interruption loses no stored score."""
        keys = [] if self._keys is None else [self._keys]
        scores = [self._scores]
        batch_count = len(locations)

        def load_batch(index: int) -> DeviceBatch:
            batches, step = locations[index]
            return runner.load_batch(batches, step, prepare=False)

        with (
            show_progress(batch_count, min_interval_seconds=10) as update_progress,
            prefetch_batches(load_batch, range(batch_count)) as device_batches,
        ):
            for index, device_batch in enumerate(device_batches):
                batch_scores = runner.score(params, device_batch)
                batches, step = locations[index]
                global_batch = batches.get_batch(step)
                non_padding_mask = global_batch["weights"].any(2)
                keys.append(_hash_sequences(global_batch)[non_padding_mask])
                scores.append(np.asarray(batch_scores)[: len(non_padding_mask)][non_padding_mask])
                status = f"Scored {index + 1:,} of {batch_count:,} batches under the reference"
                update_progress(index + 1, status)
        self._keys, first_indices = np.unique(np.concatenate(keys), return_index=True)
        self._scores = np.concatenate(scores)[first_indices]


def _compute_reference_fingerprint(
    runner: StepRunner, run: RunContext, params: Params
) -> NDArray[np.uint32]:
    """Returns a checksum of the reference weights, and a hash of the RoPE settings."""
    spec = runner.step.spec
    weights = [
        params[name]
        for name, param_spec in spec.param_specs.items()
        if param_spec.role != "adapter" or run.base_model
    ]
    rope_values = [
        value
        for name, value in sorted(spec.config)
        if name.startswith("rope_") and (value is not None or name == "rope_scaling")
    ]
    rope_hash = xxhash.xxh32_intdigest(json.dumps(rope_values).encode())
    return np.array([compute_checksum(weights, runner.mesh), rope_hash], np.uint32)


def _list_remaining_batches(run: RunContext) -> list[BatchLocation]:
    """Lists the run's remaining steps, unless one pass over every example is shorter."""
    remaining = [(run.train, step) for step in run.remaining_steps]
    return min(_list_all_batches(run.train), remaining, key=len)


def _list_all_batches(batches: Batches | None) -> list[BatchLocation]:
    """Covers every example once, whatever the mixture weights and `drop_last`."""
    if not batches:
        return []
    sources = [GroupedBatches([dataset], batches.batch_size) for dataset in batches.sources]
    return [(source, step + 1) for source in sources for step in range(source.steps_per_epoch)]


def _hash_sequences(batch: Batch) -> NDArray[np.uint64]:
    """Hashes each side of each example without its padding. The shape is [example, side]."""
    values = np.stack([batch["tokens"], batch["targets"], batch["weights"] > 0], axis=-1)
    values = values.astype("<i4")
    lengths = np.count_nonzero(batch["segments"], axis=-1)
    keys = [
        xxhash.xxh3_64_intdigest(values[index][: lengths[index]].tobytes())
        for index in np.ndindex(lengths.shape)
    ]
    return np.array(keys, "<u8").reshape(lengths.shape)
