"""Trains a byte-level BPE tokenizer."""

from collections.abc import Sequence

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from jaxllm.config import TokenizerConfig
from jaxllm.errors import UserError
from jaxllm.text.tokenizer.tokenizer import UNK, Tokenizer, set_bos_token
from jaxllm.text.tokenizer.word_cache import QWEN2_PATTERN

PATTERN = QWEN2_PATTERN  # the pre-tokenizer of every BPE tokenizer that jaxllm trains
BOS = "<|startoftext|>"
EOS = "<|endoftext|>"
PAD = "<|pad|>"
SPECIAL_TOKENS_MAP = {"bos_token": BOS, "eos_token": EOS, "pad_token": PAD}
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")

# Training time is quadratic in the word length, and text without spaces has very long words.
_WORD_LENGTH_LIMIT = Regex(r"[\s\S]{1,32}")


def list_special_tokens(config: TokenizerConfig) -> list[str]:
    """Lists the special tokens of a new tokenizer.

    Returns:
        The tokens, in order of id.

    Raises:
        UserError: If a token could occur in ordinary text, or `config.vocab_size` is too small.
    """
    is_word_level = config.kind in ("char", "word")
    tokens = [EOS, BOS, PAD, *CHAT_TOKENS]
    if is_word_level:
        tokens.append(UNK)
    tokens = list(dict.fromkeys([*tokens, *config.special_tokens]))
    for token in config.special_tokens:
        if len(_build_word_splitter().pre_tokenize_str(token)) == 1:
            raise UserError(
                f"The special token {token!r} could be a token of ordinary text too. "
                "In tokenizer.special_tokens, give it a name in brackets, such as <|user|>."
            )
    min_vocab_size = len(tokens) + (1 if is_word_level else 256)
    if config.vocab_size and config.vocab_size < min_vocab_size:
        ordinary_tokens = f"a {config.kind}" if is_word_level else "256 bytes"
        raise UserError(
            f"tokenizer.vocab_size={config.vocab_size} is too small for {ordinary_tokens} and "
            f"{len(tokens)} special tokens. Set it to {min_vocab_size} or more."
        )
    return tokens


def train_bpe(sample: Sequence[str], vocab_size: int, config: TokenizerConfig) -> Tokenizer:
    """Trains a byte-level BPE tokenizer.

    Args:
        sample: The training texts.
        vocab_size: The target size. The result is smaller if too few pairs occur at least
            `config.min_frequency` times.
        config: Gives the special tokens and `min_frequency`.
    """
    word_splitter = _build_word_splitter()
    length_limiter = pre_tokenizers.Split(_WORD_LENGTH_LIMIT, "isolated")
    byte_mapper = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence([word_splitter, length_limiter, byte_mapper])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=config.min_frequency,
        special_tokens=list_special_tokens(config),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence([word_splitter, byte_mapper])
    backend.decoder = decoders.ByteLevel()
    set_bos_token(backend, backend.token_to_id(BOS))
    return Tokenizer(backend.to_str(), SPECIAL_TOKENS_MAP)


def _build_word_splitter() -> pre_tokenizers.Split:
    return pre_tokenizers.Split(Regex(PATTERN), "isolated")
