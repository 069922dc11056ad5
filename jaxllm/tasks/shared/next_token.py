"""Next-token prediction."""

import jax
from jaxtyping import PRNGKeyArray

from jaxllm.data.layouts.sequences import Batch
from jaxllm.kernels.cross_entropy import compute_linear_cross_entropy
from jaxllm.model.decoder import Decoder
from jaxllm.train.objective import Objective
from jaxllm.train.step.loss import Loss, Predictions
from jaxllm.train.step.step_objective import EvaluationSpec


class NextTokenObjective(Objective):
    evaluation = EvaluationSpec(has_bits_per_byte=True)
    has_sparse_targets = False  # many tokens, such as those of prompts, need no logits

    def compute_loss(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> Loss:
        """-sum of weight * log p(target | the document's earlier tokens)."""
        hidden = model(batch["tokens"], batch["segments"], batch["positions"], key)
        total = compute_linear_cross_entropy(
            hidden,
            model.output_matrix,
            batch["targets"],
            batch["weights"],
            model.execution.max_logits_per_chunk,
            self.has_sparse_targets,
        )
        return Loss(total, batch["weights"].sum(), {})

    def predict(self, model: Decoder, batch: Batch) -> Predictions:
        """Returns the argmax token at each position. The logits are computed in chunks."""
        hidden = model(batch["tokens"], batch["segments"], batch["positions"])
        logits_per_position = len(hidden) * (model.config.vocab_size or 1)
        chunk_size = max(model.execution.max_logits_per_chunk // logits_per_position, 1)
        argmax_tokens = jax.lax.map(
            lambda x: model.logits(x).argmax(-1), hidden.swapaxes(0, 1), batch_size=chunk_size
        )
        return Predictions(argmax_tokens.T, batch["targets"], batch["weights"] > 0)
