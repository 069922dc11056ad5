"""The losses and advantages of GRPO and PPO, against TRL and their papers."""

import datasets
import numpy as np
import pytest
import torch
import trl
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.config.align import GrpoConfig, PpoConfig
from jaxllm.tasks.grpo import Grpo, compute_group_advantages
from jaxllm.tasks.ppo import Ppo, compute_gae
from tests.tasks.oracle import (
    TRL_ARGUMENTS,
    assert_matches_torch,
    compute_loss_and_gradients,
    load_hf_model,
    make_uneven_batch,
    to_torch_sequences,
)

VARIANT_SETTINGS = {
    "clip_high": 0.05,
    "normalize": "dr_grpo",
    "ratio": "sequence",
    "skip_cut": True,
    "max_tokens": 2,
}
TRL_VARIANT_SETTINGS = {
    "epsilon_high": 0.05,
    "loss_type": "dr_grpo",
    "scale_rewards": "none",
    "importance_sampling_level": "sequence",
}


def compute_torch_logprobs(model, batch, temperature):
    """Runs the model of transformers.

    Returns:
        The completions' log-probabilities [example, seq], and the last hidden states.
    """
    input_ids, attention_mask, _ = to_torch_sequences(batch)
    hidden = model.model(input_ids[:, :-1], attention_mask=attention_mask[:, 1:]).last_hidden_state
    distribution = torch.distributions.Categorical(logits=model.lm_head(hidden) / temperature)
    return distribution.log_prob(input_ids[:, 1:]) * torch.tensor(batch["weights"]), hidden


def add_noise(values, batch, seed):
    noise = np.random.default_rng(seed).normal(0, 0.3, values.shape) * batch["weights"]
    return (values.detach().numpy() + noise).astype(np.float32)


@pytest.mark.parametrize(("kl", "uses_variants"), [(0, False), (0.1, False), (0.1, True)])
def test_grpo_matches_trl(tmp_path, kl, uses_variants):
    model = load_hf_model(tmp_path)
    batch = make_uneven_batch(8)
    logprobs, _ = compute_torch_logprobs(model, batch, 0.6)
    rewards = np.array([0, 1, 1, 0.5, 2, -1, 0, 0], np.float32)
    variants = VARIANT_SETTINGS if uses_variants else {}
    objective = Grpo(GrpoConfig(group_size=4, temperature=0.6, kl=kl, **variants))
    batch["ended"] = np.ones(8, bool)
    batch["ended"][2] = not uses_variants
    batch["sampled"] = add_noise(logprobs, batch, 1)
    batch["reference"] = add_noise(logprobs, batch, 2)
    targets = objective.compute_targets(batch, rewards)
    actual = compute_loss_and_gradients(tmp_path, objective, batch | targets)

    trl_variants = TRL_VARIANT_SETTINGS if uses_variants else {}
    trl_config = trl.GRPOConfig(
        tmp_path / "trl",
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=2,
        temperature=0.6,
        beta=kl,
        **trl_variants,
        **TRL_ARGUMENTS,
    )
    dataset = datasets.Dataset.from_list([{"prompt": "a"}] * 2)
    trainer = trl.GRPOTrainer(model, lambda **_: rewards.tolist(), trl_config, dataset)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    advantages = trainer._generate_and_score_completions([{"prompt": "a"}] * 8)["advantages"]
    input_ids, attention_mask, completion_mask = to_torch_sequences(batch)
    completion_mask *= torch.tensor(batch["ended"])[:, None]  # as mask_truncated_completions does
    inputs = {
        "prompt_ids": input_ids[:, :1],
        "prompt_mask": attention_mask[:, :1],
        "completion_ids": input_ids[:, 1:],
        "completion_mask": attention_mask[:, 1:],
        "tool_mask": completion_mask[:, 1:],
        "advantages": advantages,
        "old_per_token_logps": torch.tensor(batch["sampled"]),
        "ref_per_token_logps": torch.tensor(batch["reference"]),
        "num_items_in_batch": completion_mask.sum(),
    }
    assert_matches_torch(actual, trainer.compute_loss(model.train(), inputs), model)
    trl_metrics = trainer._metrics["train"]
    assert actual.metrics["clip_share"] > 0.1
    if not uses_variants:
        expected = trl_metrics["clip_ratio/region_mean"][0]
        assert actual.metrics["clip_share"] == pytest.approx(expected, abs=1e-5)
    assert actual.metrics["entropy"] == pytest.approx(trl_metrics["entropy"][0], abs=1e-4)


@given(st.floats(-1e6, 1e6), st.integers(2, 16))
def test_equal_rewards_give_zero_advantages(reward, group_size):
    rewards = np.array([[reward] * group_size, [0.35] * group_size])
    assert not compute_group_advantages(rewards).any()


def test_advantages_are_normalized_within_each_group():
    rewards = np.array([[0.35] * 7 + [0.95], [0, 1] * 4])
    advantages = compute_group_advantages(rewards)
    max_z_score = 7 / 8**0.5  # of one value among eight
    assert advantages[0, -1] == pytest.approx(max_z_score, rel=1e-3)
    shifted_rewards = rewards + np.array([[100], [0]])
    np.testing.assert_allclose(compute_group_advantages(shifted_rewards), advantages, atol=1e-9)


@pytest.mark.parametrize("pad_width", [(0, 0), (2, 0), (1, 3)])
def test_gae_matches_a_worked_example_for_any_padding(pad_width):
    """With gamma 0.9 and lambda 0.5:

    errors      -0.1 + 0.9 * 0.4 - 0.5 = -0.24    0.2 + 0.9 * 0.8 - 0.4 = 0.52    1 + 0 - 0.8 = 0.2
    advantages  -0.24 + 0.45 * 0.61 = 0.0345      0.52 + 0.45 * 0.2 = 0.61        0.2
    """

    def pad_sequence(values, pad_value):
        return np.pad([values], [(0, 0), pad_width], constant_values=pad_value)

    rewards = pad_sequence([-0.1, 0.2, 1], 7)
    values = pad_sequence([0.5, 0.4, 0.8], 9)
    mask = pad_sequence([True] * 3, False)
    actual = compute_gae(rewards, values, mask, 0.9, 0.5)
    np.testing.assert_allclose(actual, pad_sequence([0.0345, 0.61, 0.2], 0))


def test_ppo_matches_its_paper_in_pytorch(tmp_path):
    model = load_hf_model(tmp_path)
    batch = make_uneven_batch(5)
    rng = np.random.default_rng(3)
    value_head = torch.tensor(rng.normal(0, 0.1, 48), dtype=torch.float32, requires_grad=True)
    rewards = rng.normal(size=5)
    logprobs, hidden = compute_torch_logprobs(model, batch, 0.6)
    old_logprobs = add_noise(logprobs, batch, 1)
    reference_logprobs = add_noise(logprobs, batch, 2)
    old_values = add_noise(hidden @ value_head, batch, 3)
    objective = Ppo(PpoConfig(temperature=0.6, gamma=0.9))
    batch["sampled"] = old_logprobs
    batch["current"] = np.stack([old_logprobs, old_values], 1)
    batch["reference"] = np.stack([reference_logprobs, old_logprobs], 1)
    targets = objective.compute_targets(batch, rewards)
    actual = compute_loss_and_gradients(
        tmp_path, objective, batch | targets, value=value_head.detach().numpy()
    )

    # Each completion separately, with GAE as the sum that defines it.
    mask = batch["weights"] > 0
    advantages = []
    for index, completion_mask in enumerate(mask):
        token_rewards = -0.05 * (old_logprobs - reference_logprobs)[index, completion_mask]
        token_rewards[-1] += rewards[index]
        values = np.append(old_values[index, completion_mask], np.float64(0))
        errors = token_rewards + 0.9 * values[1:] - values[:-1]
        advantages += [
            errors[t:] @ (0.9 * 0.95) ** np.arange(len(errors) - t) for t in range(len(errors))
        ]
    advantages = torch.tensor(advantages)
    rollout_values = torch.tensor(old_values[mask])
    returns = advantages + rollout_values
    advantages = (advantages - advantages.mean()) / advantages.std()
    ratios = (logprobs - torch.tensor(old_logprobs))[mask].exp()
    policy_losses = torch.max(-advantages * ratios, -advantages * ratios.clamp(0.8, 1.2))
    values = (hidden @ value_head)[mask]
    clipped_values = rollout_values + (values - rollout_values).clamp(-0.2, 0.2)
    value_losses = torch.max((values - returns) ** 2, (clipped_values - returns) ** 2)
    expected_loss = (policy_losses + 0.1 * value_losses / 2).mean()
    assert_matches_torch(actual, expected_loss, model, value=value_head)
