"""The examples of a token store: their validation split, and the handling of overlong ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from jaxllm.data.layouts.sequences import Indices
from jaxllm.data.prepare.holdout import MAX_VALIDATION_TOKENS, Spans, find_duplicates
from jaxllm.data.store.loss_mask import MaskedTokenIds, get_loss_mask
from jaxllm.data.store.token_store import TokenStore
from jaxllm.errors import UserError

_MAX_DROPPED_FRACTION = 0.05  # If data.overlong is unset.


@dataclass(frozen=True)
class Examples:
    """A subset of the documents that an encoder of `prepare/encoders.py` wrote."""

    store: TokenStore
    has_class_labels: bool  # Whether the last value of each example is a class.
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]  # The input count before truncation, one less than the value count.
    max_length: int = 1 << 62  # Longer examples are truncated.

    @classmethod
    def from_store(cls, store: TokenStore, has_class_labels: bool) -> Self:
        starts, lengths, _ = store.read_document_table()
        return cls(store, has_class_labels, starts, lengths - 1)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, selection: NDArray) -> Self:
        return replace(self, starts=self.starts[selection], sizes=self.sizes[selection])

    def remove_trained_examples(
        self, train_stores: Sequence[TokenStore], skipped: Counter[str]
    ) -> Self:
        """Removes the examples that are also in `train_stores`, and counts them in `skipped`."""
        starts, _, hashes = self.store.read_document_table()
        example_hashes = hashes[np.isin(starts, self.starts)]
        return self[~find_duplicates(self.store, example_hashes, train_stores, skipped)]

    def is_within(self, spans: Spans) -> NDArray[np.bool_]:
        return np.isin(self.starts, spans[:, 0])

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of positions that each example takes in a sequence."""
        return np.minimum(self.sizes, self.max_length)

    def read_values(self, indices: Indices) -> list[MaskedTokenIds]:
        starts = self.starts[indices]
        stops = starts + self.sizes[indices] + 1
        ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))
        return [self._truncate(values) for values, _ in self.store.read(ranges)]

    def _truncate(self, values: MaskedTokenIds) -> MaskedTokenIds:
        if len(values) <= self.max_length + 1:
            return values
        last_target = values[-1] if self.has_class_labels else values[self.max_length]
        return np.append(values[: self.max_length], last_target)

    def has_trainable_tokens(self, indices: Indices) -> list[bool]:
        """Returns whether each example still has a trained target after truncation."""
        return [bool(get_loss_mask(values[1:]).any()) for values in self.read_values(indices)]

    def fit_to_length(
        self,
        seq_len: int,
        overlong: str | None,
        source_name: str,
        skipped: Counter[str],
        completion_length: int = 0,
    ) -> Self:
        """Applies `data.overlong`.

        Args:
            seq_len: The sequence length.
            overlong: "drop", "truncate", "error", or None to drop at most 5% of the examples.
            source_name: The name of the data in error messages.
            skipped: Receives the counts of dropped and truncated examples.
            completion_length: The positions to reserve for a sampled completion.

        Returns:
            The remaining examples.

        Raises:
            UserError: `overlong` rejects the overlong examples, or none would remain.
        """
        required_lengths = self.sizes + completion_length
        overlong_indices = np.flatnonzero(required_lengths > seq_len)
        overlong_count = len(overlong_indices)
        if not overlong_count:
            return self
        reason = (
            f"{overlong_count:,} of the {len(self):,} examples in {source_name} are longer than "
            f"data.seq_len ({seq_len:,})"
        )
        if completion_length:
            reason += f" with a completion of max_tokens ({completion_length:,})"
        hint = f"Raise data.seq_len (the longest has {required_lengths.max():,} tokens)"
        has_too_many = overlong_count > _MAX_DROPPED_FRACTION * len(self)
        if overlong == "error" or (overlong is None and has_too_many):
            modes = "drop" if completion_length else "drop or truncate"
            raise UserError(f"{reason}. {hint}, or set data.overlong to {modes}.")
        truncated = replace(self, max_length=seq_len)
        keep_mask = required_lengths <= seq_len
        if overlong == "truncate":
            keep_mask[overlong_indices] = truncated.has_trainable_tokens(overlong_indices)
            truncated_count = int(keep_mask[overlong_indices].sum())
            skipped += Counter({f"the end of an example over {seq_len:,} tokens": truncated_count})
        if not keep_mask.any():
            raise UserError(f"{reason}, which leaves nothing to learn from. {hint}.")
        skipped += Counter({f"example over {seq_len:,} tokens": int((~keep_mask).sum())})
        return truncated[keep_mask]


def choose_validation_examples(stores: Sequence[TokenStore], fraction: float) -> list[Spans]:
    """Holds out the examples with the lowest prompt hashes, up to `fraction` of the tokens.

    Returns:
        For each store, the span of each validation example.
    """
    # The upper half of an example's hash is the hash of its prompt.
    tables = [
        (starts, lengths, hashes >> 32)
        for starts, lengths, hashes in map(TokenStore.read_document_table, stores)
    ]
    all_hashes = np.concatenate([hashes for _, _, hashes in tables])
    all_lengths = np.concatenate([lengths for _, lengths, _ in tables])
    prompt_hashes, group_indices = np.unique(all_hashes, return_inverse=True)
    group_sizes = np.bincount(group_indices, all_lengths)
    target_size = min(fraction * group_sizes.sum(), MAX_VALIDATION_TOKENS)
    # A prompt whose examples alone exceed the target stays in the training data.
    is_eligible = group_sizes <= target_size
    cumulative_sizes = np.cumsum(np.where(is_eligible, group_sizes, 0))
    selected_hashes = prompt_hashes[is_eligible & (cumulative_sizes <= target_size)]
    if target_size and not is_eligible.any() and len(prompt_hashes) > 1:
        smallest_group = group_sizes.argmin()
        if group_sizes[smallest_group] <= group_sizes.sum() / 4:
            selected_hashes = prompt_hashes[[smallest_group]]
    return [
        np.stack([starts, starts + lengths], 1)[np.isin(hashes, selected_hashes)]
        for starts, lengths, hashes in tables
    ]


def choose_seq_len(sources: Sequence[Examples], default_length: int) -> int:
    """Chooses a sequence length for the examples.

    Returns:
        The maximum example length, unless outliers far above `default_length` would make every
        sequence as costly as themselves. Then the 99th percentile, and at least `default_length`.
    """
    max_length = int(np.concatenate([source.sizes for source in sources]).max())
    p99_length = max(int(np.quantile(source.sizes, 0.99, method="higher")) for source in sources)
    if max_length <= max(default_length, 2 * p99_length):
        return max_length
    return max(default_length, p99_length)
