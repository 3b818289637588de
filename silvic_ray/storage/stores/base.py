"""What the rest of the program asks of a store, and how any fsspec file system answers."""

import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from datetime import datetime
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem

from silvic_ray.storage.faults import Fault, cannot_commit
from silvic_ray.storage.retries import with_retries

Info = Mapping[str, Any]
"""A file's `type`, `size` and version, under fsspec's names. For a folder, use only `type`."""
Listing = dict[str, Info]

WILDCARD = re.compile(r"[*?[]")
FOLDER: Info = {"type": "directory"}
# For the deadlines of requests whose size is not known beforehand.
COPY_BYTES = 32 << 20
_LISTING_BYTES = 1 << 30


def version_of(info: Info) -> str:
    """The ETag, or else all the file's timestamps. mtime is not enough: a copy may preserve it."""
    if tag := info.get("ETag") or info.get("etag"):
        return str(tag).strip('"')
    names = ("mtime", "created", "LastModified", "last_modified", "updated")
    times = (info[name] for name in names if name in info)
    # Some file systems give the same time as a number in listings, but as a datetime in `info`.
    return "/".join(str(t.timestamp() if isinstance(t, datetime) else t) for t in times)


class Store:
    """Each method retries, and raises FileNotFoundError if its file is not there. It pickles."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses adjust their client in `__init__`, and a pickled client forgets that.
        return type(self), (self.fs,)

    def path_of(self, uri: str) -> str:
        return str(self.fs._strip_protocol(uri))

    def info(self, path: str) -> Info:
        # Avoid ranges in an archive: each one would unpack the file again from its start.
        has_ranges = not isinstance(self.fs, AbstractArchiveFileSystem)
        return dict(self._call(lambda: self.fs.info(path)), has_ranges=has_ranges)

    def find(self, folder: str) -> Listing:
        """Every file below the folder, by its whole path."""
        return dict(self._call(lambda: self.fs.find(folder, detail=True), _LISTING_BYTES))

    def find_with_folders(self, folder: str) -> Listing:
        """As `find`, with folders too if the store has real ones rather than prefixes."""
        return self.find(folder)

    def glob(self, pattern: str) -> Listing:
        """The files and folders that match."""
        return dict(self._call(lambda: self.fs.glob(pattern, detail=True), _LISTING_BYTES))

    def read(self, path: str, info: Info) -> bytes:
        """The whole file as it is now, even if it has changed since `info` was fetched."""
        return bytes(self._call(lambda: self.fs.cat_file(path), info["size"] or 0))

    def read_range(self, path: str, info: Info, start: int, end: int) -> bytes:
        """A range of the stored bytes. Some stores also check that the version matches `info`."""
        return bytes(self._call(lambda: self.fs.cat_file(path, start=start, end=end), end - start))

    def download(self, path: str, info: Info, file: IO[bytes]) -> None:
        """Copy the whole file into `file`. Used when `info` says that ranges cannot be read."""

        def copy() -> None:
            # Write at explicit offsets, because a try that has timed out may still be writing.
            with self.fs.open(path) as source:
                position = 0
                while data := source.read(COPY_BYTES):
                    position += os.pwrite(file.fileno(), data, position)

        self._call(copy, info["size"])

    def write(self, path: str, data: bytes) -> None:
        self._call(lambda: self.fs.pipe_file(path, data), len(data))

    def create(self, path: str, data: bytes) -> None:
        """Raises FileExistsError if the file exists. Of two writers at once, only one succeeds."""
        # fsspec's default looks for the file and then writes it, so two runs could both succeed.
        if type(self.fs).pipe_file is AbstractFileSystem.pipe_file and not self.fs.async_impl:
            raise cannot_commit("cannot create a file only if it is absent")
        self._call(lambda: self.fs.pipe_file(path, data, mode="create"))

    def copy(self, source: str, target: str) -> None:
        self._call(lambda: self.fs.cp_file(source, target), COPY_BYTES)

    def remove(self, path: str) -> None:
        self._call(lambda: self.fs.rm_file(path))

    def remove_if_unchanged(self, path: str, listed: Info) -> None:
        """A store that has no conditional delete removes whichever file is there."""
        self.remove(path)

    def remove_many(self, paths: Sequence[str]) -> bool:
        """Delete in bulk, or give False if the store cannot. Even after True, some may remain."""
        return False

    def _fault_of(self, error: BaseException) -> Fault:
        match error:
            case FileNotFoundError() | NotADirectoryError():
                return Fault.ABSENT
            case FileExistsError():
                return Fault.NAME_TAKEN
            case PermissionError():
                return Fault.DENIED
            case NotImplementedError():
                return Fault.UNSUPPORTED
        # Match these three types exactly. Clients raise subclasses of them for a garbled answer,
        # which is worth a retry.
        is_misuse = type(error) in (AttributeError, TypeError, ValueError)
        return Fault.BAD_OPTION if is_misuse else Fault.PASSING

    def _call[T](self, request: Callable[[], T], size: int = 0) -> T:
        return with_retries(lambda: _on_own_thread(request), self._fault_of, size)


def _on_own_thread[T](request: Callable[[], T]) -> Future[T]:
    """A blocking call cannot be cancelled. A daemon thread can at least be left behind."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(request())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
