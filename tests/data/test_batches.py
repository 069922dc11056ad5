import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm import UserError
from jaxllm.data.batching.batches import Batches
from jaxllm.data.batching.shuffle import permute
from jaxllm.data.layouts.stream import StreamDataset
from jaxllm.data.prepare import shard_writer
from jaxllm.data.prepare.holdout import choose_validation_spans, get_remaining_spans
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from tests.data.support import build_text_store, encode_documents, read_stored_documents
from tests.support import get_small_tokenizer, make_documents, write_jsonl


class RangeDataset:
    """Each sequence is its own index plus `start`."""

    def __init__(self, size, start=1):
        self.size = size
        self.start = start
        self.token_count = 10 * size

    def __len__(self):
        return self.size

    def take(self, indices):
        return {"tokens": indices + self.start}


def read_all_sequences(store, seq_len, stride=None, tokenizer=None, spans=None):
    if spans is None:
        spans = np.array([[0, len(store)]])
    tokenizer = tokenizer or get_small_tokenizer()
    dataset = StreamDataset(store, spans, tokenizer, seq_len, stride or seq_len)
    batch = dataset.take(np.arange(len(dataset)))
    assert dataset.token_count == np.count_nonzero(batch["segments"])
    return batch


def read_steps(batches, steps):
    return np.concatenate([batches.get_batch(step)["tokens"] for step in steps])


def test_stream_sequences_match_a_worked_example(tmp_path):
    tokenizer = get_small_tokenizer()
    store = build_text_store(write_jsonl(tmp_path / "a.jsonl", ["12", "3456"]))
    a, b, c, d, e, f = tokenizer.encode("123456")
    bos = tokenizer.bos_id
    eos = tokenizer.eos_id
    assert {name: array.tolist() for name, array in read_all_sequences(store, 5).items()} == {
        "tokens": [[bos, a, b, bos, c], [d, e, f, 0, 0]],
        "targets": [[a, b, eos, c, d], [e, f, eos, 0, 0]],
        "weights": [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]],
        "segments": [[1, 1, 1, 2, 2], [1, 1, 1, 0, 0]],
        "positions": [[0, 1, 2, 0, 1], [0, 1, 2, 0, 0]],
    }
    batch = read_all_sequences(store, 4, stride=2)
    assert batch["targets"].tolist() == [[a, b, eos, c], [eos, c, d, e], [d, e, f, eos]]

    spec_without_bos = json.dumps(json.loads(tokenizer.spec) | {"post_processor": None})
    batch = read_all_sequences(store, 8, tokenizer=Tokenizer(spec_without_bos, tokenizer.settings))
    assert batch["tokens"].tolist() == [[eos, a, b, eos, c, d, e, f]]
    assert batch["weights"].tolist() == [[0, 1, 1, 0, 1, 1, 1, 1]]
    assert batch["segments"].tolist() == [[1, 2, 2, 2, 3, 3, 3, 3]]


@pytest.mark.parametrize("seq_len", [2, 7, 64, 5000])
def test_every_token_is_a_target_exactly_once_across_splits(tmp_path, monkeypatch, seq_len):
    monkeypatch.setattr(shard_writer, "SHARD_TOKENS", 100)
    texts = make_documents(40)
    store = build_text_store(write_jsonl(tmp_path / "a.jsonl", texts))
    [validation_spans] = choose_validation_spans([store], 0.2)
    documents = []
    for spans in (validation_spans, get_remaining_spans(store, validation_spans)):
        batch = read_all_sequences(store, seq_len, spans=spans)
        targets = batch["targets"][batch["weights"] > 0]
        document_starts = np.flatnonzero(targets == 0)[:-1] + 1
        documents += [document.tolist() for document in np.split(targets, document_starts)]
        continues_segment = batch["positions"][:, 1:] > 0
        assert (batch["tokens"][:, 1:] == batch["targets"][:, :-1])[continues_segment].all()
    assert sorted(documents) == sorted(encode_documents(texts))


def test_duplicates_are_in_one_split_across_sources(tmp_path):
    texts = make_documents(200)
    stores = [
        build_text_store(write_jsonl(tmp_path / f"{index}.jsonl", source_texts))
        for index, source_texts in enumerate([texts * 2, texts[::-1]])
    ]
    train_documents = set()
    validation_documents = set()
    for store, spans in zip(stores, choose_validation_spans(stores, 0.1), strict=True):
        starts = store.read_document_starts(0, len(store))
        for start, document in zip(starts, read_stored_documents(store), strict=True):
            if ((spans[:, 0] <= start) & (start < spans[:, 1])).any():
                validation_documents.add(tuple(document))
            else:
                train_documents.add(tuple(document))
    assert 10 < len(validation_documents) < 30
    assert not validation_documents & train_documents


@pytest.mark.parametrize("fraction", [0.01, 0.1, 0.5])
def test_single_document_is_split_near_the_fraction(tmp_path, fraction):
    (tmp_path / "a.txt").write_text(" ".join(make_documents(1000)), encoding="utf-8")
    store = build_text_store(tmp_path / "a.txt")
    [spans] = choose_validation_spans([store], fraction)
    assert 0.6 * fraction < np.diff(spans).sum() / len(store) <= fraction + 1e-4


def test_id_outside_the_vocabulary_is_rejected_on_the_host(corpus, monkeypatch):
    max_token_id = int(build_text_store(corpus).read_tokens(0, 100).max())
    monkeypatch.setattr(get_small_tokenizer(), "vocab_size", max_token_id)
    with pytest.raises(UserError, match="not in the vocabulary"):
        read_all_sequences(build_text_store(corpus), 16)


@given(st.sampled_from([1, 2, 3, 7, 255, 256, 257, 1009, 4097, 65537]), st.integers(0, 2**32 - 1))
def test_permute_is_a_bijection(size, seed):
    assert np.array_equal(np.sort(permute(np.arange(size), size, seed)), np.arange(size))


def test_permute_distributes_adjacent_indices_uniformly():
    deciles = [permute(np.arange(100), 10**5, seed) // 10**4 for seed in range(300)]
    counts = np.array([np.bincount(sample, minlength=10) for sample in deciles])
    binomial_variance = 100 * 0.1 * 0.9
    assert counts.var() == pytest.approx(binomial_variance, rel=0.1)
    assert len(set(permute(np.arange(2**33 - 50, 2**33), 2**33, 0).tolist())) == 50


@given(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.integers(1, 9))
def test_epoch_has_each_sequence_once_and_hosts_partition_the_batch(sizes, batch_size):
    sources = [RangeDataset(size, 1 + sum(sizes[:index])) for index, size in enumerate(sizes)]
    batches = Batches(sources, batch_size, shuffle=True)
    step_count = batches.steps_per_epoch
    for first_step in (1, step_count + 1):
        sequences = read_steps(batches, range(first_step, first_step + step_count))
        assert sorted(sequences[sequences > 0]) == list(range(1, sum(sizes) + 1))
    local_batches = [batches.get_batch(2, range(start, start + 5))["tokens"] for start in (0, 5)]
    padding = [0] * (10 - batch_size)
    assert np.concatenate(local_batches).tolist() == [*batches.get_batch(2)["tokens"], *padding]
    assert batches.count_epochs(2 * step_count) == [2] * len(sizes)
    assert batches.count_steps_for_tokens(2 * batches.token_count) == 2 * step_count


def test_order_depends_on_the_seed_and_the_epoch():
    orders = {tuple(range(1, 51))}
    for seed in (0, 1):
        batches = Batches([RangeDataset(50)], 50, seed, shuffle=True)
        orders |= {tuple(batches.get_batch(step)["tokens"]) for step in (1, 2)}
    assert len(orders) == 5


def test_drop_last_produces_no_padding():
    batches = Batches([RangeDataset(10)], 4, drop_last=True)
    assert batches.get_batch(2)["tokens"].tolist() == [5, 6, 7, 8]
    assert batches.get_batch(3)["tokens"].tolist() == [1, 2, 3, 4]


@given(st.lists(st.floats(0.05, 10), min_size=1, max_size=4), st.integers(1, 9))
def test_mixture_follows_its_weights_and_exhausts_a_source_before_repeating(weights, batch_size):
    sources = [RangeDataset(7, 100 * index + 1) for index in range(len(weights))]
    batches = Batches(sources, batch_size, shuffle=True, weights=weights)
    sequences = read_steps(batches, range(1, 31))
    for index, weight in enumerate(weights):
        samples = sequences[sequences // 100 == index]
        expected_count = len(sequences) * weight / sum(weights)
        assert abs(len(samples) - expected_count) <= len(weights) / 2
        assert batches.count_epochs(30)[index] == len(samples) / 7
        epoch_count = len(samples) // 7
        assert set(Counter(samples[: epoch_count * 7].tolist()).values()) <= {epoch_count}
    assert batches.get_batch(10**12)["tokens"].all()
