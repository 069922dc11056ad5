"""The settings of the training loop and the optimizer."""

from typing import Literal, Self

from pydantic import model_validator

from jaxllm.config.section import Count, Fraction, FractionBelowOne, NonNegative, Positive, Section

RUN_LENGTH_KEYS = ("steps", "epochs", "tokens")


class InitialWeights(Section):
    # The standard deviation of the initial embeddings; 0.02 if unset.
    embedding_std: Positive | None = None
    # Initializes the output projections to zero, so that each layer starts as the identity.
    zero_outputs: bool = False


class TrainConfig(Section):
    # The global batch size: the number of sequences in one update. If unset, it is derived from the
    # data.
    batch_size: Count | None = None
    # The number of sequences that a device processes at once. Gradients accumulate over
    # micro-batches.
    micro_batch_size: Count | Literal["auto"] = "auto"
    # The run's length in steps. Set at most one of `steps`, `epochs` and `tokens`.
    steps: Count | None = None
    # The run's length in epochs.
    epochs: Positive | None = None
    # The run's length in tokens.
    tokens: Count | None = None
    # The compute dtype. `auto` is float32 on a CPU, and bfloat16 elsewhere.
    precision: Literal["auto", "float32", "bfloat16", "fp8"] = "auto"
    # The rematerialization (gradient checkpointing) policy: which activations are saved for the
    # backward pass. `auto` selects one that fits in memory.
    remat: Literal["auto", "none", "projections", "attention", "qkv", "full", "offload"] = "auto"
    # Compiles the layers as a `scan` loop. `auto` does so on TPUs or with remat.
    scan_layers: bool | Literal["auto"] = "auto"
    # The memory limit of a step on each device, in GiB; the device's capacity if unset.
    memory_gib: Positive | None = None
    initial: InitialWeights = InitialWeights()
    # The number of steps between metrics records.
    log_every: Count = 10
    # The number of steps between evaluations. If unset, a run has ten, or one every 1,000 steps if
    # that is more, limited to about a tenth of its time.
    eval_every: Count | Literal["epoch"] | None = None
    # Prompts to sample from at each evaluation. If unset, pretraining uses two empty prompts.
    sample_prompts: list[str] | None = None
    # The first and last step of a JAX profiler trace.
    profile: tuple[Count, Count] | None = None

    @model_validator(mode="after")
    def _validate_run_length(self) -> Self:
        keys = [f"train.{name}" for name in RUN_LENGTH_KEYS if getattr(self, name) is not None]
        if len(keys) > 1:
            raise ValueError(f"{' and '.join(keys)} each set the length of the run. Keep one.")
        return self

    @model_validator(mode="after")
    def _validate_profile(self) -> Self:
        if self.profile and self.profile[0] > self.profile[1]:
            raise ValueError("train.profile is [first step, last step], in that order.")
        return self


class LearningRateScales(Section):
    """Learning rate multipliers, by parameter role."""

    # Multiplies the learning rate of the embeddings, but not their weight decay. 0 freezes them.
    embedding: NonNegative = 1.0
    # Multiplies the learning rate of the layers' matrices, in the same way.
    matrix: NonNegative = 1.0
    # Multiplies the learning rate of the normalization layers, in the same way.
    norm: NonNegative = 1.0
    # Multiplies the learning rate of the LM head, in the same way.
    head: NonNegative = 1.0


class OptimizerConfig(Section):
    # The optimizer.
    name: Literal["adamw", "muon"] = "adamw"
    # The peak learning rate. With `init`, the objective sets a lower default.
    lr: NonNegative = 1e-3
    lr_scale: LearningRateScales = LearningRateScales()
    # Enables muP, with this as the base width: the `hidden_size` at which `lr` was tuned.
    mup_width: Count | None = None
    # The learning rate schedule after the warm-up. `wsd` (warmup-stable-decay) is constant, and
    # then decays linearly.
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    # The length of the warm-up: a fraction of the run if below 1, and otherwise a number of steps.
    warmup: NonNegative = 0.03
    # The length of the decay phase of `wsd`, in the same units as `warmup`.
    decay: Positive = 0.2
    # The learning rate at the end of the decay, as a fraction of `lr`.
    final_lr_ratio: Fraction = 0.0
    # AdamW's decay rates for the first and second moments.
    betas: tuple[FractionBelowOne, FractionBelowOne] = (0.9, 0.95)
    # Muon's momentum.
    momentum: FractionBelowOne = 0.95
    # AdamW's epsilon.
    eps: Positive = 1e-8
    # The weight decay of all parameters except norms and biases. With `init`, the default is 0.
    weight_decay: NonNegative = 0.1
    # The global norm to which gradients are clipped. 0 disables clipping.
    max_grad_norm: NonNegative = 1.0
