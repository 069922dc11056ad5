"""Checks that llama.cpp gives the same token ids and the same greedy tokens on GGUF exports.

    python scripts/check_llama_cpp.py --bin LLAMA_SERVER_DIRECTORY [--dtypes float16,q8_0] MODEL...

Exits with status 1 if the ids differ, or if the greedy tokens differ in any dtype except q8_0,
whose rounding can change the argmax of nearly equal logits.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxllm.hub.export import export
from jaxllm.infer.model import load

TEXTS = [
    "The history of the printing press begins",
    "学而时习之，不亦说乎？《论语》第1章 𠮷野家",
    "Hello  world,   it's 1234567890 o'clock. WE'LL see.\n\n\tIndented    text ",
    "🙂 👩‍🔬 naïve Ελληνικά 한국어 3.14159 x=f(y)[0];\r\n",
]
PROMPTS = TEXTS[:2]
MAX_TOKENS = 32
GREEDY_OPTIONS = {
    "n_predict": MAX_TOKENS,
    "temperature": 0,
    "return_tokens": True,
    "cache_prompt": False,
}


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def run_server(bin_directory: Path, model_path: Path) -> Iterator[Callable[..., Any]]:
    """Runs llama-server, and yields a function that sends a request to one of its endpoints."""
    port = find_free_port()
    command = [bin_directory / "llama-server", "-m", model_path]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["-c", "256", "-t", "1", "-np", "1", "--no-warmup"]
    command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]  # An unrounded KV cache.
    log_path = Path(f"{model_path}.log")
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stderr=log, stdout=log)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send_request(endpoint: str, **fields: Any) -> Any:
        body = json.dumps(fields).encode() if fields else None
        with opener.open(f"http://127.0.0.1:{port}/{endpoint}", body) as response:
            return json.load(response)

    try:
        while True:
            if process.poll() is not None:
                sys.exit(log_path.read_text()[-2000:])
            with suppress(OSError):
                send_request("health")
                break
            time.sleep(0.2)
        yield send_request
    finally:
        process.kill()
        process.wait()


def query_llama_cpp(
    bin_directory: Path, source: str, dtype: str
) -> tuple[list[list[int]], list[list[int]]]:
    """Exports a model to GGUF, and runs it in llama.cpp.

    Args:
        bin_directory: The directory that contains llama-server.
        source: The model to export.
        dtype: The dtype of the exported weights.

    Returns:
        The token ids of each of `TEXTS`, and the greedy completion of each of `PROMPTS`.
    """
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory) / "model.gguf"
        export(source, model_path, dtype, format="gguf")
        with run_server(bin_directory, model_path) as send_request:
            ids = [
                send_request("tokenize", content=text, add_special=True)["tokens"] for text in TEXTS
            ]
            completions = [
                send_request("completion", prompt=prompt, **GREEDY_OPTIONS)["tokens"]
                for prompt in PROMPTS
            ]
    return ids, completions


def find_first_mismatch(actual: Sequence[int], expected: Sequence[int]) -> int:
    """Returns the index of the first different token, or `len(actual)` if there is none."""
    for index, (actual_id, expected_id) in enumerate(zip(actual, expected, strict=False)):
        if actual_id != expected_id:
            return index
    return len(actual)


def check_model(bin_directory: Path, source: str, dtypes: list[str]) -> bool:
    """Prints the comparison for each dtype, and returns whether all of them passed."""
    model = load(source, dtype="float32")
    completions = model.complete(
        PROMPTS, max_tokens=MAX_TOKENS, temperature=0, repetition_penalty=1
    )
    print(source, [completion.text for completion in completions])
    expected_lengths = [len(completion.tokens) for completion in completions]
    passed = True
    for dtype in dtypes:
        actual_ids, actual_completions = query_llama_cpp(bin_directory, source, dtype)
        ids_match = [
            ids == model.prompter.encode(text) for ids, text in zip(actual_ids, TEXTS, strict=True)
        ]
        matching_lengths = [
            find_first_mismatch(tokens, completion.tokens)
            for tokens, completion in zip(actual_completions, completions, strict=True)
        ]
        print(
            f"{source} {dtype}: same ids {ids_match}; "
            f"same greedy tokens {matching_lengths} of {expected_lengths}",
            flush=True,
        )
        if not all(ids_match) or (matching_lengths != expected_lengths and dtype != "q8_0"):
            passed = False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--bin", type=Path, required=True)
    parser.add_argument("--dtypes", default="float16,bfloat16,q8_0")
    arguments = parser.parse_args()
    dtypes = arguments.dtypes.split(",")
    results = [check_model(arguments.bin, source, dtypes) for source in arguments.models]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
