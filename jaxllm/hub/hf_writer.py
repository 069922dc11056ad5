"""Writes a model directory that transformers loads, with one shard in memory at a time."""

import copy
import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxllm import storage
from jaxllm.hub.experts import get_published_layout
from jaxllm.hub.families import map_hf_tensors, to_hf_config, to_stored_layout
from jaxllm.hub.generation import GENERATION_CONFIG_KEY, build_generation_config, get_stop_ids
from jaxllm.hub.load import SavedModel
from jaxllm.hub.safetensors_reader import INDEX_FILE, WEIGHTS_FILE
from jaxllm.model.families import get_family
from jaxllm.model.spec import ModelSpec
from jaxllm.text.chat.transcripts import ChatTemplate
from jaxllm.text.tokenizer.pretrained import PLAIN_CLASS

MAX_SHARD_BYTES = 4_000_000_000
_PLAIN_TOKENIZER_SOURCE = """from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
"""


def write_hf_model(model: SavedModel, directory: Path, dtype: str, target: storage.AnyPath) -> None:
    """Writes the config, the weights and the tokenizer.

    Args:
        model: The model to write.
        directory: A local staging directory, which is created.
        dtype: The dtype of the stored weights.
        target: The final path. If it is in a bucket, each shard is uploaded once it is written.
    """
    directory.mkdir(parents=True)
    _write_config(model, directory, dtype)
    _write_weights(model, directory, jnp.dtype(dtype), target)
    write_tokenizer(model, directory)


def write_tokenizer(model: SavedModel, directory: Path) -> None:
    """Writes the tokenizer's files and generation_config.json."""
    tokenizer = copy.copy(model.tokenizer)
    storage.write_json(directory / "generation_config.json", build_generation_config(tokenizer))
    tokenizer.settings = {
        key: value
        for key, value in tokenizer.settings.items()
        if key not in (GENERATION_CONFIG_KEY, "stop_tokens")
    }
    if model.config.labels and not _is_reward_model(model):
        # As in training. Otherwise a text could end in what is encoded as a padding token.
        tokenizer.settings["split_special_tokens"] = True
    if _has_overridden_pipeline(model) and (directory / "config.json").exists():
        # With an auto_map, transformers respects tokenizer_class again. It runs the module only
        # with trust_remote_code=True.
        tokenizer.settings["auto_map"] = {"AutoTokenizer": [None, PLAIN_CLASS]}
        module_name = PLAIN_CLASS.partition(".")[0]
        (directory / f"{module_name}.py").write_text(_PLAIN_TOKENIZER_SOURCE)
    tokenizer.save(directory, model.context_length)


def _has_overridden_pipeline(model: SavedModel) -> bool:
    """Returns whether transformers would replace the normalizer or the pre-tokenizer."""
    forced_pattern = get_family(model.config).forced_split
    if not forced_pattern:
        return False
    tokenizer_spec = json.loads(model.tokenizer.spec)
    escaped_pattern = json.dumps(forced_pattern)[1:-1]
    has_same_pattern = escaped_pattern in json.dumps(tokenizer_spec["pre_tokenizer"])
    return not (has_same_pattern and tokenizer_spec["normalizer"] == {"type": "NFC"})


def _is_reward_model(model: SavedModel) -> bool:
    """A reward model scores conversations, including their template's special tokens."""
    has_one_output = len(model.config.labels or ()) == 1
    return has_one_output and bool(model.tokenizer.settings.get("chat_template"))


def _write_config(model: SavedModel, directory: Path, dtype: str) -> None:
    tokenizer = model.tokenizer
    generation_config = build_generation_config(tokenizer)
    hf_config = to_hf_config(model.config, model.context_length)
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        hf_config[key] = generation_config[key]
    hf_config |= {"dtype": dtype, "torch_dtype": dtype}
    if model.config.labels:
        hf_config["pad_token_id"] = _choose_classifier_pad_id(model)
    elif hf_config["pad_token_id"] in get_stop_ids(tokenizer):
        # transformers would freeze the stop token's embedding in further training.
        hf_config["pad_token_id"] = None
    storage.write_json(directory / "config.json", hf_config)


def _choose_classifier_pad_id(model: SavedModel) -> int | None:
    """transformers scores the last token that is not padding, so no input may end in padding."""
    tokenizer = model.tokenizer
    pad_token = tokenizer.settings["pad_token"]
    if _is_reward_model(model) and ChatTemplate(tokenizer).render_sample().endswith(pad_token):
        return None
    return tokenizer.get_token_id(pad_token)


def _partition_into_shards(tensor_bytes: dict[str, int]) -> list[list[str]]:
    """Returns the tensor names of each shard. A tensor above the limit gets a shard to itself."""
    shards: list[list[str]] = [[]]
    shard_bytes = 0
    for name, byte_count in tensor_bytes.items():
        if shards[-1] and shard_bytes + byte_count > MAX_SHARD_BYTES:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(name)
        shard_bytes += byte_count
    return shards


def _read_shard(
    model: SavedModel, parts_by_tensor: dict[str, list[str]], dtype: np.dtype
) -> dict[str, np.ndarray]:
    """Returns the tensors of one shard, with their published names and layouts."""
    specs = ModelSpec(model.config).param_specs
    tensors: dict[str, np.ndarray] = {}
    for name, array in model.iter_host_tensors(parts_by_tensor):
        part_specs = [specs[part] for part in parts_by_tensor[name]]
        array = to_stored_layout(model.config, part_specs, array)
        shapes = get_published_layout(model.config, name, list(array.shape)).shapes
        slice_shape = next(iter(shapes.values()))
        # safetensors writes the raw buffer and ignores strides, so a view must be copied.
        slices = np.ascontiguousarray(array, dtype).reshape(len(shapes), *slice_shape)
        tensors.update(zip(shapes, slices, strict=True))
    return tensors


def _write_weights(
    model: SavedModel, directory: Path, dtype: np.dtype, target: storage.AnyPath
) -> None:
    specs = ModelSpec(model.config).param_specs
    parts_by_tensor = map_hf_tensors(model.config, specs)
    tensor_bytes = {
        name: sum(math.prod(specs[part].shape) for part in parts) * dtype.itemsize
        for name, parts in parts_by_tensor.items()
    }
    shards = _partition_into_shards(tensor_bytes)
    weight_map: dict[str, str] = {}
    for shard_number, names in enumerate(shards, 1):
        path = directory / WEIGHTS_FILE
        if len(shards) > 1:
            path = directory / f"model-{shard_number:05}-of-{len(shards):05}.safetensors"
        tensors = _read_shard(model, {name: parts_by_tensor[name] for name in names}, dtype)
        save_file(tensors, path, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, path.name)
        del tensors  # frees this shard before the next one is read
        # safetensors creates files that only their owner can read.
        path.chmod((directory / "config.json").stat().st_mode)
        storage.upload_early(path, target)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(tensor_bytes.values())}, "weight_map": weight_map}
        storage.write_json(directory / INDEX_FILE, index)
