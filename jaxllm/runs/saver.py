"""Saves a run's checkpoints in the background, one at a time, and deletes old ones."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self

import jax

from jaxllm.config import Config
from jaxllm.errors import TrainingError
from jaxllm.parallel import hosts
from jaxllm.parallel.runtime import release_memory
from jaxllm.runs.checkpoint import (
    FROZEN_DIRECTORY,
    SAVE_TOPIC,
    ArrayGroups,
    Checkpoint,
    begin_saving,
    delete_checkpoint,
    save_frozen_weights,
)
from jaxllm.runs.run_directory import RunDirectory
from jaxllm.text.tokenizer.tokenizer import Tokenizer

_MAX_ASYNC_CPU_BYTES = 1 << 29


class Saver:
    """A context manager whose exit waits for the last save, and raises if that failed.

    Args:
        run: The run directory.
        config: The run's resolved config.
        tokenizer: The run's tokenizer.
        is_milestone: Whether the checkpoint of a step is exempt from `checkpoint.keep`.
        latest: The checkpoint that the run resumes from, whose frozen weights are reused.
    """

    def __init__(
        self,
        run: RunDirectory,
        config: Config,
        tokenizer: Tokenizer,
        is_milestone: Callable[[int], bool],
        latest: Checkpoint | None,
    ) -> None:
        self._run = run
        self._config = config
        self._tokenizer = tokenizer
        self._is_milestone = is_milestone
        self._frozen_fingerprint = latest.frozen.fingerprint if latest and latest.frozen else None
        self._executor = ThreadPoolExecutor(1)
        self._pending_save: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()
        self.raise_if_failed()

    def save(
        self,
        groups: ArrayGroups,
        progress: dict[str, Any],
        get_frozen_groups: Callable[[], ArrayGroups],
    ) -> None:
        """Waits for the previous save, and starts a new one. All hosts must call this together.

        Args:
            groups: The arrays that training updates.
            progress: The content of progress.json.
            get_frozen_groups: Returns the arrays that training does not update. The first save
                stores them synchronously, so that no checkpoint exists without them.

        Raises:
            TrainingError: If the previous save failed, or this one cannot start.
        """
        self.raise_if_failed(wait=True)
        with self._report_save_errors():
            if not self._frozen_fingerprint:
                frozen_directory = self._run.checkpoints / FROZEN_DIRECTORY
                self._frozen_fingerprint = save_frozen_weights(
                    frozen_directory, get_frozen_groups()
                )
            directory = self._run.checkpoints / str(progress["step"])
            finish = begin_saving(
                directory, groups, progress, self._config, self._tokenizer, self._frozen_fingerprint
            )
        best_step = (progress.get("best") or {}).get("step")
        self._pending_save = self._executor.submit(self._finish_and_prune, finish, best_step)
        # On a CPU, the copy that is being written would add to the next step's memory.
        if jax.default_backend() == "cpu":
            byte_count = sum(array.nbytes for array in jax.tree.leaves(groups))
            if byte_count > _MAX_ASYNC_CPU_BYTES:
                self.raise_if_failed(wait=True)
                release_memory()

    def raise_if_failed(self, wait: bool = False) -> None:
        """Raises the error of a finished background save. With `wait`, blocks until it finishes."""
        pending_save = self._pending_save
        if pending_save and (wait or pending_save.done()):
            self._pending_save = None
            with self._report_save_errors():
                pending_save.result()

    def _finish_and_prune(self, finish: Callable[[], None], best_step: int | None) -> None:
        finish()
        hosts.run_on_primary_and_broadcast(lambda: self._prune_checkpoints(best_step), SAVE_TOPIC)

    def _prune_checkpoints(self, best_step: int | None) -> None:
        old_steps = self._run.list_steps()[: -self._config.checkpoint.keep]
        for step in old_steps:
            if step != best_step and not self._is_milestone(step):
                delete_checkpoint(self._run.checkpoints / str(step))

    @contextmanager
    def _report_save_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise TrainingError(
                f"Saving a checkpoint in {self._run.checkpoints} failed: {error}. "
                "The earlier ones are intact. Remove the cause, and run the same command to resume."
            ) from error
