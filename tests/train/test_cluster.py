"""Cluster detection and meshes, on mock environments and devices. No test opens a connection."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax._src import cloud_tpu_init
from jax._src.clusters import cloud_tpu_cluster
from jax._src.lib import xla_client

from jaxllm import Config, Trainer, UserError
from jaxllm.config import ClusterConfig, MeshConfig
from jaxllm.parallel import runtime
from jaxllm.parallel.accelerators import ACCELERATORS, Topology, get_accelerator
from jaxllm.parallel.cluster import detect_cluster
from jaxllm.parallel.mesh import make_mesh
from jaxllm.parallel.tpu_flags import build_libtpu_args
from tests.support import make_tiny_config

EIGHT_GPUS = "0,1,2,3,4,5,6,7"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(
        cloud_tpu_cluster, "get_metadata", lambda key: pytest.fail(f"asked the network for {key}")
    )
    monkeypatch.setattr(cloud_tpu_cluster.BaseTpuCluster, "wait_for_coordinator", lambda *_: None)
    yield os.environ
    monkeypatch.undo()


def make_srun_variables(task_count, rank, local_rank, visible_gpus):
    variables = {
        "SLURM_JOB_ID": "4097",
        "SLURM_STEP_NODELIST": "node[03-04]",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_NTASKS": str(task_count),
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(local_rank),
    }
    if visible_gpus:
        variables["CUDA_VISIBLE_DEVICES"] = visible_gpus
    return variables


@pytest.mark.parametrize(
    ("task_count", "rank", "local_rank", "visible_gpus", "expected_gpus"),
    [
        (2, 1, 0, EIGHT_GPUS, None),  # a task for each node
        (16, 11, 3, EIGHT_GPUS, [3]),  # a task for each GPU
        (16, 11, 3, None, [3]),
        (16, 11, 3, "3", None),  # a task that is bound to its GPU
        (4, 3, 1, EIGHT_GPUS, [4, 5, 6, 7]),
    ],
)
def test_slurm_tasks_use_every_gpu_once(
    environment, task_count, rank, local_rank, visible_gpus, expected_gpus
):
    environment |= make_srun_variables(task_count, rank, local_rank, visible_gpus)
    assert detect_cluster(ClusterConfig()) == ("node03:61441", task_count, rank, expected_gpus)


def test_a_single_process_is_no_cluster(environment):
    assert detect_cluster(ClusterConfig()) is None
    # A batch script without srun.
    environment |= {
        "SLURM_JOB_ID": "1",
        "SLURM_NTASKS": "8",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
    }
    assert detect_cluster(ClusterConfig()) is None
    environment |= make_srun_variables(1, 0, 0, EIGHT_GPUS)
    assert detect_cluster(ClusterConfig()) is None
    environment |= make_srun_variables(2, 1, 0, EIGHT_GPUS)
    assert detect_cluster(ClusterConfig(num_processes=1)) is None


def test_open_mpi_takes_precedence_over_an_enclosing_slurm_job(environment):
    ranks = {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}
    environment |= make_srun_variables(2, 0, 0, "0,1") | {
        f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()
    }
    with pytest.raises(UserError, match=r"needs cluster\.coordinator"):
        detect_cluster(ClusterConfig())
    assert detect_cluster(ClusterConfig(coordinator="first:1")) == ("first:1", 4, 3, [1])
    environment["OMPI_MCA_orte_hnp_uri"] = "4096.0;tcp://127.0.0.1:34911"
    assert detect_cluster(ClusterConfig()) == ("127.0.0.1:61441", 4, 3, [1])


def test_two_tpu_slices_form_one_cluster(environment, monkeypatch):
    for module in (cloud_tpu_init, cloud_tpu_cluster):
        monkeypatch.setattr(module, "running_in_cloud_tpu_vm", True)
    environment |= {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "a,b,c,d",
        "TPU_WORKER_ID": "2",
    }
    environment |= {
        "MEGASCALE_COORDINATOR_ADDRESS": "a",
        "MEGASCALE_NUM_SLICES": "2",
        "MEGASCALE_SLICE_ID": "1",
    }
    assert detect_cluster(ClusterConfig()) == ("a:8482", 8, 6, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("{coordinator: 'a:1'}", "cluster.num_processes and cluster.process_id"),
        ("{coordinator: a}", "needs a port"),
        ("{coordinator: 'a:1', num_processes: 2, process_id: 2}", "below 2"),
    ],
)
def test_incomplete_settings_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        detect_cluster(Config.load(None, f"cluster={settings}").cluster)


@dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"


@pytest.mark.parametrize(
    ("settings", "expected_shape", "expected_node_counts"),
    [
        ({}, (4, 8, 1), (4, 1, 1)),
        ({"tensor": 2}, (4, 4, 2), (4, 1, 1)),
        ({"fsdp": 16}, (2, 16, 1), (2, 2, 1)),
    ],
)
def test_the_inter_node_network_goes_to_the_data_axis(
    settings, expected_shape, expected_node_counts
):
    gpus = [Gpu(index, slice_index=index % 4, process_index=index % 4) for index in range(32)]
    grid = make_mesh(MeshConfig(**settings), gpus).devices[:, :, 0, 0]
    assert grid.shape == expected_shape
    gpus_by_axis = (grid[:, 0, 0], grid[0, :, 0], grid[0, 0, :])
    node_counts = tuple(len({gpu.slice_index for gpu in axis_gpus}) for axis_gpus in gpus_by_axis)
    assert node_counts == expected_node_counts


@dataclass(frozen=True)
class Tpu:
    id: int
    coords: tuple
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"
    process_index: int = 0


# The physical shape of a slice, by the number in its name.
SHAPES_2D = {
    4: (2, 2, 1),
    8: (2, 4, 1),
    16: (4, 4, 1),
    32: (4, 8, 1),
    64: (8, 8, 1),
    128: (8, 16, 1),
    256: (16, 16, 1),
}
SHAPES_3D = {
    8: (2, 2, 1),
    16: (2, 2, 2),
    32: (2, 2, 4),
    64: (2, 4, 4),
    128: (4, 4, 4),
    256: (4, 4, 8),
    1024: (8, 8, 8),
}
PHYSICAL_SHAPES = {
    "v5e": SHAPES_2D,
    "v6e": SHAPES_2D,
    "v4": SHAPES_3D,
    "v5p": SHAPES_3D,
    "tpu7x": SHAPES_3D,
}
TPU_NAMES = [name for name, accelerator in ACCELERATORS.items() if accelerator.platform == "tpu"]


@pytest.mark.parametrize("name", TPU_NAMES)
def test_every_mesh_shape_maps_to_every_tpu_slice(name):
    devices_per_package = 2 if name == "tpu7x" else 1
    for slice_size, physical_shape in PHYSICAL_SHAPES[name].items():
        topology = Topology.from_name(f"{name}-{slice_size}")
        coordinates = np.ndindex(*reversed(physical_shape), devices_per_package)
        devices = [
            Tpu(index, (x, y, z), core, topology.accelerator.kind)
            for index, (z, y, x, core) in enumerate(coordinates)
        ]
        assert len(devices) == topology.device_count
        for data, tensor in [(1, 1), (2, 1), (1, 2), (2, 2), (1, 4)]:
            grid = make_mesh(MeshConfig(data=data, tensor=tensor), devices).devices
            assert grid.shape == (data, len(devices) // (data * tensor), 1, 1, tensor)
            assert sorted(device.id for device in grid.flat) == list(range(len(devices)))


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [("NVIDIA L4", 121), ("NVIDIA L40S", 362), ("NVIDIA L40", 0), ("TPU v5", 459), ("cpu", 0)],
)
def test_an_accelerator_is_identified_by_its_full_name(kind, tflops):
    device = SimpleNamespace(platform="gpu", device_kind=kind, compute_capability="8.9")
    assert get_accelerator(device).tflops == tflops


@pytest.mark.parametrize(
    ("user_variables", "fraction"),
    [
        ({}, "0.9"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, "0.5"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.6"}, "0.6"),
    ],
)
def test_jax_allocates_90_percent_of_a_gpu_unless_the_user_sets_a_fraction(
    environment, monkeypatch, user_variables, fraction
):
    environment |= user_variables
    options = {}
    monkeypatch.setattr(
        jax,
        "default_backend",
        lambda: options.update(xla_client.generate_pjrt_gpu_plugin_options()),
    )
    runtime.start_backend()
    assert options["memory_fraction"] == float(fraction)
    assert Topology.from_name("h100").memory_bytes == pytest.approx(float(fraction) * 79.1 * 2**30)
    assert {
        key: value for key, value in environment.items() if key.startswith("XLA")
    } == user_variables


@pytest.mark.parametrize(
    ("backend", "is_shared", "is_enabled"),
    [("tpu", True, True), ("gpu", False, False), ("cpu", True, False)],
)
def test_hosts_use_a_shared_compilation_cache_or_none(
    monkeypatch, tmp_path, backend, is_shared, is_enabled
):
    directories = []
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(runtime, "_is_shared_cache_configured", False)
    monkeypatch.setattr(runtime, "_set_cache_directory", directories.append)
    monkeypatch.setattr(
        runtime.hosts, "run_and_all_gather", lambda function, topic="main": [function(), is_shared]
    )
    runtime._configure_shared_cache(str(tmp_path))
    assert directories == [str(tmp_path) if is_enabled else None]
    assert list(tmp_path.iterdir()) == []


def test_the_users_tpu_flags_override_the_defaults():
    flags = build_libtpu_args("v6e", "--xla_tpu_scoped_vmem_limit_kib=1")
    assert flags.count("vmem") == 1
    assert "--xla_tpu_scoped_vmem_limit_kib=1" in flags.split()
    assert "--xla_enable_async_all_gather=true" in flags.split()
    assert build_libtpu_args("v6e", flags) == flags


@pytest.mark.parametrize(
    ("generation", "remat", "expected_flag", "unexpected_text"),
    [
        ("tpu7x", "auto", "--xla_tpu_scoped_vmem_limit_kib=61440", "host_transfer"),
        ("v5p", "auto", "--xla_enable_async_all_gather=true", "async_collective_fusion=true"),
        ("v6e", "offload", "--xla_tpu_host_transfer_overlap_limit=24", "sparse_core"),
    ],
)
def test_a_run_sets_the_flags_of_its_tpu(
    corpus, monkeypatch, generation, remat, expected_flag, unexpected_text
):
    tpus = 4, runtime.hardware_utils.TpuVersion[generation]
    monkeypatch.setattr(
        runtime.hardware_utils, "num_available_tpu_chips_and_device_id", lambda: tpus
    )
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "")
    Trainer(make_tiny_config(corpus, f"train.remat={remat}")).batch(1)
    assert expected_flag in os.environ["LIBTPU_INIT_ARGS"].split()
    assert unexpected_text not in os.environ["LIBTPU_INIT_ARGS"]
