"""Reads the gradients of a real train step, so that tests can compare execution options."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxllm import Trainer
from jaxllm.data.batching.batches import Batches
from jaxllm.model.stacking import unstack_layers
from tests.support import make_tiny_config

BATCH_SIZE = 12


class StepResults(NamedTuple):
    loss: np.ndarray
    grad_norm: np.ndarray
    first_moments: dict  # Adam's, which after one unclipped step are a tenth of the gradients


class UnevenDataset:
    """Sequences with 1, 3, 20 and 32 targets, on which a mean of micro-batch means is wrong."""

    token_count = 56

    def __init__(self, dataset):
        self._dataset = dataset

    def __len__(self):
        return len(self._dataset)

    def take(self, indices):
        batch = self._dataset.take(indices)
        target_counts = np.array([1, 3, 20, 32])[indices % 4, None]
        batch["weights"] *= np.arange(32) < target_counts
        return batch


def load_uneven_batch(trainer):
    dataset = UnevenDataset(trainer.setup.train.sources[0])
    return trainer.engine.load_batch(Batches([dataset], BATCH_SIZE), 1)


def run_uneven_step(corpus, *settings, **execution_options):
    """Runs one unclipped step on an uneven batch, and asserts that the state is float32.

    Args:
        corpus: the path of the training text.
        *settings: overrides of the tiny config.
        **execution_options: overrides of the planner's `Execution`.

    Returns:
        The `StepResults`, on the host.
    """
    config = make_tiny_config(
        corpus, f"train.batch_size={BATCH_SIZE}", "optimizer.max_grad_norm=0", *settings
    )
    trainer = Trainer(config)
    engine = trainer.engine
    spec = engine.step.spec.with_execution(**execution_options)
    engine.step = dataclasses.replace(engine.step, spec=spec)
    state, metrics = engine.train(engine.init_state(), load_uneven_batch(trainer), 1, 0.0)
    assert {leaf.dtype for leaf in jax.tree.leaves(state) if leaf.ndim} == {np.dtype("float32")}
    first_moments = unstack_layers(state.optimizer["adam"].mu)
    return jax.device_get(StepResults(metrics["loss"], metrics["grad_norm"], first_moments))


def assert_trees_close(actual_tree, expected_tree):
    """Compares the leaves, each to within 1e-5 of its largest expected magnitude."""

    def assert_leaves_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())

    jax.tree.map(assert_leaves_close, actual_tree, expected_tree)


def make_non_finite_batch(batch):
    return batch._replace(arrays=batch.arrays | {"weights": batch.arrays["weights"] * np.inf})
