"""Carry host rows to a GPU and their results back, a tile at a time, through pinned memory."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.devices.base import Values
from silvic_ray.devices.cuda.encoder import GpuRows
from silvic_ray.errors import DeviceError

_TILE_ROWS = 1 << 15
_MAX_BUFFER_BYTES = 32 << 20
_MAX_PINNED_BYTES = 512 << 20
_MAX_PAIRS = 32
_COLUMN_BYTES = 24
_LINE_BYTES = 128

Queue = Callable[[GpuRows, Any, int], None]
"""Queues a tile's kernels. It takes the rows, the array to fill, and a working-memory limit."""


class _Buffer:
    """Pinned host memory, GPU memory of the same size, and a stream.

    Each memory holds the column table (`Column` in `encode.cu`), the values, and the results.
    """

    def __init__(self, cupy: Any, size: int) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        # A thread that waits for this event sleeps. Waiting for the stream would keep a core busy.
        self.done = cupy.cuda.Event(block=True, disable_timing=True)
        try:
            self.host = np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)
        except RuntimeError as error:
            raise DeviceError(
                f"device 'cuda' could not pin {size:,} bytes of host memory ({error}); "
                "free some, or raise the process's memory limit"
            ) from error
        # Memory from CuPy's pool is safe to use only on the stream that it was allocated on.
        with self.stream:
            self.device = cupy.empty(size, np.uint8)


class HostTransfer:
    """Gets one quantity for host rows, through a bounded pool of pairs of buffers made on demand.

    A call takes a pair, or waits for one. It fills one buffer while the GPU works on the other.
    """

    def __init__(
        self, cupy: Any, features: NDArray[np.int64], row_shape: tuple[int, ...], dtype: type
    ) -> None:
        """`row_shape` and `dtype` are those of one row's result."""
        self._cupy, self._features = cupy, features
        self._row_shape, self._dtype = row_shape, dtype
        self._result_bytes = np.dtype(dtype).itemsize * math.prod(row_shape)
        self._values_at = -(-_COLUMN_BYTES * len(features) // _LINE_BYTES) * _LINE_BYTES
        # A buffer should hold a tile of float32 rows, and must hold two float64 rows.
        wanted = min((4 * len(features) + self._result_bytes) * _TILE_ROWS, _MAX_BUFFER_BYTES)
        least = self._values_at + 2 * (8 * len(features) + self._result_bytes)
        # CuPy rounds pinned allocations up to a power of two.
        self._size = 1 << (max(wanted, least) - 1).bit_length()
        pairs = min(max(_MAX_PINNED_BYTES // (2 * self._size), 1), _MAX_PAIRS)
        self._permits = threading.Semaphore(pairs)
        self._idle = [self._new_pair()]

    def _new_pair(self) -> list[_Buffer]:
        return [_Buffer(self._cupy, self._size) for _ in range(2)]

    def compute(self, values: Values, queue: Queue) -> NDArray[Any]:
        with self._permits:
            try:
                pair = self._idle.pop()
            except IndexError:
                pair = self._new_pair()
            try:
                return self._compute_tiles(pair, values, queue)
            finally:
                self._idle.append(pair)

    def _compute_tiles(self, pair: list[_Buffer], values: Values, queue: Queue) -> NDArray[Any]:
        in_place = InPlaceValues.of(values)
        results: NDArray[Any] = np.empty((in_place.row_count, *self._row_shape), self._dtype)
        sizes = in_place.columns["size"][self._features]
        row_major = _is_row_major(values)
        if not row_major:
            values = in_place
        row_bytes = int(sizes.sum()) + self._result_bytes
        # An even number, because `_fill` rounds a tile's rows up to an even number.
        tile_rows = (self._size - self._values_at) // row_bytes // 2 * 2
        running: list[tuple[_Buffer, NDArray[Any], NDArray[np.uint8]]] = []

        def finish_oldest() -> None:
            buffer, tile, pinned = running.pop(0)
            buffer.done.synchronize()
            tile[:] = pinned.view(self._dtype).reshape(tile.shape)

        for number, start in enumerate(range(0, len(results), tile_rows)):
            if len(running) == len(pair):
                finish_oldest()
            buffer, tile = pair[number % len(pair)], results[start : start + tile_rows]
            buffer.stream.synchronize()  # A call that failed may have left work on the stream.
            end = self._fill(buffer.host, values, sizes, start, len(tile))
            address = buffer.device.data.ptr
            rows = GpuRows(
                row_count=len(tile),
                values_at=address + self._values_at,
                item_bytes=int(sizes.max()),
                row_major=row_major,
                columns_at=address,
            )
            running.append((buffer, tile, self._start_tile(buffer, rows, end, queue)))
        while running:
            finish_oldest()
        return results

    def _start_tile(
        self, buffer: _Buffer, rows: GpuRows, end: int, queue: Queue
    ) -> NDArray[np.uint8]:
        """Queue the copies and kernels of a buffer filled up to `end`.

        Gives the pinned memory that will receive the results.
        """
        pinned = buffer.host[end : end + self._result_bytes * rows.row_count]
        memory = buffer.device.data
        results = self._cupy.ndarray((rows.row_count, *self._row_shape), self._dtype, memory + end)
        with buffer.stream:
            memory.copy_from_host_async(buffer.host.ctypes.data, end, buffer.stream)
            queue(rows, results, 2 * self._size)
            results.data.copy_to_host_async(pinned.ctypes.data, len(pinned), buffer.stream)
            buffer.done.record(buffer.stream)
        return pinned

    def _fill(
        self, host: NDArray[np.uint8], values: Values, sizes: Any, start: int, count: int
    ) -> int:
        """Copy rows into `host` as floats of these `sizes`, and give the offset of their end."""
        columns = host[: _COLUMN_BYTES * len(sizes)].view(np.int64).reshape(-1, 3)
        starts, strides, item_bytes = columns.T  # Views of the fields of `Column`.
        item_bytes[:] = sizes
        room = host[self._values_at :]
        bytes_before = np.cumsum(sizes) - sizes
        # An even length keeps a float64 column aligned after a float32 one.
        length = count + count % 2
        if isinstance(values, np.ndarray) and _is_row_major(values):
            # The GPU transposes faster than the host can.
            starts[:], strides[:] = bytes_before, sizes.sum()
            rows = values.T[start : start + count]
            pinned = np.ndarray((count, len(sizes)), values.dtype, room)
            if len(sizes) == len(values):
                pinned[:] = rows
            else:
                rows.take(self._features, axis=1, out=pinned, mode="clip")
        else:
            starts[:], strides[:] = bytes_before * length, sizes
            targets = room.ctypes.data + starts
            InPlaceValues.of(values).copy(self._features, start, count, targets)
        return self._values_at + int(sizes.sum()) * length


def _is_row_major(values: Values) -> bool:
    return isinstance(values, np.ndarray) and abs(values.strides[0]) < abs(values.strides[1])
