import json

import pytest
from typer.testing import CliRunner

from jaxllm import Config, UserError
from jaxllm.cli import app
from jaxllm.config import ModelConfig
from jaxllm.hub.families import to_hf_config
from jaxllm.scaling import aot_compile
from jaxllm.scaling.collectives import count_collective_bytes
from jaxllm.scaling.plan import plan_run
from tests.chats import make_chats, write_records
from tests.support import get_small_tokenizer


def get_state_bytes(plan):
    return sum(plan["memory"][key] for key in ("weights", "gradients", "optimizer"))


def test_training_state_is_16_bytes_per_parameter_and_is_sharded_over_devices():
    config = Config.load("wide-1.2b")
    one_device = plan_run(config, "h100x1")
    four_devices = plan_run(config, "a100x4")
    expected_parameters = 2 * 57000 * 4096 + 3 * (4 * 4096**2 + 3 * 4096 * 16384) + 7 * 4096
    assert one_device["parameters"] == expected_parameters
    assert get_state_bytes(one_device) == 16 * expected_parameters + 4  # Adam's step counter
    assert get_state_bytes(four_devices) == pytest.approx(get_state_bytes(one_device) / 4, rel=1e-4)


def test_time_and_layout_of_llama_8b():
    invocation = CliRunner().invoke(
        app, ["plan", "llama-8b", "--hardware", "v5p-128", "--mfu", "0.5", "--json"]
    )
    result = json.loads(invocation.stdout)
    assert (result["parameters"], result["devices"], result["fits"]) == (8_030_261_248, 64, True)
    flops = 160e9 * (6 * 7.505e9 + 6 * 32 * 4096 * 8192)
    assert result["hours"] == pytest.approx(flops / (0.5 * 64 * 459e12) / 3600, rel=1e-3)
    assert (
        "It does not seem to fit"
        in CliRunner().invoke(app, ["plan", "llama-8b", "--hardware", "h100x1"]).stdout
    )


def test_weights_are_sharded_across_nodes_only_if_they_do_not_fit_in_one():
    assert plan_run(Config.load("llama-8b"), "h100x64")["mesh"] == {
        "data": 8,
        "fsdp": 8,
        "tensor": 1,
    }
    large = Config.load(
        "llama-8b", "model={hidden_size: 8192, intermediate_size: 28672, num_layers: 40}"
    )
    assert plan_run(large, "h100x64")["mesh"] == {"data": 1, "fsdp": 64, "tensor": 1}


@pytest.mark.parametrize("name", ["h100x0", "v5p-3", "a100-80", "rtx"])
def test_unknown_hardware_is_rejected(name):
    with pytest.raises(UserError, match="Unknown hardware"):
        plan_run(Config(), name)


def write_hf_config(directory, recipe="llama-8b"):
    model = Config.load(recipe, "model.vocab_size=128256").model
    (directory / "config.json").write_text(json.dumps(to_hf_config(model, 131072)))
    return directory


def test_more_devices_are_not_advised_for_a_sequence_whose_activations_do_not_fit():
    result = plan_run(
        Config.load(
            "llama-8b", "mesh={tensor: 2, context: 1}", "data.seq_len=524288", "train.remat=full"
        ),
        "h100x8",
    )
    assert result["memory"]["activations"] > 32 * 524288 * 4096 * 2 / 2
    assert not result["fits"]
    assert "lower data.seq_len" in result["advice"]
    assert "use more" not in result["advice"]
    assert plan_run(Config.load("llama-8b"), "h100x1")["advice"] == "use more devices"


@pytest.mark.parametrize("objective", ["sft", "classify", "reward", "dpo", "grpo", "ppo"])
def test_every_objective_is_planned_from_a_config_alone_with_an_unknown_run_length(
    tmp_path, objective
):
    settings = [f"objective={objective}", "train.epochs=3", "data.train=elsewhere.jsonl"]
    min_frozen_bytes = 0
    if objective in ("grpo", "ppo"):
        settings.append(f"{objective}.rewards=[{{judge: {tmp_path}}}]")
        min_frozen_bytes = 2 * 8.03e9 / 8
    result = plan_run(Config.load(None, *settings, init=write_hf_config(tmp_path)), "h100x8")
    assert (result["tokens"], result["hours"], result["fits"]) == (None, None, True)
    assert result["memory"]["frozen"] >= min_frozen_bytes
    assert (
        "The length is unknown"
        in CliRunner().invoke(app, ["plan", *settings, f"init={tmp_path}"]).stdout
    )


def test_epochs_are_planned_from_the_data_without_the_weights(tmp_path):
    model = ModelConfig(vocab_size=400, hidden_size=32, num_layers=1, num_heads=2)
    get_small_tokenizer().save(tmp_path / "init")
    (tmp_path / "init/config.json").write_text(json.dumps(to_hf_config(model, 512)))
    data = write_records(tmp_path / "chats.jsonl", make_chats(40))
    settings = (
        "objective=sft",
        "data={layout: padded, seq_len: 256, eval_fraction: 0}",
        "train={batch_size: 8, epochs: 3}",
    )
    result = plan_run(
        Config.load(None, *settings, f"data.train={data}", init=tmp_path / "init"), "h100x1"
    )
    assert (result["steps"], result["tokens"]) == (15, 3 * 40 * 256)


def test_fp8_is_planned_faster():
    bf16, fp8 = (
        plan_run(Config.load("llama-1b", f"train.precision={name}")) for name in ("bfloat16", "fp8")
    )
    assert fp8["hours"] < bf16["hours"]


def test_compiling_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setattr(aot_compile, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="needs the cuda extra"):
        plan_run(Config.load("10m"), compile=True)


def test_collectives_are_counted_for_each_trip_of_their_loop():
    hlo = """
%body (p: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0)
  %g = (f32[4]{0}, f32[8]{0}) all-gather-start(%p), replica_groups=[2,2]<=[4], dimensions={0}
  %d = f32[8]{0} all-gather-invocation(%g)
  ROOT %s = f32[4]{0} reduce-scatter(%d), replica_groups=[2,2]<=[2,2]T(1,0), dimensions={0}
}
ENTRY %main (x: bf16[4]) -> f32[4] {
  %x = bf16[4]{0} parameter(0)
  %a = bf16[4]{0} all-reduce(%x), replica_groups=mesh['data'=2,'fsdp'=2] {'data'}
  %b = bf16[4]{0} all-reduce(%x), replica_groups={{0,1},{2,3}}
  ROOT %w = f32[4]{0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}"""
    assert count_collective_bytes(hlo, devices_per_node=2) == {
        "all-gather within a node": 3 * 32,
        "reduce-scatter between nodes": 3 * 32,
        "all-reduce between nodes": 8,
        "all-reduce within a node": 8,
    }


MOE = (
    "family: qwen3_moe, vocab_size: 151936, intermediate_size: 768, num_layers: 48, "
    "num_heads: 32, num_kv_heads: 4, head_dim: 128, num_experts: 128, experts_per_token: 8"
)
HYBRID = (
    "family: qwen3_5_text, vocab_size: 32768, intermediate_size: 6144, num_layers: 4, "
    "num_kv_heads: 2, linear_key_heads: 16, linear_value_heads: 32, linear_key_size: 128, "
    "linear_value_size: 128"
)


@pytest.mark.parametrize(
    ("model", "train", "hardware", "expected_gib"),
    [
        (MOE, "batch_size: 64, micro_batch_size: 1, remat: projections", "h100x16", 59.9),
        (HYBRID, "batch_size: 4, micro_batch_size: 4, remat: full", "h100x1", 19.5),
    ],
    ids=["moe", "hybrid"],
)
def test_the_memory_estimate_is_close_to_that_of_the_gpu_compiler(
    model, train, hardware, expected_gib
):
    settings = (
        f"model={{hidden_size: 2048, {model}}}",
        f"train={{{train}}}",
        "data.seq_len=4096",
        "mesh.data=1",
    )
    actual_gib = plan_run(Config.load(None, *settings), hardware)["memory"]["total"] / 2**30
    assert actual_gib == pytest.approx(expected_gib, rel=0.1)
