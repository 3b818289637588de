"""The CUDA device: one kernel, compiled by NVRTC through CuPy, encodes rows and walks the trees."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from silvic_ray.devices.base import Kernel, Quantity
from silvic_ray.devices.codebook import build_codebook
from silvic_ray.devices.cuda.launch import GpuLimits, LaunchShape
from silvic_ray.devices.cuda.planes import build_planes
from silvic_ray.devices.cuda.program import build_program, source
from silvic_ray.devices.cuda.transfer import HostTransfer
from silvic_ray.devices.cuda.trees import pack_trees
from silvic_ray.errors import DeviceError, InputError, RunError, SilvicError
from silvic_ray.model.forest import Forest

QUANTITIES: frozenset[Quantity] = frozenset({"raw_scores"})
TAKES_CUPY = True

_INSTALL = "install silvic-ray[cuda12] or silvic-ray[cuda13], whichever CUDA nvidia-smi shows"
_INSTALL_TOOLKIT = "install the CUDA Toolkit, or cupy-cuda12x[ctk] or cupy-cuda13x[ctk]"
_CHECK_GPU = "check the GPU with nvidia-smi and try again"

# The statuses of the CUDA runtime and driver that have a remedy of their own.
_OUT_OF_MEMORY = 2
_DRIVER_TOO_OLD = 35


def describe() -> str:
    cupy = _cupy()
    with _failures(cupy, DeviceError, "could not be opened"):
        name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"]
    return str(name.decode())


def check(forest: Forest) -> None:
    pack_trees(forest, build_planes(forest, build_codebook(forest)))


def load(forest: Forest) -> "CudaDevice":
    return CudaDevice(forest)


def _cupy() -> Any:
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
    return lines[-1 if isinstance(error, ImportError) else 0] if lines else type(error).__name__


@contextmanager
def _failures(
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


class CudaDevice:
    """Holds a forest on the GPU that is current when it is made.

    Args:
        forest: The model.
        limits: Lower limits to plan for, in place of the GPU's own.
    """

    def __init__(self, forest: Forest, limits: GpuLimits | None = None) -> None:
        self._cupy = cupy = _cupy()
        self._output_count = forest.output_count
        with _failures(cupy, DeviceError, "could not be set up"):
            gpu = cupy.cuda.Device()
            self._gpu_id, own_limits = gpu.id, GpuLimits.from_attributes(gpu.attributes)
            program = build_program(forest, limits or own_limits)
            self.shape = program.shape
            # CuPy wants the Toolkit's headers even for a kernel that includes none.
            with _failures(cupy, DeviceError, "could not compile its kernel", _INSTALL_TOOLKIT):
                kernel = cupy.RawKernel(source(), "score", program.options)
                kernel.compile()
            # Other forests may share this compiled kernel, so allow it all the shared memory that
            # the GPU can give a thread block, however little this forest needs.
            kernel.max_dynamic_shared_size_bytes = own_limits.block_shared_bytes
            tables = [cupy.asarray(table.view(np.uint8)) for table in program.tables]
            # The uploads must finish before other streams read the tables.
            cupy.cuda.get_current_stream().synchronize()
            self._launch = _Launcher(cupy, kernel, program.shape, (*tables, *program.sizes))
            self._transfer = HostTransfer(cupy, program.features, forest.output_count, self._launch)

    def raw_scores(self, values: Any) -> Any:
        """As `Device.raw_scores`. A CuPy matrix gives a CuPy array, made on the current stream."""
        cupy = self._cupy
        # The current GPU is a setting of each thread.
        with _failures(cupy, RunError, "failed while scoring"), cupy.cuda.Device(self._gpu_id):
            if not isinstance(values, cupy.ndarray):
                return self._transfer.raw_scores(values)
            if values.device.id != self._gpu_id:
                raise InputError(
                    f"the rows are on GPU {values.device.id}, but the model is on GPU "
                    f"{self._gpu_id}; copy them there, or load the model on theirs"
                )
            scores = cupy.empty((values.shape[1], self._output_count), np.float32)
            if len(scores):
                sizes = values.itemsize, len(scores)
                self._launch(values.data.ptr, 0, *sizes, scores.data.ptr, values.strides)
                # Wait, so that a fault is raised here and no table is freed while in use.
                cupy.cuda.get_current_stream().synchronize()
            return scores

    def kernels(self) -> Mapping[str, Kernel]:
        return {"score": self.raw_scores}


@dataclass(frozen=True, eq=False)
class _Launcher:
    """Queues the kernel on the current stream."""

    cupy: Any
    kernel: Any
    shape: LaunchShape
    forest_arguments: tuple[Any, ...]

    def __call__(
        self,
        values_at: int,
        columns_at: int,
        item_bytes: int,
        rows: int,
        scores_at: int,
        strides: tuple[int, int] = (0, 0),
    ) -> None:
        shape = self.shape
        blocks = shape.blocks(rows)
        # It is safe to free `scratch` while the kernel runs: CuPy gives that memory only to later
        # work on the same stream.
        scratch = self.cupy.empty(blocks * shape.scratch_bytes, np.uint8)
        numbers = map(np.int64, (values_at, columns_at, *strides, item_bytes, rows, scores_at))
        arguments = *numbers, scratch, *self.forest_arguments
        self.kernel((blocks,), (shape.threads,), arguments, shared_mem=shape.shared_bytes)
