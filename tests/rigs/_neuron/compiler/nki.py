"""A stand-in for the compiler. Its "NEFF" names the kernel and the tensors that it was called on.

`simulate` runs on `strict_nki`. If STANDIN_LOG names a file, each compilation adds a line to it.
"""

import inspect
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

# Paths in comments are in the repository that `strict_nki.rules` names.
# Read at import: neuron-runtime/nrtpy/nrtpy-troubleshooting.rst
_ARTIFACTS = Path(os.environ.get("NKI_ARTIFACTS_DIR", "unused"))
# Its values: nki/api/nki/__init__.py
_TARGET = os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"]

isa = sys.modules["nki.isa"] = SimpleNamespace()
language = sys.modules["nki.language"] = SimpleNamespace(NkiTensor=object)


def jit(function):
    def compile_and_run(**arrays):
        Path("log-neuron-cc.txt").write_text(f"compiling for {_TARGET}")
        # A precaution: AWS does not say that the compiler's `--output` may hold a space.
        if " " in str(_ARTIFACTS):
            raise RuntimeError("unrecognized arguments")
        if _TARGET not in ("inf2", "trn1"):
            raise ValueError(f"unknown target {_TARGET}")
        inspect.signature(function).bind(**arrays)
        if log := os.environ.get("STANDIN_LOG"):
            with Path(log).open("a") as file:
                print(json.dumps({"event": "compile", "pid": os.getpid()}), file=file)
        neff = {
            "file": inspect.getfile(function),
            "function": function.__name__,
            "flags": os.environ.get("NEURON_CC_FLAGS"),
            "inputs": {name: (array.shape, array.dtype.name) for name, array in arrays.items()},
        }
        _ARTIFACTS.mkdir(exist_ok=True)
        (_ARTIFACTS / "kernel.neff").write_text(json.dumps(neff))
        # The file outlives a failed run: neuron-runtime/nrtpy/tutorial-debug-neff-nrtpy.rst
        raise RuntimeError("the kernel compiled, but there is no free core")

    compile_and_run.function = function
    return compile_and_run


def simulate(kernel):
    # Otherwise it would simulate a later core's looser limits: nki/guides/nki_simulator.rst
    if _TARGET != "trn1":
        raise ValueError(f"{_TARGET} is not the simulator's name for NeuronCore-v2")
    sys.path.append(str(Path(__file__).parents[1] / "runtime"))
    import strict_nki

    names = strict_nki.load(Path(inspect.getfile(kernel.function)))
    return strict_nki.simulate(names[kernel.function.__name__])
