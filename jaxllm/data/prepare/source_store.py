"""The token store of one source: building it, and finding the same one when a run resumes."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.console import log_info, log_warning
from jaxllm.data.prepare.build import build_store, get_directory_for_digests
from jaxllm.data.prepare.dataset_format import PLAIN_TEXT, DatasetFormat
from jaxllm.data.prepare.sources import find_resumed_files, get_base_name, may_be_copy
from jaxllm.data.store.cache import INDEX_FILE, RECORDS_DIRECTORY, get_cache_root, register_run
from jaxllm.data.store.token_store import TokenStore, open_store
from jaxllm.errors import UserError
from jaxllm.text.diagnostics import log_diagnostics, remove_diagnostics
from jaxllm.text.files.listing import File
from jaxllm.text.records.fields import RecordError
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.workers import Workers


class TokenizationChangedError(UserError):
    """A run's files are unchanged, but no longer give the tokens that it was trained on."""


class Source(NamedTuple):
    paths: list[str]
    files: dict[str, str]  # The digest of each file by name, in the order of the store.
    store: TokenStore

    @property
    def name(self) -> str:
        return describe_paths(self.paths)

    def to_record(self) -> dict[str, Any]:
        files = list(self.files.items())
        return {"paths": self.paths, "files": files, "checksum": self.store.checksum}


def describe_paths(paths: list[str]) -> str:
    first_path = Path(paths[0])
    if first_path.parent.name == RECORDS_DIRECTORY and re.fullmatch(
        "[0-9a-f]{32}", first_path.stem
    ):
        return "the data in memory"
    if len(paths) > 1:
        return f"{paths[0]} and {len(paths) - 1} more"
    return paths[0]


@dataclass(frozen=True)
class SourceLoader:
    """Builds or reopens sources with one config, format and tokenizer."""

    config: Config
    dataset_format: DatasetFormat
    tokenizer: Tokenizer

    def build(self, paths: list[str], files: list[File], cluster: Workers | None = None) -> Source:
        config = self.config
        encoder = self.dataset_format.build_encoder(self.tokenizer, config)
        store = build_store(files, encoder, config.data, get_cache_root(config), cluster)
        for file in files:
            file.content = None
        source = Source(paths, {file.name: file.digest for file in files}, store)
        register_run(store.directory, config.out)
        log_diagnostics(store.skipped, source.name)
        if not store.document_count:
            reason = "no text" if self.dataset_format == PLAIN_TEXT else "nothing to learn from"
            skipped = dict(remove_diagnostics(store.skipped)) or "nothing"
            raise UserError(f"{source.name} holds {reason} (skipped: {skipped}). Check the path.")
        return source

    def reopen_eval(self, paths: list[str], corpus_record: dict[str, Any]) -> Source:
        """Validation data does not affect the model, so it may change, but not to training data."""
        record = corpus_record["eval"] or {"paths": None, "files": []}
        saved_digests = {digest for _, digest in record["files"]}
        has_same_paths = record["paths"] == paths
        saved_paths = paths if has_same_paths else []
        files = find_resumed_files(
            self.config, paths, saved_paths, dict(record["files"]), training=False
        )
        new_files = [file for file in files if file.digest not in saved_digests]
        if has_same_paths and not new_files:
            return self.reopen(paths, record, set(), training=False)
        train_files = [file for source in corpus_record["train"] for file in source["files"]]
        train_digests = {digest for _, digest in train_files}
        train_names = {name for name, _ in train_files}
        for file in new_files:
            if file.digest in train_digests or (not file.is_local and file.name in train_names):
                raise UserError(
                    f"Cannot resume with {file.name} in data.eval: the run trains on it. "
                    "Choose other text."
                )
        if new_files:
            log_warning(
                f"{describe_paths([new_files[0].name])} in data.eval is new or changed, "
                "so eval_loss is not comparable to that of earlier steps."
            )
        return self.build(paths, files)

    def reopen(
        self, paths: list[str], record: dict[str, Any], eval_keys: set[str], training: bool = True
    ) -> Source:
        """Finds or rebuilds the store that a run began with.

        Args:
            paths: The source's current paths.
            record: Its saved `Source.to_record()`.
            eval_keys: The names and digests of validation files, which may be among `paths`.
            training: Whether the source is training data.

        Raises:
            UserError: A file was changed or added, or is missing together with the store.
            TokenizationChangedError: The store is missing, and the files now give other tokens.
        """
        saved_files: dict[str, str] = dict(record["files"])
        files = find_resumed_files(
            self.config, paths, record["paths"], saved_files, training=training
        )
        matched_files, extra_files = _match_files(files, saved_files, eval_keys)
        missing_names = [name for name in saved_files if name not in matched_files]
        if extra_files and len(extra_files) == len(missing_names):
            sorted_files = sorted(extra_files, key=lambda file: file.name)
            copies = dict(zip(sorted(missing_names), sorted_files, strict=True))
            if all(may_be_copy(file, name, saved_files[name]) for name, file in copies.items()):
                # The checksum of their tokens decides whether they are copies.
                files_by_name = matched_files | copies
                source = self.build(paths, [files_by_name[name] for name in saved_files])
                if source.store.checksum == record["checksum"]:
                    return source
        if extra_files:
            missing_base_names = set(map(get_base_name, missing_names))
            changes = []
            for file in extra_files[:5]:
                is_changed = get_base_name(file.name) in missing_base_names
                changes.append(f"{file.name} {'changed' if is_changed else 'was added'}")
            raise self._make_resume_error(f", the data differs: {'; '.join(changes)}")
        store = self._reopen_store(paths, record, list(matched_files.values()), missing_names)
        register_run(store.directory, self.config.out)
        return Source(paths, saved_files, store)

    def _reopen_store(
        self, paths: list[str], record: dict[str, Any], files: list[File], missing_names: list[str]
    ) -> TokenStore:
        config = self.config
        root = get_cache_root(config)
        encoder = self.dataset_format.build_encoder(self.tokenizer, config)
        rebuild_store = partial(build_store, files, encoder, config.data, root)
        saved_digests = list(dict(record["files"]).values())
        store = open_store(get_directory_for_digests(saved_digests, encoder, config.data, root))
        if store is not None and not missing_names:
            store.rebuild = rebuild_store
        if store is None or store.checksum != record["checksum"]:
            store = _find_store_by_checksum(record["checksum"], root) or store
        if missing_names:
            name = missing_names[0]
            if paths != record["paths"]:
                raise self._make_resume_error(f": {name} is no longer among {', '.join(paths)}")
            if store is None:
                raise self._make_resume_error(
                    f": {name} is missing, and its tokens are not in the cache"
                )
            log_info(
                f"{len(missing_names):,} of the files, such as {name}, are missing. "
                "Resuming from their cached tokens."
            )
        message = (
            f"Cannot resume: the run's token store is gone from {root}, and this version of jaxllm "
            f"or of tokenizers reads {paths[0]} differently (see the changelog). Restore the "
            "store, or continue from the run's weights with the data as it is read now: choose a "
            f"new out and add resume_from={config.out}."
        )
        try:
            store = store or rebuild_store()
        except RecordError as error:
            raise TokenizationChangedError(
                f"{message} First fix the rejected record, in a copy that you set as data.train: "
                f"{error}"
            ) from None
        if store.checksum != record["checksum"]:
            raise TokenizationChangedError(message)
        return store

    def _make_resume_error(self, detail: str) -> UserError:
        return UserError(
            f"Cannot resume{detail}. Restore the files that {self.config.out} began with, "
            "or train into a new directory."
        )


def _match_files(
    files: list[File], saved_files: dict[str, str], eval_keys: set[str]
) -> tuple[dict[str, File], list[File]]:
    """Matches files to the saved ones by digest.

    Returns:
        The matching file for each saved name, and the other files except validation files.
    """
    files_by_digest = defaultdict(list)
    for file in files:
        files_by_digest[file.digest].append(file)
    matched_files = {}
    for name, digest in saved_files.items():
        if files_by_digest[digest]:
            matched_files[name] = files_by_digest[digest].pop(0)
    extra_files = [
        file
        for digest, unmatched_files in files_by_digest.items()
        if digest not in eval_keys
        for file in unmatched_files
        if file.name not in eval_keys or file.name in saved_files
    ]
    if len(extra_files) <= len(eval_keys):
        # A bucket's copy of a local validation file has a different digest.
        extra_files = [file for file in extra_files if file.identify(listed=False) not in eval_keys]
    return matched_files, extra_files


def _find_store_by_checksum(checksum: str, root: storage.AnyPath) -> TokenStore | None:
    """Finds the store of an earlier release, whose name depends on that release's reader."""
    for index_file in (root / "stores").glob(f"*/{INDEX_FILE}"):
        # Another run's store may be corrupt.
        with suppress(OSError, ValueError, KeyError, TypeError, UserError):
            index = storage.read_json(index_file)
            if storage.compute_fingerprint(index["checksum"]) != checksum:
                continue
            if store := open_store(index_file.parent):
                return store
    return None
