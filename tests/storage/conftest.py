"""A folder on each object store. Every client is pointed at loopback before it is made."""

import os
import uuid

import fsspec
import pytest

from silvic_ray.storage import Location
from tests.storage import servers

# Otherwise gcsfs asks a gRPC service about each bucket, and may probe a metadata server.
# It reads the first of these when it is imported.
os.environ.update(
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false", GCSFS_NO_TELEMETRY="true", NO_GCE_CHECK="true"
)


@pytest.fixture
def gcs(monkeypatch, impatient):
    assert fsspec.get_filesystem_class("gs").__name__ == "GCSFileSystem"
    with servers.serve(servers.Gcs()) as server:
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": server.url})
        server.root = "gs://box"
        yield server


@pytest.fixture
def azure(monkeypatch, impatient):
    with servers.serve(servers.Azure()) as server:
        server.login = f"BlobEndpoint={server.url}/account;AccountName=account;AccountKey=a2V5a2V5"
        monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": server.login})
        server.root = "abfss://box@account.dfs.core.windows.net"
        yield server


@pytest.fixture(params=["gcs", "azure"])
def folder(request, monkeypatch, impatient):
    """SILVIC_TEST_AZURE may hold the connection string of an Azurite to use instead."""
    if request.param == "azure" and (login := os.environ.get("SILVIC_TEST_AZURE")):
        monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": login})
        container = Location.parse(f"abfss://{uuid.uuid4().hex}@account.dfs.core.windows.net")
        container.store.fs.mkdir(container.path)
        return container / "lake"
    server = request.getfixturevalue(request.param)
    return Location.parse(server.bucket() if request.param == "s3" else server.root) / "lake"
