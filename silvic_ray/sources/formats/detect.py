"""Tell a file's format by its extension, or else by its first bytes."""

import re
from typing import Any

import pyarrow as pa

from silvic_ray.errors import InputError
from silvic_ray.sources.base import Request
from silvic_ray.sources.formats.base import FileReader, from_start
from silvic_ray.sources.formats.csv.head import read_head
from silvic_ray.sources.formats.csv.reader import CsvReader
from silvic_ray.sources.formats.ipc.reader import IpcFileReader, IpcStreamReader
from silvic_ray.sources.formats.parquet.reader import ParquetReader

_PARQUET = re.compile(r"\.(parquet|parq|pq)$", re.I)
_ARROW = re.compile(r"\.(arrows?|feather|ipc)$", re.I)
_CSV = re.compile(r"\.[ct]sv(?P<compression>\.gz|\.bz2|\.zst)?$", re.I)
_MAGIC_BYTES = 10  # The length of the longest file signature, which is bzip2's.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}


def is_named_csv(uri: str) -> bool:
    return bool(_CSV.search(uri))


def can_split(uri: str) -> bool:
    """Whether several workers may each read some of this file.

    This is a guess from the name. A wrong guess is harmless: a reader that cannot split its file
    gives all the rows to the first piece.
    """
    if _ARROW.search(uri):
        is_local, is_stream = "://" not in uri, uri.lower().endswith(".arrows")
        return is_local and not is_stream
    # Some web servers cannot send part of a file, so a file at an HTTP URL is never split.
    return not is_named_csv(uri) and not uri.startswith(("http://", "https://"))


def open_reader(opened: Any, uri: str, remote: bool, request: Request) -> FileReader:
    if _PARQUET.search(uri):
        return ParquetReader(opened, request.kept)
    file = pa.PythonFile(opened, "r") if remote else opened
    magic = file.read_at(min(_MAGIC_BYTES, file.size()), 0)
    named_csv = _CSV.search(uri)
    if not named_csv:
        # Arrow's file and stream formats share their extensions, so the first bytes decide.
        if magic.startswith(b"\xff\xff\xff\xff"):
            return IpcStreamReader(file, remote)
        if magic.startswith(b"ARROW1\0") or _ARROW.search(uri):
            return IpcFileReader(file, remote)
        if magic.startswith(b"PAR1"):
            return ParquetReader(opened, request.kept)
    elif named_csv["compression"] and not magic:
        raise pa.ArrowInvalid("it has no bytes, which no compressor writes")
    # Tell the compression from the first bytes, not the extension: a download often unpacks a file
    # but leaves `.gz` in its name.
    codec = next((name for name, mark in _COMPRESSIONS.items() if re.match(mark, magic)), None)

    def stream() -> pa.NativeFile:
        return pa.input_stream(from_start(file, remote), compression=codec)

    head = read_head(stream(), (*request.inputs, *request.kept))
    if not head.is_table and (head.is_binary or not named_csv):
        raise InputError(
            "the file is not Parquet, Arrow, or a CSV whose header names the model's columns; "
            "convert it, or leave it out with a glob such as --input 'folder/*.parquet'"
        )
    return CsvReader(stream, head, request, file.size(), is_compressed=codec is not None)
