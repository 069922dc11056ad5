"""Reward functions that were written for TRL."""

import pickle

import numpy as np
import pytest
import torch
from trl.trainer.utils import nanstd

from jaxllm.config import MeshConfig
from jaxllm.config.align import PpoConfig, RewardConfig
from jaxllm.data.layouts.prompts import PromptRecord
from jaxllm.errors import RewardError
from jaxllm.parallel.mesh import make_mesh
from jaxllm.tasks.grpo import compute_group_advantages
from jaxllm.tasks.ppo import Ppo
from jaxllm.tasks.rl.reward_function import RewardInput
from jaxllm.tasks.rl.rewards import Rewards
from jaxllm.text.chat.conversations import Conversation
from tests.chats import make_assistant_message, make_user_message
from tests.tasks.oracle import make_uneven_batch

CONVERSATION = Conversation([make_user_message("Why?")], [], None, {})
PROMPT = PromptRecord([], CONVERSATION, {"task": "code"}, "line 1")


def compute_rewards(texts, *functions):
    named_functions = {f"<python>:f{index}": function for index, function in enumerate(functions)}
    configs = [RewardConfig(function=name) for name in named_functions]
    rewards = Rewards(configs, make_mesh(MeshConfig()), named_functions)
    inputs = [RewardInput(PROMPT, text, [make_assistant_message(text)]) for text in texts]
    return rewards(inputs)["reward"]


def parse_content_or_zero(messages):
    try:
        return float(messages[0]["content"])
    except Exception:
        return 0.0


@pytest.mark.parametrize(
    "score_messages",
    [
        parse_content_or_zero,
        lambda turns: sum(float(turn["content"] or 0) for turn in turns if "content" in turn),
        lambda turns: float(turns[-1].get("content") or 0),
    ],
)
def test_a_function_of_messages_receives_messages_even_if_strings_do_not_fail(score_messages):
    def score_completions(completions):
        return [score_messages(completion) for completion in completions]

    assert compute_rewards(["", "12", "3"], score_completions).tolist() == [0, 12, 3]


def test_a_function_of_strings_receives_strings():
    def score_strings(completions):
        assert {type(text) for text in pickle.loads(pickle.dumps(completions))} == {str}
        return [
            len(text)
            + ("content" in text)
            + sum(character.isdigit() for character in text)
            + (text[0][0] == text[:1])
            for text in completions
        ]

    assert compute_rewards(["a", "content 1"], score_strings).tolist() == [2, 12]


def test_none_means_that_a_reward_does_not_apply():
    def score_math_only(completions, task):
        return [
            float(messages[0]["content"]) if task_name == "maths" else None
            for messages, task_name in zip(completions, task, strict=True)
        ]

    def score_nonzero_only(completions):
        return [-float(messages[0]["content"]) or None for messages in completions]

    actual = compute_rewards(["2", "0"], score_math_only, score_nonzero_only)
    np.testing.assert_equal(actual, [-2, np.nan])
    np.testing.assert_equal(compute_rewards(["2", "0"], score_nonzero_only), [-2, np.nan])
    with pytest.raises(RewardError, match="gave None"):
        compute_rewards(["2"], lambda completions: [None])


@pytest.mark.filterwarnings("error")
def test_a_completion_without_a_reward_is_excluded_as_in_trl():
    rewards = np.array([[np.nan, -1, -2, -6], [np.nan, 3, np.nan, np.nan], [np.nan] * 4])
    tensor = torch.tensor(rewards)
    expected = (tensor - tensor.nanmean(1, keepdim=True)) / (nanstd(tensor, 1, keepdim=True) + 1e-4)
    np.testing.assert_allclose(compute_group_advantages(rewards), expected.nan_to_num())


@pytest.mark.filterwarnings("error")
def test_ppo_replaces_a_missing_reward_with_the_mean():
    rollout = make_uneven_batch(4) | {"current": np.zeros((4, 2, 20))}
    objective = Ppo(PpoConfig(kl=0))
    actual = objective.compute_targets(rollout, np.array([np.nan, -1, -2, -6]))
    expected = objective.compute_targets(rollout, np.array([-3.0, -1, -2, -6]))
    np.testing.assert_equal(actual, expected)
