"""The compiled train step on several devices: its shardings and its collectives."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxllm import Config, Trainer
from jaxllm.kernels import fp8
from jaxllm.kernels.attention.dispatch import AttentionKernel
from jaxllm.kernels.weight import Weight
from jaxllm.model.execution import Execution
from jaxllm.model.precision import BFLOAT16
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel import context
from jaxllm.parallel.mesh import AXES, BATCH_AXES, TENSOR, WEIGHT_AXES
from jaxllm.parallel.runtime import get_compiler_options
from jaxllm.parallel.sharding import map_per_device
from jaxllm.tasks.pretrain import Pretrain
from jaxllm.train.engine import Engine
from jaxllm.train.step.train_step import Step
from tests.support import make_tiny_config

# This prime divides the size of every activation and of the logits, and that of no weight.
ACTIVATION_FACTOR = 23
SEQ_LEN = 2 * ACTIVATION_FACTOR
HIDDEN_SIZE = 32  # of the tiny config
COLLECTIVE_RESULT = re.compile(
    r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\("
)


def compile_step(corpus, *settings):
    """Returns the engine and the executable of its train step."""
    sizes = ["model.num_layers=1", f"data.seq_len={SEQ_LEN}", "train.batch_size=24"]
    trainer = Trainer(make_tiny_config(corpus, *sizes, *settings))
    engine = trainer.engine
    return engine, engine.compile_train_step(engine.load_batch(trainer.setup.train, 1))


def count_local_state_bytes(engine, executable):
    leaves = jax.tree.leaves(engine.abstract_state)
    shardings = jax.tree.leaves(executable.output_shardings[0])
    return sum(
        math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf, sharding in zip(leaves, shardings, strict=True)
    )


def list_collective_shapes(hlo_text):
    """Returns the shapes of the float32 arrays that the collectives of a program produce."""
    shapes = []
    for result_type in COLLECTIVE_RESULT.findall(hlo_text):
        for dimensions in re.findall(r"f32\[([\d,]+)\]", result_type):
            shapes.append([int(size) for size in dimensions.split(",")])
    return shapes


@pytest.mark.parametrize(
    ("device_count", "settings"),
    [
        (2, ["model={vocab_size: 2048, tie_embeddings: true}"]),
        (8, ["model.vocab_size=293", "train.micro_batch_size=1"]),
        (8, ["mesh={data: 2, fsdp: 2, tensor: 2}"]),
    ],
    ids=str,
)
def test_state_is_fully_sharded_and_activations_stay_in_their_batch_shard(
    corpus, use_devices, device_count, settings
):
    use_devices(device_count)
    engine, executable = compile_step(corpus, *settings)
    mesh_sizes = engine.mesh.shape
    spec = engine.step.spec

    replicated_count = spec.count_params("norm")
    shard_count = mesh_sizes["fsdp"] * mesh_sizes["tensor"]
    local_count = (spec.count_params() - replicated_count) // shard_count + replicated_count
    # Each parameter and its two moments are float32, and Adam's step count is an int32.
    assert count_local_state_bytes(engine, executable) == 12 * local_count + 4

    shapes = list_collective_shapes(executable.as_text())
    assert shapes
    max_activation_size = 0
    if mesh_sizes["tensor"] > 1:  # the devices exchange the hidden states of one micro-batch
        max_activation_size = engine.step.micro_batch_size * SEQ_LEN * HIDDEN_SIZE
    activation_shapes = [shape for shape in shapes if math.prod(shape) % ACTIVATION_FACTOR == 0]
    assert [shape for shape in activation_shapes if math.prod(shape) > max_activation_size] == []


def test_the_llama_8b_step_lowers_for_256_tpus():
    config = Config.load("llama-8b", "model.vocab_size=128256")
    device = AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    mesh = AbstractMesh((2, 32, 1, 2, 2), AXES, (AxisType.Auto,) * 5, abstract_device=device)
    execution = Execution(
        BFLOAT16, AttentionKernel("splash"), "attention", scan=True, max_logits_per_chunk=1 << 29
    )
    spec = ModelSpec(config.model, execution)
    step = Step(spec, Pretrain(), config.optimizer, shard_count=64, micro_batch_size=2)
    state = Engine(step, mesh, 0, config.train.initial).abstract_state
    dtypes = {
        "tokens": np.int32,
        "targets": np.int32,
        "segments": np.int32,
        "positions": np.int32,
        "weights": np.float32,
    }
    batch_sharding = NamedSharding(mesh, P(BATCH_AXES))
    batch = {
        name: jax.ShapeDtypeStruct((512, 8192), dtype, sharding=batch_sharding)
        for name, dtype in dtypes.items()
    }
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(step.train).trace(state, batch, np.float32(0), np.zeros(2, np.uint32))
        program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 256" in program
    # The forward, dq and dkv kernels: once for all 32 layers, and not rematerialized.
    assert program.count("@tpu_custom_call") == 3


def test_xla_accepts_the_gpu_compiler_options():
    """An unknown option would make every run on a GPU fail."""
    executable = jax.jit(jnp.sin).lower(1.0).compile(get_compiler_options("gpu"))
    assert executable(0.0) == 0


def test_bfloat16_collectives_compile_while_the_tensor_axis_is_auto():
    """There, XLA's CPU compiler aborts the process on a reduction in bfloat16."""

    def run_on_device(shard):
        grad = jax.grad(lambda x: context.gather_shards(x, 4, 0).sum())(shard)
        operand = fp8.quantize_operand(Weight(shard, sharded_axis=-2), None)
        return grad, operand.scale

    devices = np.reshape(jax.local_devices()[:4], (1, 1, 1, 2, 2))
    with jax.set_mesh(Mesh(devices, AXES)):
        out_specs = (P(WEIGHT_AXES), P())
        run = map_per_device(run_on_device, P(WEIGHT_AXES), out_specs, auto_axes=[TENSOR])
        grad, scale = jax.jit(run)(jnp.bfloat16([[1], [2], [3], [1000]]))
    assert grad.tolist() == [[2]] * 4
    assert scale.item() == 4  # 1000 / 448, rounded up to a power of two
