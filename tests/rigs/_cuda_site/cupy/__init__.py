"""A stand-in for the part of CuPy that the CUDA device uses, for tests on machines with no GPU.

Kernels are compiled for the host. Work on a stream happens only when something waits for it, and
new memory holds poison, so a missing wait gives wrong scores. Reading past an array's end crashes.
"""

import ctypes
import mmap

import numpy as np

from cupy import cuda
from cupy._kernel import RawKernel

__all__ = ["RawKernel", "asarray", "cuda", "empty", "ndarray"]

STAND_IN = True

_GUARD_BYTES = 1 << 20
_protect = ctypes.CDLL(None).mprotect


class ndarray(np.ndarray):
    @property
    def data(self):
        return cuda.MemoryPointer(self.ctypes.data, self)

    @property
    def device(self):
        return cuda.Device(0)

    def astype(self, dtype, **options):
        """CuPy compiles its casts to flush subnormal float32 to zero."""
        result = np.ndarray.astype(self, dtype, **options)
        if {self.dtype, result.dtype} == {np.dtype("f4"), np.dtype("f8")}:
            result[np.abs(result) < np.finfo("f4").tiny] *= 0
        return result

    def get(self):
        cuda.get_current_stream().synchronize()
        return np.array(self)

    def set(self, source):
        cuda.get_current_stream().queue(np.copyto, self, np.array(source))


def _guarded(size):
    """Poisoned bytes that end where memory that cannot be read begins."""
    end = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + _GUARD_BYTES), np.uint8)
    assert not _protect(ctypes.c_void_p(memory.ctypes.data + end), ctypes.c_size_t(_GUARD_BYTES), 0)
    memory[:end] = 0xDB
    return memory[end - size : end]


def empty(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if size > cuda.free_bytes:
        raise MemoryError(f"Out of memory allocating {size:,} bytes")
    return _guarded(size).view(dtype).reshape(shape).view(ndarray)


def asarray(source):
    if source.dtype.kind not in "biuf":
        raise ValueError(f"Unsupported dtype {source.dtype}")
    fortran = source.flags.f_contiguous
    array = (
        empty(source.shape[::-1], source.dtype).T if fortran else empty(source.shape, source.dtype)
    )
    array.set(source)
    return array
