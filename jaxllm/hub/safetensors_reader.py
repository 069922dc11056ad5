"""Reads Hugging Face weights from safetensors files, after validating all their headers."""

import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxllm.config import ModelConfig
from jaxllm.console import log_info
from jaxllm.errors import UserError
from jaxllm.hub.experts import FileLayout, detect_layout
from jaxllm.hub.families import get_stored_shape, map_hf_tensors, split_stored_tensor, to_hf_name
from jaxllm.model.spec import ModelSpec, Params
from jaxllm.parallel.sharding import put_from_host

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_LM_HEAD = "lm_head.weight"
_MAX_REPORTED_ERRORS = 3
# Constant buffers that older releases of transformers saved.
_BUFFER_PATTERN = re.compile(r"\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$")
# Modules outside the text model. mtp is a multi-token prediction head for speculative decoding.
_NON_TEXT_PATTERN = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.")


class _TensorHeader(NamedTuple):
    path: Path
    name: str
    shape: list[int]
    dtype: str


def _strip_prefixes(name: str) -> str:
    """A model saved without its head, such as GPT-2, has no prefix; a nested one has several."""
    return re.sub(r"^((model|transformer|language_model)\.)+", "", name)


def _read_headers(paths: list[Path]) -> tuple[dict[str, _TensorHeader], set[str]]:
    """Reads the headers of safetensors files.

    Returns:
        The text model's tensors by name without prefixes, and the names of the other modules.
    """
    headers = {}
    skipped_modules = set()
    for path in paths:
        try:
            with safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                    if match := _NON_TEXT_PATTERN.match(name):
                        skipped_modules.add(match[2])
                    elif not _BUFFER_PATTERN.search(name):
                        view = file.get_slice(name)
                        header = _TensorHeader(path, name, view.get_shape(), view.get_dtype())
                        headers[_strip_prefixes(name)] = header
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot read {path}: {error}. Download it again, with Git LFS if you use Git."
            ) from None
    return headers, skipped_modules


class SafetensorsReader:
    """Reads a model's parameters by their jaxllm names.

    Args:
        paths: The model's safetensors files.
        config: The model config that the tensors must match.
        source: The model's path or name, for messages.

    Raises:
        UserError: If a file is unreadable, or a tensor is missing, unexpected, or has the wrong
            shape or dtype.
    """

    def __init__(self, paths: list[Path], config: ModelConfig, source: str) -> None:
        self._config = config
        self._source = source
        self._specs = ModelSpec(config).param_specs
        self._headers, skipped_modules = _read_headers(paths)
        self._embedding_name = _strip_prefixes(to_hf_name("embedding", config.family))
        # Tied embeddings may be stored under either name.
        has_only_head = _LM_HEAD in self._headers and self._embedding_name not in self._headers
        if config.tie_embeddings and has_only_head:
            self._headers[self._embedding_name] = self._headers.pop(_LM_HEAD)

        self._parts: dict[str, list[str]] = {}
        self._layouts: dict[str, FileLayout] = {}
        for hf_name, parts in map_hf_tensors(config, self._specs).items():
            name = _strip_prefixes(hf_name)
            shape = get_stored_shape(config, [self._specs[part] for part in parts])
            self._parts[name] = parts
            self._layouts[name] = detect_layout(self._headers, config, name, shape)
        self._validate_headers()
        if skipped_modules:
            skipped = " and ".join(sorted(skipped_modules))
            log_info(f"Of {source}, only the text model is loaded, without {skipped}.")

    @property
    def dtype(self) -> str:
        """The 16-bit dtype that all matrices are stored in, or else float32."""
        dtypes = {header.dtype for header in self._headers.values() if len(header.shape) > 1}
        if dtypes == {"BF16"}:
            return "bfloat16"
        return "float16" if dtypes == {"F16"} else "float32"

    def read(self, requested: Params) -> Params:
        """Reads parameters into their shardings, with one tensor in host memory at a time."""
        return {name: self._read_param(name, struct) for name, struct in requested.items()}

    def _validate_headers(self) -> None:
        errors = []
        expected = {
            name: (shape, layout.dtypes)
            for layout in self._layouts.values()
            for name, shape in layout.shapes.items()
        }
        prefix = to_hf_name("embedding", self._config.family).partition(".")[0]
        for name, (shape, dtypes) in expected.items():
            header = self._headers.get(name)
            if header is None:
                full_name = name if name.startswith(("lm_head", "score")) else f"{prefix}.{name}"
                errors.append(f"{full_name} is missing")
            elif header.shape != shape:
                errors.append(f"{header.name} has shape {header.shape}, not {shape}")
            elif header.dtype not in dtypes:
                errors.append(f"{header.name} is {header.dtype}, not {' or '.join(dtypes)}")
        for name in sorted(self._headers.keys() - expected.keys()):
            if name != _LM_HEAD:
                errors.append(
                    f"{self._headers[name].name} is not part of a {self._config.family} model "
                    "of this shape"
                )
            elif not errors and not self._is_head_tied():
                errors.append(
                    f"tie_word_embeddings is set, but {_LM_HEAD} differs from the embeddings"
                )
        if not errors:
            return
        summary = "; ".join(errors[:_MAX_REPORTED_ERRORS])
        if len(errors) > _MAX_REPORTED_ERRORS:
            summary += f"; and {len(errors) - _MAX_REPORTED_ERRORS} more"
        raise UserError(f"The weights of {self._source} do not match its config.json: {summary}.")

    def _is_head_tied(self) -> bool:
        return np.array_equal(self._read_tensor(_LM_HEAD), self._read_tensor(self._embedding_name))

    def _read_tensor(self, name: str) -> np.ndarray:
        header = self._headers[name]
        with safe_open(header.path, "np") as file:
            return file.get_tensor(header.name)

    def _read_param(self, name: str, struct: jax.ShapeDtypeStruct) -> jax.Array:
        tensor_name = _strip_prefixes(to_hf_name(name, self._config.family))
        layout = self._layouts[tensor_name]
        parts = self._parts[tensor_name]
        tensor = layout.join([self._read_tensor(stored_name) for stored_name in layout.shapes])
        arrays = split_stored_tensor(self._config, [self._specs[part] for part in parts], tensor)
        array = arrays[parts.index(name)]
        if array.shape != struct.shape:
            raise UserError(
                f"{self._source} stores {name} with shape {array.shape}, not {struct.shape}."
            )
        return put_from_host(array, struct)
