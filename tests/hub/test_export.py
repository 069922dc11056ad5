import dataclasses
import json
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from jaxllm import UserError, export, storage
from jaxllm.config import ModelConfig
from jaxllm.data.prepare.corpus import prepare_corpus
from jaxllm.hub import hf_writer
from jaxllm.hub.load import SavedModel, open_model
from jaxllm.model.spec import ModelSpec
from jaxllm.text.tokenizer.pretrained import load_tokenizer
from tests.hub.support import TOKENS, compute_logits
from tests.support import HARD_TEXTS, get_small_tokenizer, make_random_weights, make_tiny_config


def make_random_model(tokenizer=None, **settings):
    tokenizer = tokenizer or get_small_tokenizer()
    defaults = {
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_layers": 2,
        "num_heads": 6,
        "num_kv_heads": 2,
    }
    config = ModelConfig(vocab_size=tokenizer.vocab_size, **defaults | settings)
    weights = make_random_weights(ModelSpec(config))
    return SavedModel(
        config, tokenizer, 96, lambda requested: {name: weights[name] for name in requested}
    )


def compute_saved_logits(saved):
    spec = ModelSpec(saved.config)
    return compute_logits(spec, saved.read(spec.param_specs), TOKENS)


def compute_hf_logits(directory):
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True
    )
    assert not any(loading_info.values()), loading_info
    return model.float()(torch.tensor(TOKENS)).logits.detach().numpy()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings", [{"family": "llama"}, {"family": "qwen3", "head_dim": 16, "norm_eps": 1e-3}]
)
def test_transformers_computes_the_same_logits(tmp_path, settings, tied):
    saved = make_random_model(tie_embeddings=tied, rope_theta=500_000, **settings)
    directory = export(saved, tmp_path / "hf")
    np.testing.assert_allclose(
        compute_hf_logits(directory), compute_saved_logits(saved), atol=1e-4, rtol=0
    )


def test_a_large_model_is_written_in_shards_and_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_writer, "MAX_SHARD_BYTES", 30_000)
    saved = make_random_model()
    directory = export(saved, tmp_path / "hf", "bfloat16")
    index = json.loads((directory / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3
    assert index["metadata"]["total_size"] == 2 * ModelSpec(saved.config).count_params()
    np.testing.assert_allclose(compute_hf_logits(directory), compute_saved_logits(saved), atol=0.15)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "source", [None, pytest.param("openai-community/gpt2", marks=pytest.mark.slow)]
)
def test_transformers_tokenizes_as_in_training_and_generates(tmp_path, family, source):
    tokenizer = load_tokenizer(source) if source else get_small_tokenizer()
    directory = export(make_random_model(tokenizer, family=family), tmp_path / "hf")
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    prefix_ids = [] if source else [tokenizer.bos_id]
    for text in HARD_TEXTS:
        token_ids = hf_tokenizer(text).input_ids
        assert token_ids == prefix_ids + tokenizer.encode(text)
        assert hf_tokenizer.decode(token_ids, skip_special_tokens=True) == text

    pipeline = transformers.pipeline("text-generation", str(directory))
    assert hf_tokenizer.model_max_length == 96
    assert pipeline.model.config.max_position_embeddings == 96
    assert hf_tokenizer.eos_token_id == tokenizer.eos_id
    assert pipeline.model.generation_config.eos_token_id == tokenizer.eos_id
    outputs = pipeline("the cat", max_new_tokens=8, do_sample=False)
    assert len(outputs[0]["generated_text"]) > len("the cat")


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("user content")
    with pytest.raises(UserError, match="already exists"):
        export(make_random_model(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
def test_a_qwen2_export_keeps_a_custom_tokenizer(tmp_path, corpus, kind, monkeypatch):
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    tokenizer = prepare_corpus(make_tiny_config(corpus, f"tokenizer.kind={kind}")).tokenizer
    directory = export(make_random_model(tokenizer, family="qwen2"), tmp_path / "hf")
    for trust_remote_code in (None, True):
        hf_tokenizer = transformers.AutoTokenizer.from_pretrained(
            directory, trust_remote_code=trust_remote_code
        )
        for text in ("the cat sat 1984", *HARD_TEXTS):
            assert hf_tokenizer(text, add_special_tokens=False).input_ids == tokenizer.encode(text)
    assert open_model(directory).tokenizer.encode("the cat") == tokenizer.encode("the cat")


@pytest.mark.parametrize(("format", "name"), [("hf", "model"), ("gguf", "model.gguf")])
def test_a_failed_write_is_reported_and_leaves_no_files(tmp_path, format, name):
    saved = make_random_model()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, hard_limit))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*: (?!None).*Free some disk space"):
            export(saved, tmp_path / name, format=format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert not list(tmp_path.iterdir())


def test_sigterm_leaves_no_files_and_the_next_export_cleans_up_after_sigkill(tmp_path):
    orphaned_name = ".jaxllm.0123abcd.unfinished"

    def terminate(requested):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        # The copy is what a killed export would leave.
        shutil.copytree(next(tmp_path.iterdir()), tmp_path / orphaned_name)
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        export(dataclasses.replace(make_random_model(), read=terminate), tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == [orphaned_name]
    with storage.make_scratch_directory(tmp_path) as active_directory:
        directory = export(make_random_model(), tmp_path / "b")
        assert set(tmp_path.iterdir()) == {directory, active_directory}


def test_an_interrupted_upload_can_be_repeated(monkeypatch):
    target = storage.resolve_path("memory://interrupted/hf")
    put_file = target.fs.put_file

    def fail_on_config(local_path, remote_path):
        if remote_path.endswith("/config.json"):
            raise RuntimeError("interrupted")
        return put_file(local_path, remote_path)

    monkeypatch.setattr(storage.time, "sleep", lambda seconds: None)  # skips the retry backoff
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="interrupted"):
        patch.setattr(target.fs, "put_file", fail_on_config)
        export(make_random_model(), target)
    assert (export(make_random_model(), target) / "config.json").exists()
    assert list(target.parent.iterdir()) == [target]


def test_tied_embeddings_that_are_stored_as_the_lm_head_load(tmp_path):
    directory = export(make_random_model(tie_embeddings=True), tmp_path / "hf")
    tensors = load_file(directory / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    actual = open_model(directory).read_host_param("embedding")
    np.testing.assert_array_equal(actual, tensors["lm_head.weight"])


def test_an_export_to_a_bucket_keeps_one_shard_on_disk_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_writer, "MAX_SHARD_BYTES", 30_000)
    local_export = export(make_random_model(), tmp_path / "hf")
    local_shard_counts = []
    upload_early = storage.upload_early

    def count_shards_and_upload(path, target):
        local_shard_counts.append(len(list(path.parent.glob("*.safetensors"))))
        upload_early(path, target)

    monkeypatch.setattr(storage, "upload_early", count_shards_and_upload)
    bucket_export = export(make_random_model(), "memory://shards/hf")
    assert len(local_shard_counts) > 2
    assert set(local_shard_counts) == {1}
    assert read_files(bucket_export) == read_files(local_export)
