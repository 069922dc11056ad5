"""A run directory on a disk or in a bucket: its ownership, its checkpoints and its metrics."""

import itertools
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jaxllm import storage
from jaxllm.config import CheckpointConfig, Config
from jaxllm.console import log_warning
from jaxllm.errors import TrainingError, UserError
from jaxllm.parallel import hosts
from jaxllm.runs.best import choose_better
from jaxllm.runs.checkpoint import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    UNFINISHED_SUFFIX,
    Checkpoint,
    CorruptCheckpointError,
    check_orbax_access,
    delete_checkpoint,
    move_checkpoint,
)
from jaxllm.runs.metrics import MetricsRecord, read_metrics, write_metrics
from jaxllm.storage import AnyPath

# How the files that jaxllm writes begin.
_MANIFEST_PATTERN = r'\A\{\s*"format_version": \d+,\s*"checksums"'
_CONFIG_PATTERN = r"(?s)\Aout: .*\nobjective: "
_QUARANTINE_DIRECTORY = "damaged"  # inside checkpoints/
_NEW_OUT_HINT = "Choose a new directory for out."


class RunDirectory:
    """The files of one run. The directory need not exist.

    Attributes:
        path: The directory.
        marker: The file that identifies the directory as a run, with the run's id.
        config: The resolved config.
        metrics: The metrics of this run.
        ancestor_metrics: The metrics of the runs that this one branched from.
        checkpoints: The directory with one checkpoint per saved step.
        hf: The final Hugging Face export.
        report: The HTML report.
        tensorboard: The directory of TensorBoard events.
    """

    def __init__(self, path: str | AnyPath) -> None:
        self.path = storage.resolve_path(path)
        # Undecodable bytes appear as surrogates, and Orbax cannot open such a path.
        if any("\ud800" <= character <= "\udfff" for character in str(self.path)):
            raise UserError(
                f"The path {str(self.path)!a} is not in this system's encoding. "
                "Rename it, or use a UTF-8 locale."
            )
        self.marker = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.ancestor_metrics = self.path / "earlier.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.hf = self.path / "hf"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self._owner_file = self.path / ".owner"
        self._owner_token = ""

    def check_usable(self) -> None:
        """Raises `UserError` if training here would overwrite a user's file or a finished model."""
        storage.check_replaceable(self.marker, storage.RUN_MARKER)
        storage.check_replaceable(self._owner_file, storage.TOKEN_MARKER)
        storage.check_replaceable(self.path / ".lock")
        if not storage.is_missing_or_empty(self.marker):
            if self.hf.exists() and not self.list_steps():
                raise UserError(
                    f"{self.path} contains a finished model, but no checkpoint. {_NEW_OUT_HINT}"
                )
            return
        # A run that has lost its marker is recognized by its manifests and its config.
        manifests = (self.checkpoints / str(step) / MANIFEST_FILE for step in self.list_steps())
        if any(storage.is_written_by_jaxllm(path, _MANIFEST_PATTERN) for path in manifests):
            storage.check_replaceable(self.config, _CONFIG_PATTERN)
            return
        output_paths = (
            self.config,
            self.metrics,
            self.ancestor_metrics,
            self.checkpoints,
            self.hf,
            self.report,
        )
        for path in output_paths:
            if path.exists():
                raise UserError(
                    f"{self.path} is not a jaxllm run, but contains {path.name}. {_NEW_OUT_HINT}"
                )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Takes exclusive ownership of the directory. All hosts must call this together.

        Raises:
            UserError: If another process owns the directory, or a host cannot write to it.
        """
        with ExitStack() as stack:
            self._owner_token = hosts.run_on_primary_and_broadcast(lambda: self._acquire(stack))
            hosts.run_and_all_gather(self._check_shared)
            if storage.is_in_bucket(self.path):
                check_orbax_access(self.path / f".probe-{self._owner_token}")
            yield

    def check_owned(self) -> None:
        """Buckets have no locks, so the newest process becomes the owner, and older ones stop."""
        if storage.is_in_bucket(self.path) and self._owner_file.read_text() != self._owner_token:
            raise TrainingError(f"Another run has taken over {self.path}, so this one stops.")

    def _acquire(self, stack: ExitStack) -> str:
        """Locks the directory until `stack` closes, and returns the new owner token."""
        if isinstance(self.path, Path) and self.path.is_file():
            raise UserError(f"out={self.path} is a file. {_NEW_OUT_HINT}")
        storage.check_writable(self.path)
        self.check_usable()
        if isinstance(self.path, Path):
            try:
                # The operating system releases the lock even if this process is killed.
                stack.enter_context(FileLock(self.path / ".lock", blocking=False))
            except Timeout:
                raise UserError(
                    f"Another process is training in {self.path}. Stop it, or choose another out."
                ) from None
        token = uuid.uuid4().hex
        self._owner_file.write_text(token)
        self._delete_partial_writes()
        return token

    def _delete_partial_writes(self) -> None:
        storage.clear_unfinished(self.path)
        storage.clear_unfinished(self.checkpoints)
        marker_names = [path.name for path in self.checkpoints.glob(f"[0-9]*{UNFINISHED_SUFFIX}")]
        for name in marker_names:
            directory = self.checkpoints / name.removesuffix(UNFINISHED_SUFFIX)
            if not (directory / MANIFEST_FILE).exists():
                delete_checkpoint(directory)
            (self.checkpoints / name).unlink(missing_ok=True)

    def _check_shared(self) -> None:
        if not self._owner_file.exists() or self._owner_file.read_text() != self._owner_token:
            raise UserError(
                f"The hosts do not share {self.path}. "
                "Set out to a bucket, or to a disk that all hosts mount."
            )
        if hosts.get_host_index() != 0:
            storage.check_writable(self.path)

    def _is_checkpoint(self) -> bool:
        """Returns whether the path names one checkpoint instead of a run."""
        return (self.path / MANIFEST_FILE).exists()

    def list_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in ascending order."""
        names = {path.name for path in self.checkpoints.glob("*")}
        return sorted(
            int(name)
            for name in names
            if name.isdecimal() and name + UNFINISHED_SUFFIX not in names
        )

    def read_config(self) -> Config | None:
        """Reads the config that the run would resume with, without verifying any checkpoint.

        Returns:
            None if there is no checkpoint, or if the config is unreadable. `claim` and
            `open_latest_checkpoint` report such errors.
        """
        with suppress(Exception):
            if self._is_checkpoint() or self.list_steps():
                return Config.load(str(self.config))
        return None

    def open_latest_checkpoint(self) -> Checkpoint | None:
        """Opens the newest checkpoint that is not corrupt.

        Returns:
            None if the run has no checkpoints.

        Raises:
            UserError: If all checkpoints are corrupt.
        """
        steps = hosts.run_on_primary_and_broadcast(self.list_steps)
        for step in reversed(steps):
            try:
                return Checkpoint.open(self.checkpoints / str(step))
            except CorruptCheckpointError as error:
                if step == steps[0]:
                    raise UserError(
                        f"{error} No earlier one is left. Restore it, or choose a new out."
                    ) from None
                log_warning(f"{error} Trying the previous one.")
        return None

    def open_checkpoint(self, step: int | None = None) -> Checkpoint:
        """Opens a checkpoint of the run, or the path itself if that is a checkpoint.

        Args:
            step: The checkpoint's step. The default is the latest.

        Raises:
            UserError: If there is no such checkpoint.
        """
        if self._is_checkpoint():
            checkpoint = Checkpoint.open(self.path)
            if step not in (None, checkpoint.step):
                raise UserError(
                    f"{self.path} is the checkpoint of step {checkpoint.step}, not {step}. "
                    "Name the run directory."
                )
            return checkpoint
        if step is None and (latest := self.open_latest_checkpoint()):
            return latest
        steps = self.list_steps()
        if not steps:
            raise UserError(
                f"{self.path} holds no checkpoint. Name the `out` directory of a run that has "
                "saved one."
            )
        if step not in steps:
            available = ", ".join(map(str, steps))
            raise UserError(f"{self.path} has no checkpoint of step {step}. It has: {available}.")
        return Checkpoint.open(self.checkpoints / str(step))

    def open_model_checkpoint(self, step: int | None = None) -> Checkpoint:
        """Is like `open_checkpoint`, but defaults to the best one if `checkpoint.best` is set."""
        checkpoint = self.open_checkpoint(step)
        if step is not None or self._is_checkpoint():
            return checkpoint
        best = self.find_best_record(checkpoint.config.checkpoint, checkpoint.progress)
        if best and best["step"] != checkpoint.step:
            return self.open_checkpoint(best["step"])
        return checkpoint

    def find_best_record(
        self, config: CheckpointConfig, progress: dict[str, Any]
    ) -> MetricsRecord | None:
        """Finds the best evaluation up to and including a checkpoint's step.

        Args:
            config: Names the metric and its goal.
            progress: The checkpoint's progress; empty for a new run.

        Returns:
            The evaluation's step and metric, or None if there is none.
        """
        if not (config.best and progress):
            return None
        best = progress.get("best")
        if best and config.best not in best:
            best = None  # checkpoint.best named another metric when this was saved
        # The evaluation of the checkpoint's step may have been rerun after the save.
        records = (record for record in self.read_metrics() if record["step"] == progress["step"])
        return choose_better(config, best, next(records, {}))

    def rewind(self, step: int, config_yaml: str) -> None:
        """Resets the directory to its state after a step.

        Args:
            step: The step to resume after, or 0. Later metrics are deleted. Later checkpoints
                are corrupt, and are quarantined.
            config_yaml: The new content of config.yaml.
        """
        if storage.is_missing_or_empty(self.marker):
            marker = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}
            storage.write_json(self.marker, marker)
        storage.write_text(self.config, config_yaml)
        records = [record for record in self.read_metrics() if record["step"] <= step]
        write_metrics(self.metrics, records)
        for saved_step in self.list_steps():
            if saved_step > step:
                self._quarantine_checkpoint(saved_step)

    def _quarantine_checkpoint(self, step: int) -> None:
        quarantine = self.checkpoints / _QUARANTINE_DIRECTORY
        storage.make_directory(quarantine)
        target = quarantine / str(step)
        suffixes = itertools.count(1)
        while target.exists():
            target = quarantine / f"{step}.{next(suffixes)}"
        move_checkpoint(self.checkpoints / str(step), target)

    def copy_ancestor_metrics(self, checkpoint: Checkpoint) -> None:
        """Copies the metrics up to another run's checkpoint, as that run may be deleted."""
        parent = RunDirectory(checkpoint.directory.parent.parent)
        if checkpoint.directory.parent != parent.checkpoints:
            return  # a copied checkpoint has no run around it
        records = [record for record in parent.read_history() if record["step"] <= checkpoint.step]
        write_metrics(self.ancestor_metrics, records)

    def read_history(self) -> list[MetricsRecord]:
        """Returns the metrics of the runs that this one branched from, followed by this run's."""
        return read_metrics(self.ancestor_metrics) + self.read_metrics()

    def get_run_id(self) -> str:
        """Returns a unique id that is stable when the run resumes or moves."""
        return storage.read_json(self.marker)["id"]

    def amend_metrics(self, step: int, values: MetricsRecord) -> None:
        """Adds `values` to the record of `step`."""
        records = self.read_metrics()
        for record in records:
            if record["step"] == step:
                record.update(values)
        write_metrics(self.metrics, records)

    def read_metrics(self) -> list[MetricsRecord]:
        return read_metrics(self.metrics)
