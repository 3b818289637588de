"""Reach a GPU through CuPy: compile kernels, upload tables, and say what is wrong if that fails."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.errors import DeviceError, SilvicError
from silvic_ray.kernels import DIRECTORY

WARP = 32

Constants = Mapping[str, int | str]
"""Compile-time constants. Sizes are passed at launch instead, so most forests share kernels."""

_INSTALL = "install silvic-ray[cuda12] or silvic-ray[cuda13], whichever CUDA nvidia-smi shows"
_INSTALL_TOOLKIT = "install the CUDA Toolkit, or cupy-cuda12x[ctk] or cupy-cuda13x[ctk]"
_CHECK_GPU = "check the GPU with nvidia-smi and try again"

# The statuses of the CUDA runtime and driver that have a remedy of their own.
_OUT_OF_MEMORY = 2
_DRIVER_TOO_OLD = 35


def import_cupy() -> Any:
    """CuPy, once it is known to have a driver, a GPU and a compiler."""
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else f"fails to load ({_brief(error)})"
        raise DeviceError(f"device 'cuda' needs CuPy, which {state}; {_INSTALL}") from error
    try:
        if not cupy.cuda.runtime.driverGetVersion():
            raise DeviceError(
                "device 'cuda' needs an NVIDIA driver, and this machine has none; "
                "install one, give the container its GPUs, or use device 'cpu'"
            )
        cupy.cuda.runtime.getDeviceCount()  # This raises if there is no GPU.
    except RuntimeError as error:
        if getattr(error, "status", None) == _DRIVER_TOO_OLD:
            raise DeviceError(
                f"device 'cuda' needs a newer NVIDIA driver for this CuPy; update it, or {_INSTALL}"
            ) from error
        raise DeviceError(
            f"device 'cuda' found no GPU ({_brief(error)}); "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device 'cpu'"
        ) from error
    try:
        cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"device 'cuda' needs NVRTC, which fails to load ({_brief(error)}); {_INSTALL_TOOLKIT}"
        ) from error
    return cupy


def _brief(error: Exception) -> str:
    """The error's first line. For a failed import it is the last, where CuPy puts the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip("= ")]
    if not lines:
        return type(error).__name__
    return lines[-1] if isinstance(error, ImportError) else lines[0]


@contextmanager
def failures(
    cupy: Any, error_type: type[SilvicError], what: str, remedy: str = _CHECK_GPU
) -> Iterator[None]:
    """Turn CuPy's exceptions into ours, saying `what` the device failed to do."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError, cupy.cuda.compiler.CompileException) as error:
        if isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY:
            raise DeviceError(
                f"device 'cuda' has too little free memory ({_brief(error)}); "
                "stop other work on the GPU, or use a larger one"
            ) from error
        raise error_type(f"device 'cuda' {what} ({_brief(error)}); {remedy}") from error


def source(files: Sequence[str]) -> str:
    return "".join((DIRECTORY / "cuda" / name).read_text() for name in ("common.cuh", *files))


class Gpu:
    """The GPU that is current when this is made. Use it inside `with gpu.current():`."""

    def __init__(self) -> None:
        self.cupy = import_cupy()
        device = self.cupy.cuda.Device()
        self.id: int = device.id
        attributes = device.attributes
        self.processors: int = attributes["MultiProcessorCount"]
        self._processor_shared_bytes: int = attributes["MaxSharedMemoryPerMultiprocessor"]
        self._block_shared_bytes: int = attributes["MaxSharedMemoryPerBlockOptin"]
        self._reserved_shared_bytes: int = attributes["ReservedSharedMemoryPerBlock"]

    def current(self) -> Any:
        """A context in which this GPU is the current one, which is a setting of each thread."""
        return self.cupy.cuda.Device(self.id)

    def shared_bytes(self, blocks: int = 1) -> int:
        """The most shared memory for each thread block, if `blocks` share a multiprocessor."""
        # A GPU allocates shared memory in units of up to 256 bytes.
        share = self._processor_shared_bytes // blocks // 256 * 256
        return min(share - self._reserved_shared_bytes, self._block_shared_bytes)

    def resident_blocks(self, kernel: Any, threads: int, shared_bytes: int) -> int:
        """How many thread blocks the whole GPU holds at once."""
        count = self.cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        return int(count(kernel.kernel.ptr, threads, shared_bytes)) * self.processors

    def compile(self, name: str, files: Sequence[str], constants: Constants) -> Any:
        options = ("--std=c++17", *(f"-D{key}={value}" for key, value in constants.items()))
        # CuPy wants the Toolkit's headers even for a kernel that includes none.
        with failures(self.cupy, DeviceError, "could not compile its kernel", _INSTALL_TOOLKIT):
            kernel = self.cupy.RawKernel(source(files), name, options)
            kernel.compile()
        # Other forests may share this compiled kernel, so allow it the most shared memory possible.
        kernel.max_dynamic_shared_size_bytes = self._block_shared_bytes
        return kernel

    def upload(self, *tables: NDArray[Any]) -> list[Any]:
        """The tables' bytes on the GPU, ready for any stream to read."""
        copies = [self.cupy.asarray(table.ravel().view(np.uint8)) for table in tables]
        self.wait()
        return copies

    def wait(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()
