"""Open a Parquet footer, even one with a column that pyarrow rejects.

pyarrow converts every column's type when it opens a file, even for columns that we do not want. So
we give it a copy of the footer without the annotations that it rejects. The data pages are still
read from the file itself.
"""

import base64
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from silvic_ray.errors import InputError
from silvic_ray.sources.formats.arrow_schema import SCHEMA_IN_MESSAGE, edited_schemas
from silvic_ray.sources.formats.refusals import is_about_content, unsupported

STORED_SCHEMA, _IGNORED_KEY = b"ARROW:schema", b"ARROW:unused"
_VARINT = rb"[\x80-\xff]*[\x00-\x7f]"
_TWO_NUMBERS = rb"\x15%b\x15%b" % (_VARINT, _VARINT)
# The Thrift bytes after a group's name: the number of children, an optional converted type (MAP,
# MAP_KEY_VALUE or LIST), an optional field id, an optional logical type (MAP or LIST), and the end.
_AFTER_GROUP_NAME = (
    rb"\x15%b((?:\x15[\x02\x04\x06])?(?:[\x35\x45]%b)?(?:[\x1c\x4c\x5c][\x2c\x3c]\0\0)?)\0"
    % (_VARINT, _VARINT)
)
# The Thrift bytes after a decimal's name: the converted type, the scale, the precision, an optional
# field id, an optional logical type, and the end.
_AFTER_DECIMAL_NAME = rb"(\x25\x0a%b(?:\x15%b)?(?:[\x1c\x2c]\x5c%b\0\0)?)\0" % (
    _TWO_NUMBERS,
    _VARINT,
    _TWO_NUMBERS,
)
_MOST_DIGITS = 76
_MAGIC = b"PAR1"
_ENDING_BYTES = 8  # The footer's size, then `_MAGIC`.


class Footer(NamedTuple):
    reader: pq.ParquetReader
    unreadable: dict[str, str]
    """For each column whose type was changed to open the file, a description of what it holds."""
    is_copy: bool = True
    """Whether `reader` has only a copy of the footer, and so cannot read rows."""


def open_parquet(file: Any, int96_unit: str = "us", **options: Any) -> pq.ParquetReader:
    """Open pyarrow's basic reader. `ParquetFile` would read the name `a.b` as a nested field."""
    reader = pq.ParquetReader()
    reader.open(
        file,
        coerce_int96_timestamp_unit=int96_unit,
        arrow_extensions_enabled=True,
        page_checksum_verification=True,
        pre_buffer=False,  # It would hold every row group that is asked for.
        **options,
    )
    return reader


def open_footer(file: Any) -> Footer:
    try:
        return Footer(open_parquet(file), {}, is_copy=False)
    except Exception as error:  # An extension type's deserializer may raise anything.
        if not is_about_content(error):
            raise
        cause = error
    footer = _read_footer(file)
    if footer is None:
        raise pa.ArrowInvalid(str(cause))
    rejected = pq.ParquetReader()
    # The reader keeps a footer that parses, even if it then fails on the columns' types.
    with suppress(Exception):
        rejected.open(_as_file(footer))
    if rejected.metadata is None:
        raise pa.ArrowInvalid(str(cause))
    try:
        repaired = _repair(footer, rejected)
    except UnicodeDecodeError:
        raise pa.ArrowInvalid("a column's name is not UTF-8") from None
    if repaired is None:
        raise unsupported("the file", cause)
    return repaired


def _read_footer(file: Any) -> bytes | None:
    """None if the file does not end as Parquet does."""
    file_bytes = file.seek(0, io.SEEK_END)
    file.seek(max(file_bytes - _ENDING_BYTES, 0))
    ending = file.read(_ENDING_BYTES)
    if ending.endswith(b"PARE"):
        raise InputError("the file is encrypted; score a decrypted copy")
    size = int.from_bytes(ending[:4], "little")
    start = file.tell() - _ENDING_BYTES - size
    if not ending.endswith(_MAGIC) or start < 0:
        return None
    file.seek(start)
    return bytes(file.read(size))


def column_descriptions(reader: pq.ParquetReader) -> dict[str, str]:
    """Each column's schema as pyarrow prints it. Only that text shows a group's annotations."""
    names = dict.fromkeys(path[0] for path in reader.column_paths)
    _, *texts = re.split(r"\n  (?=required |optional |repeated )", repr(reader.metadata.schema))
    if len(texts) == len(names):
        return dict(zip(names, texts))
    return dict(zip(reader.schema_arrow.names, texts))


def without_decimals(metadata: pq.FileMetaData, names: Collection[str]) -> pq.FileMetaData | None:
    """The metadata, with these decimal columns retyped as integers or bytes.

    None unless the edit changed the types of exactly these columns.
    """
    stream = pa.BufferOutputStream()
    metadata.write_metadata_file(stream)
    footer = stream.getvalue().to_pybytes()[len(_MAGIC) : -_ENDING_BYTES]
    before = _try_opening(footer)
    # In the footer, the byte before a short name is its length. Search for that byte too, so that
    # `cost` does not match the end of `net_cost`.
    whole_names = {chr(len(name.encode()) % 128) + name for name in names}
    after = _try_opening(_without(footer, _annotations(footer, whole_names, _AFTER_DECIMAL_NAME)))
    if before is None or after is None:
        return None
    fields = zip(before.schema_arrow, after.schema_arrow)
    changed = {old.name for old, new in fields if old.type != new.type}
    return after.metadata if changed == set(names) else None


def _as_file(footer: bytes) -> pa.BufferReader:
    return pa.BufferReader(_MAGIC + footer + len(footer).to_bytes(4, "little") + _MAGIC)


def _try_opening(footer: bytes) -> pq.ParquetReader | None:
    with suppress(Exception):
        return open_parquet(_as_file(footer))
    return None


def _try_without_stored_schema(footer: bytes) -> pq.ParquetReader | None:
    return _try_opening(footer.replace(STORED_SCHEMA, _IGNORED_KEY))


def _repair(footer: bytes, rejected: pq.ParquetReader) -> Footer | None:
    unreadable: dict[str, str] = {}
    if not (reader := _try_without_stored_schema(footer)):
        footer = _without_rejected_annotations(footer, rejected)
        if not (reader := _try_without_stored_schema(footer)):
            return None
        before, after = column_descriptions(rejected), column_descriptions(reader)
        for name in after:
            if before[name].count("(Decimal(") > after[name].count("(Decimal("):
                unreadable[name] = f"decimals of over {_MOST_DIGITS} digits"
            elif before[name] != after[name]:
                unreadable[name] = "a map with optional keys, or a malformed map or list"
    # Keep the stored Arrow schema if possible: it holds time zones and duration types.
    stored = (rejected.metadata.metadata or {}).get(STORED_SCHEMA, b"")
    for edited, wide_integers in _edited_stored_schemas(stored):
        if with_schema := _try_opening(footer.replace(stored, edited)):
            return Footer(with_schema, unreadable | wide_integers)
        unreadable |= wide_integers
    return Footer(reader, unreadable)


def _edited_stored_schemas(stored: bytes) -> Iterator[tuple[bytes, dict[str, str]]]:
    with suppress(ValueError):
        message = base64.b64decode(stored)
        # Skip the continuation mark, which old writers leave out, and the message's size.
        start = 8 if message.startswith(b"\xff\xff\xff\xff") else 4
        for data, unreadable in edited_schemas(message[start:], SCHEMA_IN_MESSAGE):
            yield base64.b64encode(message[:start] + data), unreadable


def _without_rejected_annotations(footer: bytes, rejected: pq.ParquetReader) -> bytes:
    """The footer without those annotations of maps, lists and decimals that pyarrow rejects.

    Such a map or list then opens as a struct, and such a decimal as bytes. All the suspects are
    removed first, and each is put back if the footer still opens with it.
    """
    groups = {name for path in rejected.column_paths for name in path[:-1]}
    decimals = {c.name for c in rejected.metadata.schema if c.precision > _MOST_DIGITS}
    removed = sorted(
        _annotations(footer, groups, _AFTER_GROUP_NAME)
        + _annotations(footer, decimals, _AFTER_DECIMAL_NAME)
    )
    for span in list(removed):
        others = [other for other in removed if other != span]
        if _try_without_stored_schema(_without(footer, others)):
            removed = others
    return _without(footer, removed)


def _annotations(footer: bytes, names: set[str], after_name: bytes) -> list[tuple[int, int]]:
    """The start and end of the annotation that follows each of these names in the footer."""
    if not names:
        return []
    any_name = b"|".join(re.escape(name.encode()) for name in sorted(names))
    matches = re.finditer(b"(?:%b)%b" % (any_name, after_name), footer)
    return [match.span(1) for match in matches if match[1]]


def _without(data: bytes, spans: Sequence[tuple[int, int]]) -> bytes:
    edges = [0, *(edge for span in spans for edge in span), len(data)]
    return b"".join(data[start:stop] for start, stop in zip(edges[::2], edges[1::2]))
