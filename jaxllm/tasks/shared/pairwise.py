"""Base classes of the preference objectives, whose examples have two sides."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from jaxllm.data.layouts.example_layouts import ExampleDataset
from jaxllm.data.layouts.examples import Examples
from jaxllm.data.layouts.pairs import PairDataset, Pairs
from jaxllm.data.layouts.sequences import Batch
from jaxllm.data.store.loss_mask import get_loss_mask
from jaxllm.data.store.token_store import TokenStore
from jaxllm.infer.device_model import DeviceModel
from jaxllm.model.decoder import Decoder
from jaxllm.tasks.shared.examples import CHAT_SETTINGS, UNPACKED_LAYOUTS, ExampleObjective
from jaxllm.tasks.shared.policy import run_policy
from jaxllm.train.objective import BatchFormat, Constraints, Defaults
from jaxllm.train.step.loss import Loss

PerExample = Float[Array, " example"]
PerSide = Float[Array, "example 2"]
ScoreReference = Callable[[], NDArray]


class PairwiseObjective(ExampleObjective):
    """An example is a chosen sequence and a rejected one.

    Attributes:
        dataset_types: The results of `detect_dataset_type` that `evaluate_examples` applies to.
    """

    constraints = Constraints(UNPACKED_LAYOUTS, CHAT_SETTINGS, requires_init=True)
    defaults = Defaults(max_epochs=1)
    batch_format = BatchFormat(unit="pairs", side_count=2)
    dataset_class: ClassVar[type[ExampleDataset]] = PairDataset
    dataset_types: ClassVar[tuple[str, ...]] = ("pairs",)

    def read_examples(self, store: TokenStore) -> Examples:
        return Pairs.from_store(store)

    @abstractmethod
    def evaluate_examples(
        self, model: DeviceModel, examples: list[NDArray], score_reference: ScoreReference
    ) -> dict[str, float]:
        """Implements `jaxllm eval` on preference data.

        Args:
            model: The model to evaluate.
            examples: Token ids with their loss masks. The two sides of an example are adjacent.
            score_reference: Loads the reference model, and returns its log-probability of each
                reply, of shape [example, 2].

        Returns:
            The means of the loss and its metrics, and the count `examples`.
        """


class ReferenceObjective(PairwiseObjective):
    """Compares the policy's `score` with a batch's `reference`, which `ReferenceScores` adds."""

    constraints = PairwiseObjective.constraints._replace(allows_fp8=False)
    defaults = Defaults(full_finetuning_lr=1e-6, lora_lr=1e-5, max_epochs=1)
    highlights_targets = True

    def score(self, model: Decoder, batch: Batch) -> Float[Array, "example side"]:
        """log p(reply | prompt)."""
        logprobs = run_policy(model, flatten_sides(batch)).logprobs
        return logprobs.sum(1).reshape(len(batch["tokens"]), -1)


def flatten_sides(batch: Batch) -> Batch:
    """Reshapes [example, 2, seq] to [2 * example, seq]. Each pair stays on its device."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)


def get_pair_mask(batch: Batch) -> PerExample:
    """Returns 1 for each pair, and 0 for padding."""
    return batch["weights"].any((1, 2)).astype(jnp.float32)


def count_reply_tokens(examples: list[NDArray]) -> NDArray:
    """Returns the reply lengths of the `examples` of `evaluate_examples`, as [example, 2]."""
    return np.reshape([get_loss_mask(example[1:]).sum() for example in examples], (-1, 2))


def to_mean_metrics(loss: Loss) -> dict[str, float]:
    sums = {"loss": loss.total, **loss.metrics}
    means = {name: float(total / loss.weight) for name, total in sums.items()}
    return means | {"examples": int(loss.weight)}
