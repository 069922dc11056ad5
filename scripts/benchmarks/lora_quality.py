"""The validation loss of LoRA on float32, bfloat16 and NF4 weights, and of peft with bitsandbytes.

    python scripts/benchmarks/lora_quality.py dolly_15k.jsonl.gz

All sides start from the same adapter, and use the same batches and learning rates.
"""

import argparse
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from harness import iter_gzipped_jsonl, make_parser, print_json

import jaxllm
from jaxllm.train.step.optimizer import get_learning_rate

STEP_COUNT = 50
SIDE_SETTINGS = {
    "nf4": ["lora.quantize=nf4"],
    "peft-nf4": [],
    "bfloat16": ["lora.dtype=bfloat16"],
    "float32": ["lora.dtype=float32"],
}
SHARED_SETTINGS = (
    "objective=sft",
    "lora={rank: 16, embeddings: false}",
    "data={layout: padded, seq_len: 64, overlong: drop}",
    f"train={{steps: {STEP_COUNT}, batch_size: 1, eval_every: {STEP_COUNT}, scan_layers: true}}",
)


def compute_loss_sums(model: torch.nn.Module, batch: Mapping[str, Any]) -> torch.Tensor:
    """Computes the numerator and the denominator of the mean loss.

    Args:
        model: The peft model.
        batch: `tokens`, `targets` and `weights`, each of shape [batch, seq].

    Returns:
        The sum of the weighted token losses and the sum of the weights, with shape [2].
    """
    logits = model(torch.tensor(batch["tokens"]).long()).logits
    targets = torch.tensor(batch["targets"]).long()
    weights = torch.tensor(batch["weights"])
    losses = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")
    return torch.stack([(losses * weights).sum(), weights.sum()])


def train_with_peft(model_name: str, adapter_directory: Path, trainer: jaxllm.Trainer) -> float:
    """Trains on the batches of `trainer`, and returns the validation loss."""
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base_model = transformers.AutoModelForCausalLM.from_pretrained(
        model_name, quantization_config=quantization, dtype=torch.float32
    )
    model = peft.PeftModel.from_pretrained(base_model, adapter_directory, is_trainable=True).train()
    config = trainer.setup.config.optimizer
    trainable_params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(
        trainable_params, betas=config.betas, eps=config.eps, weight_decay=0
    )
    for step in range(1, STEP_COUNT + 1):
        optimizer.param_groups[0]["lr"] = get_learning_rate(config, step, STEP_COUNT)
        loss_sum, weight_sum = compute_loss_sums(model, trainer.batch(step))
        (loss_sum / weight_sum).backward()
        torch.nn.utils.clip_grad_norm_(trainable_params, config.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()

    validation_batches = trainer.setup.eval
    totals = torch.zeros(2)
    for step in range(1, validation_batches.steps_per_epoch + 1):
        totals += compute_loss_sums(model, validation_batches.get_batch(step)).detach()
    loss_sum, weight_sum = totals
    return float(loss_sum / weight_sum)


def train_with_jaxllm(trainer: jaxllm.Trainer) -> dict[str, float]:
    """Returns the validation loss, and the sizes of the last checkpoint and the frozen weights."""
    result = {"eval_loss": trainer.train()["eval_loss"]}
    for name in (str(STEP_COUNT), "frozen"):
        paths = (trainer.run.checkpoints / name).rglob("*")
        result[f"{name}_mb"] = sum(path.stat().st_size for path in paths) / 1e6
    return result


def compare_sides(arguments: argparse.Namespace, directory: Path) -> None:
    records = [
        {"prompt": record["instruction"], "completion": record["response"]}
        for record in iter_gzipped_jsonl(arguments.dolly)
        if not record["context"] and 100 < len(record["instruction"] + record["response"]) < 140
    ]
    torch.manual_seed(0)
    lora_config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    base_model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    adapter_directory = directory / "initial-adapter"
    peft_model = peft.get_peft_model(base_model, lora_config)
    peft_model.save_pretrained(str(adapter_directory), save_embedding_layers=False)
    for side in arguments.sides:
        settings = [*SHARED_SETTINGS, *SIDE_SETTINGS[side]]
        config = jaxllm.Config.load(None, *settings, init=adapter_directory, out=directory / side)
        trainer = jaxllm.Trainer(config, records[20:90], records[:20])
        if side == "peft-nf4":
            result = {"eval_loss": train_with_peft(arguments.model, adapter_directory, trainer)}
        else:
            result = train_with_jaxllm(trainer)
        print_json({"side": side} | result)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("dolly", help="databricks-dolly-15k, as gzipped JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sides", nargs="+", choices=SIDE_SETTINGS, default=list(SIDE_SETTINGS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAXLLM_CACHE"] = directory
        compare_sides(arguments, Path(directory))


if __name__ == "__main__":
    main()
