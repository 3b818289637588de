"""The Neuron device: on hardware, or else on our strict stand-in.

With STANDIN_LOG naming a file, the stand-ins add a line of JSON to it for each compilation
(`event`, `pid`) and each start of the runtime (`event`, `pid`, `cores`).
"""

import os
import sys
from pathlib import Path

_STAND_INS = Path(__file__).parent / "_neuron"
_RUNTIME = str(_STAND_INS / "runtime")

ON_HARDWARE = any(Path("/dev").glob("neuron[0-9]*"))


def stand_in_environment():
    """Variables that select the stand-ins, even on hardware."""

    def prepend(name, folder):
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    return {
        "PATH": prepend("PATH", _STAND_INS / "bin"),
        "PYTHONPATH": prepend("PYTHONPATH", _RUNTIME),
        "SILVIC_NEURON_PYTHON": str(_STAND_INS / "bin" / "compiler-python"),
        "NEURON_PLATFORM_TARGET_OVERRIDE": "trn1",
        # With these two empty, the kernel cache is under the tests' own HOME, away from a user's
        # real kernels.
        "SILVIC_NEURON_CACHE": "",
        "XDG_CACHE_HOME": "",
        # On a busy machine, BLAS's threads slow the stand-in's small products several times over.
        "OPENBLAS_NUM_THREADS": "1",
        "STANDIN_PYTHON": sys.executable,
    }


def environment():
    """Variables that put a fresh process, or a Ray worker, on this rig."""
    return {} if ON_HARDWARE else stand_in_environment()


def install(monkeypatch):
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
    if not ON_HARDWARE:
        monkeypatch.syspath_prepend(_RUNTIME)
    return "neuron"
