"""Scores documents with logistic regression on hashed unigrams and bigrams, or with fastText."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.config.curate import ClassifierConfig, CurateConfig
from jaxllm.curate import parts
from jaxllm.curate.read import read_documents
from jaxllm.curate.words import Words, iter_batches
from jaxllm.errors import UserError
from jaxllm.text.files.listing import File
from jaxllm.text.hashing import scramble

type Scorer = Callable[[Words], np.ndarray]

_FEATURE_BITS = 20
_FEATURE_COUNT = 1 << _FEATURE_BITS
_MAX_CLASS_CHARACTERS = 16_000_000
_MAX_EXAMPLE_CHARACTERS = 20_000
_MIN_CLASS_EXAMPLES = 10
_L2_PENALTY = 1e-5


def _extract_features(words: Words) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Computes binary unigram and bigram features, scaled to unit norm for each text.

    Returns:
        The text indices, feature indices and values of a sparse matrix [texts, features].
    """
    in_same_text = words.text_indices[1:] == words.text_indices[:-1]
    bigram_hashes = scramble(words.hashes[:-1] * 3 + words.hashes[1:])[in_same_text]
    hashes = np.concatenate([words.hashes, bigram_hashes])
    text_indices = np.concatenate([words.text_indices, words.text_indices[1:][in_same_text]])
    feature_indices = (hashes >> (64 - _FEATURE_BITS)).view(np.int64)
    flat_indices = np.sort(text_indices << _FEATURE_BITS | feature_indices)
    unique_indices = flat_indices[np.diff(flat_indices, prepend=-1) > 0]
    text_indices, feature_indices = np.divmod(unique_indices, _FEATURE_COUNT)
    return text_indices, feature_indices, np.bincount(text_indices)[text_indices] ** -0.5


def _read_examples(files: list[File], config: CurateConfig) -> list[str]:
    """Returns distinct texts from the start of each file, with an equal budget for each file."""
    texts: dict[str, None] = {}
    character_count = 0
    for file_count, file in enumerate(files, 1):
        for document in read_documents(file, config, Counter()):
            if character_count >= _MAX_CLASS_CHARACTERS * file_count / len(files):
                break
            text = document.text[:_MAX_EXAMPLE_CHARACTERS].strip()
            if text:
                texts[text] = None
                character_count += len(text)
    if len(texts) < _MIN_CLASS_EXAMPLES:
        raise UserError(
            f"{files[0].name}: a classifier needs {_MIN_CLASS_EXAMPLES} examples of each class, "
            f"not {len(texts)}."
        )
    return list(texts)


def train_classifier(
    path: Path, positive_files: list[File], negative_files: list[File], config: CurateConfig
) -> float:
    """Trains a logistic regression on all examples, and saves its weights to `path`.

    Returns:
        The balanced accuracy, on every fifth example, of a second model trained without those.

    Raises:
        UserError: A class has too few examples.
    """
    from scipy import sparse

    negatives = _read_examples(negative_files, config)
    positives = _read_examples(positive_files, config)
    texts = negatives + positives
    labels = np.repeat([False, True], [len(negatives), len(positives)])
    blocks = []
    for batch in iter_batches(texts):
        text_indices, feature_indices, values = _extract_features(Words(texts[batch]))
        shape = (len(texts[batch]), _FEATURE_COUNT)
        blocks.append(sparse.csr_array((values, (text_indices, feature_indices)), shape=shape))
    features = sparse.vstack(blocks, format="csr")
    parts.save_array(path, _fit_logistic_regression(features, labels).astype(np.float32))

    is_validation = np.arange(len(texts)) % 5 == 0
    weights = _fit_logistic_regression(features[~is_validation], labels[~is_validation])
    predictions = features[is_validation] @ weights[:-1] + weights[-1] > 0
    is_positive = labels[is_validation]
    is_correct = predictions == is_positive
    return float(is_correct[is_positive].mean() + is_correct[~is_positive].mean()) / 2


def _fit_logistic_regression(features: Any, labels: np.ndarray) -> np.ndarray:
    """Returns the weights followed by the bias. Both classes have the same weight in the loss."""
    from scipy import optimize, special

    active_indices = np.flatnonzero(np.bincount(features.indices))
    features = features[:, active_indices]
    signs = np.where(labels, 1, -1)
    example_weights = 0.5 / np.where(labels, labels.sum(), (~labels).sum())

    def compute_loss_and_grad(params: np.ndarray) -> tuple[float, np.ndarray]:
        weights = params[:-1]
        margins = signs * (features @ weights + params[-1])
        loss = example_weights @ np.logaddexp(0, -margins) + _L2_PENALTY / 2 * weights @ weights
        logit_grads = -example_weights * signs * special.expit(-margins)
        weight_grads = features.T @ logit_grads + _L2_PENALTY * weights
        return loss, np.append(weight_grads, logit_grads.sum())

    initial_params = np.zeros(len(active_indices) + 1)
    result = optimize.minimize(
        compute_loss_and_grad, initial_params, jac=True, method="L-BFGS-B", options={"maxiter": 60}
    )
    weights = np.zeros(_FEATURE_COUNT + 1)
    weights[np.append(active_indices, -1)] = result.x
    return weights


def load_scorer(config: ClassifierConfig, weights_path: Path) -> Scorer:
    """Loads a classifier.

    Args:
        config: Its settings. If they name a fastText model, `weights_path` is not read.
        weights_path: The file that `train_classifier` wrote.

    Returns:
        A function that gives each text's probability of the positive class, or of `config.label`.
    """
    if config.model:
        return _load_fasttext_scorer(config.model, str(config.label))
    weights = np.array(parts.load_array(weights_path))

    def score_texts(words: Words) -> np.ndarray:
        text_indices, feature_indices, values = _extract_features(words)
        terms = weights[feature_indices] * values
        logits = np.bincount(text_indices, terms, len(words.texts)) + weights[-1]
        return np.exp(-np.logaddexp(0, -logits))

    return score_texts


def _load_fasttext_scorer(path: str, label: str) -> Scorer:
    import fasttext

    try:
        model = fasttext.load_model(path)
        model.predict("")  # a word-vector model loads too, but cannot classify
    except (ValueError, MemoryError) as error:
        raise UserError(f"Cannot load the fastText model {path}: {error}") from None
    labels = model.get_labels()
    model_label = label if label in labels else f"__label__{label}"
    if model_label not in labels:
        raise UserError(f"{path} has no label {label!r}. Its labels are: {', '.join(labels[:20])}.")

    def score_text(text: str) -> float:
        prediction = model.predict(" ".join(text.split()), k=-1)
        probabilities = dict(zip(*prediction, strict=True))
        return min(probabilities.get(model_label, 0.0), 1.0)

    return lambda words: np.array([score_text(text) for text in words.texts])
