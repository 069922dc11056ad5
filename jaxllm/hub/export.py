"""Exports a model atomically for transformers, peft or llama.cpp."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError

from jaxllm import storage
from jaxllm.console import log_info
from jaxllm.errors import UserError, require_extra
from jaxllm.hub import adapters, peft
from jaxllm.hub.card import write_card
from jaxllm.hub.families import get_hf_architecture
from jaxllm.hub.hf_writer import write_hf_model, write_tokenizer
from jaxllm.hub.load import SavedModel, open_model
from jaxllm.model.lora import get_adapter_names
from jaxllm.model.spec import ModelSpec

# The limit for the norm of the bfloat16 rounding errors, relative to that of the LoRA updates.
_MAX_RELATIVE_ROUNDING_ERROR = 0.1
# The first dtype of each format is its default.
_DTYPES_BY_FORMAT = {
    "hf": ("float32", "bfloat16"),
    "gguf": ("float16", "bfloat16", "float32", "q8_0"),
    "peft": ("float32", "bfloat16"),
}
_DTYPE_ALIASES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def export(
    model: str | Path | SavedModel,
    out: str | Path,
    dtype: str | None = None,
    step: int | None = None,
    format: str = "hf",
) -> storage.AnyPath:
    """Exports a model. The output is either complete or absent.

    Args:
        model: A run directory, a checkpoint, a Hugging Face model or a peft adapter.
        out: A new or empty directory; for GGUF, a new file.
        dtype: The dtype of the weights. The default is float16 for GGUF, and otherwise float32.
        step: The checkpoint of a run. The default is the best one, or else the latest.
        format: "hf", "peft" or "gguf".

    Returns:
        The resolved path of `out`.

    Raises:
        UserError: If `format` cannot represent the model, or `out` is in use or not writable.
    """
    dtype = _resolve_dtype(format, dtype)
    target = storage.resolve_path(out)
    commit_file = adapters.CONFIG_FILE if format == "peft" else "config.json"
    if _is_interrupted_upload(target, commit_file):
        storage.delete_directory(target)
    _validate_target(target, format)
    saved = model if isinstance(model, SavedModel) else open_model(model, step)
    _validate_model(saved, format)
    try:
        with _stage_output(target, commit_file) as staging_path:
            if format == "gguf":
                from jaxllm.hub.gguf_file import write_gguf

                write_gguf(saved, staging_path, target.stem, dtype)
            elif format == "peft":
                _write_peft_adapter(saved, staging_path, dtype, target)
                write_card(saved, staging_path, is_adapter=True)
            else:
                write_hf_model(saved, staging_path, dtype, target)
                write_card(saved, staging_path)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"Cannot write {target}: {cause}. Free some disk space, or choose another path."
        ) from None
    return target


def choose_export_dtype(model: SavedModel, precision: str) -> str:
    """Chooses the dtype of a run's final export.

    Args:
        model: The trained model.
        precision: The run's `train.precision`.

    Returns:
        "bfloat16" for a model trained in low precision, unless rounding would erase much of a
        merged adapter's update; otherwise "float32".
    """
    if precision == "float32":
        return "float32"
    if not (model.adapter.lora.rank and model.adapter.read_base):
        return "bfloat16"
    specs = ModelSpec(model.config, lora=model.adapter.lora).param_specs
    adapted = {name: [name] for name in specs if get_adapter_names(name)[0] in specs}
    merged_tensors = model.iter_host_tensors(adapted)
    base_tensors = peft.remove_adapter(model).iter_host_tensors(adapted)
    squared_error = 0.0
    squared_update = 0.0
    for (_, merged), (_, base) in zip(merged_tensors, base_tensors, strict=True):
        rounded = merged.astype(jnp.bfloat16).astype(np.float32)
        squared_error += float(np.square(rounded - merged).sum())
        squared_update += float(np.square(merged - base).sum())
    if squared_error <= _MAX_RELATIVE_ROUNDING_ERROR**2 * squared_update:
        return "bfloat16"
    log_info(
        "The merged model stays in float32, as bfloat16 would round off much of the adapter's "
        "update."
    )
    return "float32"


def _resolve_dtype(format: str, dtype: str | None) -> str:
    if format not in _DTYPES_BY_FORMAT:
        raise UserError(
            f"Cannot export to the format {format}. Choose one of: {', '.join(_DTYPES_BY_FORMAT)}."
        )
    supported = _DTYPES_BY_FORMAT[format]
    dtype = _DTYPE_ALIASES.get(dtype, dtype) if dtype else supported[0]
    if dtype not in supported:
        raise UserError(
            f"Cannot export {format} as {dtype}. Choose one of: {', '.join(supported)}."
        )
    return dtype


def _validate_target(target: storage.AnyPath, format: str) -> None:
    if format == "gguf":
        require_extra("gguf", "gguf", "GGUF")
        if target.exists():
            raise UserError(f"{target} already exists. Name a new file, such as model.gguf.")
    elif target.suffix == ".gguf":
        raise UserError(
            f"{target} is named like a GGUF file, but would be a directory. Add --format gguf."
        )
    elif target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} already exists and is not empty. Choose a new directory.")


def _validate_model(model: SavedModel, format: str) -> None:
    get_hf_architecture(model.config)  # every format is derived from the Hugging Face tables
    if format == "gguf" and model.config.labels:
        raise UserError(
            "This model is a classifier, which llama.cpp would not run as one. "
            "Export it with --format hf."
        )


def _get_upload_marker(target: storage.AnyPath) -> storage.AnyPath:
    """Returns the file that exists next to an export in a bucket during its upload."""
    return target.with_name(f".{target.name}.jaxllm-upload")


def _is_interrupted_upload(target: storage.AnyPath, commit_file: str) -> bool:
    if not storage.is_in_bucket(target):
        return False
    return _get_upload_marker(target).exists() and not (target / commit_file).exists()


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> None:
    sys.exit(128 + signal_number)


@contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into `SystemExit`, unless they already have handlers."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(signal_number) == signal.SIG_DFL:
                    signal.signal(signal_number, _exit_on_signal)
                    stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield


@contextmanager
def _stage_output(target: storage.AnyPath, commit_file: str) -> Iterator[Path]:
    """Stages an export.

    On a disk, a catchable signal leaves no files behind. The next export removes the files that
    a killed process or an interrupted upload left.

    Args:
        target: The final path.
        commit_file: The file that is uploaded last, and so marks an export as complete.

    Yields:
        A local path to write to, which is moved or uploaded to `target` on success.
    """
    with _unwind_on_termination():
        if isinstance(target, Path):
            with (
                storage.make_scratch_directory(target.parent) as scratch_directory,
                storage.write_atomically(target, commit_file, scratch_directory) as staging_path,
            ):
                yield staging_path
        else:
            upload_marker = _get_upload_marker(target)
            with storage.write_atomically(target, commit_file) as staging_path:
                upload_marker.write_bytes(b"")
                yield staging_path
            upload_marker.unlink()


def _write_peft_adapter(
    model: SavedModel, directory: Path, dtype: str, target: storage.AnyPath
) -> None:
    base = peft.find_base(model)
    if base is None:
        base = str(target / "base")
        log_info(
            f"{model.adapter.base} has no export of the weights that the adapter was trained on, "
            f"so they are written to {base}."
        )
        write_hf_model(peft.remove_adapter(model), directory / "base", dtype, target / "base")
    directory.mkdir(exist_ok=True)
    peft.write_adapter(model, directory, jnp.dtype(dtype), base)
    write_tokenizer(model, directory)
