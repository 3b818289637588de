"""A file system that reads the local disk with the waits of an object store: `distant:///path`."""

import os
import time
from typing import Any

import fsspec

FIRST_BYTE_S, BYTES_A_SECOND = 0.03, 90e6
_DISK = fsspec.filesystem("file")


class Distant(fsspec.AbstractFileSystem):
    protocol, root_marker = "distant", "/"

    def info(self, path: str, **_: Any) -> Any:
        time.sleep(FIRST_BYTE_S)
        return _DISK.info(path)

    def find(self, path: str, **options: Any) -> Any:
        time.sleep(FIRST_BYTE_S)
        return _DISK.find(path, **options)

    def cat_file(self, path: str, start: int = 0, end: int | None = None, **_: Any) -> bytes:
        with open(path, "rb") as file:  # noqa: PTH123
            size = (os.fstat(file.fileno()).st_size if end is None else end) - start
            time.sleep(FIRST_BYTE_S + size / BYTES_A_SECOND)
            return os.pread(file.fileno(), size, start)


fsspec.register_implementation(Distant.protocol, Distant)
