"""Trains a tokenizer of any kind on a sample of a corpus."""

import math
from collections import Counter
from collections.abc import Sequence

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers

from jaxllm.config import DataConfig, TokenizerConfig
from jaxllm.console import log_info, log_warning
from jaxllm.errors import UserError
from jaxllm.text.files.listing import File
from jaxllm.text.records.documents import Reader, read_documents
from jaxllm.text.records.text_sample import sample_text
from jaxllm.text.tokenizer import bpe
from jaxllm.text.tokenizer.tokenizer import UNK, Tokenizer, set_bos_token

# A word includes its leading space, so that in-vocabulary text round-trips. Scripts without
# spaces are split into characters.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_SPLIT_PATTERNS = {
    "char": r"[\s\S]",
    "word": rf" ?[\p{{L}}\p{{M}}&&[^{_UNSPACED_SCRIPTS}]]{{1,48}}| ?\S|\s",
}
_DEFAULT_CHAR_VOCAB_SIZE = 2**16
_MIN_DEFAULT_BPE_VOCAB_SIZE = 512


def train_tokenizer(
    sources: Sequence[Sequence[File]],
    config: TokenizerConfig,
    options: DataConfig,
    max_vocab_size: int = 32_768,
    read: Reader = read_documents,
) -> Tokenizer:
    """Trains a tokenizer.

    Args:
        sources: The files of each source. Each contributes to the sample by its weight.
        config: The tokenizer's settings.
        options: The reading options and the mixture weights.
        max_vocab_size: The upper bound of the default vocabulary size, which grows with the
            sample. It does not apply if `config.vocab_size` is set.
        read: The function that extracts the documents of a file.

    Returns:
        The trained tokenizer.
    """
    min_vocab_size = len(bpe.list_special_tokens(config)) + 256
    if config.kind == "byte":
        if config.vocab_size not in (None, min_vocab_size):
            log_warning(
                f"A byte tokenizer has {min_vocab_size} tokens, regardless of tokenizer.vocab_size."
            )
        return bpe.train_bpe([], min_vocab_size, config)

    weights = options.weights or [1.0]
    sample = []
    for files, weight in zip(sources, weights, strict=True):
        max_bytes = int(config.sample_bytes * weight / sum(weights))
        sample += sample_text(files, options, max_bytes, read=read)
    sample_bytes = sum(len(text.encode()) for text in sample)
    if not sample_bytes:
        raise UserError(f"{sources[0][0].name} holds no text. Check the path and data.text_field.")

    if config.kind != "bpe":
        log_info(f"Training a {config.kind} tokenizer on {sample_bytes:,} bytes.")
        default_size = _DEFAULT_CHAR_VOCAB_SIZE if config.kind == "char" else max_vocab_size
        return _train_word_level(sample, config.vocab_size or default_size, config)
    default_size = min(max_vocab_size, 2 ** round(math.log2(4 * math.sqrt(sample_bytes))))
    vocab_size = config.vocab_size or max(default_size, _MIN_DEFAULT_BPE_VOCAB_SIZE, min_vocab_size)
    log_info(f"Training a tokenizer of {vocab_size:,} tokens on {sample_bytes:,} bytes.")
    return bpe.train_bpe(sample, vocab_size, config)


def warn_if_short(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    """Warns if training produced fewer tokens than `config.vocab_size`."""
    if config.kind in ("bpe", "word") and tokenizer.vocab_size < (config.vocab_size or 0):
        log_warning(
            f"The text yields only {tokenizer.vocab_size:,} of the {config.vocab_size:,} "
            "tokens requested."
        )


def _train_word_level(sample: Sequence[str], vocab_size: int, config: TokenizerConfig) -> Tokenizer:
    """Makes a token of each of the most frequent characters or words. Others become `UNK`."""
    splitter = pre_tokenizers.Split(Regex(_SPLIT_PATTERNS[config.kind]), "isolated")
    counts: Counter[str] = Counter()
    for text in sample:
        if config.kind == "char":
            counts.update(text)
        else:
            counts.update(word for word, _ in splitter.pre_tokenize_str(text))
    special_tokens = bpe.list_special_tokens(config)
    min_frequency = config.min_frequency if config.kind == "word" else 1
    tokens = [
        token
        for token, count in counts.items()
        if count >= min_frequency and token not in special_tokens
    ]
    tokens.sort(key=lambda token: (-counts[token], token))
    tokens = [*special_tokens, *tokens][:vocab_size]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token=UNK))
    backend.add_special_tokens(special_tokens)
    backend.pre_tokenizer = splitter
    backend.decoder = decoders.Fuse()
    set_bos_token(backend, vocabulary[bpe.BOS])
    return Tokenizer(backend.to_str(), bpe.SPECIAL_TOKENS_MAP | {"unk_token": UNK})
