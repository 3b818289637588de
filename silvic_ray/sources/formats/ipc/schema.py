"""Open an Arrow IPC file or stream, even one with a column that pyarrow rejects."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from silvic_ray.errors import InputError
from silvic_ray.sources.formats.arrow_schema import (
    SCHEMA_IN_FOOTER,
    SCHEMA_IN_MESSAGE,
    edited_schemas,
)
from silvic_ray.sources.formats.base import from_start
from silvic_ray.sources.formats.refusals import is_about_content, is_unsupported, unsupported

_FILE_ENDING_BYTES = 10  # The footer's size, then ARROW1.
_MESSAGE_PREFIX_BYTES = 8  # A continuation mark, then the message's size.


class Opened(NamedTuple):
    file: pa.NativeFile
    """The file to read from now on."""
    reader: Any
    unreadable: dict[str, str]


class _EditedFile(io.RawIOBase):
    """A read-only view of a file, in which `edited` overlays the bytes at `start`."""

    def __init__(self, file: pa.NativeFile, start: int, edited: bytes) -> None:
        self._file, self._start, self._edited, self._position = file, start, edited, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size())[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._file.size() - self._position, 0)
        data: bytes = self._file.read_at(left if size < 0 else min(size, left), self._position)
        offset = self._start - self._position
        self._position += len(data)
        if not -len(self._edited) < offset < len(data):
            return data
        shown = self._edited[max(-offset, 0) : len(data) - offset]
        return data[: max(offset, 0)] + shown + data[max(offset, 0) + len(shown) :]


def open_ipc(file: pa.NativeFile, is_stream: bool) -> Opened:
    def reader(source: pa.NativeFile) -> Any:
        if is_stream:
            return pa.ipc.open_stream(from_start(source, False))
        return pa.ipc.open_file(source)

    try:
        return Opened(file, reader(file), {})
    except Exception as error:  # An extension type's deserializer may raise anything.
        if not is_about_content(error):
            raise
        cause = error
    if file.read_at(min(4, file.size()), 0) == b"FEA1":
        raise InputError("the file is Feather version 1; write it again as version 2")
    for edited, unreadable in _edited_files(file, is_stream):
        try:
            return Opened(edited, reader(edited), unreadable)
        except Exception as error:
            if not is_about_content(error):
                raise
    raise unsupported("the file", cause) if is_unsupported(cause) else pa.ArrowInvalid(str(cause))


def _edited_files(
    file: pa.NativeFile, is_stream: bool
) -> Iterator[tuple[pa.NativeFile, dict[str, str]]]:
    if (end := file.size() - _FILE_ENDING_BYTES) < 0:
        return
    size = int.from_bytes(file.read_at(4, 4 if is_stream else end), "little")
    start = _MESSAGE_PREFIX_BYTES if is_stream else end - size
    if size > end:
        return
    member = SCHEMA_IN_MESSAGE if is_stream else SCHEMA_IN_FOOTER
    for data, unreadable in edited_schemas(file.read_at(size, start), member):
        yield pa.PythonFile(_EditedFile(file, start, data), "r"), unreadable
