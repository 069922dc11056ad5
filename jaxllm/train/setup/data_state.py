"""A run's offset in each source: its checkpoint record, and how a branch continues from it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxllm.config import Config
from jaxllm.console import log_warning
from jaxllm.data.batching.batches import Batches, DataOffset
from jaxllm.data.batching.windows import choose_window
from jaxllm.data.layouts.sequences import SequenceDataset
from jaxllm.data.prepare.corpus import Corpus
from jaxllm.data.prepare.holdout import Spans
from jaxllm.errors import UserError
from jaxllm.parallel import hosts
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.text.files.listing import LISTED_DIGEST_PREFIX
from jaxllm.train.objective import Objective

SavedSource = dict[str, Any]  # An entry of "sources" in a checkpoint's progress record.
_STORED_KEY_BY_FIELD = {
    "step": "step",
    "tokens": "tokens",
    "shuffle_keys": "keys",
    "sample_offsets": "turns",
    "windows": "windows",
}


def serialize_data_state(
    corpus: Corpus, batches: Batches, validation_spans: list[Spans], step: int
) -> dict[str, Any]:
    """Serializes the data state after `step` steps.

    Returns:
        The "origin" and "sources" entries of a checkpoint's progress record.
    """
    start = batches.start_offset
    windows = start.windows or [None] * len(validation_spans)
    sample_offsets = batches.get_sample_offsets(step)
    saved_sources = [
        {
            "store": source.store.checksum,
            "rows": len(batches.sources[index]),
            "key": start.shuffle_keys[index],
            "turn": sample_offsets[index],
            "held": validation_spans[index].ravel().tolist(),
            "window": windows[index],
        }
        for index, source in enumerate(corpus.train)
    ]
    return {"origin": _serialize_offset(start), "sources": saved_sources}


def _serialize_offset(offset: DataOffset) -> dict[str, Any]:
    return {key: getattr(offset, field) for field, key in _STORED_KEY_BY_FIELD.items()}


def _deserialize_offset(stored: dict[str, Any]) -> DataOffset:
    fields = {field: stored[key] for field, key in _STORED_KEY_BY_FIELD.items() if key in stored}
    return DataOffset(**fields)


def resolve_validation_spans(
    config: Config, objective: Objective, corpus: Corpus, checkpoint: Checkpoint | None
) -> list[Spans]:
    """Resolves the validation split.

    A source keeps its validation spans in a new mixture, or the model would be evaluated on data
    that it was trained on.

    Returns:
        The validation spans of each training source.

    Raises:
        UserError: A new source contains a file that the checkpoint was trained on.
    """
    saved_sources = _match_saved_sources(corpus, checkpoint)
    saved_edges = [saved["held"] if saved else None for saved in saved_sources]
    if checkpoint and config.data.eval_fraction:
        saved_edges = _exclude_trained_files(config, corpus, checkpoint, saved_edges)

    def choose_new_spans() -> list[list[list[int]]]:
        stores = [source.store for source in corpus.train]
        fraction = config.data.eval_fraction or 0
        return [spans.tolist() for spans in objective.choose_validation_spans(stores, fraction)]

    new_spans = []
    if None in saved_edges:
        new_spans = hosts.run_on_primary_and_broadcast(choose_new_spans)
    return [
        np.array(new_spans[index] if edges is None else edges, np.int64).reshape(-1, 2)
        for index, edges in enumerate(saved_edges)
    ]


def _exclude_trained_files(
    config: Config, corpus: Corpus, checkpoint: Checkpoint, saved_edges: list[list[int] | None]
) -> list[list[int] | None]:
    """Ensures that no new split validates on a file that the checkpoint was trained on.

    Returns:
        `saved_edges`, with an empty split for each source whose files now tokenize differently.
    """
    trained_digests = _find_trained_digests(corpus, checkpoint)
    has_same_paths = (
        config.data.sources == checkpoint.config.data.sources
        and config.data.max_tokens == checkpoint.config.data.max_tokens
    )
    edges = list(saved_edges)
    leaked_names = []
    for index, source in enumerate(corpus.train):
        if edges[index] is not None:
            continue
        if has_same_paths and trained_digests.issuperset(source.files.values()):
            log_warning(
                f"{source.name} is tokenized differently now, so none of it is held out. "
                "Set data.eval to validate."
            )
            edges[index] = []
        else:
            leaked_names += [
                name for name, digest in source.files.items() if digest in trained_digests
            ]
    if leaked_names:
        raise UserError(
            f"{leaked_names[0]} was trained on before this branch, and a new split would validate "
            "on it. Keep the earlier files together as one source, "
            "data.train=[{path: EARLIER, weight: 1}, {path: NEW, weight: 1}]."
        )
    return edges


def _find_trained_digests(corpus: Corpus, checkpoint: Checkpoint) -> set[str]:
    saved_sources = checkpoint.progress["corpus"]["train"]
    saved_files = dict(file for source in saved_sources for file in source["files"])
    trained_digests = set(saved_files.values())
    # A digest from a listing is not comparable to a content digest, so there the base name decides.
    saved_base_names = {
        (name.rpartition("/")[2], digest.startswith(LISTED_DIGEST_PREFIX))
        for name, digest in saved_files.items()
    }
    for source in corpus.train:
        for name, digest in source.files.items():
            is_listed = digest.startswith(LISTED_DIGEST_PREFIX)
            if (name.rpartition("/")[2], not is_listed) in saved_base_names:
                trained_digests.add(digest)
    return trained_digests


def resolve_start_offset(
    config: Config,
    corpus: Corpus,
    datasets: Sequence[SequenceDataset],
    checkpoint: Checkpoint | None,
) -> DataOffset:
    """Resolves where the run's data order starts.

    Returns:
        The checkpoint's start offset if the data and the batch layout are unchanged. Otherwise an
        offset at which each source continues from its own saved position.
    """
    weights = config.data.weights or [1]
    batch_size = config.train.batch_size or 1
    windows = [
        choose_window(dataset, batch_size * weight / sum(weights)) if config.data.shuffle else None
        for dataset, weight in zip(datasets, weights, strict=True)
    ]
    if checkpoint is None:
        return DataOffset(0, 0, list(range(len(datasets))), [0] * len(datasets), windows)
    progress = checkpoint.progress
    saved_sources = _match_saved_sources(corpus, checkpoint)
    has_same_layout = _get_layout_settings(config) == _get_layout_settings(checkpoint.config)
    if saved_sources == progress["sources"] and has_same_layout:
        return _deserialize_offset(progress["origin"])

    first_unused_key = max(saved["key"] for saved in progress["sources"]) + 1
    shuffle_keys = []
    sample_offsets = []
    for index, saved in enumerate(saved_sources):
        if not saved:
            shuffle_keys.append(first_unused_key + index)
            sample_offsets.append(0)
            continue
        sequence_count = len(datasets[index])
        sample_offset = saved["turn"] * sequence_count // saved["rows"]
        shuffle_keys.append(saved["key"])
        sample_offsets.append(sample_offset)
        if sequence_count == saved["rows"]:
            windows[index] = saved["window"]
        elif sample_offset % sequence_count and config.data.shuffle:
            log_warning(
                f"{corpus.train[index].name} is cut into other rows now, so the rest of its epoch "
                "may repeat some text and omit some."
            )
    return DataOffset(checkpoint.step, progress["tokens"], shuffle_keys, sample_offsets, windows)


def _match_saved_sources(corpus: Corpus, checkpoint: Checkpoint | None) -> list[SavedSource | None]:
    """Returns the checkpoint's entry for each source, matched by tokens, not by name or order."""
    unmatched = list(checkpoint.progress["sources"]) if checkpoint else []
    matches = []
    for source in corpus.train:
        match = next(
            (saved for saved in unmatched if saved["store"] == source.store.checksum), None
        )
        matches.append(match)
        if match:
            unmatched.remove(match)
    return matches


def _get_layout_settings(config: Config) -> tuple[Any, ...]:
    data = config.data
    return (
        data.weights,
        data.layout,
        data.overlong,
        data.seq_len,
        data.stride,
        data.drop_last,
        config.train.batch_size,
    )
