"""Chooses the validation split from content alone, independent of the seed and `seq_len`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxllm import storage
from jaxllm.config import DataConfig
from jaxllm.console import log_warning
from jaxllm.data.store.cache import try_write_text
from jaxllm.data.store.token_store import TokenStore
from jaxllm.text.hashing import scramble

MAX_VALIDATION_TOKENS = 5_000_000
Spans = NDArray[np.int64]  # [span, 2] sorted and disjoint (start, stop) offsets in a store.


def get_validation_fraction(data: DataConfig, token_count: int) -> float:
    """Returns the fraction to hold out of training data with `token_count` tokens."""
    if data.eval:
        return 0
    if data.eval_fraction is not None:
        return data.eval_fraction
    return max(0.01, round(min(0.1, 8192 / token_count), 3))


def choose_validation_spans(stores: Sequence[TokenStore], fraction: float) -> list[Spans]:
    """Holds out the spans with the lowest hashes, up to `fraction` of the tokens.

    A span is a document, or a block of one that is too long, so a single book can be split too.
    Duplicates have the same hash and so are on the same side, also across stores.

    Returns:
        The validation spans of each store.
    """
    total_size = sum(len(store) for store in stores)
    target_size = min(round(fraction * total_size), MAX_VALIDATION_TOKENS)
    if not target_size:
        return [np.empty((0, 2), np.int64) for _ in stores]
    # The selection scans every document, so it is cached with the store.
    key = storage.compute_fingerprint([store.checksum for store in stores], target_size)
    cache_file = stores[0].directory / f"{key}.holdout"
    cached_edges = storage.read_json_or_none(cache_file)
    if cached_edges is not None:
        return [np.array(edges, np.int64).reshape(-1, 2) for edges in cached_edges]
    validation_spans = _select_spans(stores, total_size, target_size)
    try_write_text(cache_file, json.dumps([spans.ravel().tolist() for spans in validation_spans]))
    return validation_spans


def _select_spans(stores: Sequence[TokenStore], total_size: int, target_size: int) -> list[Spans]:
    candidates, hashes = _collect_candidates(stores, target_size)
    group_indices, group_sizes = _group_by_hash(candidates, hashes)
    if (group_sizes <= target_size).any():
        group_sizes[group_sizes > target_size] = 0
    cumulative_sizes = np.cumsum(group_sizes)
    is_first = cumulative_sizes == group_sizes
    is_within_target = (cumulative_sizes <= target_size) | is_first
    is_selected = (group_sizes > 0) & is_within_target & (cumulative_sizes < total_size)
    selected = candidates[is_selected[group_indices]]
    return [_merge_spans(selected[selected[:, 0] == index, 1:]) for index in range(len(stores))]


def _collect_candidates(
    stores: Sequence[TokenStore], target_size: int
) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Collects only the spans with the lowest hashes, so memory is bounded for any store size.

    Returns:
        [span, 3] (store index, start, stop), and [span] hashes.
    """
    block_size = target_size // min(max(target_size // 256, 1), 8)
    candidates = np.empty((0, 3), np.int64)
    candidate_hashes = np.empty(0, np.uint64)
    max_hash = np.uint64(2**64 - 1)
    for store_index, store in enumerate(stores):
        for starts, stops, hashes in _iter_blocks(store, block_size):
            is_low = hashes <= max_hash
            columns = [np.full(is_low.sum(), store_index), starts[is_low], stops[is_low]]
            candidates = np.concatenate([candidates, np.stack(columns, 1)])
            candidate_hashes = np.concatenate([candidate_hashes, hashes[is_low]])
            group_indices, group_sizes = _group_by_hash(candidates, candidate_hashes)
            # Text whose duplicates alone exceed the target stays in the training data.
            group_sizes[group_sizes > target_size] = 0
            keep_mask = np.cumsum(group_sizes) - group_sizes < 2 * target_size
            candidates = candidates[keep_mask[group_indices]]
            candidate_hashes = candidate_hashes[keep_mask[group_indices]]
            if not keep_mask.all():
                max_hash = candidate_hashes.max()
    return candidates, candidate_hashes


def _group_by_hash(candidates: NDArray, hashes: NDArray) -> tuple[NDArray, NDArray]:
    """Returns each span's group index, and each group's token count in the order of hashes."""
    _, group_indices = np.unique(hashes, return_inverse=True)
    return group_indices, np.bincount(group_indices, candidates[:, 2] - candidates[:, 1])


def find_unseen_spans(
    store: TokenStore, train_stores: Sequence[TokenStore], skipped: Counter[str]
) -> Spans:
    """Returns the documents that are not in `train_stores`, and counts the rest in `skipped`."""
    starts, lengths, hashes = store.read_document_table()
    is_duplicate = find_duplicates(store, hashes, train_stores, skipped)
    return _merge_spans(np.stack([starts, starts + lengths], 1)[~is_duplicate])


def find_duplicates(
    store: TokenStore,
    hashes: NDArray[np.uint64],
    train_stores: Sequence[TokenStore],
    skipped: Counter[str],
) -> NDArray[np.bool_]:
    """Finds the validation documents that have an exact duplicate in the training data.

    They are removed from the validation side, so that data.eval never changes what is trained on.

    Args:
        store: The validation store, which caches the result.
        hashes: [document] hashes of the validation documents.
        train_stores: The training data.
        skipped: Receives the number of duplicates.

    Returns:
        [document] whether to remove each. If all are duplicates, none is removed.
    """
    key = storage.compute_fingerprint([other.checksum for other in train_stores], len(hashes))
    cache_file = store.directory / f"{key}.copies"
    is_duplicate = np.zeros(len(hashes), bool)
    cached_indices = storage.read_json_or_none(cache_file)
    if cached_indices is not None:
        is_duplicate[cached_indices] = True
    else:
        for train_store in train_stores:
            for _, _, train_hashes in train_store.iter_document_tables():
                is_duplicate |= np.isin(hashes, train_hashes)
        try_write_text(cache_file, json.dumps(np.flatnonzero(is_duplicate).tolist()))
    if is_duplicate.all():
        log_warning(
            "All of data.eval is also in data.train, so its loss says nothing about unseen text."
        )
        return ~is_duplicate
    skipped += Counter({"copy of a training example, in data.eval": int(is_duplicate.sum())})
    return is_duplicate


def get_remaining_spans(store: TokenStore, spans: Spans) -> Spans:
    gaps = np.concatenate([[0], spans.ravel(), [len(store)]]).reshape(-1, 2)
    return gaps[gaps[:, 0] < gaps[:, 1]]


def _iter_blocks(
    store: TokenStore, block_size: int
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.uint64]]]:
    """Splits documents into blocks, and yields their starts, stops and hashes for each shard."""
    for starts, lengths, hashes in store.iter_document_tables():
        block_counts = -(-lengths // block_size)
        document_indices = np.repeat(np.arange(len(starts)), block_counts)
        first_blocks = np.cumsum(block_counts) - block_counts
        block_indices = np.arange(len(document_indices)) - first_blocks[document_indices]
        block_starts = starts[document_indices] + block_indices * block_size
        block_stops = np.minimum(block_starts + block_size, (starts + lengths)[document_indices])
        block_hashes = scramble(hashes[document_indices] + block_indices.astype(np.uint64))
        yield block_starts, block_stops, block_hashes


def _merge_spans(spans: Spans) -> Spans:
    edges, counts = np.unique(spans, return_counts=True)
    return edges[counts == 1].reshape(-1, 2)
