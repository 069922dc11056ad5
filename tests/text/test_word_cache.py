import itertools
import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, normalizers, pre_tokenizers

from jaxllm.text.tokenizer import word_cache

PARTS = [
    " ",
    "  ",
    "\n",
    "\r",
    "\t",
    "\x1c",
    "\x85",
    "\xa0",
    "\u3000",
    "a",
    "'s",
    "1",
    ".",
    "学",
    "\u0301",
]
BYTE_MAPPER = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


def build_split_pre_tokenizer(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTE_MAPPER])


def build_encoders(pre_tokenizer, added_tokens=()):
    """Returns the reference and the cached encoder of a tokenizer that merges any two parts."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = BYTE_MAPPER
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=BYTE_MAPPER.alphabet(), show_progress=False
    )
    backend.train_from_iterator(map("".join, itertools.product(PARTS, repeat=2)), trainer)
    backend.pre_tokenizer = pre_tokenizer
    backend.add_tokens(list(added_tokens))

    def encode(texts):
        return [encoding.ids for encoding in backend.encode_batch(texts)]

    return encode, word_cache.add_word_cache(encode, json.loads(backend.to_str()))


@pytest.fixture(autouse=True)
def single_thread_and_small_cache(monkeypatch):
    monkeypatch.setattr(word_cache, "count_encoder_threads", lambda: 1)
    monkeypatch.setattr(word_cache, "_MAX_CACHE_BYTES", 2000)


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        *(build_split_pre_tokenizer(split["Regex"]) for split in word_cache._SUPPORTED_SPLITS),
        GPT2,
        pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2]),
    ],
    ids=["qwen2", "llama3", "gpt2", "smollm2"],
)
def test_the_cache_does_not_change_ids(pre_tokenizer):
    reference, cached = build_encoders(pre_tokenizer, added_tokens=["a."])
    assert cached is not reference
    all_triples = ["".join(parts) for parts in itertools.product(PARTS, repeat=3)]
    assert cached(all_triples) == reference(all_triples)

    @given(st.lists(st.lists(st.sampled_from(PARTS), max_size=40).map("".join), max_size=8))
    def check_random_texts(texts):
        assert cached(texts) == reference(texts)

    check_random_texts()


@pytest.mark.parametrize(
    ("pre_tokenizer", "added_tokens"),
    [
        (BYTE_MAPPER, []),
        (pre_tokenizers.ByteLevel(), []),
        (build_split_pre_tokenizer(r"\S+ ?"), []),
        (GPT2, ["a a"]),
    ],
)
def test_a_tokenizer_whose_tokens_may_span_words_is_not_cached(pre_tokenizer, added_tokens):
    reference, cached = build_encoders(pre_tokenizer, added_tokens)
    assert cached is reference
