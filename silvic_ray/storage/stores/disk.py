"""A local disk or a mount. A file appears on it whole, or not at all."""

import errno
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from silvic_ray.errors import InputError, RunError
from silvic_ray.storage.faults import cannot_commit, is_storage_fault
from silvic_ray.storage.stores.base import Listing, Store

PARTIAL = re.compile(r"\.silvic-[0-9a-f]{32}\.partial")
"""The name of a file that is still being written, or that a crash left behind."""


class Disk(Store):
    """Calls have no deadline and no retries: those belong to the mount."""

    def find_with_folders(self, folder: str) -> Listing:
        # By default fsspec silently skips a folder that it has no permission to read.
        with disk_faults():
            return dict(self.fs.find(folder, withdirs=True, detail=True, on_error="raise"))

    def write(self, path: str, data: bytes) -> None:
        with disk_faults(), _replacing(Path(path)) as partial:
            _write_through(partial, data)

    def copy(self, source: str, target: str) -> None:
        with disk_faults(), _replacing(Path(target)) as partial:
            try:
                partial.hardlink_to(source)
            except OSError:  # Some network and FUSE mounts have no hard links.
                _write_through(partial, Path(source).read_bytes())

    def _call[T](self, request: Callable[[], T], size: int = 0) -> T:
        with disk_faults():
            return request()


@contextmanager
def disk_faults() -> Iterator[None]:
    """Raise a disk's failure as a SilvicError. The caller adds the path to its message."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) or not is_storage_fault(error):
            raise
        if error.errno in (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK):
            raise cannot_commit(f"is a mount that cannot rename or lock ({error})") from None
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full; free some space" if is_full else f"{error}; check your access"
        raise RunError(f"{cause}, then run the same command again") from None


def temporary_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError:
        raise InputError(
            "it can be read only through a temporary copy; set TMPDIR to a writable folder"
        ) from None


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".silvic-{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_through(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        # Otherwise a power cut could leave `_SUCCESS` beside empty parts.
        os.fsync(file.fileno())
