"""Writes a model as one GGUF file for llama.cpp, using the optional `gguf` package."""

import math
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from jaxllm.config import ModelConfig
from jaxllm.console import log_warning
from jaxllm.errors import UserError
from jaxllm.hub.families import map_hf_tensors
from jaxllm.hub.gguf_vocabulary import add_vocabulary
from jaxllm.hub.load import SavedModel
from jaxllm.model.families import get_family
from jaxllm.model.rope import compute_rope_frequencies, get_attention_factor
from jaxllm.model.spec import ModelSpec, ParamSpec

# The tensor type and the file type of each dtype.
_GGUF_TYPES = {
    "float32": (GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
# The settings from which llama.cpp computes YaRN. It uses defaults for the others.
_STORED_YARN_SETTINGS = (
    "head_dim",
    "hidden_size",
    "num_heads",
    "rope_theta",
    "rope_factor",
    "rope_original_context",
)
_FLOAT32 = np.dtype(np.float32)


def write_gguf(model: SavedModel, path: Path, model_name: str, dtype: str) -> None:
    """Writes a GGUF file.

    Args:
        model: A language model.
        path: The local file to create.
        model_name: The name in the file's metadata.
        dtype: The type of the matrices; one of float32, float16, bfloat16 and q8_0.

    Raises:
        UserError: If llama.cpp would compute other outputs, or a weight overflows float16.
    """
    config = model.config
    architecture = _get_architecture(config)
    specs = ModelSpec(config).param_specs
    requested_type, file_type = _GGUF_TYPES[dtype]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(model_name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_hyperparameters(writer, config, model.context_length)
    add_vocabulary(writer, model.tokenizer, specs["embedding"].shape[0])

    # The header lists all tensors before any data, so they are described first and read later.
    name_map = gguf.get_tensor_name_map(architecture, config.num_layers)
    parts_by_tensor = _map_gguf_tensors(config)
    tensor_types = {}
    for name, parts in parts_by_tensor.items():
        shape = _get_gguf_shape([specs[part] for part in parts])
        tensor_type = _choose_tensor_type(specs[parts[0]], shape, requested_type)
        byte_count = math.prod(gguf.quant_shape_to_byte_shape(shape, tensor_type))
        gguf_name = str(name_map.get_name(name, (".weight", ".bias")))
        writer.add_tensor_info(gguf_name, shape, _FLOAT32, byte_count, tensor_type)
        tensor_types[name] = tensor_type
    rope_factors = _compute_rope_factors(config) if config.rope_scaling == "llama3" else None
    if rope_factors is not None:
        writer.add_tensor_info(
            "rope_freqs.weight", rope_factors.shape, _FLOAT32, rope_factors.nbytes
        )

    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, array in model.iter_host_tensors(parts_by_tensor):
            param_name = parts_by_tensor[name][0]
            array = _to_gguf_layout(config, param_name, specs[param_name], array)
            is_float16 = tensor_types[name] == GGMLQuantizationType.F16
            if is_float16 and np.abs(array).max() > np.finfo(np.float16).max:
                raise UserError(f"{name} has values too large for float16. Export as bfloat16.")
            writer.write_tensor_data(gguf.quantize(array, tensor_types[name]))
        if rope_factors is not None:
            writer.write_tensor_data(rope_factors)
    finally:
        writer.close()


def _get_architecture(config: ModelConfig) -> gguf.MODEL_ARCH:
    name = get_family(config).gguf
    if name is None:
        raise UserError(
            f"A {config.family} model cannot be exported as GGUF. Export it with --format hf."
        )
    if unsupported := _list_unsupported_settings(config):
        raise UserError(
            f"llama.cpp would ignore this model's model.{unsupported[0]}. "
            "Export it with --format hf."
        )
    return gguf.MODEL_ARCH[name]


def _list_unsupported_settings(config: ModelConfig) -> list[str]:
    """Returns the settings that llama.cpp would not reproduce from the GGUF file."""
    family = get_family(config)
    settings = config.model_dump() | {
        "query_scalar": config.query_scalar or config.head_size,
        "num_kv_heads": config.kv_heads,
    }
    assumptions = family.get_gguf_assumptions(config)
    unsupported = [key for key, assumed in assumptions.items() if settings[key] != assumed]
    layers = family.get_layer_specs(config)
    default_layers = family.get_layer_specs(config.model_copy(update={"layer_types": None}))
    if any(layer.window for layer in layers) and layers != default_layers:
        unsupported.append("layer_types")
    if not _is_rope_supported(config):
        unsupported.append(f"rope_scaling={config.rope_scaling}")
    return unsupported


def _is_rope_supported(config: ModelConfig) -> bool:
    if config.rope_scaling == "llama3":
        return get_family(config).gguf in ("LLAMA", "GRANITE")
    if config.rope_scaling == "yarn":
        settings = {key: getattr(config, key) for key in _STORED_YARN_SETTINGS}
        assumed = ModelConfig(**settings, rope_scaling="yarn")
        if not np.allclose(compute_rope_frequencies(config), compute_rope_frequencies(assumed)):
            return False
        return math.isclose(get_attention_factor(config), get_attention_factor(assumed))
    return config.rope_scaling != "longrope"


def _compute_rope_factors(config: ModelConfig) -> np.ndarray:
    """Returns the divisor of each RoPE frequency, which is how GGUF stores Llama 3's scaling."""
    unscaled = compute_rope_frequencies(config.model_copy(update={"rope_factor": 1}))
    return (unscaled / compute_rope_frequencies(config)).astype(np.float32)


def _map_gguf_tensors(config: ModelConfig) -> dict[str, list[str]]:
    """Is like `map_hf_tensors`, but keeps the experts' gate and up projections separate."""
    specs = ModelSpec(config).param_specs
    tensors = {}
    for name, parts in map_hf_tensors(config, specs).items():
        if "expert" not in specs[parts[0]].axes:
            tensors[name] = parts
            continue
        module = name.rpartition(".")[0]
        for part in parts:
            projection = part.split(".")[-2]
            tensors[f"{module}.{projection}_proj.weight"] = [part]
    return tensors


def _add_sliding_window(writer: gguf.GGUFWriter, config: ModelConfig, context_length: int) -> int:
    """Adds the sliding window, if llama.cpp has one for the family.

    Returns:
        The context length up to which llama.cpp computes the model exactly.
    """
    family = get_family(config)
    if "layer_types" in family.config_keys:
        if any(layer.window for layer in family.get_layer_specs(config)):
            writer.add_sliding_window(config.sliding_window or 0)
        elif "rope_local_theta" not in family.config_keys:
            writer.add_sliding_window(context_length)  # llama.cpp would use a default window
    elif config.sliding_window and config.sliding_window < context_length:
        log_warning(
            f"llama.cpp has no sliding window for {config.family}, so the file's context is "
            f"{config.sliding_window:,}."
        )
        return config.sliding_window
    return context_length


def _add_hyperparameters(writer: gguf.GGUFWriter, config: ModelConfig, context_length: int) -> None:
    family = get_family(config)
    context_length = _add_sliding_window(writer, config, context_length)
    writer.add_context_length(context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.mlp_size)
    writer.add_block_count(config.num_layers)
    writer.add_head_count(config.num_heads)
    if family.norm == "layer":
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(config.rotary_dim)
    writer.add_rope_freq_base(config.rope_theta)
    if config.rope_scaling in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(config.rope_scaling))
        writer.add_rope_scaling_factor(config.rope_factor)
    if config.rope_scaling == "yarn":
        writer.add_rope_scaling_orig_ctx_len(config.rope_original_context)
    local_theta = config.rope_local_theta or config.rope_theta
    optional_settings: dict[str, tuple[Callable[..., None], float | None]] = {
        "rope_local_theta": (writer.add_rope_freq_base_swa, local_theta),
        "attention_cap": (writer.add_attn_logit_softcapping, config.attention_cap),
        "logit_cap": (writer.add_final_logit_softcapping, config.logit_cap),
        "attention_multiplier": (writer.add_attention_scale, config.score_scale),
        "embedding_multiplier": (writer.add_embedding_scale, config.embedding_multiplier),
        "residual_multiplier": (writer.add_residual_scale, config.residual_multiplier),
        "logits_divisor": (writer.add_logit_scale, config.logits_divisor),
        "num_experts": (writer.add_expert_count, config.num_experts),
        "experts_per_token": (writer.add_expert_used_count, config.active_experts),
    }
    for key, (add_value, value) in optional_settings.items():
        if key in family.config_keys and value:
            add_value(value)
    if config.num_experts:
        writer.add_expert_feed_forward_length(config.mlp_size)


def _get_gguf_shape(parts: list[ParamSpec]) -> tuple[int, ...]:
    shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
    if parts[0].role == "matrix":
        return (*shape[:-2], shape[-1], shape[-2])
    return shape


def _choose_tensor_type(
    spec: ParamSpec, shape: tuple[int, ...], requested_type: GGMLQuantizationType
) -> GGMLQuantizationType:
    if len(shape) == 1 or spec.axes[0] in ("position", "gating_output"):
        return GGMLQuantizationType.F32  # llama.cpp supports no other type for these
    block_size = gguf.GGML_QUANT_SIZES[requested_type][0]
    if shape[-1] % block_size:
        return GGMLQuantizationType.F16  # a quantized row must consist of complete blocks
    return requested_type


def _to_gguf_layout(
    config: ModelConfig, param_name: str, spec: ParamSpec, array: np.ndarray
) -> np.ndarray:
    """Converts a tensor to llama.cpp's conventions.

    Args:
        config: The model.
        param_name: The name of the tensor's first parameter.
        spec: That parameter's spec.
        array: The tensor; [..., in, out] for a matrix.

    Returns:
        A contiguous array; [..., out, in] for a matrix.
    """
    family = get_family(config)
    if spec.role == "matrix":
        array = array.mT
    if spec.role == "norm" and family.norm == "rms+1":
        array = array + 1
    if family.gguf_interleaves and param_name.endswith((".q.weight", ".k.weight")):
        # llama.cpp rotates adjacent features, whereas the decoder pairs the halves of a head.
        halves = array.reshape(-1, 2, config.head_size // 2, array.shape[1])
        array = halves.swapaxes(1, 2).reshape(array.shape)
    return np.ascontiguousarray(array)
