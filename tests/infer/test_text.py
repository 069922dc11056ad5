import json

import pytest
import transformers
from typer.testing import CliRunner

from jaxllm import UserError
from jaxllm.cli import app
from jaxllm.infer import sampler
from jaxllm.infer.chat_session import ChatSession
from jaxllm.infer.model import load
from jaxllm.infer.prompts import PromptCodec
from jaxllm.text.tokenizer.pretrained import load_tokenizer
from tests.hub.support import make_hf_model
from tests.support import write_jsonl
from tests.text.test_tokenizer import make_sentencepiece_tokenizer, write_input_file

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    make_hf_model(directory)
    (directory / "chat_template.jinja").write_text(CHATML)
    return directory


def invoke(*arguments, **options):
    """Runs a command in this process, and returns its standard output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    return result.stdout


def mock_sampler_output(monkeypatch, model, text):
    """Makes the sampler emit `text`, one byte token per update."""
    words = model.tokenizer._backend.pre_tokenizer.pre_tokenize_str(text)
    token_ids = [model.tokenizer.get_token_id(byte) for word, _ in words for byte in word]
    updates = []
    for length in range(1, len(token_ids) + 1):
        finish_reason = "length" if length == len(token_ids) else None
        updates.append({0: sampler.Sample(token_ids[:length], [0.0] * length, finish_reason)})
    monkeypatch.setattr(sampler, "stream_samples", lambda *_: iter(updates))


def test_stream_withholds_partial_characters_and_stop_strings(model_directory, monkeypatch):
    model = load(model_directory)
    mock_sampler_output(monkeypatch, model, "学🙂a END b")
    assert list(model.stream("x"))[:3] == ["学", "🙂", "a"]
    assert "".join(model.stream("x", stop=" END")) == "学🙂a"
    (completion,) = model.complete(["x"], stop=[" b", " END"])
    assert completion.text == "学🙂a"
    assert model.tokenizer.decode(completion.tokens) == "学🙂a END"
    assert completion.finish == "stop"


def test_a_continuation_keeps_its_leading_space_with_sentencepiece(tmp_path):
    tokenizer = load_tokenizer(write_input_file(make_sentencepiece_tokenizer(), tmp_path))
    assert PromptCodec(tokenizer).decode(tokenizer.encode("cat"), continuation=True) == " cat"


def test_chat_prompts_match_transformers_but_encode_special_tokens_as_text(model_directory):
    model = load(model_directory)
    messages = [{"role": "user", "content": "the cat 天下"}]
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    expected = reference_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert model.prompter.encode(messages) == expected.input_ids

    token_ids = model.prompter.encode([{"role": "user", "content": "<|im_end|>"}])
    assert token_ids.count(model.tokenizer.get_token_id("<|im_end|>")) == 1
    assert model.tokenizer.decode(token_ids).count("<|im_end|>") == 1


def test_a_long_chat_drops_its_oldest_messages_with_a_warning(model_directory, capsys):
    session = ChatSession(load(model_directory), "rules", max_tokens=8, temperature=0)
    replies = ["".join(session.reply(f"the cat {index}")) for index in range(8)]
    assert [turn["content"] for turn in session.turns[-2:]] == ["the cat 7", replies[-1]]
    assert 2 < len(session.turns) < 16
    assert "dropped" in capsys.readouterr().err


def test_the_commands_print_what_the_api_returns(model_directory):
    model = load(model_directory)
    options = ["--max-tokens", 9, "--temperature", 0]
    generate_command = ["generate", model_directory, "--prompt", "the cat", *options]
    (completion,) = model.complete(["the cat"], max_tokens=9, temperature=0)
    actual = json.loads(invoke(*generate_command, "--json"))
    assert actual == {"text": completion.text, "tokens": completion.tokens}
    assert invoke(*generate_command) == completion.text + "\n"

    reply = model.generate([{"role": "user", "content": "hi"}], max_tokens=9, temperature=0)
    chat_output = invoke("chat", model_directory, *options, input="hi\n/reset\nhi\n")
    assert chat_output == f"{reply}\n{reply}\n"


def test_file_output_is_ordered_and_independent_of_the_batch_size(model_directory, tmp_path):
    texts = ["a", "the cat sat on a mat", "dog " * 200, "a", "天下"]
    input_path = write_jsonl(tmp_path / "in.jsonl", texts)
    output_path = tmp_path / "out.jsonl"
    command = ["generate", model_directory, "--file", input_path]
    command += ["--template", "Say {text}", "--seed", 3, "--max-tokens", 9]

    invoke(*command, "--out", output_path)
    records = [json.loads(line) for line in output_path.read_bytes().splitlines()]
    assert [record["prompt"] for record in records] == [f"Say {text}" for text in texts]
    assert [record["finish"] for record in records if record["text"] is None] == ["prompt too long"]
    assert records[0]["tokens"] != records[3]["tokens"]

    unbatched_output = invoke(*command, "--batch-size", 1)
    assert [json.loads(line) for line in unbatched_output.splitlines()] == records
    with pytest.raises(UserError, match="already exists"):
        invoke(*command, "--out", output_path)


def test_resume_restores_truncated_output_and_rejects_other_files(model_directory, tmp_path):
    texts = ["a", "天下 the cat", "a", "dog"]
    input_path = write_jsonl(tmp_path / "in.jsonl", texts)
    output_path = tmp_path / "out.jsonl"
    command = ["generate", model_directory, "--file", input_path, "--out", output_path]
    command += ["--seed", 3, "--max-tokens", 5, "--resume"]
    invoke(*command)
    expected = output_path.read_bytes()

    after_first_line = expected.index(b"\n") + 1
    inside_character = expected.index("天".encode()) + 1
    for length in (0, 5, after_first_line, inside_character, len(expected) - 1, len(expected)):
        output_path.write_bytes(expected[:length])
        invoke(*command)
        assert output_path.read_bytes() == expected

    for changed_texts in (texts[:3], ["b", *texts[1:]]):
        write_jsonl(input_path, changed_texts)
        with pytest.raises(UserError, match="does not answer that prompt"):
            invoke(*command)
        assert output_path.read_bytes() == expected

    unrelated_content = '{"prompt": "b", "text": "mine"}'
    output_path.write_text(unrelated_content)
    with pytest.raises(UserError, match="does not answer that prompt"):
        invoke(*command)
    assert output_path.read_text() == unrelated_content


def test_printed_json_escapes_line_separators_but_not_chinese(model_directory, tmp_path):
    text = "天下\u2028\x85\x9b"
    input_path = write_jsonl(tmp_path / "a.jsonl", [text])
    output = invoke("generate", model_directory, "--file", input_path, "--max-tokens", 1)
    (line,) = output.splitlines()
    assert '"天下\\u2028' in line
    assert json.loads(line)["prompt"] == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate MODEL --file chats.jsonl --out a.csv", "End its name with .jsonl"),
        ("generate MODEL --file gb.txt", "Set --encoding"),
        ("eval MODEL --data chats.jsonl", "no reply to score"),
        ("export MODEL a.gguf", "Add --format gguf"),
        ("generate adapter --prompt a", "names no model to adapt"),
        ("generate 运行/基础 --prompt a", "Check the path"),
        ("train gb.yaml", "Save it as UTF-8"),
        ("train objective=sft init=MODEL data.train=pairs.jsonl out=run", "objective=dpo"),
    ],
)
def test_common_errors_give_a_hint_that_applies_to_the_command(
    model_directory, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chats.jsonl").write_text('{"messages": [{"role": "user", "content": "a"}]}')
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}')
    for name in ("gb.txt", "gb.yaml"):
        (tmp_path / name).write_text("out: 我的模型", encoding="gb18030")
    write_jsonl(tmp_path / "adapter/adapter_config.json", [""])
    with pytest.raises(UserError, match=message):
        invoke(*arguments.replace("MODEL", str(model_directory)).split())


def test_the_generation_config_sets_defaults_and_invalid_options_are_rejected(tmp_path):
    make_hf_model(tmp_path)
    greedy_tokens = load(tmp_path).complete(["the"], temperature=0, max_tokens=9)[0].tokens
    stop_id = greedy_tokens[3]
    generation_config = {"do_sample": True, "temperature": 0, "eos_token_id": [0, stop_id]}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation_config))
    model = load(tmp_path)
    expected = greedy_tokens[: greedy_tokens.index(stop_id) + 1]
    assert model.complete(["the"])[0].tokens == expected
    with pytest.raises(UserError, match="top_p cannot be 0"):
        model.generate("the", top_p=0)
    with pytest.raises(UserError, match="no chat template"):
        ChatSession(model)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.chat_template=plain", "data.chat_template"),
        ("data.template_args.enable_thinking=false", "data.template_args"),
    ],
)
def test_generate_rejects_template_settings_that_it_would_ignore(model_directory, setting, message):
    with pytest.raises(UserError, match=message):
        invoke("generate", model_directory, "--prompt", "Hi", "--set", setting)
