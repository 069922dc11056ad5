"""Lowers the train step for each TPU generation, through Pallas but not the TPU's compiler."""

import logging
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice

from jaxllm import Config
from jaxllm.kernels import autotune, grouped, registry
from jaxllm.parallel.accelerators import Topology
from jaxllm.scaling import plan

pytestmark = pytest.mark.slow
SLICES = {"v4": "v4-8", "v5e": "v5e-4", "v5p": "v5p-8", "v6e": "v6e-4", "tpu7x": "tpu7x-4"}
SHAPE = (
    "model={hidden_size: 256, intermediate_size: 384, num_layers: 2, num_heads: 4, num_kv_heads: 2}"
)
MODELS = {
    "dense": "model.family=llama",
    "mixture": "model={family: olmoe, num_experts: 8}",
    "gpt_oss": "model={family: gpt_oss, num_experts: 8, sliding_window: 128}",
    "hybrid": "model={family: qwen3_5_text, layer_types: [linear, full]}",
}
CI_CASES = {
    ("gpt_oss", "v4"),
    ("mixture", "v5e"),
    ("hybrid", "v5p"),
    ("gpt_oss", "v6e"),
    ("mixture", "tpu7x"),
}


@pytest.fixture
def mock_tpu(monkeypatch, caplog):
    """Returns a context manager in which traced code sees a TPU slice. No library may log in it."""

    @contextmanager
    def use_slice(name):
        topology = Topology.from_name(name)
        device = SimpleNamespace(
            platform="tpu",
            device_kind=topology.accelerator.kind,
            num_cores=topology.accelerator.cores,
        )
        mesh = topology.build_mesh(Config().mesh).update(
            abstract_device=AbstractDevice(device.device_kind, device.num_cores, "tpu")
        )
        monkeypatch.setattr(Topology, "build_mesh", lambda *_: mesh)
        monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
        monkeypatch.setattr("jax.extend.backend.get_default_device", lambda: device)
        with jax.sharding.use_abstract_mesh(mesh):
            yield topology
        warnings = [record for record in caplog.records if record.levelno >= logging.WARNING]
        assert [record.getMessage() for record in warnings] == []

    return use_slice


def lower_for_tpu(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("model", "generation"),
    [
        pytest.param(
            model, generation, marks=() if (model, generation) in CI_CASES else pytest.mark.thorough
        )
        for model in MODELS
        for generation in SLICES
    ],
)
def test_the_step_has_splash_attention_and_a_grouped_kernel(mock_tpu, model, generation):
    # Each device's experts get 3 x 384 x 2 = 2,304 tokens, no multiple of tokamax's tile of 1,024.
    config = Config.load(
        "10m",
        SHAPE,
        MODELS[model],
        "data.seq_len=384",
        "train={batch_size: 12, micro_batch_size: 3}",
    )
    with mock_tpu(SLICES[generation]) as topology:
        run = plan._assume_run(config, topology)
        engine = plan._plan_execution(run, topology, compile=False)[1].engine
        batch = engine.get_abstract_batch(run.batches).arrays
        program = lower_for_tpu(
            engine.step.train, engine.abstract_state, batch, np.float32(0), np.zeros(2, np.uint32)
        )
    assert "splash_mha_fwd" in program
    assert "splash_mha_dkv" in program
    if config.model.num_experts:
        assert ("chlo.ragged_dot" in program) == (generation == "v4")
        assert ("tgmm" in program) == (generation != "v4")


@pytest.mark.parametrize("generation", ["v5e", "v6e"])
def test_the_start_up_verification_of_the_grouped_matmul_lowers(mock_tpu, generation):
    with mock_tpu(SLICES[generation]) as topology:
        kind = grouped.list_grouped_matmul_kernels(topology.accelerator, jnp.bfloat16)[0]
        shape = registry.GroupedMatmulShape(2880, 2880)
        operation = registry.GROUPED_MATMUL
        verification_shape = operation.list_verification_shapes(kind, shape)[0]
        inputs = jax.eval_shape(partial(operation.make_inputs, verification_shape, True))
        compute_errors = partial(autotune.compute_errors, operation, kind, verification_shape)
        program = lower_for_tpu(compute_errors, inputs)
    assert "tgmm" in program
