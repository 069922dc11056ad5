"""Writes and reads named, sharded arrays. This is the only module that imports Orbax."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax
from etils.epath.backend import fsspec_backend
from orbax.checkpoint import v1 as ocp
from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator
from orbax.checkpoint._src.serialization import tensorstore_utils

from jaxllm import storage
from jaxllm.errors import UserError
from jaxllm.parallel import hosts
from jaxllm.storage import AnyPath

_CPU_WRITE_BUFFER_BYTES = 1 << 28


def write_arrays(directory: AnyPath, groups: Mapping[str, dict[str, Any]]) -> Callable[[], Any]:
    """Starts an asynchronous write, and returns once the arrays are copied off the devices.

    All hosts must call this together.

    Args:
        directory: The directory to create.
        groups: For each group name, the arrays by name.

    Returns:
        A function that blocks until the arrays are stored.
    """
    _synchronize_operation_ids()
    logging.getLogger("absl").addFilter(_should_log)
    context = _make_context(directory)
    if jax.default_backend() == "cpu":
        # Orbax's buffers share host memory with the arrays. The limit must exceed every array.
        array_limits = [array.nbytes + 1 for array in jax.tree.leaves(groups)]
        context.memory.write_concurrent_bytes = max(_CPU_WRITE_BUFFER_BYTES, *array_limits)
    with context:
        return ocp.save_checkpointables_async(str(directory), dict(groups)).result


def read_array_metadata(directory: AnyPath, group: str) -> dict[str, Any]:
    """Returns the shape and dtype of each array in a group."""
    with _make_context(directory, is_single_host=True):
        return ocp.metadata(str(directory), checkpointable_name=group).metadata


def read_arrays(directory: AnyPath, group: str, requested: dict[str, Any]) -> dict[str, Any]:
    """Reads some or all arrays of a group, regardless of the mesh that saved them.

    Each host reads its local shards, and does not wait for the other hosts.

    Args:
        directory: A directory that `write_arrays` created.
        group: The group's name.
        requested: The `ShapeDtypeStruct` of each array to read. Its dtype may be another
            floating-point type than the stored one.

    Returns:
        The arrays, with the requested shardings and dtypes.

    Raises:
        UserError: If an array is missing, or has an incompatible shape or dtype.
    """
    stored = read_array_metadata(directory, group)
    # Orbax would cast any dtype silently, and its errors name neither missing nor misshapen arrays.
    for name, struct in requested.items():
        expected = _describe_array(struct)
        actual = _describe_array(stored[name]) if name in stored else "missing"
        if actual != expected:
            raise UserError(
                f"{directory} does not match its config: {name} should be {expected}, "
                f"but is {actual}."
            )
    context = _make_context(directory, is_single_host=True)
    context.pytree.loading.partial_load = True
    with context:
        return ocp.load(str(directory), requested, checkpointable_name=group)


def _describe_array(array: Any) -> str:
    dtype = "float" if "float" in str(array.dtype) else array.dtype
    return f"{dtype}{list(array.shape)}"


def _synchronize_operation_ids() -> None:
    """Orbax names its barriers by a count of saves and loads, which can differ between hosts."""
    local_id = int(OperationIdGenerator.get_current_operation_id())
    max_id = max(hosts.run_and_all_gather(lambda: local_id))
    for _ in range(max_id - local_id):
        OperationIdGenerator.next_operation_id()


def _should_log(record: logging.LogRecord) -> bool:
    """Drops the traceback that each Orbax thread logs for a failure that is also raised."""
    return not (record.exc_info and record.levelno >= logging.ERROR and "orbax" in record.pathname)


def _make_context(directory: AnyPath, is_single_host: bool = False) -> ocp.Context:
    context = ocp.Context()
    # Buckets need a commit file. Disks use one too, so checkpoints can be copied between the two.
    context.atomicity.mode = type(context.atomicity.mode).COMMIT_FILE
    if is_single_host:
        # Orbax uses the coordinator's process ids, which differ from jax.process_index() on TPUs.
        context.multiprocessing.primary_host = hosts.get_host_index()
        context.multiprocessing.active_processes = {hosts.get_host_index()}
    if storage.is_in_bucket(directory):
        # Orbax lists directories through fsspec, whose cache misses the writes of TensorStore
        # and of other hosts.
        listings_cache = fsspec_backend.fs(str(directory)).dircache
        listings_cache.use_listings_cache = False
        listings_cache.clear()
    if _is_s3(str(directory)):
        _patch_orbax_for_s3()
    return context


def _is_s3(path: str) -> bool:
    return path.startswith("s3://")


def _make_s3_kvstore_spec(url: str) -> dict[str, str]:
    bucket, _, path = url.removeprefix("s3://").partition("/")
    spec = {"driver": "s3", "bucket": bucket, "path": path}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        spec["endpoint"] = endpoint
    if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        spec["aws_region"] = region
    return spec


@cache
def _patch_orbax_for_s3() -> None:
    """Orbax treats all paths except gs:// as local, although TensorStore supports S3."""
    utils: Any = tensorstore_utils
    uses_gcs_driver = utils._use_gcs_driver
    normalize_path = utils._normalize_path
    make_gcs_kvstore_spec = utils.gcs_utils.get_kvstore_for_gcs

    def make_kvstore_spec(path: str) -> dict[str, Any]:
        return _make_s3_kvstore_spec(path) if _is_s3(path) else make_gcs_kvstore_spec(path)

    utils._use_gcs_driver = lambda path: _is_s3(path) or uses_gcs_driver(path)
    utils._normalize_path = lambda path: path if _is_s3(path) else normalize_path(path)
    utils.gcs_utils.get_kvstore_for_gcs = make_kvstore_spec
