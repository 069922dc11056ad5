import os

os.environ.update(
    NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1"
)
# PyTorch's threads would busy-wait while the other pytest worker uses the core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import pytest
from hypothesis import settings

pytest_plugins = ["tests.buckets", "tests.hubs"]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
        # The tests' programs are tiny, so LLVM's optimizations take more time than they save.
        os.environ.setdefault(
            "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
        )
    # All tests, their subprocesses and later runs share one compilation cache.
    # `--cache-clear` empties it.
    default_directory = str(config.cache.mkdir("jax"))
    cache_directory = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", default_directory)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty JAXLLM_CACHE directory for each test."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JAXLLM_CACHE", str(directory))
    return directory


@pytest.fixture(autouse=True)
def use_devices(monkeypatch):
    """A function that sets how many of the 8 simulated devices are visible. The default is 1."""
    list_all_devices = jax.devices

    def set_device_count(count):
        monkeypatch.setattr(jax, "devices", lambda *backend: list_all_devices(*backend)[:count])

    set_device_count(1)
    return set_device_count


@pytest.fixture
def corpus(tmp_path):
    from tests.support import make_documents, write_jsonl

    return write_jsonl(tmp_path / "corpus.jsonl", make_documents(60))
