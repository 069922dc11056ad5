"""The registry of objectives. Each module of this package implements a built-in one."""

import operator

from jaxllm.config import Config
from jaxllm.errors import UserError
from jaxllm.tasks.classify import Classify
from jaxllm.tasks.distill import Distill
from jaxllm.tasks.dpo import Dpo
from jaxllm.tasks.grpo import Grpo
from jaxllm.tasks.kto import Kto
from jaxllm.tasks.ppo import Ppo
from jaxllm.tasks.pretrain import Pretrain
from jaxllm.tasks.reward import BradleyTerry
from jaxllm.tasks.sft import Sft
from jaxllm.train.objective import Constraints, Objective

_OBJECTIVES: dict[str, type[Objective]] = {}


def register_objective(name: str, objective_class: type[Objective]) -> None:
    """Makes an objective available as `objective=NAME`.

    A checkpoint stores only the name, and never causes an import. A process that resumes the run
    must therefore register the objective too; one that only samples or exports need not.

    Args:
        name: A name that is not yet registered.
        objective_class: A concrete subclass of `Objective`. A subclass of a built-in objective
            reads its parent's config section, such as `dpo.*`.

    Raises:
        UserError: If `name` is taken, or `objective_class` is not a complete objective.
    """
    if not (isinstance(name, str) and name):
        raise UserError(f"An objective's name must be a non-empty string, not {name!r}.")
    if name in _OBJECTIVES:
        raise UserError(f"The objective {name!r} is already registered. Choose another name.")
    if not (isinstance(objective_class, type) and issubclass(objective_class, Objective)):
        raise UserError(
            f"objective_class must be a subclass of Objective, not {objective_class!r}."
        )
    missing = sorted(objective_class.__abstractmethods__)
    missing += [
        attribute
        for attribute in ("constraints", "dataset_format")
        if not hasattr(objective_class, attribute)
    ]
    if missing:
        raise UserError(f"{objective_class.__name__} must define {', '.join(missing)}.")
    if objective_class.settings_key not in (None, *Config.model_fields):
        raise UserError(
            f"{objective_class.__name__}.settings_key is {objective_class.settings_key!r}, "
            "which is not a section of the config."
        )
    _OBJECTIVES[name] = objective_class


def get_objectives() -> dict[str, type[Objective]]:
    return dict(_OBJECTIVES)


def get_objective_class(name: str) -> type[Objective]:
    if name not in _OBJECTIVES:
        raise UserError(
            f"objective cannot be {name!r}. Choose one of: {', '.join(_OBJECTIVES)}. For a custom "
            "objective, call jaxllm.register_objective first, or pass --plugin MODULE."
        )
    return _OBJECTIVES[name]


def get_objective(config: Config) -> Objective:
    """Builds the objective that `config` names.

    Raises:
        UserError: If the objective is not registered, or does not support the other settings.
    """
    objective = get_objective_class(config.objective).from_config(config)
    _check_unsupported_settings(config, objective)
    _check_constraints(config, objective.constraints)
    objective.validate_config(config)
    return objective


def _check_unsupported_settings(config: Config, objective: Objective) -> None:
    """Rejects a setting that only other objectives read."""
    objectives: dict[str, Objective | type[Objective]] = {**_OBJECTIVES}
    objectives[config.objective] = objective  # its constraints may depend on its settings
    readers: dict[str, list[str]] = {}
    for name, candidate in objectives.items():
        if candidate.settings_key:
            readers.setdefault(candidate.settings_key, []).append(name)
    # Messages list sft first, as the most probable fix.
    for name in sorted(objectives, key=lambda name: name != "sft"):
        for key in objectives[name].constraints.supported_settings:
            readers.setdefault(key, []).append(name)

    default_config = Config()
    for key, names in readers.items():
        get_value = operator.attrgetter(key)
        if config.objective not in names and get_value(config) != get_value(default_config):
            choices = names[-1]
            if len(names) > 1:
                choices = f"{', '.join(names[:-1])} or {choices}"
            raise UserError(
                f"{key} does nothing with objective={config.objective}. "
                f"Set objective={choices}, or unset it."
            )


def _check_constraints(config: Config, constraints: Constraints) -> None:
    setting = f"objective={config.objective}"
    if config.data.layout not in (None, *constraints.layouts):
        raise UserError(f"{setting} takes data.layout={' or '.join(constraints.layouts)}.")
    if constraints.requires_init and not (config.init or config.resume_from):
        raise UserError(f"{setting} refines a trained model. Set init to one.")
    if config.train.precision == "fp8" and not constraints.allows_fp8:
        raise UserError(
            f"{setting} compares probabilities, which fp8 rounds too much. "
            "Set train.precision=auto."
        )


register_objective("classify", Classify)
register_objective("distill", Distill)
register_objective("dpo", Dpo)
register_objective("grpo", Grpo)
register_objective("kto", Kto)
register_objective("ppo", Ppo)
register_objective("pretrain", Pretrain)
register_objective("reward", BradleyTerry)
register_objective("sft", Sft)
