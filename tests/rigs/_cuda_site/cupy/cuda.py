"""Streams, events and memory of one pretended A10G for each entry of CUDA_VISIBLE_DEVICES."""

import ctypes
import os
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np

free_bytes = 1 << 30
_local = threading.local()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def _visible():
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",") if name]


def _device_count():
    if not _visible():
        raise CUDARuntimeError(100)
    return len(_visible())


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    driverGetVersion=lambda: 13000,
    getDeviceCount=_device_count,
    getDeviceProperties=lambda index: {"name": f"Stand-in GPU {_visible()[index]}".encode()},
)
nvrtc = SimpleNamespace(getVersion=lambda: (13, 0))
compiler = SimpleNamespace(CompileException=type("CompileException", (Exception,), {}))


class Device:
    def __init__(self, device=None):
        self.id = device or 0
        self.attributes = {
            "MaxThreadsPerMultiProcessor": 1536,
            "MaxSharedMemoryPerMultiprocessor": 100 << 10,
            "MaxSharedMemoryPerBlockOptin": 99 << 10,
            "ReservedSharedMemoryPerBlock": 1 << 10,
        }

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


class Stream:
    def __init__(self, *, non_blocking):
        self._work, self._lock = deque(), threading.Lock()

    def __enter__(self):
        _local.__dict__.setdefault("streams", []).append(self)
        return self

    def __exit__(self, *error):
        _local.streams.pop()

    def queue(self, function, *arguments):
        self._work.append((function, arguments))
        if self is _DEFAULT:
            # NumPy stands in for CuPy's own operations on arrays, and does not wait.
            self.synchronize()

    def synchronize(self):
        self.run_until(lambda: False)

    def run_until(self, reached):
        with self._lock:
            while self._work and not reached():
                function, arguments = self._work.popleft()
                function(*arguments)


_DEFAULT = Stream(non_blocking=False)


def get_current_stream():
    return (getattr(_local, "streams", None) or [_DEFAULT])[-1]


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._stream = None

    def record(self, stream):
        self._stream, self._reached = stream, threading.Event()
        stream.queue(self._reached.set)

    def synchronize(self):
        if self._stream:
            self._stream.run_until(self._reached.is_set)


class MemoryPointer:
    def __init__(self, ptr, array):
        self.ptr, self._array = ptr, array

    def __add__(self, offset):
        return MemoryPointer(self.ptr + offset, self._array)

    def _check(self, mem, size):
        assert type(mem) is int
        assert self.ptr + size <= self._array.ctypes.data + self._array.nbytes

    def copy_from_host_async(self, mem, size, stream):
        self._check(mem, size)
        stream.queue(ctypes.memmove, self.ptr, mem, size)

    def copy_to_host_async(self, mem, size, stream):
        self._check(mem, size)
        stream.queue(ctypes.memmove, mem, self.ptr, size)


def alloc_pinned_memory(size):
    return np.full(size, 0xDB, np.uint8).data
