"""Greedy completions of uneven lengths for many prompts, compared with transformers' batching.

    python scripts/benchmarks/batching_speed.py [--prompts 256] [--layers 4] [--peers static]

Prompts have 16 to 64 tokens and completions 8 to 512, both sampled uniformly. No side schedules by
a completion's length: `static` is `generate` on batches that run until their longest completion
ends, and `continuous` is transformers' continuous batching. The layers have the shape of
SmolLM2-135M's and random weights. Each side is timed once, after a warm-up.
"""

import copy
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import numpy as np
import torch
import transformers
from harness import make_parser, measure_elapsed, read_clocks

import jaxllm
from jaxllm.config import TokenizerConfig
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.sampler import sample
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.text.tokenizer.bpe import train_bpe

Sequences = list[list[int]]


def generate_with_jaxllm(model: DeviceModel, prompts: Sequences, lengths: list[int]) -> Sequences:
    return [result.tokens for result in sample(model, prompts, lengths, SamplingParams(0))]


def generate_with_static_batching(
    model: Any, batch_size: int, prompts: Sequences, lengths: list[int]
) -> Sequences:
    completions = []
    for start in range(0, len(prompts), batch_size):
        batch_prompts = prompts[start : start + batch_size]
        batch_lengths = lengths[start : start + batch_size]
        prompt_length = max(map(len, batch_prompts))
        padded_prompts = [[0] * (prompt_length - len(prompt)) + prompt for prompt in batch_prompts]
        ids = torch.tensor(padded_prompts, device=model.device)
        output_ids = model.generate(
            ids, attention_mask=ids > 0, max_new_tokens=max(batch_lengths), do_sample=False
        )
        new_ids = output_ids[:, prompt_length:].tolist()
        for tokens, length in zip(new_ids, batch_lengths, strict=True):
            completions.append(tokens[:length])
    return completions


def generate_with_continuous_batching(
    model: Any, batch_size: int, prompts: Sequences, lengths: list[int]
) -> Sequences:
    generation_config = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    batching_config = transformers.ContinuousBatchingConfig(
        page_size=64, num_blocks=9 * batch_size, max_batch_tokens=256
    )
    with model.continuous_batching_context_manager(
        generation_config, continuous_batching_config=batching_config
    ) as manager:
        request_ids = [
            manager.add_request(prompt, max_new_tokens=length)
            for prompt, length in zip(prompts, lengths, strict=True)
        ]
        results = [manager.get_result() for _ in request_ids]
    completions = {result.request_id: result.generated_tokens for result in results}
    return [completions[request_id] for request_id in request_ids]


PEERS = {"static": generate_with_static_batching, "continuous": generate_with_continuous_batching}


def compute_logit_gap(
    model: Any, prompt: list[int], actual: list[int], reference: list[int]
) -> float:
    """Measures whether rounding can explain the divergence of two greedy completions.

    Args:
        model: The transformers model.
        prompt: The prompt's token ids.
        actual: jaxllm's completion.
        reference: The peer's completion, which has the same length and differs from `actual`.

    Returns:
        The absolute float64 logit difference of the first two tokens that differ.
    """
    token_pairs = enumerate(zip(actual, reference, strict=True))
    position = next(index for index, (left, right) in token_pairs if left != right)
    float64_model = copy.deepcopy(model).double()
    prefix = torch.tensor([prompt + actual[:position]], device=model.device)
    logits = float64_model(prefix).logits[0, -1]
    return abs(logits[actual[position]] - logits[reference[position]]).item()


def build_models(layer_count: int) -> tuple[DeviceModel, Any]:
    """Returns the same randomly initialized model in jaxllm and in transformers."""
    tokenizer = train_bpe(["only its size matters"], 300, TokenizerConfig())
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=tokenizer.vocab_size,
        eos_token_id=None,
        pad_token_id=0,
        num_hidden_layers=layer_count,
        initializer_range=0.05,
    )
    peer_model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with tempfile.TemporaryDirectory() as directory:
        peer_model.save_pretrained(directory)
        tokenizer.save(Path(directory))
        model = jaxllm.load(directory).on_devices
    if not model.is_on_cpu:
        peer_model = peer_model.to("cuda", torch.bfloat16)
    return model, peer_model


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument(
        "--rows", type=int, default=256, help="the peers' batch size; jaxllm chooses its own"
    )
    parser.add_argument("--peers", default="static,continuous")
    arguments = parser.parse_args()
    model, peer_model = build_models(arguments.layers)
    rng = np.random.default_rng(0)
    prompts = [
        rng.integers(1, peer_model.config.vocab_size, length).tolist()
        for length in rng.integers(16, 65, arguments.prompts)
    ]
    lengths = rng.integers(8, 513, arguments.prompts).tolist()

    sides = [("jaxllm_itself", partial(generate_with_jaxllm, model))]
    for name in filter(None, arguments.peers.split(",")):
        sides.append((name, partial(PEERS[name], peer_model, arguments.rows)))
    jaxllm_completions: Sequences = []
    for name, generate in sides:
        is_jaxllm = name not in PEERS
        # jaxllm's warm-up uses the full lengths, so that it compiles every shape.
        generate(prompts, lengths if is_jaxllm else [2] * len(prompts))
        start = read_clocks()
        completions = generate(prompts, lengths)
        elapsed = measure_elapsed(start)
        if is_jaxllm:
            jaxllm_completions = completions
        gaps = [
            compute_logit_gap(peer_model, prompt, actual, reference)
            for prompt, actual, reference in zip(
                prompts, jaxllm_completions, completions, strict=True
            )
            if actual != reference
        ]
        print(
            f"{name}: {elapsed.wall:.1f} s ({elapsed.cpu:.1f} s of CPU), "
            f"{len(prompts) - len(gaps)} completions equal to jaxllm's; "
            f"the others diverge at logit gaps of {gaps}",
            flush=True,
        )


if __name__ == "__main__":
    main()
