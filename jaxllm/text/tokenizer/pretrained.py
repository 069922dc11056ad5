"""Loads a pretrained tokenizer, and repairs or rejects one that would lose text."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import tokenizers

from jaxllm import storage
from jaxllm.console import log_info
from jaxllm.errors import UserError
from jaxllm.text.files.hub_download import download_files
from jaxllm.text.tokenizer.repair import repair_tokenizer
from jaxllm.text.tokenizer.tokenizer import UNK, Tokenizer, set_bos_token

FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
# The `auto_map` class in jaxllm's exports, which does not change tokenization.
PLAIN_CLASS = "tokenization_plain.PlainTokenizer"
_EXPORTED_SETTINGS = (
    "chat_template",
    "additional_special_tokens",
    "padding_side",
    "truncation_side",
    "response_template",
)
# These classes of transformers use tokenizer.json unmodified.
_GENERIC_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")
_CLASSES_WITH_DEFAULT_BOS = ("LlamaTokenizer", "CodeLlamaTokenizer")
_COMMON_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<|eos|>", "<eos>", "[EOS]")
_ROUND_TRIP_TEXTS = (
    "Hello, World! It's 12345.",
    "two  spaces,\ta tab\n\n    and an indent \n",
    "中文，日本語。한국어 naïve Ελληνικά",
    "emoji 🙂👩\u200d🔬 and rare 𠮷ꙮ",
    "x" + "".join(map(chr, range(1, 256))),
)


def load_tokenizer(
    source: str, embedding_count: int | None = None, lossless: bool = True, flags: bool = True
) -> Tokenizer:
    """Loads a tokenizer in Hugging Face's format.

    Args:
        source: A tokenizer.json, a directory that contains one, or a model name on the hub.
        embedding_count: The number of embeddings of a trained model. If it is given, missing
            byte tokens are not added, since they would have no trained embedding.
        lossless: Whether to reject a tokenizer that loses text.
        flags: Whether to apply the options in tokenizer_config.json, such as `add_bos_token`.
            Otherwise that file only names the special tokens.

    Returns:
        The tokenizer, whose `spec` alone determines its ids.

    Raises:
        UserError: If it is unreadable, needs custom code, has too many tokens or loses text.
    """
    path = _locate_tokenizer_file(source)
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
        if embedding_count is not None and backend.get_vocab_size() > embedding_count:
            backend = _remove_image_tokens(backend, embedding_count)
        config = _read_config(path.parent) if path.name == "tokenizer.json" else {}
        settings = _extract_settings(config)
        if flags:
            backend = _apply_config(backend, config, source, embedding_count)
    except UserError:
        raise
    except Exception as error:  # tokenizers raises no narrower type
        raise UserError(
            f"Cannot read the tokenizer {path}: {error}. It must be saved by tokenizers 0.x."
        ) from None
    backend, unsupported_pattern = repair_tokenizer(
        backend, source, may_add_tokens=embedding_count is None
    )

    common_tokens = (
        token for token in _COMMON_EOS_TOKENS if backend.token_to_id(token) is not None
    )
    eos_token = settings.get("eos_token") or next(common_tokens, _COMMON_EOS_TOKENS[0])
    if backend.token_to_id(eos_token) is None:
        log_info(f"Tokenizer {source}: added {eos_token} to end documents with.")
    backend.add_special_tokens([eos_token])
    encoding = backend.encode("a")
    has_bos = encoding.ids and encoding.special_tokens_mask[0]
    set_bos_token(backend, encoding.ids[0] if has_bos else None)

    settings = {"pad_token": eos_token} | settings | {"eos_token": eos_token}
    tokenizer = Tokenizer(backend.to_str(), settings)
    if embedding_count is not None and tokenizer.vocab_size > embedding_count:
        raise UserError(
            f"The tokenizer of {source} has {tokenizer.vocab_size} tokens, but the model has "
            f"embeddings for {embedding_count}. Put the model's own tokenizer in its directory."
        )
    # jaxllm's char and word tokenizers are lossy by design, and mark unknown text.
    if lossless and settings.get("unk_token") != UNK:
        _check_round_trip(tokenizer, source, unsupported_pattern)
    return tokenizer


def _check_round_trip(tokenizer: Tokenizer, source: str, unsupported_pattern: str | None) -> None:
    for text in _ROUND_TRIP_TEXTS:
        expected = re.sub(unsupported_pattern, "\ufffd", text) if unsupported_pattern else text
        decoded = tokenizer.decode(tokenizer.encode(text))
        if unicodedata.normalize("NFC", decoded).removeprefix(" ") != expected:
            raise UserError(
                f"The tokenizer {source} loses text: {text[:40]!r} decodes as {decoded[:40]!r}. "
                "Choose a byte-level one, such as openai-community/gpt2, or unset tokenizer.path "
                "to train one."
            )


def _remove_image_tokens(
    backend: tokenizers.Tokenizer, embedding_count: int
) -> tokenizers.Tokenizer:
    """Removes image tokens that have no embedding, as in Gemma's text-only models."""
    spec = json.loads(backend.to_str())
    spec["added_tokens"] = [
        token
        for token in spec["added_tokens"]
        if token["id"] < embedding_count or "image" not in token["content"]
    ]
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _locate_tokenizer_file(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        message = (
            f"The tokenizer {source} is not a file, a directory or a model on the Hugging Face hub"
        )
        if source.endswith(".json") or source.startswith(("/", ".", "~")):
            raise UserError(f"{message}. Check tokenizer.path.")
        path = download_files(source, FILES, message)
    for candidate in (path, path / "tokenizer.json", path / "hf" / "tokenizer.json"):
        if candidate.is_file():
            return candidate
    raise UserError(
        f"{source} has no tokenizer.json. Create one with transformers' "
        "AutoTokenizer.save_pretrained."
    )


def _read_config(directory: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (directory / name).exists():
            config |= storage.read_json(directory / name)
    template_path = directory / "chat_template.jinja"
    if template_path.exists():
        config["chat_template"] = template_path.read_text(encoding="utf-8")
    return config


def _get_token_text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _extract_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns what an export preserves: the special tokens and `_EXPORTED_SETTINGS`."""
    settings = {
        key: _get_token_text(value)
        for key, value in config.items()
        if key.endswith("_token") and value and isinstance(value, str | dict)
    }
    settings |= {key: config[key] for key in _EXPORTED_SETTINGS if config.get(key)}
    extra_tokens = config.get("additional_special_tokens") or config.get("extra_special_tokens")
    if extra_tokens:
        if isinstance(extra_tokens, dict):
            extra_tokens = extra_tokens.values()
        settings["additional_special_tokens"] = [_get_token_text(token) for token in extra_tokens]
    return settings


def _apply_config(
    backend: tokenizers.Tokenizer, config: dict[str, Any], source: str, embedding_count: int | None
) -> tokenizers.Tokenizer:
    """Applies the options in tokenizer_config.json to the pipeline, as transformers would."""
    _reject_custom_code(config, source)
    class_name = (config.get("tokenizer_class") or "").removesuffix("Fast")
    is_generic = class_name in _GENERIC_CLASSES
    add_prefix_space = config.get("add_prefix_space")
    if not is_generic and isinstance(add_prefix_space, bool):
        backend = _set_prefix_space(backend, add_prefix_space)
    _add_configured_tokens(backend, config, source, embedding_count)

    settings = _extract_settings(config)
    added_tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens(
        [
            token
            for token in settings.get("additional_special_tokens", ())
            if token not in added_tokens and backend.token_to_id(token) is not None
        ]
    )

    bos_id = backend.token_to_id(settings.get("bos_token", ""))
    default_add_bos = True if class_name in _CLASSES_WITH_DEFAULT_BOS else None
    add_bos = config.get("add_bos_token", default_add_bos)
    if add_bos and bos_id is not None:
        set_bos_token(backend, bos_id)
    elif add_bos is False and not is_generic:
        set_bos_token(backend, None)
    return backend


def _reject_custom_code(config: dict[str, Any], source: str) -> None:
    auto_map = config.get("auto_map") or {}
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    if set(classes or ()) - {None, PLAIN_CLASS}:
        raise UserError(
            f"The tokenizer of {source} has code of its own (auto_map in tokenizer_config.json), "
            "which is never run and may give other ids. If its tokenizer.json is sufficient, "
            "remove auto_map from a copy of the directory."
        )


def _add_configured_tokens(
    backend: tokenizers.Tokenizer, config: dict[str, Any], source: str, embedding_count: int | None
) -> None:
    """Adds the tokens of `added_tokens_decoder` that tokenizer.json lacks."""
    entries = config.get("added_tokens_decoder") or {}
    for key in sorted(entries, key=int):
        token_id = int(key)
        token = entries[key]
        has_embedding = embedding_count is None or token_id < embedding_count
        if backend.token_to_id(token["content"]) is not None or not has_embedding:
            continue
        options = {name: value for name, value in token.items() if name != "__type"}
        backend.add_tokens([tokenizers.AddedToken(**options)])
        if backend.token_to_id(token["content"]) != token_id:
            raise UserError(
                f"tokenizer_config.json of {source} gives {token['content']} the id {token_id}, "
                "which is not the next id after those of tokenizer.json. Save the tokenizer again "
                "with transformers' save_pretrained."
            )


def _set_prefix_space(backend: tokenizers.Tokenizer, enabled: bool) -> tokenizers.Tokenizer:
    """Byte-level and SentencePiece pipelines prepend a space in different steps."""
    spec = json.loads(backend.to_str())
    pre_tokenizer = spec["pre_tokenizer"] or {}
    if pre_tokenizer.get("type") == "ByteLevel":
        pre_tokenizer["add_prefix_space"] = enabled
    elif pre_tokenizer.get("type") == "Metaspace":
        if not enabled:
            pre_tokenizer["prepend_scheme"] = "never"
        elif pre_tokenizer["prepend_scheme"] == "never":
            pre_tokenizer["prepend_scheme"] = "first"
    if not enabled:
        _remove_steps(spec["normalizer"], "normalizers", "Prepend")
        _remove_steps(spec["decoder"], "decoders", "Strip")
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _remove_steps(component: dict[str, Any] | None, steps_key: str, step_type: str) -> None:
    if component and steps_key in component:
        component[steps_key] = [step for step in component[steps_key] if step["type"] != step_type]
