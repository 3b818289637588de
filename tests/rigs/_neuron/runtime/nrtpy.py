"""A stand-in for the Neuron runtime, which runs the kernel's source on `strict_nki`.

It starts on first use, and only if it would get exactly one core. If STANDIN_LOG names a file, the
start adds a line to it. Paths in comments are in the repository that `strict_nki.rules` names.
"""

import functools
import json
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import strict_nki

# Launches from several threads wait for the core: neuron-runtime/guides/nrt-developer-guide.rst
_core = threading.Lock()
_counting = threading.Lock()


class NrtError(RuntimeError):
    """neuron-runtime/nrtpy/errors.rst"""


class TensorMetadata(NamedTuple):
    shape: list[int]
    dtype: str


@functools.cache
def _start():
    # With neither variable a process takes every core: neuron-runtime/nrtpy/configuration.rst
    cores = os.environ.get("NEURON_RT_VISIBLE_CORES")
    if not (os.environ.get("NEURON_RT_NUM_CORES") == "1" if cores is None else cores.isdigit()):
        raise NrtError(f"this process would take several cores: {cores or 'all'}")
    # about-neuron/arch/neuron-features/rounding-modes.rst
    if os.environ.get("NEURON_RT_STOCHASTIC_ROUNDING_EN") != "0":
        raise NrtError("stochastic rounding was not turned off")
    if log := os.environ.get("STANDIN_LOG"):
        with Path(log).open("a") as file:
            print(json.dumps({"event": "start", "pid": os.getpid(), "cores": cores}), file=file)


@contextmanager
def _using(read=(), written=()):
    """Our own rule: while one call writes a tensor, nothing else may use it."""
    uses = [(tensor, "read") for tensor in read] + [(tensor, "write") for tensor in written]
    with _counting:
        for tensor, use in uses:
            tensor._uses.append(use)
        clash = any(len(t._uses) > 1 and "write" in t._uses for t, _ in uses)
    try:
        if clash:
            raise NrtError("a tensor is written while it is in use")
        yield
    finally:
        with _counting:
            for tensor, use in uses:
                tensor._uses.remove(use)


class NrtpyTensor:
    """neuron-runtime/nrtpy/tensor.rst"""

    def __init__(self, array):
        self._array, self._uses = array, []
        self.shape, self.dtype = array.shape, array.dtype

    @classmethod
    def from_numpy(cls, array, name=None):
        _start()
        return cls(np.array(array, order="C"))

    def write_from_numpy(self, array):
        if array.nbytes != self._array.nbytes:
            raise ValueError(f"{array.nbytes} bytes for a tensor of {self._array.nbytes}")
        with _using(written=[self]):
            # The device sees only bytes.
            self._array = np.frombuffer(array.tobytes(), self.dtype).reshape(self.shape)

    def numpy(self):
        with _using(read=[self]):
            return self._array.copy()


def _check_form(name, tensor, form):
    if tensor.shape != tuple(form.shape):
        raise AssertionError(f"{name} has shape {tensor.shape}, not {form.shape}")
    if tensor.dtype != form.dtype:
        raise AssertionError(f"{name} has dtype {tensor.dtype}, not {form.dtype}")


class NrtpyModel:
    """neuron-runtime/nrtpy/model.rst

    That page does not say what a wrong name, shape or dtype raises. We follow nrtpy's ancestor:
    spike/src/spike/spike_model.py in https://github.com/aws-neuron/nkipy at commit b91c9800.
    """

    def __init__(self, run, inputs):
        self._run = run
        self.input_tensors_info = {name: TensorMetadata(*form) for name, form in inputs.items()}
        self.output_tensors_info = {"output_0": None}

    @classmethod
    def load_from_neff(cls, neff_path):
        _start()
        try:
            neff = json.loads(Path(neff_path).read_text())
        except (OSError, ValueError):
            raise NrtError("NRT_FAILURE(1): Failed to load model") from None
        kernel = strict_nki.load(Path(neff["file"]))[neff["function"]]
        return cls(strict_nki.simulate(kernel), neff["inputs"])

    def __call__(self, inputs, outputs):
        for given, known in (inputs, self.input_tensors_info), (outputs, self.output_tensors_info):
            if unknown := given.keys() - known.keys():
                raise ValueError(f"the model has no tensor {min(unknown)}")
            # The ancestor leaves missing names to libnrt: neuron-runtime/nrtpy/errors.rst
            if missing := known.keys() - given.keys():
                raise NrtError(f"NRT_INVALID(2): tensor {min(missing)} is missing")
        for name, tensor in inputs.items():
            _check_form(name, tensor, self.input_tensors_info[name])
        ((name, output),) = outputs.items()
        with _using(read=inputs.values(), written=[output]), _core:
            result = self._run(**{name: tensor._array for name, tensor in inputs.items()})
            _check_form(name, output, result)
            output._array = result
