"""Finds exact duplicates by hash, near-duplicates by MinHash LSH, and duplicate lines.

A document is removed if an earlier one is similar to it. That rule needs no clustering, and
therefore no table of the whole corpus.
"""

from collections.abc import Callable

import numpy as np
import xxhash
from rensa import RMinHash

from jaxllm.config.curate import DedupConfig
from jaxllm.curate.parts import INDEX_BITS
from jaxllm.curate.words import Words
from jaxllm.text.hashing import scramble

_PERMUTATION_COUNT = 128
_SIGNATURE_DTYPE = np.dtype([("digest", "<u8", 2), ("minhash", "<u4", _PERMUTATION_COUNT)])
_SHINGLE_SIZE = 5  # words, or characters of an unspaced script
_MIN_RECALL = 0.9  # the probability that a pair exactly at the threshold collides in some band
_PAIR_BATCH_SIZE = 1 << 15


def compute_signatures(words: Words, config: DedupConfig) -> np.ndarray:
    """Returns each text's 128-bit digest and, if `config.near` is set, its MinHash signature."""
    signatures = np.zeros(len(words.texts), _SIGNATURE_DTYPE)
    digests = b"".join(xxhash.xxh3_128_digest(text.strip().encode()) for text in words.texts)
    signatures["digest"] = np.frombuffer(digests, "<u8").reshape(-1, 2)
    if config.near is None:
        return signatures

    starts = np.arange(len(words.hashes))
    ends = np.minimum(starts + _SHINGLE_SIZE, words.word_offsets[1:][words.text_indices])
    # A text shorter than `_SHINGLE_SIZE` is one shingle.
    is_first_word = starts == words.word_offsets[words.text_indices]
    is_shingle = (ends - starts == _SHINGLE_SIZE) | is_first_word
    offsets = np.searchsorted(starts[is_shingle], words.word_offsets).astype(np.uint64)
    shingles = words.rolling_hash.hash_spans(starts[is_shingle], ends[is_shingle])
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(shingles, offsets, _PERMUTATION_COUNT, 0)
    signatures["minhash"] = matrix.to_rows()

    # Texts without words would all have one MinHash signature, so theirs derives from the digest.
    is_wordless = words.counts == 0
    salts = np.arange(_PERMUTATION_COUNT, dtype=np.uint64)
    signatures["minhash"][is_wordless] = scramble(signatures["digest"][is_wordless, :1] + salts)
    return signatures


def compute_lsh_keys(signatures: np.ndarray, config: DedupConfig) -> np.ndarray:
    """Computes the keys by which documents are paired for comparison.

    Returns:
        [documents, keys] The digest if `config.exact` is set, then the hash of each MinHash band.
    """
    columns = [np.zeros((len(signatures), 0), np.uint64)]
    if config.exact:
        columns.append(signatures["digest"][:, :1])
    if config.near is not None:
        band_size = _select_band_size(config.near)
        band_count = _PERMUTATION_COUNT // band_size
        hash_count = band_count * band_size
        salts = np.arange(hash_count, dtype=np.uint64) << 32
        salted = scramble(signatures["minhash"][:, :hash_count] + salts)
        columns.append(salted.reshape(len(signatures), band_count, band_size).sum(axis=2))
    return np.concatenate(columns, axis=1)


def _select_band_size(threshold: float) -> int:
    """Returns the largest band size that reaches `_MIN_RECALL` at a similarity of `threshold`."""
    return max(
        size
        for size in range(1, _PERMUTATION_COUNT + 1)
        if 1 - (1 - threshold**size) ** (_PERMUTATION_COUNT // size) >= _MIN_RECALL
    )


def _find_groups(sorted_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each key, the start index and the size of its group of equal keys."""
    _, starts, sizes = np.unique(sorted_keys, return_index=True, return_counts=True)
    return np.repeat(starts, sizes), np.repeat(sizes, sizes)


def _sort_unique_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((second, first))
    first = first[order]
    second = second[order]
    is_new = np.ones(len(order), bool)
    is_new[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return first[is_new], second[is_new]


def find_candidate_pairs(
    sorted_keys: np.ndarray, document_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs each document with the first and the previous one that has the same key.

    Unlike all pairs within a group, these grow linearly with the corpus.

    Returns:
        The id of the later document of each pair, and that of the earlier one.
    """
    group_starts, _ = _find_groups(sorted_keys)
    later = np.flatnonzero(group_starts != np.arange(len(sorted_keys)))
    earlier = np.concatenate([group_starts[later], later - 1])
    return _sort_unique_pairs(np.tile(document_ids[later], 2), document_ids[earlier])


def verify_candidate_pairs(
    document_indices: np.ndarray,
    earlier_ids: np.ndarray,
    signatures: np.ndarray,
    load_signatures: Callable[[int], np.ndarray],
    config: DedupConfig,
) -> dict[int, tuple[int, float | None]]:
    """Compares the signatures of one part's candidate pairs.

    Args:
        document_indices: [pairs] The later document's index within the part.
        earlier_ids: [pairs] The earlier document's corpus-wide id.
        signatures: The signatures of the part's documents.
        load_signatures: Returns the signatures of any part, given its index.
        config: The kinds of duplicate to find.

    Returns:
        By the index of each duplicate, the id of the earliest best match and the estimated Jaccard
        similarity, which is None for an exact duplicate.
    """
    earlier_ids, document_indices = _sort_unique_pairs(earlier_ids, document_indices)
    scores = np.zeros(len(document_indices))
    part_indices, earlier_indices = np.divmod(earlier_ids.astype(np.int64), 1 << INDEX_BITS)
    part_groups = np.unique(part_indices, return_index=True, return_counts=True)
    for part_index, start, count in zip(*part_groups, strict=True):
        part_signatures = load_signatures(int(part_index))
        for offset in range(start, start + count, _PAIR_BATCH_SIZE):
            batch = slice(offset, min(offset + _PAIR_BATCH_SIZE, start + count))
            later = signatures[document_indices[batch]]
            earlier = part_signatures[earlier_indices[batch]]
            is_exact = (later["digest"] == earlier["digest"]).all(axis=1) & config.exact
            similarities = (later["minhash"] == earlier["minhash"]).mean(axis=1)
            scores[batch] = np.where(is_exact, np.inf, similarities)

    duplicates: dict[int, tuple[int, float | None]] = {}
    matches = np.flatnonzero(scores >= (config.near or np.inf))
    for pair in matches[np.argsort(-scores[matches], kind="stable")]:
        similarity = None if scores[pair] > 1 else float(scores[pair])
        duplicates.setdefault(int(document_indices[pair]), (int(earlier_ids[pair]), similarity))
    return duplicates


def find_duplicate_lines(
    line_hashes: np.ndarray, document_ids: np.ndarray, max_document_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the lines that occur in more than `max_document_count` documents.

    Returns:
        The document id and the line hash of each occurrence, except that in the first document.
    """
    line_hashes, document_ids = _sort_unique_pairs(line_hashes, document_ids)
    group_starts, group_sizes = _find_groups(line_hashes)
    is_duplicate = (group_sizes > max_document_count) & (
        group_starts != np.arange(len(line_hashes))
    )
    return document_ids[is_duplicate], line_hashes[is_duplicate]
