"""Choose how the CUDA kernel is launched, from the forest's sizes and the GPU's limits."""

from collections.abc import Mapping
from dataclasses import dataclass

from silvic_ray.devices.cuda.trees import MAX_CHUNK_BYTES, WARP, Trees

ROWS = 2
"""Rows per thread. While one row waits for a load, the other can proceed."""
MAX_THREADS = 512
MIN_BLOCKS = 2
"""This and MAX_THREADS are the kernel's launch bounds. They cap the registers that it uses, so the
choice of a launch need not count registers."""

_MAX_RESIDENT_BLOCKS = 16
_SHARED_STEP_BYTES = 256
_MAX_SHARED_TREE_BYTES = 48 << 10
_MAX_SCRATCH_BYTES = 64 << 20

# Rough costs in clock cycles, for choosing a launch. Every launch gives the same scores.
_NODE_CYCLES = 2
_NODE_LATENCY_CYCLES = 80
_GLOBAL_NODE_CYCLES = 16
_GLOBAL_NODE_LATENCY_CYCLES = 300
_CHUNK_LATENCY_CYCLES = 1000
_COPIED_BYTES_PER_CYCLE = 32


@dataclass(frozen=True)
class GpuLimits:
    """What a GPU allows for one multiprocessor, and for one thread block."""

    processor_threads: int
    processor_shared_bytes: int
    block_shared_bytes: int
    reserved_shared_bytes: int
    """What the driver takes from a multiprocessor's shared memory for each thread block."""

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, int]) -> "GpuLimits":
        return cls(
            attributes["MaxThreadsPerMultiProcessor"],
            attributes["MaxSharedMemoryPerMultiprocessor"],
            attributes["MaxSharedMemoryPerBlockOptin"],
            attributes["ReservedSharedMemoryPerBlock"],
        )


@dataclass(frozen=True)
class LaunchShape:
    """The size of a thread block, and what it keeps in shared memory."""

    threads: int
    chunk_bytes: int
    """Shared memory for trees; 0 if they are read from global memory."""
    codes_shared: bool
    row_bytes: int

    @property
    def block_rows(self) -> int:
        return self.threads * ROWS

    @property
    def shared_bytes(self) -> int:
        code_bytes = self.block_rows * self.row_bytes if self.codes_shared else 0
        return self.chunk_bytes + code_bytes

    @property
    def scratch_bytes(self) -> int:
        """Global memory for each thread block's codes."""
        return 0 if self.codes_shared else self.block_rows * self.row_bytes

    @property
    def run_bytes(self) -> int:
        """The longest run of tree records that the kernel takes at once."""
        return self.chunk_bytes or MAX_CHUNK_BYTES

    def blocks(self, rows: int) -> int:
        """How many thread blocks to launch. If scratch memory limits them, each loops over rows."""
        needed = -(-rows // self.block_rows)
        if self.codes_shared:
            return needed
        return min(needed, max(_MAX_SCRATCH_BYTES // self.scratch_bytes, 1))

    def resident_blocks(self, limits: GpuLimits) -> int:
        """How many thread blocks a multiprocessor holds at once; 0 if one does not fit."""
        if self.shared_bytes > limits.block_shared_bytes:
            return 0
        steps = -(-(self.shared_bytes + limits.reserved_shared_bytes) // _SHARED_STEP_BYTES)
        return min(
            limits.processor_shared_bytes // _SHARED_STEP_BYTES // max(steps, 1),
            min(limits.processor_threads, MAX_THREADS * MIN_BLOCKS) // self.threads,
            _MAX_RESIDENT_BLOCKS,
        )


def choose_shape(limits: GpuLimits, trees: Trees, row_bytes: int) -> LaunchShape:
    largest = trees.largest_bytes
    chunks = [0]
    if largest <= _MAX_SHARED_TREE_BYTES:
        sizes = [min(kib << 10, len(trees.records)) for kib in (2, 4, 8, 12, 16, 24, 32, 48)]
        chunks += sorted({max(size, largest) for size in sizes})
    shapes = [
        LaunchShape(threads, chunk_bytes, True, row_bytes)
        for threads in range(WARP, MAX_THREADS + 1, WARP)
        for chunk_bytes in chunks
    ]
    # Codes go to global memory, which is slow, only if nothing else fits. The scratch limit then
    # caps the rows in flight, and small thread blocks spread those over more multiprocessors.
    for candidates in (shapes, [LaunchShape(2 * WARP, size, False, row_bytes) for size in chunks]):
        fitting = [shape for shape in candidates if shape.resident_blocks(limits)]
        if fitting:
            break
    return min(fitting, key=lambda shape: _cycles_per_row(limits, trees, shape))


def _cycles_per_row(limits: GpuLimits, trees: Trees, shape: LaunchShape) -> float:
    """Estimate a launch's cost. Thread blocks on one multiprocessor wait at the same time, so the
    latency is divided among them. Their memory traffic adds up, so the work is not divided.
    """
    nodes = trees.mean_depth * (len(trees.starts) - 1)
    walks = shape.block_rows / WARP
    if shape.chunk_bytes:
        size = len(trees.records)
        chunks = size / max(shape.chunk_bytes - trees.largest_bytes / 2, trees.largest_bytes)
        work = nodes * walks * _NODE_CYCLES + size / _COPIED_BYTES_PER_CYCLE
        latency = nodes * _NODE_LATENCY_CYCLES + chunks * _CHUNK_LATENCY_CYCLES
    else:
        work = nodes * walks * _GLOBAL_NODE_CYCLES
        latency = nodes * _GLOBAL_NODE_LATENCY_CYCLES
    return (work + latency / shape.resident_blocks(limits)) / shape.block_rows
