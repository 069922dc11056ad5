"""Console output before, during and after a run."""

import datetime
import math
import os

from jaxllm.config import Config
from jaxllm.console import log_info, log_warning
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel import hosts
from jaxllm.parallel.mesh import get_display_shape
from jaxllm.runs.best import get_goal
from jaxllm.runs.metrics import MetricsRecord
from jaxllm.train.engine import Engine
from jaxllm.train.objective import SEQUENCES
from jaxllm.train.setup.resolved_run import ResolvedRun
from jaxllm.train.step.optimizer import to_step_count

_STATUS_METRICS = ("accuracy", "margin", "reward", "kl", "entropy", "length")
_MAX_LISTED_LABELS = 5


def log_run_summary(setup: ResolvedRun, engine: Engine) -> None:
    config = setup.config
    _log_model(config, engine.step.spec)
    for line in setup.objective.describe(config, setup.train):
        log_info(line)
    log_info(f"Rate      optimizer.lr={config.optimizer.lr:g}")
    if config.checkpoint.best:
        mode = get_goal(config.checkpoint.best, config.checkpoint.best_is)
        log_info(f"Keeps     the checkpoint with the {mode} {config.checkpoint.best}")
    _log_data(setup)
    _log_length(setup)
    _log_devices(config, engine)
    _warn_about_length(setup)
    if setup.checkpoint:
        log_info(
            f"Resuming after step {setup.completed_steps:,}, from {setup.checkpoint.directory}."
        )


def _log_model(config: Config, spec: ModelSpec) -> None:
    model = config.model
    log_info(
        f"Model     {model.family}, {spec.count_params():,} parameters: {model.num_layers} layers, "
        f"width {model.hidden_size}, vocabulary {model.vocab_size:,}"
    )
    if model.num_experts:
        active_count = sum(map(spec.count_active_params, spec.param_specs))
        log_info(
            f"Experts   {model.active_experts} of {model.num_experts}: "
            f"{active_count:,} active parameters, {spec.execution.grouped_matmul} kernel"
        )
    lora = config.lora
    if lora.rank:
        trainable_count = sum(math.prod(param.shape) for param in spec.trainable_specs.values())
        targets = ", ".join(lora.targets)
        if lora.embeddings:
            targets += " and the embeddings"
        log_info(
            f"LoRA      rank {lora.rank} on {targets}: {trainable_count:,} parameters are trained"
        )
        log_info(f"Frozen    the other weights, in {lora.quantize or lora.dtype}")
    if model.labels:
        names = [repr(label) for label in model.labels[:_MAX_LISTED_LABELS]]
        if len(model.labels) > _MAX_LISTED_LABELS:
            names.append("...")
        log_info(f"Labels    {len(model.labels):,}: {', '.join(names)}")


def _log_data(setup: ResolvedRun) -> None:
    unit = setup.objective.batch_format.unit
    source_epochs = setup.train.count_epochs(setup.steps)
    sources = zip(setup.corpus.train, setup.train.sources, source_epochs, strict=True)
    for source, dataset, epochs in sources:
        if unit == SEQUENCES:
            document_count = source.store.document_count
            noun = "document" if document_count == 1 else "documents"
            size = f"{document_count:,} {noun}, {len(source.store):,} tokens"
        else:
            size = f"{len(dataset):,} {unit}"
        log_info(f"Data      {source.name}: {size}, {epochs:.3g} epochs")
    for reason, count in setup.skipped.items():
        log_info(f"Skipped   {reason}: {count:,}")

    if not setup.eval:
        log_info("Held out  nothing, so there is no validation")
    elif unit == SEQUENCES:
        log_info(f"Held out  {setup.eval.token_count:,} tokens")
    else:
        log_info(f"Held out  {setup.eval.sequence_count:,} {unit}")


def _log_length(setup: ResolvedRun) -> None:
    batches = setup.train
    batch_format = setup.objective.batch_format
    line = f"Length    {setup.steps:,} steps of {batches.batch_size} {batch_format.unit}"
    if not batch_format.completion_count:
        final_epochs = batches.count_epochs(setup.steps)
        start_epochs = batches.count_epochs(batches.start_offset.step)
        new_tokens = sum(
            (end - start) * dataset.token_count
            for end, start, dataset in zip(final_epochs, start_epochs, batches.sources, strict=True)
        )
        token_count = batches.start_offset.tokens + round(new_tokens)
        line += f" x {setup.config.data.seq_len}, with {token_count:,} tokens"
    log_info(line)


def _log_devices(config: Config, engine: Engine) -> None:
    mesh = engine.mesh
    axes = " x ".join(f"{axis} {size}" for axis, size in get_display_shape(mesh).items())
    device_kind = mesh.local_devices[0].device_kind
    log_info(f"Devices   {mesh.size} x {device_kind} ({axes}), {config.train.precision}")
    if hosts.count_hosts() > 1:
        line = (
            f"Hosts     {hosts.count_hosts()}; the first uses {len(mesh.local_devices)} device(s)"
        )
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible_devices:
            line += f" of the {len(visible_devices.split(','))} that it sees"
        log_info(line)
    execution = engine.step.spec.execution
    log_info(
        f"Kernel    {execution.attention} attention, micro-batch {engine.step.micro_batch_size}, "
        f"remat {execution.remat}, layers {'scanned' if execution.scan else 'unrolled'}"
    )


def _warn_about_length(setup: ResolvedRun) -> None:
    source_epochs = setup.train.count_epochs(setup.steps)
    for source, epochs in zip(setup.corpus.train, source_epochs, strict=True):
        if epochs > 4:
            log_warning(
                f"{source.name} is read {epochs:.3g} times. "
                "Past four epochs a model mostly memorizes."
            )
    warmup_steps = to_step_count(setup.config.optimizer.warmup, setup.steps)
    if warmup_steps > setup.steps:
        log_warning(
            f"The warm-up ({warmup_steps:,} steps) outlasts the run, "
            "so it never reaches optimizer.lr."
        )


def format_status(record: MetricsRecord, last_step: int, seconds_per_step: float) -> str:
    fields = [f"step {record['step']:,}/{last_step:,}", f"loss {record['loss']:.3f}"]
    fields += [f"{name} {record[name]:.3f}" for name in _STATUS_METRICS if name in record]
    fields.append(f"{record['tokens_per_s']:,.0f} tokens/s")
    if record["mfu"]:
        fields.append(f"MFU {record['mfu']:.1%}")
    if record["skipped_steps"]:
        fields.append(f"{record['skipped_steps']} skipped")
    remaining_seconds = round((last_step - record["step"]) * seconds_per_step)
    fields.append(f"{datetime.timedelta(seconds=remaining_seconds)} left")
    return "  ".join(fields)


def log_evaluation(record: MetricsRecord) -> None:
    metrics = {
        key.removeprefix("eval_"): value for key, value in record.items() if key.startswith("eval_")
    }
    if "cut_share" in metrics:  # the validation loss of rollouts is only the negated reward
        del metrics["loss"]
    if metrics:
        fields = [
            f"{name.replace('bits_per_byte', 'bits/byte')} {value:.4f}"
            for name, value in metrics.items()
        ]
        log_info(f"step {record['step']:,}  validation {'  '.join(fields)}")
    for text in record.get("samples", ()):
        log_info(f"  {text!r}")  # repr keeps control characters from reaching the terminal


def warn_about_regression(records: list[MetricsRecord], step: int) -> None:
    """Warns if the validation loss at `step` is above that of the initial model."""
    initial_loss = records[0].get("initial_eval_loss") if records else None
    step_record = next((record for record in records if record["step"] == step), {})
    final_loss = step_record.get("eval_loss")
    if initial_loss is not None and final_loss is not None and final_loss > initial_loss:
        log_warning(
            "The model ended worse than it began: its validation loss went from "
            f"{initial_loss:.4f} to {final_loss:.4f}. "
            "Try a lower optimizer.lr, fewer steps or more data."
        )
