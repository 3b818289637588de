"""A stand-in for the Neuron runtime, which runs the kernel's source on a simulator.

It starts on first use, and only if it would get exactly one core. If STANDIN_LOG names a file, the
start adds a line to it. STANDIN_SIMULATOR=sdk selects `nki.simulate` over `strict_nki`.
"""

import functools
import json
import os
import runpy
import threading
from pathlib import Path

import numpy as np
import strict_nki

_busy = threading.Lock()


class NrtError(RuntimeError):
    pass


@functools.cache
def _start():
    cores = os.environ.get("NEURON_RT_VISIBLE_CORES")
    if not (os.environ.get("NEURON_RT_NUM_CORES") == "1" if cores is None else cores.isdigit()):
        raise NrtError(f"this process would take several cores: {cores or 'all'}")
    if os.environ.get("NEURON_RT_STOCHASTIC_ROUNDING_EN") != "0":
        raise NrtError("stochastic rounding was not turned off")
    if log := os.environ.get("STANDIN_LOG"):
        with Path(log).open("a") as file:
            print(json.dumps({"event": "start", "pid": os.getpid(), "cores": cores}), file=file)


def _runtime_call(method):
    @functools.wraps(method)
    def call(*args, **kwargs):
        _start()
        if not _busy.acquire(blocking=False):
            raise NrtError("two threads are in the runtime at once")
        try:
            return method(*args, **kwargs)
        finally:
            _busy.release()

    return call


class NrtpyTensor:
    def __init__(self, array):
        self._array = array

    @classmethod
    @_runtime_call
    def from_numpy(cls, array, name=None):
        return cls(np.array(array, order="C"))

    @_runtime_call
    def write_from_numpy(self, array):
        self._write(array)

    @_runtime_call
    def numpy(self):
        return self._array.copy()

    def _write(self, array):
        if array.nbytes != self._array.nbytes:
            raise ValueError(f"{array.nbytes} bytes for a tensor of {self._array.nbytes}")
        self._array = self._as(array, self._array.shape, self._array.dtype).copy()

    @staticmethod
    def _as(array, shape, dtype):
        """The device sees only bytes."""
        return np.ascontiguousarray(array).reshape(-1).view(dtype).reshape(shape)


class NrtpyModel:
    def __init__(self, run, inputs):
        self._run, self._inputs = run, inputs
        self.output_tensors_info = {"output_0": None}

    @classmethod
    @_runtime_call
    def load_from_neff(cls, neff_path):
        try:
            neff = json.loads(Path(neff_path).read_text())
        except (OSError, ValueError):
            raise NrtError("NRT_FAILURE(1): Failed to load model") from None
        if os.environ.get("STANDIN_SIMULATOR") == "sdk":
            import nki

            run = nki.simulate(runpy.run_path(neff["file"])[neff["function"]])
        else:
            run = strict_nki.simulate(strict_nki.load(Path(neff["file"]))[neff["function"]])
        return cls(run, neff["inputs"])

    @_runtime_call
    def __call__(self, inputs, outputs):
        if set(inputs) != set(self._inputs) or set(outputs) != set(self.output_tensors_info):
            raise NrtError("the tensors' names are not the model's")
        (output,) = outputs.values()
        if output in inputs.values():
            raise NrtError("an output is also an input")
        try:
            arrays = {n: NrtpyTensor._as(t._array, *self._inputs[n]) for n, t in inputs.items()}
        except ValueError:
            raise NrtError("a tensor's size is not the model's") from None
        output._write(self._run(**arrays))
