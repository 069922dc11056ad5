"""The order of large sources, and the cost of reading them from a bucket."""

import random
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from jaxllm import Trainer, storage
from jaxllm.data.batching import windows
from jaxllm.data.batching.windows import Window, WindowedDataset
from jaxllm.runs import migration
from jaxllm.tasks import get_objective
from jaxllm.train.setup.run_setup import resolve_run
from tests.data.support import prepare_train_store
from tests.support import make_documents, make_tiny_config, write_jsonl


class IndexDataset:
    """Each sequence is its own index."""

    is_remote = False

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def take(self, indices, buffers):
        return indices


@given(
    st.integers(1, 5), st.integers(1, 4), st.integers(1, 6), st.integers(0, 300), st.integers(0, 9)
)
def test_epoch_has_each_sequence_once(lane_count, ranges_per_lane, range_length, extra_count, seed):
    size = lane_count * ranges_per_lane * range_length + extra_count
    window = Window(lane_count, ranges_per_lane, range_length)
    dataset = WindowedDataset(IndexDataset(size), window, seed)
    epochs = dataset.take(np.arange(2 * size)).reshape(2, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 50 or (epochs[0] != epochs[1]).any()


def test_window_samples_the_source_uniformly_in_a_fixed_order():
    dataset = WindowedDataset(IndexDataset(10**9), Window(8, 5, 64), 0, 0)
    window_size = 8 * 5 * 64
    indices = dataset.take(np.arange(window_size) + 7 * window_size)
    assert np.bincount(indices // 10**8).tolist() == [256] * 10
    assert indices[:3].tolist() == [471790164, 784055884, 877960612]


@pytest.fixture
def windowed_settings(tmp_path, monkeypatch):
    """The data path and the settings of a run whose source is read in windows."""
    monkeypatch.setattr(windows, "MIN_WINDOWED_TOKENS", 1000)
    monkeypatch.setattr(windows, "MAX_RANGE_TOKENS", 1024)
    return (
        write_jsonl(tmp_path / "a.jsonl", make_documents(1500)),
        "tokenizer.kind=byte",
        "tokenizer.vocab_size=null",
        "data.seq_len=16",
        "train.batch_size=8",
    )


def resolve_batches(*settings, checkpoint=None):
    return resolve_run(make_tiny_config(*settings), checkpoint, get_objective).train


def make_fake_checkpoint(run):
    progress = run.get_progress({"step": 2, "tokens": 256, "skipped_steps": 0})
    return SimpleNamespace(
        step=2, progress=progress, config=run.config, tokenizer=run.corpus.tokenizer
    )


@pytest.mark.parametrize("is_mixture", [False, True])
def test_flaky_bucket_gives_the_same_batches_as_a_disk_in_few_requests(
    windowed_settings, tmp_path, monkeypatch, is_mixture
):
    settings = list(windowed_settings)
    if is_mixture:
        second_path = write_jsonl(tmp_path / "b.jsonl", make_documents(1000, 1))
        sources = f"[{{path: {settings[0]}, weight: 2}}, {{path: {second_path}, weight: 1}}]"
        settings += [f"data.train={sources}", "train.steps=9"]
    disk_batches = resolve_batches(*settings)
    assert all(disk_batches.start_offset.windows)
    cache_setting = f"data.cache=memory://{uuid.uuid4().hex}"
    hosts = [
        (resolve_batches(*settings, cache_setting), range(start, start + 4)) for start in (0, 4)
    ]
    served_paths = []
    cat_file = MemoryFileSystem.cat_file
    rng = random.Random(0)

    def read_unreliably(self, path, start=None, end=None, **options):
        sample = rng.random()
        if sample < 0.1:
            raise OSError("503 Slow Down")
        content = cat_file(self, path, start, end)
        if sample < 0.2:
            return content[:-1]
        served_paths.append(path)
        return content

    monkeypatch.setattr(MemoryFileSystem, "cat_file", read_unreliably)
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", [0] * 9)
    last_step = disk_batches.steps_per_epoch
    for step in [*range(1, 201), *range(last_step - 20, last_step + 3)]:
        shards = [batches.get_batch(step, local_indices) for batches, local_indices in hosts]
        for name, expected in disk_batches.get_batch(step).items():
            actual = np.concatenate([shard[name] for shard in shards])
            np.testing.assert_array_equal(actual, expected)
        if step == 200:
            assert len(served_paths) < 200 * 8 / 4
        assert not any(path.endswith(".opens") for path in served_paths)


def test_document_starts_in_a_bucket_are_correct_with_a_wrong_eos_id(corpus):
    store = prepare_train_store(corpus, f"data.cache=memory://{uuid.uuid4().hex}")
    wrong_eos_id = int(store.read_tokens(7, 8)[0])
    np.testing.assert_equal(store.read([(5, 900)], wrong_eos_id), store.read([(5, 900)]))


def test_resumed_run_keeps_its_original_order(windowed_settings, monkeypatch):
    windowed_run = Trainer(make_tiny_config(*windowed_settings)).setup
    monkeypatch.setattr(windows, "MIN_WINDOWED_TOKENS", 1 << 30)
    unwindowed_run = Trainer(make_tiny_config(*windowed_settings)).setup
    windowed_batch = windowed_run.train.get_batch(3)
    unwindowed_batch = unwindowed_run.train.get_batch(3)
    assert (windowed_batch["tokens"] != unwindowed_batch["tokens"]).any()
    resumed = resolve_batches(*windowed_settings, checkpoint=make_fake_checkpoint(windowed_run))
    np.testing.assert_equal(resumed.get_batch(3), windowed_batch)

    monkeypatch.setattr(windows, "MIN_WINDOWED_TOKENS", 1000)
    legacy_checkpoint = make_fake_checkpoint(unwindowed_run)
    del legacy_checkpoint.progress["origin"]["windows"]
    del legacy_checkpoint.progress["sources"][0]["window"]
    legacy_checkpoint.progress = migration.migrate_progress(legacy_checkpoint.progress)
    resumed = resolve_batches(*windowed_settings, checkpoint=legacy_checkpoint)
    np.testing.assert_equal(resumed.get_batch(3), unwindowed_batch)
