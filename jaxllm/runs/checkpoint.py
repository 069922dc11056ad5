"""Reads and writes one checkpoint: a directory that is valid only if complete and checksummed.

Arrays that training does not update are stored once per run, in the directory `frozen`. That is
next to the checkpoints, or inside a checkpoint that was copied elsewhere.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.errors import UserError
from jaxllm.parallel import hosts
from jaxllm.runs import arrays, migration
from jaxllm.storage import AnyPath
from jaxllm.text.tokenizer.tokenizer import Tokenizer

FORMAT_VERSION = 2
FROZEN_DIRECTORY = "frozen"
MANIFEST_FILE = "manifest.json"
# In a bucket, the file `N.unfinished` exists while the directory N is being written or deleted.
UNFINISHED_SUFFIX = ".unfinished"
REFERENCE_GROUP = "reference"  # the arrays that represent the model before training
SAVE_TOPIC = "saving"  # the channel on which the hosts' background threads communicate
_CHECKSUM_THREAD_COUNT = 8

ArrayGroups = Mapping[str, dict[str, Any]]
_trusted_directory: ContextVar[AnyPath | None] = ContextVar("trusted_directory", default=None)


class CorruptCheckpointError(UserError):
    pass


class FrozenWeightsDirectory(NamedTuple):
    directory: AnyPath
    fingerprint: str  # of its manifest


@dataclass
class Checkpoint:
    """A verified checkpoint.

    Attributes:
        directory: The checkpoint's directory.
        progress: The content of progress.json: the step, the token count, the corpus record and
            each source's offset.
        frozen: The run's frozen weights, if it has any.
    """

    directory: AnyPath
    progress: dict[str, Any]
    frozen: FrozenWeightsDirectory | None = None

    @classmethod
    def open(cls, directory: AnyPath) -> Self:
        """Verifies all checksums, because Orbax does not detect corruption.

        All hosts must call this together, and each verifies a subset of the files.

        Raises:
            CorruptCheckpointError: If a file is missing or fails its checksum.
        """
        manifest = migration.migrate_manifest(_verify_manifest(directory))
        directory = storage.resolve_path(directory)
        frozen = None
        if manifest["frozen"]:
            frozen = _find_frozen_weights(directory, manifest["frozen"])
        progress = migration.migrate_progress(storage.read_json(directory / "progress.json"))
        return cls(directory, progress, frozen)

    @property
    def step(self) -> int:
        return self.progress["step"]

    @cached_property
    def config(self) -> Config:
        return migration.migrate_config(Config.load(str(self.directory / "config.yaml")))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with storage.fetch_directory(self.directory / "tokenizer") as local_directory:
            return Tokenizer.open(local_directory)

    def read_shapes(self, group: str) -> dict[str, Any]:
        """Returns the shape and dtype of each array in a group."""
        shapes: dict[str, Any] = {}
        for directory in self._list_array_directories(group):
            shapes |= arrays.read_array_metadata(directory, group)
        return shapes

    def read(self, group: str, requested: dict[str, Any]) -> dict[str, Any]:
        """Reads arrays, frozen ones included.

        Args:
            group: "weights", "optimizer" or `REFERENCE_GROUP`.
            requested: The `ShapeDtypeStruct` of each array to read.

        Returns:
            The arrays, with the requested shardings and dtypes.
        """
        *frozen_directories, last_directory = self._list_array_directories(group)
        result: dict[str, Any] = {}
        for directory in frozen_directories:
            stored_names = arrays.read_array_metadata(directory, group)
            frozen = {name: requested[name] for name in stored_names if name in requested}
            if frozen:
                result |= arrays.read_arrays(directory, group, frozen)
        remaining = {name: struct for name, struct in requested.items() if name not in result}
        if remaining:
            result |= arrays.read_arrays(last_directory, group, remaining)
        return result

    def _list_array_directories(self, group: str) -> list[AnyPath]:
        """Returns the Orbax directories that contain arrays of `group`, the frozen one first."""
        trainable_directory = self.directory / "arrays"
        if not (self.frozen and (self.frozen.directory / "arrays" / group).exists()):
            return [trainable_directory]
        directories = [self.frozen.directory / "arrays"]
        if (trainable_directory / group).exists():
            directories.append(trainable_directory)
        return directories


def _verify_manifest(directory: AnyPath) -> dict[str, Any]:
    """Returns the manifest of `directory`, after verifying each file's checksum against it."""
    try:
        manifest = storage.read_json(directory / MANIFEST_FILE)
        version = manifest["format_version"]
        expected = dict(manifest["checksums"])
        if version > FORMAT_VERSION:
            raise UserError(
                f"{directory} has format {version}, from a newer jaxllm. Upgrade jaxllm to open it."
            )
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(f"The checkpoint {directory} is incomplete: {error}") from None
    names = [] if directory == _trusted_directory.get() else list(expected)
    for name, actual in _compute_checksums(directory, names).items():
        if actual != expected[name]:
            reason = "fails its checksum" if actual else "is missing"
            raise CorruptCheckpointError(f"The checkpoint {directory} is corrupt: {name} {reason}.")
    return manifest


def _find_frozen_weights(checkpoint_directory: AnyPath, fingerprint: str) -> FrozenWeightsDirectory:
    for parent in (checkpoint_directory, checkpoint_directory.parent):
        directory = parent / FROZEN_DIRECTORY
        if _compute_manifest_fingerprint(directory) == fingerprint:
            _verify_manifest(directory)
            return FrozenWeightsDirectory(directory, fingerprint)
    raise CorruptCheckpointError(
        f"The checkpoint {checkpoint_directory} lacks its frozen weights: its run's directory "
        f"checkpoints/{FROZEN_DIRECTORY} must be next to it or inside it."
    )


def _compute_manifest_fingerprint(directory: AnyPath) -> str:
    return storage.compute_fingerprint(storage.read_json_or_none(directory / MANIFEST_FILE))


def save_frozen_weights(directory: AnyPath, groups: ArrayGroups) -> str | None:
    """Writes a run's frozen arrays synchronously. All hosts must call this together.

    Args:
        directory: The output directory. If it exists, it is from a launch that never completed
            a checkpoint, and is replaced.
        groups: The frozen arrays.

    Returns:
        The directory's fingerprint, or None if `groups` is empty.
    """
    if not groups:
        return None

    def delete_previous() -> None:
        if directory.exists():
            delete_checkpoint(directory)

    hosts.run_on_primary_and_broadcast(delete_previous)
    finish = _begin_writing(directory, groups, lambda staging_directory: None, manifest_extras={})
    finish()
    return hosts.run_on_primary_and_broadcast(lambda: _compute_manifest_fingerprint(directory))


@contextmanager
def skip_verification(directory: AnyPath | None) -> Iterator[None]:
    """Within the block, the checkpoint in `directory` opens without checksum verification."""
    token = _trusted_directory.set(directory)
    try:
        yield
    finally:
        _trusted_directory.reset(token)


def begin_saving(
    directory: AnyPath,
    groups: ArrayGroups,
    progress: dict[str, Any],
    config: Config,
    tokenizer: Tokenizer,
    frozen_fingerprint: str | None = None,
) -> Callable[[], None]:
    """Starts to write a checkpoint, and returns as soon as training may continue.

    Args:
        directory: The checkpoint's directory.
        groups: The arrays that training updates.
        progress: The content of progress.json.
        config: The run's resolved config.
        tokenizer: The run's tokenizer.
        frozen_fingerprint: The result of `save_frozen_weights`.

    Returns:
        A function that completes the checkpoint. All hosts must call both functions.
    """

    def write_metadata(staging_directory: AnyPath) -> None:
        with storage.write_atomically(staging_directory / "tokenizer") as local_directory:
            tokenizer.save(local_directory)
        storage.write_text(staging_directory / "config.yaml", config.to_yaml())
        storage.write_json(staging_directory / "progress.json", progress)

    return _begin_writing(directory, groups, write_metadata, {"frozen": frozen_fingerprint})


def _begin_writing(
    directory: AnyPath,
    groups: ArrayGroups,
    write_metadata: Callable[[AnyPath], None],
    manifest_extras: dict[str, Any],
) -> Callable[[], None]:
    with ExitStack() as stack:
        staging_path = hosts.run_on_primary_and_broadcast(
            lambda: str(stack.enter_context(_stage_directory(directory)))
        )
        staging_directory = storage.resolve_path(staging_path)
        wait_for_arrays = arrays.write_arrays(staging_directory / "arrays", groups)
        transaction = stack.pop_all()

    def write_metadata_and_list_files() -> list[str]:
        write_metadata(staging_directory)
        return _list_files(staging_directory)

    def finish() -> None:
        with transaction:
            wait_for_arrays()
            names = hosts.run_on_primary_and_broadcast(write_metadata_and_list_files, SAVE_TOPIC)
            checksums = _compute_checksums(staging_directory, names, SAVE_TOPIC)
            for name, checksum in checksums.items():
                if not checksum:
                    raise OSError(f"not every host sees {name}")
            manifest = {"format_version": FORMAT_VERSION, "checksums": checksums} | manifest_extras
            hosts.run_on_primary_and_broadcast(
                lambda: storage.write_json(staging_directory / MANIFEST_FILE, manifest), SAVE_TOPIC
            )
            hosts.run_on_primary_and_broadcast(transaction.close, SAVE_TOPIC)

    return finish


def check_orbax_access(probe_directory: AnyPath) -> None:
    """Tests a write before step 1, as Orbax has a separate client and credentials for buckets."""
    try:
        wait_for_arrays = arrays.write_arrays(probe_directory, {"weights": {"probe": np.zeros(1)}})
        wait_for_arrays()
    except Exception as error:
        raise UserError(
            f"Cannot save checkpoints in {probe_directory.parent}: {error}. Check your credentials."
        ) from None
    hosts.run_on_primary_and_broadcast(lambda: storage.delete_directory(probe_directory))


def _list_files(directory: AnyPath) -> list[str]:
    """Returns the relative paths of all files below `directory`."""
    if isinstance(directory, Path):
        paths = filter(Path.is_file, directory.rglob("*"))
        return sorted(path.relative_to(directory).as_posix() for path in paths)
    # This is one listing, whereas rglob would send one request per object.
    listing = directory.fs.find(directory.path, detail=True)
    return sorted(
        name.removeprefix(f"{directory.path}/")
        for name, info in listing.items()
        if info["type"] == "file" and not name.endswith("/")
    )


def move_checkpoint(source: Any, target: Any) -> None:
    """Moves a checkpoint within one disk or one bucket."""
    if isinstance(source, Path):
        source.rename(target)
        return
    names = _list_files(source)
    source_paths = [(source / name).path for name in names]
    target_paths = [(target / name).path for name in names]
    source.fs.copy(source_paths, target_paths)
    delete_checkpoint(source)


def delete_checkpoint(directory: AnyPath) -> None:
    with _mark_unfinished(directory):
        storage.delete_directory(directory, MANIFEST_FILE)


@contextmanager
def _stage_directory(directory: AnyPath) -> Iterator[AnyPath]:
    """Yields the directory to write to. Buckets cannot rename, so there it is the final one."""
    with _mark_unfinished(directory), ExitStack() as stack:
        staging_directory = directory
        if not storage.is_in_bucket(directory):
            staging_directory = stack.enter_context(storage.write_atomically(directory))
        storage.make_directory(staging_directory)
        yield staging_directory


@contextmanager
def _mark_unfinished(directory: AnyPath) -> Iterator[None]:
    """Marks a directory in a bucket as unfinished, until the block succeeds.

    The marker distinguishes a killed run's partial write, which may be deleted, from a checkpoint
    that was corrupted later, which is never deleted.
    """
    marker = directory.with_name(directory.name + UNFINISHED_SUFFIX)
    if storage.is_in_bucket(directory):
        marker.write_bytes(b"")
    yield
    marker.unlink(missing_ok=True)


def _compute_checksums(
    directory: AnyPath, names: list[str], topic: str = "main"
) -> dict[str, str | None]:
    """Computes checksums, with the files partitioned among the hosts.

    Args:
        directory: The directory that `names` are relative to.
        names: The files.
        topic: The channel on which the hosts exchange their results.

    Returns:
        Each file's checksum, or None if it is missing, sorted by name.
    """

    def compute_checksum(name: str) -> str | None:
        try:
            with (directory / name).open("rb") as file:
                return storage.compute_checksum(file)
        except FileNotFoundError:
            return None

    def compute_local_checksums() -> dict[str, str | None]:
        local_names = names[hosts.get_host_index() :: hosts.count_hosts()]
        with ThreadPoolExecutor(_CHECKSUM_THREAD_COUNT) as pool:
            return dict(zip(local_names, pool.map(compute_checksum, local_names), strict=True))

    per_host_results = hosts.run_and_all_gather(compute_local_checksums, topic)
    return dict(sorted(item for result in per_host_results for item in result.items()))
