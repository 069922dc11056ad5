from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from jaxllm import UserError, storage

FILE_NAMES = ["a", "done", "inner/b", "z"]


def write_files(directory):
    (directory / "inner").mkdir(parents=True)
    for name in FILE_NAMES:
        (directory / name).write_text(name)


def make_error(**attributes):
    error = OSError("request failed")
    vars(error).update(attributes)
    return error


@pytest.fixture
def delays(monkeypatch):
    """The durations that were passed to `time.sleep`, which returns at once."""
    durations = []
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=durations.append))
    return durations


def test_directory_round_trips_through_a_bucket_with_its_marker_last(bucket, monkeypatch):
    directory = storage.resolve_path(f"{bucket}/runs/1")
    sibling_file = directory.parent / "10" / "other.json"
    uploaded_paths = []
    put_file = directory.fs.put_file

    def put_and_record(source, target):
        put_file(source, target)
        uploaded_paths.append(target)

    monkeypatch.setattr(directory.fs, "put_file", put_and_record)
    storage.check_writable(directory)
    storage.write_json(sibling_file, [1])
    with storage.write_atomically(directory, marker="done") as scratch:
        write_files(scratch)
    assert len(uploaded_paths) == 5
    assert uploaded_paths[-1] == (directory / "done").path
    with storage.fetch_directory(directory) as local_copy:
        contents = [path.read_text() for path in local_copy.rglob("*") if path.is_file()]
        assert sorted(contents) == FILE_NAMES
        assert (local_copy / "inner/b").exists()
    storage.delete_directory(directory, marker="done")
    assert not (directory / "a").exists()
    assert storage.read_json(sibling_file) == [1]


def test_failed_block_uploads_nothing(bucket):
    directory = storage.resolve_path(f"{bucket}/run")
    with pytest.raises(KeyboardInterrupt), storage.write_atomically(directory) as scratch:
        write_files(scratch)
        raise KeyboardInterrupt
    assert not directory.exists()


def test_missing_bucket_is_reported_and_not_created(s3_bucket):
    directory = storage.resolve_path(f"{s3_bucket}-typo/run")
    with pytest.raises(UserError, match=r"Cannot write to s3://.*-typo/run.*bucket exists"):
        storage.check_writable(directory)
    assert not directory.parent.exists()


def test_unwritable_location_is_rejected(tmp_path):
    with pytest.raises(UserError, match="gs:// or s3://"):
        storage.resolve_path("http://127.0.0.1/run")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write"):
        storage.check_writable(storage.resolve_path(tmp_path / "file" / "run"))


def test_transient_errors_are_retried_until_the_request_succeeds(delays):
    request = Mock(side_effect=[make_error(status=503), TimeoutError(), "content"])
    assert storage.call_with_retries(request) == "content"
    assert len(delays) == 2


def test_last_error_is_raised_after_nine_jittered_delays(delays):
    request = Mock(side_effect=[OSError(f"attempt {index}") for index in range(1, 12)])
    with pytest.raises(OSError, match="attempt 10"):
        storage.call_with_retries(request)
    for actual, expected in zip(delays, [0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30], strict=True):
        assert 0.5 * expected <= actual <= 1.5 * expected


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(),
        PermissionError(),
        UserError("invalid"),
        KeyboardInterrupt(),
        make_error(status=403),
        make_error(response=SimpleNamespace(status_code=404)),
    ],
)
def test_permanent_error_is_not_retried(delays, error):
    with pytest.raises(type(error)):
        storage.call_with_retries(Mock(side_effect=[error, "content"]))
    assert delays == []
