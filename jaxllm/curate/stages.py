"""The tasks that workers run, in the order of the pipeline.

Tasks exchange data through files, and a task is skipped if its last output file exists.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import igzip

from jaxllm import storage
from jaxllm.config.curate import CurateConfig
from jaxllm.curate import classify, dedup, language, parts, rules
from jaxllm.curate.edit import edit_texts
from jaxllm.curate.lines import Lines
from jaxllm.curate.mask import mask_fields
from jaxllm.curate.overlap import OverlapIndex
from jaxllm.curate.read import Document, read_documents
from jaxllm.curate.report import FilterCounts
from jaxllm.curate.words import Words, iter_batches
from jaxllm.text.files.listing import File

CLASSIFIERS = ("quality", "harmful")
# The subdirectories of a job. They have one file for each part, except where noted.
STAGE_DIRECTORIES = (
    "part",  # the relative path of the part's Arrow file
    "examined",  # the annotations after filtering
    "prints",  # the signatures
    "all-lines",  # the line hashes of all documents
    "keys",  # the LSH keys
    "pairs",  # the candidate pairs, for each bucket
    "deduplicated",  # the annotations after deduplication
    "lines",  # the line hashes of the remaining documents
    "common",  # the duplicate lines, for each bucket
    "tally",  # the filter counts
    "kept",
    "removed",
)
_RECORD_OVERHEAD = 500  # the cost of a document besides its text, in characters

# The language and scores of each document of a part. A document with a "reason" is removed.
type Annotations = list[dict[str, Any]]
# A bucket's index, and its inclusive range of keys.
type BucketTask = tuple[int, tuple[int, int]]


class Job(NamedTuple):
    config: CurateConfig
    directory: Path

    def get_path(self, stage: str, index: int) -> Path:
        return self.directory / stage / f"{index:06d}"

    def iter_paths(self, stage: str, count: int) -> Iterator[Path]:
        return (self.get_path(stage, index) for index in range(count))

    def read_part_path(self, part_index: int) -> Path:
        return self.directory.parent / self.get_path("part", part_index).read_text()


def read_files(
    config: CurateConfig, part_size: int, task: tuple[Path, Sequence[File]]
) -> dict[str, Any]:
    """Extracts documents and splits them into parts, so that one large file can use every core.

    Args:
        config: The curation settings.
        part_size: The approximate size of a part, in characters.
        task: The directory for the parts, and the files to read.

    Returns:
        The paths of the parts under "parts", and the counts of skipped input under "skipped".
    """
    directory, files = task
    if not (directory / "index").exists():
        directory.mkdir(parents=True, exist_ok=True)
        skipped: Counter[str] = Counter()
        documents: list[Document] = []
        part_count = 0
        buffered_size = 0
        for file in files:
            for document in read_documents(file, config, skipped):
                documents.append(document)
                buffered_size += _RECORD_OVERHEAD + len(document.text)
                for value in document.fields.values():
                    if isinstance(value, str | bytes | list):
                        buffered_size += len(value)
                if buffered_size >= part_size:
                    parts.write_part(directory / str(part_count), documents)
                    part_count += 1
                    documents = []
                    buffered_size = 0
        if documents:
            parts.write_part(directory / str(part_count), documents)
            part_count += 1
        storage.write_json(directory / "index", {"parts": part_count, "skipped": skipped})
    manifest = storage.read_json(directory / "index")
    return manifest | {"parts": [directory / str(index) for index in range(manifest["parts"])]}


@lru_cache(1)
def _load_models(
    directory: Path, config_json: str
) -> tuple[dict[str, classify.Scorer], OverlapIndex | None]:
    """Loads the classifiers and the overlap index once in each worker."""
    config = CurateConfig.model_validate_json(config_json)
    scorers = {}
    for name in CLASSIFIERS:
        classifier_config = getattr(config, name)
        if classifier_config.model or classifier_config.positive:
            scorers[name] = classify.load_scorer(classifier_config, directory / name)
    overlap_index = OverlapIndex(directory / "overlap") if config.overlap.files else None
    return scorers, overlap_index


def _list_kept_indices(annotations: Annotations) -> np.ndarray:
    return np.flatnonzero(["reason" not in annotation for annotation in annotations])


def filter_part(job: Job, task: tuple[int, Path]) -> int:
    """Applies the per-document filters, and saves the signatures and line hashes.

    Args:
        job: The job.
        task: The part's index and its path.

    Returns:
        The number of LSH keys of the documents that pass.
    """
    part_index, path = task
    keys_path = job.get_path("keys", part_index)
    if keys_path.exists():
        return parts.load_array(keys_path).shape[1]

    texts = parts.read_column(path, "text").to_pylist()
    errors = parts.read_column(path, "error").to_pylist()
    annotations: Annotations = []
    signature_batches = []
    line_pairs = [np.zeros((2, 0), np.uint64)]
    for batch in iter_batches(texts):
        words = Words(texts[batch])
        lines = Lines(texts[batch])
        annotations += _apply_filters(job, words, lines, errors[batch])
        signature_batches.append(dedup.compute_signatures(words, job.config.dedup))
        if job.config.dedup.lines:
            document_indices = lines.text_indices[lines.is_dedup_candidate] + batch.start
            line_hashes = lines.hashes[lines.is_dedup_candidate]
            line_pairs.append(np.stack([line_hashes, document_indices.astype(np.uint64)]))

    signatures = np.concatenate(signature_batches)
    storage.write_text(
        job.get_path("part", part_index), str(path.relative_to(job.directory.parent))
    )
    storage.write_text(job.get_path("examined", part_index), json.dumps(annotations))
    parts.save_array(job.get_path("prints", part_index), signatures)
    parts.save_array(job.get_path("all-lines", part_index), np.concatenate(line_pairs, axis=1))
    kept_indices = _list_kept_indices(annotations)
    keys = dedup.compute_lsh_keys(signatures[kept_indices], job.config.dedup)
    parts.save_pairs(keys_path, keys.ravel(), np.repeat(kept_indices, keys.shape[1]))
    return keys.size


def _apply_filters(job: Job, words: Words, lines: Lines, errors: list[str]) -> Annotations:
    config = job.config
    scorers, overlap_index = _load_models(job.directory, config.model_dump_json(exclude_unset=True))
    languages = [language.identify_language(text) for text in words.texts]
    annotations: Annotations = [{"language": code} for code in languages]

    def mark_removed(index: int, reason: str, **details: Any) -> None:
        if "reason" not in annotations[index]:
            annotations[index] |= {"reason": reason, **details}

    allowed_languages = language.parse_languages(config.languages)
    for index, (error, text) in enumerate(zip(errors, words.texts, strict=True)):
        if error:
            mark_removed(index, "unreadable", error=error)
        elif not text or text.isspace():
            mark_removed(index, "empty")
        elif allowed_languages and languages[index] not in allowed_languages:
            mark_removed(index, "language")
    if config.rules.enabled:
        violations = rules.find_violations(words, lines, np.array(languages), config.rules)
        for index, (setting, value) in violations.items():
            mark_removed(index, setting, value=round(value, 4))
    for name, scorer in scorers.items():
        threshold = getattr(config, name).threshold
        removes_positives = name == "harmful"
        for index, score in enumerate(scorer(words).tolist()):
            annotations[index][name] = round(score, 4)
            is_positive = score >= threshold
            if is_positive == removes_positives:
                mark_removed(index, name)
    if overlap_index:
        for index, (file_name, shared_text) in overlap_index.find_overlaps(words).items():
            mark_removed(index, "evaluation_overlap", file=file_name, shared=shared_text)
    return annotations


def pair_documents(job: Job, part_count: int, task: BucketTask) -> None:
    """Saves the candidate pairs of documents that share an LSH key of one bucket."""
    bucket_index, bucket = task
    path = job.get_path("pairs", bucket_index)
    if not path.exists():
        keys, document_ids = parts.gather_bucket(job.iter_paths("keys", part_count), bucket)
        parts.save_pairs(path, *dedup.find_candidate_pairs(keys, document_ids))


def deduplicate_part(job: Job, bucket_count: int, part_index: int) -> int:
    """Marks a part's duplicates, and saves the line hashes of the remaining documents.

    Returns:
        The number of those line hashes.
    """
    lines_path = job.get_path("lines", part_index)
    if lines_path.exists():
        return parts.load_array(lines_path).shape[1]

    def load_signatures(index: int) -> np.ndarray:
        return parts.load_array(job.get_path("prints", index))

    annotations = storage.read_json(job.get_path("examined", part_index))
    indices, earlier_ids = parts.gather_part(job.iter_paths("pairs", bucket_count), part_index)
    duplicates = dedup.verify_candidate_pairs(
        indices, earlier_ids, load_signatures(part_index), load_signatures, job.config.dedup
    )
    # Sorted by the original's id, so that each part's sources are read once.
    loaded_part_index = None
    for index, (original_id, similarity) in sorted(duplicates.items(), key=lambda item: item[1][0]):
        original_part_index, original_index = divmod(original_id, 1 << parts.INDEX_BITS)
        if original_part_index != loaded_part_index:
            sources = parts.read_column(job.read_part_path(original_part_index), "source")
            loaded_part_index = original_part_index
        annotation = annotations[index]
        annotation["reason"] = "near_duplicate" if similarity else "exact_duplicate"
        annotation["of"] = sources[original_index].as_py()
        if similarity:
            annotation["similarity"] = round(similarity, 3)
    storage.write_text(job.get_path("deduplicated", part_index), json.dumps(annotations))

    line_hashes, document_indices = parts.load_array(job.get_path("all-lines", part_index))
    is_kept = np.array(["reason" not in annotation for annotation in annotations])[document_indices]
    parts.save_pairs(lines_path, line_hashes[is_kept], document_indices[is_kept])
    return int(is_kept.sum())


def count_lines(job: Job, part_count: int, task: BucketTask) -> None:
    """Saves the occurrences of duplicate lines whose hashes are in one bucket."""
    bucket_index, bucket = task
    path = job.get_path("common", bucket_index)
    if not path.exists():
        hashes, document_ids = parts.gather_bucket(job.iter_paths("lines", part_count), bucket)
        max_document_count = job.config.dedup.lines or 0
        parts.save_pairs(
            path, *dedup.find_duplicate_lines(hashes, document_ids, max_document_count)
        )


def write_output(job: Job, bucket_count: int, part_index: int) -> dict[str, Any]:
    """Edits and writes a part's kept and removed documents.

    Returns:
        The part's `FilterCounts.counts`.
    """
    counts_path = job.get_path("tally", part_index)
    if counts_path.exists():
        return storage.read_json(counts_path)

    config = job.config
    path = job.read_part_path(part_index)
    texts = parts.read_column(path, "text").to_pylist()
    fields = parts.read_column(path, "fields").to_pylist()
    text_fields = parts.read_column(path, "text_field").to_pylist()
    sources = parts.read_column(path, "source").to_pylist()
    annotations = storage.read_json(job.get_path("deduplicated", part_index))
    duplicate_hashes = defaultdict(list)
    indices, line_hashes = parts.gather_part(job.iter_paths("common", bucket_count), part_index)
    for index, line_hash in zip(indices.tolist(), line_hashes.tolist(), strict=True):
        duplicate_hashes[index].append(line_hash)
    edited = _edit_kept_documents(texts, annotations, duplicate_hashes, config)

    filter_counts = FilterCounts(config.mask)
    output_lines: dict[str, list[bytes]] = {"kept": [], "removed": []}
    for index, annotation in enumerate(annotations):
        is_kept = "reason" not in annotation
        text, edit_counts = edited.get(index, (texts[index], Counter()))
        record = json.loads(fields[index])
        if config.mask and is_kept:
            record = mask_fields(record, config.mask, filter_counts.counts["edits"])
        record[text_fields[index]] = text
        if config.annotate or not is_kept:
            curation = annotation | {"source": sources[index]}
            if "curation" in record:
                curation["earlier"] = record["curation"]
            record["curation"] = curation
        output_lines["kept" if is_kept else "removed"].append(parts.encode_json(record) + b"\n")
        filter_counts.add_document(texts[index], text, sources[index], annotation, edit_counts)

    for name, lines in output_lines.items():
        if lines:
            output_path = job.directory / name / f"{part_index:06d}.jsonl.gz"
            with storage.write_atomically(output_path) as temporary_path:
                temporary_path.write_bytes(igzip.compress(b"".join(lines), 2, mtime=0))
    storage.write_json(counts_path, filter_counts.counts)
    return storage.read_json(counts_path)


def _edit_kept_documents(
    texts: list[str],
    annotations: Annotations,
    duplicate_hashes: dict[int, list[int]],
    config: CurateConfig,
) -> dict[int, tuple[str, Counter[str]]]:
    """Edits the documents that passed all filters.

    A document that is too short after line removal is marked as removed in `annotations`.

    Returns:
        By document index, the edited text and the count of each kind of edit.
    """
    kept_indices = _list_kept_indices(annotations).tolist()
    kept_texts = [texts[index] for index in kept_indices]
    min_words = (config.rules.enabled and config.rules.min_words) or 1
    edited: dict[int, tuple[str, Counter[str]]] = {}
    for batch in iter_batches(kept_texts):
        indices = kept_indices[batch]
        hashes = [duplicate_hashes.get(index, ()) for index in indices]
        shortened_texts = {}
        results = edit_texts(kept_texts[batch], hashes, config)
        for index, (text, edit_counts) in zip(indices, results, strict=True):
            edited[index] = (text, edit_counts)
            if edit_counts.keys() - config.mask:  # an edit other than masking removes a line
                shortened_texts[index] = text
        if not shortened_texts:
            continue
        word_counts = Words(list(shortened_texts.values())).counts
        for index, word_count in zip(shortened_texts, word_counts, strict=True):
            if word_count < min_words:
                annotations[index]["reason"] = "only_boilerplate"
                del edited[index]
    return edited
