"""Distillation (Hinton et al., 2015) on text, chats or student samples (Agarwal et al., 2024)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

from jaxtyping import PRNGKeyArray

from jaxllm.config import Config
from jaxllm.config.align import DistillConfig
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.prompts import InMemoryDataset, PromptRecord
from jaxllm.data.layouts.sequences import Batch, SequenceDataset
from jaxllm.data.prepare.corpus import Corpus
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.prepare.holdout import Spans
from jaxllm.data.store.token_store import TokenStore
from jaxllm.errors import UserError
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.episodes import Episode
from jaxllm.kernels.divergence import compute_kl_divergence
from jaxllm.model.decoder import Decoder
from jaxllm.model.spec import Params
from jaxllm.parallel.accelerators import Topology
from jaxllm.tasks.pretrain import Pretrain
from jaxllm.tasks.rl.sampling import (
    PromptObjective,
    SamplingRollouts,
    derive_step_seed,
    format_sample,
    summarize_episodes,
)
from jaxllm.tasks.sft import Sft
from jaxllm.tasks.shared.next_token import NextTokenObjective
from jaxllm.tasks.shared.teacher import Teacher, build_teacher, validate_teacher
from jaxllm.text.dataset_type import detect_dataset_type
from jaxllm.text.records.fields import Record
from jaxllm.train.components import Components, ComputeMetrics, ShouldStop, StepResult, StepRunner
from jaxllm.train.evaluation import evaluate_batches
from jaxllm.train.objective import Constraints, Objective
from jaxllm.train.step.loss import Loss
from jaxllm.train.step.train_step import TrainState


class Distill(NextTokenObjective):
    """Takes its data and its defaults from the objective that `distill.data` selects."""

    settings_key = "distill"
    settings: DistillConfig
    # These two apply until the type of the data is known. Records in memory then keep all
    # their fields, from which it is detected.
    constraints = Constraints(
        layouts=Pretrain.constraints.layouts + Sft.constraints.layouts,
        supported_settings=(
            Pretrain.constraints.supported_settings + Sft.constraints.supported_settings
        ),
        allows_fp8=False,
    )
    dataset_format = DatasetFormat(keeps_fields=True)

    def __init__(self, settings: DistillConfig) -> None:
        super().__init__(settings.model_copy(update={"data": settings.data or "text"}))
        data_classes: dict[str, type[Objective]] = {
            "text": Pretrain,
            "chats": Sft,
            "samples": _StudentSamples,
        }
        self._data_objective = data_classes[settings.data or "text"](settings)
        self.defaults = self._data_objective.defaults
        self.batch_format = self._data_objective.batch_format
        self.highlights_targets = self._data_objective.highlights_targets
        self.evaluation = self._data_objective.evaluation._replace(has_bits_per_byte=False)
        if settings.data:
            self.constraints = self._data_objective.constraints._replace(allows_fp8=False)
            self.dataset_format = self._data_objective.dataset_format

    @classmethod
    def from_config(cls, config: Config) -> Self:
        data_type = config.distill.data
        if data_type is None and config.data.sources:
            with suppress(UserError):  # preparing the corpus reports the error
                detected_type = detect_dataset_type(config.data.sources[0][0], config.data)
                data_type = "text" if detected_type == "text" else "chats"
        return cls(config.distill.model_copy(update={"data": data_type}))

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        """The sum of p log(p / q) over the vocabulary. p is the teacher's in the forward KL."""
        inputs = (batch["tokens"], batch["segments"], batch["positions"])
        teacher = build_teacher(batch, model)
        total = compute_kl_divergence(
            (model(*inputs, key), model.output_matrix),
            (teacher(*inputs), teacher.output_matrix),
            batch["weights"],
            model.execution.max_logits_per_chunk,
            self.settings.kl == "reverse",
        )
        return Loss(total, batch["weights"].sum(), {})

    def build_components(self, config: Config) -> Components:
        return self._data_objective.build_components(config)._replace(preparer=Teacher(config))

    def validate_config(self, config: Config) -> None:
        self._data_objective.validate_config(config)
        settings = self.settings
        if not (settings.teacher or config.resume_from):
            raise UserError(
                f"objective={config.objective} needs a model to learn from. Set distill.teacher."
            )
        if settings.data != "samples" and settings.max_tokens != DistillConfig().max_tokens:
            raise UserError(
                "distill.max_tokens limits the student's samples. "
                "Set distill.data=samples, or unset it."
            )

    def get_default_sizes(
        self, config: Config, corpus: Corpus, batch_tokens: int, topology: Topology
    ) -> dict[str, Any]:
        sizes = self._data_objective.get_default_sizes(config, corpus, batch_tokens, topology)
        return sizes | {"distill.data": self.settings.data}

    def get_planning_sizes(self, seq_len: int) -> dict[str, Any]:
        return self._data_objective.get_planning_sizes(seq_len)

    def describe(self, config: Config, batches: Batches) -> Iterator[str]:
        yield from self._data_objective.describe(config, batches)
        settings = self.settings
        yield f"Teacher   {settings.teacher}, by the {settings.kl} KL on {settings.data}"

    def choose_validation_spans(self, stores: Sequence[TokenStore], fraction: float) -> list[Spans]:
        return self._data_objective.choose_validation_spans(stores, fraction)

    def build_datasets(
        self, config: Config, corpus: Corpus, validation_spans: list[Spans], skipped: Counter[str]
    ) -> tuple[Sequence[SequenceDataset], Sequence[SequenceDataset]]:
        validate_teacher(config, corpus.tokenizer)
        return self._data_objective.build_datasets(config, corpus, validation_spans, skipped)

    def get_eval_seq_len(self, config: Config, corpus: Corpus) -> int | None:
        return self._data_objective.get_eval_seq_len(config, corpus)

    def predict_records(
        self, model: DeviceModel, config: Config, records: list[Record], **options: Any
    ) -> list[dict[str, Any]]:
        return self._data_objective.predict_records(model, config, records, **options)


class _StudentSamples(PromptObjective, NextTokenObjective):
    """The data of on-policy distillation: prompts, which the student completes."""

    defaults = Sft.defaults

    def build_components(self, config: Config) -> Components:
        return Components(rollouts=_StudentRollouts(config, self.settings.max_tokens))


class _StudentRollouts(SamplingRollouts):
    """Samples one completion per prompt at temperature 1, and applies one update."""

    def get_largest_update(self) -> Batches:
        return self._to_batches(self.build_longest_sequences(self.batch_size))

    def run_step(
        self,
        runner: StepRunner,
        state: TrainState,
        prompts: list[PromptRecord],
        step: int,
        learning_rate: float,
    ) -> StepResult:
        seed = derive_step_seed(runner.seed, step)
        episodes, batches = self._sample_batches(runner, state.params, prompts, seed)
        self.samples = [format_sample(prompts[0], episodes[0])]
        batch = runner.load_batch(batches, 1)
        state, metrics = runner.train(state, batch, step, learning_rate)
        return state, batch, {**metrics, **summarize_episodes(episodes)}

    def validate(
        self,
        runner: StepRunner,
        params: Params,
        batches: Batches,
        compute_metrics: ComputeMetrics | None,
        should_stop: ShouldStop,
    ) -> dict[str, float]:
        """Evaluates the loss on completions that are sampled with a fixed seed."""
        _, batches = self._sample_batches(runner, params, self.get_all_prompts(batches), seed=0)
        return evaluate_batches(
            runner, params, batches, self.tokenizer, compute_metrics, should_stop
        )

    def _sample_batches(
        self, runner: StepRunner, params: Params, prompts: list[PromptRecord], seed: int
    ) -> tuple[list[Episode], Batches]:
        episodes = self.sample_episodes(runner, params, prompts, 1, seed)
        return episodes, self._to_batches(self.build_sequences(prompts, episodes))

    def _to_batches(self, sequences: Batch) -> Batches:
        return Batches([InMemoryDataset(sequences)], self.batch_size)
