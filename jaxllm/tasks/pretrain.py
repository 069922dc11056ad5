"""Pretraining: next-token prediction on plain text, with the documents concatenated."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxllm.config import Config
from jaxllm.data.layouts.stream import StreamDataset
from jaxllm.data.prepare import holdout
from jaxllm.data.prepare.corpus import Corpus
from jaxllm.data.prepare.dataset_format import PLAIN_TEXT
from jaxllm.data.prepare.holdout import Spans
from jaxllm.data.store.token_store import TokenStore
from jaxllm.errors import UserError
from jaxllm.infer import predict
from jaxllm.infer.device_model import DeviceModel
from jaxllm.parallel.accelerators import Topology
from jaxllm.tasks.shared.next_token import NextTokenObjective
from jaxllm.text.records.fields import Record
from jaxllm.train.objective import BatchFormat, Constraints
from jaxllm.train.setup.defaults import round_to_power_of_two
from jaxllm.train.step.step_objective import EvaluationSpec

MIN_TOKENS = 32


class Pretrain(NextTokenObjective):
    constraints = Constraints(layouts=("stream",), supported_settings=("data.stride",))
    dataset_format = PLAIN_TEXT
    batch_format = BatchFormat(typical_document_length=600)
    evaluation = EvaluationSpec(has_bits_per_byte=True, sample_prompts=("", ""))

    def get_default_sizes(
        self, config: Config, corpus: Corpus, batch_tokens: int, topology: Topology
    ) -> dict[str, Any]:
        seq_len = config.data.seq_len
        if not seq_len:
            max_seq_len = 256 if topology.is_cpu else 1024
            seq_len = round_to_power_of_two(corpus.token_count**0.5 / 2, 16, max_seq_len)
            seq_len = max(seq_len, config.data.stride or 0)
            seq_len = min(seq_len, config.model.context_length or seq_len)
        return {
            "data.layout": "stream",
            "data.seq_len": seq_len,
            "data.stride": config.data.stride or seq_len,
            "train.batch_size": batch_tokens // seq_len,
        }

    def get_planning_sizes(self, seq_len: int) -> dict[str, Any]:
        return {"train.batch_size": 2**19 // seq_len}

    def choose_validation_spans(self, stores: Sequence[TokenStore], fraction: float) -> list[Spans]:
        return holdout.choose_validation_spans(stores, fraction)

    def build_datasets(
        self, config: Config, corpus: Corpus, validation_spans: list[Spans], skipped: Counter[str]
    ) -> tuple[list[StreamDataset], list[StreamDataset]]:
        seq_len = config.data.seq_len
        stride = config.data.stride
        assert seq_len and stride
        stores = [source.store for source in corpus.train]
        validation_data = list(zip(stores, validation_spans, strict=True))
        train_datasets = []
        for store, spans in validation_data:
            train_spans = holdout.get_remaining_spans(store, spans)
            train_datasets.append(
                StreamDataset(store, train_spans, corpus.tokenizer, seq_len, stride)
            )

        token_count = sum(dataset.token_count for dataset in train_datasets)
        for source, dataset in zip(corpus.train, train_datasets, strict=True):
            if not len(dataset) or token_count < MIN_TOKENS:
                raise UserError(
                    f"{source.name} holds too little text: {dataset.token_count} tokens to train "
                    f"on, and a run needs {MIN_TOKENS}. Add more text."
                )

        if corpus.eval:
            excluded_stores = [] if corpus.eval_copies else stores
            unseen_spans = holdout.find_unseen_spans(corpus.eval.store, excluded_stores, skipped)
            validation_data = [(corpus.eval.store, unseen_spans)]
        eval_datasets = [
            StreamDataset(store, spans, corpus.tokenizer, seq_len, seq_len)
            for store, spans in validation_data
            if len(spans)
        ]
        return train_datasets, eval_datasets

    def predict_records(
        self, model: DeviceModel, config: Config, records: list[Record], **options: Any
    ) -> list[dict[str, Any]]:
        return predict.predict_continuations(model, config.data, records, **options)
