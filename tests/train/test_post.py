"""Distillation, KTO, the DPO and GRPO variants, and tool use, from records to a model card."""

import json

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from jaxllm import Config, Trainer, UserError, load
from jaxllm.infer import sampler
from jaxllm.infer.chat_session import ChatSession
from jaxllm.text.chat.chat_tokenizer import prepare_chat_tokenizer
from tests.chats import make_assistant_message, make_user_message, write_records
from tests.hosts import run_hosts
from tests.hub.support import make_hf_model
from tests.infer.test_text import invoke
from tests.support import (
    TINY,
    get_small_tokenizer,
    make_cli_command,
    make_documents,
    mark_thorough,
    read_metrics,
)
from tests.text.test_tools import divide
from tests.train.test_align import Killed, kill_at, make_pairs

KTO_RECORDS = [
    {"prompt": pair["prompt"], "completion": pair["chosen"], "label": index % 3 > 0}
    for index, pair in enumerate(make_pairs(12))
]
CHATS = [
    {
        "messages": [
            make_user_message(record["prompt"]),
            make_assistant_message(record["completion"]),
        ]
    }
    for record in KTO_RECORDS
]
GRPO_SETTINGS = [
    "objective=grpo",
    f"grpo.rewards={__name__}:score_by_checksum",
    "grpo.group_size=4",
    "grpo.max_tokens=5",
    "grpo.passes=2",
    "grpo.clip=0.01",
]
# Each variant's settings and records. `build_settings` replaces TEACHER with the teacher's path.
VARIANTS = {
    "kto": (["objective=kto"], KTO_RECORDS),
    "orpo": (["objective=dpo", "dpo.loss=orpo"], make_pairs(12)),
    "ipo": (["objective=dpo", "dpo.loss=ipo"], make_pairs(12)),
    "simpo": (["objective=dpo", "dpo.loss=simpo"], make_pairs(12)),
    "chats": (["objective=distill", "distill.teacher=TEACHER", "data.layout=padded"], CHATS),
    "samples": (
        [
            "objective=distill",
            "distill={teacher: TEACHER, data: samples, kl: reverse, max_tokens: 5}",
        ],
        CHATS,
    ),
    "text": (
        ["objective=distill", "distill.teacher=TEACHER", "data.layout=stream"],
        [{"text": text} for text in make_documents(12)],
    ),
    "gspo": ([*GRPO_SETTINGS, "grpo.ratio=sequence", "grpo.clip_high=0.03"], CHATS),
    "dr_grpo": ([*GRPO_SETTINGS, "grpo.normalize=dr_grpo", "grpo.skip_cut=true"], CHATS),
}
TOOL_CALL_FORMAT = '<tool_call>\n{"name": "divide", "arguments": {"a": 1, "b": %d}}\n</tool_call>'


def score_by_checksum(completions):
    return [sum(map(ord, text)) % 7 for text in completions]


def make_chat_model(directory, family):
    make_hf_model(directory, family, spare_rows=2)
    prepare_chat_tokenizer(get_small_tokenizer(), "chatml", {}).save(directory)
    return directory


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = make_chat_model(tmp_path_factory.mktemp("base"), "llama")
    model_card = "---\nlicense: mit\nbase_model: some/one\ntags: [jaxllm]\n---\n"
    (directory / "README.md").write_text(model_card)
    # With many stop tokens, some completions end before max_tokens.
    generation_config = {"eos_token_id": list(range(5, 45))}
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    return directory


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("teacher"), "qwen3")


def build_settings(variant, base, teacher, data_directory):
    """Writes the records of `variant` to `data_directory`, and returns the settings of its run."""
    variant_settings, records = VARIANTS[variant]
    train_path = write_records(data_directory / "train.jsonl", records[:8])
    eval_path = write_records(data_directory / "eval.jsonl", records[8:])
    return [
        "train={batch_size: 4, steps: 2, log_every: 1}",
        "optimizer.lr=1e-2",
        "checkpoint.every=1",
        "lora.rank=2",
        "train.memory_gib=8",
        "data={seq_len: 48, layout: padded}",
        f"data.train={train_path}",
        f"data.eval={eval_path}",
        f"init={base}",
        *(setting.replace("TEACHER", str(teacher)) for setting in variant_settings),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*list(VARIANTS)[:6], *mark_thorough(*list(VARIANTS)[6:])])
def test_a_run_with_lora_resumes_exactly_and_is_evaluated_with_its_training_loss(
    base, teacher, tmp_path, variant
):
    settings = build_settings(variant, base, teacher, tmp_path)
    trainer = Trainer(Config.load(None, *settings, out=tmp_path / "uninterrupted"))
    last_record = trainer.train()
    resumed_directory = tmp_path / "resumed"
    with pytest.raises(Killed):
        Trainer(Config.load(None, *settings, out=resumed_directory), callbacks=[kill_at(2)]).train()
    Trainer(Config.load(None, *settings, out=resumed_directory)).train()
    assert read_metrics(resumed_directory) == read_metrics(tmp_path / "uninterrupted")
    assert last_record["grad_norm"] > 1e-3
    if trainer.config.objective == "grpo":
        assert last_record["clip_share"] > 0
        assert 0 < last_record["cut_share"] < 1
    elif not trainer.config.distill.teacher:
        output = invoke("eval", resumed_directory, "--data", tmp_path / "eval.jsonl", "--json")
        evaluation = json.loads(output)
        assert evaluation["loss"] == pytest.approx(last_record["eval_loss"], rel=1e-4)
        assert evaluation["examples"] == 4

    card = ModelCard.load(resumed_directory / "hf/README.md")
    assert card.data.license == "mit"
    assert card.data.base_model == "some/one"
    assert card.data.tags[1] == trainer.config.objective
    assert f"`eval_loss` | `{last_record['eval_loss']:.4g}`" in card.text
    assert tmp_path.parent.name not in str(card)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["chats", *mark_thorough(*(name for name in VARIANTS if name != "chats"))]
)
def test_two_hosts_with_small_micro_batches_match_one_host(base, teacher, tmp_path, variant):
    settings = build_settings(variant, base, teacher, tmp_path)
    Trainer(Config.load(None, *settings, out=tmp_path / "one_host")).train()

    meshes = {"samples": "mesh={fsdp: 2, tensor: 2}", "chats": "mesh={fsdp: 2, context: 2}"}
    settings.append("train.micro_batch_size=1")
    devices_per_host = 1
    if variant in meshes:
        settings.append(meshes[variant])
        devices_per_host = 2
    command = make_cli_command("train", *settings, f"out={tmp_path / 'two_hosts'}")
    run_hosts(command, devices=devices_per_host)

    expected_records = read_metrics(tmp_path / "one_host")
    actual_records = read_metrics(tmp_path / "two_hosts")
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert actual.pop("samples", None) == expected.pop("samples", None)
        if expected["step"] == 1:  # all margins are 0, so rounding errors determine the accuracy
            actual.pop("accuracy", None)
            expected.pop("accuracy", None)
        assert actual == pytest.approx(expected, abs=2e-4, rel=2e-4)


def test_a_new_student_uses_the_teachers_tokenizer_and_a_different_one_is_rejected(
    teacher, tmp_path
):
    config = Config.load(None, TINY[0], objective="distill", distill={"teacher": teacher})
    texts = [{"text": text} for text in make_documents(20)]
    assert Trainer(config, texts).setup.config.distill.data == "text"
    assert Trainer(config, CHATS).setup.config.distill.data == "chats"

    get_small_tokenizer().save(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab.update(a=vocab["b"], b=vocab["a"])
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(UserError, match="has another tokenizer"):
        _ = Trainer(config.replace({"tokenizer.path": tmp_path}), texts).setup


def test_a_kto_record_keeps_its_label_and_an_unlabelled_one_is_rejected(base):
    config = Config.load(
        None, "data={shuffle: false, eval_fraction: 0, layout: padded}", objective="kto", init=base
    )
    batch = Trainer(config, KTO_RECORDS[:6] + make_pairs(1, 1)).batch(1)
    assert batch["desirable"].tolist() == [0, 1, 1, 0, 1, 1, 1, 0]

    def get_replies(side):
        sequences = zip(batch["targets"][:, side], batch["weights"][:, side], strict=True)
        return [tuple(targets[weights > 0]) for targets, weights in sequences]

    # The second side has another record's reply, with which KTO estimates the KL divergence.
    replies = get_replies(0)
    assert get_replies(1) == replies[4:] + replies[:4]
    with pytest.raises(UserError, match="needs a label"):
        Trainer(config, CHATS).batch(1)


def test_the_evaluation_loss_of_a_chat_covers_its_replies_and_matches_transformers(base, tmp_path):
    messages = [*CHATS[0]["messages"], *CHATS[1]["messages"]]
    actual = load(base).evaluate(write_records(tmp_path / "chats.jsonl", [{"messages": messages}]))

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
    labels = torch.full_like(ids, -100)
    for index in (1, 3):
        prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
        start = len(prompt["input_ids"])
        end = len(tokenizer.apply_chat_template(messages[: index + 1])["input_ids"]) - 1
        labels[0, start:end] = ids[0, start:end]
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert actual["loss"] == pytest.approx(model(ids, labels=labels).loss.item(), abs=1e-4)
    assert actual["tokens"] == (labels >= 0).sum()


@pytest.fixture
def tool_calling_model(tmp_path, monkeypatch):
    """The directory of a model with a long context, and with a fake sampler.

    The sampler calls `divide` with the divisor 4 for even prompt indices and 0 for odd ones. Its
    next reply repeats the tool's result.
    """
    directory = make_chat_model(tmp_path / "model", "llama")
    config = json.loads((directory / "config.json").read_text()) | {"max_position_embeddings": 1024}
    (directory / "config.json").write_text(json.dumps(config))

    def stream_fake_samples(model, prompts, *_, **__):
        for index, ids in enumerate(prompts):
            _, tool_header, tool_result = model.tokenizer.decode(ids).rpartition("\ntool\n")
            divisor = 0 if index % 2 else 4
            text = tool_result.partition("\n")[0] if tool_header else TOOL_CALL_FORMAT % divisor
            tokens = [*model.tokenizer.encode(text), model.tokenizer.get_token_id("<|im_end|>")]
            yield {index: sampler.Sample(tokens, [-6.0] * len(tokens), "stop")}

    monkeypatch.setattr(sampler, "stream_samples", stream_fake_samples)
    return directory


def test_generate_and_chat_accept_tools_and_return_parsed_calls(tool_calling_model, tmp_path):
    expected_call = {"name": "divide", "arguments": {"a": 1, "b": 4}}
    reply = load(tool_calling_model).reply("Hi", tools=[divide])
    assert reply["tool_calls"][0]["function"] == expected_call

    schemas_path = tmp_path / "tools.json"
    schemas_path.write_text('[{"name": "divide"}]')
    prompts_path = tmp_path / "prompts.txt"
    prompts_path.write_text("Hi")
    for arguments in (["--prompt", "Hi", "--json"], ["--file", prompts_path]):
        output = invoke("generate", tool_calling_model, *arguments, "--tools", schemas_path)
        assert json.loads(output)["message"]["tool_calls"][0]["function"] == expected_call

    output = invoke("chat", tool_calling_model, "--tools", f"{__name__}:divide", input="Hi\n")
    assert output.endswith("gave 0.25]\n0.25\n")

    # Given only a schema, the session takes the user's next text as the tool's result.
    session = ChatSession(load(tool_calling_model), tools=[{"name": "divide"}])
    assert "".join(session.reply("Hi")).endswith(" divide]")
    assert "".join(session.reply("so much")) == "so much"


def test_a_rollout_trains_only_on_sampled_tokens_and_rewards_receive_trl_messages(
    tool_calling_model,
):
    received_roles = []

    def score_trl_messages(prompts, completions, **_):
        scores = [1.0 if messages[-1]["content"] == "0.25" else None for messages in completions]
        for prompt, completion in zip(prompts, completions, strict=True):
            received_roles.append([message["role"] for message in prompt + completion])
        return scores

    config = Config.load(
        None, "grpo={group_size: 2, max_tokens: 256}", objective="grpo", init=tool_calling_model
    )
    trainer = Trainer(
        config,
        [{"prompt": "Hi"}],
        rewards=[score_trl_messages, lambda completions: [0, 0]],
        tools=[divide],
    )
    engine = trainer.engine
    rollouts = engine.components.rollouts
    tokenizer = trainer.setup.corpus.tokenizer
    params = trainer._get_params()
    prompts = engine.fetch_inputs(trainer.setup.train, 1) * 2
    episodes, metrics = rollouts.sample_and_reward(engine, params, prompts, temperature=1, seed=0)
    assert metrics["reward"].tolist() == [1, 0]
    assert metrics["tool_errors"].tolist() == [0, 1]
    assert received_roles == [["user", "assistant", "tool", "assistant"]] * 2

    sequences = rollouts.build_sequences(prompts, episodes)
    trained_ids = sequences["targets"][0][sequences["weights"][0] > 0].tolist()
    trained_text = tokenizer.decode(trained_ids, keep_special=True)
    assert trained_text == TOOL_CALL_FORMAT % 4 + "<|im_end|>0.25<|im_end|>"

    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(tool_calling_model)
    expected = hf_tokenizer.apply_chat_template(
        [make_user_message("Hi"), *episodes[1].messages], tools=prompts[0].conversation.tools
    )
    assert prompts[1].ids + episodes[1].tokens == expected["input_ids"][:-1]
    assert "Divides two numbers" in tokenizer.decode(prompts[0].ids)
    assert "ZeroDivision" in episodes[1].text
    with pytest.raises(UserError, match=r"Trainer\(tools=\)"):
        Trainer(trainer.config)
