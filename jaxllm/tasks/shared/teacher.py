"""Adds the teacher model to every batch of a distillation run."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from tokenizers import Tokenizer as Backend

from jaxllm.config import Config
from jaxllm.data.layouts.sequences import Batch
from jaxllm.errors import UserError
from jaxllm.hub.load import open_model, read_model_config
from jaxllm.infer.device_model import DeviceModel
from jaxllm.kernels import grouped
from jaxllm.kernels.attention import dispatch
from jaxllm.model.decoder import Decoder
from jaxllm.model.execution import Execution, get_attention_shape, select_grouped_matmul_kernel
from jaxllm.model.families import is_hybrid
from jaxllm.model.spec import ModelSpec, Params
from jaxllm.parallel.accelerators import get_accelerator
from jaxllm.parallel.mesh import CONTEXT
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.tasks.shared.checksum import compute_checksum
from jaxllm.text.tokenizer.tokenizer import Tokenizer
from jaxllm.train.components import BatchPreparer, Functions, RunContext, StepRunner
from jaxllm.train.device_loader import DeviceBatch
from jaxllm.train.step.gradients import FrozenModel

_MAX_EXTRA_TOKENS = 256  # a few added tokens that the student lacks are harmless


class Teacher(BatchPreparer):
    """The teacher is sharded like the student. A checkpoint stores only its checksum."""

    def __init__(self, config: Config) -> None:
        self._source = config.distill.teacher or ""
        self._precision = config.train.precision
        self._params: Params = {}
        self._checksum: int | None = None
        # The execution planner may try several meshes.
        self._abstract_models: dict[Mesh, FrozenModel] = {}
        self._grouped_kernels: dict[Mesh, grouped.GroupedMatmulKernel] = {}

    def load_models(self, mesh: Mesh, user_config: Config, functions: Functions) -> None:
        self._params = {}  # frees an earlier copy first
        saved = open_model(self._source)
        self._params = DeviceModel.from_saved(saved, self._precision, mesh).params

    def get_frozen_shapes(self, runner: StepRunner) -> Params:
        return self._get_abstract_model(runner).params

    def on_train_begin(
        self, runner: StepRunner, run: RunContext, params: Params, checkpoint: Checkpoint | None
    ) -> None:
        checksum = self._get_checksum(runner.mesh)
        if run.saved_progress.get("teacher", checksum) != checksum:
            raise UserError(
                f"{self._source} no longer has the weights that this run learned from. "
                f"Restore them, or choose a new out and add resume_from={run.config.out}."
            )

    def get_progress(self, runner: StepRunner) -> dict[str, Any]:
        return {"teacher": self._get_checksum(runner.mesh)}

    def add_frozen_models(
        self, runner: StepRunner, batch: DeviceBatch, is_abstract: bool
    ) -> DeviceBatch:
        abstract_model = self._get_abstract_model(runner)
        spec = abstract_model.spec.with_execution(
            attention=_choose_attention_kernel(runner, abstract_model.spec, batch),
            grouped_matmul=self._get_grouped_kernel(runner.mesh, abstract_model.spec),
        )
        params = abstract_model.params if is_abstract else self._params
        return batch._replace(arrays=batch.arrays | {"teacher": FrozenModel(params, spec)})

    def _get_abstract_model(self, runner: StepRunner) -> FrozenModel:
        mesh = runner.mesh
        if mesh not in self._abstract_models:
            config = read_model_config(self._source)
            if mesh.shape[CONTEXT] > 1 and is_hybrid(config):
                raise UserError(
                    "mesh.context cannot split the sequences of a teacher with DeltaNet layers. "
                    "Set mesh.context=1."
                )
            spec = ModelSpec(config, Execution(runner.step.spec.execution.precision))
            self._abstract_models[mesh] = FrozenModel(spec.get_abstract_compute_params(mesh), spec)
        return self._abstract_models[mesh]

    def _get_grouped_kernel(self, mesh: Mesh, spec: ModelSpec) -> grouped.GroupedMatmulKernel:
        if mesh not in self._grouped_kernels:
            device = mesh.devices.flat[0]
            dtype = spec.execution.dtype
            if device in jax.devices():
                kernel = select_grouped_matmul_kernel(spec.config, mesh, dtype)
            else:  # compile-only devices cannot verify a kernel
                kernel = grouped.list_grouped_matmul_kernels(get_accelerator(device), dtype)[0]
            self._grouped_kernels[mesh] = kernel
        return self._grouped_kernels[mesh]

    def _get_checksum(self, mesh: Mesh) -> int:
        """Computed in bfloat16, so that it does not depend on the run's precision."""
        if self._checksum is None:
            self._checksum = compute_checksum(list(self._params.values()), mesh, jnp.bfloat16)
        return self._checksum


def _choose_attention_kernel(
    runner: StepRunner, spec: ModelSpec, batch: DeviceBatch
) -> dispatch.AttentionKernel | None:
    """Chooses the teacher's attention kernel without verifying another one on the device.

    Returns:
        None if the student's verified kernel supports the teacher's shape, or else the
        reference implementation.
    """
    seq_len = batch.arrays["tokens"].shape[-1]
    shape = get_attention_shape(spec.config, runner.mesh, batch.micro_batch_size, seq_len, 1)
    accelerator = get_accelerator(runner.mesh.devices.flat[0])
    kernels = dispatch.list_attention_kernels(accelerator, spec.execution.dtype, shape)
    supported_kinds = {kernel.kind for kernel in kernels}
    student = runner.step.spec.execution.attention
    supports_fallback = not student.max_segments or student.fallback_kernel in supported_kinds
    return None if student.kind in supported_kinds and supports_fallback else kernels[-1]


def build_teacher(batch: Batch, student: Decoder) -> Decoder:
    """Builds the teacher of `batch`, by default with the student's attention kernel."""
    teacher: FrozenModel = batch["teacher"]
    kernel = teacher.spec.execution.attention or student.execution.attention
    return teacher.spec.with_execution(attention=kernel).build(teacher.params)


def validate_teacher(config: Config, tokenizer: Tokenizer) -> None:
    """Checks that `distill.teacher` can score the student's sequences.

    Raises:
        UserError: If it is a classifier, its context is too short, or a token id stands for
            different text in its tokenizer and in the student's `tokenizer`.
    """
    source = config.distill.teacher or ""
    teacher = open_model(source, lazy=True)
    if teacher.config.labels:
        raise UserError(
            f"The teacher {source} is a classifier, and predicts no text. Choose a language model."
        )
    if (config.data.seq_len or 0) > teacher.context_length:
        raise UserError(
            f"The teacher {source} reads {teacher.context_length:,} tokens at most. "
            "Lower data.seq_len."
        )
    student_vocab = Backend.from_str(tokenizer.spec).get_vocab()
    teacher_vocab = Backend.from_str(teacher.tokenizer.spec).get_vocab()
    mismatches = student_vocab.items() - teacher_vocab.items()
    if mismatches:
        token, token_id = min(mismatches, key=lambda item: item[1])
        raise UserError(
            f"The teacher {source} has another tokenizer: id {token_id:,} is {token!r} only for "
            "the student. Choose a teacher of the student's family that knows its chat template, "
            "or leave init and tokenizer.path unset."
        )
    if len(teacher_vocab) > len(student_vocab) + _MAX_EXTRA_TOKENS:
        raise UserError(
            f"The teacher {source} has another tokenizer, of {len(teacher_vocab):,} tokens and "
            f"not {len(student_vocab):,}."
        )
