"""Prepares the tokenizer and the token stores of a config, or reopens those of a resumed run."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from jaxllm import storage
from jaxllm.config import Config, DataConfig
from jaxllm.config.data import to_path_list
from jaxllm.console import log_warning
from jaxllm.data.prepare import holdout
from jaxllm.data.prepare.build import get_store_directory
from jaxllm.data.prepare.dataset_format import PLAIN_TEXT, DatasetFormat
from jaxllm.data.prepare.pretokenized import is_token_file
from jaxllm.data.prepare.source_store import (
    Source,
    SourceLoader,
    TokenizationChangedError,
    describe_paths,
)
from jaxllm.data.prepare.sources import find_source_files
from jaxllm.data.prepare.token_limit import get_warning_threshold_bytes, warn_of_excess_data
from jaxllm.data.prepare.trained_tokenizer import load_or_train_tokenizer
from jaxllm.data.store.cache import INDEX_FILE, get_cache_root
from jaxllm.errors import UserError
from jaxllm.text.chat.chat_tokenizer import prepare_chat_tokenizer
from jaxllm.text.diagnostics import remove_diagnostics
from jaxllm.text.files.listing import File
from jaxllm.text.records.labels import find_labels
from jaxllm.text.tokenizer.pretrained import load_tokenizer
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.text.tokenizer.tokenizer_stats import warn_if_unfit
from jaxllm.workers import open_workers

__all__ = [
    "Corpus",
    "Source",
    "TokenizationChangedError",
    "is_plain_text",
    "prepare_corpus",
    "prepare_extra_eval_corpus",
    "reopen_corpus",
]


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: list[Source]
    eval: Source | None
    unread_counts: Counter[str]
    labels: Sequence[str] | None = None  # The classes of a classifier.
    # Whether plain text in data.eval keeps the documents that are also in the training data.
    eval_copies: bool = False

    @property
    def token_count(self) -> int:
        return sum(len(source.store) for source in self.train)

    def to_record(self) -> dict[str, Any]:
        """Returns the identity of the content, for `reopen_corpus`."""
        return {
            "train": [source.to_record() for source in self.train],
            "eval": self.eval.to_record() if self.eval else None,
        }

    def prepare_validation_split(self, data: DataConfig) -> None:
        """Caches the validation split of plain text, which takes a scan of every document."""
        stores = [source.store for source in self.train]
        fraction = holdout.get_validation_fraction(data, self.token_count)
        holdout.choose_validation_spans(stores, fraction)
        if self.eval:
            holdout.find_unseen_spans(self.eval.store, stores, Counter())

    def summarize(self) -> dict[str, Any]:
        stores = [source.store for source in self.train]
        skipped = sum((remove_diagnostics(store.skipped) for store in stores), self.unread_counts)
        return {
            "documents": sum(store.document_count for store in stores),
            "tokens": self.token_count,
            "skipped": dict(skipped),
            "vocab_size": self.tokenizer.vocab_size,
            "stores": [str(store.directory) for store in stores],
        }


def prepare_corpus(
    config: Config,
    dataset_format: DatasetFormat = PLAIN_TEXT,
    tokenizer: Tokenizer | None = None,
    ray: str | None = None,
) -> Corpus:
    """Finds and tokenizes the training and validation data, reusing cached results.

    Args:
        config: The run's config.
        dataset_format: How the objective reads its records.
        tokenizer: A model's tokenizer, which overrides that of `config`.
        ray: The address of a Ray cluster that does the work.

    Returns:
        The corpus, with its stores open.
    """
    if not config.data.sources:
        raise UserError(
            "There is nothing to train on. Set data.train to a file, a directory, a glob or a URL."
        )
    root = get_cache_root(config)
    if not _is_accessible(root):
        storage.check_writable(root)
    with open_workers(ray=ray) if ray else nullcontext() as cluster:
        skipped: Counter[str] = Counter()
        sources = [
            find_source_files(config, paths, skipped, training=True, cluster=cluster)
            for paths in config.data.sources
        ]
        eval_paths = to_path_list(config.data.eval or [])
        eval_files = find_source_files(config, eval_paths, skipped, training=False, cluster=cluster)
        sources = [_exclude_eval_files(files, eval_files, skipped) for files in sources]
        train_files = [file for files in sources for file in files]

        if tokenizer:
            tokenizer_origin = "model"
        elif config.tokenizer.path:
            tokenizer_origin = "path"
            tokenizer = load_tokenizer(config.tokenizer.path)
        else:
            tokenizer_origin = "trained"
            _reject_token_files([*train_files, *eval_files], config.data)
            tokenizer = load_or_train_tokenizer(config, dataset_format, sources)
        if dataset_format.is_chat:
            tokenizer = prepare_chat_tokenizer(
                tokenizer, config.data.chat_template, config.data.template_args
            )
        if dataset_format.is_labelled and not config.model.labels:
            config = config.replace({"model.labels": find_labels(train_files, config.data)})

        loader = SourceLoader(config, dataset_format, tokenizer)
        train_sources = []
        for paths, files in zip(config.data.sources, sources, strict=True):
            _warn_about_source(loader, describe_paths(paths), files, tokenizer_origin)
            train_sources.append(loader.build(paths, files, cluster))
        eval_source = None
        if eval_paths:
            eval_loader = _make_eval_loader(config, dataset_format, tokenizer)
            eval_source = eval_loader.build(eval_paths, eval_files, cluster)
    return Corpus(tokenizer, train_sources, eval_source, skipped, config.model.labels)


def _reject_token_files(files: list[File], options: DataConfig) -> None:
    for file in files:
        if is_token_file(file, options):
            raise UserError(
                f"{file.name} contains token ids. Set tokenizer.path to the tokenizer that made "
                "them (for nanoGPT, openai-community/gpt2)."
            )


def _warn_about_source(
    loader: SourceLoader, name: str, files: list[File], tokenizer_origin: Any
) -> None:
    """Warns if the source is far larger than the run needs, or does not suit the tokenizer."""
    config = loader.config
    encoder = loader.dataset_format.build_encoder(loader.tokenizer, config)
    directory = get_store_directory(files, encoder, config.data, get_cache_root(config))
    is_built = (directory / INDEX_FILE).exists()
    size = sum(file.size for file in files)
    if not is_built and size > get_warning_threshold_bytes(config):
        warn_of_excess_data(name, size)
    if not is_built or files[0].is_local:
        text_files = [file for file in files if not is_token_file(file, config.data)]
        read_texts = loader.dataset_format.read_texts
        warn_if_unfit(loader.tokenizer, text_files, config.data, name, tokenizer_origin, read_texts)


def prepare_extra_eval_corpus(
    config: Config, dataset_format: DatasetFormat, tokenizer: Tokenizer, paths: list[str]
) -> Corpus:
    """Tokenizes additional validation data in the same way as the run's own."""
    files = find_source_files(config, paths, Counter(), training=False)
    source = _make_eval_loader(config, dataset_format, tokenizer).build(paths, files)
    return Corpus(tokenizer, [], source, Counter())


def is_plain_text(config: Config, dataset_format: DatasetFormat, paths: list[str]) -> bool:
    """Returns whether the first record is plain text, and not an example of `dataset_format`."""
    first_file = find_source_files(config, paths, Counter(), training=False)[0]
    for read_texts in (dataset_format.read_texts, PLAIN_TEXT.read_texts):
        is_plain_reader = read_texts is PLAIN_TEXT.read_texts
        with suppress(UserError):
            if is_plain_reader and is_token_file(first_file, config.data):
                return True
            next(read_texts(first_file, config.data, Counter()), None)
            return is_plain_reader
    return False


def reopen_corpus(
    config: Config,
    tokenizer: Tokenizer,
    record: dict[str, Any],
    dataset_format: DatasetFormat = PLAIN_TEXT,
) -> Corpus:
    """Reopens the corpus of a run. Its files may have moved, or be missing if their store exists.

    Args:
        config: The run's config.
        tokenizer: The run's tokenizer.
        record: The saved `Corpus.to_record()`.
        dataset_format: How the objective reads its records.

    Raises:
        UserError: A training file was changed or added.
    """
    eval_keys = {digest for _, digest in record["eval"]["files"]} if record["eval"] else set()
    eval_source = None
    if eval_paths := to_path_list(config.data.eval or []):
        eval_loader = _make_eval_loader(config, dataset_format, tokenizer)
        eval_source = eval_loader.reopen_eval(eval_paths, record)
        eval_keys |= {*eval_source.files, *eval_source.files.values()}
    loader = SourceLoader(config, dataset_format, tokenizer)
    train_sources = [
        loader.reopen(paths, source_record, eval_keys)
        for paths, source_record in zip(config.data.sources, record["train"], strict=True)
    ]
    return Corpus(tokenizer, train_sources, eval_source, Counter())


def _make_eval_loader(
    config: Config, dataset_format: DatasetFormat, tokenizer: Tokenizer
) -> SourceLoader:
    # data.max_tokens does not apply to validation data.
    return SourceLoader(config.replace({"data.max_tokens": None}), dataset_format, tokenizer)


def _is_accessible(root: storage.AnyPath) -> bool:
    try:
        return root.is_dir()
    except Exception:  # Each filesystem raises its own types. `check_writable` reports the cause.
        return False


def _exclude_eval_files(
    files: list[File], eval_files: list[File], skipped: Counter[str]
) -> list[File]:
    """A directory of training files often contains the validation file too."""
    eval_digests = {file.digest for file in eval_files}
    local_eval_sizes = {file.size for file in eval_files if file.is_local}

    def is_eval_file(file: File) -> bool:
        if file.digest in eval_digests:
            return True
        return file.size in local_eval_sizes and file.identify(listed=False) in eval_digests

    train_files = [file for file in files if not is_eval_file(file)]
    if not train_files:
        log_warning(
            "data.eval is the training text itself, so its loss says nothing about unseen text."
        )
        return files
    skipped += Counter({"file that is in data.eval": len(files) - len(train_files)})
    return train_files
