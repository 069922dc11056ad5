"""Reads a peft adapter. Only standard LoRA in safetensors is supported."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jaxllm.config import ModelConfig
from jaxllm.config.lora import LoraConfig
from jaxllm.errors import UserError
from jaxllm.hub.families import map_hf_tensors, split_columns, to_hf_name
from jaxllm.hub.generation import GENERATION_CONFIG_KEY
from jaxllm.hub.pretrained import PretrainedModel, read_json_object, read_tokenizer
from jaxllm.hub.readers import WeightReader
from jaxllm.model.lora import get_adapter_names
from jaxllm.model.spec import ModelSpec, Params
from jaxllm.parallel.sharding import put_from_host
from jaxllm.text.tokenizer.tokenizer import Tokenizer

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# These options change the meaning of the tensors. Other LoRA variants add tensors, and are
# rejected because of those.
_VARIANT_OPTIONS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
)
# Other values of init_lora_weights, such as PiSSA's, modify the base weights.
_SUPPORTED_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
_MERGE_HINT = "Merge it with peft's merge_and_unload."


def read_base_name(directory: Path) -> str:
    """Returns the absolute path or the hub name of the adapter's base model."""
    name = read_json_object(directory / CONFIG_FILE).get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise UserError(
            f"{directory / CONFIG_FILE} names no model to adapt. Set its base_model_name_or_path."
        )
    path = Path(name)
    if path.name == "base" and (directory / "base").is_dir():
        path = directory / "base"  # an export that contains its base model may have been moved
    return str(path.absolute()) if path.exists() else name


def open_adapter(
    directory: Path, base: PretrainedModel
) -> tuple[ModelConfig, Tokenizer, LoraConfig, WeightReader]:
    """Opens an adapter on top of its base model.

    Args:
        directory: The adapter's directory.
        base: The base model.

    Returns:
        The model config and the tokenizer, both of which the adapter may change; the LoRA
        settings; and a reader for the unmerged base weights and the adapter's parameters.

    Raises:
        UserError: If the adapter is not standard LoRA, or does not match `base`.
    """
    peft_config = read_json_object(directory / CONFIG_FILE)
    _reject_variants(peft_config, directory)
    config = base.config
    params = _read_adapter_params(directory, config)
    lora = _build_lora_config(peft_config, params, directory)
    if config.tie_embeddings and "head" in params:
        head = params.pop("head")
        if not np.array_equal(head, params.get("embedding", [])):
            raise UserError(
                f"{directory} has a separate LM head, but its base ties that to the embeddings."
            )
    if "embedding" in params:
        config = config.model_copy(update={"vocab_size": len(params["embedding"])})
    _validate_shapes(params, ModelSpec(config, lora=lora), directory)

    tokenizer = base.tokenizer
    if (directory / "tokenizer.json").exists():
        generation_defaults = tokenizer.settings[GENERATION_CONFIG_KEY]
        tokenizer = read_tokenizer(directory, config.vocab_size, generation_defaults)

    def read(requested: Params) -> Params:
        base_structs = {name: struct for name, struct in requested.items() if name not in params}
        return base.read(base_structs) | {
            name: put_from_host(params[name], struct)
            for name, struct in requested.items()
            if name in params
        }

    return config, tokenizer, lora, read


def _reject_variants(peft_config: dict[str, Any], directory: Path) -> None:
    unsupported = [key for key in _VARIANT_OPTIONS if peft_config.get(key)]
    if peft_config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if peft_config.get("init_lora_weights") not in _SUPPORTED_INITIALIZATIONS:
        unsupported.append("init_lora_weights")
    if unsupported:
        raise UserError(
            f"{directory} is not a standard LoRA adapter: it sets {unsupported[0]}. {_MERGE_HINT}"
        )


def _build_lora_config(
    peft_config: dict[str, Any], params: dict[str, np.ndarray], directory: Path
) -> LoraConfig:
    targets = {name.split(".")[-2] for name in params if ".lora_" in name}
    targets.discard("qkv")  # each of q, k and v implies it
    try:
        rank = peft_config["r"]
        alpha = peft_config["lora_alpha"]
        if peft_config.get("use_rslora"):
            alpha *= rank**0.5
        settings = {
            "rank": rank,
            "alpha": alpha,
            "dropout": peft_config.get("lora_dropout") or 0,
            "targets": sorted(targets),
        }
        if "embedding" in params or "head" in params:
            settings["embeddings"] = True
        return LoraConfig.model_validate(settings)
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"{directory} needs a valid r and lora_alpha, and adapters on the layers' matrices."
        ) from None


def _validate_shapes(params: dict[str, np.ndarray], spec: ModelSpec, directory: Path) -> None:
    specs = spec.param_specs
    adapter_names = {name for name, param in specs.items() if param.role == "adapter"}
    for name in sorted(params.keys() | adapter_names):
        actual = params[name].shape if name in params else "absent"
        expected = specs[name].shape if name in specs else "absent"
        if actual != expected:
            raise UserError(
                f"{directory} does not fit its base: {name} should be {expected}, but is {actual}."
            )


def _read_adapter_params(directory: Path, config: ModelConfig) -> dict[str, np.ndarray]:
    """Reads the adapter's tensors.

    Returns:
        The parameters by their jaxllm names. Matrices that Hugging Face concatenates in one
        tensor share its LoRA A matrix, and each get their columns of its B matrix.
    """
    path = directory / WEIGHTS_FILE
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Other formats can run code.") from None
    tensors = {
        name.removeprefix("base_model.model.").replace("language_model.", ""): tensor
        for name, tensor in stored.items()
    }
    params = {}
    for name in ("embedding", "head"):
        hf_name = to_hf_name(name, config.family)
        if hf_name in tensors:
            params[name] = tensors.pop(hf_name)

    specs = ModelSpec(config).param_specs
    for hf_name, parts in map_hf_tensors(config, specs).items():
        module = hf_name.removesuffix(".weight")
        a_key = f"{module}.lora_A.weight"
        b_key = f"{module}.lora_B.weight"
        if not (a_key in tensors and b_key in tensors and specs[parts[0]].role == "matrix"):
            continue
        shared_a = tensors.pop(a_key).T
        b_matrices = split_columns(tensors.pop(b_key).T, [specs[part] for part in parts])
        for part, b_matrix in zip(parts, b_matrices, strict=True):
            a_name, b_name = get_adapter_names(part)
            params[a_name] = shared_a
            params[b_name] = b_matrix
    if tensors:
        raise UserError(f"{directory} has the unsupported tensor {min(tensors)}. {_MERGE_HINT}")
    return params
