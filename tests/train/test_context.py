"""Context parallelism: sequences that are sharded along `mesh.context`."""

import math

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxllm import Config, Trainer, UserError
from jaxllm.config import MeshConfig
from jaxllm.kernels.attention.dispatch import AttentionKernel
from jaxllm.parallel import context
from jaxllm.parallel.mesh import TENSOR, make_mesh
from jaxllm.parallel.sharding import map_per_device
from jaxllm.scaling.plan import plan_run
from tests.chats import write_records
from tests.hub.support import make_hf_model
from tests.support import make_documents, mark_thorough, read_metrics
from tests.train.gradients import assert_trees_close, run_uneven_step

FIELDS_BY_OBJECTIVE = {
    "sft": ["prompt", "completion"],
    "classify": ["text"],
    "dpo": ["prompt", "chosen", "rejected"],
    "reward": ["prompt", "chosen", "rejected"],
    "grpo": ["prompt"],
    "ppo": ["prompt"],
}


@pytest.mark.parametrize(
    ("mesh_sizes", "head_count", "kv_head_count", "kernel_kind"),
    [
        ({"context": 2}, 9, 3, "blocked"),
        ({"context": 4}, 8, 2, "reference"),
        ({"context": 2, "tensor": 2}, 4, 4, "reference"),
    ],
    ids=str,
)
def test_attention_applies_segments_windows_and_sinks_across_shard_boundaries(
    use_devices, mesh_sizes, head_count, kv_head_count, kernel_kind
):
    use_devices(math.prod(mesh_sizes.values()))
    rng = np.random.default_rng(0)
    segments = np.array([[1] * 3 + [2] * 15 + [3] * 3 + [0] * 2])
    seq_len = segments.shape[1]
    q = rng.normal(size=(1, seq_len, head_count, 8)).astype(np.float32)
    k = rng.normal(size=(1, seq_len, kv_head_count, 8)).astype(np.float32)
    v = rng.normal(size=(1, seq_len, kv_head_count, 8)).astype(np.float32)
    sinks = rng.normal(size=head_count).astype(np.float32)

    def compute_loss(q, k, v, sinks):
        local_qkv = map(context.get_local_shard, (q, k, v))
        local_output = AttentionKernel(kernel_kind)(*local_qkv, segments, window=7, sinks=sinks)
        output = context.gather_shards(local_output, seq_len)
        return (output**2).sum() / context.count_context_shards()

    compute_loss_and_grads = jax.value_and_grad(compute_loss, range(4))

    def run_on_device(*inputs):
        return context.sum_over_shards(compute_loss_and_grads(*inputs))

    expected = jax.jit(compute_loss_and_grads)(q, k, v, sinks)
    with jax.set_mesh(make_mesh(MeshConfig(**mesh_sizes))):
        run_sharded = map_per_device(run_on_device, P(), P(), [TENSOR])
        actual = jax.jit(run_sharded)(q, k, v, sinks)
    assert_trees_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device_count", "family", "settings"),
    [
        (2, "mistral", ["mesh.context=2"]),
        (8, "mistral", ["mesh.context=4", "train={micro_batch_size: 2, remat: full}"]),
        (
            8,
            "mixtral, num_experts: 4, experts_per_token: 2",
            ["mesh={expert: 2, context: 2, tensor: 2}"],
        ),
    ],
    ids=str,
)
def test_loss_and_gradients_match_one_device(corpus, use_devices, device_count, family, settings):
    model_settings = f"model={{family: {family}, sliding_window: 11, num_layers: 1}}"
    expected = run_uneven_step(corpus, model_settings)
    use_devices(device_count)
    gather_policy = "none" if device_count > 2 else "all"
    actual = run_uneven_step(corpus, model_settings, *settings, gather_policy=gather_policy)
    assert_trees_close(actual, expected)


def test_a_model_with_delta_net_layers_is_rejected():
    with pytest.raises(UserError, match="DeltaNet"):
        plan_run(Config.load("10m", "model.family=qwen3_5_text", "mesh.context=2"), "h100x2")


def reward_letter_a(completions):
    return [text.count("a") - 0.1 * len(text) for text in completions]


def make_records(objective):
    texts = make_documents(24, words=(2, 6))
    records = []
    for index in range(8):
        record = {
            field: f"{index} {texts[index + 8 * field_index]}"
            for field_index, field in enumerate(FIELDS_BY_OBJECTIVE[objective])
        }
        if objective == "classify":
            record["label"] = index % 2
        records.append(record)
    return records


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective", ["dpo", *mark_thorough("sft", "classify", "reward", "grpo", "ppo")]
)
def test_every_objective_trains_and_validates_as_on_one_device(tmp_path, use_devices, objective):
    make_hf_model(tmp_path / "base")
    data_path = write_records(tmp_path / "data.jsonl", make_records(objective))
    settings = [
        f"objective={objective}",
        "train={steps: 2, batch_size: 2, log_every: 1}",
        "optimizer.lr=1e-3",
        f"data={{train: {data_path}, eval_fraction: 0.3}}",
    ]
    if objective == "sft":
        settings.append("lora.rank=2")
    if objective in ("grpo", "ppo"):
        reward = "tests.train.test_context:reward_letter_a"
        settings.append(
            f"{objective}={{rewards: '{reward}', max_tokens: 4, group_size: 2, kl: 0.1}}"
        )

    def train(device_count):
        use_devices(device_count)
        run_directory = tmp_path / str(device_count)
        mesh_setting = f"mesh.context={device_count}"
        config = Config.load(
            None, *settings, mesh_setting, init=tmp_path / "base", out=run_directory
        )
        Trainer(config).train()
        records = read_metrics(run_directory)
        for record in records:
            record.pop("samples", None)
        return records

    expected_records = train(1)
    actual_records = train(2)
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert actual == pytest.approx(expected, rel=1e-4, abs=3e-5)


@pytest.mark.slow
def test_the_planner_shards_only_sequences_that_do_not_fit_and_offloads_last():
    def plan_llama_8b(seq_len, *settings):
        config = Config.load("llama-8b", f"data.seq_len={seq_len}", "train.batch_size=8", *settings)
        return plan_run(config, "h100x8")

    def get_context_size(plan):
        return plan["mesh"].get("context", 1)

    short_plan = plan_llama_8b(8192)
    assert get_context_size(short_plan) == 1
    assert short_plan["advice"] is None

    sharded_plan = plan_llama_8b(131072)
    assert get_context_size(sharded_plan) > 1
    assert sharded_plan["remat"] != "offload"
    assert sharded_plan["advice"] is None

    unsharded_plan = plan_llama_8b(131072, "mesh.context=1")
    assert get_context_size(unsharded_plan) == 1
    assert unsharded_plan["remat"] == "offload"
    assert unsharded_plan["advice"] is None

    assert "mesh.context" in plan_llama_8b(1 << 19, "mesh.context=1")["advice"]
