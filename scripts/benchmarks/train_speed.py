"""Tokens per second of the trainer on real text, including the input pipeline.

    python scripts/benchmarks/train_speed.py --data 'corpus/*.jsonl.gz' 10m 124m --peer compiled

Each shape runs in its own process, followed by each `--peer` of torch_peers.py, and prints one JSON
line. Arguments of the form key=value override jaxllm's settings.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import make_parser, print_json
from shapes import SHAPES

# An interval is the steps between two metrics records.
WARMUP_INTERVALS = 3
MEASURED_INTERVALS = 5


def measure_shape(shape_name: str, data: str, overrides: list[str]) -> dict[str, Any]:
    """Trains one workload in this process.

    Args:
        shape_name: A key of `SHAPES`.
        data: The value of `data.train`.
        overrides: Settings of the form key=value, which take precedence over the workload's.

    Returns:
        The median throughput after the warm-up, with the run's kernel, memory and compile time.
    """
    import jax

    from jaxllm import Config, Trainer
    from jaxllm.model.accounting import count_flops_per_token
    from jaxllm.parallel.runtime import start_backend
    from jaxllm.train.loop import run_steps

    start_backend()  # As in the CLI, before any other use of JAX.
    shape = SHAPES[shape_name]
    config = Config.load(None, **shape.to_settings(jax.device_count()))
    interval = 10 if shape.is_small else 1
    step_count = interval * (WARMUP_INTERVALS + MEASURED_INTERVALS)
    with tempfile.TemporaryDirectory() as run_directory:
        config = config.replace(
            {
                "out": run_directory,
                "data.train": data,
                "train": {"steps": step_count, "log_every": interval},
                "data.eval_fraction": 0,
                "optimizer.warmup": 0.1,
                "optimizer.lr": 3e-4,
            }
        )
        config_path = Path(run_directory) / "benchmark.yaml"
        config_path.write_text(config.to_yaml())
        trainer = Trainer(Config.load(config_path, *overrides))
        setup = trainer.setup
        engine = trainer.engine
        start = time.perf_counter()
        run_steps(setup, engine, engine.init_state(), trainer.run)
        records = trainer.run.read_metrics()[-MEASURED_INTERVALS:]
    tokens_per_second = statistics.median(record["tokens_per_s"] for record in records)
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    peak_bytes = memory_stats.get("peak_bytes_in_use")
    flops_per_token = count_flops_per_token(engine.step.spec, setup.config.data.seq_len)
    return {
        "shape": shape_name,
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "precision": setup.config.train.precision,
        "attention": engine.step.spec.execution.attention.kind,
        "tokens_per_s": round(tokens_per_second),
        "flops_per_token": flops_per_token,
        "tflops": round(tokens_per_second * flops_per_token / 1e12, 2),
        "peak_gib": None if peak_bytes is None else round(peak_bytes / 2**30, 1),
        "compile_s": round(engine.compile_seconds, 1),
        "total_s": round(time.perf_counter() - start, 1),
    }


def run_script(path: str | Path, *arguments: str) -> dict[str, Any]:
    """Runs a Python script in a new process, and parses its last line of output as JSON."""
    command = [sys.executable, path, *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "positionals", nargs="+", metavar="SHAPE|key=value", help=f"shapes: {', '.join(SHAPES)}"
    )
    parser.add_argument("--data", default="sample:python")
    parser.add_argument(
        "--peer", action="append", default=[], choices=["trainer", "compiled", "fp8"]
    )
    parser.add_argument("--here", dest="in_process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    overrides = [argument for argument in arguments.positionals if "=" in argument]
    shape_names = [argument for argument in arguments.positionals if "=" not in argument]
    for shape_name in shape_names:
        if shape_name not in SHAPES:
            parser.error(f"unknown shape {shape_name}")
        if arguments.in_process:
            print_json(measure_shape(shape_name, arguments.data, overrides))
            continue
        result = run_script(__file__, "--here", "--data", arguments.data, shape_name, *overrides)
        for peer in arguments.peer:
            peer_result = run_script(Path(__file__).with_name("torch_peers.py"), peer, shape_name)
            speedup = round(result["tokens_per_s"] / peer_result["tokens_per_s"], 2)
            result.setdefault("peers", []).append(peer_result | {"speedup": speedup})
        print_json(result)


if __name__ == "__main__":
    main()
