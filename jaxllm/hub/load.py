"""Opens a MODEL: a run, a checkpoint, a Hugging Face model or a peft adapter."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm import storage
from jaxllm.config import Config, ModelConfig
from jaxllm.config.lora import LoraConfig
from jaxllm.errors import UserError
from jaxllm.hub import adapters, pretrained
from jaxllm.hub.readers import WeightReader, read_dequantized, read_merged
from jaxllm.kernels import nf4
from jaxllm.model.families import count_learned_positions
from jaxllm.model.spec import ModelSpec, Params, restack_layers, unstack_layers
from jaxllm.parallel.sharding import put_from_host
from jaxllm.runs import migration
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.runs.run_directory import RunDirectory
from jaxllm.text.chat.chat_tokenizer import set_template_defaults
from jaxllm.text.tokenizer.tokenizer import Tokenizer

_MAX_GROUP_PARAMS = 1 << 28  # 1 GiB in float32


class Adapter(NamedTuple):
    """The LoRA adapter of a saved model.

    Attributes:
        lora: Its settings. `lora.rank` is unset if the model has no adapter.
        base: The MODEL that it adapts.
        read_base: Reads the weights without merging the adapter, and the adapter's matrices.
        continues_training: Whether a LoRA run that starts from this model trains this adapter
            further, as it does for a peft adapter. Otherwise the adapter is merged first.
    """

    lora: LoraConfig = LoraConfig()
    base: str = ""
    read_base: WeightReader | None = None
    continues_training: bool = False


_NO_ADAPTER = Adapter()


@dataclass(frozen=True)
class SavedModel:
    """A stored model whose weights are read on demand.

    Attributes:
        config: The architecture.
        tokenizer: The tokenizer, with the chat template and the generation config.
        context_length: The maximum sequence length.
        read: Reads only the requested parameters, with the adapter merged.
        get_dtype: Returns the dtype that the matrices are stored in.
        adapter: The LoRA adapter.
        origin: The checkpoint, or else the directory or hub name that the model was opened by.
    """

    config: ModelConfig
    tokenizer: Tokenizer
    context_length: int
    read: WeightReader
    get_dtype: Callable[[], str] = lambda: "float32"
    adapter: Adapter = _NO_ADAPTER
    origin: Checkpoint | str | None = None

    def read_in_groups(self, requested: Params) -> Iterator[Params]:
        """Yields the result of `read` in groups of about one gigabyte."""
        group: Params = {}
        param_count = 0
        for name, struct in requested.items():
            if group and param_count + struct.size > _MAX_GROUP_PARAMS:
                yield self.read(group)
                group = {}
                param_count = 0
            group[name] = struct
            param_count += struct.size
        yield self.read(group)

    def iter_host_tensors(self, tensors: dict[str, list[str]]) -> Iterator[tuple[str, np.ndarray]]:
        """Reads tensors into host memory, in order.

        Args:
            tensors: For each tensor name, the parameters that it consists of.

        Yields:
            Each name, with its parameters in float32, concatenated along the last axis.
        """
        specs = ModelSpec(self.config, lora=self.adapter.lora).param_specs
        sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        requested = {
            name: jax.ShapeDtypeStruct(specs[name].shape, np.float32, sharding=sharding)
            for name in itertools.chain(*tensors.values())
        }
        groups = self.read_in_groups(requested)
        buffered: dict[str, np.ndarray] = {}
        for tensor_name, parts in tensors.items():
            while not buffered.keys() >= set(parts):
                buffered |= jax.device_get(next(groups))
            yield tensor_name, np.concatenate([buffered.pop(part) for part in parts], axis=-1)

    def read_host_param(self, name: str) -> np.ndarray:
        return dict(self.iter_host_tensors({name: [name]}))[name]

    def load_weights(self, spec: ModelSpec, mesh: Mesh, seed: int = 0) -> Params:
        """Loads the weights for a model that may extend the stored one.

        Additional learned positions repeat the trained ones, and additional tokens start as the
        mean of the trained embeddings.

        Args:
            spec: The model to load into, which determines the layer layout and the dtypes.
            mesh: The mesh to shard the weights over.
            seed: Initializes new adapters, a value head, and a classification head for new labels.

        Returns:
            All parameters of `spec`.

        Raises:
            UserError: If the stored head does not suit the labels of `spec`.
        """
        abstract_params = spec.get_abstract_params(mesh)
        self._validate_labels(spec.config)
        continues_adapter = bool(self.adapter.continues_training and spec.lora.rank)
        source = self
        if continues_adapter and self.adapter.read_base:
            source = replace(self, read=self.adapter.read_base)

        new_names = self._list_new_params(spec, continues_adapter)
        stored = {name: struct for name, struct in abstract_params.items() if name not in new_names}
        requested = unstack_layers(stored)
        params = self._load_extended_embeddings(spec, stored)
        quantized = {
            name: struct for name, struct in requested.items() if struct.dtype == nf4.PACKED_DTYPE
        }
        if quantized:
            params |= source._load_quantized(quantized, mesh)
        remaining = {name: struct for name, struct in requested.items() if name not in params}
        for group in source.read_in_groups(remaining):
            params |= {name: array for name, array in group.items() if name in remaining}
        return restack_layers(params, stored) | spec.initialize(seed, mesh, names=new_names)

    def _validate_labels(self, config: ModelConfig) -> None:
        stored_labels = self.config.labels
        if not stored_labels:
            return
        if not (config.labels or config.tie_embeddings):
            raise UserError(
                "The model is a classifier, and has no head for text. Start from its base model."
            )
        if config.labels != stored_labels and set(config.labels or ()) == set(stored_labels):
            raise UserError(
                "The model has the same labels in another order. "
                f"Set model.labels={list(stored_labels)}."
            )

    def _list_new_params(self, spec: ModelSpec, continues_adapter: bool) -> list[str]:
        """Returns the parameters of `spec` that are initialized instead of read."""
        names = []
        if not continues_adapter:
            names += [name for name, param in spec.param_specs.items() if param.role == "adapter"]
        if spec.config.labels and spec.config.labels != self.config.labels:
            names.append("score")
        if spec.has_value_head:
            names.append("value")
        return names

    def _load_extended_embeddings(self, spec: ModelSpec, abstract_params: Params) -> Params:
        """Loads the embedding matrices that have more rows in `spec` than in the stored model."""
        extended = {}
        for name, struct in abstract_params.items():
            if spec.param_specs[name].axes[0] != "vocab":
                continue
            added_count = struct.shape[0] - (self.config.vocab_size or 0)
            if added_count:
                matrix = np.pad(self.read_host_param(name), [(0, added_count), (0, 0)], mode="mean")
                extended[name] = put_from_host(matrix, struct)
        if count_learned_positions(spec.config) > count_learned_positions(self.config):
            struct = abstract_params["positions"]
            matrix = np.resize(self.read_host_param("positions"), struct.shape)
            extended["positions"] = put_from_host(matrix, struct)
        return extended

    def _load_quantized(self, requested: Params, mesh: Mesh) -> Params:
        """Quantizes group by group, so the devices hold at most one unquantized group."""
        unquantized = ModelSpec(self.config).get_abstract_params(mesh)
        quantized = {}
        for group in self.read_in_groups({name: unquantized[name] for name in requested}):
            for name in list(group):
                pack = jax.jit(nf4.pack, out_shardings=requested[name].sharding)
                quantized[name] = pack(group.pop(name))
            jax.block_until_ready(quantized)
        return quantized


def open_model(source: str | Path, step: int | None = None, lazy: bool = False) -> SavedModel:
    """Opens a MODEL without reading its weights.

    Args:
        source: A run directory, a checkpoint directory, a Hugging Face directory or hub name, or
            a peft adapter's directory.
        step: The checkpoint of a run. The default is the best one, or else the latest.
        lazy: Whether to postpone downloading the weights until they are read.

    Raises:
        UserError: If `source` is not a supported model, or has no checkpoint of `step`.
    """
    path = storage.resolve_path(source)
    if storage.is_in_bucket(path) and (path / "config.json").exists():
        raise UserError(
            f"{source} is a Hugging Face model in a bucket. Copy it to a disk, or name its run "
            "directory."
        )
    if not (_is_pretrained(path) or _is_adapter(path)):
        return from_checkpoint(RunDirectory(source).open_model_checkpoint(step))
    if step is not None:
        raise UserError(f"{source} is not a run directory, so it has no step {step}.")
    if _is_pretrained(path):
        return SavedModel(*pretrained.open_pretrained(str(source), lazy), origin=str(source))
    return _open_peft_model(Path(str(path)), lazy)


def _open_peft_model(directory: Path, lazy: bool) -> SavedModel:
    base_name = adapters.read_base_name(directory)
    base = pretrained.open_pretrained(base_name, lazy)
    config, tokenizer, lora, read = adapters.open_adapter(directory, base)
    return SavedModel(
        config,
        tokenizer,
        base.context_length,
        read=partial(read_merged, ModelSpec(config, lora=lora), read),
        get_dtype=base.get_dtype,
        adapter=Adapter(lora, base_name, read, continues_training=True),
    )


def read_model_config(source: str) -> ModelConfig:
    """Returns the architecture of a MODEL without downloading its weights."""
    path = storage.resolve_path(source)
    if _is_pretrained(path):
        return pretrained.read_config(source)[0]
    if _is_adapter(path):
        return open_model(source, lazy=True).config
    config_path = path / "config.yaml"
    if config_path.exists():
        config = Config.load(str(config_path))
    else:
        config = RunDirectory(source).open_model_checkpoint().config
    return config.model.model_copy(update={"context_length": get_context_length(config)})


def _is_pretrained(path: storage.AnyPath) -> bool:
    """Whatever is not a local directory is treated as a hub name."""
    if storage.is_in_bucket(path):
        return False
    return (path / "config.json").is_file() or not path.is_dir()


def _is_adapter(path: storage.AnyPath) -> bool:
    return not storage.is_in_bucket(path) and (path / adapters.CONFIG_FILE).is_file()


def from_checkpoint(checkpoint: Checkpoint) -> SavedModel:
    config = checkpoint.config
    spec = ModelSpec(config.model, lora=config.lora)
    read = partial(read_dequantized, spec, partial(checkpoint.read, "weights"))
    base = checkpoint.progress["base"] or migration.get_init_source(checkpoint.progress, config)
    return SavedModel(
        config.model,
        set_template_defaults(checkpoint.tokenizer, config.data.template_args),
        get_context_length(config),
        read=partial(read_merged, spec, read),
        adapter=Adapter(config.lora, base or "", read),
        origin=checkpoint,
    )


def get_context_length(config: Config) -> int:
    """Returns the maximum sequence length of a run's model."""
    learned_positions = count_learned_positions(config.model)
    return learned_positions or max(config.model.context_length or 0, config.data.seq_len or 0)
