"""A folder on each object store. Every client is pointed at loopback before it is made."""

import os
import socket
import subprocess
import uuid

import fsspec
import pytest

from silvic_ray.storage import Location
from tests.nights import ROOT, wait_until
from tests.nodes import free_port
from tests.s3 import refusal
from tests.storage import servers

AZURITE = ROOT / ".venv/azurite/node_modules/.bin/azurite-blob"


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


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """The connection string of Microsoft's emulator."""
    if not AZURITE.exists():
        pytest.skip("`make azurite` installs it")
    port, key = free_port(), "a2V5a2V5"
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with subprocess.Popen(
        [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags],
        env=os.environ | {"AZURITE_ACCOUNTS": f"account:{key}"},
        cwd=tmp_path_factory.mktemp("azurite"),
        stdout=subprocess.DEVNULL,
    ) as server:
        try:
            wait_until(lambda: _is_listening(port))
            endpoint = f"http://127.0.0.1:{port}/account"
            yield f"BlobEndpoint={endpoint};AccountName=account;AccountKey={key}"
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(params=["gcs", "azure", "azurite"])
def folder(request, monkeypatch, impatient):
    server = request.getfixturevalue(request.param)
    if request.param == "azurite":
        monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": server})
        container = Location.parse(f"abfss://{uuid.uuid4().hex}@account.dfs.core.windows.net")
        container.store.fs.mkdir(container.path)
        return container / "lake"
    return Location.parse(server.bucket() if request.param == "s3" else server.root) / "lake"


@pytest.fixture(params=["s3", "gcs", "azure"])
def server(request, impatient):
    """A store whose `hook` can fail a request with `refusal(status, code)`."""
    server = request.getfixturevalue(request.param)
    if request.param == "s3":
        server.root, server.refusal = server.bucket(), refusal
    return server
