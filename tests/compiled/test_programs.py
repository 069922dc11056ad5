"""The programs that XLA's GPU compiler builds for small runs.

These tests need the cuda extra but no GPU: see docs/architecture.md.
"""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxllm import Config
from jaxllm.config import MeshConfig, ModelConfig
from jaxllm.hub.families import to_hf_config
from jaxllm.infer import sampler_programs, scoring
from jaxllm.infer.device_model import get_device_shapes
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.kernels.attention.decode_attention import list_decode_kernels
from jaxllm.kernels.attention.dispatch import list_attention_kernels
from jaxllm.model.execution import Execution, get_attention_shape
from jaxllm.model.precision import BFLOAT16
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel.accelerators import Topology
from jaxllm.parallel.mesh import BATCH_AXES
from jaxllm.scaling.aot_compile import compile_for_topology
from jaxllm.scaling.plan import plan_run

pytestmark = pytest.mark.compiled
VOCAB_SIZE = 2**16 + 128
MODEL = ModelConfig(
    vocab_size=VOCAB_SIZE,
    hidden_size=256,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    context_length=1024,
)
GPUS = ("a100", "h100", "b200")
DEVICE_COUNTS = (1, 16)
HARDWARE_NAMES = [f"{gpu}x{count}" for gpu in GPUS for count in DEVICE_COUNTS]
OBJECTIVES = {
    "pretrain": [],
    "sft": ["lora.rank=8"],
    "classify": [],
    "reward": [],
    "dpo": [],
    "grpo": ["grpo={rewards: 'no.such:function', kl: 0.1, group_size: 2}"],
    "ppo": ["ppo.rewards=final_number"],
}
CUDNN_FORWARD_CALL = r'custom_call_target="__cudnn\$fmha\w*Softmax"'
MICRO_BATCH_LOGIT_COUNT = 16 * 1024 * VOCAB_SIZE


@pytest.fixture
def compile_step(tmp_path):
    """Returns a function that compiles the train step of `MODEL`, and gives its plan and HLO."""
    (tmp_path / "config.json").write_text(json.dumps(to_hf_config(MODEL, 1024)))

    def compile_for_hardware(hardware, *settings):
        batch_size = 32 * Topology.from_name(hardware).device_count
        batch_settings = f"train={{batch_size: {batch_size}, micro_batch_size: 16}}"
        config = Config.load(None, batch_settings, "data.seq_len=1024", *settings, init=tmp_path)
        result = plan_run(config, hardware, compile=True, hlo=tmp_path / "hlo")
        return result, (tmp_path / "hlo").read_text()

    return compile_for_hardware


def get_largest_logit_count(hlo):
    shapes = [list(map(int, sizes.split(","))) for sizes in re.findall(r"\[(\d[\d,]*)\]", hlo)]
    return max(np.prod(shape) for shape in shapes if VOCAB_SIZE in shape)


def list_objective_cases():
    """Pairs each objective with each GPU, on one device and on two nodes alternately.

    CI has time for one GPU for each objective.
    """
    cases = []
    for objective_index, objective in enumerate(OBJECTIVES):
        for gpu_index, gpu in enumerate(GPUS):
            device_count = DEVICE_COUNTS[(objective_index + gpu_index) % 2]
            runs_in_ci = gpu_index == objective_index // 2 % len(GPUS)
            marks = () if runs_in_ci else pytest.mark.thorough
            cases.append(pytest.param(objective, f"{gpu}x{device_count}", marks=marks))
    return cases


@pytest.mark.parametrize(("objective", "hardware"), list_objective_cases())
def test_a_step_has_fused_attention_chunks_its_logits_and_donates_its_state(
    compile_step, objective, hardware
):
    result, hlo = compile_step(hardware, f"objective={objective}", *OBJECTIVES[objective])
    assert result["memory_verified"]
    assert result["fits"]
    assert result["kernel"] == ("cudnn-masked" if hardware.startswith("a100") else "cudnn-packed")
    assert re.search(CUDNN_FORWARD_CALL, hlo)
    assert re.search(r"__cudnn\$fmha\w*SoftmaxBackward", hlo)
    assert get_largest_logit_count(hlo) < MICRO_BATCH_LOGIT_COUNT

    module_header = hlo.partition("\n")[0]
    entry_computation = hlo[hlo.index("\nENTRY") :]
    state_indices = set(re.findall(r'parameter\((\d+)\).*op_name="state\.', entry_computation))
    donated_indices = set(re.findall(r"\}: \((\d+), \{\}, \w+-alias", module_header))
    assert state_indices
    assert state_indices <= donated_indices
    has_inter_node_collectives = any("between nodes" in kind for kind in result["collectives"])
    assert has_inter_node_collectives == hardware.endswith("x16")


@pytest.mark.parametrize(
    "settings",
    [
        "objective=kto",
        "objective=dpo dpo.loss=orpo",
        "objective=distill distill.teacher={}",
        "objective=distill distill.teacher={} distill.data=samples distill.kl=reverse lora.rank=8 "
        "mesh.tensor=2",
        "objective=grpo grpo.rewards=final_number grpo.normalize=dr_grpo grpo.ratio=sequence "
        "grpo.group_size=2",
    ],
)
def test_the_other_post_training_losses_chunk_their_logits(compile_step, tmp_path, settings):
    result, hlo = compile_step("h100x8", *settings.format(tmp_path).split())
    assert result["memory_verified"]
    assert result["fits"]
    assert "__cudnn$fmha" in hlo
    assert get_largest_logit_count(hlo) < MICRO_BATCH_LOGIT_COUNT


@pytest.mark.parametrize("hardware", ["h100x1", "b200x16"])
def test_every_matrix_and_the_lm_head_are_multiplied_in_fp8(compile_step, hardware):
    _, hlo = compile_step(hardware, "train.precision=fp8")
    assert hlo.count('custom_call_target="__cublas$lt$matmul$f8"') >= 3 * (7 * MODEL.num_layers + 1)


def test_inter_node_traffic_is_float32_and_does_not_grow_with_the_micro_batches(compile_step):
    two_micro_batches, hlo = compile_step("h100x16", "train.micro_batch_size=16")
    eight_micro_batches, _ = compile_step("h100x16", "train.micro_batch_size=4")
    assert two_micro_batches["collectives"] == eight_micro_batches["collectives"]
    assert not re.search(r"bf16\[.* (all-reduce|reduce-scatter)(-start)?\(", hlo)


@pytest.mark.parametrize("objective", ["pretrain", "dpo"])
def test_with_a_tensor_axis_no_embedding_matrix_is_all_reduced(compile_step, objective):
    _, hlo = compile_step("h100x8", "mesh.tensor=2", f"objective={objective}")
    reduced_shapes = re.findall(r"= (.*) all-reduce(?:-start)?\(", hlo)
    assert reduced_shapes
    vocab_pattern = rf"{VOCAB_SIZE}|{VOCAB_SIZE // 2}"
    assert not [shape for shape in reduced_shapes if re.search(vocab_pattern, shape)]


@pytest.mark.parametrize("remat", ["projections", "attention"])
def test_remat_does_not_recompute_attention(compile_step, remat):
    _, hlo = compile_step("h100x1", f"train.remat={remat}")
    assert len(re.findall(CUDNN_FORWARD_CALL, hlo)) == 1  # in the loop over layers


def test_long_sequences_of_short_documents_need_no_square_mask(compile_step):
    result, hlo = compile_step(
        "h100x8",
        "objective=sft",
        "data.seq_len=16384",
        "train={micro_batch_size: 1, remat: attention}",
    )
    assert result["kernel"] == "mosaic"
    assert "16384,16384]" not in hlo
    assert hlo.count('custom_call_target="mosaic_gpu') == 3  # forward once, dq and dkv


def test_a_scanned_base_model_is_not_copied_and_nf4_is_never_fully_dequantized(tmp_path):
    model = MODEL.model_copy(
        update={"vocab_size": 256, "hidden_size": 2048, "num_heads": 16, "num_layers": 32}
    )
    (tmp_path / "config.json").write_text(json.dumps(to_hf_config(model, 128)))
    common_settings = (
        "lora.rank=1",
        "data.seq_len=128",
        "train={batch_size: 2, micro_batch_size: 1, remat: full}",
    )
    for settings, max_fraction in (([], 1.1), (["lora.quantize=nf4"], 0.4)):
        config = Config.load(None, *common_settings, *settings, init=tmp_path)
        result = plan_run(config, "h100x1", compile=True)
        bfloat16_bytes = 2 * result["parameters"]
        assert result["memory"]["total"] < max_fraction * bfloat16_bytes


def test_context_parallelism_has_no_score_matrix_and_can_offload_layer_inputs(tmp_path):
    config = Config.load(
        "10m",
        "model={num_layers: 2, num_heads: 2, head_dim: 128}",
        "data.seq_len=131072",
        "train.batch_size=1",
        "mesh.context=2",
        "train.remat=offload",
    )
    plan_run(config, "h100x2", compile=True, hlo=tmp_path / "hlo")
    hlo = (tmp_path / "hlo").read_text()
    assert "all-to-all" in hlo
    assert not re.search(r"(65536|131072),(65536|131072)", hlo)
    assert re.search(r"bf16\[2,1,65536,\d+\]\{[\d,]+:S\(5\)\}", hlo)  # S(5) is host memory


@pytest.mark.parametrize("hardware", ["h100x1", "b200x1"])
def test_a_head_size_of_256_gets_the_packed_kernel(tmp_path, hardware):
    config = Config.load("10m", "model={num_layers: 1, num_heads: 2, head_dim: 256}")
    result = plan_run(config, hardware, compile=True, hlo=tmp_path / "hlo")
    assert result["kernel"] == "cudnn-packed"
    assert "__cudnn$fmha" in (tmp_path / "hlo").read_text()


@pytest.mark.parametrize("hardware", HARDWARE_NAMES)
def test_sampling_and_scoring_compile(hardware):
    with (
        compile_for_topology(Topology.from_name(hardware)) as topology,
        jax.set_mesh(mesh := topology.build_mesh(MeshConfig())),
    ):
        params = get_device_shapes(MODEL, mesh)
        batch_size = 4 * topology.device_count

        def make_batch_struct(*sizes, dtype=np.int32):
            sharding = NamedSharding(mesh, P(BATCH_AXES))
            return jax.ShapeDtypeStruct((batch_size, *sizes), dtype, sharding=sharding)

        token_ids = make_batch_struct(256)
        per_sequence = make_batch_struct()
        spec = ModelSpec(MODEL, Execution(BFLOAT16))
        decode_kernel = list_decode_kernels(topology.accelerator, jnp.bfloat16, MODEL.head_size)[0]
        program = sampler_programs.StaticArguments(spec, VOCAB_SIZE, decode_kernel)
        logprobs = make_batch_struct(256, dtype=np.float32)
        state = sampler_programs.DecodeState(token_ids, logprobs, *[per_sequence] * 4)
        cache = (
            sampler_programs.create_caches.lower(program, params, batch_size, 256)
            .compile()
            .out_info
        )
        prefill = sampler_programs.run_prefill.lower(
            program, 128, params, cache, state, per_sequence
        )
        prefill = prefill.compile()
        decode_arguments = (np.int32(0), np.int32(0), np.zeros(VOCAB_SIZE, bool), np.uint32(0))
        decode = sampler_programs.run_decode.lower(
            program, SamplingParams(top_p=0.9), params, cache, state, *decode_arguments
        ).compile()

        cache_bytes = sum(2 * x.size for x in jax.tree.leaves(cache)) // topology.device_count
        assert prefill.memory_analysis().alias_size_in_bytes == cache_bytes
        assert decode.memory_analysis().alias_size_in_bytes == cache_bytes
        cache_copy_pattern = r"bf16\[(?:1,)?4,2,(?:256,64|64,256)\]\S* (?:copy|transpose)\(.*"
        assert not re.findall(cache_copy_pattern, decode.as_text())
        assert decode.as_text().count('custom_call_target="__cudnn$fmha') == MODEL.num_layers

        shape = get_attention_shape(MODEL, mesh, 4, 256, 256)
        kernel = list_attention_kernels(topology.accelerator, jnp.bfloat16, shape)[0]
        forward = scoring._compute_hidden_states.lower(
            spec.with_execution(attention=kernel), params, *[token_ids] * 3
        )
        assert "__cudnn$fmha" in forward.compile().as_text()


@pytest.mark.parametrize(
    ("recipe", "hardware", "settings"),
    [
        ("124m", "h100x8", []),
        ("llama-1b", "h100x8", ["mesh.tensor=2", "train={remat: full, micro_batch_size: 8}"]),
    ],
)
def test_the_analytic_memory_estimate_is_close_to_the_compilers(recipe, hardware, settings):
    config = Config.load(recipe, *settings)
    estimated_bytes, compiled_bytes = (
        plan_run(config, hardware, compile=compile)["memory"]["total"] for compile in (False, True)
    )
    assert 0.9 <= estimated_bytes / compiled_bytes <= 1.25
