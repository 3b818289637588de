from importlib import import_module

import pytest

from silvic_ray.devices.cuda import tuning
from tests.rigs import cuda as rig


@pytest.fixture
def cupy(monkeypatch):
    rig.install(monkeypatch)
    return import_module("cupy")


@pytest.fixture
def every_route(cupy, monkeypatch):
    """CuPy, with devices that keep all their routes, whichever would be the fastest."""
    monkeypatch.setattr(tuning, "_best_ms", lambda *arguments: 1.0)
    monkeypatch.setattr(tuning, "useful", lambda timings, spare_bytes: timings)
    return cupy
