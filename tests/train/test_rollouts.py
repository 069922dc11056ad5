"""GRPO and PPO, from prompts to an export, and their rewards."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from jaxllm import Config, Trainer, UserError
from jaxllm.config import MeshConfig
from jaxllm.config.align import GrpoConfig
from jaxllm.data.layouts.prompts import PromptRecord
from jaxllm.errors import TrainingError
from jaxllm.parallel.mesh import make_mesh
from jaxllm.tasks.rl.reward_function import RewardInput
from jaxllm.tasks.rl.rewards import Rewards
from jaxllm.text.chat.conversations import Conversation
from tests.chats import make_assistant_message, make_user_message, write_records
from tests.hosts import run_hosts
from tests.hub.support import make_hf_model
from tests.support import make_cli_command, make_documents, mark_thorough, read_metrics
from tests.train.test_align import (
    Killed,
    hide_directory,
    kill_at,
    make_pairs,
    make_preference_config,
)

MODULE = "tests.train.test_rollouts"
SUCCESSFUL_CALLS = itertools.count()  # `score_length_remotely` fails once this is exhausted
PROMPTS = [
    {"prompt": f"{index} {text}", "expected_length": index % 5}
    for index, text in enumerate(make_documents(14, words=(1, 4)))
]
TRAIN_PROMPTS = PROMPTS[:10]
EVAL_PROMPTS = PROMPTS[10:]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    make_hf_model(directory, spare_rows=2)
    return directory


def score_length(completions, expected_length):
    pairs = zip(completions, expected_length, strict=True)
    return [-abs(len(text) - length) / 10 for text, length in pairs]


def score_length_remotely(completions, expected_length):
    if next(SUCCESSFUL_CALLS, None) is None:
        raise OSError("the server is down")
    return score_length(completions, expected_length)


def score_reciprocal(prompts, completions, **fields):
    """Raises an exception for "0", and returns NaN for "nan"."""
    return [1 / int(text) if text.isdigit() else float(text) for text in completions]


def score_final_period(completions):
    return [text[-1] == "." for text in completions]


def build_settings(objective, *overrides):
    return [
        f"objective={objective}",
        f"{objective}={{rewards: ['{MODULE}:score_length'], max_tokens: 5, temperature: 0.6, "
        "group_size: 2, kl: 0.05, passes: 1}",
        "train={batch_size: 4, steps: 4, log_every: 1}",
        "optimizer.lr=1e-3",
        "checkpoint.every=2",
        "data.seq_len=48",
        *overrides,
    ]


def make_trainer(init, output_directory, objective, *overrides, **options):
    settings = build_settings(objective, *overrides)
    config = Config.load(None, *settings, init=init, out=output_directory)
    return Trainer(config, TRAIN_PROMPTS, EVAL_PROMPTS, **options)


def make_rewards(*entries):
    return Rewards(GrpoConfig(rewards=entries).rewards, make_mesh(MeshConfig()))


def make_reward_inputs(*completions):
    reward_inputs = []
    for line_number, completion in enumerate(completions, 1):
        conversation = Conversation([make_user_message("the cat")], [], None, {})
        prompt = PromptRecord([], conversation, {"answer": "#### 4"}, f"line {line_number}")
        reward_inputs.append(RewardInput(prompt, completion))
    return reward_inputs


def test_the_error_for_an_ambiguous_answer_stored_by_an_earlier_release_suggests_a_branch():
    conversation = Conversation([make_user_message("Half of 3?")], [], None, {})
    stored_prompt = PromptRecord([1], conversation, {"answer": "1,5"}, "line 5")
    rewards = make_rewards("final_number")
    with pytest.raises(TrainingError, match=r"'1,5'.*line 5.*data\.train=COPY resume_from="):
        rewards([RewardInput(stored_prompt, "1.5")])


@pytest.mark.parametrize(
    ("objective", "setting"), [("grpo", "lora.rank=2"), ("ppo", "model.dropout=0.5")]
)
def test_on_policy_samples_have_ratio_1_and_a_run_resumes_exactly(
    base, tmp_path, objective, setting
):
    make_trainer(base, tmp_path / "uninterrupted", objective, setting).train()
    records = read_metrics(tmp_path / "uninterrupted")
    assert [record["ratio"] for record in records] == pytest.approx([1] * 4, abs=1e-5)
    assert records[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert abs(records[-1]["kl"]) > 1e-5
    assert not any(record["clip_share"] for record in records)
    assert records[-1]["eval_loss"] == -records[-1]["eval_reward"]

    resumed_directory = tmp_path / "resumed"
    with pytest.raises(Killed):
        make_trainer(base, resumed_directory, objective, setting, callbacks=[kill_at(3)]).train()
    with pytest.raises(UserError, match="is never run"):
        Trainer(Config.load(None, resume_from=resumed_directory, out=tmp_path / "branch")).train()
    with hide_directory(base):
        make_trainer(base, resumed_directory, objective, setting).train()
    assert read_metrics(resumed_directory) == records
    assert " (reward -" in (resumed_directory / "report.html").read_text()

    tokenizer = transformers.AutoTokenizer.from_pretrained(resumed_directory / "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(resumed_directory / "hf")
    completions = []
    for record in EVAL_PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [make_user_message(record["prompt"])], add_generation_prompt=True, return_tensors="pt"
        )
        prompt_length = inputs["input_ids"].shape[1]
        ids = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, prompt_length:]
        completions.append(tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd"))
    expected_lengths = [record["expected_length"] for record in EVAL_PROMPTS]
    expected_reward = np.mean(score_length(completions, expected_lengths))
    assert records[-1]["eval_reward"] == pytest.approx(expected_reward)


@pytest.mark.slow
def test_a_failing_reward_loses_no_completed_step(base, tmp_path, monkeypatch):
    settings = [
        f"grpo.rewards={MODULE}:score_length_remotely",
        "checkpoint.every=100",
        "train.eval_every=4",
    ]
    make_trainer(base, tmp_path / "uninterrupted", "grpo", *settings).train()
    # The first attempt fails in step 3, after the initial evaluation and two rollouts. The second
    # fails in the final evaluation, after two more rollouts.
    for call_count, expected_steps in ((3, [2]), (2, [2, 4])):
        trainer = make_trainer(base, tmp_path / "resumed", "grpo", *settings)
        with monkeypatch.context() as patch, pytest.raises(TrainingError, match="server is down"):
            patch.setitem(globals(), "SUCCESSFUL_CALLS", iter(range(call_count)))
            trainer.train()
        assert trainer.run.list_steps() == expected_steps
    make_trainer(base, tmp_path / "resumed", "grpo", *settings).train()

    def read_metrics_without_samples(name):
        return [record | {"samples": None} for record in read_metrics(tmp_path / name)]

    resumed_records = read_metrics_without_samples("resumed")
    assert resumed_records == read_metrics_without_samples("uninterrupted")
    assert "eval_reward" in resumed_records[-1]


@pytest.mark.slow
def test_a_reward_model_with_lora_resumes_exactly_and_ppo_combines_it_with_a_judge(base, tmp_path):
    def train_reward_model(name, **options):
        settings = ["lora.rank=2", "checkpoint.every=2", "data.seq_len=64"]
        config = make_preference_config(base, tmp_path / name, *settings, objective="reward")
        Trainer(config, make_pairs(20), make_pairs(5, seed=1), **options).train()

    train_reward_model("reward_model")
    with pytest.raises(Killed):
        train_reward_model("resumed", callbacks=[kill_at(3)])
    train_reward_model("resumed")
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "reward_model")

    judge = tmp_path / "judge"
    make_trainer(base, judge, "grpo", "train.steps=1", "model.context_length=512").train()
    rewards = f"ppo.rewards=[{{model: {tmp_path / 'reward_model'}}}, {{judge: {judge}, weight: 2}}]"
    metrics = make_trainer(base, tmp_path / "ppo", "ppo", rewards).train()
    assert metrics["reward"] == pytest.approx(metrics["reward_model"] + 2 * metrics["reward_judge"])
    assert metrics["reward_model"] != 0
    assert 0 < metrics["reward_judge"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["ppo", *mark_thorough("grpo")])
def test_updates_are_independent_of_devices_accumulation_and_padding(
    base, tmp_path, use_devices, objective
):
    def train_and_read_metrics(name, *overrides):
        settings = [f"{objective}={{passes: 2, minibatches: 2}}", "train={steps: 2, batch_size: 5}"]
        make_trainer(base, tmp_path / name, objective, *settings, *overrides).train()
        return read_metrics(tmp_path / name)

    expected_records = train_and_read_metrics("one_device")
    use_devices(4)
    actual_records = train_and_read_metrics(
        "sharded",
        "mesh={fsdp: 2, tensor: 2}",
        "train={micro_batch_size: 2, scan_layers: true}",
        "data.seq_len=160",
    )
    assert abs(expected_records[0]["ratio"] - 1) > 1e-3
    for key in ("loss", "grad_norm", "ratio", "kl", "reward"):
        actual = [record[key] for record in actual_records]
        expected = [record[key] for record in expected_records]
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=2e-4, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "ppo", *mark_thorough("sft", "reward")])
def test_two_hosts_match_one_host(base, tmp_path, monkeypatch, objective):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "length_rewards.py").write_text(
        "def score_length(completions): return [len(text) / 10 for text in completions]"
    )
    pairs = make_pairs(30 if objective == "sft" else 10)
    records = [pair | {"completion": pair["chosen"]} for pair in pairs]
    data_path = write_records(tmp_path / "data.jsonl", records)
    settings = [f"init={base}", f"data.train={data_path}", "data.eval_fraction=0.2"]
    if objective == "ppo":
        settings += build_settings("ppo", "ppo.rewards=length_rewards:score_length")
    else:
        settings += [f"objective={objective}", "optimizer.lr=1e-3"]
    settings.append("train={steps: 2, batch_size: 4, log_every: 1}")
    Trainer(Config.load(None, *settings, out=tmp_path / "one_host")).train()
    run_hosts(make_cli_command("train", *settings, f"out={tmp_path / 'two_hosts'}"))

    expected_records = read_metrics(tmp_path / "one_host")
    actual_records = read_metrics(tmp_path / "two_hosts")
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert actual.pop("samples", None) == expected.pop("samples", None)
        assert actual == pytest.approx(expected, abs=2e-4, rel=2e-4)
        assert expected["grad_norm"] > 0.1


def test_rewards_are_weighted_and_added():
    rewards = make_rewards("final_number", {"function": f"{MODULE}:score_reciprocal", "weight": -2})
    actual = rewards(make_reward_inputs("4", "2"))
    assert {name: values.tolist() for name, values in actual.items()} == {
        "reward": [0.5, -1],
        "reward_final_number": [1, 0],
        "reward_score_reciprocal": [0.25, 0.5],
    }


@pytest.mark.parametrize(
    ("completion", "reason"), [("0", "raised ZeroDivisionError"), ("nan", "no finite number")]
)
def test_the_error_of_a_failing_reward_names_the_example(completion, reason):
    rewards = make_rewards(f"{MODULE}:score_reciprocal")
    message = f"score_reciprocal .*{reason}.*line 2 .'the cat'. with the completion '{completion}'"
    with pytest.raises(TrainingError, match=message):
        rewards(make_reward_inputs("1", completion, "3"))


def test_a_failing_reward_function_of_strings_is_not_retried_with_messages():
    rewards = make_rewards(f"{MODULE}:score_final_period")
    with pytest.raises(TrainingError, match="raised IndexError"):
        rewards(make_reward_inputs("a.", ""))


def test_the_scores_of_a_reward_model_and_a_judge_match_transformers(tmp_path):
    judge_directory = tmp_path / "judge"
    reward_model_directory = tmp_path / "reward_model"
    judge = make_hf_model(judge_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge_directory)
    reward_model = transformers.AutoModelForSequenceClassification.from_pretrained(
        judge_directory, num_labels=1
    )
    reward_model.save_pretrained(reward_model_directory)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained(judge_directory)
    tokenizer.save_pretrained(reward_model_directory)
    rewards = make_rewards(
        {"model": reward_model_directory}, {"judge": judge_directory, "question": "A pet?"}
    )
    completions = ["sat", "ran on"]
    actual = rewards(make_reward_inputs(*completions))

    for index, completion in enumerate(completions):
        messages = [make_user_message("the cat"), make_assistant_message(completion)]
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        expected_reward = reward_model(ids).logits.item()
        assert actual["reward_model"][index] == pytest.approx(expected_reward, abs=1e-4)

        judge_prompt = (
            f"Read this conversation.\n\nUser: the cat\n\nAssistant: {completion}\n\n"
            "A pet? Answer Yes or No."
        )
        prompt_ids = tokenizer.apply_chat_template([make_user_message(judge_prompt)])["input_ids"]
        answer_logprobs = []
        for answer_ids in tokenizer(["Yes", "No"], add_special_tokens=False)["input_ids"]:
            labels = torch.tensor([[-100] * len(prompt_ids) + answer_ids])
            mean_loss = judge(torch.tensor([prompt_ids + answer_ids]), labels=labels).loss
            answer_logprobs.append(-mean_loss * len(answer_ids))
        yes_probability = torch.stack(answer_logprobs).softmax(0)[0].item()
        assert actual["reward_judge"][index] == pytest.approx(yes_probability, rel=1e-3)
