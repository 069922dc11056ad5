"""Mixtures of experts: the kernel, the load-balancing loss on any mesh, and the file layouts."""

import json
import math

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from jaxllm import Config, Trainer, UserError, export
from jaxllm.config import MeshConfig, ModelConfig, OptimizerConfig
from jaxllm.hub.families import map_hf_tensors, to_hf_config, to_stored_layout
from jaxllm.hub.load import open_model
from jaxllm.kernels import autotune, grouped, registry
from jaxllm.model.accounting import count_flops_per_token
from jaxllm.model.execution import Execution
from jaxllm.model.spec import ModelSpec
from jaxllm.model.stacking import unstack_layers
from jaxllm.parallel.mesh import count_batch_shards, make_mesh
from jaxllm.tasks.pretrain import Pretrain
from jaxllm.train.step.train_step import Step, TrainState
from tests.hub.support import make_hf_model
from tests.support import make_tiny_config

TOKENS = np.random.default_rng(0).integers(0, 300, (8, 13))
NON_PADDING_MASK = np.arange(12) < np.array([12, 1, 7, 0, 12, 3, 12, 9])[:, None]
BATCH = {
    "tokens": TOKENS[:, :-1],
    "targets": TOKENS[:, 1:],
    "segments": NON_PADDING_MASK.astype(int),
    "positions": np.where(NON_PADDING_MASK, np.arange(12), 0),
    "weights": np.float32(NON_PADDING_MASK & (np.arange(12) > 1)),
}


def assert_tensors_equal(directory, expected):
    torch.testing.assert_close(load_file(directory / "model.safetensors"), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kernel", "token_count"), [("tiled", 3), ("tiled", 200), ("tiled", 700), ("ragged-dot", 200)]
)
def test_each_group_of_tokens_is_multiplied_by_its_matrix(kernel, token_count):
    @jax.jit
    def compute_output_and_gradients(x, matrices, group_sizes, cotangent):
        y, vjp_fn = jax.vjp(
            lambda x, matrices: grouped.grouped_matmul(kernel, x, matrices, group_sizes),
            x,
            matrices,
        )
        return y, *vjp_fn(cotangent)

    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((token_count, 5), np.float32)
        matrices = rng.standard_normal((4, 5, 7), np.float32)
        cotangent = rng.standard_normal((token_count, 7), np.float32)
        # The fifth size counts the trailing tokens that are in no group.
        group_sizes = rng.multinomial(token_count, rng.dirichlet([0.3] * 5))

        torch_x = torch.tensor(x, requires_grad=True)
        torch_matrices = torch.tensor(matrices, requires_grad=True)
        groups = torch_x.split(list(group_sizes))
        group_matrices = [*torch_matrices, torch.zeros(5, 7)]
        y = torch.cat(
            [group @ matrix for group, matrix in zip(groups, group_matrices, strict=True)]
        )
        gradients = torch.autograd.grad(y, (torch_x, torch_matrices), torch.tensor(cotangent))

        results = compute_output_and_gradients(x, matrices, group_sizes[:4], cotangent)
        for actual, expected in zip(results, (y, *gradients), strict=True):
            np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)


@pytest.mark.slow
def test_an_incorrect_kernel_is_skipped(monkeypatch, capsys):
    grouped_matmul = grouped.grouped_matmul

    def multiply_incorrectly(kernel, x, matrices, group_sizes):
        return grouped_matmul("tiled", x, matrices, group_sizes + 1)

    shape = registry.GroupedMatmulShape(8, 8)
    assert autotune.verify_kernel(registry.GROUPED_MATMUL, "tiled", shape) < autotune.TOLERANCE
    monkeypatch.setattr(grouped, "grouped_matmul", multiply_incorrectly)
    assert autotune.rank_kernels(registry.GROUPED_MATMUL, ["tokamax", "tiled"], shape) == ("tiled",)
    assert "tokamax grouped matmul kernel is skipped" in capsys.readouterr().err


@pytest.mark.parametrize("is_imbalanced", [False, True])
@pytest.mark.parametrize(
    ("axis_sizes", "micro_batch_size", "execution"),
    [
        ({"fsdp": 2, "expert": 2}, 1, Execution(gather_policy="none")),
        pytest.param({"fsdp": 1}, 8, Execution(), marks=pytest.mark.thorough),
        pytest.param(
            {"fsdp": 1}, 2, Execution(remat="attention", scan=True), marks=pytest.mark.thorough
        ),
        pytest.param(
            {"fsdp": 1, "expert": 4, "tensor": 2},
            2,
            Execution(remat="full"),
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["2x2", "one micro-batch", "accumulated", "4 by tensor"],
)
def test_gradients_match_those_of_the_global_batch_in_transformers(
    tmp_path, use_devices, axis_sizes, micro_batch_size, execution, is_imbalanced
):
    reference = make_hf_model(tmp_path, "gpt_oss")
    if is_imbalanced:  # the first expert gets every token, and the last none
        for layer in reference.model.layers:
            layer.mlp.router.bias.copy_(torch.tensor([2.0, 0, 0, -9]))
            layer.mlp.router.weight.mul_(0.1)
        reference.save_pretrained(tmp_path)
    batch = {name: torch.tensor(array) for name, array in BATCH.items()}
    output = reference.requires_grad_(True)(batch["tokens"], output_router_logits=True)
    token_losses = torch.nn.functional.cross_entropy(
        output.logits.transpose(1, 2), batch["targets"], reduction="none"
    )
    expected_total = (token_losses * batch["weights"]).sum()
    layer_balance_losses = [
        load_balancing_loss_func((router_logits,), 4, 2, batch["segments"])
        for router_logits in output.router_logits
    ]
    balance_loss = sum(layer_balance_losses) / 2
    (expected_total / batch["weights"].sum() + 0.5 * balance_loss).backward()

    use_devices(math.prod(axis_sizes.values()))
    saved = open_model(tmp_path)
    mesh = make_mesh(MeshConfig(**axis_sizes))
    config = saved.config.model_copy(update={"balance_weight": 0.5})
    spec = ModelSpec(config, execution)
    step = Step(spec, Pretrain(), OptimizerConfig(), count_batch_shards(mesh), micro_batch_size)
    params = saved.load_weights(spec, mesh)
    with jax.set_mesh(mesh):
        loss, gradients, _ = jax.jit(step.compute_gradients)(
            TrainState(params, None, {}), BATCH, jax.random.key(0)
        )
        eval_loss = jax.jit(step.evaluate)(params, BATCH)
    assert eval_loss.total == pytest.approx(expected_total.item(), rel=1e-5)

    counts = np.array(loss.metrics["routing.counts"])
    token_count = NON_PADDING_MASK.sum()
    assert counts.sum(1).tolist() == [2 * token_count] * 2
    assert (counts[:, [0, 3]].tolist() == [[token_count, 0]] * 2) == is_imbalanced

    gradients = jax.device_get(unstack_layers(gradients))
    param_specs = ModelSpec(config).param_specs
    for hf_name, names in map_hf_tensors(config, param_specs).items():
        fused = np.concatenate([gradients[name] for name in names], -1)
        actual = to_stored_layout(config, [param_specs[name] for name in names], fused)
        expected = reference.get_parameter(hf_name).grad
        np.testing.assert_allclose(actual, expected, atol=2e-5, err_msg=hf_name)


def test_the_fused_layout_is_exported_as_the_published_tensors(tmp_path):
    reference = make_hf_model(tmp_path / "in", "mixtral")
    weights_path = tmp_path / "in/model.safetensors"
    expected = load_file(weights_path)
    assert "model.layers.0.block_sparse_moe.experts.3.w3.weight" in expected
    save_file(reference.state_dict(), weights_path)
    export(tmp_path / "in", tmp_path / "out")
    assert_tensors_equal(tmp_path / "out", expected)

    missing_name = "model.layers.1.block_sparse_moe.experts.2.w1.weight"
    del expected[missing_name]
    save_file(expected, weights_path)
    with pytest.raises(UserError, match=f"{missing_name} is missing"):
        open_model(tmp_path / "in")


def test_mxfp4_is_dequantized_as_in_transformers(tmp_path):
    make_hf_model(tmp_path / "in", "gpt_oss")
    weights_path = tmp_path / "in/model.safetensors"
    expected = load_file(weights_path)
    quantized = load_file(weights_path)
    for name in [name for name in quantized if name.endswith("_proj")]:
        expert_count, fan_in, fan_out = quantized.pop(name).shape
        blocks = torch.randint(256, (expert_count, fan_out, fan_in // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 135, blocks.shape[:3], dtype=torch.uint8)
        quantized[f"{name}_blocks"] = blocks
        quantized[f"{name}_scales"] = scales
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(quantized, weights_path)
    config_path = tmp_path / "in/config.json"
    hf_config = json.loads(config_path.read_text())
    hf_config["quantization_config"] = {"quant_method": "mxfp4"}
    config_path.write_text(json.dumps(hf_config))
    export(tmp_path / "in", tmp_path / "out")
    assert_tensors_equal(tmp_path / "out", expected)


def test_only_the_active_experts_count_as_flops():
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_layers": 3, "num_heads": 4}
    moe_config = ModelConfig(
        family="mixtral", num_experts=8, experts_per_token=2, intermediate_size=24, **sizes
    )
    dense_config = ModelConfig(intermediate_size=48, **sizes)
    router_flops = 6 * 3 * 32 * 8
    expected = count_flops_per_token(ModelSpec(dense_config), 10) + router_flops
    assert count_flops_per_token(ModelSpec(moe_config), 10) == expected


def test_the_large_recipe_has_the_parameter_count_of_transformers():
    spec = ModelSpec(Config.load("moe-1b-7b", "model.vocab_size=50304").model)
    hf_config = transformers.OlmoeConfig(**to_hf_config(spec.config, 8))
    with torch.device("meta"):
        reference = transformers.OlmoeForCausalLM(hf_config)
    assert spec.count_params() == reference.num_parameters()
    active_param_count = sum(map(spec.count_active_params, spec.param_specs))
    assert round(active_param_count / 1e8) == 13


@pytest.mark.slow
def test_a_run_with_muon_logs_the_expert_load_and_can_be_tuned_with_lora(
    corpus, tmp_path, use_devices
):
    use_devices(4)
    model = "model={family: qwen3_5_moe_text, num_experts: 4, layer_types: [linear, full]}"
    common_settings = ("mesh.expert=2", "train.steps=30", "optimizer.lr=0.01")
    base_config = make_tiny_config(
        corpus, model, "optimizer.name=muon", *common_settings, out=tmp_path / "base"
    )
    base_trainer = Trainer(base_config)
    base_metrics = base_trainer.train()
    assert base_metrics["loss"] < base_trainer.run.read_metrics()[0]["loss"] - 1
    assert 0 < base_metrics["expert_load/min/1"] <= 1 <= base_metrics["expert_load/max/1"] <= 2
    assert "most and least loaded expert" in (tmp_path / "base/report.html").read_text()

    lora_config = make_tiny_config(
        corpus, "lora.rank=2", *common_settings, init=tmp_path / "base/hf", out=tmp_path / "lora"
    )
    lora_trainer = Trainer(lora_config)
    assert lora_trainer.train()["eval_loss"] < base_metrics["eval_loss"]
    assert lora_trainer.predict(["the cat"], max_tokens=5)[0]["text"]
