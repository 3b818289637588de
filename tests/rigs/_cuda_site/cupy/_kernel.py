"""Compile a kernel with the system's C++ compiler, behind the host prelude, and launch it.

CXX names the compiler, and CXXFLAGS adds to its options.
"""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

import cupy
from silvic_ray.kernels import DIRECTORY

_FAULTS = [
    None,
    "bad arguments",
    "threads met different barriers",
    "a write past shared memory",
    "a walk that never ends",
]
_ONE_LAUNCH = threading.Lock()


def _compile(code, name, options):
    cuda_prelude = (DIRECTORY / "cuda" / "prelude.cuh").read_text()
    assert code.startswith(cuda_prelude)
    host_prelude = (Path(__file__).parents[1] / "prelude.h").read_text()
    text = f"{host_prelude}{code.removeprefix(cuda_prelude)}EXPORT({name})\n"
    command = [os.environ.get("CXX", "c++"), "-O1", "-shared", "-fPIC", "-fno-strict-aliasing"]
    # A misaligned access is harmless here, but a fault on a GPU.
    command += ["-fsanitize=alignment", "-fno-sanitize-recover=all"]
    command += [*options, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    folder = Path.home() / ".cache" / "silvic-ray-tests"
    library = folder / f"{hashlib.sha256(repr((text, command)).encode()).hexdigest()}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as work:
            built = Path(work) / "kernel.so"
            command += ["-x", "c++", "-", "-o", str(built)]
            done = subprocess.run(command, input=text, text=True, capture_output=True)
            if done.returncode:
                raise cupy.cuda.compiler.CompileException(done.stderr)
            built.replace(library)
    return ctypes.CDLL(str(library))


def _bits_and_size(argument):
    if isinstance(argument, cupy.ndarray):
        return argument.data.ptr if argument.size else 0, 8
    if not isinstance(argument, np.generic):
        raise TypeError(f"a {type(argument).__name__} is no kernel argument")
    return int.from_bytes(argument.tobytes(), "little"), argument.itemsize


class RawKernel:
    def __init__(self, code, name, options):
        self._program = code, name, options
        self.max_dynamic_shared_size_bytes = 48 << 10

    def compile(self):
        self._library = _compile(*self._program)

    def __call__(self, grid, block, args, *, shared_mem):
        most = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
        if not shared_mem <= self.max_dynamic_shared_size_bytes <= most:
            raise cupy.cuda.CUDARuntimeError(1)
        cupy.cuda.get_current_stream().queue(self._run, *grid, *block, shared_mem, args)

    def _run(self, blocks, threads, shared_bytes, args):
        arguments = np.array([_bits_and_size(argument) for argument in args], np.uint64)
        with _ONE_LAUNCH:
            fault = self._library.launch(blocks, threads, shared_bytes, arguments.ctypes, len(args))
        if fault:
            raise RuntimeError(_FAULTS[fault])
