"""The registry of model families.

Each module of this package defines one built-in family as `FAMILY`, and is named after its
`model_type` in transformers.
"""

import pkgutil

from jaxllm.config import ModelConfig
from jaxllm.errors import UserError
from jaxllm.model.family import REGISTRY, Family
from jaxllm.model.feed_forward.moe import MoESpec

_DEFAULT_POSITION_COUNT = 1024


def register_family(name: str, family: Family) -> None:
    """Makes a family available as `model.family=NAME`.

    A checkpoint stores only the name, so every process that opens it must register the family.

    Args:
        name: The family's name. If `family.architecture` is set, it is also the `model_type` of
            its Hugging Face exports.
        family: The family.

    Raises:
        UserError: If `name` is already registered, or `family` is not a `Family`.
    """
    if not isinstance(family, Family):
        raise UserError(f"The family {name!r} must be a Family, not {type(family).__name__}.")
    if name in REGISTRY:
        raise UserError(f"A family named {name!r} is already registered. Choose another name.")
    REGISTRY[name] = family


def list_family_names() -> list[str]:
    return sorted(REGISTRY)


def get_family(config: ModelConfig) -> Family:
    return get_family_by_name(config.family)


def get_family_by_name(name: str) -> Family:
    """Looks up a family. A name never causes an import, because it may come from a checkpoint.

    Returns:
        The family that is registered as `name`.

    Raises:
        UserError: If there is none.
    """
    if name not in REGISTRY:
        raise UserError(
            f"model.family cannot be {name!r}. Choose one of: {', '.join(list_family_names())}. "
            "For a custom family, call jaxllm.register_family first, or pass --plugin MODULE with "
            "the module that calls it."
        )
    return REGISTRY[name]


def count_learned_positions(config: ModelConfig) -> int:
    """Counts the learned position embeddings, of which a model with RoPE has none."""
    if not get_family(config).learns_positions:
        return 0
    return config.context_length or _DEFAULT_POSITION_COUNT


def is_hybrid(config: ModelConfig) -> bool:
    """Returns whether any layer carries a recurrent state from token to token."""
    return any(layer.mixer.is_recurrent for layer in get_family(config).get_layer_specs(config))


def get_shared_expert_size(config: ModelConfig) -> int:
    """Returns the size of the expert that takes every token, or 0 if there is none."""
    for layer in get_family(config).get_layer_specs(config):
        if isinstance(layer.feed_forward, MoESpec):
            return layer.feed_forward.get_shared_expert_size(config)
    return 0


def _register_builtin_families() -> None:
    for module in pkgutil.iter_modules(__path__):
        register_family(module.name, pkgutil.resolve_name(f"{__name__}.{module.name}:FAMILY"))


_register_builtin_families()
