"""Translates config.json and tensor names in both directions, using the tables of a family."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxllm.config import ModelConfig
from jaxllm.errors import UserError
from jaxllm.hub.rope import read_rope_settings, to_hf_rope_config
from jaxllm.model.families import (
    count_learned_positions,
    get_family,
    get_family_by_name,
    get_shared_expert_size,
    list_family_names,
)
from jaxllm.model.family import Family
from jaxllm.model.layer_spec import LayerSpec
from jaxllm.model.spec import ParamSpec

# Options of config.json that change the outputs, with the values that the decoder implements.
# `Family.fixed_options` extends and overrides this table.
_FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "use_bidirectional_attention": (False,),
    "add_cross_attention": (False,),
    "is_causal": (True,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "per_layer_config": ({},),
    "quantization_config": (),
    "compression_config": (),
}
_REQUIRED_SETTINGS = ("vocab_size", "hidden_size", "num_layers", "num_heads")
# The options of a multimodal model that also apply to its text model.
_PARENT_OPTIONS = ("tie_word_embeddings", "quantization_config", "auto_map", "eos_token_id")
_MAX_LAYER_PERIOD = 1000


def get_hf_architecture(config: ModelConfig) -> str:
    """Returns the name of the model's class in transformers.

    Raises:
        UserError: If transformers does not implement the model's family.
    """
    architecture = get_family(config).architecture
    if architecture is None:
        raise UserError(
            f"Cannot export model.family={config.family}: transformers has no such architecture. "
            "jaxllm.load and init= take the run directory."
        )
    return architecture


def _list_hf_family_names() -> list[str]:
    """Returns the families that a config.json may match: those that transformers implements."""
    names = list_family_names()
    return [name for name in names if get_family_by_name(name).architecture is not None]


def _find_module_key(param_name: str, modules: Mapping[str, str]) -> tuple[str, str]:
    """Looks up a parameter in `Family.modules`, whose keys name modules or single parameters.

    Returns:
        The key, and the suffix that completes the key's value to a tensor name.
    """
    pattern = re.sub(r"\d+", "{}", param_name)
    if pattern in modules:
        suffix = "" if "." in param_name else ".weight"
        return pattern, suffix
    module, _, parameter = pattern.rpartition(".")
    return module, f".{parameter}"


def to_hf_name(param_name: str, family_name: str) -> str:
    """Returns a parameter's in-memory name in transformers 5. For experts, see `experts.py`."""
    modules = get_family_by_name(family_name).modules
    key, suffix = _find_module_key(param_name, modules)
    layer_indices = re.findall(r"\d+", param_name)
    return modules[key].format(*layer_indices) + suffix


def map_hf_tensors(config: ModelConfig, names: Iterable[str]) -> dict[str, list[str]]:
    """Groups parameters by the Hugging Face tensor that contains them.

    Args:
        config: The model.
        names: Per-layer parameter names.

    Returns:
        For each tensor name, the parameters that are concatenated in it, in order. For example,
        GPT-2 concatenates q, k and v.
    """
    modules = get_family(config).modules
    module_order = {key: index for index, key in enumerate(modules)}
    tensors: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: module_order[_find_module_key(name, modules)[0]]):
        tensors.setdefault(to_hf_name(name, config.family), []).append(name)
    return tensors


def is_transposed(config: ModelConfig, spec: ParamSpec) -> bool:
    if spec.role != "matrix" or _is_interleaved(config, spec):
        return False
    return get_family(config).transposed


def _is_interleaved(config: ModelConfig, spec: ParamSpec) -> bool:
    return "expert" in spec.axes and get_family(config).interleaves_experts


def get_stored_shape(config: ModelConfig, parts: list[ParamSpec]) -> list[int]:
    """Returns the shape of the Hugging Face tensor that consists of `parts`."""
    shape = [*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)]
    if is_transposed(config, parts[0]):
        return [*shape[:-2], shape[-1], shape[-2]]
    return shape


def to_stored_layout(config: ModelConfig, parts: list[ParamSpec], joined: np.ndarray) -> np.ndarray:
    """Converts parameters to the layout of their Hugging Face tensor.

    Args:
        config: The model.
        parts: The parameters that make up the tensor.
        joined: Their values, concatenated along the last axis.

    Returns:
        The tensor, with the shape that `get_stored_shape` gives. It may be a view.
    """
    if _is_interleaved(config, parts[0]):
        arrays = np.split(joined, len(parts), axis=-1)
        return np.stack(arrays, axis=-1).reshape(joined.shape)
    return joined.mT if is_transposed(config, parts[0]) else joined


def split_stored_tensor(
    config: ModelConfig, parts: list[ParamSpec], tensor: np.ndarray
) -> list[np.ndarray]:
    """Inverts `to_stored_layout`, and returns one array for each of `parts`."""
    if _is_interleaved(config, parts[0]):
        return [tensor[..., index :: len(parts)] for index in range(len(parts))]
    joined = tensor.mT if is_transposed(config, parts[0]) else tensor
    return split_columns(joined, parts)


def split_columns(joined: np.ndarray, parts: list[ParamSpec]) -> list[np.ndarray]:
    """Splits the last axis of `joined` by the sizes of the last axes of `parts`."""
    offsets = np.cumsum([part.shape[-1] for part in parts[:-1]], dtype=int)
    return np.split(joined, offsets, axis=-1)


def to_hf_config(config: ModelConfig, context_length: int) -> dict[str, Any]:
    """Returns the content of config.json, except for token ids and the dtype."""
    family = get_family(config)
    architecture = get_hf_architecture(config)
    linear_key_heads, linear_value_heads = config.linear_heads
    linear_key_size, linear_value_size = config.linear_sizes
    settings = config.model_dump(mode="json") | {
        "intermediate_size": config.mlp_size,
        "num_kv_heads": config.kv_heads,
        "head_dim": config.head_size,
        "context_length": count_learned_positions(config) or context_length,
        "query_scalar": config.query_scalar or config.head_size,
        "attention_multiplier": config.score_scale,
        "experts_per_token": config.active_experts,
        "shared_expert_size": get_shared_expert_size(config),
        "linear_key_heads": linear_key_heads,
        "linear_value_heads": linear_value_heads,
        "linear_key_size": linear_key_size,
        "linear_value_size": linear_value_size,
        "layer_types": _get_per_layer_options(config)["layer_types"],
    }
    if "layer_types" in family.config_keys:
        # transformers builds the sliding-window mask even if no layer uses it.
        settings["sliding_window"] = config.sliding_window or context_length

    hf_config: dict[str, Any] = {"architectures": [architecture], "model_type": config.family}
    for name, hf_key in family.config_keys.items():
        if not name.startswith("rope_"):
            hf_config[hf_key] = settings[name]
    hf_config |= family.get_extra_config(config)
    if config.labels:
        classifier = re.sub("ForCausalLM|LMHeadModel", "ForSequenceClassification", architecture)
        is_regression = len(config.labels) == 1
        hf_config |= {
            "architectures": [classifier],
            "problem_type": "regression" if is_regression else "single_label_classification",
            "id2label": dict(enumerate(config.labels)),
            "label2id": {label: index for index, label in enumerate(config.labels)},
        }
    if not family.learns_positions:
        hf_config |= to_hf_rope_config(config)
    return hf_config


def _get_hf_layer_type(layer: LayerSpec) -> str:
    if layer.is_recurrent:
        return "linear_attention"
    return "sliding_attention" if layer.window else "full_attention"


def _get_per_layer_options(config: ModelConfig) -> dict[str, list[Any]]:
    """Returns the options of config.json that have one value per layer."""
    layers = get_family(config).get_layer_specs(config)
    return {
        "layer_types": [_get_hf_layer_type(layer) for layer in layers],
        "no_rope_layers": [int(layer.has_rope) for layer in layers],
    }


def extract_text_config(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the text model's config of a supported multimodal model, or else `hf_config`."""
    text_config = hf_config.get("text_config")
    if not isinstance(text_config, dict):
        return hf_config
    name = text_config.get("model_type")
    if name not in _list_hf_family_names():
        return hf_config
    if hf_config.get("model_type") not in get_family_by_name(name).multimodal_parents:
        return hf_config
    inherited = {key: hf_config[key] for key in _PARENT_OPTIONS if hf_config.get(key) is not None}
    return text_config | inherited


def from_hf_config(hf_config: dict[str, Any], source: str) -> ModelConfig:
    """Translates config.json.

    Args:
        hf_config: The content of config.json, for a text model.
        source: The model's path or name, for error messages.

    Returns:
        The equivalent model config.

    Raises:
        UserError: If the decoder would compute something else than transformers. The message
            names the options concerned.
    """
    name = _identify_family(hf_config, source)
    family = get_family_by_name(name)
    _reject_remote_code(hf_config, name, source)
    hf_config = _normalize_options(hf_config, family)

    settings = {"family": name, **family.defaults}
    for setting, hf_key in family.config_keys.items():
        if hf_key in hf_config:
            settings[setting] = hf_config[hf_key]
    unsupported = _list_unsupported_options(hf_config, family)
    if not family.learns_positions:
        unsupported += read_rope_settings(hf_config, family, settings)
    if unsupported:
        raise _make_unsupported_error(source, unsupported)
    if "layer_types" in family.config_keys:
        settings["layer_types"] = _read_layer_types(hf_config)
    if "ForSequenceClassification" in str(hf_config.get("architectures")):
        settings["labels"] = _read_labels(hf_config, source)

    missing_keys = [family.config_keys[key] for key in _REQUIRED_SETTINGS if not settings.get(key)]
    if missing_keys:
        raise UserError(
            f"The config.json of {source} lacks {', '.join(missing_keys)}. "
            "Save the model again with transformers."
        )
    try:
        config = ModelConfig.from_settings(settings)
    except UserError as error:
        raise UserError(f"The config.json of {source} is invalid: {error}") from None
    family.validate_config(config)
    for key, expected in _get_per_layer_options(config).items():
        if hf_config.get(key) not in (None, expected):
            raise _make_unsupported_error(source, [f"{key} that a standard {name} does not have"])
    return config


def _identify_family(hf_config: dict[str, Any], source: str) -> str:
    name = str(hf_config.get("model_type"))
    supported_names = _list_hf_family_names()
    if name not in supported_names:
        is_causal_lm = "ForCausalLM" in str(hf_config.get("architectures"))
        is_generative = is_causal_lm or "text_config" in hf_config
        hint = "is a good start" if is_generative else "both classifies and writes text"
        raise UserError(
            f"{source} is a model of type {name}, and jaxllm runs these decoders: "
            f"{', '.join(supported_names)}. "
            f"A small one such as HuggingFaceTB/SmolLM2-135M or Qwen/Qwen3-0.6B {hint}."
        )
    if name == "mistral" and len(set(_read_layer_types(hf_config) or ())) > 1:
        # Ministral 8B is published as mistral, and transformers loads it as ministral.
        return "ministral"
    return name


def _reject_remote_code(hf_config: dict[str, Any], family_name: str, source: str) -> None:
    adopted_modules = get_family_by_name(family_name).adopted_code
    for key, class_path in (hf_config.get("auto_map") or {}).items():
        module = re.sub(r".*--|\..*", "", str(class_path))
        if key.startswith(("AutoModel", "AutoConfig")) and module not in adopted_modules:
            raise UserError(
                f"{source} names code of its own for {key} in auto_map, which jaxllm never runs. "
                f"If that code implements a standard {family_name}, remove auto_map from a copy "
                "of its config.json."
            )


def _normalize_options(hf_config: dict[str, Any], family: Family) -> dict[str, Any]:
    """Returns a copy with aliases resolved, and without a quantization that is read natively."""
    normalized = dict(hf_config)
    expert_count = hf_config.get("num_local_experts") or hf_config.get("num_experts")
    if expert_count:  # transformers accepts either key
        normalized |= {"num_local_experts": expert_count, "num_experts": expert_count}
    quantization = hf_config.get("quantization_config") or {}
    if family.interleaves_experts and quantization.get("quant_method") == "mxfp4":
        normalized["quantization_config"] = None
    return normalized


def _list_unsupported_options(hf_config: dict[str, Any], family: Family) -> list[str]:
    translated_keys = set(family.config_keys.values())
    fixed_options = {
        key: values for key, values in _FIXED_OPTIONS.items() if key not in translated_keys
    }
    fixed_options |= family.fixed_options
    return [
        f"{key}={hf_config[key]}"
        for key, values in fixed_options.items()
        if hf_config.get(key) not in (None, *values)
    ]


def _read_labels(hf_config: dict[str, Any], source: str) -> list[Any]:
    if hf_config.get("problem_type") == "multi_label_classification":
        raise UserError(
            f"{source} predicts several labels per text, and jaxllm predicts one. "
            "Choose another model."
        )
    # transformers omits id2label if it has this default value.
    labels_by_id = hf_config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return [labels_by_id.get(str(index)) for index in range(len(labels_by_id))]


def _read_layer_types(hf_config: dict[str, Any]) -> list[str] | None:
    """Returns the shortest repeating pattern of layer types, or None if there is none."""
    hf_types = hf_config.get("layer_types")
    if isinstance(hf_types, list) and hf_types:
        types = [str(hf_type).removesuffix("_attention") for hf_type in hf_types]
        periods = range(1, len(types) + 1)
        return next(types[:period] for period in periods if types[period:] == types[:-period])
    # Older releases of transformers store only the period.
    full_attention_interval = hf_config.get("full_attention_interval")
    period = full_attention_interval or hf_config.get("sliding_window_pattern")
    if not (isinstance(period, int) and period < _MAX_LAYER_PERIOD):
        return None
    repeated_type = "linear" if full_attention_interval else "sliding"
    return [repeated_type] * (period - 1) + ["full"]


def _make_unsupported_error(source: str, options: list[str]) -> UserError:
    return UserError(
        f"{source} uses {', '.join(options)}, which jaxllm does not implement. "
        "Choose another model."
    )
