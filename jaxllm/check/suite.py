"""The list of checks."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import jax

from jaxllm.check import records, training
from jaxllm.check.definition import Check
from jaxllm.check.kernels import list_kernel_checks
from jaxllm.parallel.accelerators import get_accelerator

_MIXTURE = {"family": "gpt_oss", "num_experts": 4, "sliding_window": 64, "num_layers": 2}
_HYBRID = {"family": "qwen3_5_text", "layer_types": ["linear", "full"], "num_layers": 2}


def list_checks(directory: Path) -> list[Check]:
    """Returns the default device's checks, the most basic first. They write below `directory`."""
    accelerator = get_accelerator(jax.local_devices()[0])

    def build_check(name: str, function: Any, *arguments: Any) -> Check:
        return Check(name, partial(function, directory, *arguments))

    def build_fine_tuning_check(name: str, *arguments: Any) -> Check:
        return build_check(name, training.check_fine_tuning, name, *arguments)

    precisions = ["bfloat16", "fp8"] if accelerator.has_fp8 else ["bfloat16"]
    is_cpu = accelerator.platform == "cpu"
    recipe = "quickstart" if is_cpu else "124m"
    per_device_batch_size = 8 if is_cpu else 32
    lora_settings = {"objective": "sft", "lora": {"rank": 8, "quantize": "nf4"}}
    return [
        build_check("pretrain", training.check_pretraining),
        *(
            build_check(f"{name} against float32", training.check_precision, name)
            for name in precisions
        ),
        build_check(f"speed of {recipe}", training.measure_speed, recipe, per_device_batch_size),
        *list_kernel_checks(accelerator),
        build_check("resume", training.check_resume),
        build_check("sampling", training.check_sampling),
        build_check("mixture of experts", training.check_architecture, _MIXTURE),
        build_check("DeltaNet hybrid", training.check_architecture, _HYBRID),
        build_fine_tuning_check("sft", {"objective": "sft"}, records.CHATS),
        build_fine_tuning_check("LoRA on nf4", lora_settings, records.CHATS),
        build_fine_tuning_check("classify", {"objective": "classify"}, records.LABELLED_TEXTS),
        build_fine_tuning_check("reward", {"objective": "reward"}, records.PAIRS),
        # A policy that equals its reference has the losses -log sigmoid(0) and 1 - sigmoid(0).
        build_fine_tuning_check("dpo", {"objective": "dpo"}, records.PAIRS, math.log(2)),
        build_fine_tuning_check("kto", {"objective": "kto"}, records.UNPAIRED_PREFERENCES, 0.5),
        build_check("distill", training.check_distillation),
        build_check("grpo", training.check_reinforcement_learning, "grpo"),
        build_check("ppo", training.check_reinforcement_learning, "ppo"),
    ]
