"""Empty buckets for tests: one in this process's memory, and one in an S3 emulator on loopback."""

import logging
import os
import uuid

import fsspec
import pytest


@pytest.fixture
def s3_bucket(monkeypatch):
    """The URL of an empty bucket, which child processes can access too."""
    s3fs = pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    bucket_name = uuid.uuid4().hex
    fsspec.filesystem("s3").mkdir(bucket_name)
    yield f"s3://{bucket_name}"
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture(params=["memory", "s3"])
def bucket(request):
    if request.param == "s3":
        return request.getfixturevalue("s3_bucket")
    return f"memory://{uuid.uuid4().hex}"
