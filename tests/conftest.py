"""Fixtures for every device, and for whole jobs."""

import logging
import os
import re
import shutil
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

import pytest

from tests.loopback import confine

# Each name has a module `tests/rigs/NAME.py` whose `install(monkeypatch)` readies that device.
DEVICES = sorted(path.stem for path in (Path(__file__).parent / "rigs").glob("[!_]*.py"))
# Ray's notice that its progress bars are off, and its messages about the errors that tests plant.
_EXPECTED_OF_RAY = (
    "Progress bars disabled|An exception was raised from a task|stack trace|failed with"
)


def pytest_configure(config):
    home = Path(tempfile.mkdtemp(prefix="silvic-", dir="/tmp"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    confine(home)
    # Keep Ray's actors at normal priority, or tests that run in parallel would starve them.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    # Idle threads of these two libraries spin, which slows every test when the cores are shared.
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")
    # The workers of xdist inherit this, so one run compiles each kernel once.
    os.environ.setdefault("SILVIC_TEST_CACHE", str(home / "compiled"))


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """The name of each device in turn, on its hardware if there is some, or else a stand-in."""
    return import_module(f"tests.rigs.{request.param}").install(monkeypatch)


@pytest.fixture
def night(tmp_path):
    return import_module("tests.nights").Night(tmp_path)


@pytest.fixture(scope="session")
def s3_server():
    with import_module("tests.s3").serve() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def s3(s3_server):
    yield s3_server
    s3_server.hook = None


@pytest.fixture
def s3_night(s3):
    return import_module("tests.nights").Night(s3.bucket())


@pytest.fixture
def impatient(monkeypatch):
    """Leave no waits between a request's tries."""
    monkeypatch.setattr("silvic_ray.storage.retries.BACKOFF_S", 0.001)


@pytest.fixture
def ray_warnings():
    """Fails the test if Ray warned of how we set it up. Users never see those warnings."""
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    import_module("ray.data")
    loggers = [logging.getLogger(name) for name in ("ray", "ray.data")]
    for logger in loggers:
        logger.addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lines
    for logger in loggers:
        logger.removeHandler(handler)
    lines += [
        str(w.message) for w in caught if "Ray" in w.category.__name__ or "silvic_ray" in w.filename
    ]
    assert [line for line in lines if not re.search(_EXPECTED_OF_RAY, line)] == []
