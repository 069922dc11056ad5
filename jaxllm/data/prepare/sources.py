"""Finds the files of a source and computes their digests, for a new or a resumed run."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.data.prepare.token_limit import subsample_files
from jaxllm.data.store.cache import get_cache_root
from jaxllm.text.files.hub_datasets import TRAINING_SPLITS, VALIDATION_SPLITS
from jaxllm.text.files.listing import LISTED_DIGEST_PREFIX, File, MissingFilesError, find_files
from jaxllm.workers import Workers

_RUN_DIRECTORY_ENTRIES = (
    *("run.json", "config.yaml", "metrics.jsonl", "earlier.jsonl", "report.html"),
    *("checkpoints", "hf", "tensorboard", "profile"),
)


def find_source_files(
    config: Config,
    paths: Sequence[str],
    skipped: Counter[str],
    *,
    training: bool,
    cluster: Workers | None = None,
) -> list[File]:
    listed_files = _list_files(config, paths, skipped, training)
    files = subsample_files(listed_files, config.data.max_tokens if training else None)
    skipped += Counter({"file past data.max_tokens": len(listed_files) - len(files)})
    _compute_digests(config, files, cluster)
    return files


def find_resumed_files(
    config: Config,
    paths: list[str],
    saved_paths: list[str],
    saved_files: Mapping[str, str],
    *,
    training: bool,
) -> list[File]:
    """Finds the files of a source of a resumed run.

    Args:
        config: The run's config.
        paths: The source's current paths.
        saved_paths: The paths that the run began with, which may match no file now.
        saved_files: The digest of each of the run's files by name. A README among them stays data.
        training: Whether the source is training data.

    Returns:
        The files, with digests that are comparable to the saved ones where possible.
    """
    files_by_real_name: dict[str, File] = {}
    for path in paths:
        # A new path is not pinned to the saved names, so only their base names apply.
        names = saved_files if path in saved_paths else list(map(get_base_name, saved_files))
        try:
            for file in _list_files(config, [path], Counter(), training, names):
                first_file = files_by_real_name.setdefault(file.real_name, file)
                first_file.encoding = file.encoding or first_file.encoding
        except MissingFilesError:
            if path not in saved_paths:
                raise
    files = list(files_by_real_name.values())
    if training and config.data.max_tokens:
        matching_files = [file for file in files if file.name in saved_files]
        files = matching_files or subsample_files(files, config.data.max_tokens)
    _compute_digests(config, files)
    # A run has a file's content digest if it began with a local copy, or in version 0.2 or earlier.
    content_hashed_names = {
        get_base_name(name)
        for name, digest in saved_files.items()
        if not digest.startswith(LISTED_DIGEST_PREFIX)
    }
    saved_digests = set(saved_files.values())
    files_to_hash = [
        file
        for file in files
        if file.digest.startswith(LISTED_DIGEST_PREFIX)
        and get_base_name(file.name) in content_hashed_names
        and file.digest not in saved_digests
    ]
    _compute_digests(config, files_to_hash, use_listing=False)
    return files


def get_base_name(name: str) -> str:
    return name.rpartition("/")[2]


def may_be_copy(file: File, saved_name: str, saved_digest: str) -> bool:
    """Compares by size and base name, as a copy need not keep a storage service's checksum."""
    has_same_size = saved_digest.startswith(f"{LISTED_DIGEST_PREFIX}{file.size}:")
    return has_same_size and get_base_name(file.name) == get_base_name(saved_name)


def _list_files(
    config: Config,
    paths: Sequence[str],
    skipped: Counter[str],
    training: bool,
    saved_names: Collection[str] = (),
) -> list[File]:
    if not paths:
        return []
    root = get_cache_root(config)
    excluded_paths = [str(root / kind) for kind in ("stores", "tokenizers", "digests")]
    if config.out:
        excluded_paths += [f"{config.out.rstrip('/')}/{name}" for name in _RUN_DIRECTORY_ENTRIES]
    data = config.data
    splits = TRAINING_SPLITS if training else VALIDATION_SPLITS
    return find_files(
        paths, skipped, bool(data.format), excluded_paths, True, data.encodings, saved_names, splits
    )


def _compute_digests(
    config: Config, files: list[File], cluster: Workers | None = None, use_listing: bool = True
) -> None:
    identify_file = methodcaller("identify", str(get_cache_root(config)), use_listing)
    with ThreadPoolExecutor(16) as pool:
        digests = (cluster or pool).map(identify_file, files)
        for file, digest in zip(files, digests, strict=True):
            if file.encoding:
                digest = storage.compute_fingerprint(digest, file.encoding)
            file.digest = digest
