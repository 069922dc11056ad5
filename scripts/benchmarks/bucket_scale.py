"""Counts the data pipeline's requests to `s3_emulator.py`. Prints a JSON line per measurement.

Prepare FILES files in a bucket, and start a run on them:
    python scripts/benchmarks/bucket_scale.py start FILES TEXT.jsonl [key=value ...]
Read one host's batches from a store of TOKENS tokens:
    python scripts/benchmarks/bucket_scale.py feed TOKENS [HOSTS]
Compare the loss with a full shuffle and with a windowed one, on concatenated sources:
    python scripts/benchmarks/bucket_scale.py order OUT A.jsonl B.jsonl
"""

import atexit
import json
import os
import resource
import subprocess
import sys
import tempfile
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import fsspec
import numpy as np
import xxhash
from harness import measure_elapsed, print_json, read_clocks

from jaxllm import Config, Trainer, storage
from jaxllm.data.batching import windows
from jaxllm.data.batching.batches import Batches, DataOffset
from jaxllm.data.batching.prefetch import prefetch_batches
from jaxllm.data.layouts.stream import StreamDataset
from jaxllm.data.prepare import holdout
from jaxllm.data.prepare.corpus import prepare_corpus
from jaxllm.data.store import checksums
from jaxllm.data.store.token_store import open_store
from jaxllm.text.files.listing import find_files
from jaxllm.train.setup import shared_corpus

SHARD_TOKENS = 1 << 24  # About the tokens in 64 MiB of text.
DOCUMENT_TOKENS = 600
# The sizes of the recipe `llama-1b`.
VOCAB_SIZE = 128_256
BATCH_SIZE = 256
SEQ_LEN = 2048


def start_emulator() -> fsspec.AbstractFileSystem:
    """Starts the emulator, and points this process's S3 clients at it."""
    command = [sys.executable, Path(__file__).with_name("s3_emulator.py")]
    server = subprocess.Popen(command, stdout=subprocess.PIPE)
    atexit.register(server.kill)
    assert server.stdout is not None
    port = int(server.stdout.readline())
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        no_proxy="127.0.0.1",
    )
    return fsspec.filesystem("s3", use_listings_cache=False)


def control_emulator(**options: Any) -> dict[str, int]:
    """Sends `options` to the emulator, and returns its counters since the previous call."""
    url = f"{os.environ['AWS_ENDPOINT_URL']}/-/"
    with urllib.request.urlopen(url, json.dumps(options).encode()) as response:
        return json.load(response)


@contextmanager
def measure_block(label: str) -> Iterator[dict[str, Any]]:
    """Prints a block's requests, time and peak memory, with the fields that it adds to the dict."""
    control_emulator()
    extra_fields: dict[str, Any] = {}
    start = read_clocks()
    yield extra_fields
    elapsed = measure_elapsed(start)
    usage = {
        "seconds": round(elapsed.wall, 1),
        "cpu_seconds": round(elapsed.cpu, 1),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
    }
    print_json({"what": label} | control_emulator() | usage | extra_fields)


def measure_startup(file_count: str, text_path: str, *overrides: str) -> None:
    """Measures the preparation of a corpus in a bucket, and the start of a run on it.

    Args:
        file_count: The number of input files. They are copies of 500 files of 2 kB, so that
            requests dominate over tokenization.
        text_path: A JSON Lines file, whose `text` fields are the content.
        *overrides: Settings of the form key=value.
    """
    filesystem = start_emulator()
    with open(text_path, encoding="utf-8") as lines:
        text = " ".join(json.loads(line)["text"] for line in lines)
    originals = {}
    for index in range(500):
        record = {"text": text[index * 2000 : (index + 1) * 2000]}
        originals[f"b/seed/{index}"] = json.dumps(record).encode()
    filesystem.pipe(originals)
    copies = [
        (f"b/seed/{index % 500}", f"b/text/{index // 100}/{index}.jsonl")
        for index in range(int(file_count))
    ]
    control_emulator(copies=copies)
    corpus_bytes = sum(file.size for file in find_files(["s3://b/text"], Counter()))
    config = Config.load(
        None,
        "data.train=s3://b/text",
        "data.cache=s3://b/cache",
        "tokenizer={vocab_size: 2048, sample_bytes: 2e6}",
        "train.batch_size=4",
        *overrides,
    )
    with measure_block("first prepare") as fields:
        corpus = prepare_corpus(config)
        corpus.prepare_validation_split(config.data)
        fields["corpus_bytes"] = corpus_bytes
    with measure_block("start, on the first host"):
        setup = Trainer(config).setup
    with measure_block("start, on another host"):
        shared_corpus.open_corpus(shared_corpus.describe_corpus(corpus))
    with measure_block("the 4 sequences of step 1"):
        setup.train.get_batch(1)


def write_store(token_count: int, rng: np.random.Generator) -> None:
    """Starts the emulator, and writes s3://b/store, whose shards are copies of one random shard."""
    filesystem = start_emulator()
    shard_names = [f"{index:06}" for index in range(-(-token_count // SHARD_TOKENS))]
    ids = rng.integers(2, VOCAB_SIZE, SHARD_TOKENS, np.uint32)
    document_starts = np.arange(0, SHARD_TOKENS, DOCUMENT_TOKENS)
    ids[document_starts - 1] = 1
    document_hashes = rng.integers(0, 2**63, len(document_starts), np.uint64)
    tables = checksums.build_tables(ids, document_starts, document_hashes)
    arrays = tables | {"tokens": ids}
    filesystem.pipe({f"b/seed/{suffix}": array.tobytes() for suffix, array in arrays.items()})
    copies = [
        (f"b/seed/{suffix}", f"b/store/{name}.{suffix}")
        for name in shard_names
        for suffix in arrays
    ]
    control_emulator(copies=copies)
    digests = {suffix: checksums.compute_digest(tables[suffix]) for suffix in checksums.TABLES}
    shards = [
        {"name": name, "tokens": SHARD_TOKENS, "documents": len(document_starts), "checks": digests}
        for name in shard_names
    ]
    index = {"shards": shards, "checksum": 0, "skipped": {}, "dtype": "<u4"}
    storage.write_json(storage.resolve_path("s3://b/store/store.json"), index)


def count_buffered_bytes(dataset: windows.WindowedDataset) -> int:
    """Waits for the pending reads, so that the read-ahead is counted too."""
    byte_count = 0
    for lane_futures in dataset._buffers.values():
        for future in set(lane_futures.values()):
            for buffer in future.result().values():
                byte_count += 4 * (len(buffer.tokens) + checksums.BLOCK_TOKENS) + len(
                    buffer.is_document_start
                )
    return byte_count


def measure_reads(token_count: str, host_count: str = "1") -> None:
    """Measures one host's reads: windowed, sequence by sequence, and with failing requests.

    Args:
        token_count: The size of the store, which may be written as 1e12.
        host_count: The number of hosts that share each batch.
    """
    rng = np.random.default_rng(0)
    write_store(int(float(token_count)), rng)
    local_batch_size = BATCH_SIZE // int(host_count)
    with measure_block("open the store") as fields:
        store = open_store(storage.resolve_path("s3://b/store"))
        assert store is not None
        fields["store_bytes"] = 4 * len(store)
    span_stride = 2 * DOCUMENT_TOKENS
    span_indices = np.sort(rng.choice(len(store) // span_stride, 8000, replace=False))
    validation_spans = span_indices[:, None] * span_stride + [0, DOCUMENT_TOKENS]
    train_spans = holdout.get_remaining_spans(store, validation_spans)
    tokenizer: Any = SimpleNamespace(vocab_size=VOCAB_SIZE, bos_id=0, eos_id=1)
    dataset = StreamDataset(store, train_spans, tokenizer, SEQ_LEN, SEQ_LEN)

    def hash_batches(label: str, step_count: int, window: windows.Window | None) -> list[int]:
        offset = DataOffset(0, 0, [0], [0], [window])
        batches = Batches([dataset], BATCH_SIZE, shuffle=True, offset=offset)
        get_batch = partial(batches.get_batch, local_indices=range(local_batch_size))
        steps = range(1, step_count + 1)
        with measure_block(label) as fields, prefetch_batches(get_batch, steps) as prefetched:
            digests = [xxhash.xxh3_64_intdigest(batch["tokens"].data) for batch in prefetched]
            fields["tokens"] = step_count * local_batch_size * SEQ_LEN
            fields["window"] = window
            for windowed_dataset in batches._windows.values():
                fields["held_bytes"] = count_buffered_bytes(windowed_dataset)
        return digests

    window = windows.choose_window(dataset, BATCH_SIZE)
    if window is None:
        sys.exit(f"error: TOKENS={token_count} is too small for a windowed shuffle.")
    steps_per_window = window.ranges_per_lane * window.range_length
    expected = hash_batches("three windows", 3 * steps_per_window, window)
    hash_batches("sequence by sequence", 3, None)
    control_emulator(failing=0.2)
    actual = hash_batches("a fifth of the requests fail", steps_per_window, window)
    print_json({"same_batches": actual == expected[:steps_per_window]})


def compare_orders(output_directory: str, *sources: str) -> None:
    """Prints the validation loss with a full and with a windowed shuffle, for three seeds.

    Windows are scaled to the corpus fraction and range count of the smallest windowed source.

    Args:
        output_directory: The parent of the run directories.
        *sources: The text files, which are concatenated.
    """
    model_settings = (
        "model={hidden_size: 48, num_layers: 2, num_heads: 2}",
        "tokenizer.vocab_size=512",
    )
    train_settings = (
        "train={epochs: 1, batch_size: 32, eval_every: 100000, sample_prompts: []}",
        "optimizer.lr=3e-3",
    )
    data = {"train": list(sources), "seq_len": 32, "eval_fraction": 0.05}
    token_count = prepare_corpus(Config.load(None, *model_settings, data=data)).token_count
    default_threshold = windows.MIN_WINDOWED_TOKENS
    windows.MAX_RANGE_TOKENS = windows.MAX_RANGE_TOKENS * token_count // default_threshold
    for seed in range(3):
        for name, threshold in {"rows": default_threshold, "windows": 0}.items():
            windows.MIN_WINDOWED_TOKENS = threshold
            run_directory = f"{output_directory}/{name}-{seed}"
            config = Config.load(
                None, *model_settings, *train_settings, data=data, seed=seed, out=run_directory
            )
            trainer = Trainer(config)
            eval_loss = trainer.train()["eval_loss"]
            print_json(
                {
                    "order": name,
                    "seed": seed,
                    "window": trainer.setup.train.start_offset.windows[0],
                    "tokens": token_count,
                    "eval_loss": eval_loss,
                }
            )


def main() -> None:
    commands = {"start": measure_startup, "feed": measure_reads, "order": compare_orders}
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["JAXLLM_CACHE"] = cache_directory
        commands[sys.argv[1]](*sys.argv[2:])


if __name__ == "__main__":
    main()
