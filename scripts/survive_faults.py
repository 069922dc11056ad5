"""Checks that after SIGKILLs, a flipped bit or a full disk, a run resumes to the same weights.

    python scripts/survive_faults.py [--kills 50] [--small-disk DIR] [--lora]

DIR is an empty directory on a filesystem of 20 to 200 MB, which this script fills. To create one:

    mount -t tmpfs -o size=32m tmpfs DIR
"""

import argparse
import itertools
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from jaxllm import Config, Trainer, TrainingError, console
from jaxllm.runs.run_directory import RunDirectory

CHECKPOINT_INTERVAL = 4
STARTUP_KILL_FRACTION = 0.2  # The other kills come at a random time after a save has begun.


def run_training(config: Config) -> None:
    console.mute_console()
    try:
        Trainer(config).train()
    except TrainingError as error:
        sys.exit(f"  the run failed: {error}")


def start_training(config: Config) -> BaseProcess:
    """Forks, to avoid repeating the imports. The parent process never starts a JAX backend."""
    process = multiprocessing.get_context("fork").Process(target=run_training, args=(config,))
    process.start()
    return process


def wait_until(condition: Callable[[], object], process: BaseProcess) -> None:
    """Returns when `condition` is true or `process` has exited."""
    while process.is_alive() and not condition():
        time.sleep(0.002)


def train_to_completion(config: Config) -> None:
    process = start_training(config)
    process.join()
    assert process.exitcode == 0, f"the run {config.out} exited with {process.exitcode}"


def is_saving(run: RunDirectory) -> bool:
    return any(run.checkpoints.glob(".*.unfinished"))


def has_begun_saving(run: RunDirectory, start_time: float, skip_first_save: bool) -> bool:
    """Whether the process that was started at `start_time` is writing a checkpoint."""
    has_started = run.metrics.exists() and run.config.stat().st_mtime > start_time
    if not has_started or not is_saving(run):
        return False
    return not skip_first_save or bool(run.list_steps())


def get_min_save_interval(finished_run: Path) -> float:
    manifests = finished_run.glob("checkpoints/[0-9]*/manifest.json")
    save_times = sorted(path.stat().st_mtime for path in manifests)
    return min(later - earlier for earlier, later in itertools.pairwise(save_times))


def kill_repeatedly(config: Config, kill_count: int, save_seconds: float) -> None:
    """Starts the run and sends it SIGKILL, repeatedly.

    Args:
        config: The run's settings.
        kill_count: The number of kills. The second half let the first checkpoint complete.
        save_seconds: The time between two saves, which scales the random delay before a kill.
    """
    run = RunDirectory(str(config.out))
    rng = random.Random(0)
    kills_during_save = 0
    kills_during_first_save = 0
    for kill_index in range(kill_count):
        start_time = time.time()
        waits_for_save = rng.random() > STARTUP_KILL_FRACTION
        process = start_training(config)
        if waits_for_save:
            skip_first_save = kill_index >= kill_count // 2
            wait_until(partial(has_begun_saving, run, start_time, skip_first_save), process)
        time.sleep(rng.uniform(0, 1.5 * save_seconds))
        assert process.is_alive(), "the run ended before the last kill"
        process.kill()
        process.join()
        if waits_for_save and is_saving(run):
            kills_during_save += 1
        if waits_for_save and not run.list_steps():
            kills_during_first_save += 1
    print(
        f"{kill_count} kills, {kills_during_save} of them during a save and "
        f"{kills_during_first_save} during the first; checkpoints {run.list_steps()} remain",
        flush=True,
    )


def flip_checkpoint_bit(config: Config) -> None:
    run = RunDirectory(str(config.out))
    process = start_training(config)
    wait_until(lambda: len(run.list_steps()) > 1, process)
    process.kill()
    process.join()
    last_checkpoint = Path(str(run.checkpoints), str(run.list_steps()[-1]))
    largest_file = max(last_checkpoint.rglob("*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest_file.read_bytes())
    content[len(content) // 2] ^= 1
    largest_file.write_bytes(content)


def fill_disk(config: Config) -> None:
    run = RunDirectory(str(config.out))
    process = start_training(config)
    wait_until(run.list_steps, process)
    padding_path = Path(str(run.path.parent), "padding")
    with suppress(OSError), padding_path.open("wb", buffering=0) as file:
        # The remaining space suffices for the metrics, but not for a checkpoint.
        while shutil.disk_usage(padding_path).free > 100_000:
            file.write(bytes(1 << 15))
    process.join()
    assert process.exitcode == 1, "a full disk must fail the run"
    padding_path.unlink()


def read_weights_and_losses(run_directory: Path) -> tuple[bytes, list[tuple[Any, ...]]]:
    records = RunDirectory(run_directory).read_metrics()
    losses = [(record["step"], record["loss"], record.get("eval_loss")) for record in records]
    return (run_directory / "hf/model.safetensors").read_bytes(), losses


def check_faults(arguments: argparse.Namespace, directory: Path) -> None:
    step_count = CHECKPOINT_INTERVAL * (arguments.kills // 2 + 8)
    base_config = Config.load(
        None,
        "model={hidden_size: 32, num_layers: 1, num_heads: 2}",
        "tokenizer.vocab_size=300",
        data={"train": Path(__file__).parents[1] / "LICENSE", "format": "txt", "seq_len": 32},
        train={"batch_size": 4, "steps": step_count, "log_every": 1},
        checkpoint={"every": CHECKPOINT_INTERVAL},
    )
    if arguments.lora:
        train_to_completion(base_config.replace({"out": directory / "base", "train.steps": 1}))
        base_config = base_config.replace({"init": str(directory / "base/hf"), "lora.rank": 2})
    reference_run = directory / "undisturbed"
    train_to_completion(base_config.replace({"out": reference_run}))
    expected = read_weights_and_losses(reference_run)

    faults: dict[Path, Callable[[Config], None]] = {directory / "flipped": flip_checkpoint_bit}
    if arguments.small_disk:
        faults[arguments.small_disk / "full"] = fill_disk
    faults[directory / "killed"] = partial(
        kill_repeatedly,
        kill_count=arguments.kills,
        save_seconds=get_min_save_interval(reference_run),
    )
    for run_directory, inject_fault in faults.items():
        config = base_config.replace({"out": run_directory})
        inject_fault(config)
        train_to_completion(config)
        actual = read_weights_and_losses(run_directory)
        assert actual == expected, f"{run_directory.name}: the weights or losses differ"
        print(f"{run_directory.name}: the same weights and losses, bit for bit", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument(
        "--lora",
        action="store_true",
        help="train an adapter, so that the first kills interrupt the save of the frozen weights",
    )
    arguments = parser.parse_args()
    if arguments.small_disk and shutil.disk_usage(arguments.small_disk).total > 200 * 2**20:
        parser.error("--small-disk gets filled, so it must be a filesystem of at most 200 MB")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAXLLM_CACHE"] = directory
        check_faults(arguments, Path(directory))


if __name__ == "__main__":
    main()
