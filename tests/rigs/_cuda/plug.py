"""Point CuPy's calls to CUDA at the pretended runtime.

CuPy 14.3 calls CUDA through pointers to the functions of `cuda.bindings`, which it copies into its
own modules on import. Those copies are replaced, so it does not matter who imported CuPy first.
"""

import ctypes
import re
import subprocess
from functools import cache, partial

import cupy
from cupy.cuda._compiler_cache import DiskKernelCacheBackend
from cupy_backends.cuda.api import driver, runtime

from tests.rigs._cuda.arguments import CheckedModule, checked_kernel
from tests.rigs._cuda.build import cache_folder, kernel_library, runtime_library

# CuPy finds no driver unless these are replaced, so only these are restored after a test. The other
# replacements stay, as arrays may be freed after their test.
_REVEALING = ("cudaDriverGetVersion", "cudaGetDeviceCount")
# These work without a driver.
_KEPT = ("cudaGetErrorName", "cudaRuntimeGetVersion")
_NOT_FOUND, _INVALID_PTX, _NOT_SUPPORTED = 500, 218, 801
_POISON = 0xDB


def variable(name):
    return ctypes.c_uint64.in_dll(runtime_library(), name)


def plug_in(set_attribute=setattr):
    """Give CuPy the GPUs. With a monkeypatch's `setattr`, they vanish when that is undone."""
    _prepare()
    runtime_library().forget_faults()
    for name in _REVEALING:
        set_attribute(_pointers()[name], "value", _address(_replacement(name)))


@cache
def _prepare():
    for name, pointer in _pointers().items():
        if name not in _REVEALING + _KEPT:
            pointer.value = _address(_replacement(name))
    ctypes.c_void_p.in_dll(runtime_library(), "load_kernel").value = _address(_load_kernel)

    cupy.RawKernel, cupy.RawModule = checked_kernel, CheckedModule
    # CuPy would remember a GPU's limits, which tests change.
    cupy.cuda.device._get_attributes = cupy.cuda.device._get_attributes.__wrapped__
    compiler = cupy.cuda.compiler
    compiler._use_ptx = True
    compiler._set_kernel_cache_backend(DiskKernelCacheBackend(str(cache_folder() / "ptx")))
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])
    # CuPy's pool would hide overruns and hand out old values. Like the pool, `malloc_async` frees
    # on the stream of the allocation. The lambda avoids CuPy's warning that `malloc_async` is new.
    cupy.cuda.set_allocator(lambda size: cupy.cuda.malloc_async(size))
    cupy.cuda.set_pinned_memory_allocator(_poisoned_pinned_memory)


@cache
def _pointers():
    """The variable through which CuPy calls each CUDA function, by the function's name."""
    pointers = {}
    for module in (runtime, driver):
        symbols = subprocess.check_output(["nm", module.__file__], text=True)
        init_offset, init = re.search(r"(\w+) T (PyInit_\w+)", symbols).groups()
        start = _address(ctypes.CDLL(module.__file__)[init]) - int(init_offset, 16)
        found = re.findall(r"(\w+) b \w*__pyx_f_4cuda_8bindings_\dcy[a-z]+_(cu\w+)", symbols)
        assert found, f"the rig needs the CuPy of constraints.txt, not {cupy.__version__}"
        for offset, name in found:
            pointers[name] = ctypes.c_void_p.from_address(start + int(offset, 16))
    return pointers


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@cache
def _replacement(name):
    refusal = partial(_fail, _NOT_SUPPORTED, f"the pretended runtime has no {name}")
    return getattr(runtime_library(), name, None) or ctypes.CFUNCTYPE(ctypes.c_int)(refusal)


def _fail(status, reason):
    return runtime_library().explain(status, reason.encode())


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p), ctypes.c_char_p, ctypes.c_char_p)
def _load_kernel(result, ptx, name):
    try:
        library = kernel_library(ptx.decode(), name.decode())
        if library is None:
            return _fail(_NOT_FOUND, f"the module has no kernel {name.decode()}")
        result[0] = _address(library.kernel)
    except Exception as error:  # An exception cannot pass through C, so its text does.
        return _fail(_INVALID_PTX, f"{type(error).__name__}: {error}")
    return 0


def _poisoned_pinned_memory(size):
    memory = cupy.get_default_pinned_memory_pool().malloc(size)
    ctypes.memset(memory.ptr, _POISON, size)
    return memory
