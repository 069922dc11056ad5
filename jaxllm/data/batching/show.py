"""Renders a batch as text for inspection."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from rich.text import Text

from jaxllm.data.layouts.sequences import Batch
from jaxllm.text.tokenizer.tokenizer import Tokenizer


def describe_batch(
    batch: Batch, tokenizer: Tokenizer, show_loss_mask: bool, labels: Sequence[str] | None
) -> Iterator[Text]:
    """Yields a heading for each sequence and a line for each of its segments.

    Args:
        batch: Arrays of shape [batch, seq], or [batch, 2, seq] for pairs.
        tokenizer: Decodes the tokens.
        show_loss_mask: Whether trained tokens are shown in green, between ⟦ and ⟧.
        labels: The class names, if the targets are classes.
    """
    headings = _list_headings(batch)
    arrays = {
        name: batch[name].reshape(len(headings), -1)
        for name in ("tokens", "targets", "weights", "segments")
    }
    for index, segment_ids in enumerate(arrays["segments"]):
        yield Text(headings[index])
        for segment_id in dict.fromkeys(segment_ids.tolist()):
            in_segment = segment_ids == segment_id
            tokens = arrays["tokens"][index, in_segment].tolist()
            targets = arrays["targets"][index, in_segment].tolist()
            line = Text(f"  {len(tokens):>5} tokens  ")
            if not segment_id:
                line.append("(padding)")
            elif not show_loss_mask:
                line.append(_decode_quoted(tokenizer, tokens))
            elif labels:
                line.append(f"{_decode_quoted(tokenizer, tokens)} ")
                line.append(f"⟦{labels[targets[-1]]!r}⟧", "green")
            else:
                loss_mask = np.append(False, arrays["weights"][index, in_segment] > 0)
                _append_masked_text(line, tokenizer, [tokens[0], *targets], loss_mask.tolist())
            yield line


def _list_headings(batch: Batch) -> list[str]:
    headings = [f"row {index}" for index in range(len(batch["segments"]))]
    if batch["segments"].ndim != 3:
        return headings
    side_headings = []
    for index, heading in enumerate(headings):
        sides = ("chosen", "rejected")
        if "desirable" in batch:
            sides = ("desirable" if batch["desirable"][index] else "undesirable", "mismatched")
        side_headings += [f"{heading}, {side}" for side in sides]
    return side_headings


def _append_masked_text(
    line: Text, tokenizer: Tokenizer, token_ids: list[int], loss_mask: list[bool]
) -> None:
    pairs = zip(token_ids, loss_mask, strict=True)
    for is_trained, group in itertools.groupby(pairs, lambda pair: pair[1]):
        text = _decode_quoted(tokenizer, [token_id for token_id, _ in group])[1:-1]
        if is_trained:
            line.append(f"⟦{text}⟧", "green")
        else:
            line.append(text, "dim")


def _decode_quoted(tokenizer: Tokenizer, token_ids: Sequence[int]) -> str:
    # repr escapes control characters, which a terminal would interpret.
    return repr(tokenizer.decode(token_ids, keep_special=True))
