"""Decides which settings may change when a run resumes, or branches from another run.

In the tuples of patterns below, an entry that ends in "." or "_" is a prefix.
"""

from pathlib import Path

from jaxllm.config import Config
from jaxllm.config.train import RUN_LENGTH_KEYS
from jaxllm.errors import UserError
from jaxllm.model.families import count_learned_positions
from jaxllm.runs import migration
from jaxllm.runs.checkpoint import Checkpoint

# These do not affect the trained weights. Paths may change because their content is verified.
_MUTABLE_ON_RESUME = (
    "out",
    "mesh.",
    "cluster.",
    "track.",
    "checkpoint.",
    "data.cache",
    "train.micro_batch_size",
    "train.remat",
    "train.memory_gib",
    "train.scan_layers",
    "train.profile",
    "train.log_every",
    "train.eval_every",
    "train.sample_prompts",
    "data.eval",
    "data.eval_sets.",
    "data.train",
    "tokenizer.path",
)
# These determine the meaning of the stored arrays and data offsets.
_IMMUTABLE_ON_BRANCH = (
    "init",
    "objective",
    "seed",
    "model.",
    "lora.",
    "tokenizer.",
    "optimizer.name",
    "data.chat_template",
    "data.template_args.",
    "data.label_field",
    "data.shuffle",
    "data.eval_fraction",
)
# Exceptions to `_IMMUTABLE_ON_BRANCH`.
_MUTABLE_ON_BRANCH = (
    "model.rope_",
    "model.context_length",
    "model.dropout",
    "model.balance_weight",
    "lora.dropout",
    "tokenizer.path",
)
# These keep their stored values unless they are set explicitly, so that, for example, omitting
# checkpoint.keep does not delete checkpoints.
_INHERITED_UNLESS_SET = ("checkpoint.", "track.")
_PER_LAUNCH = ("train.memory_gib", "train.profile")
# These depend on the location or the hardware.
_NEVER_INHERITED = (
    "out",
    "mesh.",
    "tokenizer.path",
    "train.micro_batch_size",
    "train.remat",
    *_PER_LAUNCH,
)


def _matches_any(key: str, patterns: tuple[str, ...]) -> bool:
    return any(
        key.startswith(pattern) if pattern.endswith((".", "_")) else key == pattern
        for pattern in patterns
    )


def _inherit_config(user_config: Config, checkpoint: Checkpoint) -> Config:
    """Returns the checkpoint's config, overridden by the user's explicit settings."""
    overrides = {}
    for key, value in user_config.given().items():
        if value is None and not _matches_any(key, _INHERITED_UNLESS_SET):
            continue
        if value == "auto" and not _matches_any(key, _MUTABLE_ON_RESUME):
            continue
        overrides[key] = value
    seq_len = overrides.get("data.seq_len")
    if seq_len is not None and seq_len != checkpoint.config.data.seq_len:
        overrides.setdefault("data.stride", seq_len)
    if user_config.data.eval:
        overrides.pop("data.eval_fraction", None)
    launch_settings = {
        key: value
        for key, value in user_config.flat().items()
        if _matches_any(key, _NEVER_INHERITED)
    }
    return checkpoint.config.replace(launch_settings | overrides)


def resolve_branch_config(user_config: Config, parent: Checkpoint) -> Config:
    """Resolves the config of a new run that continues from another run's checkpoint.

    Args:
        user_config: The config as the user gave it.
        parent: The checkpoint that `resume_from` names.

    Returns:
        The parent's config with the user's overrides.

    Raises:
        UserError: If an override changes the model, the tokenizer, the optimizer or the data order.
    """
    config = _inherit_config(user_config, parent)
    parent_model = parent.config.model
    changes_context_length = config.model.context_length != parent_model.context_length
    if count_learned_positions(parent_model) and changes_context_length:
        raise UserError(
            "This model has learned position embeddings, so a branch cannot change "
            "model.context_length."
        )
    stored = parent.config.flat()
    conflicts = [
        f"{key} was {stored.get(key)}, is now {value}"
        for key, value in config.flat().items()
        if value != stored.get(key)
        and _matches_any(key, _IMMUTABLE_ON_BRANCH)
        and not _matches_any(key, _MUTABLE_ON_BRANCH)
    ]
    conflicts += _list_tokenizer_conflicts(user_config.tokenizer.path, parent)
    if conflicts:
        raise UserError(
            f"resume_from={user_config.resume_from} keeps that run's model, tokenizer, optimizer "
            f"and data order, but {'; '.join(conflicts)}. Leave that unset."
        )
    return config


def resolve_resumed_config(user_config: Config, checkpoint: Checkpoint) -> Config:
    """Resolves the config of a run that resumes from one of its checkpoints.

    Args:
        user_config: The config as the user gave it.
        checkpoint: The run's latest checkpoint.

    Returns:
        `user_config`, with its unset and "auto" settings taken from the checkpoint.

    Raises:
        UserError: If a setting that affects training has changed. The message names it.
    """
    saved_config = checkpoint.config
    if saved_config.resume_from or saved_config.init:
        # Such a run inherited many settings that its command does not repeat.
        user_config = _inherit_config(user_config, checkpoint)
    requested = user_config.flat()
    explicit = user_config.given()
    if user_config.data.eval:
        requested["data.eval_fraction"] = None
    # Either config may lack keys, because template arguments have arbitrary names.
    stored = dict.fromkeys(requested) | saved_config.flat()

    inherited = {key: value for key, value in stored.items() if key not in requested}
    conflicts = []
    for key, value in requested.items():
        is_mutable = _matches_any(key, _MUTABLE_ON_RESUME)
        if _matches_any(key, _INHERITED_UNLESS_SET):
            inherited[key] = explicit.get(key, stored[key])
        elif key in _PER_LAUNCH:
            continue
        elif value is None or (value == "auto" and not is_mutable):
            inherited[key] = stored[key]
        elif value != stored[key] and not is_mutable:
            conflicts.append(f"{key} was {stored[key]}, is now {value}")
    if user_config.data.train and user_config.data.weights != saved_config.data.weights:
        conflicts.append(
            f"the weights in data.train were {saved_config.data.weights}, "
            f"are now {user_config.data.weights}"
        )
    conflicts += _list_tokenizer_conflicts(user_config.tokenizer.path, checkpoint)
    if conflicts:
        length_keys = [f"train.{name}" for name in RUN_LENGTH_KEYS]
        run_length = next(f"{key}={stored[key]}" for key in length_keys if stored[key])
        raise UserError(
            f"Cannot resume {user_config.out} (step {checkpoint.step}, {run_length}) with other "
            f"settings: {'; '.join(conflicts)}. "
            "Repeat the first command or pass the run's config.yaml to resume it. "
            f"To continue with the changes, choose a new out and add resume_from={user_config.out}."
        )
    return user_config.replace(inherited)


def _list_tokenizer_conflicts(path: str | None, checkpoint: Checkpoint) -> list[str]:
    if path is None:
        return []
    if path == checkpoint.config.tokenizer.path and not Path(path).expanduser().exists():
        return []  # a hub name or a deleted file; the checkpoint contains a copy
    if checkpoint.tokenizer.fingerprint in migration.iter_tokenizer_fingerprints(path):
        return []
    return [f"tokenizer.path ({path}) is not the tokenizer that the run began with"]
