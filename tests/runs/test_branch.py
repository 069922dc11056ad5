"""Runs that start from `resume_from` or `init`."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm import Config, Trainer, UserError
from jaxllm.data.batching.batches import Batches, DataOffset
from tests.support import make_documents, make_tiny_config, read_metrics, write_jsonl


def make_branch(parent, output_directory, *settings):
    return Trainer(Config.load(None, f"resume_from={parent}", f"out={output_directory}", *settings))


@pytest.mark.slow
def test_a_run_extended_from_before_its_decay_equals_the_longer_run(corpus, tmp_path):
    settings = (
        "optimizer={schedule: wsd, warmup: 2, decay: 3}",
        "checkpoint={every: 2, keep: 1}",
        "train.eval_every=99",
    )
    short = Trainer(make_tiny_config(corpus, *settings, "train.steps=10", out=tmp_path / "short"))
    short.train()
    assert short.run.list_steps() == [7, 10]
    Trainer(make_tiny_config(corpus, *settings, "train.steps=24", out=tmp_path / "long")).train()
    expected = read_metrics(tmp_path / "long")[7:]
    make_branch(tmp_path / "short/checkpoints/7", tmp_path / "extended", "train.steps=24").train()
    assert read_metrics(tmp_path / "extended") == expected

    for setting, message in [
        ("train.steps=9", "has done 10 steps"),
        ("model.num_layers=3", "num_layers was 2"),
    ]:
        with pytest.raises(UserError, match=message):
            make_branch(tmp_path / "short", tmp_path / "rejected", setting).train()

    # A branch resumes without its parent.
    for directory in ("short", "extended/hf", "extended/checkpoints/24"):
        shutil.rmtree(tmp_path / directory)
    make_branch(tmp_path / "short/checkpoints/7", tmp_path / "extended", "train.steps=24").train()
    assert read_metrics(tmp_path / "extended") == expected


def test_init_starts_from_the_models_weights_and_resumes_without_the_model(corpus, tmp_path):
    validation_path = write_jsonl(tmp_path / "validation.jsonl", make_documents(5, seed=2))
    base_settings = (f"data.eval={validation_path}", "train.steps=3", "optimizer.lr=0.01")
    base_record = Trainer(make_tiny_config(corpus, *base_settings, out=tmp_path / "base")).train()
    settings = (
        f"data={{train: {corpus}, seq_len: 32}}",
        f"data.eval={validation_path}",
        "train={steps: 2, batch_size: 4}",
        "checkpoint.every=1",
    )
    config = Config.load(None, *settings, init=tmp_path / "base/hf", out=tmp_path / "tuned")
    initial_loss = Trainer(config).evaluate()["eval_loss"]
    assert initial_loss == pytest.approx(base_record["eval_loss"], rel=1e-6)

    expected = Trainer(config).train()["eval_loss"]
    for directory in ("base", "tuned/hf", "tuned/checkpoints/2"):
        shutil.rmtree(tmp_path / directory)
    assert Trainer(config).train()["eval_loss"] == expected


def list_sequences(trainer, steps):
    return [sequence.tobytes() for step in steps for sequence in trainer.batch(step)["targets"]]


def test_a_new_mixture_or_seq_len_continues_from_each_sources_offset(corpus, tmp_path, capsys):
    parent = Trainer(make_tiny_config(corpus, "train.steps=3", out=tmp_path / "parent"))
    parent.train()
    parent_order = list_sequences(parent, range(1, 10))
    new_path = write_jsonl(tmp_path / "new.jsonl", make_documents(200, seed=1))
    mixture = f"data.train=[{{path: {new_path}, weight: 1}}, {{path: {corpus}, weight: 1}}]"
    mixed = make_branch(
        parent.run.path, tmp_path / "mixed", mixture, "train={steps: 6, batch_size: 8}"
    )
    sequences = list_sequences(mixed, [4, 5, 6])
    assert [sequence for sequence in sequences if sequence in parent_order] == parent_order[12:24]
    np.testing.assert_array_equal(mixed.setup.validation_spans[1], parent.setup.validation_spans[0])

    settings = ("data.seq_len=64", "model.rope_theta=5e4", "train.steps=6")
    longer = make_branch(parent.run.path, tmp_path / "longer", *settings)
    assert longer.batch(4)["tokens"].shape == (4, 64)
    expected_epochs = parent.setup.train.count_epochs(3)
    assert longer.setup.train.count_epochs(3) == pytest.approx(expected_epochs, abs=0.03)
    assert "is cut into other rows" in capsys.readouterr().err


class IndexDataset:
    """Each sequence is its 1-based index, so that 0 is padding."""

    def __init__(self, sequence_count):
        self.token_count = sequence_count

    def __len__(self):
        return self.token_count

    def take(self, indices):
        return {"index": indices + 1}


def read_indices(batches, first_step, last_step):
    steps = range(first_step, last_step + 1)
    return [index for step in steps for index in batches.get_batch(step)["index"] if index]


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9), st.integers(0, 30))
def test_a_new_batch_size_neither_repeats_nor_skips_a_sequence(
    sequence_count, old_batch_size, new_batch_size, branch_step
):
    old = Batches([IndexDataset(sequence_count)], old_batch_size, shuffle=True)
    offset = DataOffset(branch_step, 0, [0], old.get_sample_offsets(branch_step))
    new = Batches(old.sources, new_batch_size, shuffle=True, offset=offset)
    epochs = int(old.count_epochs(branch_step)[0]) + 2
    actual = read_indices(old, 1, branch_step)
    actual += read_indices(new, branch_step + 1, new.count_steps_for_epochs(epochs))
    assert actual == read_indices(old, 1, old.count_steps_for_epochs(epochs))


def test_a_branch_neither_validates_on_trained_text_nor_repeats_the_warmup(corpus, tmp_path):
    settings = (
        "train.steps=10",
        "optimizer={schedule: constant, warmup: 0.2}",
        "checkpoint.keep_every=100",
    )
    parent = tmp_path / "parent"
    Trainer(make_tiny_config(corpus, *settings, out=parent)).train()
    extra_path = write_jsonl(tmp_path / "extra.jsonl", make_documents(30, seed=1))
    extended_data = f"data.train=[{corpus}, {extra_path}]"
    with pytest.raises(UserError, match=r"corpus\.jsonl was trained on before"):
        make_branch(parent, tmp_path / "a", "train.steps=20", extended_data).train()

    branch = make_branch(parent, tmp_path / "b", "train.steps=1000", "checkpoint.keep_every=null")
    assert branch.setup.config.optimizer.warmup == 2
    assert branch.setup.config.checkpoint.keep_every is None
    with pytest.raises(UserError, match="init was None"):
        Trainer(make_tiny_config(corpus, *settings, "init=other", out=parent)).train()
