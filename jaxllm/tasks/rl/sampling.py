"""Base classes for training on the model's own completions of prompts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxllm.config import Config
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.example_layouts import round_length
from jaxllm.data.layouts.examples import Examples
from jaxllm.data.layouts.prompts import PromptDataset, PromptRecord, Prompts, build_rollout_batch
from jaxllm.data.layouts.sequences import Batch
from jaxllm.data.prepare.corpus import Corpus
from jaxllm.data.prepare.dataset_format import DatasetFormat
from jaxllm.data.prepare.encoders import PromptEncoder
from jaxllm.data.store.token_store import TokenStore
from jaxllm.errors import UserError
from jaxllm.hub.load import get_context_length
from jaxllm.infer.episodes import Episode, run_episodes
from jaxllm.infer.model import Model, Options
from jaxllm.model.spec import Params
from jaxllm.parallel.accelerators import Topology
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.tasks.shared.examples import CHAT_SETTINGS, ExampleObjective
from jaxllm.text.chat.chat_tokenizer import set_template_defaults
from jaxllm.text.chat.conversations import read_message_texts, read_prompt
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.train.components import Rollouts, RunContext, StepRunner
from jaxllm.train.objective import BatchFormat, Constraints

_SEQ_LEN_COUNT = 4  # updates have at most this many sequence lengths, each compiled separately


class PromptObjective(ExampleObjective):
    """A sequence of an update is a prompt and a sampled completion, whose tokens have weight 1."""

    constraints = Constraints(("padded",), CHAT_SETTINGS, requires_init=True, allows_fp8=False)
    dataset_format = DatasetFormat(
        lambda tokenizer, config: PromptEncoder(tokenizer, config.data),
        partial(read_message_texts, read=read_prompt),
        is_chat=True,
    )
    batch_format = BatchFormat(unit="prompts", completion_count=1)
    dataset_class = PromptDataset

    @property
    def reserved_tokens(self) -> int:
        return self.settings.max_tokens

    def validate_config(self, config: Config) -> None:
        setting = f"objective={config.objective}"
        if config.train.tokens:
            raise UserError(
                f"{setting} cannot know how many tokens it will sample. "
                "Set train.steps or train.epochs."
            )
        if config.data.overlong == "truncate":
            raise UserError(
                f"{setting} does not support data.overlong=truncate, which would truncate "
                "prompts. Set data.overlong to drop or error."
            )

    def read_examples(self, store: TokenStore) -> Examples:
        return Prompts.from_store(store)

    def get_default_sizes(
        self, config: Config, corpus: Corpus, batch_tokens: int, topology: Topology
    ) -> dict[str, Any]:
        completions_per_step = 64 if topology.is_cpu else 256
        batch_size = completions_per_step // self.batch_format.completion_count
        sizes = super().get_default_sizes(config, corpus, batch_tokens, topology)
        return sizes | {"train.batch_size": batch_size}

    def get_planning_sizes(self, seq_len: int) -> dict[str, Any]:
        return {"train.batch_size": 256 // self.batch_format.completion_count}


class SamplingRollouts(Rollouts):
    """Samples completions of up to `max_tokens`, and lays them out as sequences."""

    tokenizer: Tokenizer  # set by `on_train_begin`

    def __init__(self, config: Config, max_tokens: int) -> None:
        assert config.data.seq_len and config.train.batch_size
        self.samples = []
        self.config = config
        self.batch_size = config.train.batch_size
        self._seq_len = config.data.seq_len
        self._max_tokens = max_tokens

    def on_train_begin(
        self, runner: StepRunner, run: RunContext, params: Params, checkpoint: Checkpoint | None
    ) -> None:
        self.tokenizer = set_template_defaults(run.tokenizer, run.config.data.template_args)

    def get_prompts(self, batches: Batches, step: int) -> list[PromptRecord]:
        """Every host reads all prompts of the step, as the sampler requires."""
        return [prompt for prompt in batches.get_batch(step)["prompt"] if prompt]

    def get_all_prompts(self, batches: Batches) -> list[PromptRecord]:
        steps = range(1, batches.steps_per_epoch + 1)
        return [prompt for step in steps for prompt in self.get_prompts(batches, step)]

    def sample_episodes(
        self,
        runner: StepRunner,
        params: Params,
        prompts: Sequence[PromptRecord],
        temperature: float,
        seed: int,
        **tool_options: Any,
    ) -> list[Episode]:
        """Disables top-k, top-p and the repetition penalty: the loss assumes the full softmax.

        Args:
            runner: The engine.
            params: The policy.
            prompts: One for each episode, the same on all hosts.
            temperature: 0 for greedy decoding.
            seed: Seeds the sampler.
            **tool_options: The `tools` and `turns` of `run_episodes`.
        """
        context_length = get_context_length(self.config)
        model = Model(runner.get_device_model(params, self.tokenizer, context_length))
        options = Options(self._max_tokens, temperature, 0, 1.0, 1.0, seed=seed)
        inputs = [(prompt.ids, prompt.conversation) for prompt in prompts]
        return run_episodes(model, inputs, options, **tool_options)

    def build_sequences(
        self, prompts: Sequence[PromptRecord], episodes: Sequence[Episode]
    ) -> Batch:
        """Concatenates each prompt with its episode.

        Returns:
            Arrays of shape [episode, seq]. Sampled tokens have weight 1, and tool results 0.
        """
        max_length = max(
            len(prompt.ids) + len(episode.tokens) - 1
            for prompt, episode in zip(prompts, episodes, strict=True)
        )
        multiple = int(round_length(-(-self._seq_len // _SEQ_LEN_COUNT)))
        seq_len = min(max_length + -max_length % multiple, self._seq_len)
        sequences = build_rollout_batch(
            [prompt.ids for prompt in prompts], [episode.tokens for episode in episodes], seq_len
        )
        weights = sequences["weights"]
        weights[weights > 0] = np.concatenate([episode.sampled_mask for episode in episodes])
        return sequences

    def build_longest_sequences(self, count: int) -> Batch:
        """Returns `count` dummy sequences of length `data.seq_len`."""
        completion = [0] * (self._seq_len - 1)
        return build_rollout_batch([[0]] * count, [completion] * count, self._seq_len)


def derive_step_seed(seed: int, step: int) -> int:
    return int(np.random.SeedSequence([seed, step]).generate_state(1)[0])


def format_sample(prompt: PromptRecord, episode: Episode) -> str:
    return f"{prompt.question[-300:]} → {episode.text}"


def summarize_episodes(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns the mean count of sampled tokens, and the fraction of truncated episodes."""
    return {
        "length": float(np.mean([len(episode.logprobs) for episode in episodes])),
        "cut_share": float(np.mean([episode.finish_reason != "stop" for episode in episodes])),
    }
