import subprocess
import sys

import pytest

from jaxllm import Config, Trainer, UserError
from jaxllm.config.sources import list_recipe_names


def test_arguments_override_the_file_and_keep_their_types(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text(
        "\ufeffoptimizer:\r\n  lr: 3e-4\r\ntrain: {steps: 5, batch_size: 2}\r\n", encoding="utf-8"
    )
    config = Config.load(
        file, "train.tokens=2e9", "out=007", "data.train=[a.txt, b.txt]", "data.shuffle=false"
    )
    assert (config.optimizer.lr, config.out, config.data.shuffle) == (3e-4, "007", False)
    assert config.train.steps is None
    assert config.train.tokens == 2 * 10**9
    assert config.train.batch_size == 2
    assert config.data.sources == [["a.txt", "b.txt"]]
    assert Config.load(None, "data.train=[ab]*.txt").data.sources == [["[ab]*.txt"]]


def test_a_config_round_trips_through_yaml(tmp_path):
    config = Config.load(
        "10m",
        data={"train": [{"path": "中文.txt", "weight": 3}, {"path": ["b", "c"], "weight": 1}]},
    )
    (tmp_path / "c.yaml").write_text(config.to_yaml(), encoding="utf-8")
    assert Config.load(tmp_path / "c.yaml") == config
    assert (config.data.weights, config.data.sources) == ([3, 1], [["中文.txt"], ["b", "c"]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.setps=3"], "Did you mean train.steps"),
        (["lr=3"], "Did you mean optimizer.lr"),
        (["model.hidden_size=100"], r"hidden_size \(100\) must be a multiple of model.num_heads"),
        (["model.num_kv_heads=3"], "multiple of model.num_kv_heads"),
        (["model.hidden_size=24"], "even head size"),
        (["model.family=bert"], "Choose one of: .*gpt2"),
        (["objective=rl"], "Choose one of: .*dpo"),
        (["objective=dpo"], "Set init"),
        (["data.label_field=a"], "does nothing with objective=pretrain. Set objective=classify,"),
        (["dpo.beta=1", "objective=sft"], "dpo does nothing with objective=sft"),
        (["train.steps=0"], "train.steps cannot be '0'"),
        (["train={steps: true}"], "not true"),
        (["optimizer.lr=nan"], "optimizer.lr cannot be"),
        (["train.steps=1", "train.epochs=1"], "Keep one"),
        (["data.seq_len=8", "data.stride=9"], "would skip text"),
        (["data.encoding=rot13"], "not a text encoding"),
        (["data.train=[{path: a, weight: -1}]"], "weight: input should be greater than 0"),
        (["lora.seed=1"], "settings under lora are: rank"),
        (["train.batch_size=2.000"], "Write 2000 or 2"),
        (["data.template_args=" + "{a: " * 5000], "nested more than 32 deep"),
        (["data.template_args" + ".a" * 5000 + "=1"], "nested more than 32 deep"),
        (["book.txt"], "key=value"),
    ],
)
def test_an_invalid_setting_is_reported(settings, message):
    with pytest.raises(UserError, match=message):
        Trainer(Config.load(None, *settings)).batch(1)


def test_a_duplicate_section_is_rejected(tmp_path):
    (tmp_path / "a.yaml").write_text("train: {steps: 5}\ntrain: {batch_size: 2}\n")
    with pytest.raises(UserError, match=r"train appears twice.*line 2"):
        Config.load(tmp_path / "a.yaml")


@pytest.mark.parametrize("name", list_recipe_names())
def test_every_recipe_sets_the_run_length(name):
    train = Config.load(name).train
    assert train.steps or train.epochs or train.tokens


def test_the_package_and_its_command_line_import_without_jax():
    code = "import sys, jaxllm, jaxllm.cli; jaxllm.Config; assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_yaml_numbers_are_not_parsed_as_octal_or_stripped_of_zeros(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text("out: 007\ntrain: {steps: 010}\noptimizer: {lr: 1.000, warmup: 020}")
    config = Config.load(file)
    assert config.out == "007"
    assert config.train.steps == 10
    assert config.optimizer.lr == 1
    assert config.optimizer.warmup == 20
    file.write_text("out: 1.10\noptimizer: {lr: 0.010}")
    assert (Config.load(file).out, Config.load(file).optimizer.lr) == ("1.10", 0.01)
    file.write_text("data: {train: &a [x, y], eval: *a}")
    assert Config.load(file).data.eval == ["x", "y"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1.000}", "Write 1000 or 1"),
        ("optimizer: {warmup: 2.000}", "Write 2000 or 2"),
        ("train:\n  steps: 1:30", "cannot be '1:30'"),
        ("out: 2024-13-45", "not valid YAML"),
        ("a: " + "[" * 5000 + "]" * 5000, "32 deep"),
        ("a: &a {b: *a}", "32 deep"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "32 deep"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "aliases repeat",
        ),
    ],
    ids=range(8),
)
def test_ambiguous_or_unbounded_yaml_is_rejected(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        Config.load(tmp_path / "a.yaml")
