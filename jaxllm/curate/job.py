"""Runs the stages of `stages.py` in order, and manages the output directory.

read -> filter -> pair documents -> deduplicate -> count lines -> write

The split into parts depends only on the input files, so the output is the same for any number of
workers.
"""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from jaxllm import storage
from jaxllm.config.curate import CurateConfig
from jaxllm.config.data import to_path_list
from jaxllm.console import log_info, log_warning, show_progress
from jaxllm.curate import classify, language, overlap, parts, report, stages
from jaxllm.curate.read import find_inputs
from jaxllm.errors import UserError
from jaxllm.text.files.listing import File, find_files
from jaxllm.workers import Workers, open_workers

PART_SIZE = 1 << 23  # in characters; up to 16 times larger for a large corpus
_WORK_FORMAT_VERSION = 1
_OUTPUT_NAMES = ("kept", "removed", "report.html", "config.yaml", "summary.json")
_VERSION_METADATA_KEYS = ("mtime", "ETag", "etag", "generation", "blob_id", "LastModified")
_MIN_PARALLEL_BYTES = 1 << 20  # on less input, starting processes takes longer than the work
_FILE_OVERHEAD_BYTES = 1000


def curate(
    files: str | os.PathLike | Sequence[str | os.PathLike],
    out: str | os.PathLike,
    config: CurateConfig | Mapping[str, Any] | str | Path | None = None,
    *,
    workers: int | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Extracts, filters and deduplicates documents. An interrupted job resumes when called again.

    Args:
        files: Paths, globs, directories or URLs of the input.
        out: The output directory, on a local or shared filesystem.
        config: The settings, or the path of a YAML file of them.
        workers: The number of worker processes. The default is one for each core.
        ray: The address of a Ray cluster to run on instead.

    Returns:
        The content of `summary.json`.

    Raises:
        UserError: The settings or the input are invalid, or `out` is in use.
    """
    if isinstance(config, Mapping):
        config = CurateConfig.load(**config)
    elif not isinstance(config, CurateConfig):
        config = CurateConfig.load(config)
    language.parse_languages(config.languages)  # rejects an unsupported code before any work
    patterns = (
        [str(files)] if isinstance(files, str | os.PathLike) else [str(path) for path in files]
    )
    output_directory = _resolve_output_directory(str(out), patterns)
    skipped: Counter[str] = Counter()
    inputs = find_inputs(patterns, config, skipped, str(output_directory))
    config, references = _resolve_references(config, output_directory)
    fingerprint = storage.compute_fingerprint(
        _WORK_FORMAT_VERSION,
        config.model_dump(mode="json"),
        _get_file_versions(inputs),
        {setting: _get_file_versions(paths) for setting, paths in references.items()},
        PART_SIZE,
    )

    storage.check_writable(output_directory)
    storage.check_replaceable(output_directory / ".job", storage.TOKEN_MARKER, "--out")
    storage.check_replaceable(output_directory / ".lock", setting="--out")
    work_directory = output_directory / ".jaxllm-work"
    job = stages.Job(config, work_directory / fingerprint)
    try:
        with FileLock(output_directory / ".lock", timeout=0):
            _check_existing_outputs(output_directory, fingerprint)
            if not (output_directory / "summary.json").exists():
                if not (job.directory / "summary.json").exists():
                    _run_job(job, inputs, references, skipped, workers, ray)
                storage.write_text(output_directory / ".job", fingerprint)
                for name in _OUTPUT_NAMES:
                    if (job.directory / name).exists():
                        (job.directory / name).replace(output_directory / name)
            shutil.rmtree(work_directory, ignore_errors=True)
    except Timeout:
        raise UserError(
            f"Another job is writing to {output_directory}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot use the output directory {output_directory}: {error}. "
            "Check its free space and permissions, then run again."
        ) from None
    summary = storage.read_json(output_directory / "summary.json")
    if summary["kept"] * 2 < max(summary["documents"], 1):
        log_warning(
            f"Only {summary['kept']:,} of {summary['documents']:,} documents are kept. "
            f"{output_directory}/report.html lists the reasons."
        )
    return summary


def _resolve_output_directory(out: str, patterns: list[str]) -> Path:
    directory = storage.resolve_path(out)
    if not isinstance(directory, Path):
        raise UserError(
            f"--out must be a directory on a disk, not {out}. Copy the result there afterwards."
        )
    if not patterns:
        raise UserError("There is nothing to curate. Give at least one input file.")
    for pattern in patterns:
        is_local = "://" not in pattern
        if is_local and Path(pattern).expanduser().resolve().is_relative_to(directory.resolve()):
            raise UserError(
                f"The input {pattern} is inside the output directory. Choose another --out."
            )
    return directory


def _check_existing_outputs(directory: Path, fingerprint: str) -> None:
    """Rejects a directory with another job's outputs, or with incomplete ones."""
    existing_names = [name for name in _OUTPUT_NAMES if (directory / name).exists()]
    if not existing_names:
        return
    marker = directory / ".job"
    if not marker.exists() or marker.read_text() != fingerprint:
        raise UserError(
            f"{directory / existing_names[0]} exists, and is not from these files and settings. "
            "Choose another --out."
        )
    if "summary.json" in existing_names and "kept" not in existing_names:
        raise UserError(
            f"{directory} contains a finished job, but its kept directory is missing. "
            "Choose another --out."
        )


def _get_file_versions(files: Iterable[File]) -> list[Any]:
    """Returns metadata that changes with each file. Hashing a crawl would take too long."""
    versions = []
    for file in files:
        metadata = file.info
        if _is_symlink(file):  # `info` describes the link, not its target
            metadata = {"mtime": os.path.getmtime(file.name)}
        values = [str(metadata.get(key)) for key in _VERSION_METADATA_KEYS]
        versions.append([file.name, file.size, values])
    return versions


def _is_symlink(file: File) -> bool:
    return bool(file.is_local and file.info.get("islink") and os.path.exists(file.name))


def _resolve_references(
    config: CurateConfig, output_directory: Path
) -> tuple[CurateConfig, dict[str, list[File]]]:
    """Finds the evaluation sets, classifier examples and models that `config` refers to.

    Returns:
        `config` with absolute model paths, which are valid on any node, and the files by setting.
    """
    references = {}
    if config.overlap.files:
        skipped: Counter[str] = Counter()
        references["overlap"] = find_files(to_path_list(config.overlap.files), skipped)
        if skipped:
            log_warning(
                f"overlap.files: {skipped.total():,} files of unknown format are not read, "
                "so their text may remain in the corpus."
            )
    for name in stages.CLASSIFIERS:
        section = getattr(config, name)
        if section.model:
            model_path = Path(section.model).expanduser().absolute()
            if not model_path.is_file():
                raise UserError(
                    f"{name}.model: no file at {model_path}. Download the fastText model first."
                )
            references[f"{name}.model"] = find_files([str(model_path)], Counter(), any_name=True)
            resolved_section = section.model_copy(update={"model": str(model_path)})
            config = config.model_copy(update={name: resolved_section})
        if section.positive:
            for label in ("positive", "negative"):
                patterns = to_path_list(getattr(section, label))
                files = find_inputs(patterns, config, Counter(), str(output_directory))
                references[f"{name}.{label}"] = files
    return config, references


def _prepare_filters(job: stages.Job, references: dict[str, list[File]]) -> dict[str, float]:
    """Trains the classifiers and indexes the evaluation sets.

    Returns:
        The balanced accuracy of each trained classifier.
    """
    config = job.config
    accuracy_path = job.directory / "prepared"
    if accuracy_path.exists():
        log_info(f"Resuming the job in {job.directory.parents[1]}")
        return storage.read_json(accuracy_path)
    for name in stages.STAGE_DIRECTORIES:
        (job.directory / name).mkdir(parents=True, exist_ok=True)
    if "overlap" in references:
        data_config = config.data.model_copy(update={"format": None})
        index_path = job.directory / "overlap"
        overlap.write_index(index_path, references["overlap"], config.overlap, data_config)
    accuracies = {}
    for name in stages.CLASSIFIERS:
        weights_path = job.directory / name
        if f"{name}.positive" in references:
            accuracy = classify.train_classifier(
                weights_path, references[f"{name}.positive"], references[f"{name}.negative"], config
            )
            accuracies[name] = round(accuracy, 4)
            log_info(
                f"The {name} classifier has a balanced accuracy of {accuracies[name]:.1%} "
                "on held-out examples."
            )
        elif f"{name}.model" in references:
            # Rejects an invalid model or label before the corpus is read.
            classify.load_scorer(getattr(config, name), weights_path)
    storage.write_json(accuracy_path, accuracies)
    return accuracies


def _plan_read_tasks(
    job: stages.Job, files: Sequence[File], part_size: int
) -> list[tuple[Path, list[File]]]:
    """Groups small files into one read task.

    Returns:
        Each group's directory and files. The directory's name does not depend on other files or on
        later stages, so its parts are reused when those change.
    """
    groups: list[list[File]] = []
    group_bytes = 0
    for file in files:
        if not groups or group_bytes >= part_size // 4:
            groups.append([])
            group_bytes = 0
        groups[-1].append(file)
        group_bytes += file.size + _FILE_OVERHEAD_BYTES
    read_settings = job.config.model_dump(mode="json", include={"data", "html_field"})
    tasks = []
    for group in groups:
        fingerprint = storage.compute_fingerprint(
            _WORK_FORMAT_VERSION, _get_file_versions(group), read_settings, part_size
        )
        tasks.append((job.directory.parent / "read" / fingerprint, group))
    return tasks


def _run_job(
    job: stages.Job,
    files: list[File],
    references: dict[str, list[File]],
    skipped: Counter[str],
    worker_count: int | None,
    ray_address: str | None,
) -> None:
    """Runs all stages, and writes the outputs to `job.directory`."""
    accuracies = _prepare_filters(job, references)
    input_bytes = sum(file.size for file in files)
    # The part size doubles at 2, 4, 8 and 16 GiB of input.
    part_size = PART_SIZE << min(4, (input_bytes >> 31).bit_length())
    read_tasks = _plan_read_tasks(job, files, part_size)
    if not worker_count and not ray_address and input_bytes < _MIN_PARALLEL_BYTES:
        worker_count = 1
    with open_workers(worker_count, ray_address) as workers:
        if ray_address:
            _check_shared_filesystem(job, workers)

        def read_parts() -> Iterator[Path]:
            read_files = partial(stages.read_files, job.config, part_size)
            for manifest in _map_with_progress(
                workers, "Reading and filtering", read_files, read_tasks
            ):
                skipped.update(manifest["skipped"])
                yield from manifest["parts"]

        key_counts = list(workers.map(partial(stages.filter_part, job), enumerate(read_parts())))
        filter_counts = _deduplicate_and_write(job, workers, key_counts)

    summary = filter_counts.build_summary()
    summary["skipped"] = dict(skipped)
    if accuracies:
        summary["accuracy"] = accuracies
    for name in ("kept", "removed"):
        storage.clear_unfinished(job.directory / name)
    settings = job.config.model_dump(mode="json")
    settings["data"] = job.config.data.model_dump(exclude_unset=True)
    config_yaml = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    storage.write_text(job.directory / "config.yaml", config_yaml)
    storage.write_text(job.directory / "report.html", report.render_report(summary, filter_counts))
    storage.write_json(job.directory / "summary.json", summary)


def _check_shared_filesystem(job: stages.Job, workers: Workers) -> None:
    probe_paths = [job.directory / "prepared"] * (2 * workers.size)
    if not all(workers.map(Path.exists, probe_paths)):
        raise UserError(
            f"Some nodes cannot access {job.directory.parents[1]}. "
            "Put --out on a filesystem that all nodes share."
        )


def _deduplicate_and_write(
    job: stages.Job, workers: Workers, key_counts: list[int]
) -> report.FilterCounts:
    """Runs the stages that compare documents across parts, given each part's number of LSH keys."""
    filter_counts = report.FilterCounts()
    part_count = len(key_counts)
    if not part_count:
        return filter_counts

    def run_stage(
        title: str, stage: Callable[..., Any], input_count: int, tasks: Sequence[Any]
    ) -> Iterator[Any]:
        return _map_with_progress(workers, title, partial(stage, job, input_count), tasks)

    part_indices = range(part_count)
    key_buckets = list(enumerate(parts.plan_buckets(sum(key_counts))))
    list(run_stage("Pairing documents", stages.pair_documents, part_count, key_buckets))
    line_counts = run_stage(
        "Comparing pairs", stages.deduplicate_part, len(key_buckets), part_indices
    )
    line_buckets = list(enumerate(parts.plan_buckets(sum(line_counts))))
    list(run_stage("Counting lines", stages.count_lines, part_count, line_buckets))
    for counts in run_stage("Writing", stages.write_output, len(line_buckets), part_indices):
        filter_counts.merge_counts(counts)
    return filter_counts


def _map_with_progress(
    workers: Workers, title: str, function: Callable[[Any], Any], tasks: Sequence[Any]
) -> Iterator[Any]:
    with show_progress(len(tasks), min_interval_seconds=10) as update_progress:
        update_progress(0, title)
        for completed_count, result in enumerate(workers.map(function, tasks), 1):
            update_progress(completed_count, f"{title}: {completed_count:,} of {len(tasks):,}")
            yield result
