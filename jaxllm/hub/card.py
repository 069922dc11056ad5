"""Writes the model card of an export: hub metadata, results and settings, but no local path."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from jaxllm.config import Config
from jaxllm.hub.load import SavedModel
from jaxllm.model.spec import ModelSpec
from jaxllm.runs import migration
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.runs.run_directory import RunDirectory

_INHERITED_KEYS = ("license", "license_name", "license_link", "base_model")
# Settings with these prefixes are listed if they differ from their defaults.
_LISTED_PREFIXES = (
    "seed",
    "model.",
    "lora.",
    "optimizer.",
    "data.seq_len",
    "data.layout",
    "train.batch_size",
    "train.steps",
    "train.tokens",
    "train.epochs",
    "train.precision",
)
# A built-in objective's section is listed in full. For a subclass, its changed settings are.
_OBJECTIVE_SECTIONS = ("dpo", "kto", "distill", "grpo", "ppo")


def write_card(model: SavedModel, directory: Path, is_adapter: bool = False) -> None:
    """Writes README.md into `directory`."""
    checkpoint = model.origin if isinstance(model.origin, Checkpoint) else None
    source = model.origin
    tags = ["jaxllm"]
    if checkpoint:
        source = migration.get_init_source(checkpoint.progress, checkpoint.config)
        tags.append(checkpoint.config.objective)
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if model.config.labels else "text-generation",
        "tags": tags,
    }
    if source:
        metadata |= _read_inherited_metadata(str(source))

    title_prefix = "An adapter for a" if is_adapter else "A"
    param_count = ModelSpec(model.config).count_params()
    action = "trained" if checkpoint else "exported"
    summary = f"It has a context of {model.context_length:,} tokens, and was {action} with jaxllm"
    if base_model := metadata.get("base_model"):
        summary += f", starting from [{base_model}](https://huggingface.co/{base_model})"
    lines = [
        f"# {title_prefix} {model.config.family} model of {param_count:,} parameters\n",
        f"{summary}.",
    ]
    if checkpoint:
        lines += _format_table("Results", "Measure", _collect_results(checkpoint))
        lines += _format_table("Training", "Setting", _collect_settings(checkpoint.config))
    front_matter = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    body = "\n".join(lines)
    (directory / "README.md").write_text(f"---\n{front_matter}---\n\n{body}\n", encoding="utf-8")


def _read_inherited_metadata(source: str) -> dict[str, Any]:
    """Reads the metadata that a model inherits.

    Args:
        source: The MODEL that the run started from, or that is exported.

    Returns:
        The licence on the card of `source`, and as `base_model` the nearest ancestor on the hub.
        Unknown entries are omitted.
    """
    path = Path(source).expanduser()
    cached_config = None if path.exists() else _find_cached_config(source)
    if cached_config:
        metadata = _read_front_matter([cached_config.with_name("README.md")])
        metadata["base_model"] = source
    else:
        candidates = [path / "README.md", path / "hf/README.md"]
        if len(path.parents) > 1:  # `source` may be RUN/checkpoints/STEP
            candidates.append(path.parents[1] / "hf/README.md")
        metadata = _read_front_matter(candidates)
        metadata["base_model"] = _get_hub_ancestor(metadata)
    return {key: value for key, value in metadata.items() if key in _INHERITED_KEYS and value}


def _read_front_matter(candidates: list[Path]) -> dict[str, Any]:
    """Returns the YAML header of the first card that exists, or nothing if it is unreadable."""
    with suppress(OSError, UnicodeError, yaml.YAMLError, StopIteration, TypeError, ValueError):
        text = next(filter(Path.is_file, candidates)).read_text("utf-8-sig")
        if header := re.match(r"---\n(.*?)\n---", text, re.DOTALL):
            return dict(yaml.safe_load(header[1]))
    return {}


def _get_hub_ancestor(metadata: dict[str, Any]) -> str | None:
    """Returns the `base_model` of a local model's card, if that is its nearest hub ancestor."""
    tags = str(metadata.get("tags"))
    if "jaxllm" not in tags:
        return None  # a third party's card names the model's base, and not the model itself
    if "base_model:" in tags:
        return None  # peft adds this tag when it writes the path that it loaded into a card
    base_model = metadata.get("base_model")
    return base_model if re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(base_model)) else None


def _find_cached_config(name: str) -> Path | None:
    """Returns the config.json of a downloaded hub model.

    A relative path can look like a hub name, but is not in the hub cache.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        cached_path = try_to_load_from_cache(name, "config.json")
    except ValueError:  # not a valid hub name
        return None
    return Path(cached_path) if isinstance(cached_path, str) else None


def _collect_settings(config: Config) -> dict[str, Any]:
    """Returns the settings to publish, without paths, function names and labels."""
    defaults = Config().flat()
    settings: dict[str, Any] = {"objective": config.objective}
    for key, value in config.flat().items():
        if value is None or key == "model.labels":
            continue
        section = key.partition(".")[0]
        is_changed = value != defaults.get(key)
        if section in _OBJECTIVE_SECTIONS and (section == config.objective or is_changed):
            settings[key] = _redact_objective_setting(key, value)
        elif key.startswith(_LISTED_PREFIXES) and is_changed:
            settings[key] = value
    return {key: value for key, value in settings.items() if value != ""}


def _redact_objective_setting(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return ", ".join(map(_describe_reward, value))
    if key.endswith(".teacher") and (Path(value).exists() or not _find_cached_config(value)):
        return "a local model"
    return value


def _describe_reward(reward: dict[str, Any]) -> str:
    """Returns the name of a built-in verifier, or else only the kind of the reward."""
    return reward.get("verifier") or next(kind for kind, value in reward.items() if value)


def _collect_results(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns the metrics to publish, without those named after the user's functions or data."""
    eval_set_prefixes = [f"eval_{name}_" for name in checkpoint.config.data.eval_sets]
    private_prefixes = ("reward_", "eval_reward_", *eval_set_prefixes)
    results = {key: f"{checkpoint.progress[key]:,}" for key in ("step", "tokens")}
    run = RunDirectory(str(checkpoint.directory.parent.parent))
    for record in run.read_metrics():
        is_exported_step = record["step"] == checkpoint.step
        prefixes = ("loss", "reward", "eval_") if is_exported_step else ("initial_eval_loss",)
        for key, value in record.items():
            is_public = key.startswith(prefixes) and not key.startswith(private_prefixes)
            if is_public and isinstance(value, float):
                results[key] = f"{value:.4g}"
    return results


def _format_table(title: str, key_heading: str, values: dict[str, Any]) -> list[str]:
    lines = [f"\n## {title}\n\n| {key_heading} | Value |\n|---|---|"]
    for key, value in values.items():
        lines.append(f"| {_format_cell(key)} | {_format_cell(value)} |")
    return lines


def _format_cell(value: Any) -> str:
    text = re.sub(r"[`|\n]", " ", str(value))
    return f"`{text}`"
