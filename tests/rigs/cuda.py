"""The CUDA device: on a GPU if there is one, and otherwise on a stand-in for CuPy.

The stand-in runs the real device code and the real kernel source, compiled for the host.
"""

import os
import subprocess
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

SITE = Path(__file__).parent / "_cuda_site"


@cache
def has_gpu():
    # In a process of its own, so that a CuPy with no GPU is not left imported in this one.
    probe = "import cupy; cupy.cuda.runtime.getDeviceCount(); assert not hasattr(cupy, 'STAND_IN')"
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, timeout=90)
    return done.returncode == 0


def _cupy_modules():
    return {name: module for name, module in sys.modules.items() if name.split(".")[0] == "cupy"}


@cache
def _stand_in_modules():
    # Restoring sys.modules forgets all that the stand-in imports, and NumPy cannot load twice.
    import_module("numpy")
    import_module("silvic_ray.kernels")
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(SITE), *sys.path]):
        for name in _cupy_modules():
            del sys.modules[name]
        import_module("cupy")
        return _cupy_modules()


def install_stand_in(monkeypatch):
    """Make `import cupy` give the stand-in, even beside a GPU, and return it."""
    for name, module in _stand_in_modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    return sys.modules["cupy"]


def install(monkeypatch):
    if not has_gpu():
        install_stand_in(monkeypatch)
    return "cuda"


def environment():
    """Variables that put a new process on this rig. The stand-in is named for its visible GPU."""
    if has_gpu():
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))}
