"""Writes a LoRA adapter in the format that peft loads."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxllm import storage
from jaxllm.errors import UserError
from jaxllm.hub.adapters import CONFIG_FILE, WEIGHTS_FILE
from jaxllm.hub.families import map_hf_tensors, to_hf_name, to_stored_layout
from jaxllm.hub.load import Adapter, SavedModel, open_model
from jaxllm.hub.pretrained import is_multimodal
from jaxllm.model.families import get_family
from jaxllm.model.lora import get_adapter_names
from jaxllm.model.spec import ModelSpec


class _PeftAdapter(NamedTuple):
    """An adapter under peft's names.

    Attributes:
        tensors: The tensors, named as in the text model.
        target_modules: For each adapted linear module, its rank as a multiple of `lora.rank`.
        target_parameters: The same for each adapted tensor of fused experts.
    """

    tensors: dict[str, np.ndarray]
    target_modules: dict[str, int]
    target_parameters: dict[str, int]


def write_adapter(model: SavedModel, directory: Path, dtype: Any, base: str) -> None:
    """Writes the config and the weights of a model's adapter.

    Args:
        model: A model with a LoRA adapter.
        directory: An existing directory.
        dtype: The dtype of the stored tensors.
        base: The path or hub name from which peft loads the base model.
    """
    config = model.config
    lora = model.adapter.lora
    assert lora.rank
    tensors, target_modules, target_parameters = _convert_adapter(model)
    is_nested = _loads_multimodal_base(model, directory, base)
    if is_nested:
        # peft skips tensors whose names do not occur in the model that it builds.
        tensors = {
            re.sub(r"^model\.", "model.language_model.", name): tensor
            for name, tensor in tensors.items()
        }

    peft_config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if config.labels else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        # peft rejects dropout in combination with target_parameters.
        "lora_dropout": 0.0 if target_parameters else lora.dropout,
        "target_modules": sorted(target_modules),
    }
    if is_nested:
        peft_config["exclude_modules"] = r".*\.(vision_tower|visual)\..*"
    if target_parameters:
        peft_config["target_parameters"] = sorted(target_parameters)
    targets = target_modules | target_parameters
    multiples = {name: multiple for name, multiple in targets.items() if multiple > 1}
    peft_config |= {
        "rank_pattern": {name: multiple * lora.rank for name, multiple in multiples.items()},
        "alpha_pattern": {name: multiple * lora.alpha for name, multiple in multiples.items()},
        "fan_in_fan_out": not get_family(config).transposed,
        "modules_to_save": ["score"] if config.labels else None,
        "inference_mode": True,
    }
    storage.write_json(directory / CONFIG_FILE, peft_config)

    stored_tensors = {
        f"base_model.model.{name}": np.ascontiguousarray(tensor, dtype)
        for name, tensor in tensors.items()
    }
    save_file(stored_tensors, directory / WEIGHTS_FILE, metadata={"format": "pt"})
    # safetensors creates files that only their owner can read.
    (directory / WEIGHTS_FILE).chmod((directory / CONFIG_FILE).stat().st_mode)


def _loads_multimodal_base(model: SavedModel, directory: Path, base: str) -> bool:
    """Returns whether peft builds `base` as a multimodal model that contains the text model."""
    family = get_family(model.config)
    if not family.multimodal_parents or (directory / "base").is_dir():
        return False
    if family.loads_without_parent and not model.config.labels:
        return False
    return is_multimodal(base)


def _convert_adapter(model: SavedModel) -> _PeftAdapter:
    config = model.config
    lora = model.adapter.lora
    assert lora.rank
    spec = ModelSpec(config, lora=lora)
    trained = dict(model.iter_host_tensors({name: [name] for name in spec.trainable_specs}))
    tensors = {}
    target_modules = {}
    target_parameters = {}
    for name, parts in map_hf_tensors(config, ModelSpec(config).param_specs).items():
        if parts[0] in trained:  # the classification head, or the embeddings
            tensors[name] = trained[parts[0]]
            continue
        if not any(get_adapter_names(part)[0] in trained for part in parts):
            continue
        lora_a, lora_b = _concatenate_adapters(parts, trained, spec)
        if ".experts." in name:
            part_specs = [spec.param_specs[part]._replace(role="adapter") for part in parts]
            lora_b = to_stored_layout(config, part_specs, lora_b)
            module, _, parameter = name.rpartition(".")
            # peft wraps the module once per adapted tensor, with down_proj outermost.
            if parameter != "down_proj" and "down" in lora.targets:
                module += ".base_layer"
            tensors[f"{module}.lora_A.weight"] = lora_a.mT.reshape(-1, lora_a.shape[1])
            tensors[f"{module}.lora_B.weight"] = lora_b.T.reshape(lora_b.shape[2], -1)
            target_parameters[f"experts.{parameter}"] = lora_b.shape[1] // lora.rank
        else:
            module = name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = lora_a.T
            tensors[f"{module}.lora_B.weight"] = lora_b.T
            target = ".".join(module.split(".")[-2:])
            target_modules[target] = len(lora_b) // lora.rank
    if "embedding" in trained and config.tie_embeddings and not config.labels:
        tensors[to_hf_name("head", config.family)] = trained["embedding"]
    return _PeftAdapter(tensors, target_modules, target_parameters)


def _concatenate_adapters(
    parts: list[str], trained: Mapping[str, np.ndarray], spec: ModelSpec
) -> tuple[np.ndarray, np.ndarray]:
    """Combines the adapters of matrices that share a tensor, as in GPT-2 and Phi-3.

    Args:
        parts: The names of the matrices. Those without an adapter have rank 0.
        trained: The adapters' parameters.
        spec: The model.

    Returns:
        A, [..., in, total_rank], and the block-diagonal B, [..., total_rank, total_out].
    """
    a_matrices = []
    b_matrices = []
    for part in parts:
        *expert_dims, fan_in, fan_out = spec.param_specs[part].shape
        a_name, b_name = get_adapter_names(part)
        a_matrices.append(trained.get(a_name, np.zeros((*expert_dims, fan_in, 0))))
        b_matrices.append(trained.get(b_name, np.zeros((*expert_dims, 0, fan_out))))
    blocks = []
    for index, b_matrix in enumerate(b_matrices):
        padded = [np.zeros((*b_matrix.shape[:-1], other.shape[-1])) for other in b_matrices]
        padded[index] = b_matrix
        blocks.append(padded)
    return np.concatenate(a_matrices, axis=-1), np.block(blocks)


def remove_adapter(model: SavedModel) -> SavedModel:
    """Returns the base model of a model with a LoRA adapter."""
    if not (model.adapter.lora.rank and model.adapter.read_base):
        raise UserError(
            "Only a run that was trained with lora.rank has an adapter. "
            "Export this one with --format hf."
        )
    return replace(model, read=model.adapter.read_base, adapter=Adapter())


def find_base(model: SavedModel) -> str | None:
    """Looks for the weights that the adapter was trained on, in a form that peft can load.

    Returns:
        A hub name or a local directory, or None if there is neither.
    """
    trained_base = remove_adapter(model)
    name = model.adapter.base
    path = storage.resolve_path(name)
    if model.adapter.lora.quantize:
        return None
    is_path_like = name.startswith(("/", ".", "~")) or "://" in name
    if not path.exists() and not is_path_like:
        return name
    if (path / "hf").is_dir():
        path = path / "hf"
    if storage.is_in_bucket(path) or not (path / "config.json").exists():
        return None
    try:
        candidate = open_model(str(path))
    except UserError:
        return None

    trainable_specs = ModelSpec(model.config, lora=model.adapter.lora).trainable_specs
    frozen_names = [
        name for name in ModelSpec(model.config).param_specs if name not in trainable_specs
    ]
    return str(path) if _has_same_weights(trained_base, candidate, frozen_names) else None


def _has_same_weights(model: SavedModel, candidate: SavedModel, names: list[str]) -> bool:
    """Returns whether `model` has the weights `names` of `candidate`, possibly in bfloat16."""
    specs = ModelSpec(model.config).param_specs
    candidate_specs = ModelSpec(candidate.config).param_specs
    for name in names:
        if name not in candidate_specs or candidate_specs[name].shape != specs[name].shape:
            return False
    tensors = {name: [name] for name in names}
    pairs = zip(model.iter_host_tensors(tensors), candidate.iter_host_tensors(tensors), strict=True)
    return all(
        np.array_equal(weight, original) or np.array_equal(weight, original.astype(jnp.bfloat16))
        for (_, weight), (_, original) in pairs
    )
