"""Hash categories as CatBoost does, and find the keys of their combinations.

CatBoost uses the first version of CityHash64, which later versions do not reproduce.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit, uint64
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit

from .columns import CHUNK_ROWS, SCRATCH_BYTES, read_doubles
from .vectors import SOURCE_DIGEST, pointer

_K0, _K1 = np.uint64(0xC3A5C85C97CB3127), np.uint64(0xB492B66FBE98F273)
_K2, _K3 = np.uint64(0x9AE16A3B2F90404F), np.uint64(0xC949D7C7509E6557)
_PAIR_FACTOR = np.uint64(0x9DDFEA08EB382D69)

HASH, ABOVE, ABOVE_OR_MISSING, EQUAL = range(4)
# A key is the sum of its parts, each times its `weight`.
PART = np.dtype([("column", "i8"), ("kind", "i8"), ("value", "f8"), ("weight", "u8")])
# A key's first slot is `key >> shift`. `absent` is the number of a key that is in no slot.
PROJECTION = np.dtype([("end_part", "i8"), ("first_slot", "i8"), ("shift", "u8"), ("absent", "i8")])


class KeyTables(NamedTuple):
    """A hash table for each projection, with linear probing. Each ends in an empty slot."""

    parts: NDArray[Any]
    projections: NDArray[Any]
    keys: NDArray[np.uint64]
    numbers: NDArray[np.int32]
    """Each slot's key's number, which for an empty slot is the projection's `absent`."""


@njit(inline="always")
def _word(address: int) -> Any:
    return pointer(address, np.uint64)[0]


@njit(inline="always")
def _rotated(word: Any, bits: int) -> Any:
    return word >> uint64(bits) | word << uint64(64 - bits)


@njit(inline="always")
def _folded(word: Any) -> Any:
    return word ^ word >> uint64(47)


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
        x = _rotated(x + y + v[0] + _word(block + 16), 37) * _K1 ^ w[1]
        y = _rotated(y + v[1] + _word(block + 48), 42) * _K1 ^ v[0]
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
    return _folded(first * _K2 ^ (size + uint64(text[length - 1]) * uint64(4)) * _K3) * _K2


@njit(inline="always")
def _add_part(part: Any, values: Any, keys: Any, rows: int) -> None:
    weight, limit, zero = part.weight, part.value, uint64(0)
    if part.kind == HASH:
        for r in range(rows):
            x = values[r]
            keys[r] += weight * uint64(np.int64(np.int32(x if x == x else 0.0)))
    elif part.kind == ABOVE:
        for r in range(rows):
            keys[r] += weight if values[r] > limit else zero
    elif part.kind == ABOVE_OR_MISSING:
        for r in range(rows):
            keys[r] += zero if values[r] <= limit else weight
    else:
        for r in range(rows):
            keys[r] += weight if values[r] == limit else zero


def _compile(digest: str) -> tuple[Any, Any]:
    @cached_njit(_nrt=False)
    def hash_texts(offsets: Any, data: int, hashes: Any) -> None:
        """For Arrow's strings and bytes. A hash is the low 32 bits, as a signed number."""
        _ = digest  # Makes the digest a part of the cache's key.
        for row in range(len(hashes)):
            length = np.int64(offsets[row + 1] - offsets[row])
            hashes[row] = np.int32(_of_text(data + offsets[row], length))

    @cached_njit()
    def find_keys(columns: Any, tables: KeyTables, found: Any) -> None:
        """Fill `found`, of shape (projections, rows), with the number of each row's key."""
        _ = digest
        scratch, values = np.empty(SCRATCH_BYTES, np.uint8), np.empty((len(columns), CHUNK_ROWS))
        memory, parts = np.empty(CHUNK_ROWS, np.uint64), tables.parts
        for start in range(0, found.shape[1], CHUNK_ROWS):
            rows, part = min(CHUNK_ROWS, found.shape[1] - start), 0
            for number, column in enumerate(columns):
                read_doubles(column, start, rows, np.int64(scratch.ctypes.data), values[number])
            for number, projection in enumerate(tables.projections):
                memory[:] = 0
                keys = pointer(memory.ctypes.data, np.uint64)
                while part < projection.end_part:
                    own = values.ctypes.data + 8 * CHUNK_ROWS * parts[part].column
                    _add_part(parts[part], pointer(own, np.float64), keys, rows)
                    part += 1
                stored = pointer(tables.keys.ctypes.data + 8 * projection.first_slot, np.uint64)
                numbers = pointer(tables.numbers.ctypes.data + 4 * projection.first_slot, np.int32)
                target = pointer(found.ctypes.data + number * found.strides[0], np.int32)
                shift, absent = projection.shift, projection.absent
                for r in range(rows):
                    key = keys[r]
                    slot = np.int64(key >> shift)
                    # Slots hold their keys in ascending order, and an empty one has the largest.
                    slot += stored[slot] < key
                    while stored[slot] < key:
                        slot += 1
                    number_there = numbers[slot]
                    target[start + r] = number_there if stored[slot] == key else absent

    return hash_texts, find_keys


hash_texts, find_keys = _compile(SOURCE_DIGEST)
