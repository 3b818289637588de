"""The CUDA device: on a GPU if there is one, and otherwise on the pretended GPUs of `_cuda`.

Either way it is the real CuPy, and the PTX that NVRTC makes of the real kernels. What the rig
compiles is cached in the folder that SILVIC_TEST_CACHE names. Without that, pytest uses a temporary
folder, and scripts use one under ~/.cache.
"""

import ctypes
import os
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

SITE = str(Path(__file__).parent / "_cuda" / "site")
"""On PYTHONPATH, this puts a new process on the pretended GPUs, even beside a real one."""


@cache
def has_gpu():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    # Ask in a new process, without SITE on its path, so that pretended GPUs are not counted.
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != SITE]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-c", "import cupy; cupy.cuda.runtime.getDeviceCount()"]
    return subprocess.run(command, env=variables, capture_output=True, timeout=90).returncode == 0


def _plug():
    if sys.platform != "linux":
        pytest.skip("CuPy and NVRTC are installed only on Linux")
    return import_module("tests.rigs._cuda.plug")


def install(monkeypatch):
    """Give this process a GPU until the monkeypatch is undone."""
    if not has_gpu():
        _plug().plug_in(monkeypatch.setattr)
    return "cuda"


def environment():
    """Variables that put a new process on this rig.

    Each pretended GPU's name includes the number that CUDA_VISIBLE_DEVICES lists for it.
    """
    if has_gpu() or not find_spec("cupy"):
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [SITE, os.environ.get("PYTHONPATH")]))}


def pretend(monkeypatch, **limits):
    """CuPy, for a test that needs the pretended GPUs. It skips the test on a real one.

    `limits` are named in `_cuda/runtime/runtime.h`, and last until the monkeypatch is undone.
    """
    if has_gpu():
        pytest.skip("needs the pretended GPUs")
    install(monkeypatch)
    for name, value in limits.items():
        monkeypatch.setattr(_plug().variable(name), "value", value)
    return import_module("cupy")


def launch_count():
    """How many kernels this process has launched, CuPy's own included. Skips on a real GPU."""
    if has_gpu():
        pytest.skip("only the pretended GPUs count launches")
    return _plug().variable("launch_count").value
