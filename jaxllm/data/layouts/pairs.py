"""Preference pairs. Each is stored as two documents: the chosen side, then the rejected side."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from jaxllm.data.layouts.example_layouts import ExampleDataset
from jaxllm.data.layouts.examples import Examples
from jaxllm.data.layouts.sequences import Batch, Indices
from jaxllm.data.store.loss_mask import get_loss_mask
from jaxllm.data.store.token_store import TokenStore


@dataclass(frozen=True)
class Pairs(Examples):
    """A pair is as long as its longer side. Truncating the ends keeps their prompts equal."""

    side_sizes: NDArray[np.int64] = field(kw_only=True)  # [pair, 2]

    @classmethod
    def from_store(cls, store: TokenStore, has_class_labels: bool = False) -> Self:
        documents = Examples.from_store(store, False)
        side_sizes = documents.sizes.reshape(-1, 2)
        return cls(store, False, documents.starts[::2], side_sizes.max(1), side_sizes=side_sizes)

    def __getitem__(self, selection: NDArray) -> Self:
        return replace(super().__getitem__(selection), side_sizes=self.side_sizes[selection])

    def split_sides(self) -> tuple[Examples, Examples]:
        chosen_sizes, rejected_sizes = self.side_sizes.T
        rejected_starts = self.starts + chosen_sizes + 1
        return (
            Examples(self.store, False, self.starts, chosen_sizes, self.max_length),
            Examples(self.store, False, rejected_starts, rejected_sizes, self.max_length),
        )

    def has_trainable_tokens(self, indices: Indices) -> list[bool]:
        chosen_values, rejected_values = (side.read_values(indices) for side in self.split_sides())
        return [
            bool(
                get_loss_mask(chosen).any()
                and get_loss_mask(rejected).any()
                and not np.array_equal(chosen[:-1], rejected[:-1])
            )
            for chosen, rejected in zip(chosen_values, rejected_values, strict=True)
        ]


class PairDataset(ExampleDataset):
    """Its batches have arrays of shape [pair, 2, seq]."""

    side_count = 2

    def __init__(
        self, pairs: Examples, seq_len: int, vocab_size: int, packed: bool = False
    ) -> None:
        assert isinstance(pairs, Pairs) and not packed
        super().__init__(pairs, seq_len, vocab_size)
        self._sides = [ExampleDataset(side, seq_len, vocab_size) for side in pairs.split_sides()]
        self.token_count = sum(side.token_count for side in self._sides)

    def take(self, indices: Indices) -> Batch:
        chosen, rejected = (side.take(indices) for side in self._sides)
        return {name: np.stack([chosen[name], rejected[name]], axis=1) for name in chosen}
