import pytest

from tests.rigs import cuda as rig


@pytest.fixture
def cupy(monkeypatch):
    """On the pretended GPUs only."""
    return rig.pretend(monkeypatch)
