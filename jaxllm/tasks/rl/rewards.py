"""The rewards of GRPO and PPO: verifiers, the user's functions, reward models and judges."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxllm.config.align import RewardConfig
from jaxllm.errors import RewardError, TrainingError, UserError
from jaxllm.hub.load import open_model
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.graders import Judge, RewardModel
from jaxllm.parallel import hosts
from jaxllm.tasks.rl.functions import resolve_function
from jaxllm.tasks.rl.reward_function import RewardFunction, RewardInput
from jaxllm.text.chat import verifiers
from jaxllm.text.records.fields import get_field
from jaxllm.train.components import Functions

Scorer = Callable[[Sequence[RewardInput]], Any]
_RESUME_HINT = "Remove the cause, and run the same command to resume."
# A verifier fails only on an answer that an earlier release stored, and a run cannot resume with
# different data.
_BRANCH_HINT = (
    "Repair that record in a copy of the data. "
    "Then set data.train=COPY resume_from=THIS_RUN, and a new out."
)


class Rewards:
    """The weighted sum of several rewards. Reward models and judges are loaded onto `mesh`."""

    def __init__(
        self, configs: Sequence[RewardConfig], mesh: Mesh, functions: Functions | None = None
    ) -> None:
        self._scorers: dict[str, tuple[RewardConfig, Scorer]] = {}
        for number, config in enumerate(configs, 1):
            name = config.verifier or (config.function or config.kind).rpartition(":")[2]
            if name in self._scorers:
                name = f"{name}_{number}"
            self._scorers[name] = (config, _build_scorer(config, mesh, functions or {}))

    def __call__(self, inputs: Sequence[RewardInput]) -> dict[str, NDArray[np.float64]]:
        """Scores completions. All hosts must call it together.

        Returns:
            Arrays of shape [completion]: `reward`, the weighted sum, and with several rewards
            also each `reward_NAME`. NaN means that a reward does not apply, or in the sum that
            none does.

        Raises:
            RewardError: If a reward raises an exception or returns an invalid value.
        """
        has_several = len(self._scorers) > 1
        total = np.zeros(len(inputs))
        named_rewards = {}
        for name, (config, scorer) in self._scorers.items():
            hint = _BRANCH_HINT if config.verifier else _RESUME_HINT
            score = partial(_run_scorer, name, scorer, inputs, hint, has_several)
            try:
                # A model needs the devices of all hosts. A function may be nondeterministic.
                is_model = config.model or config.judge
                scores = score() if is_model else hosts.run_on_primary_and_broadcast(score)
            except TrainingError as error:
                raise RewardError(str(error)) from error
            values = np.array(scores, float)
            named_rewards[f"reward_{name}"] = values
            total += config.weight * np.nan_to_num(values)
        total[np.isnan(np.stack(list(named_rewards.values()))).all(0)] = np.nan
        return {"reward": total, **named_rewards} if has_several else {"reward": total}


def _run_scorer(
    name: str, scorer: Scorer, inputs: Sequence[RewardInput], hint: str, has_several: bool
) -> list[float | None]:
    """Calls `scorer` and validates its result. An error names the completion that causes it.

    Args:
        name: The reward's name in messages.
        scorer: Maps `inputs` to a number for each.
        inputs: The completions.
        hint: Ends an error message, with advice on how to continue the run.
        has_several: Whether the run has other rewards too.

    Returns:
        A finite number for each completion, or None where the reward does not apply.
    """

    def make_error(item: RewardInput, reason: str) -> TrainingError:
        return TrainingError(
            f"The reward {name} {reason}, on {item.prompt.name} with the completion "
            f"{item.completion[:200]!r}. {hint}"
        )

    try:
        values = list(scorer(inputs))
    except Exception as batch_error:
        for item in inputs:
            try:
                scorer([item])
            except Exception as error:
                raise make_error(item, f"raised {type(error).__name__}: {error}") from error
        raise TrainingError(
            f"The reward {name} gave no list of numbers for {len(inputs)} completions, and raised "
            f"{type(batch_error).__name__}: {batch_error}. No one of them makes it fail by itself."
        ) from batch_error
    if len(values) != len(inputs):
        raise UserError(
            f"The reward {name} gave {len(values)} numbers for {len(inputs)} completions. "
            "Give one each."
        )
    # From a single function of strings, None more probably means a missing `return`.
    allows_none = has_several or getattr(scorer, "expects_messages", False)
    for item, value in zip(inputs, values, strict=True):
        is_finite = hasattr(value, "__float__") and np.ndim(value) == 0 and math.isfinite(value)
        if not (is_finite or (allows_none and value is None)):
            raise make_error(item, f"gave {repr(value)[:60]}, which is no finite number")
    return [None if value is None else float(value) for value in values]


def _build_scorer(config: RewardConfig, mesh: Mesh, functions: Functions) -> Scorer:
    if config.function:
        function = resolve_function(config.function, "reward", functions)
        return RewardFunction(function, config.messages)
    if config.verifier:
        verify = getattr(verifiers, config.verifier)
        return lambda inputs: [
            verify(item.completion, get_field(item.prompt.fields, config.field)) for item in inputs
        ]
    source = config.model or config.judge or ""
    model = DeviceModel.from_saved(open_model(source), mesh=mesh)
    try:
        grader = RewardModel(model) if config.model else Judge(model, config.question)
    except UserError as error:
        raise UserError(f"{source} cannot give rewards: {str(error).rstrip('.')}.") from None
    return lambda inputs: grader(
        [item.prompt.conversation.with_reply(item.completion) for item in inputs]
    )
