"""Runs whose family is not in transformers, or whose objective is not registered."""

import json

import numpy as np
import pytest

import jaxllm
from jaxllm import Config, UserError, export
from jaxllm.config import MeshConfig
from jaxllm.hub.init import open_init_source
from jaxllm.hub.load import open_model, read_model_config
from jaxllm.model.families import get_family_by_name
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel.mesh import make_mesh
from jaxllm.runs.checkpoint import begin_saving
from jaxllm.runs.metrics import write_metrics
from jaxllm.runs.report import write_comparison_report
from jaxllm.runs.run_directory import RunDirectory
from tests.support import get_small_tokenizer, make_random_weights, make_tiny_config


@pytest.fixture
def native_family(monkeypatch):
    """Removes the Hugging Face architecture and tables from a family, and returns its name."""
    fields = vars(get_family_by_name("qwen3"))
    monkeypatch.setitem(fields, "architecture", None)
    for table in ("modules", "config_keys", "defaults"):
        monkeypatch.setitem(fields, table, {})
    return "qwen3"


def write_run(directory, *settings):
    """Writes a run with one checkpoint of random weights, and returns the weights."""
    tokenizer = get_small_tokenizer()
    config = make_tiny_config(
        "secret.jsonl", f"model.vocab_size={tokenizer.vocab_size}", *settings, out=directory
    )
    weights = make_random_weights(ModelSpec(config.model))
    run = RunDirectory(directory)
    run.checkpoints.mkdir(parents=True)
    run.rewind(0, config.to_yaml())
    write_metrics(run.metrics, [{"step": 1, "tokens": 32, "loss": 1.25}])
    progress = {"step": 1, "tokens": 32, "sources": []}
    finish = begin_saving(run.checkpoints / "1", {"weights": weights}, progress, config, tokenizer)
    finish()
    return weights


@pytest.mark.parametrize(
    ("format", "name"), [("hf", "model"), ("peft", "adapter"), ("gguf", "model.gguf")]
)
def test_exporting_a_native_family_is_rejected_before_anything_is_written(
    tmp_path, native_family, format, name
):
    write_run(tmp_path / "run", f"model.family={native_family}")
    message = (
        r"transformers has no such architecture.*jaxllm\.load and init= take the run directory"
    )
    with pytest.raises(UserError, match=message):
        export(tmp_path / "run", tmp_path / "exports" / name, format=format)
    assert not (tmp_path / "exports").exists()


def test_a_run_of_a_native_family_opens_without_hugging_face_tables(tmp_path, native_family):
    directory = tmp_path / "run"
    expected = write_run(directory, f"model.family={native_family}")
    saved = open_model(directory)
    actual = saved.load_weights(ModelSpec(saved.config), make_mesh(MeshConfig()))
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name])
    assert read_model_config(str(directory)).family == native_family
    for key in ("init", "resume_from"):
        source = open_init_source(Config.load(None, f"{key}={directory}"))
        assert source.config.model.family == native_family
    assert "1.2500" in write_comparison_report([str(directory)]).read_text()


@pytest.mark.parametrize("is_nested", [False, True])
def test_config_json_never_matches_a_native_family(tmp_path, native_family, monkeypatch, is_nested):
    monkeypatch.setitem(vars(get_family_by_name(native_family)), "multimodal_parents", ("parent",))
    hf_config = {"model_type": native_family}
    if is_nested:
        hf_config = {"model_type": "parent", "text_config": hf_config}
    (tmp_path / "config.json").write_text(json.dumps(hf_config))
    with pytest.raises(UserError, match=f"of type {hf_config['model_type']}, and") as raised:
        open_model(tmp_path)
    supported_names = str(raised.value).partition("decoders: ")[2].partition(".")[0].split(", ")
    assert "llama" in supported_names
    assert native_family not in supported_names


@pytest.mark.parametrize("objective", ["unregistered", "data"])  # `data` is also a config section
def test_a_run_of_an_unknown_objective_samples_exports_and_reports(tmp_path, objective):
    directory = tmp_path / "run"
    write_run(directory, f"objective={objective}")
    exported = export(directory, tmp_path / "hf")
    card = (exported / "README.md").read_text()
    assert f"| `objective` | `{objective}` |" in card
    assert "| `loss` | `1.25` |" in card
    assert "secret" not in card
    assert f"objective: {objective}" in write_comparison_report([str(directory)]).read_text()
    options = {"max_tokens": 4, "temperature": 0}
    actual = jaxllm.load(directory).generate("the cat", **options)
    assert actual == jaxllm.load(exported).generate("the cat", **options)
