"""Compares a mixture of experts with a dense model of equal active parameters, and transformers.

    python scripts/benchmarks/experts.py speed moe-small 'data.train=corpus/*.gz' [key=value ...]
    python scripts/benchmarks/experts.py learn moe-small 'data.train=corpus/*.gz' train.tokens=4e6

`speed` alternates between the three on the same batches, and prints the median milliseconds per
step, in wall-clock time and in CPU time.
"""

import itertools
import sys
import tempfile
from collections.abc import Iterator

import jax
import numpy as np
from harness import Times, measure_elapsed, print_json, read_clocks

from jaxllm import Config, Trainer
from jaxllm.hub.families import to_hf_config

LEARNING_RATE = 3e-4


def load_configs(arguments: list[str]) -> dict[str, Config]:
    settings = [*arguments, "train.sample_prompts=[]"]
    moe_config = Config.load(*settings)
    active_size = moe_config.model.mlp_size * moe_config.model.active_experts
    dense_override = (
        f"model={{family: qwen3, intermediate_size: {active_size}, "
        "num_experts: null, experts_per_token: null}"
    )
    return {"mixture": moe_config, "dense": Config.load(*settings, dense_override)}


def time_jaxllm_steps(trainer: Trainer) -> Iterator[Times]:
    engine = trainer.engine
    state = engine.init_state()
    for step in range(1, 1000):
        batch = engine.load_batch(trainer.setup.train, step)
        start = read_clocks()
        state, _ = jax.block_until_ready(engine.train(state, batch, step, LEARNING_RATE))
        yield measure_elapsed(start)


def time_transformers_steps(trainer: Trainer) -> Iterator[Times]:
    import torch
    import transformers

    config = trainer.setup.config
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hf_settings = to_hf_config(config.model, config.data.seq_len)
    hf_settings |= {"output_router_logits": True, "use_cache": False}
    hf_config = transformers.AutoConfig.for_model(**hf_settings)
    model = transformers.AutoModelForCausalLM.from_config(hf_config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    uses_autocast = config.train.precision != "float32"
    for step in range(1, 1000):
        batch = trainer.setup.train.get_batch(step)
        tokens = torch.tensor(batch["tokens"].astype(np.int64), device=device)
        start = read_clocks()
        for micro_batch in tokens.split(trainer.engine.step.micro_batch_size):
            with torch.autocast(device, torch.bfloat16, enabled=uses_autocast):
                loss = model(micro_batch, labels=micro_batch).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        yield measure_elapsed(start)


def compare_speed(configs: dict[str, Config]) -> None:
    trainers = {name: Trainer(config) for name, config in configs.items()}
    timers = {name: time_jaxllm_steps(trainer) for name, trainer in trainers.items()}
    timers["transformers"] = time_transformers_steps(trainers["mixture"])
    step_times: dict[str, list[Times]] = {name: [] for name in timers}
    # Each side runs ten steps at a time, since PyTorch's threads busy-wait into the next step.
    for _ in range(10):
        for name, timer in timers.items():
            step_times[name] += itertools.islice(timer, 10)
    medians = {name: 1000 * np.median(times, axis=0) for name, times in step_times.items()}
    print_json({name: median.round(1).tolist() for name, median in medians.items()})


def compare_loss(configs: dict[str, Config]) -> None:
    for name, config in configs.items():
        with tempfile.TemporaryDirectory() as run_directory:
            metrics = Trainer(config.replace({"out": run_directory})).train()
        loads = [value for key, value in metrics.items() if key.startswith("expert_load/")]
        print_json(
            {
                "model": name,
                "tokens": metrics["tokens"],
                "eval_loss": metrics["eval_loss"],
                "loads": [min(loads), max(loads)] if loads else [],
            }
        )


if __name__ == "__main__":
    compare = {"speed": compare_speed, "learn": compare_loss}[sys.argv[1]]
    compare(load_configs(sys.argv[2:]))
