"""Runs a sweep. Each point is an ordinary run with its own directory, so a sweep can resume."""

import math
from typing import Any

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.config.sweep import SweepConfig
from jaxllm.console import log_info, log_warning
from jaxllm.errors import DivergenceError, UserError
from jaxllm.model.spec import ModelSpec
from jaxllm.runs import migration
from jaxllm.scaling.analysis import Result, analyze_results, recommend_config
from jaxllm.scaling.points import Point, count_matmul_parameters, plan_points
from jaxllm.scaling.report import write_sweep_report
from jaxllm.trainer import Trainer

# When unset, these are derived from the model or the hardware. They are fixed for the entire sweep,
# because points that differ in them are not comparable.
_SHARED_KEYS = ("tokenizer.vocab_size", "data.seq_len", "train.batch_size", "train.precision")
_TARGET_HEADER = "# Written by jaxllm sweep.\n"
# Patterns that identify the files that a sweep wrote.
_SUMMARY_MARKER = r'(?s)"points": \[.*\n  "unfinished": \d'
_POINT_MARKER = r'(?s)"budget": .*"diverged": .*"config": "[0-9a-f]{32}"'


def run_sweep(config: Config, sweep: SweepConfig) -> dict[str, Any]:
    """Trains this worker's points, then analyzes and reports all finished points.

    Args:
        config: The base config of the runs. `config.out` is the sweep's directory.
        sweep: The grid and the compute budgets.

    Returns:
        The content of sweep.json.

    Raises:
        UserError: `config.out` is unset or contains other files, or there is no validation data.
    """
    if not config.out:
        raise UserError("A sweep needs a directory for its runs. Set out, as in out=sweeps/demo.")
    directory = storage.resolve_path(config.out)
    _check_sweep_directory(directory, sweep)
    first_settings = {key: values[0] for key, values in sweep.grid.items()}
    probe_config = config.replace(first_settings).replace({"out": None, "train.steps": 1})
    setup = Trainer(probe_config).setup
    if setup.eval is None:
        raise UserError(
            "A sweep compares validation losses. Set data.eval, or a data.eval_fraction above 0."
        )
    resolved_settings = setup.config.flat()
    shared_settings = {key: resolved_settings[key] for key in _SHARED_KEYS}
    if any(key.startswith("tokenizer.") for key in sweep.grid):
        del shared_settings["tokenizer.vocab_size"]
    base_config = config.replace(shared_settings)
    vocab_size = setup.corpus.tokenizer.vocab_size
    corpus_tokens = setup.train.token_count
    points = plan_points(base_config, sweep, vocab_size)
    for budget in sweep.budgets:
        max_tokens = max(
            point.config.train.tokens or 0 for point in points if point.budget == budget
        )
        _warn_of_repeated_data(budget, max_tokens, corpus_tokens)

    for index in range(sweep.index, len(points), sweep.workers):
        log_info(f"\nPoint {index + 1} of {len(points)}: {points[index].name}")
        _train_point(points[index], directory / points[index].name)

    saved_results = (_read_result(directory / point.name) for point in points)
    results = [result for result in saved_results if result]
    summary, fit = analyze_results(results)
    summary["unfinished"] = len(points) - len(results)
    if sweep.target and fit:
        tuned_config = base_config.replace(summary["best"]["settings"])
        target_config, prediction = recommend_config(tuned_config, vocab_size, sweep.target, fit)
        _warn_of_repeated_data(sweep.target, prediction["tokens"], corpus_tokens)
        name = f"target-{sweep.target:g}"
        target_config = target_config.replace({"out": str(directory / name)})
        config_path = directory / f"{name}.yaml"
        storage.write_text(config_path, _TARGET_HEADER + target_config.to_yaml())
        summary["prediction"] = prediction | {"config": str(config_path)}
    elif sweep.target:
        log_warning(
            "There are too few finished runs of different sizes and lengths to predict "
            "sweep.target."
        )
    storage.make_directory(directory)
    storage.write_json(directory / "sweep.json", summary)
    write_sweep_report(directory, summary)
    return summary


def _check_sweep_directory(directory: storage.AnyPath, sweep: SweepConfig) -> None:
    """Rejects a directory in which the results would overwrite files that no sweep wrote."""
    summary_path = directory / "sweep.json"
    storage.check_replaceable(summary_path, _SUMMARY_MARKER)
    if (directory / "report.html").exists() and not summary_path.exists():
        raise UserError(
            f"{directory} is not a sweep's directory, but contains report.html. "
            "Choose a new directory for out."
        )
    storage.check_replaceable(directory / "report.html", storage.REPORT_MARKER)
    if sweep.target:
        target_path = directory / f"target-{sweep.target:g}.yaml"
        if not migration.is_written_by_sweep(summary_path, target_path):
            storage.check_replaceable(target_path, rf"\A{_TARGET_HEADER}")


def _read_result(run_directory: storage.AnyPath) -> Result:
    """Returns a point's result, which is empty if the point has not finished."""
    path = run_directory / "point.json"
    storage.check_replaceable(path, _POINT_MARKER)
    return storage.read_json_or_none(path) or {}


def _train_point(point: Point, run_directory: storage.AnyPath) -> None:
    config_fingerprint = storage.compute_fingerprint(point.config.replace({"out": None}).flat())
    previous_result = _read_result(run_directory)
    if previous_result.get("diverged") and previous_result["config"] == config_fingerprint:
        log_info("Skipped, because it already diverged with these settings.")
        return
    trainer = Trainer(point.config.replace({"out": str(run_directory)}))
    divergence_reason = None
    try:
        metrics = trainer.train()
        if metrics["eval_loss"] > math.log(trainer.setup.corpus.tokenizer.vocab_size):
            divergence_reason = "Its loss is above that of a uniform distribution."
    except DivergenceError as error:
        metrics = {}
        divergence_reason = str(error)
    if divergence_reason:
        log_warning(f"{point.name} is excluded from the fit. {divergence_reason}")
    result = {
        "name": point.name,
        "settings": point.settings,
        "budget": point.budget,
        "diverged": divergence_reason,
        "parameters": count_matmul_parameters(ModelSpec(trainer.setup.config.model)),
        **{key: metrics.get(key) for key in ("tokens", "eval_loss", "eval_bits_per_byte")},
        "tokenizer": trainer.setup.corpus.tokenizer.fingerprint,
        "config": config_fingerprint,
    }
    storage.write_json(run_directory / "point.json", result)


def _warn_of_repeated_data(budget: float, token_count: int, corpus_tokens: int) -> None:
    if token_count > corpus_tokens:
        log_warning(
            f"A budget of {budget:g} FLOPs trains for up to {token_count / corpus_tokens:.3g} "
            "epochs. Repeated data lowers the loss less than the scaling law assumes."
        )
