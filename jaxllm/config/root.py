"""The root config of a run, and its loading and overriding."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, model_validator

from jaxllm.config import sources
from jaxllm.config.align import DistillConfig, DpoConfig, GrpoConfig, KtoConfig, PpoConfig
from jaxllm.config.data import DataConfig, TokenizerConfig
from jaxllm.config.lora import LoraConfig
from jaxllm.config.model import ModelConfig
from jaxllm.config.run import CheckpointConfig, ClusterConfig, MeshConfig, TrackConfig
from jaxllm.config.section import Location, Section
from jaxllm.config.train import RUN_LENGTH_KEYS, OptimizerConfig, TrainConfig


class Config(Section):
    """All settings of a run. `None` and "auto" values are derived from the data and hardware."""

    # The run directory, on a disk or in a bucket.
    out: Location | None = None
    # The training objective.
    objective: str = "pretrain"
    # A run, a Hugging Face directory or a Hub id that provides the weights, architecture and
    # tokenizer.
    init: Location | None = None
    # Another run, or one of its checkpoints, to branch from.
    resume_from: Location | None = None
    # The seed of the weight initialization and the data order.
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    dpo: DpoConfig = DpoConfig()
    kto: KtoConfig = KtoConfig()
    distill: DistillConfig = DistillConfig()
    grpo: GrpoConfig = GrpoConfig()
    ppo: PpoConfig = PpoConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: ClusterConfig = ClusterConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    track: TrackConfig = TrackConfig()

    @property
    def inherits_objective(self) -> bool:
        """Whether the objective, like most other settings, comes from the `resume_from` run."""
        return bool(self.resume_from) and "objective" not in self.model_fields_set

    @model_validator(mode="after")
    def _validate_across_sections(self) -> Self:
        """The objective and the model family validate the settings that depend on them."""
        if self.inherits_objective:
            return self
        if self.data.layout == "grouped" and self.data.weights:
            raise ValueError(
                "data.layout=grouped cannot mix weighted sources. Choose another layout."
            )
        if self.lora.rank and not (self.init or self.resume_from):
            raise ValueError("lora.rank adapts a trained model. Set init to that model.")
        if self.lora.rank and self.optimizer.name == "muon":
            raise ValueError(
                "Muon updates full weight matrices, which lora.rank freezes. "
                "Set optimizer.name=adamw."
            )
        if self.lora.quantize and self.train.precision == "fp8":
            raise ValueError(
                "train.precision=fp8 would keep a second copy of the weights that lora.quantize "
                "compresses. Set train.precision=auto."
            )
        if not self.lora.rank and self.lora != LoraConfig():
            raise ValueError("The settings under lora need lora.rank, such as lora.rank=16.")
        return self

    @classmethod
    def load(cls, source: str | Path | None = None, *arguments: str, **settings: Any) -> Self:
        """Loads a config. Each argument overrides those before it.

        Example:
            Config.load("10m", "train.steps=100", out="runs/demo", data={"train": "book.txt"})

        Args:
            source: The name of a recipe, or the path of a YAML file.
            *arguments: Settings of the form `key=value`.
            **settings: Settings as keywords, with a dictionary for a section.

        Raises:
            UserError: A setting is unknown or invalid.
        """
        file_settings = sources.read_file(source) if source else {}
        overrides = sources.parse_arguments(arguments) | sources.flatten(settings)
        return cls._merge_settings(file_settings, overrides)

    def replace(self, settings: Mapping[str, Any]) -> Self:
        """Returns a validated copy with `settings`, nested or with dotted keys, overridden."""
        return self._merge_settings(self.given(), sources.flatten(settings))

    def given(self) -> dict[str, Any]:
        """Returns the explicitly set settings, by dotted key."""
        return sources.flatten(self.model_dump(mode="json", exclude_unset=True))

    def flat(self) -> dict[str, Any]:
        """Returns all settings, including defaults, by dotted key."""
        return sources.flatten(self.model_dump(mode="json"))

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    @classmethod
    def _merge_settings(cls, base: dict[str, Any], overrides: dict[str, Any]) -> Self:
        # An overridden run length replaces the base's, even if that is in another unit.
        length_keys = [f"train.{name}" for name in RUN_LENGTH_KEYS]
        if any(overrides.get(key) is not None for key in length_keys):
            base = {key: value for key, value in base.items() if key not in length_keys}
        settings = base | overrides
        has_tokenizer = any(settings.get(key) for key in ("init", "resume_from", "tokenizer.path"))
        if settings.get("distill.teacher") and not has_tokenizer:
            # A student must have its teacher's vocabulary.
            settings["tokenizer.path"] = settings["distill.teacher"]
        return cls.from_settings(sources.unflatten(settings))
