"""The default sizes and the datasets of objectives whose data consists of separate examples."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxllm.config import Config
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.example_layouts import (
    ExampleDataset,
    choose_packing_length,
    compute_padding_fraction,
    round_length,
)
from jaxllm.data.layouts.examples import Examples, choose_seq_len, choose_validation_examples
from jaxllm.data.prepare.corpus import Corpus
from jaxllm.data.prepare.holdout import Spans
from jaxllm.data.store.token_store import TokenStore
from jaxllm.hub.load import get_context_length
from jaxllm.infer import predict
from jaxllm.infer.device_model import DeviceModel
from jaxllm.model.families import count_learned_positions
from jaxllm.parallel.accelerators import Topology
from jaxllm.text.diagnostics import remove_diagnostics
from jaxllm.text.records.fields import Record
from jaxllm.train.objective import Objective

CHAT_SETTINGS = ("data.overlong", "data.chat_template", "data.template_args")
UNPACKED_LAYOUTS = ("grouped", "padded")


class ExampleObjective(Objective):
    dataset_class: ClassVar[type[ExampleDataset]] = ExampleDataset

    @property
    def reserved_tokens(self) -> int:
        """The positions of a sequence that are reserved for a sampled completion."""
        return 0

    def read_examples(self, store: TokenStore) -> Examples:
        return Examples.from_store(store, self.dataset_format.is_labelled)

    def get_default_sizes(
        self, config: Config, corpus: Corpus, batch_tokens: int, topology: Topology
    ) -> dict[str, Any]:
        layouts = self.constraints.layouts
        if config.data.weights:
            layouts = tuple(layout for layout in layouts if layout != "grouped")
        layout = config.data.layout or layouts[0]
        sources = [self.read_examples(source.store) for source in corpus.train]
        seq_len = config.data.seq_len or self._choose_seq_len(
            config, corpus, sources, layout, topology
        )
        if layout == "packed":
            batch_size = batch_tokens // seq_len
        else:
            examples_per_step = batch_tokens * sum(map(len, sources)) / corpus.token_count
            batch_size = min(max(2 ** int(math.log2(examples_per_step)), 8), 32)
        return {"data.layout": layout, "data.seq_len": seq_len, "train.batch_size": batch_size}

    def _choose_seq_len(
        self,
        config: Config,
        corpus: Corpus,
        sources: list[Examples],
        layout: str,
        topology: Topology,
    ) -> int:
        eval_sources = [self.read_examples(corpus.eval.store)] if corpus.eval else []
        # A step holds at least one sequence, which must fit in memory.
        default_limit = 2048 if topology.is_cpu else 4096
        model = config.model
        context_length = count_learned_positions(model) or model.context_length or math.inf
        example_length = choose_seq_len([*sources, *eval_sources], default_limit)
        seq_len = int(min(round_length(example_length + self.reserved_tokens), context_length))
        if layout != "packed":
            return seq_len
        lengths = np.concatenate([source.sizes for source in sources])
        max_seq_len = int(min(3 * seq_len, default_limit, context_length))
        return choose_packing_length(lengths, seq_len, max_seq_len)

    def get_eval_seq_len(self, config: Config, corpus: Corpus) -> int:
        assert corpus.eval and config.data.seq_len
        example_length = choose_seq_len([self.read_examples(corpus.eval.store)], 4096)
        seq_len = int(round_length(example_length + self.reserved_tokens))
        return min(max(seq_len, config.data.seq_len), get_context_length(config))

    def choose_validation_spans(self, stores: Sequence[TokenStore], fraction: float) -> list[Spans]:
        return choose_validation_examples(stores, fraction)

    def build_datasets(
        self, config: Config, corpus: Corpus, validation_spans: list[Spans], skipped: Counter[str]
    ) -> tuple[list[ExampleDataset], list[ExampleDataset]]:
        seq_len = config.data.seq_len
        assert seq_len

        def fit_examples(examples: Examples, name: str, counts: Counter[str]) -> Examples:
            overlong = config.data.overlong
            return examples.fit_to_length(seq_len, overlong, name, counts, self.reserved_tokens)

        def to_datasets(sources: list[Examples]) -> list[ExampleDataset]:
            is_packed = config.data.layout == "packed"
            return [
                self.dataset_class(examples, seq_len, corpus.tokenizer.vocab_size, is_packed)
                for examples in sources
                if len(examples)
            ]

        train_sources = []
        eval_sources = []
        for source, spans in zip(corpus.train, validation_spans, strict=True):
            examples = fit_examples(self.read_examples(source.store), source.name, skipped)
            is_validation = examples.is_within(spans)
            if is_validation.all():  # nothing would remain for training
                is_validation = np.zeros_like(is_validation)
            train_sources.append(examples[~is_validation])
            eval_sources.append(examples[is_validation])
        if corpus.eval:
            eval_skipped = remove_diagnostics(corpus.eval.store.skipped)
            train_stores = [source.store for source in corpus.train]
            examples = self.read_examples(corpus.eval.store)
            examples = examples.remove_trained_examples(train_stores, skipped)
            eval_sources = [fit_examples(examples, corpus.eval.name, eval_skipped)]
            for reason, count in eval_skipped.items():
                skipped[f"{reason}, in data.eval"] += count
        return to_datasets(train_sources), to_datasets(eval_sources)

    def predict_records(
        self, model: DeviceModel, config: Config, records: list[Record], **options: Any
    ) -> list[dict[str, Any]]:
        return predict.predict_replies(model, records, **options)

    def describe(self, config: Config, batches: Batches) -> Iterator[str]:
        yield f"Layout    {config.data.layout}, {compute_padding_fraction(batches):.1%} padding"
