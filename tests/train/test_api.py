"""The features of `Trainer` that correspond to those of transformers' `Trainer`."""

import datetime
from pathlib import Path

import datasets
import jax
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import load_file

from jaxllm import Config, EarlyStopping, Trainer, UserError, export
from jaxllm.data.prepare.in_memory import to_paths
from jaxllm.train.callbacks import Event
from tests.chats import (
    CALL,
    WEATHER,
    make_assistant_message,
    make_chats,
    make_user_message,
    write_records,
)
from tests.hub.support import make_hf_model
from tests.support import read_metrics
from tests.train.test_align import Killed, kill_at

RECORDS = make_chats(4, words=(1, 3))


@pytest.fixture
def base_model(tmp_path):
    return make_hf_model(tmp_path / "base")


def make_sft_config(directory, *settings):
    return Config.load(
        None,
        "objective=sft",
        "data={layout: padded, eval_fraction: 0}",
        "train={batch_size: 4, log_every: 1}",
        *settings,
        init=directory / "base",
        out=directory / "run",
    )


def test_a_path_a_list_a_table_and_a_dataset_give_the_same_batches(tmp_path, base_model):
    clock_tool = {
        "type": "function",
        "function": {"name": "now", "parameters": {"properties": {"zone": {"type": "string"}}}},
    }
    records = [
        {
            "messages": [make_user_message("a"), make_assistant_message("", tool_calls=[CALL])],
            "tools": [WEATHER],
        },
        {"messages": [make_user_message("b"), make_assistant_message("c")], "tools": [clock_tool]},
    ]
    unused_fields = {"when": datetime.date(2020, 1, 1), "n": np.float32(1)}
    extended_records = [record | unused_fields for record in records]
    dataset = datasets.Dataset.from_list(extended_records)

    def read_first_batch(data):
        return Trainer(make_sft_config(tmp_path, "data.seq_len=1024"), data).batch(1)["tokens"]

    expected = read_first_batch(write_records(tmp_path / "a.jsonl", records))
    for data in (extended_records, iter(records), dataset.with_format("numpy")):
        np.testing.assert_array_equal(read_first_batch(data), expected)

    table = datasets.Dataset.from_dict({"prompt": ["a"], "completion": ["b"]})
    table_paths = to_paths(table)
    assert to_paths(table.to_pandas()) == table_paths
    assert to_paths([{"prompt": "a", "completion": "c"}]) != table_paths
    assert to_paths([Path("a"), "b"]) == ["a", "b"]
    with pytest.raises(UserError, match="one split"):
        to_paths(datasets.DatasetDict(train=table))


def test_a_step_with_a_custom_loss_and_optimizer_matches_pytorch(tmp_path, base_model):
    def compute_loss(model, batch, key):
        logits = model.logits(model(batch["tokens"], batch["segments"], batch["positions"], key))
        weights = batch["weights"]
        z_loss = (jax.nn.logsumexp(logits, -1) ** 2 * weights).sum()
        token_losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        cross_entropy = (token_losses * weights).sum()
        return cross_entropy + 0.1 * z_loss, weights.sum(), {"z": z_loss}

    def compute_metrics(outputs):
        return {
            "correct": np.mean(outputs.predictions == outputs.label_ids),
            "id_sum": outputs.predictions.sum(),
        }

    settings = ["train={steps: 1, micro_batch_size: 1}", "optimizer.max_grad_norm=0"]
    trainer = Trainer(
        make_sft_config(tmp_path, *settings),
        RECORDS,
        RECORDS,
        loss=compute_loss,
        optimizer=optax.sgd(0.1),
        compute_metrics=compute_metrics,
    )
    initial_metrics = trainer.evaluate()
    record = trainer.train()

    batch = {name: torch.tensor(array) for name, array in trainer.batch(1).items()}
    loss_mask = batch["weights"] > 0
    logits = base_model.requires_grad_(True)(batch["tokens"]).logits[loss_mask]
    expected_z_loss = (logits.logsumexp(-1) ** 2).mean()
    cross_entropy = torch.nn.functional.cross_entropy(logits, batch["targets"][loss_mask].long())
    expected_loss = cross_entropy + 0.1 * expected_z_loss
    expected_loss.backward()
    assert record["loss"] == pytest.approx(expected_loss.item(), rel=1e-5)
    assert initial_metrics["eval_loss"] == pytest.approx(expected_loss.item(), rel=1e-5)
    assert record["z"] == pytest.approx(expected_z_loss.item(), rel=1e-5)
    assert initial_metrics["eval_z"] == pytest.approx(expected_z_loss.item(), rel=1e-5)
    assert initial_metrics["eval_id_sum"] == logits.argmax(-1).sum()
    assert "eval_correct" in record
    assert record["lr"] is None
    trained_weights = load_file(tmp_path / "run/hf/model.safetensors")
    for name, weight in base_model.named_parameters():
        expected_weight = (weight - 0.1 * weight.grad).detach()
        np.testing.assert_allclose(trained_weights[name], expected_weight, atol=1e-5)

    def compute_mean_loss(model, batch, key):
        return compute_loss(model, batch, key)[0] / 4

    config = make_sft_config(tmp_path, *settings)
    with pytest.raises(UserError, match=r"must return .sum, weight"):
        Trainer(config, RECORDS, RECORDS, loss=compute_mean_loss).evaluate()


def test_early_stopping_ends_a_resumed_run_whose_model_is_the_best_checkpoint(tmp_path, base_model):
    scores = iter([1, 5, 3, 2, 2, 4, 0, 0])
    score_histories = []
    settings = [
        "train={steps: 50, eval_every: 1}",
        "checkpoint={best: eval_score, keep: 1, every: 1}",
        "optimizer.lr=0.01",
    ]

    def make_trainer(*callbacks):
        return Trainer(
            make_sft_config(tmp_path, *settings),
            RECORDS,
            RECORDS,
            callbacks=[EarlyStopping(patience=3, metric="eval_score"), *callbacks],
            compute_metrics=lambda _: {"score": next(scores)},
            optimizer=optax.adam,
        )

    def record_history(event):
        score_histories.append([record["eval_score"] for record in event.history])

    with pytest.raises(Killed):
        make_trainer(kill_at(4)).train()
    with pytest.raises(UserError, match="trained with `optimizer=`"):
        Trainer(make_sft_config(tmp_path, *settings), RECORDS, RECORDS).train()
    resumed = make_trainer(record_history)
    assert resumed.train()["step"] == 5
    assert score_histories == [[1, 5, 3, 2], [1, 5, 3, 2, 4]]
    assert resumed.run.list_steps() == [2, 5]
    assert make_trainer().train()["step"] == 5
    assert resumed.evaluate()["eval_loss"] == read_metrics(tmp_path / "run")[1]["eval_loss"]

    def read_lm_head(directory):
        return load_file(directory / "model.safetensors")["lm_head.weight"]

    best_lm_head = read_lm_head(export(tmp_path / "run", tmp_path / "best", step=2))
    last_lm_head = read_lm_head(export(tmp_path / "run", tmp_path / "last", step=5))
    exported_lm_head = read_lm_head(tmp_path / "run/hf")
    assert (exported_lm_head == best_lm_head).all()
    assert (exported_lm_head != last_lm_head).any()


@pytest.mark.parametrize(
    ("eval_losses", "min_delta", "should_stop"),
    [
        ([3, 2, 2, 2], 0, True),
        ([3, 2, 2, 1], 0, False),
        ([3, 2.9, 2.8], 0.5, True),
        ([3, None, 2, 2], 0, False),
    ],
)
def test_early_stopping_counts_evaluations_since_the_best(eval_losses, min_delta, should_stop):
    history = []
    for eval_loss in eval_losses:
        history += [{"loss": 0}, {"eval_loss": eval_loss}]
    event = Event(8, history[-1], history)
    EarlyStopping(2, min_delta=min_delta)(event)
    assert event.stopping == should_stop
    with pytest.raises(UserError, match="eval_f1, but an evaluation gives eval_loss"):
        EarlyStopping(metric="eval_f1")(event)
