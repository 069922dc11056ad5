"""A run with every setting resolved, and its schedule of logging, evaluation and checkpoints."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.data.batching.batches import Batches
from jaxllm.data.prepare.corpus import Corpus
from jaxllm.data.prepare.holdout import Spans
from jaxllm.hub.load import SavedModel
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.runs.metrics import MetricsRecord
from jaxllm.train.components import RunContext
from jaxllm.train.objective import Objective
from jaxllm.train.setup import data_state
from jaxllm.train.step.optimizer import to_step_count


@dataclass(frozen=True)
class ResolvedRun:
    """The result of `resolve_run`.

    Attributes:
        steps: The last step of the run.
        checkpoint: The run's latest checkpoint, or the one that it branches from.
        validation_spans: The held-out part of each training source.
        init: The model to start from, if there is no checkpoint.
        skipped: The count of skipped records and examples, by reason.
        saved_progress: The progress of `checkpoint`, or empty if that belongs to another run.
        eval_sets: The batches of `data.eval_sets`, by name.
    """

    config: Config
    objective: Objective
    corpus: Corpus
    train: Batches
    eval: Batches | None
    steps: int
    checkpoint: Checkpoint | None
    validation_spans: list[Spans]
    init: SavedModel | None
    skipped: Counter[str]
    saved_progress: dict[str, Any]
    eval_sets: dict[str, Batches]

    @property
    def is_finished(self) -> bool:
        return self.completed_steps >= self.steps or self.saved_progress.get("stopped", False)

    @property
    def completed_steps(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def remaining_steps(self) -> range:
        return range(self.completed_steps + 1, self.steps + 1)

    @property
    def base_model(self) -> str | None:
        """The base model, if the run continues training a peft adapter from `init`."""
        if self.checkpoint:
            return self.checkpoint.progress["base"]
        if self.init and self.init.adapter.continues_training and self.config.lora.rank:
            return self.init.adapter.base
        return None

    @property
    def init_directory(self) -> str | None:
        """The absolute path of `init`, since a relative one depends on the working directory."""
        if self.checkpoint:
            return self.checkpoint.progress["init"]
        if not self.config.init:
            return None
        directory = storage.resolve_path(self.config.init)
        return str(directory) if directory.exists() else None

    @property
    def context(self) -> RunContext:
        return RunContext(
            config=self.config,
            tokenizer=self.corpus.tokenizer,
            train=self.train,
            eval=self.eval,
            remaining_steps=self.remaining_steps,
            saved_progress=self.saved_progress,
            init_directory=self.init_directory,
            base_model=self.base_model,
        )

    def should_log(self, step: int) -> bool:
        is_due = step == 1 or step % self.config.train.log_every == 0
        return is_due or self.should_evaluate(step) or self.should_save(step)

    def should_evaluate(self, step: int) -> bool:
        if self.eval is None:
            return False
        interval = self.config.train.eval_every
        if interval == "epoch":
            is_due = (step - self.train.count_steps_for_epochs(1)) % self.train.steps_per_epoch == 0
        else:
            is_due = step % (interval or self.steps) == 0
        return is_due or step == self.steps

    def should_save(self, step: int) -> bool:
        is_due = step % self.config.checkpoint.every == 0
        return is_due or step == self.steps or self.is_milestone(step)

    def is_milestone(self, step: int) -> bool:
        """Returns whether the checkpoint of `step` is never deleted."""
        keep_interval = self.config.checkpoint.keep_every
        if keep_interval is not None and step % keep_interval == 0:
            return True
        # A longer run can branch from the last step before the learning rate decays.
        optimizer = self.config.optimizer
        warmup_steps = to_step_count(optimizer.warmup, self.steps)
        decay_steps = to_step_count(optimizer.decay, self.steps)
        return optimizer.schedule == "wsd" and step == max(warmup_steps, self.steps - decay_steps)

    def get_progress(self, record: MetricsRecord) -> dict[str, Any]:
        """Returns the run's entries of progress.json, for a checkpoint at the step of `record`."""
        return {
            "step": record["step"],
            "tokens": record["tokens"],
            "skipped_steps": record["skipped_steps"],
            "steps": self.steps,
            "corpus": self.corpus.to_record(),
            "init": self.init_directory,
            "base": self.base_model,
            **data_state.serialize_data_state(
                self.corpus, self.train, self.validation_spans, record["step"]
            ),
            "eval_copies": self.corpus.eval_copies,
        }
