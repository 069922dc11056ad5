"""Compares greedy sampling with transformers.generate, on random weights shaped as SmolLM2-135M.

    python scripts/benchmarks/sampling_speed.py [--batches 1,32] [--prompt 128] [--new 128]

Both run in float32 on a CPU and in bfloat16 on a GPU, where the batch sizes default to 1,256.
Throughput is new tokens over the time of the whole call, including prefill, and is the best of
`--repeats` calls after a warm-up. `late/early` is the ratio of jaxllm's time for the last quarter
of the tokens to its time for the second quarter.
"""

import argparse
import math
import os
import time
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import numpy as np
import torch
import transformers
from harness import Times, make_parser, time_call

from jaxllm.config import MeshConfig, ModelConfig, TokenizerConfig
from jaxllm.hub.families import to_hf_config
from jaxllm.infer import sampler
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.model.execution import Execution
from jaxllm.model.precision import BFLOAT16, FLOAT32
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel.mesh import make_mesh
from jaxllm.parallel.runtime import start_backend
from jaxllm.text.tokenizer.bpe import train_bpe

VOCAB_SIZE = 49152
CONTEXT_LENGTH = 8192
MODEL_CONFIG = ModelConfig(
    vocab_size=VOCAB_SIZE,
    hidden_size=576,
    intermediate_size=1536,
    num_layers=30,
    num_heads=9,
    num_kv_heads=3,
    tie_embeddings=True,
)


def compare_throughput(
    model: DeviceModel, peer_model: Any, batch_size: int, arguments: argparse.Namespace
) -> None:
    max_tokens = arguments.new
    prompts = np.random.default_rng(0).integers(0, VOCAB_SIZE, (batch_size, arguments.prompt))
    ids = torch.tensor(prompts, device=peer_model.device)
    read_clock = time.process_time if model.is_on_cpu else time.perf_counter
    quarter_length = math.ceil(max_tokens / 4)
    quarter_seconds = []

    def run_jaxllm(token_count: int = max_tokens) -> None:
        timestamps = [read_clock()]
        stream = sampler.stream_samples(
            model,
            prompts.tolist(),
            max_tokens,
            SamplingParams(0),
            (),
            0,
            range(batch_size),
            batch_size,
            quarter_length,
        )
        for samples in stream:
            timestamps.append(read_clock())
            if len(samples[0].tokens) >= token_count:
                break
        quarter_seconds.append(np.diff(timestamps))

    def run_transformers(token_count: int = max_tokens) -> None:
        output_ids = peer_model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=token_count, do_sample=False
        ).cpu()
        assert output_ids.shape[1] == arguments.prompt + token_count

    run_jaxllm(1)
    run_transformers(2)
    jaxllm_times = []
    peer_times = []
    for _ in range(arguments.repeats):
        jaxllm_times.append(time_call(run_jaxllm))
        peer_times.append(time_call(run_transformers))
    best = Times(*np.min(jaxllm_times, axis=0))
    peer_best = Times(*np.min(peer_times, axis=0))
    best_quarters = np.min(quarter_seconds[1:], axis=0)
    total_tokens = batch_size * max_tokens
    print(
        f"batch {batch_size}: jaxllm {total_tokens / best.wall:,.1f} tokens/s, "
        f"transformers {total_tokens / peer_best.wall:,.1f}: "
        f"{peer_best.wall / best.wall:.2f}x ({peer_best.cpu / best.cpu:.2f}x by CPU seconds); "
        f"late/early {best_quarters[-1] / best_quarters[1]:.2f}",
        flush=True,
    )


def main() -> None:
    start_backend()
    is_cpu = jax.default_backend() == "cpu"
    parser = make_parser(__doc__)
    parser.add_argument("--batches", default="1,32" if is_cpu else "1,256")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    tokenizer = train_bpe(["only its size matters"], 300, TokenizerConfig())
    tokenizer.vocab_size = VOCAB_SIZE
    mesh = make_mesh(MeshConfig(), jax.devices()[:1])
    spec = ModelSpec(MODEL_CONFIG, Execution(FLOAT32 if is_cpu else BFLOAT16))
    model = DeviceModel(spec, tokenizer, CONTEXT_LENGTH, spec.initialize(0, mesh), mesh)
    hf_settings = to_hf_config(MODEL_CONFIG, CONTEXT_LENGTH)
    hf_config = transformers.LlamaConfig(**hf_settings, eos_token_id=None)
    peer_dtype = torch.float32 if is_cpu else torch.bfloat16
    peer_model = transformers.AutoModelForCausalLM.from_config(hf_config, dtype=peer_dtype)
    peer_model = peer_model.to("cpu" if is_cpu else "cuda").eval()
    device_kind = mesh.devices.flat[0].device_kind
    print(f"{device_kind}; jax {jax.__version__}, transformers {transformers.__version__}")
    for batch_size in map(int, arguments.batches.split(",")):
        compare_throughput(model, peer_model, batch_size, arguments)


if __name__ == "__main__":
    main()
