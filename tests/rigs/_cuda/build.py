"""Compile and load the runtime and the kernels. CXX names the compiler."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory
from filelock import FileLock

from tests.rigs._cuda import ptx
from tests.rigs._cuda.translate import translate

_SOURCES = Path(__file__).parent / "runtime"
_OPTIONS = ["-std=c++20", "-shared", "-fPIC", "-fno-plt", "-pipe", f"-I{_SOURCES}"]
# In PTX, integers wrap, memory has no type, and each float instruction rounds once.
_OPTIONS += ["-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"]


@cache
def cache_folder():
    default = Path.home() / ".cache" / "silvic-ray-tests"
    folder = Path(os.environ.get("SILVIC_TEST_CACHE") or default).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def runtime_library():
    # As one unit, so that the standard headers are read once.
    source = "".join(f'#include "{path.name}"\n' for path in sorted(_SOURCES.glob("*.cpp")))
    headers = find_nvidia_header_directory("cudart")
    # The scheduler switches stacks, which a shadow stack would take for an attack.
    return _compile(source, ["-O1", "-fcf-protection=none", "-Wl,-Bsymbolic", f"-I{headers}"])


@cache
def kernel_library(ptx_text, name):
    """None if the module has no such kernel."""
    module = ptx.parse(ptx_text)
    if name not in module.functions:
        return None
    return _compile(translate(module, name), ["-O1", runtime_library()._name])


@cache
def _runtime_text():
    return "".join(path.read_text() for path in sorted(_SOURCES.iterdir()))


def _compile(source, options):
    """The source stays beside the library, for reading when a kernel misbehaves."""
    compiler = os.environ.get("CXX", "c++")
    key = hashlib.sha256(repr((compiler, _OPTIONS, options, source, _runtime_text())).encode())
    library = cache_folder() / f"{key.hexdigest()[:32]}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            source_file, unfinished = library.with_suffix(".cpp"), library.with_suffix(".part")
            source_file.write_text(source)
            command = [compiler, *_OPTIONS, source_file, *options, "-o", unfinished]
            done = subprocess.run(command, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(f"{compiler} failed: {done.stderr[:2000]}")
            unfinished.replace(library)
    return ctypes.CDLL(str(library))
