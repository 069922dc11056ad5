"""The rollouts of GRPO and PPO. A step samples completions, rewards them and applies updates."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxllm.config import Config
from jaxllm.config.align import RolloutConfig
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.prompts import InMemoryDataset, PromptRecord
from jaxllm.data.layouts.sequences import Batch
from jaxllm.errors import UserError
from jaxllm.hub.load import read_model_config
from jaxllm.infer.device_model import get_device_shapes
from jaxllm.infer.episodes import Episode
from jaxllm.model.spec import Params
from jaxllm.runs.checkpoint import REFERENCE_GROUP, Checkpoint
from jaxllm.tasks.rl.functions import check_functions_are_requested, resolve_function
from jaxllm.tasks.rl.rewards import RewardInput, Rewards
from jaxllm.tasks.rl.sampling import (
    SamplingRollouts,
    derive_step_seed,
    format_sample,
    summarize_episodes,
)
from jaxllm.text.chat.tool_calls import ToolCallParser
from jaxllm.text.chat.tools import TOOL_ERROR_PREFIX, ToolRegistry
from jaxllm.text.chat.transcripts import ChatTemplate
from jaxllm.train.checkpoint_state import read_group, to_groups
from jaxllm.train.components import (
    ComputeMetrics,
    Functions,
    RunContext,
    ShouldStop,
    StepResult,
    StepRunner,
)
from jaxllm.train.step.train_step import TrainState

_MIN_EVAL_BATCH_SIZE = 256


class RewardRollouts(SamplingRollouts):
    """Samples, rewards and trains.

    The reference is a copy of the initial trainable weights only, so with LoRA it is small.

    Args:
        config: The settings, with all sizes resolved.
        settings_key: The section of `config` that holds the rollout settings.
        compute_targets: See `OnPolicyObjective.compute_targets`.
        has_value_head: Whether `score` returns values beside the log-probabilities.
    """

    def __init__(
        self,
        config: Config,
        settings_key: str,
        compute_targets: Callable[[Batch, NDArray], Batch],
        has_value_head: bool,
    ) -> None:
        self._settings: RolloutConfig = getattr(config, settings_key)
        super().__init__(config, self._settings.max_tokens)
        self._settings_key = settings_key
        self._compute_targets = compute_targets
        self._has_value_head = has_value_head
        completion_count = self.batch_size * self._settings.group_size
        self._minibatch_size = -(-completion_count // self._settings.minibatches)
        self._rewards: Rewards | None = None
        self._tools: ToolRegistry | None = None
        self._reference_params: Params = {}

    def load_models(self, mesh: Mesh, user_config: Config, functions: Functions) -> None:
        check_functions_are_requested(self.config, user_config, self._settings_key)
        tools = [
            resolve_function(tool.function, "tool", functions)
            for tool in getattr(self._settings, "tools", ())
        ]
        self._rewards = None  # frees earlier copies of the reward models first
        self._rewards = Rewards(self._settings.rewards, mesh, functions)
        self._tools = ToolRegistry(tools) if tools else None

    def get_frozen_shapes(self, runner: StepRunner) -> Any:
        reference_shapes = _get_reference_shapes(runner) if self._settings.kl else {}
        sources = [reward.model or reward.judge for reward in self._settings.rewards]
        grader_shapes = [
            get_device_shapes(read_model_config(source), runner.mesh)
            for source in sources
            if source
        ]
        return reference_shapes, grader_shapes

    def get_largest_update(self) -> Batches:
        padding = -self._minibatch_size % self._settings.group_size
        rollout = self.build_longest_sequences(self._minibatch_size + padding)
        zeros = np.zeros_like(rollout["weights"])
        rollout |= {"sampled": zeros, "ended": zeros[:, 0]}
        scores = np.stack([zeros, zeros], axis=1) if self._has_value_head else zeros
        if self._settings.kl:
            rollout["reference"] = scores
        if self._has_value_head:
            rollout["current"] = scores
        rollout = self._add_targets(rollout, zeros[:, 0])
        return Batches([InMemoryDataset(rollout)], self._minibatch_size)

    def on_train_begin(
        self, runner: StepRunner, run: RunContext, params: Params, checkpoint: Checkpoint | None
    ) -> None:
        super().on_train_begin(runner, run, params, checkpoint)
        self._reference_params = {}
        if self._tools:
            ToolCallParser(ChatTemplate(self.tokenizer)).validate_template()
        if not self._settings.kl:
            return
        shapes = _get_reference_shapes(runner)
        if not checkpoint:
            self._reference_params = {
                name: params[name].astype(shape.dtype, copy=True) for name, shape in shapes.items()
            }
        elif getattr(checkpoint.config, self._settings_key).kl:
            self._reference_params = read_group(checkpoint, REFERENCE_GROUP, shapes)
        else:
            raise UserError(
                f"{checkpoint.directory} had kl 0, and kept no reference. "
                "Start a new run with init."
            )

    def get_frozen_arrays(self) -> dict[str, Params]:
        return to_groups({REFERENCE_GROUP: self._reference_params})

    def run_step(
        self,
        runner: StepRunner,
        state: TrainState,
        prompts: list[PromptRecord],
        step: int,
        learning_rate: float,
    ) -> StepResult:
        settings = self._settings
        seed = derive_step_seed(runner.seed, step)
        prompts = [prompt for prompt in prompts for _ in range(settings.group_size)]
        episodes, episode_metrics = self.sample_and_reward(
            runner, state.params, prompts, settings.temperature, seed
        )
        rewards = episode_metrics["reward"]
        rollout = self._build_rollout(runner, state.params, prompts, episodes)
        dataset = InMemoryDataset(self._add_targets(rollout, rewards))

        batches = Batches([dataset], self._minibatch_size, seed, shuffle=settings.minibatches > 1)
        update_metrics = []
        for update in range(1, settings.passes * batches.steps_per_epoch + 1):
            batch = runner.load_batch(batches, update)
            state, device_metrics = runner.train(state, batch, step, learning_rate)
            update_metrics.append(device_metrics)
        update_metrics = jax.device_get(update_metrics)

        metrics: dict[str, Any] = {
            name: np.mean([values[name] for values in update_metrics]) for name in update_metrics[0]
        }
        metrics |= _summarize_rollout(episodes, episode_metrics)
        metrics["finite"] = all(values["finite"] for values in update_metrics)
        groups = np.ma.masked_invalid(rewards.reshape(-1, settings.group_size))
        if settings.group_size > 1:
            metrics["groups_without_signal"] = (groups.ptp(1).filled(0) == 0).mean()
        sample_indices = dict.fromkeys([int(groups.argmax()), 0, int(groups.argmin())])
        self.samples = [
            f"{format_sample(prompts[index], episodes[index])} (reward {rewards[index]:.3g})"
            for index in sample_indices
        ]
        return state, runner.load_batch(Batches([dataset], len(prompts)), 1), metrics

    def validate(
        self,
        runner: StepRunner,
        params: Params,
        batches: Batches,
        compute_metrics: ComputeMetrics | None,
        should_stop: ShouldStop,
    ) -> dict[str, float]:
        """Rewards greedy completions. `eval_loss` is the negated reward, so lower is better."""
        prompts = self.get_all_prompts(batches)
        chunk_size = max(batches.batch_size * self._settings.group_size, _MIN_EVAL_BATCH_SIZE)
        episodes = []
        chunks = []
        for start in range(0, len(prompts), chunk_size):
            chunk_episodes, chunk_metrics = self.sample_and_reward(
                runner, params, prompts[start : start + chunk_size], temperature=0, seed=0
            )
            episodes += chunk_episodes
            chunks.append(chunk_metrics)
            if should_stop():
                return {}
        episode_metrics = {
            name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]
        }
        means = _summarize_rollout(episodes, episode_metrics)
        metrics = {"loss": 0 - means["reward"]} | means  # unary minus would give -0.0
        return {f"eval_{name}": value for name, value in metrics.items()}

    def sample_and_reward(
        self,
        runner: StepRunner,
        params: Params,
        prompts: Sequence[PromptRecord],
        temperature: float,
        seed: int,
    ) -> tuple[list[Episode], dict[str, NDArray]]:
        """Samples one episode for each prompt.

        Returns:
            The episodes, and arrays of shape [episode]: the result of `Rewards`, and with tools
            the counts `tool_calls` and `tool_errors`.
        """
        assert self._rewards
        max_turns = getattr(self._settings, "tool_turns", 0)
        episodes = self.sample_episodes(
            runner, params, prompts, temperature, seed, tools=self._tools, max_tool_turns=max_turns
        )
        reward_inputs = [
            RewardInput(prompt, episode.text, episode.messages, episode.tokens)
            for prompt, episode in zip(prompts, episodes, strict=True)
        ]
        episode_metrics: dict[str, NDArray] = self._rewards(reward_inputs)
        if self._tools:
            episode_metrics |= _count_tool_results(episodes)
        return episodes, episode_metrics

    def _build_rollout(
        self,
        runner: StepRunner,
        params: Params,
        prompts: Sequence[PromptRecord],
        episodes: list[Episode],
    ) -> Batch:
        """Returns the `rollout` argument of `compute_targets`."""
        sequences = self.build_sequences(prompts, episodes)
        batches = Batches([InMemoryDataset(sequences)], self._minibatch_size)

        def score_sequences(params: Params) -> NDArray:
            steps = range(1, batches.steps_per_epoch + 1)
            scores = [runner.score(params, runner.load_batch(batches, step)) for step in steps]
            unpadded_scores = [np.asarray(padded)[: batches.batch_size] for padded in scores]
            return np.concatenate(unpadded_scores)[: len(prompts)]

        logprobs = np.zeros_like(sequences["weights"])
        logprobs[sequences["weights"] > 0] = np.concatenate([x.logprobs for x in episodes])
        has_ended = np.array([episode.finish_reason == "stop" for episode in episodes], np.float32)
        rollout = sequences | {"sampled": logprobs, "ended": has_ended}
        if self._reference_params:
            rollout["reference"] = score_sequences(params | self._reference_params)
        if self._has_value_head:
            rollout["current"] = score_sequences(params)
        return rollout

    def _add_targets(self, rollout: Batch, rewards: NDArray) -> Batch:
        targets = self._compute_targets(rollout, rewards)
        return rollout | {name: array.astype(np.float32) for name, array in targets.items()}


def _get_reference_shapes(runner: StepRunner) -> Params:
    """The reference is stored in the compute dtype."""
    step = runner.step
    return step.get_trainable_params(step.spec.get_abstract_compute_params(runner.mesh))


def _count_tool_results(episodes: Sequence[Episode]) -> dict[str, NDArray]:
    call_counts = []
    error_counts = []
    for episode in episodes:
        results = [turn["content"] for turn in episode.messages if turn["role"] == "tool"]
        call_counts.append(len(results))
        error_counts.append(sum(result.startswith(TOOL_ERROR_PREFIX) for result in results))
    return {"tool_calls": np.array(call_counts), "tool_errors": np.array(error_counts)}


def _summarize_rollout(
    episodes: Sequence[Episode], episode_metrics: dict[str, NDArray]
) -> dict[str, float]:
    means = {
        name: float(np.nanmean(values))
        for name, values in episode_metrics.items()
        if not np.isnan(values).all()
    }
    return {"reward": 0.0} | means | summarize_episodes(episodes)
