"""Resolves the user's settings into a run: its data, its sizes and its length."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from jaxllm.config import ClusterConfig, Config, DataConfig
from jaxllm.config.data import to_path_list
from jaxllm.console import log_info
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.example_layouts import GroupedBatches
from jaxllm.data.layouts.sequences import SequenceDataset
from jaxllm.data.layouts.stream import StreamDataset
from jaxllm.data.prepare import holdout
from jaxllm.data.prepare.corpus import (
    Corpus,
    TokenizationChangedError,
    is_plain_text,
    prepare_extra_eval_corpus,
    reopen_corpus,
)
from jaxllm.data.prepare.dataset_format import PLAIN_TEXT, DatasetFormat
from jaxllm.errors import UserError, require_extra
from jaxllm.hub.init import InitSource, open_init_source
from jaxllm.model.families import get_family
from jaxllm.parallel import hosts
from jaxllm.parallel.accelerators import Topology
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.runs.resume import resolve_resumed_config
from jaxllm.text.records.documents import get_reading_options
from jaxllm.train.objective import Objective
from jaxllm.train.setup import data_state
from jaxllm.train.setup.defaults import choose_schedule, choose_sizes, choose_tuning_defaults
from jaxllm.train.setup.resolved_run import ResolvedRun
from jaxllm.train.setup.shared_corpus import prepare_on_primary, run_on_primary_first
from jaxllm.train.step.optimizer import to_step_count


def resolve_run(
    user_config: Config,
    latest_checkpoint: Checkpoint | None,
    get_objective: Callable[[Config], Objective],
    topology: Topology | None = None,
) -> ResolvedRun:
    """Prepares the data and resolves every unset setting.

    Settings are only added, each by the first source that determines it: the checkpoint or the
    initial model, then the corpus, then the batches.

    Args:
        user_config: The settings that the user gave.
        latest_checkpoint: The run's own latest checkpoint, if it resumes.
        get_objective: Builds and validates the objective of a config.
        topology: The devices to size the run for; by default, the local ones.

    Raises:
        UserError: For any error in the settings or the data, before anything is compiled.
    """
    topology = topology or Topology.from_local_devices()
    topology.build_mesh(user_config.mesh)  # validates the mesh settings
    if user_config.track.wandb:
        require_extra("wandb", "wandb", "track.wandb")
    # The cluster settings describe this launch, not the run.
    config = user_config.replace({"cluster": ClusterConfig().model_dump()})
    if latest_checkpoint:
        source = InitSource(resolve_resumed_config(config, latest_checkpoint), latest_checkpoint)
    else:
        source = open_init_source(config, not topology.has_real_devices)
    config, checkpoint, init = source
    parent = None if latest_checkpoint else checkpoint
    saved_progress = latest_checkpoint.progress if latest_checkpoint else {}
    objective = get_objective(config)
    get_family(config.model).validate_config(config.model)
    if config.data.weights and not (config.train.steps or config.train.tokens):
        raise UserError(
            "Weighted sources repeat, so they have no epochs. Set train.steps or train.tokens."
        )

    corpus = prepare_on_primary(
        partial(_prepare_corpus, source, objective.dataset_format, is_branch=parent is not None)
    )
    corpus.eval_copies = bool(saved_progress.get("eval_copies"))
    if not checkpoint:
        config = config.replace(choose_sizes(config, objective, corpus, topology))
        if init:
            tuning_defaults = choose_tuning_defaults(config, objective, init, corpus.tokenizer)
            config = config.replace(tuning_defaults)

    validation_spans = data_state.resolve_validation_spans(config, objective, corpus, checkpoint)
    skipped = Counter(corpus.summarize()["skipped"])
    build_datasets = partial(objective.build_datasets, config, corpus, validation_spans, skipped)
    train_datasets, eval_datasets = (
        run_on_primary_first(build_datasets) if corpus.eval else build_datasets()
    )
    train_batches = _build_train_batches(config, corpus, train_datasets, checkpoint)
    if config.checkpoint.best and not eval_datasets:
        raise UserError(
            "checkpoint.best needs validation data. Set data.eval, or a data.eval_fraction above 0."
        )
    eval_batches = _build_batches(config, eval_datasets) if eval_datasets else None

    steps, schedule = choose_schedule(config, objective, train_batches, eval_batches)
    if parent:
        _check_branch_length(config, parent, steps)
        # As a fraction of a longer run, the warm-up would start again.
        if "optimizer.warmup" not in user_config.given():
            parent_warmup = parent.config.optimizer.warmup
            schedule["optimizer.warmup"] = to_step_count(parent_warmup, parent.progress["steps"])
    if config.data.eval_sets and eval_batches is None:
        raise UserError(
            "data.eval_sets come on top of the run's own validation. "
            "Set data.eval or data.eval_fraction."
        )
    eval_sets = {
        name: _build_eval_set(config, objective, corpus, validation_spans, name, skipped)
        for name in config.data.eval_sets
    }
    return ResolvedRun(
        config=config.replace(schedule),
        objective=objective,
        corpus=corpus,
        train=train_batches,
        eval=eval_batches,
        steps=steps,
        checkpoint=checkpoint,
        validation_spans=validation_spans,
        init=init,
        skipped=skipped,
        saved_progress=saved_progress,
        eval_sets=eval_sets,
    )


def build_extra_eval_batches(setup: ResolvedRun, paths: list[str]) -> Batches:
    """Returns evaluation batches of `paths`, which are not part of the run's settings."""
    objective = setup.objective
    corpus = prepare_on_primary(
        lambda: prepare_extra_eval_corpus(
            setup.config, objective.dataset_format, setup.corpus.tokenizer, paths
        )
    )
    seq_len = objective.get_eval_seq_len(setup.config, corpus)
    config = setup.config.replace({"data.seq_len": seq_len})
    skipped: Counter[str] = Counter()
    _, datasets = objective.build_datasets(config, corpus, [], skipped)
    for reason, count in skipped.items():
        log_info(f"Skipped {reason}: {count:,}")
    return _build_batches(config, datasets)


def _check_branch_length(config: Config, parent: Checkpoint, steps: int) -> None:
    if steps <= parent.step:
        raise UserError(
            f"resume_from={config.resume_from} has done {parent.step:,} steps, and this run would "
            f"end at {steps:,}. Its length counts from the start of that run: raise train.steps, "
            "train.tokens or train.epochs."
        )


def _prepare_corpus(source: InitSource, dataset_format: DatasetFormat, is_branch: bool) -> Corpus:
    """Reopens the checkpoint's token stores, unless a branch reads its data differently."""
    checkpoint = source.checkpoint
    if checkpoint is None:
        return source.prepare_corpus(dataset_format)
    corpus_record = checkpoint.progress["corpus"]
    reopen = partial(
        reopen_corpus, source.config, checkpoint.tokenizer, corpus_record, dataset_format
    )
    if not is_branch:
        return reopen()
    if _get_read_settings(source.config.data) == _get_read_settings(checkpoint.config.data):
        with suppress(TokenizationChangedError):
            return reopen()
    return source.prepare_corpus(dataset_format)


def _get_read_settings(data: DataConfig) -> tuple[Any, ...]:
    return data.sources, data.encodings, data.max_tokens, get_reading_options(data)


def _build_eval_set(
    config: Config,
    objective: Objective,
    corpus: Corpus,
    validation_spans: list[holdout.Spans],
    name: str,
    skipped: Counter[str],
) -> Batches:
    """Returns the batches of `data.eval_sets[name]`, and adds its skip counts to `skipped`."""
    paths = to_path_list(config.data.eval_sets[name])
    # Any next-token objective can be evaluated on plain text, whatever it trains on.
    reads_plain_text = (
        objective.evaluation.has_bits_per_byte
        and hosts.run_on_primary_and_broadcast(
            lambda: is_plain_text(config, objective.dataset_format, paths)
        )
    )
    dataset_format = PLAIN_TEXT if reads_plain_text else objective.dataset_format
    eval_source = prepare_on_primary(
        partial(prepare_extra_eval_corpus, config, dataset_format, corpus.tokenizer, paths)
    ).eval
    seq_len = config.data.seq_len
    assert eval_source and seq_len and config.train.batch_size

    set_skipped: Counter[str] = Counter()
    if reads_plain_text:
        train_stores = []
        if objective.dataset_format == PLAIN_TEXT:
            train_stores = [source.store for source in corpus.train]
        spans = run_on_primary_first(
            lambda: holdout.find_unseen_spans(eval_source.store, train_stores, set_skipped)
        )
        dataset = StreamDataset(eval_source.store, spans, corpus.tokenizer, seq_len, seq_len)
        batches = Batches([dataset], config.train.batch_size)
    else:
        set_corpus = replace(corpus, eval=eval_source)
        _, datasets = objective.build_datasets(config, set_corpus, validation_spans, set_skipped)
        batches = _build_batches(config, datasets)
    for reason, count in set_skipped.items():
        if reason.endswith("data.eval"):
            skipped[f"{reason}_sets.{name}"] += count
    return batches


def _build_train_batches(
    config: Config,
    corpus: Corpus,
    datasets: Sequence[SequenceDataset],
    checkpoint: Checkpoint | None,
) -> Batches:
    data = config.data
    start_offset = data_state.resolve_start_offset(config, corpus, datasets, checkpoint)
    batches = _build_batches(
        config, datasets, config.seed, data.shuffle, data.drop_last, data.weights, start_offset
    )
    if data.drop_last and not batches.steps_per_epoch:
        raise UserError(
            f"{corpus.train[0].name} fills only {batches.sequence_count} sequences, so "
            "data.drop_last would drop all of it. "
            f"Lower train.batch_size ({batches.batch_size}) or data.seq_len ({data.seq_len})."
        )
    return batches


def _build_batches(
    config: Config, datasets: Sequence[SequenceDataset], *order_arguments: Any
) -> Batches:
    assert config.train.batch_size
    batches_class = GroupedBatches if config.data.layout == "grouped" else Batches
    return batches_class(datasets, config.train.batch_size, *order_arguments)
