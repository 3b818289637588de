"""Edit a serialized Arrow schema that pyarrow rejects, so that its other columns can be read.

pyarrow parses a schema whole or not at all. No edit changes the length, so all offsets stay valid.

The schema is a FlatBuffer, whose tables have numbered *members*. The numbers below come from
Arrow's Schema.fbs, Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

SCHEMA_IN_FOOTER, SCHEMA_IN_MESSAGE = 1, 2
_FIELDS = 1  # A member of Schema.
_NAME, _TYPE_ID, _TYPE, _DICTIONARY, _CHILDREN, _METADATA = 0, 2, 3, 4, 5, 6  # Members of Field.
_KEY = 0  # A member of KeyValue.
_BIT_WIDTH = 0  # A member of Int.
_INTEGER, _FIXED_SIZE_BINARY = 2, 15  # Values of `_TYPE_ID`.
_EXTENSION_KEY, _IGNORED_KEY = b"ARROW:extension:name", b"ARROW:extension:none"


class EditedSchema(NamedTuple):
    data: bytes
    unreadable: dict[str, str]
    """For each column whose type was replaced, a description of what it holds."""


class _Table(NamedTuple):
    """A table of a FlatBuffer."""

    data: bytes
    start: int

    def number(self, at: int, form: str = "<i") -> int:
        return int(struct.unpack_from(form, self.data, at)[0])

    def position(self, member: int) -> int:
        """Where the member's value is, or 0 if the table has no value for it."""
        # A vtable is 16-bit numbers: its own size, the table's size, then each member's offset.
        vtable = self.start - self.number(self.start)
        entry = 4 + 2 * member
        if entry >= self.number(vtable, "<H"):
            return 0
        offset = self.number(vtable + entry, "<H")
        return self.start + offset if offset else 0

    def follow(self, at: int) -> "_Table":
        return _Table(self.data, at + self.number(at, "<I"))

    def table(self, member: int) -> "_Table":
        return self.follow(self.position(member))

    def tables(self, member: int) -> list["_Table"]:
        if not self.position(member):
            return []
        # A vector is 32-bit numbers: its length, then each item's offset.
        vector = self.table(member).start
        return [self.follow(vector + 4 + 4 * index) for index in range(self.number(vector))]

    def span(self, member: int) -> slice:
        """Where a string's bytes are. They follow its 32-bit length."""
        start = self.table(member).start
        return slice(start + 4, start + 4 + self.number(start))


def edited_schemas(data: bytes, schema_member: int) -> Iterator[EditedSchema]:
    """Yield edited copies to try, the least changed first. Yields nothing if `data` is damaged."""
    edited, unreadable = bytearray(data), {}
    try:
        for column in _Table(data, 0).follow(0).table(schema_member).tables(_FIELDS):
            for field in _with_descendants(column):
                _hide_dictionary_extension(field, edited)
                if bits := _retype_wide_integer(field, edited):
                    unreadable[data[column.span(_NAME)].decode()] = f"{bits}-bit integers"
    except (struct.error, ValueError, IndexError, RecursionError):
        return
    yield EditedSchema(bytes(edited), unreadable)
    yield EditedSchema(bytes(edited).replace(_EXTENSION_KEY, _IGNORED_KEY), unreadable)


def _with_descendants(field: _Table) -> Iterator[_Table]:
    yield field
    for child in field.tables(_CHILDREN):
        yield from _with_descendants(child)


def _hide_dictionary_extension(field: _Table, edited: bytearray) -> None:
    """Rename the metadata key of a dictionary's extension type, so that pyarrow ignores it.

    pandas writes such a type for a `pd.cut` column, and then fails on it when reading.
    """
    if not field.position(_DICTIONARY):
        return
    for pair in field.tables(_METADATA):
        if field.data[pair.span(_KEY)] == _EXTENSION_KEY:
            edited[pair.span(_KEY)] = _IGNORED_KEY


def _retype_wide_integer(field: _Table, edited: bytearray) -> int:
    """Retype an integer of 128 or 256 bits, such as Polars' Int128, as fixed-size binary.

    The two types have the same buffers. Returns the number of bits, or 0 for any other field.
    """
    if field.data[field.position(_TYPE_ID)] != _INTEGER:
        return 0
    width_at = field.table(_TYPE).position(_BIT_WIDTH)
    if (bits := field.number(width_at)) not in (128, 256):
        return 0
    edited[field.position(_TYPE_ID)] = _FIXED_SIZE_BINARY
    struct.pack_into("<i", edited, width_at, bits // 8)
    return bits
