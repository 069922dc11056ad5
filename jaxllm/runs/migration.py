"""Compatibility with what earlier releases stored. Other modules see only the current format."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.errors import UserError
from jaxllm.kernels.attention.dispatch import AttentionKernel
from jaxllm.text.tokenizer.pretrained import load_tokenizer

# The key in progress.json for each field of `AttentionKernel`.
_STORED_KERNEL_KEYS = {
    "kind": "kind",
    "max_segments": "slots",
    "fallback_kernel": "crowded",
    "block_size": "block",
}


def migrate_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Completes a checkpoint's manifest.json. Format 1 has no directory of frozen weights."""
    return {"frozen": None} | stored


def migrate_progress(stored: dict[str, Any]) -> dict[str, Any]:
    """Completes a checkpoint's progress.json with the entries that later releases added."""
    defaults: dict[str, Any] = {
        "init": None,
        "base": None,
        "own": [],
        "attention": {},
        "best": None,
        "stopped": False,
        "steps": stored["step"],
        # Up to 0.2, the validation data of pretraining included duplicates of training documents.
        # Such a run keeps them, as its best checkpoint and its early stopping depend on that loss.
        "eval_copies": True,
    }
    sources = [{"window": None} | source for source in stored["sources"]]
    return defaults | stored | {"sources": sources}


def migrate_config(stored: Config) -> Config:
    """Completes a checkpoint's config. A format-1 LoRA run keeps its frozen weights in float32."""
    if stored.lora.rank and not stored.lora.dtype:
        return stored.replace({"lora.dtype": "float32"})
    return stored


def get_init_source(progress: dict[str, Any], config: Config) -> str | None:
    """Looks up the model that a run started from.

    Args:
        progress: The checkpoint's progress.
        config: The checkpoint's config.

    Returns:
        The resolved location of `init`. For a checkpoint from before that was recorded, `init` as
        the user wrote it. None if the run started from random weights.
    """
    return progress["init"] or config.init


def to_stored_kernel(kernel: AttentionKernel) -> dict[str, Any]:
    """Returns an attention kernel under the keys that progress.json has for it."""
    return {key: getattr(kernel, field) for field, key in _STORED_KERNEL_KEYS.items()}


def from_stored_kernel(stored: dict[str, Any]) -> AttentionKernel:
    fields = {field: stored[key] for field, key in _STORED_KERNEL_KEYS.items() if key in stored}
    return AttentionKernel(**fields)


def get_reference_identity(stored: dict[str, NDArray]) -> NDArray[np.uint32]:
    """Identifies the model that computed DPO's cached reference scores.

    Args:
        stored: The arrays of a checkpoint's reference group.

    Returns:
        The stored identity. Version 0.1 stored none, and gets a placeholder that matches no model.
    """
    return stored.get("identity", np.zeros(1, np.uint32))


def is_written_by_sweep(summary_path: storage.AnyPath, target_path: storage.AnyPath) -> bool:
    """Recognizes a config for `sweep.target` from version 0.2 or earlier, which has no header.

    Args:
        summary_path: The sweep's summary, which names the config that the sweep wrote.
        target_path: The config.
    """
    summary = storage.read_json_or_none(summary_path) or {}
    recorded_path = summary.get("prediction", {}).get("config", "")
    return recorded_path.endswith(f"/{target_path.name}")


def iter_tokenizer_fingerprints(tokenizer_path: str) -> Iterator[str]:
    """Yields each fingerprint that a run with this `tokenizer.path` may have stored.

    Up to version 0.2, the flags in tokenizer_config.json were not applied.
    """
    with suppress(UserError):
        yield load_tokenizer(tokenizer_path, flags=False).fingerprint
    yield load_tokenizer(tokenizer_path).fingerprint
