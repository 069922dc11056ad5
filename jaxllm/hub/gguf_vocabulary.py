"""Writes a tokenizer as GGUF metadata.

llama.cpp has a fixed set of pre-tokenizers, so only a tokenizer that uses one can be written.
"""

import json
import re
from typing import Any

import gguf

from jaxllm.errors import UserError
from jaxllm.hub.generation import build_generation_config, get_stop_ids
from jaxllm.text.tokenizer.bpe import PATTERN
from jaxllm.text.tokenizer.tokenizer import Tokenizer

_LLAMA3_PATTERN = PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# llama.cpp's name for each pipeline, by the result of `_list_steps` and BPE's `ignore_merges`.
_PRE_TOKENIZER_NAMES = {
    ((PATTERN, "byte_level"), False): "qwen2",
    ((_LLAMA3_PATTERN, "byte_level"), True): "llama-bpe",
    (("byte_level_with_regex",), False): "gpt-2",
    (("digits", "byte_level_with_regex"), False): "smollm",
}
_SENTENCEPIECE_PIPELINES = (
    ("prepend_space", "replace_spaces"),
    ("replace_spaces",),
    ("replace_spaces", "split_at_spaces"),  # Gemma; the split has no effect after the replacement
)
# llama.cpp requires at least one merge. This one never applies, as UTF-8 has no byte 0xFF.
_PLACEHOLDER_MERGE = "ÿ ÿ"


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, embedding_count: int) -> None:
    """Adds a tokenizer to a GGUF file's metadata.

    Args:
        writer: The file's writer.
        tokenizer: The model's tokenizer.
        embedding_count: The number of embeddings. Ids without a token are marked as unused.

    Raises:
        UserError: If llama.cpp does not implement the tokenizer.
    """
    spec = json.loads(tokenizer.spec)
    model = spec["model"]
    steps = (*_list_steps(spec["normalizer"]), *_list_steps(spec["pre_tokenizer"]))
    merges = [
        merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", [])
    ]
    pre_tokenizer = _PRE_TOKENIZER_NAMES.get((steps, bool(model.get("ignore_merges"))))
    if steps[-1:] == ("byte_level",) and not merges:
        pre_tokenizer = "gpt-2"  # without merges, every split gives the same tokens
    is_sentencepiece = bool(model.get("byte_fallback")) and steps in _SENTENCEPIECE_PIPELINES
    if model["type"] != "BPE" or not (pre_tokenizer or is_sentencepiece):
        raise UserError(
            f"llama.cpp would split text differently from this model's {model['type']} tokenizer. "
            "GGUF needs one of jaxllm's kinds bpe and byte, or the tokenizer of GPT-2, Llama, "
            "Mistral, Qwen or SmolLM."
        )

    tokens, token_types = _list_tokens(spec, embedding_count, is_sentencepiece)
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(pre_tokenizer or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    if is_sentencepiece:
        # SentencePiece merges the pair whose result has the highest score.
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(merges):
            ranks.setdefault("".join(merge), rank)
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix("prepend_space" in steps)
    else:
        writer.add_token_merges([" ".join(merge) for merge in merges] or [_PLACEHOLDER_MERGE])
    _add_special_tokens(writer, tokenizer)
    if template := tokenizer.settings.get("chat_template"):
        writer.add_chat_template(template)


def _list_tokens(
    spec: dict[str, Any], embedding_count: int, has_byte_fallback: bool
) -> tuple[list[str], list[gguf.TokenType]]:
    """Returns the text and the type of each token id."""
    tokens = [f"<|unused{token_id}|>" for token_id in range(embedding_count)]
    token_types = [gguf.TokenType.UNUSED] * embedding_count
    for token, token_id in spec["model"]["vocab"].items():
        is_byte = has_byte_fallback and re.fullmatch("<0x..>", token)
        tokens[token_id] = token
        token_types[token_id] = gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in spec["added_tokens"]:
        token_type = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"]
        token_types[added["id"]] = token_type
    return tokens, token_types


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    bos_id = build_generation_config(tokenizer)["bos_token_id"]
    writer.add_bos_token_id(tokenizer.eos_id if bos_id is None else bos_id)
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    writer.add_eos_token_id(tokenizer.eos_id)
    stop_ids = [token_id for token_id in get_stop_ids(tokenizer) if token_id != tokenizer.eos_id]
    if stop_ids:
        writer.add_eot_token_id(stop_ids[-1])
    if len(stop_ids) > 1:
        writer.add_eom_token_id(stop_ids[-2])


def _list_steps(component: dict[str, Any] | None) -> list[str]:
    """Describes a component of tokenizer.json.

    Args:
        component: A normalizer or a pre-tokenizer.

    Returns:
        The name of each step, or the pattern of a regex split. An unknown step is returned as
        JSON, which matches no supported pipeline.
    """
    match component:
        case None | {"type": "NFC"} | {"type": "Replace", "content": "\ufffd"}:
            return []  # llama.cpp skips these for the published models too
        case {"type": "Sequence"}:
            children = component.get("normalizers") or component.get("pretokenizers", [])
            return [step for child in children for step in _list_steps(child)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["byte_level_with_regex" if component.get("use_regex", True) else "byte_level"]
        case {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Isolated",
            "invert": False,
        }:
            return [pattern]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["prepend_space"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["replace_spaces"]
        case {"type": "Split", "pattern": {"String": " "}}:
            return ["split_at_spaces"]
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            if component["prepend_scheme"] == "never":
                return ["replace_spaces"]
            return ["prepend_space", "replace_spaces"]
    return [json.dumps(component)]
