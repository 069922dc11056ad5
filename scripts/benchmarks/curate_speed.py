"""Times the filters and MinHash on one core, compared with datatrove, from and to .jsonl.gz files.

    python -m venv peer && peer/bin/pip install "datatrove[processing,io]" spacy jieba orjson
    python scripts/benchmarks/curate_speed.py --peer peer/bin/python --language en FILE...

Each side first runs on ten documents, so that imports and table construction are excluded.
"""

import gzip
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import iter_texts, make_parser, print_json

JAXLLM_SETTINGS: dict[str, dict[str, Any]] = {
    "filters": {"dedup": {"exact": False, "near": None, "lines": None}},
    "minhash": {"rules": {"enabled": False}, "boilerplate": False, "dedup": {"lines": None}},
}


def run_jaxllm(task: str, input_directory: Path, output_directory: Path, language: str) -> None:
    from jaxllm.curate.job import curate

    curate(input_directory, output_directory, JAXLLM_SETTINGS[task] | {"mask": []}, workers=1)


def build_datatrove_filters(language: str) -> list[Any]:
    from datatrove.pipeline import filters

    gopher_options: dict[str, Any] = {}
    c4_options: dict[str, Any] = {"filter_no_terminal_punct": False}  # as in FineWeb
    if language == "cmn_Hani":
        # With its English settings, datatrove would drop every Chinese document before the last
        # rules have run.
        gopher_options = {
            "min_avg_word_length": 1,
            "max_non_alpha_words_ratio": 0.5,
            "stop_words": list("的了是在和"),
        }
        c4_options["min_words_per_line"] = -1
    return [
        filters.GopherRepetitionFilter(language=language),
        filters.GopherQualityFilter(language=language, **gopher_options),
        filters.C4QualityFilter(language=language, **c4_options),
    ]


def run_datatrove(task: str, input_directory: Path, output_directory: Path, language: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    reader = JsonlReader(str(input_directory))
    writer = JsonlWriter(str(output_directory / "kept"))
    if task == "filters":
        stages = [([reader, *build_datatrove_filters(language), writer], 1)]
    else:
        signatures = str(output_directory / "signatures")
        buckets = str(output_directory / "buckets")
        duplicates = str(output_directory / "duplicates")
        bucket_count = minhash.MinhashConfig().num_buckets
        stages = [
            ([reader, minhash.MinhashDedupSignature(signatures, language=language)], 1),
            ([minhash.MinhashDedupBuckets(signatures, buckets)], bucket_count),
            ([minhash.MinhashDedupCluster(buckets, duplicates)], 1),
            ([reader, minhash.MinhashDedupFilter(duplicates), writer], 1),
        ]
    for index, (steps, task_count) in enumerate(stages):
        log_directory = str(output_directory / f"log{index}")
        LocalPipelineExecutor(steps, tasks=task_count, workers=1, logging_dir=log_directory).run()


def measure_side(side: str, task: str, directory: str, language: str) -> None:
    run_side = {"ours": run_jaxllm, "peer": run_datatrove}[side]
    output_directory = Path(directory) / f"{side}-{task}"
    run_side(task, Path(directory) / "warm-up", output_directory / "warm-up", language)
    start = time.process_time()
    run_side(task, Path(directory) / "input", output_directory / "timed", language)
    seconds = time.process_time() - start
    kept_paths = (output_directory / "timed/kept").glob("*.gz")
    kept_count = sum(len(gzip.decompress(path.read_bytes()).splitlines()) for path in kept_paths)
    print_json({"seconds": seconds, "with_start_up": time.process_time(), "kept": kept_count})


def write_inputs(paths: list[Path], directory: Path) -> None:
    (directory / "input").mkdir()
    for index, path in enumerate(paths):
        shutil.copy(path, directory / f"input/{index}.jsonl.gz")
    (directory / "warm-up").mkdir()
    with gzip.open(paths[0]) as lines:
        (directory / "warm-up/0.jsonl").write_bytes(b"".join(itertools.islice(lines, 10)))


def measure_in_subprocess(python: str, *arguments: str) -> dict[str, float]:
    command = [python, __file__, "--measure", *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        sys.exit(process.stderr[-3000:])
    return json.loads(process.stdout.splitlines()[-1])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--peer", required=True, help="a Python interpreter that has datatrove")
    parser.add_argument(
        "--language", default="en", help="for datatrove; cmn_Hani segments Chinese, zh does not"
    )
    arguments = parser.parse_args()
    document_sizes = [len(text.encode()) for text in iter_texts(arguments.files)]
    megabytes = sum(document_sizes) / 1e6
    print(f"{len(document_sizes):,} documents, {megabytes:.1f} MB of text")
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(arguments.files, Path(directory))
        for task in ("filters", "minhash"):
            seconds = {}
            for side, python in (("ours", sys.executable), ("peer", arguments.peer)):
                result = measure_in_subprocess(python, side, task, directory, arguments.language)
                seconds[side] = result["seconds"]
                print(
                    f"{task} {side}: {result['seconds']:.2f} CPU s "
                    f"({result['with_start_up']:.1f} with start-up), "
                    f"{megabytes / result['seconds']:.2f} MB/s, kept {result['kept']:,}",
                    flush=True,
                )
            print(f"{task}: {seconds['peer'] / seconds['ours']:.1f} times datatrove's speed")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_side(*sys.argv[2:])
    else:
        main()
