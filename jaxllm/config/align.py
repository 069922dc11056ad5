"""The settings of the post-training objectives, and of their rewards and tools."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxllm.config.section import Count, Fraction, Location, NonNegative, Positive, Section

_REWARD_KINDS = ("verifier", "function", "model", "judge")


class DpoConfig(Section):
    # The loss: DPO's sigmoid loss, or that of IPO, SimPO or ORPO.
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    # A completion's implicit reward is `beta` x the log ratio of its probability to the reference
    # model's.
    beta: Positive = 0.1
    # The fraction of pairs that are assumed to be mislabelled.
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    # SimPO's target reward margin.
    gamma: NonNegative = 0.5

    @model_validator(mode="after")
    def _validate_loss_settings(self) -> Self:
        if self.label_smoothing and self.loss in ("ipo", "orpo"):
            raise ValueError(
                f"dpo.label_smoothing does nothing with dpo.loss={self.loss}. Unset it."
            )
        if self.gamma != 0.5 and self.loss != "simpo":
            raise ValueError("dpo.gamma needs dpo.loss=simpo.")
        return self


class KtoConfig(Section):
    # A completion's implicit reward is `beta` x the log ratio of its probability to the reference
    # model's.
    beta: Positive = 0.1
    # The loss weight of a desirable completion.
    desirable_weight: Positive = 1.0
    # The loss weight of an undesirable completion.
    undesirable_weight: Positive = 1.0


class DistillConfig(Section):
    # The teacher model: a run, a Hugging Face directory or a Hub id.
    teacher: Location | None = None
    # The KL divergence: `forward` is KL(teacher, student), and `reverse` is KL(student, teacher).
    kl: Literal["forward", "reverse"] = "forward"
    # The input of both models. `samples` is on-policy: the student generates it. If unset, the
    # first record selects `text` or `chats`.
    data: Literal["text", "chats", "samples"] | None = None
    # The maximum length of a sample, in tokens.
    max_tokens: Count = 256


class RewardConfig(Section):
    # A built-in verifier of the answer.
    verifier: Literal["exact_match", "final_number"] | None = None
    # A Python reward function, written `module:function`.
    function: str | None = None
    # A reward model.
    model: Location | None = None
    # A chat model that answers `question` about the completion (an LLM judge).
    judge: Location | None = None
    # This reward's weight in the sum.
    weight: float = 1.0
    # Passes lists of messages to `function`, without first trying strings.
    messages: bool = False
    # The record's field that contains the verifier's reference answer.
    field: str = "answer"
    # The question that the judge answers with Yes or No.
    question: str = "Is the reply correct and helpful?"

    @property
    def kind(self) -> str:
        return next(kind for kind in _REWARD_KINDS if getattr(self, kind))

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        if sum(bool(getattr(self, kind)) for kind in _REWARD_KINDS) != 1:
            raise ValueError(f"Each reward has exactly one of {', '.join(_REWARD_KINDS)}.")
        if self.function and not all(self.function.rpartition(":")):
            raise ValueError(f"A reward function is written module:function, not {self.function}.")
        return self


def _expand_shorthand(value: Any, default_key: str) -> list[Any]:
    """Converts a single entry to a list, and each string entry to a mapping.

    Args:
        value: The value of a `rewards` or `tools` setting.
        default_key: The key for a string that is not of the form `module:function`.
    """
    entries = value if isinstance(value, list | tuple) else [value]
    expanded = []
    for entry in entries:
        if callable(entry):
            raise ValueError(
                "A config names a function as module:function. "
                "Pass an object to Trainer(rewards=, tools=)."
            )
        if isinstance(entry, str):
            key = "function" if ":" in entry else default_key
            entry = {key: entry}
        expanded.append(entry)
    return expanded


def _expand_rewards(value: Any) -> list[Any]:
    return _expand_shorthand(value, "verifier")


def _expand_tools(value: Any) -> list[Any]:
    return _expand_shorthand(value, "function")


class ToolConfig(Section):
    # A Python function, written `module:function`.
    function: str
    # The function's JSON schema. The Trainer fills it in, so that reading a stored config imports
    # nothing.
    json_schema: str | None = None


class RolloutConfig(Section):
    # The rewards, which are summed. A verifier or a function may be given by its name alone.
    rewards: Annotated[list[RewardConfig], BeforeValidator(_expand_rewards)] = Field(default=[])
    # The number of completions sampled for each prompt.
    group_size: Count
    # The maximum length of a completion, in tokens.
    max_tokens: Count = 256
    # The temperature for sampling and for the loss.
    temperature: Positive = 1.0
    # The clip range (epsilon): the ratio of the current policy's probability to the sampling
    # policy's is clipped to within this of 1.
    clip: Positive = 0.2
    # The coefficient of the KL divergence from the reference model. With 0, no reference model is
    # kept.
    kl: NonNegative
    # The number of update epochs over each rollout.
    passes: Count
    # The number of optimizer updates in each update epoch.
    minibatches: Count = 1


class GrpoConfig(RolloutConfig):
    group_size: Annotated[Count, Field(ge=2)] = 8
    kl: NonNegative = 0.0
    passes: Count = 1
    # A separate clip range for ratios above 1; `clip` if unset.
    clip_high: Positive | None = None
    # The loss normalization. `dr_grpo` divides by neither the completion length nor the standard
    # deviation of the rewards.
    normalize: Literal["tokens", "dr_grpo"] = "tokens"
    # The level of the importance ratio. `sequence` gives all tokens of a completion one ratio.
    ratio: Literal["token", "sequence"] = "token"
    # Excludes truncated completions from the loss (`mask_truncated_completions`).
    skip_cut: bool = False
    # The Python functions that the model may call, each written `module:function`.
    tools: Annotated[list[ToolConfig], BeforeValidator(_expand_tools)] = Field(default=[])
    # The maximum number of turns in a completion whose tool calls are executed.
    tool_turns: Count = 4


class PpoConfig(RolloutConfig):
    group_size: Count = 1
    kl: NonNegative = 0.05
    passes: Count = 4
    # The discount factor for each token.
    gamma: Fraction = 1.0
    # The lambda of generalized advantage estimation.
    gae_lambda: Fraction = 0.95
    # The clip range of a value prediction around the rollout's value.
    value_clip: Positive = 0.2
    # The coefficient of the value loss.
    value_weight: NonNegative = 0.1
