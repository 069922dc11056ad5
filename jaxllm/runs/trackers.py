"""Logs a run's metrics to metrics.jsonl, TensorBoard, and Weights & Biases."""

import math
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.errors import TrainingError, UserError
from jaxllm.parallel import hosts
from jaxllm.runs.metrics import MetricsRecord, append_metrics, read_metrics, write_metrics
from jaxllm.runs.run_directory import RunDirectory

_UPLOAD_INTERVAL_SECONDS = 60

# Takes a record, and whether it must be in persistent storage when the call returns.
MetricsLogger = Callable[[MetricsRecord, bool], None]


@contextmanager
def open_trackers(
    run: RunDirectory, config: Config, completed_steps: int
) -> Iterator[MetricsLogger]:
    """Opens the trackers that `config.track` enables.

    Args:
        run: The run directory.
        config: The run's resolved config.
        completed_steps: The step that the run resumes after, or 0.

    Yields:
        The function `log(record, durable)`. All hosts must call it, and the primary host writes.
    """
    loggers: list[MetricsLogger] = []

    def open_loggers() -> None:
        if config.track.wandb:
            loggers.append(stack.enter_context(_open_wandb(run, config)))
        if isinstance(run.path, Path):
            log_directory = run.path
        else:
            log_directory, upload = stack.enter_context(_open_local_mirror(run))
        loggers.append(partial(append_metrics, log_directory / run.metrics.name))
        if config.track.tensorboard:
            event_directory = log_directory / run.tensorboard.name
            loggers.append(stack.enter_context(_open_tensorboard(event_directory, completed_steps)))
        if storage.is_in_bucket(run.path):
            loggers.append(upload)

    def log_on_primary(record: MetricsRecord, durable: bool) -> None:
        try:
            for logger in loggers:
                logger(record, durable)
        except OSError as error:
            raise TrainingError(
                f"Writing the metrics in {run.path} failed: {error}. "
                "Remove the cause, and run again to resume."
            ) from error

    def log(record: MetricsRecord, durable: bool) -> None:
        hosts.run_on_primary_and_broadcast(lambda: log_on_primary(record, durable))

    with ExitStack() as stack:
        hosts.run_on_primary_and_broadcast(open_loggers)
        yield log


@contextmanager
def _open_local_mirror(run: RunDirectory) -> Iterator[tuple[Path, MetricsLogger]]:
    """Mirrors the logs of a run in a bucket, where files cannot be appended to.

    Yields:
        A temporary directory for the logs, and a logger that uploads it periodically.
    """
    last_upload_time = -math.inf

    def upload(record: MetricsRecord, durable: bool) -> None:
        nonlocal last_upload_time
        if not durable and time.monotonic() - last_upload_time <= _UPLOAD_INTERVAL_SECONDS:
            return
        run.check_owned()
        for path in filter(Path.is_file, directory.rglob("*")):
            target = run.path / path.relative_to(directory).as_posix()
            with storage.write_atomically(target) as staging_path:
                shutil.copyfile(path, staging_path)
        last_upload_time = time.monotonic()

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_metrics(directory / run.metrics.name, read_metrics(run.metrics))
        yield directory, upload


@contextmanager
def _open_tensorboard(directory: Path, completed_steps: int) -> Iterator[MetricsLogger]:
    """Writes events synchronously.

    The thread of `SummaryWriter` would hide a full disk, and then block the run forever.
    """
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import RecordWriter

    directory.mkdir(exist_ok=True)
    path = directory / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
    writer = RecordWriter(str(path))

    def write_event(**fields: Any) -> None:
        writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        writer.flush()

    def log(record: MetricsRecord, durable: bool) -> None:
        values = [
            Summary.Value(tag=key, simple_value=value)
            for key, value in _select_scalars(record).items()
            if key != "step"
        ]
        write_event(step=record["step"], summary=Summary(value=values))

    try:
        write_event(file_version="brain.Event:2")
        # Makes TensorBoard discard the steps that an earlier launch logged after its checkpoint.
        write_event(step=completed_steps + 1, session_log=SessionLog(status=SessionLog.START))
        yield log
    finally:
        with suppress(OSError):  # `log` has already raised it
            writer.close()


@contextmanager
def _open_wandb(run: RunDirectory, config: Config) -> Iterator[MetricsLogger]:
    import wandb

    try:
        tracker = wandb.init(
            project=config.track.wandb,
            name=run.path.name,
            id=run.get_run_id(),
            resume="allow",
            config=config.model_dump(mode="json"),
            dir=run.path if isinstance(run.path, Path) else storage.get_cache_directory("wandb"),
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    with tracker:
        # The built-in step of wandb cannot decrease, whereas that of a resumed run does.
        tracker.define_metric("*", step_metric="step")
        yield lambda record, durable: tracker.log(_select_scalars(record))


def _select_scalars(record: MetricsRecord) -> MetricsRecord:
    return {key: value for key, value in record.items() if isinstance(value, int | float)}
