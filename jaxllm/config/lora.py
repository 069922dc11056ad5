"""The settings of low-rank adapters, which are trained while the base weights stay frozen."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from jaxllm.config.section import Count, Positive, Section

Target = Literal["q", "k", "v", "out", "gate", "up", "down"]


def _normalize_targets(targets: Any) -> Any:
    """Translates peft's module names, and splits a comma-separated string such as `q,v`."""
    if isinstance(targets, str):
        targets = targets.split(",")
    if not isinstance(targets, list | tuple):
        return targets
    names = [str(name).strip().replace("o_proj", "out").removesuffix("_proj") for name in targets]
    return list(get_args(Target)) if names == ["all-linear"] else names


class LoraConfig(Section):
    # The rank of the adapters. If unset, all weights are trained.
    rank: Count | None = None
    # An adapter's output is scaled by `alpha / rank`.
    alpha: Positive = 32.0
    # The projections that get adapters. peft's names, such as `q_proj`, are accepted too.
    targets: Annotated[
        tuple[Target, ...], BeforeValidator(_normalize_targets), Field(min_length=1)
    ] = get_args(Target)
    # Also trains the embedding matrix and the LM head. If unset, they are trained only when chat
    # tokens are added.
    embeddings: bool | None = None
    # The dropout rate on an adapter's input.
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    # Quantizes the layers' frozen matrices to 4 bits (QLoRA).
    quantize: Literal["nf4"] | None = None
    # The dtype of the other frozen weights.
    dtype: Literal["float32", "bfloat16", "float16"] | None = None

    @property
    def scale(self) -> float:
        assert self.rank
        return self.alpha / self.rank
