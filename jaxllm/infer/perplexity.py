"""Measures a model's loss on files of text or chats."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxllm.config import Config, DataConfig
from jaxllm.console import log_info
from jaxllm.data.layouts.unpaired_preferences import UnpairedPreferenceEncoder
from jaxllm.data.prepare.encoders import ChatEncoder
from jaxllm.data.store.loss_mask import MaskedTokenIds, get_loss_mask, get_token_ids
from jaxllm.errors import UserError
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.scoring import Window, iter_sliding_windows, score_windows
from jaxllm.text.dataset_type import detect_dataset_type
from jaxllm.text.diagnostics import log_skipped, remove_diagnostics
from jaxllm.text.files.listing import find_files
from jaxllm.text.records.documents import read_documents

_DEFAULT_CONTEXT_LENGTH = 2048
_WINDOWS_PER_CHUNK = 4096
_MAX_EXPONENT = 700  # `math.exp` overflows slightly above this


def evaluate_text(
    model: DeviceModel,
    data: str,
    context: int | None = None,
    stride: int | None = None,
    **data_settings: Any,
) -> dict[str, float]:
    """Scores every token of every document once, including EOS, or the replies of chats.

    Args:
        model: the model to evaluate.
        data: a file, directory or glob.
        context: the length of the sliding window. The default is the model's, up to 2,048.
        stride: the offset between consecutive windows. The default is half of `context`.
        **data_settings: settings of the `data` section, such as `text_field` and `encoding`.

    Returns:
        `loss` in nats per token, `perplexity`, `tokens` and, except for chats, `bits_per_byte`.
    """
    if context is None:
        context = min(model.context_length, _DEFAULT_CONTEXT_LENGTH)
    if stride is None:
        stride = max(context // 2, 1)
    if not 1 <= stride <= context <= model.context_length:
        raise UserError(
            f"The stride ({stride}) must be between 1 and the context ({context}), "
            f"and the context at most the model's {model.context_length} tokens."
        )
    data_config = Config.load(None, data=data_settings).data
    if detect_dataset_type(data, data_config) == "chats":
        return _evaluate_chats(model, data, data_config)
    return _evaluate_documents(model, data, data_config, context, stride)


def _evaluate_chats(model: DeviceModel, data: str, data_config: DataConfig) -> dict[str, float]:
    encoder = ChatEncoder(model.tokenizer, data_config)
    examples = encode_masked_examples(model, encoder, data, data_config)
    token_count = sum(int(get_loss_mask(example[1:]).sum()) for example in examples)
    loss = -float(score_masked_examples(model, examples).sum()) / token_count
    return {"loss": loss, "perplexity": _compute_perplexity(loss), "tokens": token_count}


def _evaluate_documents(
    model: DeviceModel, data: str, data_config: DataConfig, context_length: int, stride: int
) -> dict[str, float]:
    tokenizer = model.tokenizer
    start_id = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    skipped: Counter[str] = Counter()
    files = find_files([data], skipped, any_name=bool(data_config.format))
    byte_count = 0

    def count_bytes(text: str) -> str:
        nonlocal byte_count
        byte_count += len(text.encode())
        return text

    def iter_windows() -> Iterator[Window]:
        for file in files:
            for document in read_documents(file, data_config, skipped):
                token_ids = [start_id]
                for piece in tokenizer.split(map(count_bytes, document)):
                    token_ids += tokenizer.encode_pieces([piece])[0]
                yield from iter_sliding_windows(token_ids, context_length, stride)

    total_nats = 0.0
    token_count = 0
    for windows in itertools.batched(iter_windows(), _WINDOWS_PER_CHUNK):
        total_nats -= sum(score.logprob for score in score_windows(model, windows))
        token_count += sum(window.scored_count for window in windows)
    if not token_count:
        raise UserError(f"{data} contains no text. Check the file, and which field is read.")
    skipped_summary = "".join(
        f"; skipped {count:,} {reason}" for reason, count in remove_diagnostics(skipped).items()
    )
    log_info(
        f"Scored with a window of {context_length:,} tokens and a stride of {stride:,}"
        f"{skipped_summary}."
    )
    loss = total_nats / token_count
    return {
        "loss": loss,
        "perplexity": _compute_perplexity(loss),
        "bits_per_byte": total_nats / math.log(2) / byte_count,
        "tokens": token_count,
    }


def _compute_perplexity(loss: float) -> float:
    return math.exp(min(loss, _MAX_EXPONENT))


def encode_masked_examples(
    model: DeviceModel, encoder: Any, data: str, data_config: DataConfig, side_count: int = 1
) -> list[MaskedTokenIds]:
    """Encodes the records of `data` as training does, and skips examples that exceed the context.

    Args:
        model: provides the context length.
        encoder: the objective's encoder.
        data: a file, directory or glob.
        data_config: how to read the files.
        side_count: the number of sequences in an example, such as 2 for a preference pair.

    Returns:
        `side_count` consecutive sequences for each example.
    """
    skipped: Counter[str] = Counter()
    files = find_files([data], skipped, any_name=bool(data_config.format))
    documents = (
        document for file in files for document, _ in encoder.iter_documents(file, skipped)
    )
    max_length = model.context_length + 1
    sequences = []
    while example := list(itertools.islice(documents, side_count)):
        if isinstance(encoder, UnpairedPreferenceEncoder):
            # The second sequence has another record's reply, which must not cause a skip.
            example[1] = example[1][:max_length]
        if max(map(len, example)) > max_length:
            skipped[f"example over {model.context_length:,} tokens"] += 1
        else:
            sequences += example
    log_skipped(skipped, data)
    if not sequences:
        raise UserError(f"{data} contains no reply to score. Check the file.")
    return sequences


def score_masked_examples(model: DeviceModel, examples: list[MaskedTokenIds]) -> np.ndarray:
    """Scores the tokens that are in each example's loss mask.

    Returns:
        The summed log-probability of each example, of shape [example].
    """
    windows = []
    example_indices = []
    for example_index, example in enumerate(examples):
        mask_changes = np.diff(get_loss_mask(example[1:]), prepend=False, append=False)
        span_boundaries = np.flatnonzero(mask_changes) + 1
        for start, end in span_boundaries.reshape(-1, 2).tolist():
            windows.append(Window(get_token_ids(example[:end]).tolist(), end - start))
            example_indices.append(example_index)
    logprobs = [score.logprob for score in score_windows(model, windows)]
    return np.bincount(example_indices, weights=logprobs, minlength=len(examples))
