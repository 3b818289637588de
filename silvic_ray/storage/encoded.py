"""Read objects that are stored with a Content-Encoding, as `gsutil cp -Z` leaves them.

GCS and Azure report the encoding. On S3 we are not told of it, so a gzip-encoded object there can
be read only if it is a CSV, whose reader detects gzip by itself.
"""

import gzip
import io
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from silvic_ray.errors import InputError
from silvic_ray.storage.stores.disk import temporary_file

_HEAD_BYTES = 1 << 16
_REQUEST_BYTES = 8 << 20
_GZIP_FORMAT = 16 + zlib.MAX_WBITS  # How zlib is told to expect a gzip header.
_DAMAGED_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)
# The first bytes of Parquet, Arrow, gzip, bzip2 and zstd files.
_NOT_TEXT = re.compile(rb"PAR[1E]|ARROW1\0|\xff{4}|\x1f\x8b|BZh[1-9]1AY&SY|\x28\xb5\x2f\xfd")


@contextmanager
def readable(stored: Any, encoding: str) -> Iterator[Any]:
    """Yield `stored`, or an unpacked temporary copy if it is gzip around a binary format.

    Gzip around text is not unpacked here, because the CSV reader unpacks it as it streams.
    """
    if encoding in ("br", "deflate", "compress"):
        raise InputError(f"the file has Content-Encoding {encoding}; store it plain or as gzip")
    if not _is_packed_binary(stored):
        yield stored
        return
    with temporary_file() as file:
        try:
            with gzip.open(io.BufferedReader(stored, _REQUEST_BYTES)) as stream:
                shutil.copyfileobj(stream, file)
        except _DAMAGED_GZIP as error:
            raise pa.ArrowInvalid(f"its gzip encoding is damaged: {error}") from None
        file.seek(0)
        yield file


def unpacked(data: bytes) -> bytes:
    try:
        return gzip.decompress(data)
    except _DAMAGED_GZIP:
        return data  # Some tools set the header on files that they did not pack.


def refuse_if_packed(stored: Any) -> None:
    """Raise InputError if the file is gzip around a binary format.

    Call it after a reader has failed, to give a clearer error if the cause was a gzip encoding
    that the store did not report.
    """
    if _is_packed_binary(stored):
        raise InputError(
            "the file is Parquet, Arrow or a compressed file that was then packed with gzip, "
            "as for Content-Encoding: gzip; store it without that layer"
        ) from None


def _is_packed_binary(stored: Any) -> bool:
    head = stored.read(_HEAD_BYTES)
    stored.seek(0)
    try:
        inner = zlib.decompressobj(_GZIP_FORMAT).decompress(head, max_length=16)
    except zlib.error:
        return False
    return bool(_NOT_TEXT.match(inner))
