"""Tokens per second that the input pipeline alone transfers to the devices. Prints one JSON line.

python scripts/benchmarks/input_speed.py 10m 'data.train=corpus/*.jsonl.gz' [key=value ...]
"""

import sys
from functools import partial

from harness import measure_elapsed, print_json, read_clocks

from jaxllm import Config, Trainer
from jaxllm.data.batching.prefetch import prefetch_batches

STEP_COUNT = 500


def main() -> None:
    trainer = Trainer(Config.load(*sys.argv[1:]))
    load_batch = partial(trainer.engine.load_batch, trainer.setup.train)
    start = read_clocks()
    with prefetch_batches(load_batch, range(1, STEP_COUNT + 1)) as batches:
        token_count = sum(batch.token_count for batch in batches)
    elapsed = measure_elapsed(start)
    print_json(
        {
            "tokens_per_s": round(token_count / elapsed.wall),
            "tokens_per_cpu_s": round(token_count / elapsed.cpu),
        }
    )


if __name__ == "__main__":
    main()
