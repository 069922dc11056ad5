"""A model's generation config.

It is kept in the tokenizer's settings, because every checkpoint stores those.
"""

from typing import Any

from jaxllm.text.tokenizer.tokenizer import Tokenizer

# The key in `Tokenizer.settings` whose value is the content of generation_config.json.
GENERATION_CONFIG_KEY = "generation_config"


def get_stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Returns the ids of the tokens that end a text or a reply, without duplicates."""
    eos_ids = tokenizer.settings.get(GENERATION_CONFIG_KEY, {}).get("eos_token_id")
    if eos_ids is None:
        eos_ids = []
    elif not isinstance(eos_ids, list):
        eos_ids = [eos_ids]
    stop_token_ids = map(tokenizer.get_token_id, tokenizer.settings.get("stop_tokens", ()))
    chat_stop_ids = [token_id for token_id in stop_token_ids if token_id is not None]
    return list(dict.fromkeys([*eos_ids, *chat_stop_ids, tokenizer.eos_id]))


def build_generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the content of generation_config.json."""
    bos_id = tokenizer.bos_id
    if bos_id is None:
        bos_id = tokenizer.get_token_id(tokenizer.settings.get("bos_token", ""))
    stop_ids = get_stop_ids(tokenizer)
    return {
        "bos_token_id": bos_id,
        "pad_token_id": tokenizer.get_token_id(tokenizer.settings["pad_token"]),
        **tokenizer.settings.get(GENERATION_CONFIG_KEY, {}),
        "eos_token_id": stop_ids if len(stop_ids) > 1 else stop_ids[0],
    }
