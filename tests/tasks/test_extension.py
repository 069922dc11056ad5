"""Objectives that a user registers from outside the package."""

import datasets
import jax
import numpy as np
import pytest
import trl

import jaxllm
from jaxllm import Config, Trainer, UserError, tasks
from jaxllm.config import DataConfig
from jaxllm.config.align import DpoConfig
from jaxllm.model.families import get_family
from jaxllm.tasks import get_objective, get_objectives, register_objective
from jaxllm.tasks.dpo import Dpo
from jaxllm.tasks.grpo import Grpo
from jaxllm.tasks.shared.preference_eval import evaluate_preferences
from jaxllm.train.objective import Objective
from tests.chats import write_records
from tests.hub.support import make_hf_model
from tests.support import make_tiny_config, read_metrics
from tests.tasks.oracle import (
    TRL_ARGUMENTS,
    assert_matches_torch,
    compute_loss_and_gradients,
    load_hf_model,
    make_uneven_batch,
)
from tests.tasks.test_preferences import to_pairs, to_trl_dpo_inputs


class HingeDpo(Dpo):
    """The hinge loss of SLiC (Zhao et al., 2023)."""

    def compute_pair_losses(self, rewards, lengths):
        return jax.nn.relu(1 - (rewards[:, 0] - rewards[:, 1]))


class Reinforce(Grpo):
    """REINFORCE (Williams, 1992), with the group's advantages."""

    def compute_token_losses(self, ratios, advantages, logprobs):
        return -advantages * logprobs


class InterruptedRunError(Exception):
    pass


PAIRS = [{"prompt": f"Say {n}", "chosen": "the cat", "rejected": "a dog"} for n in range(10)]
PROMPTS = [{"prompt": f"Say {n}"} for n in range(10)]


@pytest.fixture(autouse=True)
def custom_objectives(monkeypatch):
    monkeypatch.setattr(tasks, "_OBJECTIVES", get_objectives())
    register_objective("hinge", HingeDpo)
    register_objective("reinforce", Reinforce)


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    make_hf_model(directory)
    return directory


def make_config(base_model, output_directory, *settings):
    return Config.load(
        None,
        "train={steps: 3, batch_size: 2, log_every: 1}",
        "checkpoint.every=1",
        "optimizer.lr=1e-3",
        "data.eval_fraction=0.2",
        *settings,
        init=base_model,
        out=output_directory,
    )


def interrupt_at_step_2(event):
    if event.step == 2:
        raise InterruptedRunError


def count_letters(completions):
    return [float(sum(map(str.isalpha, completion))) for completion in completions]


def test_a_dpo_subclass_matches_the_hinge_loss_of_trl(tmp_path):
    model = load_hf_model(tmp_path)
    batch = make_uneven_batch(6)
    batch["reference"] = (-6 * batch["weights"].sum(1) + np.arange(6)).astype(np.float32)
    actual = compute_loss_and_gradients(tmp_path, HingeDpo(DpoConfig()), to_pairs(batch))

    trl_config = trl.DPOConfig(
        tmp_path / "trl", loss_type="hinge", precompute_ref_log_probs=True, **TRL_ARGUMENTS
    )
    trainer = trl.DPOTrainer(
        model, args=trl_config, train_dataset=datasets.Dataset.from_list(PAIRS)
    )
    expected_loss = trainer.compute_loss(model.train(), to_trl_dpo_inputs(batch))
    assert_matches_torch(actual, expected_loss, model)


@pytest.mark.slow
def test_a_dpo_subclass_trains_shards_resumes_and_evaluates(base_model, tmp_path, use_devices):
    settings = ("objective=hinge", "dpo.beta=0.5", "data.layout=padded")
    use_devices(1)
    Trainer(make_config(base_model, tmp_path / "uninterrupted", *settings), PAIRS).train()
    expected = [record["loss"] for record in read_metrics(tmp_path / "uninterrupted")]
    assert expected[0] == pytest.approx(1, abs=1e-5)  # the policy starts as the reference
    assert expected[-1] < 1

    config = make_config(base_model, tmp_path / "run", *settings)
    with pytest.raises(InterruptedRunError):
        Trainer(config, PAIRS, callbacks=[interrupt_at_step_2]).train()
    use_devices(2)
    trainer = Trainer(config, PAIRS)
    assert trainer.setup.completed_steps == 1
    assert trainer.engine.mesh.size == 2
    trainer.train()
    actual = [record["loss"] for record in read_metrics(tmp_path / "run")]
    assert actual == pytest.approx(expected, abs=1e-4)

    path = str(write_records(tmp_path / "pairs.jsonl", [PAIRS[0] | {"prompt": "Speak"}]))
    metrics = evaluate_preferences(jaxllm.load(tmp_path / "run").on_devices, path, DataConfig())
    assert metrics["loss"] == pytest.approx(max(0, 1 - metrics["margin"]), abs=1e-5)


@pytest.mark.slow
def test_a_grpo_subclass_trains_and_resumes_and_its_run_opens_without_it(base_model, tmp_path):
    settings = ("objective=reinforce", "grpo={group_size: 4, max_tokens: 4, kl: 0.1}")
    config = make_config(base_model, tmp_path / "uninterrupted", *settings)
    Trainer(config, PROMPTS, rewards=[count_letters]).train()
    expected = read_metrics(tmp_path / "uninterrupted")

    config = make_config(base_model, tmp_path / "run", *settings)
    with pytest.raises(InterruptedRunError):
        Trainer(config, PROMPTS, rewards=[count_letters], callbacks=[interrupt_at_step_2]).train()
    Trainer(config, PROMPTS, rewards=[count_letters]).train()
    actual = read_metrics(tmp_path / "run")
    for key in ("loss", "reward", "kl"):
        assert [record[key] for record in actual] == [record[key] for record in expected]
    assert actual[-1]["eval_reward"] == expected[-1]["eval_reward"]

    del tasks._OBJECTIVES["reinforce"]
    model = jaxllm.load(tmp_path / "run")
    assert model.complete(["the cat"], max_tokens=2, temperature=0)[0].tokens
    text_path = str(write_records(tmp_path / "text.jsonl", [{"text": "the cat sat"}]))
    assert evaluate_preferences(model.on_devices, text_path, DataConfig()) is None
    jaxllm.export(str(tmp_path / "run"), tmp_path / "exported")
    assert (tmp_path / "exported" / "config.json").exists()
    with pytest.raises(UserError, match=r"'reinforce'.*register_objective.*--plugin MODULE"):
        Trainer(Config.load(None, out=tmp_path / "run")).train()


def test_a_grpo_subclass_changes_the_loss(tmp_path):
    make_hf_model(tmp_path)
    objective = Reinforce(Config().grpo)
    batch = make_uneven_batch(4)
    batch |= {"sampled": -6 * batch["weights"], "advantages": batch["weights"]}
    actual = compute_loss_and_gradients(tmp_path, objective, batch)

    # With an advantage of 1 for every token, REINFORCE is maximum likelihood.
    model = load_hf_model(tmp_path)
    inputs = to_trl_dpo_inputs(batch | {"reference": np.zeros(4)})
    labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, -100)
    expected_loss = model(inputs["input_ids"], inputs["attention_mask"], labels=labels).loss
    assert_matches_torch(actual, expected_loss, model)


def test_a_grpo_subclass_takes_rewards_and_tools_into_the_grpo_section():
    def add_numbers(a: int, b: int) -> int:
        """Adds two numbers.

        Args:
            a: The first number.
            b: The second number.
        """
        return a + b

    config = Config.load(None, objective="reinforce", init="base")
    settings = Trainer(config, rewards=[count_letters], tools=[add_numbers]).config.grpo
    assert [reward.function for reward in settings.rewards] == ["<python>:count_letters"]
    assert "Adds two numbers" in settings.tools[0].json_schema


def test_a_subclass_accepts_only_the_section_of_its_parent():
    config = Config.load(None, "dpo.beta=0.5", objective="hinge", init="base")
    assert get_objective(config).settings.beta == 0.5
    with pytest.raises(UserError, match="kto does nothing with objective=hinge"):
        get_objective(config.replace({"kto.beta": 0.5}))


@pytest.mark.parametrize(
    ("name", "objective_class", "message"),
    [
        ("dpo", HingeDpo, "already registered"),
        ("hinge", HingeDpo, "already registered"),
        ("", HingeDpo, "non-empty string"),
        ("instance", HingeDpo(), "subclass of Objective"),
        ("abstract", Objective, "must define build_datasets, .*compute_loss"),
        ("section", type("Custom", (Dpo,), {"settings_key": "custom"}), "not a section"),
    ],
)
def test_an_invalid_registration_is_rejected(name, objective_class, message):
    expected = get_objectives()
    with pytest.raises(UserError, match=message):
        register_objective(name, objective_class)
    assert get_objectives() == expected


def test_a_family_outside_transformers_trains_and_reruns_without_an_export(
    corpus, tmp_path, monkeypatch, capsys
):
    config = make_tiny_config(corpus, "train.steps=1", "data.eval_fraction=0", out=tmp_path / "run")
    monkeypatch.setitem(vars(get_family(config.model)), "architecture", None)
    expected = Trainer(config).train()
    assert "no hf/ directory" in capsys.readouterr().err
    report_time = (tmp_path / "run" / "report.html").stat().st_mtime_ns
    assert Trainer(config).train() == expected
    assert (tmp_path / "run" / "report.html").stat().st_mtime_ns == report_time
    assert not (tmp_path / "run" / "hf").exists()
