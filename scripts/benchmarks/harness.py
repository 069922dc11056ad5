"""Helpers that the benchmarks share. Peers' environments import it, so it has no dependencies."""

import argparse
import gzip
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Times(NamedTuple):
    """Seconds of wall-clock time, and of this process's CPU time."""

    wall: float
    cpu: float


def read_clocks() -> Times:
    return Times(time.perf_counter(), time.process_time())


def measure_elapsed(start: Times) -> Times:
    end = read_clocks()
    return Times(end.wall - start.wall, end.cpu - start.cpu)


def time_call(function: Callable[[], object]) -> Times:
    start = read_clocks()
    function()
    return measure_elapsed(start)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result), flush=True)


def iter_gzipped_jsonl(path: str | Path) -> Iterator[dict[str, Any]]:
    with gzip.open(path) as lines:
        yield from map(json.loads, lines)


def iter_texts(paths: Iterable[str | Path]) -> Iterator[str]:
    """Yields the `text` field of every record of gzipped JSON Lines files."""
    for path in paths:
        for record in iter_gzipped_jsonl(path):
            yield record["text"]


def write_jsonl(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def run_sides_in_subprocesses(sides: Iterable[str]) -> None:
    """Reruns the current script with `--side` for each side, and prints its last output line."""
    for side in sides:
        command = [sys.executable, *sys.argv, "--side", side]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            print(f"{side} failed: {process.stderr[-1500:]}", flush=True)
        else:
            print(process.stdout.splitlines()[-1], flush=True)
