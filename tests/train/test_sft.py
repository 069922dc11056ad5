"""Supervised fine-tuning on chats, compared with transformers."""

import json

import pytest
import torch
import transformers

import jaxllm
from jaxllm import Config, Trainer, UserError
from tests.chats import (
    get_published_template,
    make_assistant_message,
    make_chats,
    make_user_message,
    write_records,
)
from tests.hub.support import make_hf_model
from tests.support import make_tiny_config, read_metrics, run_cli
from tests.train.test_align import Killed, kill_at

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORE_INDEX = -100  # the label that transformers excludes from the loss


def compute_reference_loss(model, tokenizer, records):
    """Returns the mean loss on ChatML replies, each from after its header to its end marker."""
    end_marker_id = tokenizer.convert_tokens_to_ids("<|im_end|>")
    total_loss = 0
    total_label_count = 0
    for record in records:
        messages = record["messages"]
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = [IGNORE_INDEX] * len(ids)
        for index in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
            start = len(prompt["input_ids"])
            stop = ids.index(end_marker_id, start) + 1
            labels[start:stop] = ids[start:stop]
        with torch.no_grad():
            loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        label_count = sum(label != IGNORE_INDEX for label in labels)
        total_loss += loss.item() * label_count
        total_label_count += label_count
    return total_loss / total_label_count


@pytest.mark.parametrize(("layout", "device_count"), [("packed", 1), ("grouped", 2), ("padded", 1)])
def test_the_loss_matches_transformers_with_explicit_labels(
    tmp_path, use_devices, layout, device_count
):
    use_devices(device_count)
    model = make_hf_model(tmp_path / "base")
    records = make_chats(7, words=(1, 6))
    config = Config.load(
        None,
        "objective=sft",
        f"data.layout={layout}",
        "train={batch_size: 8, micro_batch_size: 2, steps: 1}",
        "data.eval_fraction=0",
        init=tmp_path / "base",
        out=tmp_path / "run",
    )
    metrics = Trainer(config, records).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    expected_loss = compute_reference_loss(model, tokenizer, records)
    assert metrics["loss"] == pytest.approx(expected_loss, abs=1e-5)
    assert metrics["lr"] == 2e-5
    assert 0 < metrics["padding"] < 1
    assert metrics["peak_memory_gib"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["packed", "grouped", "padded"])
def test_the_loss_of_smollm2_matches_transformers(layout):
    chats = [
        [
            make_user_message("Name a fish."),
            make_assistant_message("The tope."),
            make_user_message("Say “The tope.”"),
            make_assistant_message("The tope."),
        ],
        [make_user_message("2 + 2?"), make_assistant_message("4")],
        [
            make_user_message("What is the capital of France?"),
            make_assistant_message("Paris, on the Seine."),
        ],
    ]
    records = [{"messages": messages} for messages in chats]
    config = Config.load(
        None,
        "objective=sft",
        f"data.layout={layout}",
        "train={batch_size: 3, scan_layers: true}",
        "data.seq_len=128",
        init=SMOLLM2,
    )
    actual = Trainer(config, records).evaluate(records)["eval_loss"]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    assert actual == pytest.approx(compute_reference_loss(model, tokenizer, records), abs=1e-4)


@pytest.mark.slow
def test_a_pretrained_and_fine_tuned_model_answers_and_stops_in_a_chat_pipeline(tmp_path, corpus):
    pretraining_settings = ["train.steps=10", "data.eval_fraction=0"]
    Trainer(make_tiny_config(corpus, *pretraining_settings, out=tmp_path / "base")).train()
    replies = {"the cat": "sat on a mat", "the dog": "ran under a tree"}
    records = [{"instruction": prompt, "output": reply} for prompt, reply in replies.items()]
    config = Config.load(
        None,
        "objective=sft",
        "train.steps=120",
        "optimizer.lr=1e-2",
        "data.eval_fraction=0",
        "data.seq_len=96",
        init=tmp_path / "base",
        out=tmp_path / "chat",
    )
    trainer = Trainer(config, records)
    trainer.train()

    pipeline = transformers.pipeline("text-generation", str(tmp_path / "chat/hf"), do_sample=False)
    for prompt, reply in replies.items():
        outputs = pipeline([make_user_message(prompt)], max_new_tokens=40)
        assert outputs[0]["generated_text"][-1] == make_assistant_message(reply)
    inputs = [
        {"instruction": "the cat"},
        {"messages": [make_user_message("the dog"), make_assistant_message("unseen")]},
        "the cat",
    ]
    assert trainer.predict(inputs) == [
        {"text": replies[prompt], "finish": "stop"} for prompt in ("the cat", "the dog", "the cat")
    ]


@pytest.mark.slow
def test_a_run_from_scratch_resumes_exactly_and_rejects_changed_template_arguments(tmp_path):
    data_path = write_records(tmp_path / "chats.jsonl", make_chats(30, words=(1, 4)))

    def make_config(name, *settings):
        return make_tiny_config(
            data_path,
            "objective=sft",
            "data.seq_len=128",
            "train.steps=6",
            "checkpoint.every=3",
            "data.template_args.mode=a",
            "data.eval_fraction=0",
            *settings,
            out=tmp_path / name,
        )

    Trainer(make_config("uninterrupted")).train()
    with pytest.raises(Killed):
        Trainer(make_config("resumed"), callbacks=[kill_at(5)]).train()
    with pytest.raises(UserError, match=r"data\.template_args\.other was None, is now True"):
        Trainer(make_config("resumed", "data.template_args.other=true")).train()
    Trainer(make_config("resumed")).train()
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "uninterrupted")


def test_template_arguments_become_the_defaults_of_chat_and_of_the_export(tmp_path):
    make_hf_model(tmp_path / "base")
    template = get_published_template("qwen3")
    (tmp_path / "qwen3.jinja").write_text(template)
    settings = [
        "objective=sft",
        "train.steps=1",
        "data.eval_fraction=0",
        "data.template_args.enable_thinking=false",
    ]
    paths = {
        "init": tmp_path / "base",
        "out": tmp_path / "run",
        "data.chat_template": tmp_path / "qwen3.jinja",
    }
    Trainer(Config.load(None, *settings, **paths), make_chats(4)).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    messages = [make_user_message("a")]

    def encode_prompt(**options):
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
        return encoded["input_ids"]

    ids_without_thinking = encode_prompt(chat_template=template, enable_thinking=False)
    ids_with_thinking = encode_prompt(chat_template=template)
    assert ids_without_thinking != ids_with_thinking
    assert encode_prompt() == ids_without_thinking
    assert jaxllm.load(tmp_path / "run").prompter.encode(messages) == ids_without_thinking
    assert encode_prompt(enable_thinking=True) == ids_with_thinking


@pytest.mark.slow
def test_data_show_marks_the_trained_tokens(tmp_path):
    make_hf_model(tmp_path / "base")
    records = [{"prompt": "[red]a\x1b", "completion": "the cat"}]
    data_path = write_records(tmp_path / "chats.jsonl", records)
    settings = ["objective=sft", f"init={tmp_path}/base", f"data.train={data_path}"]
    output = run_cli("data", "show", *settings).stdout
    assert r"user\n[red]a\x1b<|im_end|>\n<|im_start|>assistant\n⟦the cat<|im_end|>⟧\n" in output
    assert json.loads(run_cli("data", "prepare", *settings, "--json").stdout)["documents"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.layout=packed"], "objective=pretrain takes data.layout=stream"),
        (["data.chat_template=chatml"], "Set objective=sft"),
        (["objective=classify", "data.layout=packed"], "grouped or padded"),
        (["objective=sft", "data.stride=4"], "data.stride does nothing"),
        (["lora.rank=4"], "Set init"),
        (["lora.alpha=4", "init=a"], "need lora.rank"),
        (["lora={rank: 4, targets: [query]}", "init=a"], "lora.targets"),
    ],
)
def test_settings_without_effect_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        Trainer(Config.load(None, *settings))
