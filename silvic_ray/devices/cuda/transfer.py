"""Carry host rows to a GPU and their scores back, a tile at a time, through pinned memory."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.base import Values
from silvic_ray.errors import DeviceError

_TILE_ROWS = 1 << 15
_MAX_BUFFER_BYTES = 32 << 20
_MAX_PINNED_BYTES = 512 << 20
_MAX_PAIRS = 32
_COLUMN_BYTES = 24
_LINE_BYTES = 128

Launch = Callable[[int, int, int, int, int], None]
"""Starts the kernel. It takes the address of the values, the address of the column table, the item
size, the number of rows, and the address of the scores."""


class _Buffer:
    """Pinned host memory, GPU memory of the same size, and a stream.

    Both memories hold the column table (`Column` in `score.cu`), then the values, then the scores.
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
    """Scores host rows through a bounded pool of pairs of buffers, made on demand.

    A call takes a pair, or waits for one. It fills one buffer while the GPU works on the other.
    """

    def __init__(
        self, cupy: Any, features: NDArray[np.int64], output_count: int, launch: Launch
    ) -> None:
        self._cupy, self._launch = cupy, launch
        self._features, self._output_count = features, output_count
        self._values_at = -(-_COLUMN_BYTES * len(features) // _LINE_BYTES) * _LINE_BYTES
        wanted = min(4 * (len(features) + output_count) * _TILE_ROWS, _MAX_BUFFER_BYTES)
        least = self._values_at + 2 * (8 * len(features) + 4 * output_count)
        # CuPy rounds pinned allocations up to a power of two.
        self._size = 1 << (max(wanted, least) - 1).bit_length()
        pairs = min(max(_MAX_PINNED_BYTES // (2 * self._size), 1), _MAX_PAIRS)
        self._permits = threading.Semaphore(pairs)
        self._idle = [self._new_pair()]

    def _new_pair(self) -> list[_Buffer]:
        return [_Buffer(self._cupy, self._size) for _ in range(2)]

    def raw_scores(self, values: Values) -> NDArray[np.float32]:
        with self._permits:
            try:
                pair = self._idle.pop()
            except IndexError:
                pair = self._new_pair()
            try:
                return self._score_tiles(pair, values)
            finally:
                self._idle.append(pair)

    def _score_tiles(self, pair: list[_Buffer], values: Values) -> NDArray[np.float32]:
        scores = np.empty((len(values[0]), self._output_count), np.float32)
        if isinstance(values, np.ndarray):
            sizes = np.full(len(self._features), values.itemsize)
        else:
            sizes = np.array([values[feature].itemsize for feature in self._features])
        row_bytes = int(sizes.sum()) + 4 * self._output_count
        tile_rows = (self._size - self._values_at) // row_bytes // 2 * 2
        running: list[tuple[_Buffer, NDArray[np.float32], NDArray[np.uint8]]] = []

        def finish_oldest() -> None:
            buffer, tile, pinned = running.pop(0)
            buffer.done.synchronize()
            tile[:] = pinned.view(np.float32).reshape(tile.shape)

        for number, start in enumerate(range(0, len(scores), tile_rows)):
            if len(running) == len(pair):
                finish_oldest()
            buffer, tile = pair[number % len(pair)], scores[start : start + tile_rows]
            running.append(
                (buffer, tile, self._start_tile(buffer, values, sizes, start, len(tile)))
            )
        while running:
            finish_oldest()
        return scores

    def _start_tile(
        self, buffer: _Buffer, values: Values, sizes: NDArray[np.int64], start: int, count: int
    ) -> NDArray[np.uint8]:
        """Queue a tile's copies and kernel; return where its scores will arrive."""
        buffer.stream.synchronize()  # A call that failed may have left work on the stream.
        end = self._fill(buffer.host, values, sizes, start, count)
        pinned = buffer.host[end : end + 4 * self._output_count * count]
        memory = buffer.device.data
        with buffer.stream:
            memory.copy_from_host_async(buffer.host.ctypes.data, end, buffer.stream)
            values_at = memory.ptr + self._values_at
            self._launch(values_at, memory.ptr, int(sizes.max()), count, memory.ptr + end)
            (memory + end).copy_to_host_async(pinned.ctypes.data, len(pinned), buffer.stream)
            buffer.done.record(buffer.stream)
        return pinned

    def _fill(
        self, host: NDArray[np.uint8], values: Values, sizes: Any, start: int, count: int
    ) -> int:
        """Copy rows into `host` without changing their types, and give the offset of their end."""
        columns = host[: _COLUMN_BYTES * len(sizes)].view(np.int64).reshape(-1, 3)
        room, before = host[self._values_at :], np.cumsum(sizes) - sizes
        # An even length keeps a float64 column aligned after a float32 one.
        length = count + count % 2
        if isinstance(values, np.ndarray) and abs(values.strides[0]) < abs(values.strides[1]):
            # The GPU transposes faster than the host can.
            columns[:, 0], columns[:, 1] = before, sizes.sum()
            rows = values.T[start : start + count]
            pinned = np.ndarray((count, len(sizes)), values.dtype, room)
            if len(sizes) == len(values):
                pinned[:] = rows
            else:
                rows.take(self._features, axis=1, out=pinned, mode="clip")
        else:
            columns[:, 0], columns[:, 1] = before * length, sizes
            for feature, offset in zip(self._features.tolist(), columns[:, 0].tolist()):
                column = values[feature][start : start + count]
                np.ndarray(count, column.dtype, room, offset)[:] = column
        columns[:, 2] = sizes
        return self._values_at + int(sizes.sum()) * length
