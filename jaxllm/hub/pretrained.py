"""Opens a Hugging Face model from a local directory or from the hub."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jaxllm import storage
from jaxllm.config import ModelConfig
from jaxllm.errors import UserError
from jaxllm.hub.families import extract_text_config, from_hf_config
from jaxllm.hub.generation import GENERATION_CONFIG_KEY
from jaxllm.hub.safetensors_reader import INDEX_FILE, WEIGHTS_FILE, SafetensorsReader
from jaxllm.model.spec import Params
from jaxllm.text.files.hub_download import download_files
from jaxllm.text.tokenizer.pretrained import FILES, load_tokenizer
from jaxllm.text.tokenizer.tokenizer import Tokenizer

_WEIGHT_FILES = ["config.json", WEIGHTS_FILE, "model*-of-*.safetensors", INDEX_FILE]
_GENERATION_METADATA_KEYS = ("_from_model_config", "transformers_version")


class PretrainedModel(NamedTuple):
    """The leading fields of a `SavedModel`."""

    config: ModelConfig
    tokenizer: Tokenizer
    context_length: int
    read: Callable[[Params], Params]
    get_dtype: Callable[[], str]


def read_config(source: str) -> tuple[ModelConfig, dict[str, Any]]:
    """Returns the model config, and the text model's part of config.json."""
    text_config = extract_text_config(_read_hf_config(source))
    return from_hf_config(text_config, source), text_config


def is_multimodal(source: str) -> bool:
    hf_config = _read_hf_config(source)
    return extract_text_config(hf_config) is not hf_config


def open_pretrained(source: str, lazy: bool = False) -> PretrainedModel:
    """Opens a Hugging Face model.

    Args:
        source: A local directory, or a name on the hub.
        lazy: Whether to download and validate the weights only when they are first read.

    Returns:
        The model, with no weight in memory yet.
    """
    # The config comes first, so an unsupported model is rejected before its weights are downloaded.
    config, hf_config = read_config(source)
    assert config.context_length

    @cache
    def open_reader() -> SafetensorsReader:
        paths = _list_weight_files(_fetch_files(source, _WEIGHT_FILES), source)
        return SafetensorsReader(paths, config, source)

    if not lazy:
        open_reader()
    directory = _fetch_files(source, ["config.json", "generation_config.json", *FILES])
    # The model card only provides the licence for an export, and an offline cache may lack it.
    with suppress(UserError):
        _fetch_files(source, ["README.md"])
    generation_defaults = {"eos_token_id": hf_config.get("eos_token_id")}
    return PretrainedModel(
        config,
        read_tokenizer(directory, config.vocab_size, generation_defaults),
        config.context_length,
        read=lambda requested: open_reader().read(requested),
        get_dtype=lambda: open_reader().dtype,
    )


def read_tokenizer(
    directory: Path, vocab_size: int | None, generation_defaults: dict[str, Any]
) -> Tokenizer:
    """Loads a model's tokenizer together with its generation config.

    Args:
        directory: The directory with the tokenizer's files.
        vocab_size: The number of embeddings in the model.
        generation_defaults: Values for the keys that generation_config.json does not set.
    """
    tokenizer = load_tokenizer(str(directory), vocab_size)
    generation_config = dict(generation_defaults)
    path = directory / "generation_config.json"
    if path.exists():
        generation_config |= read_json_object(path)
    for key in _GENERATION_METADATA_KEYS:
        generation_config.pop(key, None)
    tokenizer.settings[GENERATION_CONFIG_KEY] = generation_config
    return tokenizer


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = storage.read_json(path)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Save or download the model again.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} is not a JSON object. Save or download the model again.")
    return value


def _read_hf_config(source: str) -> dict[str, Any]:
    return read_json_object(_fetch_files(source, ["config.json"]) / "config.json")


def _fetch_files(source: str, patterns: list[str]) -> Path:
    """Returns the model's local directory, after downloading `patterns` if it is on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(
            f"{source} is a file. Name a run directory, or a directory with config.json and "
            f"{WEIGHTS_FILE}."
        )
    message = f"The model {source} is not a local directory or a name on the Hugging Face hub"
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source, re.ASCII):
        raise UserError(f"{message}. Check the path.")
    return download_files(source, patterns, message)


def _list_weight_files(directory: Path, source: str) -> list[Path]:
    if (directory / WEIGHTS_FILE).exists():
        return [directory / WEIGHTS_FILE]
    if (directory / INDEX_FILE).exists():
        weight_map = read_json_object(directory / INDEX_FILE).get("weight_map", {})
        return [directory / Path(name).name for name in sorted(set(weight_map.values()))]
    raise UserError(
        f"{source} has no {WEIGHTS_FILE}. Other formats, such as pytorch_model.bin, can run code "
        "and are never read. Convert a model that you trust with transformers' from_pretrained "
        "and save_pretrained."
    )
