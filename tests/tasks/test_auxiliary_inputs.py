"""What losses compare with: KTO's mismatched replies, `jaxllm eval`'s reference, and a teacher."""

import math
from collections import Counter
from types import SimpleNamespace

import datasets
import pytest
import trl

from jaxllm import Config, Trainer, load
from jaxllm.config import DataConfig
from jaxllm.data.layouts.unpaired_preferences import UnpairedPreferenceEncoder
from jaxllm.data.store.loss_mask import get_loss_mask, get_token_ids
from jaxllm.infer.perplexity import encode_masked_examples
from jaxllm.kernels import autotune, grouped
from jaxllm.tasks.shared.preference_eval import evaluate_preferences
from jaxllm.text.chat.chat_tokenizer import prepare_chat_tokenizer
from tests.chats import write_records
from tests.hub.support import make_hf_model
from tests.support import TINY, get_small_tokenizer, make_documents
from tests.train.test_align import make_pairs


def decode_kto_replies(directory, records, context_length=1000):
    """Returns each example's own reply, followed by its mismatched one."""
    tokenizer = prepare_chat_tokenizer(get_small_tokenizer(), "chatml", {})
    encoder = UnpairedPreferenceEncoder(tokenizer, DataConfig())
    path = str(write_records(directory / "data.jsonl", records))
    model = SimpleNamespace(context_length=context_length)
    examples = encode_masked_examples(model, encoder, path, DataConfig(), side_count=2)
    targets = [example[1:] for example in examples]
    return [tokenizer.decode(get_token_ids(x)[get_loss_mask(x)].tolist()) for x in targets]


def test_a_mismatched_reply_belongs_to_another_prompt_in_pairs_that_trl_unpaired(tmp_path):
    pairs = [
        {"prompt": f"Say {n}", "chosen": f"{n} good", "rejected": f"{n} bad"} for n in range(4)
    ]
    records = trl.unpair_preference_dataset(datasets.Dataset.from_list(pairs)).to_list()
    replies = decode_kto_replies(tmp_path, records)
    matched_replies = replies[::2]
    mismatched_replies = replies[1::2]
    for matched, mismatched in zip(matched_replies, mismatched_replies, strict=True):
        assert matched[0] != mismatched[0]
    assert Counter(matched_replies) == Counter(mismatched_replies)


def test_an_overlong_reply_does_not_exclude_another_example(tmp_path):
    records = [
        {"prompt": f"Say {n}", "completion": "cat " * n + "sat", "label": True} for n in (0, 100)
    ]
    assert decode_kto_replies(tmp_path, records, context_length=64)[::2] == ["sat"]


@pytest.mark.thorough
@pytest.mark.parametrize("setting", ["lora={rank: 2, quantize: nf4}", "model.rope_theta=50"])
def test_eval_loads_the_reference_with_the_settings_of_the_run(tmp_path, setting):
    make_hf_model(tmp_path / "base", spare_rows=2)
    config = Config.load(
        None,
        setting,
        "train={batch_size: 4, steps: 1}",
        "optimizer.lr=1e-12",
        "data.eval_fraction=0",
        objective="dpo",
        init=tmp_path / "base",
        out=tmp_path / "run",
    )
    Trainer(config, make_pairs(4)).train()
    path = str(write_records(tmp_path / "pairs.jsonl", make_pairs(4, seed=1)))
    actual = evaluate_preferences(load(tmp_path / "run").on_devices, path, DataConfig())
    assert (actual["loss"], actual["chosen_reward"]) == pytest.approx((math.log(2), 0), abs=1e-4)


@pytest.mark.parametrize(("is_verified", "expected"), [(True, "tokamax"), (False, "tiled")])
def test_a_teacher_with_experts_uses_the_verified_grouped_kernel(
    tmp_path, monkeypatch, is_verified, expected
):
    make_hf_model(tmp_path, "mixtral")
    monkeypatch.setattr(grouped, "list_grouped_matmul_kernels", lambda *_: ["tokamax", "tiled"])
    monkeypatch.setattr(autotune, "_rank_kernels", autotune._rank_kernels.__wrapped__)
    monkeypatch.setattr(autotune, "_measure_on_all_hosts", lambda *_: 0.0 if is_verified else None)
    config = Config.load(None, TINY[0], objective="distill", distill={"teacher": tmp_path})
    trainer = Trainer(config, [{"text": text} for text in make_documents(20)])
    batches = trainer.setup.train
    for batch in trainer.engine.get_abstract_batch(batches), trainer.engine.load_batch(batches, 1):
        assert batch.arrays["teacher"].spec.execution.grouped_matmul == expected
