"""NVRTC from its wheel, which compiles for any GPU without one."""

import ctypes
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# What CuPy adds to a kernel's own options.
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


@cache
def library():
    """None if the wheel is not installed."""
    package = find_spec("nvidia")
    for folder in package.submodule_search_locations if package else []:
        for path in sorted(Path(folder).glob("*/lib/libnvrtc.so.*"), reverse=True):
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    return None


def _output(program, kind):
    size = ctypes.c_size_t()
    assert not getattr(library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    assert not getattr(library(), f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw


def compile_for(architecture, source, options):
    """The PTX, the machine code and the log, which holds the assembler's count of resources."""
    nvrtc, program = library(), ctypes.c_void_p()
    options = [*options, *CUPY_OPTIONS, f"-arch={architecture}", "--ptxas-options=-v"]
    words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), words)
        log = _output(program, "ProgramLog").decode()
        assert not failed, log
        return _output(program, "PTX").decode(), _output(program, "CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
