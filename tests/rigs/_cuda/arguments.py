"""CuPy's raw kernels, with a check of the number and the sizes of their arguments.

The driver is told neither, so a GPU takes wrong ones without complaint.
"""

import ctypes
from itertools import count, takewhile

import cupy
import numpy as np

from tests.rigs._cuda.build import runtime_library


class CheckedKernel:
    """A wrapper, not a subclass, because a module's `get_function` returns a plain `RawKernel`."""

    def __init__(self, kernel):
        vars(self)["_kernel"] = kernel

    def __getattr__(self, name):
        return getattr(self._kernel, name)

    def __setattr__(self, name, value):
        setattr(self._kernel, name, value)

    def __call__(self, grid, block, args, **options):
        function = ctypes.c_void_p(self.kernel.ptr)
        sizes = (runtime_library().parameter_bytes(function, position) for position in count())
        wanted, given = list(takewhile(bool, sizes)), [_size(argument) for argument in args]
        if given != wanted:
            raise TypeError(f"{self.name} takes arguments of {wanted} bytes, not {given}")
        self._kernel(grid, block, args, **options)


class CheckedModule(cupy.RawModule):
    def get_function(self, name):
        return CheckedKernel(super().get_function(name))


def checked_kernel(*arguments, **options):
    return CheckedKernel(cupy._core.RawKernel(*arguments, **options))


def _size(argument):
    """CuPy passes NumPy's and Python's values whole, and all else as a pointer."""
    if isinstance(argument, np.ndarray | np.generic | int | float | complex):
        return np.asarray(argument).nbytes
    return 8
