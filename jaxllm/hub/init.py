"""The settings that a new run inherits from `init` or from `resume_from`."""

from typing import NamedTuple

from jaxllm.config import Config, ModelConfig
from jaxllm.config.lora import LoraConfig
from jaxllm.data.prepare.corpus import Corpus, prepare_corpus
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.errors import UserError
from jaxllm.hub.load import SavedModel, open_model
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.runs.resume import resolve_branch_config
from jaxllm.runs.run_directory import RunDirectory

# Prefixes of the model settings that do not constrain the stored weights. A run may override
# them, for example to extend the context or to regularize.
_OVERRIDABLE_PREFIXES = (
    "context_length",
    "dropout",
    "sliding_window",
    "rope_",
    "labels",
    "balance_weight",
)


class InitSource(NamedTuple):
    """A run's completed config, with the checkpoint or the model that the run starts from."""

    config: Config
    checkpoint: Checkpoint | None = None
    init: SavedModel | None = None

    def prepare_corpus(self, dataset_format: DatasetFormat, ray: str | None = None) -> Corpus:
        if self.checkpoint:
            # The checkpoint's tokenizer already has the chat template.
            config = self.config.replace({"data.chat_template": None})
            return prepare_corpus(config, dataset_format, self.checkpoint.tokenizer, ray)
        tokenizer = self.init.tokenizer if self.init else None
        return prepare_corpus(self.config, dataset_format, tokenizer, ray)


def open_init_source(config: Config, lazy: bool = False) -> InitSource:
    """Opens `config.resume_from` or `config.init`, and completes the config from it."""
    if config.resume_from:
        parent = RunDirectory(config.resume_from).open_checkpoint()
        return InitSource(resolve_branch_config(config, parent), parent)
    if not config.init:
        return InitSource(config)
    model = open_model(config.init, lazy=lazy)
    if model.adapter.continues_training and config.lora.rank:
        config = _inherit_lora_config(config, model.adapter.lora)
    vocab_size = model.tokenizer.vocab_size
    config = inherit_model_config(config, model.config, model.context_length, vocab_size)
    return InitSource(config, init=model)


def _inherit_lora_config(config: Config, adapter: LoraConfig) -> Config:
    """Returns the config for training a peft adapter further."""
    stored = adapter.model_dump(exclude_unset=True)
    requested = config.lora.model_dump(exclude_unset=True, exclude_none=True)
    requested["targets"] = tuple(sorted(set(requested.get("targets", stored["targets"]))))
    fixed_keys = ["rank", "alpha", "targets"]
    if adapter.embeddings:
        fixed_keys.append("embeddings")
    conflicts = [
        f"lora.{key} is {stored[key]}, not {requested[key]}"
        for key in fixed_keys
        if key in requested and requested[key] != stored[key]
    ]
    if conflicts:
        raise UserError(
            f"The adapter in init determines these settings: {'; '.join(conflicts)}. "
            "For a new adapter on top of it, merge it first with `jaxllm export`."
        )
    return config.replace({"lora": stored | requested})


def inherit_model_config(
    config: Config, model: ModelConfig, context_length: int, tokenizer_vocab_size: int
) -> Config:
    """Completes a run's config from the model that the run starts from.

    Args:
        config: The user's config.
        model: The architecture of the initial model.
        context_length: The initial model's maximum sequence length.
        tokenizer_vocab_size: The number of tokens in the initial model's tokenizer.

    Returns:
        `config` with all model settings and `tokenizer.vocab_size` set.

    Raises:
        UserError: If settings contradict the initial model. The message names them.
    """
    stored = model.model_dump() | {
        "intermediate_size": model.mlp_size,
        "experts_per_token": model.num_experts and model.active_experts,
        "num_kv_heads": model.kv_heads,
        "head_dim": model.head_size,
        "labels": None,  # the training data determines them
    }
    requested = config.model.model_dump(exclude_unset=True, exclude_none=True)
    overrides = {
        key: value for key, value in requested.items() if key.startswith(_OVERRIDABLE_PREFIXES)
    }
    # The embeddings may grow, for the tokens that a chat template adds.
    if requested.get("vocab_size", 0) > stored["vocab_size"]:
        overrides["vocab_size"] = requested["vocab_size"]

    conflicts = [
        f"model.{key} is {stored[key]}, not {value}"
        for key, value in requested.items()
        if key not in overrides and value != stored[key]
    ]
    if config.tokenizer.path:
        conflicts.append(f"it has its own tokenizer, not tokenizer.path={config.tokenizer.path}")
    if config.tokenizer.vocab_size not in (None, tokenizer_vocab_size):
        conflicts.append(
            f"tokenizer.vocab_size is {tokenizer_vocab_size}, not {config.tokenizer.vocab_size}"
        )
    if conflicts:
        raise UserError(
            f"The model in init determines the architecture: {'; '.join(conflicts)}. "
            "Remove these settings."
        )

    settings = stored | overrides
    settings["context_length"] = max(
        context_length, overrides.get("context_length", 0), config.data.seq_len or 0
    )
    changes = {f"model.{key}": value for key, value in settings.items()}
    return config.replace(changes | {"tokenizer.vocab_size": tokenizer_vocab_size})
