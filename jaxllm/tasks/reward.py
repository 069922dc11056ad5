"""Reward modelling with the Bradley-Terry loss. The model is a classifier with one label."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import NDArray

from jaxllm.config import Config
from jaxllm.data.layouts.sequences import Batch
from jaxllm.data.prepare.corpus import Corpus
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.prepare.encoders import ScoredPairEncoder
from jaxllm.data.store.loss_mask import get_token_ids
from jaxllm.errors import UserError
from jaxllm.infer import predict
from jaxllm.infer.classifier import score_token_ids
from jaxllm.infer.device_model import DeviceModel
from jaxllm.model.decoder import Decoder
from jaxllm.parallel.accelerators import Topology
from jaxllm.tasks.shared.examples import CHAT_SETTINGS
from jaxllm.tasks.shared.pairwise import (
    PairwiseObjective,
    PerSide,
    ScoreReference,
    flatten_sides,
    get_pair_mask,
)
from jaxllm.text.chat.conversations import read_chosen, read_message_texts
from jaxllm.text.records.fields import Record
from jaxllm.train.objective import Defaults
from jaxllm.train.step.loss import Loss, Predictions


class BradleyTerry(PairwiseObjective):
    constraints = PairwiseObjective.constraints._replace(
        supported_settings=(*CHAT_SETTINGS, "model.labels")
    )
    defaults = Defaults(full_finetuning_lr=2e-5, max_epochs=1)
    dataset_format = DatasetFormat(
        lambda tokenizer, config: ScoredPairEncoder(tokenizer, config.data),
        partial(read_message_texts, read=read_chosen),
        is_chat=True,
    )

    def validate_config(self, config: Config) -> None:
        if len(config.model.labels or ()) > 1:
            raise UserError(f"objective={config.objective} gives one score. Unset model.labels.")

    def get_default_sizes(
        self, config: Config, corpus: Corpus, batch_tokens: int, topology: Topology
    ) -> dict[str, Any]:
        sizes = super().get_default_sizes(config, corpus, batch_tokens, topology)
        return sizes | {"model.labels": ["reward"]}

    def get_planning_sizes(self, seq_len: int) -> dict[str, Any]:
        return super().get_planning_sizes(seq_len) | {"model.labels": ["reward"]}

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        """-log sigmoid(r(chosen) - r(rejected))."""
        chosen, rejected = _compute_rewards(model, batch).T
        margin = chosen - rejected
        mask = get_pair_mask(batch)
        metrics = {"accuracy": (mask * (margin > 0)).sum(), "margin": (mask * margin).sum()}
        return Loss(-(mask * jax.nn.log_sigmoid(margin)).sum(), mask.sum(), metrics)

    def predict(self, model: Decoder, batch: Batch) -> Predictions:
        mask = get_pair_mask(batch) > 0
        return Predictions(_compute_rewards(model, batch), jnp.zeros(len(mask), int), mask)

    def evaluate_examples(
        self, model: DeviceModel, examples: list[NDArray], score_reference: ScoreReference
    ) -> dict[str, float]:
        token_ids = [get_token_ids(example[:-1]).tolist() for example in examples]
        chosen, rejected = score_token_ids(model, token_ids).reshape(-1, 2).T
        margin = chosen - rejected
        return {
            "loss": float(np.logaddexp(0, -margin).mean()),
            "accuracy": float((margin > 0).mean()),
            "margin": float(margin.mean()),
            "examples": len(margin),
        }

    def predict_records(
        self, model: DeviceModel, config: Config, records: list[Record], **options: Any
    ) -> list[dict[str, Any]]:
        return predict.predict_rewards(model, records)


def _compute_rewards(model: Decoder, batch: Batch) -> PerSide:
    sequences = flatten_sides(batch)
    scores = model.class_scores(sequences["tokens"], sequences["segments"], sequences["positions"])
    return scores.reshape(-1, 2)
