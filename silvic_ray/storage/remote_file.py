"""One version of a remote file, for Arrow's readers."""

import io
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

from silvic_ray.storage.cutoff import REQUESTS_AT_ONCE, Cutoff, Threads
from silvic_ray.storage.read_ahead import ReadAhead, Wanted
from silvic_ray.storage.stores.base import Info, Store


class RemoteFile(io.RawIOBase):
    """A read is one request, unless its bytes were fetched ahead.

    Arrow may read from threads of its own, even after a failure.
    """

    def __init__(self, store: Store, path: str, info: Info, tail: bytes = b"") -> None:
        """`tail` holds any bytes already fetched from the file's end. It may be the whole file."""
        self._fetch = partial(store.read_range, path, info)
        self._size, self._tail = int(info["size"]), tail
        self._tail_start = self._size - len(tail)
        self._ahead: list[ReadAhead] = []
        self._position = 0
        self._cutoff = Cutoff()
        self._reading = threading.Lock()
        with self._cutoff.applied():
            # Arrow's threads lack our context variables, so reads use the opening thread's cutoffs.
            self._context = copy_context()
        self.failure: Exception | None = None
        """Why a read failed. Arrow may report that as damage to the file."""

    def size(self) -> int:
        return self._size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    @property
    def whole(self) -> bytes | None:
        """The file, if all of it is in memory."""
        return None if self._tail_start else self._tail

    @contextmanager
    def reading_ahead(self, ranges: Iterable[Wanted]) -> Iterator[None]:
        within = (Wanted(max(start, 0), min(end, self._size), turn) for start, end, turn in ranges)
        with Threads(REQUESTS_AT_ONCE) as threads:
            ahead = ReadAhead(within, self._fetch, threads)
            self._ahead.append(ahead)
            try:
                yield
            finally:
                self._ahead.remove(ahead)

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(size))

    def read_buffer(self, size: int = -1) -> bytes | memoryview:
        """As `read`, but with no copy. Arrow calls this where it can."""
        start = self._position
        end = self._size if size < 0 else min(start + size, self._size)
        if start >= end:
            return b""
        with self._reading:
            if self.failure:
                raise self.failure
            try:
                data = self._context.run(self._range, start, end)
            except Exception as error:
                self.failure = error
                raise
        self._position += len(data)
        return data

    def _range(self, start: int, end: int) -> bytes | memoryview:
        for ahead in self._ahead:
            if (data := ahead.take(start, end)) is not None:
                return data
        if start >= self._tail_start:
            return memoryview(self._tail)[start - self._tail_start : end - self._tail_start]
        return self._fetch(start, end)

    def readinto(self, buffer: Any) -> int:
        data = self.read_buffer(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        """Cut off any read that one of Arrow's threads is making, and wait for it to return."""
        self._cutoff.reach_now()
        with self._reading:
            super().close()
