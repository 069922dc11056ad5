"""Trains a tokenizer on the sources of a run, or loads it from the cache."""

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.store.cache import get_cache_root
from jaxllm.text.files.listing import File
from jaxllm.text.records.documents import get_reading_options
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.text.tokenizer.training import train_tokenizer, warn_if_short

_MARKER = "tokenizer_config.json"


def load_or_train_tokenizer(
    config: Config, dataset_format: DatasetFormat, sources: list[list[File]]
) -> Tokenizer:
    settings = config.tokenizer
    # Above 32 times the hidden size, the LM head would cost more than the layers.
    max_vocab_size = settings.vocab_size or min(32 * config.model.hidden_size, 32_768)
    key = storage.compute_fingerprint(
        [[file.digest for file in files] for files in sources],
        config.data.weights or [1.0],
        settings.model_dump(),
        max_vocab_size,
        get_reading_options(config.data),
        dataset_format.is_chat,
    )
    directory = get_cache_root(config) / "tokenizers" / key
    if not _is_intact(directory):
        # Another process may have completed it since the first check.
        if (directory / _MARKER).exists() and not _is_intact(directory):
            storage.delete_directory(directory, _MARKER)
        storage.check_writable(directory.parent)
        with storage.lock_path(directory):
            if not (directory / _MARKER).exists():
                with storage.write_atomically(directory, _MARKER) as scratch:
                    tokenizer = train_tokenizer(
                        sources, settings, config.data, max_vocab_size, dataset_format.read_texts
                    )
                    tokenizer.save(scratch)
    tokenizer = Tokenizer.open(directory)
    warn_if_short(tokenizer, settings)
    return tokenizer


def _is_intact(directory: storage.AnyPath) -> bool:
    return all(storage.read_json_or_none(directory / name) for name in (_MARKER, "tokenizer.json"))
