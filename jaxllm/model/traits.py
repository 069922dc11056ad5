"""The options of a family that all of its layers have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from jaxtyping import Array

from jaxllm.model.activations import silu

type Activation = Callable[[Array], Array]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a module reads of its family when it declares its parameters.

    Attributes:
        norm: The normalization layer. The gain of `rms+1` is 1 plus its weight.
        norms_input: Whether the input of the mixer and of the feed-forward block is normalized.
        norms_output: Whether their outputs are normalized.
        qk_norm: Whether queries and keys are normalized for each head, or over all heads.
        activation: The MLP's elementwise activation. A gated MLP applies it to the gate.
        up_activation: An elementwise function that a gated MLP applies to its up projection.
        gated: Whether the MLP has a gate projection.
        biased: The projections with a bias, among q, k, v, out, gate, up, down and router.
        has_sinks: Whether each attention head has a learned sink logit.
        gates_attention: Whether the query projection also yields a gate on each head's output.
        learns_positions: Whether the model has learned position embeddings.
        scales_embeddings: Whether embeddings are multiplied by the square root of `hidden_size`.
    """

    norm: Literal["rms", "rms+1", "layer"] = "rms"
    norms_input: bool = True
    norms_output: bool = False
    qk_norm: Literal["head", "all heads"] | None = None
    activation: Activation = silu
    up_activation: Activation | None = None
    gated: bool = True
    biased: tuple[str, ...] = ()
    has_sinks: bool = False
    gates_attention: bool = False
    learns_positions: bool = False
    scales_embeddings: bool = False
