"""Chooses values for unset settings from the corpus, the hardware and the initial model."""

import math
from typing import Any

from jaxllm.config import Config
from jaxllm.data.batching.batches import Batches
from jaxllm.data.prepare import holdout
from jaxllm.data.prepare.corpus import Corpus
from jaxllm.errors import UserError
from jaxllm.hub.generation import get_stop_ids
from jaxllm.hub.load import SavedModel
from jaxllm.parallel.accelerators import Topology
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.train.objective import Objective

_MIN_DEFAULT_STEPS = 500


def round_to_power_of_two(value: float, minimum: int, maximum: int) -> int:
    return min(max(2 ** round(math.log2(value)), minimum), maximum)


def choose_sizes(
    config: Config, objective: Objective, corpus: Corpus, topology: Topology
) -> dict[str, Any]:
    """Returns the model's sizes, the batch shape and the precision, by dotted key."""
    model = config.model
    vocab_size = corpus.tokenizer.vocab_size
    # With `init`, a chat template may add tokens, and the embeddings then grow.
    if model.vocab_size and model.vocab_size < vocab_size and not config.init:
        raise UserError(
            f"model.vocab_size ({model.vocab_size}) is below the tokenizer's {vocab_size}. "
            "Unset it, and set tokenizer.vocab_size to train a smaller tokenizer."
        )
    max_batch_tokens = 4096 if topology.is_cpu else 1 << 19
    batch_tokens = round_to_power_of_two(3 * corpus.token_count**0.5, 64, max_batch_tokens)
    sizes = objective.get_default_sizes(config, corpus, batch_tokens, topology)
    min_batch_size = 1 if topology.is_cpu else topology.device_count
    batch_size = config.train.batch_size or max(sizes["train.batch_size"], min_batch_size)
    precision = config.train.precision
    if precision == "auto":
        precision = "float32" if topology.is_cpu else "bfloat16"
    return sizes | {
        "model.vocab_size": max(model.vocab_size or 0, vocab_size),
        "model.intermediate_size": model.mlp_size,
        "model.num_kv_heads": model.kv_heads,
        "model.head_dim": model.head_size,
        "model.labels": corpus.labels or sizes.get("model.labels"),
        "tokenizer.vocab_size": config.tokenizer.vocab_size or vocab_size,
        "data.eval_fraction": holdout.get_validation_fraction(config.data, corpus.token_count),
        "train.batch_size": batch_size,
        "train.precision": precision,
    }


def choose_tuning_defaults(
    config: Config, objective: Objective, init: SavedModel, tokenizer: Tokenizer
) -> dict[str, Any]:
    """Returns the LoRA and optimizer settings of a run that starts from the model `init`."""
    settings = _choose_lora_defaults(config, init, tokenizer) if config.lora.rank else {}
    defaults = objective.defaults
    user_settings = config.given()
    if "optimizer.lr" not in user_settings:
        settings["optimizer.lr"] = (
            defaults.lora_lr if config.lora.rank else defaults.full_finetuning_lr
        )
    if "optimizer.weight_decay" not in user_settings:
        settings["optimizer.weight_decay"] = 0.0
    return settings


def _choose_lora_defaults(config: Config, init: SavedModel, tokenizer: Tokenizer) -> dict[str, Any]:
    has_new_tokens = tokenizer.vocab_size > init.tokenizer.vocab_size
    trains_embeddings = config.lora.embeddings
    if has_new_tokens and trains_embeddings is False:
        raise UserError(
            "The chat template adds tokens, which frozen embeddings cannot learn. "
            "Unset lora.embeddings."
        )
    if trains_embeddings is None:
        # A base model has never generated its template's stop token, and adapters cannot
        # change that token's embedding.
        has_new_stop_token = not set(get_stop_ids(tokenizer)) <= set(get_stop_ids(init.tokenizer))
        trains_embeddings = has_new_tokens or has_new_stop_token
    dtype: str | None = config.lora.dtype
    if not dtype:
        dtype = init.get_dtype() if config.train.precision == "float32" else "bfloat16"
    return {"lora.embeddings": trains_embeddings, "lora.dtype": dtype}


def choose_schedule(
    config: Config, objective: Objective, train_batches: Batches, eval_batches: Batches | None
) -> tuple[int, dict[str, Any]]:
    """Resolves the length of the run.

    Returns:
        The number of steps, and values for `train.epochs` and `train.eval_every` if unset.
    """
    train = config.train
    settings: dict[str, Any] = {}
    epochs = train.epochs
    if not (train.steps or train.tokens or epochs):
        # One epoch, unless that has too few steps to learn from.
        min_epochs = math.ceil(_MIN_DEFAULT_STEPS / train_batches.steps_per_epoch)
        epochs = min(objective.defaults.max_epochs, min_epochs)
        settings["train.epochs"] = epochs
    if epochs:
        steps = train_batches.count_steps_for_epochs(epochs)
    else:
        steps = train.steps or train_batches.count_steps_for_tokens(train.tokens or 0)
    if train.eval_every is None:
        # Ten times per run or every 1,000 steps, unless that takes over a tenth of the time.
        interval = min(-(-steps // 10), 1000)
        min_interval = 4 * eval_batches.steps_per_epoch if eval_batches else 1
        settings["train.eval_every"] = max(interval, min_interval)
    return steps, settings
