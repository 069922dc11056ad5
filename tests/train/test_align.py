"""DPO and the reward model, from records to an export."""

import math
import shutil
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
import transformers

from jaxllm import Config, Trainer, UserError
from tests.chats import make_assistant_message, make_user_message
from tests.hub.support import make_hf_model
from tests.support import make_documents, read_metrics

DPO_BETA = 0.1  # the default of dpo.beta


class Killed(Exception):
    pass


def kill_at(step):
    """Returns a callback that aborts the run at `step`, before that step's checkpoint is saved."""

    def raise_at_step(event):
        if event.step == step:
            raise Killed

    return raise_at_step


@contextmanager
def hide_directory(directory):
    moved_directory = directory.rename(directory.with_name("hidden"))
    try:
        yield
    finally:
        moved_directory.rename(directory)


def make_pairs(count, seed=0):
    texts = iter(make_documents(3 * count, seed, (1, 3)))
    return [
        {
            "prompt": f"{index} {next(texts)}",
            "chosen": f"{next(texts)} cat",
            "rejected": f"{next(texts)} dog",
        }
        for index in range(count)
    ]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    make_hf_model(directory, spare_rows=2)
    return directory


def make_preference_config(init, output_directory, *settings, objective="dpo"):
    return Config.load(
        None,
        "train={batch_size: 6, steps: 4, log_every: 1}",
        "optimizer.lr=3e-3",
        "data.layout=padded",
        "data.seq_len=48",
        *settings,
        objective=objective,
        init=init,
        out=output_directory,
    )


def compute_reply_logprob(model, tokenizer, prompt, reply):
    messages = [make_user_message(prompt), make_assistant_message(reply)]
    encoded_prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
    reply_start = len(encoded_prompt["input_ids"])
    ids = tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # without the final newline
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return sum(logprobs[index - 1, ids[index]].item() for index in range(reply_start, len(ids)))


def test_dpo_starts_at_ln_2_keeps_its_reference_across_a_resume_and_matches_its_export(
    base, tmp_path
):
    train_pairs = make_pairs(20)
    eval_pairs = make_pairs(5, seed=1)

    def make_config(name):
        settings = ["model.dropout=0.5", "checkpoint.every=2"]
        return make_preference_config(base, tmp_path / name, *settings)

    last_record = Trainer(make_config("uninterrupted"), train_pairs, eval_pairs).train()
    records = read_metrics(tmp_path / "uninterrupted")
    assert records[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert last_record["eval_loss"] < 0.6

    with pytest.raises(Killed):
        Trainer(make_config("resumed"), train_pairs, eval_pairs, callbacks=[kill_at(3)]).train()
    with hide_directory(base):
        with pytest.raises(UserError, match=r"replies have none.*needs the model in init"):
            Trainer(make_config("resumed"), train_pairs, make_pairs(5, seed=2)).train()
        Trainer(make_config("resumed"), train_pairs, eval_pairs).train()
    assert read_metrics(tmp_path / "resumed") == records

    export_directory = tmp_path / "uninterrupted/hf"
    tokenizer = transformers.AutoTokenizer.from_pretrained(export_directory)
    policy = transformers.AutoModelForCausalLM.from_pretrained(export_directory)
    reference = transformers.AutoModelForCausalLM.from_pretrained(base)

    def compute_implicit_reward(prompt, reply):
        policy_logprob = compute_reply_logprob(policy, tokenizer, prompt, reply)
        reference_logprob = compute_reply_logprob(reference, tokenizer, prompt, reply)
        return DPO_BETA * (policy_logprob - reference_logprob)

    margins = [
        compute_implicit_reward(pair["prompt"], pair["chosen"])
        - compute_implicit_reward(pair["prompt"], pair["rejected"])
        for pair in eval_pairs
    ]
    assert last_record["eval_margin"] == pytest.approx(np.mean(margins), abs=1e-4)


@pytest.mark.slow
def test_a_short_dpo_run_scores_only_its_pairs_and_a_branch_scores_more_under_the_same_reference(
    tmp_path,
):
    init = tmp_path / "base"
    make_hf_model(init, spare_rows=2)
    settings = ["optimizer={schedule: constant, warmup: 0}", "data.eval_fraction=0"]
    pairs = make_pairs(40)
    Trainer(make_preference_config(init, tmp_path / "long", *settings), pairs).train()
    short_config = make_preference_config(init, tmp_path / "short", *settings, "train.steps=2")
    short_trainer = Trainer(short_config, pairs)
    short_trainer.train()
    stored_scores = short_trainer.run.open_checkpoint().read_shapes("reference")["scores"]
    assert stored_scores.shape == (2 * 6 * 2,)  # steps * pairs per step * sides

    def train_branch(name, *overrides):
        config = Config.load(
            None, "train.steps=4", *overrides, resume_from=tmp_path / "short", out=tmp_path / name
        )
        Trainer(config).train()

    train_branch("extended")
    assert read_metrics(tmp_path / "extended") == read_metrics(tmp_path / "long")[2:]
    with pytest.raises(UserError, match="not known to be that reference"):
        train_branch("changed_rope", "model.rope_theta=77")
    shutil.copy(tmp_path / "short/hf/model.safetensors", init)
    with pytest.raises(UserError, match="not known to be that reference"):
        train_branch("changed_weights")


@pytest.mark.parametrize("lora_settings", [[], ["lora={rank: 2, embeddings: false}"]])
@pytest.mark.slow
def test_dpo_evaluates_unscored_pairs_as_if_they_were_its_validation_data(
    base, tmp_path, monkeypatch, lora_settings
):
    eval_pairs = make_pairs(5, seed=1)
    config = make_preference_config(base, tmp_path / "with_eval", *lora_settings)
    expected = Trainer(config, make_pairs(8), eval_pairs).train()["eval_margin"]

    config = make_preference_config(
        base, tmp_path / "without_eval", "data.eval_fraction=0", *lora_settings
    )
    trainer = Trainer(config, make_pairs(8))
    trainer.train()

    def interrupt_scoring(*_):
        raise Killed

    # Interrupted scoring must not lose the stored scores.
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(trainer.engine, "score", interrupt_scoring)
        trainer.evaluate(eval_pairs)
    # With LoRA, the reference is the frozen weights, so `init` is not read.
    with hide_directory(base) if lora_settings else nullcontext():
        actual = trainer.evaluate(eval_pairs)["eval_margin"]
    assert actual == pytest.approx(expected, abs=1e-5) != 0


@pytest.mark.slow
def test_dpo_with_lora_is_independent_of_devices_accumulation_and_padding(
    base, tmp_path, use_devices
):
    def train_and_read_metrics(name, *settings):
        config = make_preference_config(
            base, tmp_path / name, "lora={rank: 2}", "data.eval_fraction=0", *settings
        )
        Trainer(config, make_pairs(8)).train()
        return [[record["loss"], record["grad_norm"]] for record in read_metrics(tmp_path / name)]

    expected = train_and_read_metrics("one_device")
    use_devices(4)
    actual = train_and_read_metrics(
        "sharded", "mesh={fsdp: 2, tensor: 2}", "train.micro_batch_size=2", "data.seq_len=64"
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_truncated_pair_keeps_a_common_prompt_or_is_counted_as_skipped(base):
    long_text = "the cat " * 40
    records = [
        {"prompt": "a", "chosen": f"cat {long_text}", "rejected": "dog"},
        {"prompt": "b", "chosen": f"{long_text} cat", "rejected": f"{long_text} dog"},
        {"prompt": long_text, "chosen": "cat", "rejected": "dog"},
        {"prompt": "c", "chosen": "cat", "rejected": "cat"},
        {"prompt": "", "chosen": "cat", "rejected": "dog"},
    ]
    config = make_preference_config(base, None, "data.overlong=truncate", "data.eval_fraction=0")
    trainer = Trainer(config, records)
    assert trainer.setup.skipped == {
        "pair of equal replies": 1,
        "pair without a prompt": 1,
        "example over 48 tokens": 2,
        "the end of an example over 48 tokens": 1,
    }
    batch = trainer.batch(1)
    tokens = batch["tokens"][0]  # [side, seq]
    weights = batch["weights"][0]
    [last_prompt_index] = set(weights.argmax(1))
    prompt_length = last_prompt_index + 1
    assert weights[0, -1]
    assert tokens[0, :prompt_length].tolist() == tokens[1, :prompt_length].tolist()


@pytest.mark.parametrize("template", ["chatml", pytest.param("plain", marks=pytest.mark.slow)])
def test_the_validation_rewards_of_a_reward_model_match_transformers(base, tmp_path, template):
    eval_pairs = make_pairs(5, seed=1)
    settings = ["data.layout=grouped", "train.steps=12", f"data.chat_template={template}"]
    config = make_preference_config(base, tmp_path, *settings, objective="reward")
    trainer = Trainer(config, make_pairs(24), eval_pairs)
    last_record = trainer.train()
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(math.log(2))
    assert last_record["eval_loss"] < 0.6

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf")
    chats = [
        [make_user_message(pair["prompt"]), make_assistant_message(pair[side])]
        for pair in eval_pairs
        for side in ("chosen", "rejected")
    ]
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    expected_rewards = model(**inputs).logits.detach()[:, 0]
    expected_margin = (expected_rewards[::2] - expected_rewards[1::2]).mean().item()
    assert last_record["eval_margin"] == pytest.approx(expected_margin, abs=1e-4)
    predictions = trainer.predict([{"messages": chat} for chat in chats])
    actual_rewards = [prediction["reward"] for prediction in predictions]
    np.testing.assert_allclose(actual_rewards, expected_rewards, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["objective=dpo"], "Set init"),
        (["dpo.beta=0.5"], "dpo does nothing"),
        (["objective=dpo", "init=a", "train.precision=fp8"], "fp8"),
        (["objective=grpo", "init=a"], "needs rewards"),
        (["objective=grpo", "init=a", "grpo.rewards=[{model: a, judge: b}]"], "exactly one of"),
        (
            ["objective=grpo", "init=a", "grpo.rewards=exact_match", "grpo.group_size=1"],
            "group_size",
        ),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        Trainer(Config.load(None, *settings))
