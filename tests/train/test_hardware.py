"""How the planner chooses the micro-batch size and the remat policy for a memory limit."""

import numpy as np
import pytest

from jaxllm import Trainer, UserError
from jaxllm.parallel.accelerators import GIB
from tests.chats import write_records
from tests.support import make_documents, make_tiny_config, read_metrics


def plan_step(corpus, *settings):
    """Returns the planner's `Step`, and its peak memory in GiB."""
    sizes = ["data.seq_len=128", "train.batch_size=8", "model.num_layers=4"]
    trainer = Trainer(make_tiny_config(corpus, *sizes, *settings))
    engine = trainer.engine
    batch = engine.load_batch(trainer.setup.train, 1)
    return engine.step, engine.measure_peak_bytes(batch) / GIB


def test_the_planner_selects_the_fastest_candidate_that_fits(corpus):
    step, unconstrained_gib = plan_step(corpus, "train.memory_gib=1")
    assert step.micro_batch_size == 8
    assert step.spec.execution.remat == "none"

    limit_gib = 0.8 * unconstrained_gib
    step, peak_gib = plan_step(corpus, f"train.memory_gib={limit_gib}")
    assert step.micro_batch_size == 8
    assert step.spec.execution.remat == "projections"
    assert peak_gib <= limit_gib

    limit_gib = 0.4 * unconstrained_gib
    step, peak_gib = plan_step(corpus, f"train.memory_gib={limit_gib}", "train.remat=none")
    assert step.micro_batch_size < 8
    assert step.spec.execution.remat == "none"
    assert peak_gib <= limit_gib


def test_a_cpu_uses_remat_when_activations_would_take_gigabytes(corpus):
    def plan_remat(*settings):
        trainer = Trainer(make_tiny_config(corpus, "model.num_layers=8", *settings))
        return trainer.engine.step.spec.execution.remat

    assert plan_remat() == "none"
    assert plan_remat("model.intermediate_size=10000", "data.seq_len=512") != "none"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.intermediate_size=1000000000"], "optimizer state take.*smaller model"),
        (["train.memory_gib=0.0001"], "optimizer state take.*mesh.fsdp"),
        (
            ["train.memory_gib=0.002", "train.micro_batch_size=8"],
            "8 x 128.*needs.*train.micro_batch_size=auto",
        ),
    ],
)
def test_a_memory_error_names_the_cause_and_the_setting_to_change(corpus, settings, message):
    with pytest.raises(UserError, match=message):
        plan_step(corpus, *settings)


@pytest.mark.slow
def test_short_sequences_get_a_larger_micro_batch_with_the_same_metrics(tmp_path):
    texts = make_documents(32, words=(1, 3)) + make_documents(16, words=(150, 160))
    records = [{"text": text, "label": index % 3} for index, text in enumerate(texts)]
    data_path = write_records(tmp_path / "labelled.jsonl", records)

    def train(name, micro_batch_size):
        """Returns the steps' micro-batch sizes by ascending sequence length, and their metrics."""
        settings = [
            "objective=classify",
            "data={seq_len: null, eval_fraction: 0}",
            "train={batch_size: 16, steps: 3}",
            f"train.micro_batch_size={micro_batch_size}",
        ]
        trainer = Trainer(make_tiny_config(data_path, *settings, out=tmp_path / name))
        trainer.train()
        batches = [trainer.engine.load_batch(trainer.setup.train, step) for step in (1, 2, 3)]
        batches.sort(key=lambda batch: batch.arrays["tokens"].shape[1])
        metrics = [
            (record["loss"], record["grad_norm"]) for record in read_metrics(tmp_path / name)
        ]
        return [batch.micro_batch_size for batch in batches], metrics

    auto_sizes, auto_metrics = train("auto", "auto")
    assert auto_sizes[0] == 16
    assert auto_sizes[-1] < 16
    fixed_sizes, fixed_metrics = train("fixed", 2)
    assert fixed_sizes == [2, 2, 2]
    np.testing.assert_allclose(auto_metrics, fixed_metrics, rtol=1e-4)
