"""One version of a remote file, for Arrow's readers."""

import io
import threading
from contextvars import copy_context
from typing import Any

from silvic_ray.storage.cutoff import Cutoff
from silvic_ray.storage.stores.base import Info, Store


class RemoteFile(io.RawIOBase):
    """Each read is one request. Arrow may read from threads of its own, even after a failure."""

    def __init__(self, store: Store, path: str, info: Info, stored: bytes | None = None) -> None:
        """`stored` is the whole file, if it has been fetched already."""
        self._store, self._path, self._info, self._stored = store, path, info, stored
        self._position, self._cutoff, self._reading = 0, Cutoff(), threading.Lock()
        with self._cutoff.applied():
            # Arrow's threads have no context, so they borrow the opener's cutoffs.
            self._context = copy_context()
        self.failure: Exception | None = None
        """Why a read failed. Arrow may report that as damage to the file."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, int(self._info["size"]))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._info["size"]
        end = end if size < 0 else min(start + size, end)
        if start >= end:
            return b""
        data = self._fetch(start, end) if self._stored is None else self._stored[start:end]
        self._position += len(data)
        return data

    def _fetch(self, start: int, end: int) -> bytes:
        with self._reading:
            if self.failure:
                raise self.failure
            try:
                return self._context.run(self._store.read_range, self._path, self._info, start, end)
            except Exception as error:
                self.failure = error
                raise

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        """Cut off a read that Arrow began ahead of time, and wait until it has left Python."""
        self._cutoff.reach_now()
        with self._reading:
            super().close()
