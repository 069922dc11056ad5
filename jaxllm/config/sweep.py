"""The settings of a sweep, which are a run's config with an additional `sweep` section."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from jaxllm.config import sources
from jaxllm.config.root import Config
from jaxllm.config.section import Count, Positive, Section


class SweepConfig(Section):
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    budgets: list[Positive] = Field(default_factory=list)
    sizes: Annotated[Count, Field(ge=3)] = 5
    tokens_per_parameter: Positive = 20
    target: Positive | None = None
    workers: Count = 1
    index: Annotated[int, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _validate_points(self) -> Self:
        if not (self.grid or self.budgets):
            raise ValueError(
                "There is nothing to sweep. Set sweep.budgets=[1e15, 3e15], "
                "or sweep.grid.KEY=[a, b]."
            )
        if self.index >= self.workers:
            raise ValueError(
                f"sweep.index ({self.index}) counts from 0, and must be below "
                f"sweep.workers ({self.workers})."
            )
        return self


class _Root(Section):
    sweep: SweepConfig


def load_sweep(source: str | Path | None = None, *arguments: str) -> tuple[Config, SweepConfig]:
    """Loads a sweep's settings.

    Args:
        source: The name of a recipe, or the path of a YAML file.
        *arguments: Settings of the form `key=value`, which override `source`.

    Returns:
        The base config of the runs, and the `sweep` section.
    """
    file_settings = sources.read_file(source) if source else {}
    config = Config()
    sweep_settings = {}
    grid = {}  # its keys remain dotted
    for settings in (file_settings, sources.parse_arguments(arguments)):
        run_settings = {}
        for key, value in settings.items():
            if key.startswith("sweep.grid."):
                grid[key.removeprefix("sweep.grid.")] = value
            elif key.startswith("sweep."):
                sweep_settings[key.removeprefix("sweep.")] = value
            else:
                run_settings[key] = value
        config = config.replace(run_settings)
    return config, _Root.from_settings({"sweep": {"grid": grid} | sweep_settings}).sweep
