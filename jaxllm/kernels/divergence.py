"""The KL divergence between two models' next-token distributions, a chunk of tokens at a time."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.kernels.cross_entropy import ChunkResult, sum_chunked_loss
from jaxllm.kernels.lm_head import HeadMatrix, HeadShard, Hidden, Logits, PerToken
from jaxllm.kernels.weight import Weight

HiddenAndHead = tuple[Hidden, HeadMatrix | Weight]


def compute_kl_divergence(
    student: HiddenAndHead,
    teacher: HiddenAndHead,
    weights: PerToken,
    max_logits_per_chunk: int,
    reverse: bool,
) -> Float[Array, ""]:
    """Computes the distillation loss. Only `student` gets gradients.

    The LM heads may differ in their unused rows. Those that the student lacks are excluded from
    the teacher's softmax.

    Args:
        student: the final hidden states, [*tokens, hidden_size], and the LM head.
        teacher: the same of the teacher.
        weights: loss weights, [*tokens].
        max_logits_per_chunk: the largest number of logits that exist at a time, over both models.
        reverse: selects KL(student || teacher) instead of KL(teacher || student).

    Returns:
        The weighted sum of the divergences of all tokens.
    """

    def compute_chunk(
        training: bool,
        student_head: HeadShard,
        teacher_head: HeadShard,
        student_hidden: Hidden,
        teacher_hidden: Hidden,
        weights: PerToken,
    ) -> ChunkResult:
        if reverse:  # a token that the teacher lacks would make the divergence infinite
            student_head = dataclasses.replace(student_head, vocab_size=teacher_head.vocab_size)
        student_logits = student_head.compute_logits(student_hidden, in_float32=True)
        teacher_logits = teacher_head.compute_logits(teacher_hidden, in_float32=True)
        student_logprobs = _compute_log_softmax(student_head, student_logits)
        teacher_logprobs = _compute_log_softmax(teacher_head, teacher_logits)
        if reverse:
            kl = _compute_kl(student_head, student_logprobs, teacher_logprobs)
            log_ratio = student_logprobs - teacher_logprobs
            d_logits = jnp.exp(student_logprobs) * (log_ratio - kl[:, None])
        else:
            kl = _compute_kl(student_head, teacher_logprobs, student_logprobs)
            d_logits = jnp.exp(student_logprobs) - jnp.exp(teacher_logprobs)
        if not training:
            return (kl * weights, None), None
        d_hidden, d_head = student_head.backpropagate(
            student_hidden, student_logits, d_logits, weights
        )
        return (kl * weights, d_hidden), d_head

    student_hidden, student_head = student
    teacher_hidden, teacher_head = teacher
    lm_heads = [student_head, teacher_head]
    return sum_chunked_loss(
        compute_chunk, max_logits_per_chunk, True, lm_heads, student_hidden, teacher_hidden, weights
    )


def _compute_log_softmax(head: HeadShard, logits: Logits) -> Logits:
    return head.mask_padding(logits) - head.compute_logsumexp(logits)[:, None]


def _compute_kl(head: HeadShard, log_p: Logits, log_q: Logits) -> PerToken:
    return head.sum_over_shards((jnp.exp(log_p) * (log_p - log_q)).sum(1))
