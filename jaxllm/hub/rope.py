"""RoPE parameters in config.json, in the formats of transformers 4 and 5."""

import math
from typing import Any

from jaxllm.config import ModelConfig
from jaxllm.model.families import get_family
from jaxllm.model.family import Family

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# The parameters of each RoPE type besides rope_theta.
_KEYS_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "attention_factor", _ORIGINAL_LENGTH),
    "longrope": ("factor", "short_factor", "long_factor", "attention_factor", _ORIGINAL_LENGTH),
}


def _to_setting_name(hf_key: str) -> str:
    return "rope_original_context" if hf_key == _ORIGINAL_LENGTH else f"rope_{hf_key}"


def to_hf_rope_config(config: ModelConfig) -> dict[str, Any]:
    """Returns the RoPE entries of config.json.

    transformers 4 reads top-level keys and transformers 5 reads `rope_parameters`. Each silently
    uses defaults if its keys are missing, so both are written.
    """
    settings = config.model_dump(mode="json")
    config_keys = get_family(config).config_keys
    rope_type = config.rope_scaling or "default"
    scaling: dict[str, Any] = {"rope_type": rope_type}
    for key in _KEYS_BY_TYPE[rope_type]:
        value = settings[_to_setting_name(key)]
        if value is not None:
            scaling[key] = value
    if "rope_query_growth" in config_keys:
        scaling[config_keys["rope_query_growth"]] = config.rope_query_growth or 0.0
        scaling[_ORIGINAL_LENGTH] = config.rope_original_context

    top_level: dict[str, Any] = {"rope_theta": config.rope_theta}
    if config.rope_scaling:
        top_level["rope_scaling"] = scaling
    parameters = scaling | {"rope_theta": config.rope_theta}
    if "rope_share" in config_keys:
        partial_rotary_factor = config.rope_share or 1.0
        top_level[config_keys["rope_share"]] = partial_rotary_factor
        parameters[config_keys["rope_share"]] = partial_rotary_factor
    if "rope_original_context" in config_keys:
        top_level[_ORIGINAL_LENGTH] = config.rope_original_context
    if "rope_local_theta" in config_keys:
        local_theta = config.rope_local_theta or config.rope_theta
        top_level[config_keys["rope_local_theta"]] = local_theta
        parameters = {
            "full_attention": parameters,
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
        }
    return top_level | {"rope_parameters": parameters}


def read_rope_settings(
    hf_config: dict[str, Any], family: Family, settings: dict[str, Any]
) -> list[str]:
    """Translates the RoPE entries of config.json.

    Args:
        hf_config: The content of config.json.
        family: The model's family.
        settings: The `ModelConfig` settings read so far. The RoPE settings are added in place.

    Returns:
        A description of each option that the decoder does not implement.
    """
    unsupported = []
    parameters = hf_config.get("rope_parameters") or {}
    if "rope_local_theta" in family.config_keys:
        local_parameters = parameters.get("sliding_attention") or {}
        default_local_theta = settings.get("rope_local_theta")
        settings["rope_local_theta"] = local_parameters.get("rope_theta", default_local_theta)
        if local_parameters.get("rope_type", "default") != "default":
            unsupported.append("scaled RoPE for sliding_attention")
        global_parameters = parameters.get("full_attention") or {}
        parameters = global_parameters | (hf_config.get("rope_scaling") or {})
    else:
        parameters = hf_config.get("rope_scaling") or parameters or dict(family.default_rope)
    for key, value in parameters.items():
        if isinstance(value, dict):
            unsupported.append(f"separate RoPE parameters for {key}")

    hf_type = str(parameters.get("rope_type") or parameters.get("type") or "default")
    rope_type = family.rope_types.get(hf_type) if family.rope_types else hf_type
    if rope_type not in _KEYS_BY_TYPE:
        return [*unsupported, f"rope_type={hf_type}"]
    keys: list[str] = list(_KEYS_BY_TYPE[rope_type])
    # Releases of transformers differ in whether the top-level or the nested value has priority.
    for key in keys:
        if key in parameters and hf_config.get(key, parameters[key]) != parameters[key]:
            unsupported.append(f"two values of {key}")

    default_length = settings.get("rope_original_context") or settings.get("context_length")
    options = {_ORIGINAL_LENGTH: default_length} | hf_config | parameters
    partial_rotary_factor = options.get("partial_rotary_factor")
    if "rope_share" not in family.config_keys and partial_rotary_factor not in (None, 1):
        unsupported.append(f"partial_rotary_factor={partial_rotary_factor}")

    settings["rope_scaling"] = None if rope_type == "default" else rope_type
    settings["rope_theta"] = options.get("rope_theta", settings.get("rope_theta", 10_000))
    for name, key in family.config_keys.items():
        if name.startswith("rope_") and key in parameters:
            settings[name] = parameters[key]
    if "rope_query_growth" in settings:
        keys.append(_ORIGINAL_LENGTH)
    settings |= {_to_setting_name(key): options.get(key) for key in keys}
    try:
        _derive_factors(rope_type, parameters, settings)
    except (TypeError, ZeroDivisionError):
        unsupported.append(f"{rope_type} with settings that are not positive numbers")
    return unsupported


def _derive_factors(rope_type: str, parameters: dict[str, Any], settings: dict[str, Any]) -> None:
    """Adds to `settings` the factors that transformers derives if config.json omits them."""
    if rope_type in ("yarn", "longrope") and settings["rope_factor"] is None:
        settings["rope_factor"] = settings["context_length"] / settings["rope_original_context"]
    has_mscales = parameters.get("mscale") and parameters.get("mscale_all_dim")
    if rope_type == "yarn" and not settings["rope_attention_factor"] and has_mscales:
        log_scale = 0.1 * math.log(max(settings["rope_factor"], 1))
        numerator = 1 + log_scale * parameters["mscale"]
        denominator = 1 + log_scale * parameters["mscale_all_dim"]
        settings["rope_attention_factor"] = numerator / denominator
