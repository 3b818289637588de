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
    """The original file, or a view of it with an edited schema. Use it for all later reads."""
    reader: Any
    unreadable: dict[str, str]


class _EditedFile(io.RawIOBase):
    """A read-only view of a file, in which `edited` overlays the bytes at `start`."""

    def __init__(self, file: pa.NativeFile, start: int, edited: bytes) -> None:
        self._file = file
        self._start = start
        self._edited = edited
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size()}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._file.size() - self._position, 0)
        data: bytes = self._file.read_at(left if size < 0 else min(size, left), self._position)
        # Where the edit starts within `data`. It is negative if the edit starts before `data`.
        offset = self._start - self._position
        self._position += len(data)
        start, end = max(offset, 0), min(offset + len(self._edited), len(data))
        if start >= end:
            return data
        return data[:start] + self._edited[start - offset : end - offset] + data[end:]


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
    footer_end = file.size() - _FILE_ENDING_BYTES
    if footer_end < 0:
        return
    size_at = _MESSAGE_PREFIX_BYTES - 4 if is_stream else footer_end
    size = int.from_bytes(file.read_at(4, size_at), "little")
    if size > footer_end:
        return
    if is_stream:
        start, member = _MESSAGE_PREFIX_BYTES, SCHEMA_IN_MESSAGE
    else:
        start, member = footer_end - size, SCHEMA_IN_FOOTER
    for data, unreadable in edited_schemas(file.read_at(size, start), member):
        yield pa.PythonFile(_EditedFile(file, start, data), "r"), unreadable
