"""Decode the Universal Binary JSON that XGBoost writes, with typed arrays as NumPy views.

The libraries for this format build a Python object per number, which is many times slower.
"""

import struct
from typing import Any

import numpy as np

# Each value starts with a one-byte marker that gives its type.
_STRUCT_CODES = {"i": "b", "U": "B", "I": "h", "l": "i", "L": "q", "d": "f", "D": "d"}
_NUMBERS = {ord(marker): struct.Struct(f">{code}") for marker, code in _STRUCT_CODES.items()}
_CONSTANTS = {ord("Z"): None, ord("T"): True, ord("F"): False}
_STRING, _ARRAY, _ARRAY_END, _OBJECT, _OBJECT_END, _TYPE, _COUNT = b"S[]{}$#"


def decode(data: bytes) -> Any:
    """Raises ValueError unless `data` is exactly one complete document."""
    cursor = _Cursor(data)
    try:
        value = cursor.value()
    except (LookupError, struct.error):
        raise ValueError("the data ends early or has an unknown marker") from None
    if data[cursor.position :].strip():
        raise ValueError(f"extra data at byte {cursor.position}")
    return value


class _Cursor:
    """Each method decodes one item at `position`, and moves `position` past it."""

    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def value(self) -> Any:
        marker = self.data[self.position]
        if marker in _NUMBERS:
            return self._number()
        self.position += 1
        if marker == _ARRAY:
            return self._array()
        if marker == _STRING:
            return self._text()
        if marker == _OBJECT:
            return self._object()
        return _CONSTANTS[marker]

    def _number(self) -> Any:
        start = self.position
        number_type = _NUMBERS[self.data[start]]
        self.position = start + 1 + number_type.size
        return number_type.unpack_from(self.data, start + 1)[0]

    def _length(self) -> int:
        length = self._number()
        if not (isinstance(length, int) and 0 <= length <= len(self.data) - self.position):
            raise ValueError(f"a length of {length} at byte {self.position} does not fit the data")
        return length

    def _text(self) -> str:
        length = self._length()
        self.position += length
        return self.data[self.position - length : self.position].decode()

    def _object(self) -> dict[str, Any]:
        members = {}
        while self.data[self.position] != _OBJECT_END:
            key = self._text()
            members[key] = self.value()
        self.position += 1
        return members

    def _array(self) -> Any:
        """An array states its items' type and count, or only the count, or has an end marker."""
        data, start = self.data, self.position
        if data[start] == _TYPE and data[start + 2] == _COUNT:
            self.position += 3
            number_type, length = _NUMBERS[data[start + 1]], self._length()
            numbers = np.frombuffer(data, number_type.format, length, self.position)
            self.position += numbers.nbytes
            return numbers
        if data[start] == _COUNT:
            self.position += 1
            return [self.value() for _ in range(self._length())]
        items = []
        while data[self.position] != _ARRAY_END:
            items.append(self.value())
        self.position += 1
        return items
