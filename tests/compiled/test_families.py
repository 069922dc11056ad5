"""The kernels that XLA's compiler gives each kind of model on each GPU.

Each case runs in a separate process, because Mosaic assembles all kernels of a process for the
first GPU that it sees.
"""

import json

import pytest

from tests.support import run_cli

pytestmark = pytest.mark.compiled
SHAPE = (
    "model={hidden_size: 256, intermediate_size: 384, num_layers: 1, num_heads: 4, num_kv_heads: 2}"
)
MODELS = {
    "dense": "model.family=llama",
    "mixture": "model={family: olmoe, num_experts: 24}",
    "gpt_oss": "model={family: gpt_oss, num_experts: 24, sliding_window: 128}",
    "gemma2": (
        "model={family: gemma2, attention_cap: 50, logit_cap: 30, sliding_window: 128, "
        "head_dim: 256}"
    ),
    "hybrid": (
        "model={family: qwen3_5_moe_text, num_experts: 24, num_layers: 2, "
        "layer_types: [linear, full]}"
    ),
}
CUDNN_KERNELS = {
    "a100": "cudnn-masked",
    "rtx4090": "cudnn-masked",
    "h100": "cudnn-packed",
    "b200": "cudnn-packed",
    "rtx5090": "cudnn-packed",
}
CI_CASES = {
    ("gpt_oss", "a100"),
    ("gemma2", "rtx4090"),
    ("gpt_oss", "h100"),
    ("hybrid", "b200"),
    ("mixture", "rtx5090"),
}


@pytest.mark.parametrize(
    ("model", "gpu"),
    [
        pytest.param(model, gpu, marks=() if (model, gpu) in CI_CASES else pytest.mark.thorough)
        for model in MODELS
        for gpu in CUDNN_KERNELS
    ],
)
def test_attention_is_fused_no_expert_matmul_is_dense_and_no_library_logs(tmp_path, model, gpu):
    has_experts = "num_experts" in MODELS[model]
    mesh = "mesh.expert=2" if model == "gpt_oss" else "mesh.expert=1"
    settings = "10m", SHAPE, MODELS[model], mesh, "train={batch_size: 8, micro_batch_size: 2}"
    process = run_cli(
        "plan", *settings, "--hardware", f"{gpu}x4", "--hlo", tmp_path / "hlo", "--json"
    )
    result = json.loads(process.stdout)
    hlo = (tmp_path / "hlo").read_text()
    assert process.stderr == ""
    assert result["fits"]

    if model not in ("gpt_oss", "gemma2"):
        assert result["kernel"] == CUDNN_KERNELS[gpu]
        assert "__cudnn$fmha" in hlo
    elif gpu == "rtx5090":  # no library has a softcap or sinks for it
        assert result["kernel"] == "reference"
    else:
        assert result["kernel"] == "mosaic"
        assert "512,512]" not in hlo

    if not has_experts:
        assert result["grouped_matmul"] is None
        return
    if gpu == "h100":
        assert result["grouped_matmul"] == "tokamax"
        assert "ragged_dot_sm90" in hlo
    else:
        assert result["grouped_matmul"] == "ragged-dot"
        assert " ragged-dot(" in hlo
    # These would be the dense product of all tokens and all experts.
    assert "[24,2048," not in hlo
    assert "[12,4096," not in hlo
    assert model == "hybrid" or " while(" not in hlo
