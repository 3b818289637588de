"""Hash categories as CatBoost does, and find the keys of their combinations.

A *projection* combines some categories and yes-or-no tests, its *parts*, into a key for each row.
CatBoost uses the first version of CityHash64, which later versions do not reproduce.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit, uint64
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit

from .columns import CHUNK_ROWS, SCRATCH_BYTES, read_doubles
from .vectors import pointer

_K0, _K1 = np.uint64(0xC3A5C85C97CB3127), np.uint64(0xB492B66FBE98F273)
_K2, _K3 = np.uint64(0x9AE16A3B2F90404F), np.uint64(0xC949D7C7509E6557)
_PAIR_FACTOR = np.uint64(0x9DDFEA08EB382D69)

# A NUMBER part reads an earlier projection's result: row `column` of `found` in `find_keys`.
HASH, ABOVE, ABOVE_OR_MISSING, EQUAL, NUMBER = range(5)
PART = np.dtype([("column", "i8"), ("kind", "i8"), ("value", "f8"), ("weight", "u8")])
PROJECTION = np.dtype(
    [("row", "i8"), ("end_part", "i8"), ("first_slot", "i8"), ("shift", "u8"), ("absent", "i8")]
)
# This many rows are looked up in one table before the next, so that the table stays in the cache.
_ROWS_AT_ONCE = 4 * CHUNK_ROWS


class KeyTables(NamedTuple):
    """For each projection, a table that gives a key's number, or `absent` for an unknown key.

    An input row's parts, each times its weight, are added up. In a *hashed* table that sum is the
    key, and the search starts at slot `key >> shift`. Later slots hold larger keys, and an empty
    slot holds the largest uint64. In a *direct* table, whose `shift` is 0, the sum is the slot
    itself.
    """

    parts: NDArray[Any]
    projections: NDArray[Any]
    numbers: NDArray[np.int32]
    """For each slot. The hashed tables come first."""
    keys: NDArray[np.uint64]
    """For each slot of the hashed tables."""


@njit(inline="always")
def _word(address: int) -> Any:
    return pointer(address, np.uint64)[0]


@njit(inline="always")
def _rotated(word: Any, bits: int) -> Any:
    return (word >> uint64(bits)) | (word << uint64(64 - bits))


@njit(inline="always")
def _folded(word: Any) -> Any:
    return word ^ (word >> uint64(47))


@njit
def _of_pair(low: Any, high: Any) -> Any:
    return _folded((high ^ _folded((low ^ high) * _PAIR_FACTOR)) * _PAIR_FACTOR) * _PAIR_FACTOR


@njit
def _of_32_bytes(at: int, first: Any, second: Any) -> Any:
    start, last = first + _word(at), _word(at + 24)
    total = start + _word(at + 8) + _word(at + 16)
    return total + last, _rotated(second + start + last, 21) + _rotated(total, 44) + start


@njit
def _of_half(start: Any, at: int, last: Any) -> Any:
    middle = start + _word(at)
    total = middle + _word(at + 8)
    mixed = _rotated(start + last, 52) + _rotated(total, 31) + _rotated(start, 37)
    return total + last, mixed + _rotated(middle, 7)


@njit
def _of_long_text(at: int, length: int) -> Any:
    end, size = at + length, uint64(length)
    if length <= 32:
        a, b, c = _word(at) * _K1, _word(at + 8), _word(end - 8) * _K2
        low = _rotated(a - b, 43) + _rotated(c, 30) + _word(end - 16) * _K0
        return _of_pair(low, a + _rotated(b ^ _K3, 20) - c + size)
    if length <= 64:
        v = _of_half(_word(at) + (size + _word(end - 16)) * _K0, at + 8, _word(at + 24))
        w = _of_half(_word(at + 16) + _word(end - 32), end - 24, _word(end - 8))
        return _folded(_folded((v[0] + w[1]) * _K2 + (w[0] + v[1]) * _K0) * _K0 + v[1]) * _K2
    y = _word(end - 16) ^ _K1
    v, w = _of_32_bytes(end - 64, size, y), _of_32_bytes(end - 32, size * _K1, _K0)
    z = (_word(end - 56) ^ _K0) + _folded(v[1]) * _K1
    x, y = _rotated(z + _word(at), 39) * _K1, _rotated(y, 33) * _K1
    for block in range(at, end - 64, 64):
        x = (_rotated(x + y + v[0] + _word(block + 16), 37) * _K1) ^ w[1]
        y = (_rotated(y + v[1] + _word(block + 48), 42) * _K1) ^ v[0]
        z = _rotated(z ^ w[0], 33)
        v, w = _of_32_bytes(block, v[1] * _K1, x + w[0]), _of_32_bytes(block + 32, z + w[1], y)
        x, z = z, x
    return _of_pair(_of_pair(v[0], w[0]) + _folded(y) * _K1 + z, _of_pair(v[1], w[1]) + x)


@njit(inline="always")
def _of_text(at: int, length: int) -> Any:
    size, text = uint64(length), pointer(at, np.uint8)
    if length > 16:
        return _of_long_text(at, length)
    if length > 8:
        tail = _word(at + length - 8)
        return _of_pair(_word(at), _rotated(tail + size, length)) ^ tail
    if length >= 4:
        head, tail = pointer(at, np.uint32)[0], pointer(at + length - 4, np.uint32)[0]
        return _of_pair(size + uint64(head) * uint64(8), uint64(tail))
    if length == 0:
        return _K2
    first = uint64(text[0]) + uint64(text[length >> 1]) * uint64(256)
    return _folded((first * _K2) ^ ((size + uint64(text[length - 1]) * uint64(4)) * _K3)) * _K2


@njit
def _add_test(part: Any, values: Any, weight: Any, sums: Any, rows: int) -> None:
    limit, zero = part.value, weight ^ weight
    if part.kind == ABOVE:
        for r in range(rows):
            sums[r] += weight if values[r] > limit else zero
    elif part.kind == ABOVE_OR_MISSING:
        for r in range(rows):
            sums[r] += zero if values[r] <= limit else weight
    else:
        for r in range(rows):
            sums[r] += weight if values[r] == limit else zero


@njit
def _find_hashed(
    tables: KeyTables, projection: Any, parts: Any, values: Any, scratch: int, found: Any
) -> None:
    keys, rows = pointer(scratch, np.uint64), len(found)
    for r in range(rows):
        keys[r] = 0
    for part in parts:
        column, weight = pointer(values[part.column].ctypes.data, np.float64), part.weight
        if part.kind == HASH:
            for r in range(rows):
                x = column[r]
                keys[r] += weight * uint64(np.int64(np.int32(x if x == x else 0.0)))
        else:
            _add_test(part, column, weight, keys, rows)
    stored = pointer(tables.keys.ctypes.data + 8 * projection.first_slot, np.uint64)
    numbers = pointer(tables.numbers.ctypes.data + 4 * projection.first_slot, np.int32)
    shift, absent = projection.shift, np.int32(projection.absent)
    for r in range(rows):
        key = keys[r]
        slot = np.int64(key >> shift)
        while stored[slot] < key:
            slot += 1
        number = numbers[slot]
        found[r] = number if stored[slot] == key else absent


@njit
def _find_direct(
    tables: KeyTables, projection: Any, parts: Any, values: Any, scratch: int, found: Any, rows: int
) -> None:
    slots = pointer(scratch, np.uint32)
    for r in range(rows):
        slots[r] = 0
    for part in parts:
        weight = np.uint32(part.weight)
        if part.kind == NUMBER:
            earlier = pointer(found[part.column].ctypes.data, np.uint32)
            for r in range(rows):
                slots[r] += weight * earlier[r]
        else:
            _add_test(
                part, pointer(values[part.column].ctypes.data, np.float64), weight, slots, rows
            )
    numbers = pointer(tables.numbers.ctypes.data + 4 * projection.first_slot, np.int32)
    target = pointer(found[projection.row].ctypes.data, np.int32)
    for r in range(rows):
        target[r] = numbers[slots[r]]


@cached_njit(_nrt=False)
def hash_texts(offsets: Any, data: int, hashes: Any) -> None:
    """Write the hash of each of Arrow's strings or bytes to `hashes`, an array of uint64."""
    for row in range(len(hashes)):
        length = np.int64(offsets[row + 1] - offsets[row])
        hashes[row] = _of_text(data + offsets[row], length)


@cached_njit()
def find_keys(columns: Any, tables: KeyTables, found: Any) -> None:
    """Fill `found`, of shape (projections, rows), with the number of each row's key."""
    memory = np.empty(max(SCRATCH_BYTES, 8 * _ROWS_AT_ONCE), np.uint8)
    values = np.empty((len(columns), _ROWS_AT_ONCE))
    for start in range(0, found.shape[1], _ROWS_AT_ONCE):
        rows, scratch = min(_ROWS_AT_ONCE, found.shape[1] - start), np.int64(memory.ctypes.data)
        for number, column in enumerate(columns):
            for done in range(0, rows, CHUNK_ROWS):
                count = min(CHUNK_ROWS, rows - done)
                read_doubles(column, start + done, count, scratch, values[number, done:])
        first_part = 0
        for projection in tables.projections:
            parts = tables.parts[first_part : projection.end_part]
            if projection.shift:
                target = found[projection.row, start : start + rows]
                _find_hashed(tables, projection, parts, values, scratch, target)
            else:
                _find_direct(tables, projection, parts, values, scratch, found[:, start:], rows)
            first_part = projection.end_part
