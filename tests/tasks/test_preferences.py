"""The preference, reward and distillation losses and their gradients, against TRL."""

import datasets
import jax
import numpy as np
import pytest
import torch
import transformers
import trl

from jaxllm.config import MeshConfig
from jaxllm.config.align import DistillConfig, DpoConfig, KtoConfig
from jaxllm.hub.load import open_model
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel.mesh import make_mesh
from jaxllm.tasks.distill import Distill
from jaxllm.tasks.dpo import Dpo
from jaxllm.tasks.kto import Kto, estimate_kl_baseline
from jaxllm.tasks.reward import BradleyTerry
from jaxllm.train.step.gradients import FrozenModel
from tests.hub.support import make_hf_model
from tests.tasks.oracle import (
    TRL_ARGUMENTS,
    assert_matches_torch,
    compute_loss_and_gradients,
    load_hf_model,
    make_uneven_batch,
    to_torch_sequences,
)

PAIRS = datasets.Dataset.from_list([{"prompt": "a", "chosen": " cat", "rejected": " dog"}])
TRL_INPUT_NAMES = ("input_ids", "attention_mask", "completion_mask")


def to_pairs(batch):
    """Converts TRL's order, chosen sequences first, to pairs, and appends two pairs of padding."""
    pairs = {}
    for name, array in batch.items():
        stacked = np.stack(np.split(array, 2), axis=1)
        pairs[name] = np.pad(stacked, [(0, 2)] + [(0, 0)] * array.ndim)
    return pairs


def to_trl_dpo_inputs(batch):
    inputs = dict(zip(TRL_INPUT_NAMES, to_torch_sequences(batch), strict=True))
    chosen, rejected = torch.tensor(batch["reference"]).chunk(2)
    return inputs | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_dpo_matches_trl(tmp_path, smoothing):
    model = load_hf_model(tmp_path)
    batch = make_uneven_batch(6)
    batch["reference"] = (-6 * batch["weights"].sum(1) + np.arange(6)).astype(np.float32)
    objective = Dpo(DpoConfig(label_smoothing=smoothing))
    actual = compute_loss_and_gradients(tmp_path, objective, to_pairs(batch))

    trl_config = trl.DPOConfig(
        tmp_path / "trl", beta=0.1, precompute_ref_log_probs=True, **TRL_ARGUMENTS
    )
    trainer = trl.DPOTrainer(model, args=trl_config, train_dataset=PAIRS)
    swapped_batch = {name: np.roll(array, 3, axis=0) for name, array in batch.items()}
    loss = trainer.compute_loss(model.train(), to_trl_dpo_inputs(batch))
    swapped_loss = trainer.compute_loss(model.train(), to_trl_dpo_inputs(swapped_batch))
    # Label smoothing gives the expected loss if that fraction of the pairs were swapped.
    assert_matches_torch(actual, (1 - smoothing) * loss + smoothing * swapped_loss, model)
    trl_names = {"margin": "margins", "accuracy": "accuracies", "chosen_reward": "chosen"}
    for name, trl_name in trl_names.items():
        expected = trainer._metrics["train"][f"rewards/{trl_name}"][0]
        assert actual.metrics[name] == pytest.approx(expected, abs=1e-5)


def test_ipo_matches_trl(tmp_path):
    model = load_hf_model(tmp_path)
    batch = make_uneven_batch(6)
    batch["reference"] = (-7 * batch["weights"].sum(1) + np.arange(6) / 3).astype(np.float32)
    objective = Dpo(DpoConfig(loss="ipo", beta=1))
    actual = compute_loss_and_gradients(tmp_path, objective, to_pairs(batch))

    trl_config = trl.DPOConfig(
        tmp_path / "trl", beta=1, loss_type="ipo", precompute_ref_log_probs=True, **TRL_ARGUMENTS
    )
    trainer = trl.DPOTrainer(model, args=trl_config, train_dataset=PAIRS)
    expected_loss = trainer.compute_loss(model.train(), to_trl_dpo_inputs(batch))
    assert_matches_torch(actual, expected_loss, model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_reference_free_losses_match_trl(tmp_path, loss):
    from trl.experimental import cpo, orpo

    model = load_hf_model(tmp_path)
    batch = make_uneven_batch(6)
    pairs = to_pairs(batch)
    pairs["mean_length"] = np.full(5, batch["segments"][:3].sum() / 3, np.float32)
    actual = compute_loss_and_gradients(tmp_path, Dpo(DpoConfig(loss=loss, beta=2)), pairs)

    arguments = {"beta": 2, "remove_unused_columns": False, **TRL_ARGUMENTS}
    if loss == "simpo":
        trainer_class = cpo.CPOTrainer
        trl_config = cpo.CPOConfig(tmp_path / "trl", loss_type="simpo", cpo_alpha=0, **arguments)
    else:
        trainer_class = orpo.ORPOTrainer
        trl_config = orpo.ORPOConfig(tmp_path / "trl", **arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    trainer = trainer_class(model, trl_config, train_dataset=PAIRS, processing_class=tokenizer)
    input_ids, attention_mask, completion_mask = to_torch_sequences(batch)
    labels = input_ids.masked_fill(completion_mask == 0, -100)
    tensors = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
    inputs = {}
    for name, tensor in tensors.items():
        inputs[f"chosen_{name}"], inputs[f"rejected_{name}"] = tensor.chunk(2)
    assert_matches_torch(actual, trainer.compute_loss(model.train(), inputs), model)


def test_kto_matches_trl(tmp_path):
    model = load_hf_model(tmp_path)
    batch = make_uneven_batch(8)
    batch["reference"] = (-8 * batch["weights"].sum(1) + np.arange(8)).astype(np.float32)
    labels = [1, 0, 0, 1]
    objective = Kto(KtoConfig(undesirable_weight=1.5))
    saved = open_model(tmp_path)
    spec = ModelSpec(saved.config)
    params = saved.load_weights(spec, make_mesh(MeshConfig()))
    pairs = to_pairs(batch)
    mismatched = {name: array[:, 1:] for name, array in pairs.items()}
    score = jax.jit(lambda params, batch: objective.score(spec.build(params), batch))
    pairs["baseline"] = estimate_kl_baseline(score(params, mismatched), mismatched)
    pairs["desirable"] = np.float32([*labels, 0, 0])
    actual = compute_loss_and_gradients(tmp_path, objective, pairs)

    trl_config = trl.KTOConfig(
        tmp_path / "trl", undesirable_weight=1.5, precompute_ref_log_probs=True, **TRL_ARGUMENTS
    )
    trainer = trl.KTOTrainer(model, args=trl_config, train_dataset=PAIRS)
    inputs = {"label": torch.tensor(labels).bool()}
    for name, tensor in zip(TRL_INPUT_NAMES, to_torch_sequences(batch), strict=True):
        inputs[name], inputs[f"KL_{name}"] = tensor.chunk(2)
    inputs["ref_logps"], inputs["ref_KL_logps"] = torch.tensor(batch["reference"]).chunk(2)
    assert_matches_torch(actual, trainer.compute_loss(model.train(), inputs), model)
    assert actual.metrics["kl"] > 0.1
    assert actual.metrics["kl"] == pytest.approx(trainer._metrics["train"]["kl"][0], abs=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kl", ["forward", "reverse"])
def test_distillation_matches_trl_with_a_teacher_of_another_family_and_vocab_size(tmp_path, kl):
    from trl.experimental.gkd import GKDTrainer

    model = load_hf_model(tmp_path)
    batch = make_uneven_batch(6)
    teacher = make_hf_model(tmp_path / "teacher", "qwen3", spare_rows=5)
    saved_teacher = open_model(tmp_path / "teacher")
    spec = ModelSpec(saved_teacher.config)
    frozen_teacher = FrozenModel(saved_teacher.load_weights(spec, make_mesh(MeshConfig())), spec)
    objective = Distill(DistillConfig(kl=kl))
    actual = compute_loss_and_gradients(tmp_path, objective, batch | {"teacher": frozen_teacher})

    input_ids, attention_mask, completion_mask = to_torch_sequences(batch)
    student_logits = model(input_ids, attention_mask).logits[:, :-1]
    teacher_logits = teacher(input_ids, attention_mask).logits[:, :-1, : model.config.vocab_size]
    labels = input_ids.masked_fill(completion_mask == 0, -100)[:, 1:]
    expected_loss = GKDTrainer.generalized_jsd_loss(
        student_logits, teacher_logits, labels, beta=float(kl == "reverse")
    )
    assert_matches_torch(actual, expected_loss, model)


def test_the_reward_loss_matches_trl(tmp_path):
    make_hf_model(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    model.save_pretrained(tmp_path)
    batch = make_uneven_batch(6)
    actual = compute_loss_and_gradients(tmp_path, BradleyTerry(), to_pairs(batch))

    trl_config = trl.RewardConfig(tmp_path / "trl", **TRL_ARGUMENTS)
    trainer = trl.RewardTrainer(model, args=trl_config, train_dataset=PAIRS)
    attention_mask = torch.tensor(batch["segments"]).long()
    input_ids = torch.tensor(batch["tokens"]).long()
    input_ids = input_ids.masked_fill(attention_mask == 0, model.config.pad_token_id)
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    assert_matches_torch(actual, trainer.compute_loss(model.train(), inputs), model)
