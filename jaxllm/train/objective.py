"""The base class of objectives. Each module in `tasks/` implements one."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from jaxtyping import Array, PRNGKeyArray

from jaxllm.config import Config
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.sequences import Batch, SequenceDataset
from jaxllm.data.prepare.corpus import Corpus
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.prepare.holdout import Spans
from jaxllm.data.store.token_store import TokenStore
from jaxllm.infer.device_model import DeviceModel
from jaxllm.model.decoder import Decoder
from jaxllm.parallel.accelerators import Topology
from jaxllm.text.records.fields import Record
from jaxllm.train.components import Components
from jaxllm.train.step.loss import Loss, Predictions
from jaxllm.train.step.step_objective import EvaluationSpec

SEQUENCES = "sequences"


class Constraints(NamedTuple):
    """The configs that an objective accepts."""

    layouts: tuple[str, ...]  # the values of `data.layout`, the default first
    supported_settings: tuple[str, ...] = ()  # among those that only some objectives support
    requires_init: bool = False  # needs a trained model, and rejects a custom loss
    allows_fp8: bool = True


class Defaults(NamedTuple):
    """Values for settings that the user leaves unset."""

    full_finetuning_lr: float = 5e-5  # `optimizer.lr` with `init`
    lora_lr: float = 1e-4  # `optimizer.lr` with `lora.rank`
    max_epochs: int = 4  # beyond four epochs, repeated text stops reducing the loss


class BatchFormat(NamedTuple):
    """What one entry of a batch holds."""

    unit: str = SEQUENCES  # what `train.batch_size` counts
    side_count: int = 1  # sequences per entry; 2 for a preference pair
    typical_document_length: int | None = None  # in tokens, if a sequence packs several documents
    completion_count: int = 0  # completions sampled per prompt; 0 without rollouts


class Objective(ABC):
    """Defines a training task: its data, its defaults, its loss and its evaluation.

    Attributes:
        settings_key: The config section that holds the objective's settings, if it has any.
            A subclass inherits it, whatever name the subclass is registered under.
        settings: The values of that section.
        dataset_format: How records are read and tokenized.
        highlights_targets: Whether `jaxllm data show` highlights the trained tokens.
        has_value_head: Whether the model gets a scalar head beside its LM head.
    """

    settings_key: ClassVar[str | None] = None
    constraints: Constraints
    defaults = Defaults()
    dataset_format: DatasetFormat
    batch_format = BatchFormat()
    evaluation = EvaluationSpec()
    highlights_targets = False
    has_value_head = False

    def __init__(self, settings: Any = None) -> None:
        self.settings = settings

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(getattr(config, cls.settings_key) if cls.settings_key else None)

    # Settings

    def validate_config(self, config: Config) -> None:  # noqa: B027
        """Raises `UserError` for invalid settings that `constraints` cannot describe."""

    @abstractmethod
    def get_default_sizes(
        self, config: Config, corpus: Corpus, batch_tokens: int, topology: Topology
    ) -> dict[str, Any]:
        """Chooses sizes for about `batch_tokens` tokens per step.

        Returns:
            Values by dotted key, at least `data.layout`, `data.seq_len` and `train.batch_size`.
        """

    def get_planning_sizes(self, seq_len: int) -> dict[str, Any]:
        """Returns the settings that `jaxllm plan` assumes without data."""
        return {"train.batch_size": 32}

    def describe(self, config: Config, batches: Batches) -> Iterator[str]:
        """Yields the objective's lines of the summary that precedes a run."""
        yield from ()

    # Data

    @abstractmethod
    def choose_validation_spans(self, stores: Sequence[TokenStore], fraction: float) -> list[Spans]:
        """Returns the validation spans of each store."""

    @abstractmethod
    def build_datasets(
        self, config: Config, corpus: Corpus, validation_spans: list[Spans], skipped: Counter[str]
    ) -> tuple[Sequence[SequenceDataset], Sequence[SequenceDataset]]:
        """Lays out the tokens of `corpus` as sequences.

        Args:
            config: The settings, with all sizes resolved.
            corpus: The token stores.
            validation_spans: The result of `choose_validation_spans`.
            skipped: Receives the count of skipped examples by reason.

        Returns:
            The training dataset of each source, and the validation datasets.
        """

    def get_eval_seq_len(self, config: Config, corpus: Corpus) -> int | None:
        """Returns the sequence length for a `corpus.eval` that `data.seq_len` was not sized to."""
        return config.data.seq_len

    # Computation

    @abstractmethod
    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        """Sums the loss and its metrics over a micro-batch.

        Args:
            model: The model with the current parameters.
            batch: A micro-batch. An entry of zeros is padding, and must add nothing to any sum.
            key: The dropout key, or None in evaluation.
        """

    @abstractmethod
    def predict(self, model: Decoder, batch: Batch) -> Predictions:
        """Returns the inputs of `compute_metrics` for a micro-batch."""

    def score(self, model: Decoder, batch: Batch) -> Array:
        """Returns per-example values for the components, such as reference log-probabilities.

        Returns:
            An array whose leading axis is the examples of the micro-batch `batch`.
        """
        raise TypeError(f"{type(self).__name__} does not implement score")

    def build_components(self, config: Config) -> Components:
        """Returns the batch preparer and the rollouts that the engine is composed with."""
        return Components()

    @abstractmethod
    def predict_records(
        self, model: DeviceModel, config: Config, records: list[Record], **options: Any
    ) -> list[dict[str, Any]]:
        """Implements `Trainer.predict`.

        Args:
            model: The trained model.
            config: The run's settings.
            records: The inputs.
            **options: Those of `Model.generate`.

        Returns:
            One result for each record.
        """
