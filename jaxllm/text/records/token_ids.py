"""Reads pretokenized records: `input_ids`, with the `labels` or masks of transformers and TRL."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import UserError
from jaxllm.text.records.fields import UNUSED_FIELDS, Record, is_missing

_LOSS_MASK_FIELDS = ("completion_mask", "assistant_masks", "loss_mask")
FIELDS = {"input_ids", "labels", "attention_mask", "mask", *_LOSS_MASK_FIELDS}
_IGNORE_INDEX = -100


class NoTextError(UserError):
    """Text was requested from a record that has only token ids."""


def has_token_ids(record: Record, text_fields: Collection[str]) -> bool:
    """Returns whether a record has `input_ids` and none of `text_fields`, which take precedence."""
    fields = record.value
    if not isinstance(fields, dict) or fields.get("input_ids") is None:
        return False
    return not any(
        name.lower() in text_fields and name not in FIELDS and not is_missing(value)
        for name, value in fields.items()
    )


class TokenizedRecord:
    """The tokens of a pretokenized record, without padding.

    Attributes:
        record: The source record.
        ids: The token ids, of shape [tokens].
        loss_mask: Whether each token is trained on, of shape [tokens].
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        ids = _read_integers(record, "input_ids")
        names = [name for name, value in record.value.items() if value is not None]
        if "mask" in names:
            raise record.make_error(
                "mask may mean either an attention mask or a loss mask. If 1 marks what to train "
                "on, set data.fields.loss_mask=mask."
            )
        non_padding_mask = np.ones(len(ids), bool)
        if "attention_mask" in names:
            non_padding_mask = _read_integers(record, "attention_mask", len(ids)) != 0
        loss_mask = np.ones(len(ids), bool)
        for name in names:
            if name in _LOSS_MASK_FIELDS:
                mask = _read_integers(record, name, len(ids))
                if not np.isin(mask, (0, 1)).all():
                    raise record.make_error(f"{name} may hold only 0 and 1. Repair the record.")
                loss_mask &= mask == 1
            elif name not in FIELDS:
                record.record_diagnostic(UNUSED_FIELDS, name)
        if "labels" in names:
            labels = _read_integers(record, "labels", len(ids))
            loss_mask &= labels != _IGNORE_INDEX
            if (labels != ids)[loss_mask & non_padding_mask].any():
                raise record.make_error(
                    f"each of the labels must be {_IGNORE_INDEX} or its input id. "
                    "Do not shift them."
                )
        self.ids = ids[non_padding_mask]
        self.loss_mask = loss_mask[non_padding_mask]

    def __iter__(self) -> Iterator[str]:
        raise NoTextError(
            f"{self.record.file} holds token ids, not text. Set tokenizer.path to the tokenizer "
            "that made them."
        )

    def get_validated_ids(self, vocab_size: int) -> NDArray[np.int64]:
        invalid_ids = self.ids[(self.ids < 0) | (self.ids >= vocab_size)]
        if len(invalid_ids):
            raise self.record.make_error(
                f"the id {invalid_ids[0]} is not among the tokenizer's {vocab_size:,}. "
                "Use the tokenizer that made the file."
            )
        return self.ids


def _read_integers(
    record: Record, name: str, expected_length: int | None = None
) -> NDArray[np.int64]:
    values: Any = record.value[name]
    is_integer_list = isinstance(values, list) and set(map(type, values)) <= {int, bool}
    if not is_integer_list or max(map(abs, values), default=0) >= 1 << 62:
        raise record.make_error(
            f"{name} must be a list of whole numbers. Repair it, or set data.fields.{name}=null."
        )
    if expected_length not in (None, len(values)):
        raise record.make_error(
            f"{name} has {len(values):,} values, and input_ids has {expected_length:,}. "
            "Repair the record."
        )
    return np.array(values, np.int64)
