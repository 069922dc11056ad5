import json
from collections import Counter

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jaxllm import UserError
from jaxllm.config import DataConfig, TokenizerConfig
from jaxllm.text.files.listing import find_files
from jaxllm.text.records.text_sample import sample_text
from jaxllm.text.tokenizer import tokenizer as tokenizer_module
from jaxllm.text.tokenizer.bpe import CHAT_TOKENS, EOS, train_bpe
from jaxllm.text.tokenizer.pretrained import load_tokenizer
from tests.support import HARD_TEXTS, get_small_tokenizer, make_documents, write_jsonl


def write_input_file(backend, tmp_path):
    backend.save(str(tmp_path / "tokenizer.json"))
    return str(tmp_path / "tokenizer.json")


def make_sentencepiece_tokenizer():
    """Returns Llama 2's pipeline: no pre-tokenizer, a prefix space, and byte fallback."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.train_from_iterator(
        make_documents(50), trainers.BpeTrainer(vocab_size=90, special_tokens=["<s>", "</s>"])
    )
    spec = json.loads(backend.to_str())
    spec["model"]["vocab"] |= {f"<0x{byte:02X}>": 90 + byte for byte in range(256)}
    spec["model"]["byte_fallback"] = True
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return backend


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_round_trips_and_its_bytes_are_counted(text):
    tokenizer = get_small_tokenizer()
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    inputs = np.array([tokenizer.bos_id, *ids])
    targets = np.array([*ids, tokenizer.eos_id])
    assert tokenizer.count_bytes(inputs, targets) == len(text.encode())


def test_a_special_token_in_text_is_encoded_as_ordinary_text():
    tokenizer = get_small_tokenizer()
    special_ids = {tokenizer.get_token_id(token) for token in (EOS, *CHAT_TOKENS)}
    assert None not in special_ids
    assert not special_ids & set(tokenizer.encode(f"a {EOS} b {CHAT_TOKENS[0]}"))


def test_training_is_deterministic_and_follows_its_config():
    config = TokenizerConfig(special_tokens=["<tool>"], min_frequency=3)
    first, second = (train_bpe([*make_documents(30), "zq zq"], 5000, config) for _ in range(2))
    assert first.spec == second.spec
    assert first.get_token_id("<tool>") == 5
    assert len(first.encode("zq")) == 2
    assert len(first.encode(" 天下")) == 1
    with pytest.raises(UserError, match="261 or more"):
        train_bpe(["text"], 100, TokenizerConfig(vocab_size=100))


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
@pytest.mark.parametrize("space", [" ", "", "  \n"])
def test_splitting_a_document_does_not_change_its_ids(tmp_path, monkeypatch, kind, space):
    if kind == "bpe":
        tokenizer = get_small_tokenizer()
    else:
        tokenizer = load_tokenizer(write_input_file(make_sentencepiece_tokenizer(), tmp_path))
    monkeypatch.setattr(tokenizer_module, "PIECE_LENGTH", 200)
    text = " ".join(make_documents(40, seed=1) + HARD_TEXTS).replace(" ", space)
    pieces = list(tokenizer.split(text[start : start + 333] for start in range(0, len(text), 333)))
    assert len(pieces) > 10
    actual = [token for ids in tokenizer.encode_pieces(pieces) for token in ids]
    assert actual == [*tokenizer.encode(text), tokenizer.eos_id]


def test_a_pretrained_tokenizer_keeps_its_bos_and_counts_bytes(tmp_path):
    tokenizer = load_tokenizer(write_input_file(make_sentencepiece_tokenizer(), tmp_path))
    assert (tokenizer.bos_id, tokenizer.eos_id) == (0, 1)
    ids = tokenizer.encode(HARD_TEXTS[1])
    actual = tokenizer.count_bytes(np.array([0, *ids]), np.array([*ids, 1]))
    assert actual == len(HARD_TEXTS[1].encode())


def test_a_tokenizer_without_decoder_or_all_bytes_is_repaired_and_keeps_its_ids(tmp_path):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.train_from_iterator(make_documents(20), trainers.BpeTrainer(vocab_size=80))
    backend.add_special_tokens(["</s>"])
    backend.enable_truncation(4)
    tokenizer = load_tokenizer(write_input_file(backend, tmp_path))
    assert [tokenizer.decode(tokenizer.encode(text)) for text in HARD_TEXTS] == HARD_TEXTS
    assert all(
        tokenizer.get_token_id(token) == index for token, index in backend.get_vocab().items()
    )
    assert (tokenizer.bos_id, tokenizer.eos_id) == (None, backend.token_to_id("</s>"))


def test_a_lossy_tokenizer_is_rejected(tmp_path):
    backend = tokenizers.Tokenizer(models.WordPiece())
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.train_from_iterator(
        make_documents(20), trainers.WordPieceTrainer(special_tokens=["[UNK]"])
    )
    with pytest.raises(UserError, match="loses text"):
        load_tokenizer(write_input_file(backend, tmp_path))


def test_the_sample_is_bounded_and_covers_both_halves_of_every_file(tmp_path):
    for name in "abc":
        texts = [f"{name}{index // 500} {index} " + "x" * 90 for index in range(1000)]
        write_jsonl(tmp_path / f"{name}.jsonl", texts)
    sample = sample_text(find_files([str(tmp_path)], Counter()), DataConfig(), 30_000)
    assert 29_000 < sum(map(len, sample)) <= 30_000
    counts_by_file_half = Counter(text[:2] for text in sample)
    assert len(counts_by_file_half) == 6
    assert min(counts_by_file_half.values()) > 25


@pytest.mark.slow
def test_gpt2_gives_its_published_ids():
    tokenizer = load_tokenizer("openai-community/gpt2")
    assert tokenizer.encode("Hello world") == [15496, 995]
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.bos_id) == (50257, 50256, None)
