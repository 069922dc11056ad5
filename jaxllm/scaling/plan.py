"""Estimates a run's memory and time on named hardware, without an accelerator or weights."""

from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxllm import storage
from jaxllm.config import Config, MeshConfig
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.prompts import InMemoryDataset
from jaxllm.data.layouts.sequences import Batch, build_segments
from jaxllm.errors import UserError
from jaxllm.hub.init import inherit_model_config, open_init_source
from jaxllm.hub.load import read_model_config
from jaxllm.model.accounting import count_flops_per_token
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel.accelerators import Topology
from jaxllm.parallel.mesh import get_display_shape
from jaxllm.scaling.aot_compile import compile_for_topology
from jaxllm.scaling.collectives import count_collective_bytes
from jaxllm.tasks import get_objective
from jaxllm.text.files.listing import MissingFilesError, find_files
from jaxllm.text.tokenizer.pretrained import load_tokenizer
from jaxllm.train.objective import Objective
from jaxllm.train.planning.execution_planner import ExecutionPlan, ExecutionPlanner, Workload
from jaxllm.train.setup.run_setup import resolve_run

TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022
_MAX_DATA_BYTES = 500_000_000  # tokenizing more would make a plan slow
# fp8 doubles only the matmuls' peak. A Llama of 1B parameters was measured 1.2 times as fast.
_FP8_SPEEDUP = 1.2


class PlannedRun(NamedTuple):
    config: Config  # with every size resolved
    objective: Objective
    batches: Batches
    steps: int | None  # None if it depends on data that was not read
    assumptions: list[str]


def plan_run(
    config: Config,
    hardware: str = "h100x8",
    mfu: float = 0.4,
    compile: bool = False,
    hlo: Path | None = None,
) -> dict[str, Any]:
    """Implements `jaxllm plan`.

    Args:
        config: The run's settings.
        hardware: An accelerator's name and a device count.
        mfu: The assumed fraction of the peak FLOP/s.
        compile: Whether to compile the train step, and report the compiler's memory count.
        hlo: With `compile`, the file that receives the compiled program.

    Returns:
        The result that `--json` prints.
    """
    topology = Topology.from_name(hardware)
    if not 0 < mfu <= 1:
        raise UserError(f"--mfu is a fraction of the peak, as in 0.4, so it cannot be {mfu}.")
    if hlo:
        storage.check_replaceable(hlo, r"\AHloModule ", "--hlo")
        storage.check_writable(hlo.absolute().parent)
    program = ""
    with compile_for_topology(topology) if compile else nullcontext(topology) as target:
        run = _resolve_run_from_data(config, topology) or _assume_run(config, topology)
        planner, plan = _plan_execution(run, target, compile)
        if compile:
            batch = plan.engine.get_abstract_batch(planner.workload.batches)
            program = plan.engine.compile_train_step(batch).as_text() or ""
    if hlo:
        with storage.report_write_errors(hlo):
            hlo.write_text(program, encoding="utf-8")

    step = plan.engine.step
    execution = step.spec.execution
    assumptions = list(run.assumptions)
    context_size = planner.mesh.shape["context"]
    if config.mesh.context == "auto" and context_size > 1:
        assumptions.insert(
            0, f"mesh.context={context_size}, as a sequence does not fit on one device."
        )
    if not execution.attention.is_reference:
        assumptions.append(
            f"The {execution.attention.kind} attention kernel passes its check at start-up, "
            "and is the fastest."
        )
    flops_per_second = mfu * topology.device_count * topology.accelerator.tflops * 1e12
    devices_per_slice = topology.device_count // topology.slice_count
    return {
        "hardware": hardware,
        "devices": topology.device_count,
        **_estimate_cost(run, step.spec, flops_per_second),
        "mesh": get_display_shape(planner.mesh),
        "micro_batch_size": step.micro_batch_size,
        "remat": execution.remat,
        "gathered_once": execution.gather_policy,
        "scan_layers": execution.scan,
        "precision": run.config.train.precision,
        "kernel": execution.attention.kind,
        "grouped_matmul": execution.grouped_matmul if run.config.model.num_experts else None,
        "memory": plan.memory | {"total": plan.total_bytes},
        "memory_limit": planner.memory_limit,
        "memory_verified": compile,
        "fits": planner.fits(plan),
        "advice": None if planner.fits(plan) else planner.get_advice(plan),
        "collectives": count_collective_bytes(program, devices_per_slice) if program else None,
        "mfu": mfu,
        "assumed": assumptions,
    }


def _plan_execution(
    run: PlannedRun, topology: Topology, compile: bool
) -> tuple[ExecutionPlanner, ExecutionPlan]:
    """Shards the weights across nodes only if they do not fit within one."""
    workload = Workload.from_objective(run.config, run.objective, run.batches)
    planner, plan = ExecutionPlanner(run.config, workload, topology).find_best_plan(compile)
    if planner.fits(plan) or planner.mesh.shape["data"] == 1 or run.config.mesh != MeshConfig():
        return planner, plan
    config = run.config.replace({"mesh.data": 1})
    return ExecutionPlanner(config, workload, topology).find_best_plan(compile)


def _estimate_cost(run: PlannedRun, spec: ModelSpec, flops_per_second: float) -> dict[str, Any]:
    """Counts padding like any token. With rollouts, the time is not estimated."""
    config = run.config
    assert config.data.seq_len
    completion_count = run.objective.batch_format.completion_count
    sampled_steps = np.linspace(1, run.steps or 1, 50).astype(int).tolist()
    sizes = [run.batches.get_batch(step, range(1))["tokens"].size for step in sampled_steps]
    tokens_per_step = float(np.mean(sizes)) * run.batches.batch_size * (completion_count or 1)
    active_params = sum(map(spec.count_active_params, spec.param_specs))
    optimal_tokens = TOKENS_PER_PARAMETER * active_params
    steps = run.steps
    if steps is None and not (config.init or config.resume_from):
        steps = -(-optimal_tokens // int(tokens_per_step))
    tokens = config.train.tokens or (steps and round(steps * tokens_per_step))
    flops_per_token = count_flops_per_token(spec, config.data.seq_len)
    flops = tokens and float(tokens * flops_per_token)
    if config.train.precision == "fp8":
        flops_per_second *= _FP8_SPEEDUP
    return {
        "parameters": spec.count_params(),
        "active_parameters": active_params,
        "compute_optimal_tokens": optimal_tokens,
        "tokens": tokens,
        "steps": steps,
        "batch_size": run.batches.batch_size,
        "seq_len": config.data.seq_len,
        "training_flops": flops,
        "tokens_per_s": None if completion_count else flops_per_second / flops_per_token,
        "hours": flops / flops_per_second / 3600 if flops and not completion_count else None,
    }


def _resolve_run_from_data(config: Config, topology: Topology) -> PlannedRun | None:
    """Resolves the run as `train` would, which leaves its token stores in the cache.

    Returns:
        None if the data determines no size, is missing, or exceeds `_MAX_DATA_BYTES`.
    """
    train = config.train
    if config.data.seq_len and train.batch_size and (train.steps or train.tokens):
        return None
    paths = [path for source in config.data.sources for path in source]
    with suppress(MissingFilesError):
        files = find_files(paths, Counter(), bool(config.data.format), flat=True)
        if files and sum(file.size for file in files) <= _MAX_DATA_BYTES:
            config = config.replace({"out": None, "track.wandb": None})
            setup = resolve_run(config, None, get_objective, topology)
            return PlannedRun(setup.config, setup.objective, setup.train, setup.steps, [])
    return None


def _assume_run(config: Config, topology: Topology) -> PlannedRun:
    """Assumes a large corpus for the sizes that the config leaves to the data."""
    if config.resume_from:
        config = open_init_source(config).config
    elif config.init:
        model = read_model_config(config.init)
        vocab_size = config.tokenizer.vocab_size or model.vocab_size or 0
        config = inherit_model_config(config, model, model.context_length or 0, vocab_size)
    objective = get_objective(config)
    config, assumptions = _assume_sizes(config, objective, topology)
    train = config.train
    seq_len = config.data.seq_len
    assert seq_len and train.batch_size

    batch_format = objective.batch_format
    document_count = 2
    if batch_format.typical_document_length:
        document_count += seq_len // batch_format.typical_document_length
    assumptions.append(f"A sequence holds up to {document_count} documents, padding included.")
    example = _build_dummy_example(seq_len, document_count, batch_format.side_count)
    batches = Batches([InMemoryDataset(example)], train.batch_size)

    steps = train.steps
    if not steps and train.tokens:
        steps = -(-train.tokens // (train.batch_size * example["tokens"].size))
    if not steps:
        length = "unknown" if config.init or config.resume_from else "compute-optimal"
        assumptions.append(
            f"The length is {length}. Set train.steps or train.tokens, "
            f"or data.train to at most {_MAX_DATA_BYTES / 1e6:.0f} MB."
        )
    return PlannedRun(config, objective, batches, steps, assumptions)


def _assume_sizes(
    config: Config, objective: Objective, topology: Topology
) -> tuple[Config, list[str]]:
    """Returns `config` with every size set, and a sentence for each size that was assumed."""
    model = config.model
    vocab_size = model.vocab_size
    if not vocab_size:
        path = config.tokenizer.path
        vocab_size = load_tokenizer(path).vocab_size if path else config.tokenizer.vocab_size
    seq_len = config.data.seq_len or min(1024, model.context_length or 1024)
    defaults = objective.get_planning_sizes(seq_len)
    defaults |= {
        "model.vocab_size": vocab_size or min(32 * model.hidden_size, 32_768),
        "data.seq_len": seq_len,
        "train.batch_size": max(defaults["train.batch_size"], topology.device_count),
    }
    user_settings = config.flat() | {"model.vocab_size": vocab_size}
    assumptions = [
        f"{key}={value}, which the data would decide."
        for key, value in defaults.items()
        if not user_settings[key]
    ]
    settings = {key: user_settings[key] or value for key, value in defaults.items()}
    settings["train.precision"] = config.train.precision.replace("auto", "bfloat16")
    return config.replace(settings), assumptions


def _build_dummy_example(seq_len: int, document_count: int, side_count: int) -> Batch:
    """Returns arrays of shape [1, seq], or [1, side, seq] with several sides."""
    document_starts = np.arange(document_count) * seq_len // document_count
    is_start = np.isin(np.arange(seq_len), document_starts)[None]
    tokens = np.zeros(is_start.shape, np.int32)
    example: dict[str, Any] = {
        "tokens": tokens,
        "weights": np.ones(is_start.shape, np.float32),
        "targets": tokens,
        **build_segments(is_start, np.array([seq_len], np.int32)),
    }
    if side_count == 1:
        return example
    return {name: np.stack([array] * side_count, 1) for name, array in example.items()}
