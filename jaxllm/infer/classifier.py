"""Labels texts, in memory or in files, with a classifier."""

import csv
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from jaxllm import storage
from jaxllm.config import DataConfig
from jaxllm.console import log_warning, show_progress
from jaxllm.errors import UserError
from jaxllm.infer.device_model import DeviceModel, replicate_tree
from jaxllm.infer.scoring import Window, iter_hidden_states
from jaxllm.text.records.fields import Record
from jaxllm.text.records.labels import are_numbers, read_input
from jaxllm.text.records.reader import read_items

_TEXTS_PER_CHUNK = 4096
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def classify(model: DeviceModel, texts: Sequence[str]) -> list[dict[str, Any]]:
    """Labels each of `texts`.

    Returns:
        For each text, its `label`, that label's probability as `score`, and the `logits` of all
        labels. All three are None for a blank text.

    Raises:
        UserError: if `model` is a language model or a reward model.
    """
    label_names = _get_label_names(model)
    texts = [
        read_input(Record("The list", item_number, text, "item"), None)
        for item_number, text in enumerate(texts, 1)
    ]
    if len(label_names) == 1:
        raise UserError(
            "This is a reward model, which has no classes. "
            "Score conversations with `Trainer.predict`."
        )
    labels = [int(name) for name in label_names] if are_numbers(label_names) else label_names
    results = []
    for text, logits in zip(texts, _score_texts(model, texts), strict=True):
        max_probability = 1 / np.exp(logits - logits.max(), dtype=float).sum()
        result = {
            "label": labels[logits.argmax()],
            "score": float(max_probability),
            "logits": logits.tolist(),
        }
        results.append(result if text.strip() else dict.fromkeys(result))
    return results


def score_token_ids(model: DeviceModel, sequences: Sequence[list[int]]) -> NDArray[np.float32]:
    """Runs the classification head on the last token of each sequence.

    Returns:
        The logits, of shape [sequence, label].
    """
    logits = np.zeros((len(sequences), len(_get_label_names(model))), np.float32)
    # The dummy target makes the last real token the only scored position.
    windows = [Window([*token_ids, 0], scored_count=1) for token_ids in sequences]
    for hidden_states, _, window_indices in iter_hidden_states(model, windows):
        with model.enter_context():
            batch_logits = np.asarray(_apply_score_head(model.params["score"], hidden_states))
        is_scored = window_indices >= 0
        logits[window_indices[is_scored]] = batch_logits[is_scored]
    return logits


def _score_texts(model: DeviceModel, texts: Sequence[str]) -> NDArray[np.float32]:
    """Returns logits of shape [text, label]. Texts are truncated to the context length."""
    tokenizer = model.tokenizer
    context_length = model.context_length
    unique_indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    prefix_ids = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    sequences = [
        [*prefix_ids, *token_ids] or [tokenizer.eos_id]
        for token_ids in tokenizer.encode_batch(list(unique_indices))
    ]
    truncated_count = sum(len(token_ids) > context_length for token_ids in sequences)
    if truncated_count:
        log_warning(
            f"{truncated_count:,} texts are longer than the model's {context_length:,} tokens, "
            "and are truncated to their beginning."
        )
    unique_logits = score_token_ids(model, [token_ids[:context_length] for token_ids in sequences])
    return unique_logits[[unique_indices[text] for text in texts]]


@jax.jit
def _apply_score_head(
    weight: Float[Array, "label hidden"], hidden_states: Float[Array, "position hidden"]
) -> Float[Array, "position label"]:
    return replicate_tree(jnp.matmul(hidden_states, weight.T, preferred_element_type=jnp.float32))


def _get_label_names(model: DeviceModel) -> Sequence[str]:
    if not model.config.labels:
        raise UserError(
            "This model is not a classifier. "
            "Train one with objective=classify, or use `jaxllm generate`."
        )
    return model.config.labels


def read_texts(
    pattern: str, data_config: DataConfig, copied_fields: Sequence[str], skipped: Counter[str]
) -> Iterator[dict[str, Any]]:
    """Yields a dictionary with `copied_fields` and `text` for each record or line of plain text.

    Args:
        pattern: a file, directory or glob.
        data_config: how to read the files.
        copied_fields: the fields that `--keep` names, which every record must have.
        skipped: updated with the number of skipped inputs for each reason.
    """
    reserved_fields = {"text", "label", "score"}.intersection(copied_fields)
    if reserved_fields:
        raise UserError(
            f"--keep {min(reserved_fields)} would be overwritten by the result. Rename that field."
        )
    for record in read_items(pattern, data_config, skipped):
        fields = record.value if isinstance(record.value, dict) else {}
        for name in copied_fields:
            if name not in fields:
                field_names = ", ".join(fields)[:200] or "none"
                raise record.make_error(
                    f"no field {name!r} to keep. Its fields are: {field_names}."
                )
        output = {name: fields[name] for name in copied_fields}
        output["text"] = read_input(record, data_config.text_field, copied_fields)
        yield output


def check_output_path(output_path: Path) -> None:
    if output_path.suffix.lower() not in (".jsonl", ".csv"):
        raise UserError(
            f"Cannot infer the format of {output_path}. End its name with .jsonl or .csv."
        )
    if output_path.exists():
        raise UserError(f"{output_path} already exists. Choose a new file.")


def classify_files(
    model: DeviceModel, records: Iterator[dict[str, Any]], record_count: int, output_path: Path
) -> Counter[str]:
    """Writes `records` in order, each with its `label` and `score`.

    Args:
        model: a classifier.
        records: the result of `read_texts`.
        record_count: the number of `records`, for the progress bar.
        output_path: a .jsonl or .csv file, which is written atomically.

    Returns:
        The number of texts with each label.
    """
    label_counts: Counter[str] = Counter()
    is_csv = output_path.suffix.lower() == ".csv"
    write_record = _write_csv_row if is_csv else _write_json_line
    encoding = "utf-8-sig" if is_csv else "utf-8"
    with storage.report_write_errors(output_path):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with (
            storage.write_atomically(output_path) as temporary_path,
            temporary_path.open("w", encoding=encoding, newline="") as stream,
            show_progress(record_count, min_interval_seconds=30) as update_progress,
        ):
            for chunk_index, chunk in enumerate(itertools.batched(records, _TEXTS_PER_CHUNK)):
                if is_csv and chunk_index == 0:
                    header = {name: name for name in (*chunk[0], "label", "score")}
                    write_record(stream, header)
                results = classify(model, [record["text"] for record in chunk])
                for record, result in zip(chunk, results, strict=True):
                    label = result["label"]
                    write_record(stream, record | {"label": label, "score": result["score"]})
                    label_counts["without text" if label is None else str(label)] += 1
                completed_count = label_counts.total()
                update_progress(
                    completed_count, f"Labelled {completed_count:,} of {record_count:,} texts"
                )
    return label_counts


def _write_json_line(stream: IO[str], record: dict[str, Any]) -> None:
    stream.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")


def _write_csv_row(stream: IO[str], record: dict[str, Any]) -> None:
    csv.writer(stream).writerow(map(_escape_formula, record.values()))


def _escape_formula(value: Any) -> Any:
    """Prepends an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value
