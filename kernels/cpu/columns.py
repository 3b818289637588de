"""Read columns as floats, from the memory in which NumPy or Arrow holds them.

A caller reads a few hundred rows at a time, so the floats never leave the processor's cache.
"""

from typing import Any

import numpy as np
from numba import njit

from silvic_ray.jit import cached_njit

from .changes import apply_changes
from .vectors import pointer

CHUNK_ROWS = 512
# Scratch memory holds a chunk of float64 values, then the bytes that `spread_bits` writes (one for
# each row, and a few spare), and then a second chunk of values for a column that has `changes`.
_SECOND_CHUNK = 9 * CHUNK_ROWS + 64
SCRATCH_BYTES = _SECOND_CHUNK + 8 * CHUNK_ROWS

# How a column's cells are stored. An index is a position in a table of float64 values, and has 2 or
# 4 bytes. A choice is an int32. A choice that equals `last_index` picks the table's second value,
# and any other picks the first.
FLOAT32, FLOAT64, INT32, INT64, INT128, BITS, INDEX, CHOICE = range(8)
HAS_MISSING, HAS_INFINITE = 1, 2

COLUMN = np.dtype(
    [
        ("storage", np.int64),
        ("address", np.int64),
        ("stride", np.int64),  # In bytes. Only floats may have gaps between their cells.
        ("first_row", np.int64),  # Rows to skip, in the cells and in the bitmap.
        ("validity", np.int64),  # The address of Arrow's bitmap, or 0 if no cell is null.
        ("size", np.int64),  # 4 if the values are rounded to float32, otherwise 8.
        ("divisor", np.float64),  # Integers are divided by it: a decimal's power of ten, or 1.
        ("missing", np.float64),  # A value that becomes NaN, or NaN if there is none.
        ("table", np.int64),
        ("last_index", np.int64),
        ("changes", np.int64),  # The address of an array of CHANGE, to apply in float64, or 0.
    ]
)

# For each byte, a word that has one byte for each of its bits.
_SPREAD = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.uint64)
_MOST_ROWS_SKIPPED = 32


@njit
def spread_bits(bitmap: int, first: int, rows: int, scratch: int) -> Any:
    """Unpack `rows` bits, from bit `first` on, to a byte each. Gives a pointer to the bytes."""
    target = scratch + 8 * CHUNK_ROWS
    source, words = pointer(bitmap + (first >> 3), np.uint8), pointer(target, np.uint64)
    for at in range(((first & 7) + rows + 7) >> 3):
        words[at] = _SPREAD[source[at]]
    return pointer(target + (first & 7), np.uint8)


@njit
def _copy(source: int, stride: int, rows: int, values: Any, dtype: Any, size: int) -> None:
    if stride == size:
        for r in range(rows):
            values[r] = pointer(source, dtype)[r]
    else:
        for r in range(rows):
            values[r] = pointer(source + r * stride, dtype)[0]


@njit
def look_up(column: Any, first: int, rows: int, table: Any, found: Any) -> None:
    """For a column of indexes, write each row's entry of `table` to `found`."""
    # A null row's index may be out of range.
    source, last = column.address + first * column.stride, np.uint32(column.last_index)
    if column.stride == 2:
        for r in range(rows):
            found[r] = table[min(pointer(source, np.uint16)[r], last)]
    else:
        for r in range(rows):
            found[r] = table[min(pointer(source, np.uint32)[r], last)]


@njit(error_model="numpy")
def _convert(column: Any, first: int, rows: int, scratch: int, values: Any) -> None:
    storage, stride, divisor = column.storage, column.stride, column.divisor
    source = column.address + first * stride
    if storage == FLOAT32:
        _copy(source, stride, rows, values, np.float32, 4)
    elif storage == FLOAT64:
        _copy(source, stride, rows, values, np.float64, 8)
    elif storage == INT32:
        _copy(source, 4, rows, values, np.int32, 4)
    elif storage == INT64 and divisor == 1:
        _copy(source, 8, rows, values, np.int64, 8)
    elif storage == INT64:
        for r in range(rows):
            values[r] = pointer(source, np.int64)[r] / divisor
    elif storage == INT128:  # Only the low half of each cell is read.
        for r in range(rows):
            values[r] = pointer(source, np.int64)[2 * r] / divisor
    elif storage == BITS:
        bits = spread_bits(column.address, first, rows, scratch)
        for r in range(rows):
            values[r] = bits[r]
    elif storage == CHOICE:
        table, chosen = pointer(column.table, np.float64), np.int32(column.last_index)
        otherwise, if_chosen = table[0], table[1]
        for r in range(rows):
            values[r] = if_chosen if pointer(source, np.int32)[r] == chosen else otherwise
    else:
        table = pointer(column.table, np.float64)
        look_up(column, first, rows, table, values)
    missing = column.missing
    if not np.isnan(missing):
        for r in range(rows):
            values[r] = np.nan if values[r] == missing else values[r]
    if column.validity:
        is_valid = spread_bits(column.validity, first, rows, scratch)
        for r in range(rows):
            value = values[r]
            values[r] = value if is_valid[r] else np.nan


@njit
def read_chunk(column: Any, start: int, rows: int, size: int, scratch: int) -> int:
    """The address of up to CHUNK_ROWS contiguous floats, of `size` bytes each.

    They are in `scratch`, unless the column holds them already.
    """
    first = column.first_row + start
    if column.changes:
        wide = scratch + (_SECOND_CHUNK if size == 4 else 0)
        _convert(column, first, rows, scratch, pointer(wide, np.float64))
        apply_changes(column.changes, pointer(wide, np.float64), rows)
        if size == 4:
            _copy(wide, 8, rows, pointer(scratch, np.float32), np.float64, 8)
        return scratch
    is_ready = column.storage == (FLOAT32 if size == 4 else FLOAT64) and column.stride == size
    if is_ready and not column.validity and np.isnan(column.missing):
        return int(column.address + first * size)
    if size == 4:
        _convert(column, first, rows, scratch, pointer(scratch, np.float32))
    else:
        _convert(column, first, rows, scratch, pointer(scratch, np.float64))
    return scratch


@njit
def _is_small(cells: Any, rows: int) -> bool:
    # Whether all lie in [-2**24, 2**24). With 2**24 added, any other cell has a bit above bit 24.
    all_bits = 0
    for r in range(rows):
        all_bits |= cells[r] + (1 << 24)
    return 0 <= all_bits < 1 << 25


@njit
def least_size(column: Any, start: int, rows: int) -> int:
    """The column's `size`, or 4 if these rows are integers that float32 holds exactly."""
    source = column.address + (column.first_row + start) * column.stride
    if column.size == 8 and column.divisor == 1 and not column.changes:
        if column.storage == INT32 and _is_small(pointer(source, np.int32), rows):
            return 4
        if column.storage == INT64 and _is_small(pointer(source, np.int64), rows):
            return 4
    return int(column.size)


@njit
def read_doubles(column: Any, start: int, rows: int, scratch: int, values: Any) -> None:
    """As `read_chunk`, into the array `values` of float64."""
    source = read_chunk(column, start, rows, column.size, scratch)
    if column.size == 4:
        _copy(source, 4, rows, values, np.float32, 4)
    else:
        _copy(source, 8, rows, values, np.float64, 8)


@cached_njit()
def copy_columns(columns: Any, start: int, count: int, targets: Any) -> None:
    """Write `count` rows of each column, in its own `size`, to its address in `targets`."""
    scratch = np.empty(SCRATCH_BYTES, np.uint8)
    for number, column in enumerate(columns):
        for done in range(0, count, CHUNK_ROWS):
            rows, size = min(CHUNK_ROWS, count - done), column.size
            source = read_chunk(column, start + done, rows, size, np.int64(scratch.ctypes.data))
            words = pointer(targets[number] + done * size, np.uint32)
            _copy(source, 4, rows * size // 4, words, np.uint32, 4)


@cached_njit()
def gather_rows(columns: Any, rows: Any, result: Any) -> None:
    """Fill `result[column, i]` from row `rows[i]`. Rows that are close are read together."""
    scratch, values = np.empty(SCRATCH_BYTES, np.uint8), np.empty(CHUNK_ROWS)
    for number, column in enumerate(columns):
        first = 0
        while first < len(rows):
            start, end = rows[first], first + 1
            while (
                end < len(rows)
                and 0 < rows[end] - rows[end - 1] <= _MOST_ROWS_SKIPPED
                and rows[end] < start + CHUNK_ROWS
            ):
                end += 1
            count = rows[end - 1] + 1 - start
            read_doubles(column, start, count, np.int64(scratch.ctypes.data), values)
            for at in range(first, end):
                result[number, at] = values[rows[at] - start]
            first = end


@cached_njit()
def find_special(columns: Any, count: int, wants_missing: bool, found: Any) -> None:
    """Fill `found` with each column's flags: HAS_INFINITE for an infinity, HAS_MISSING for a NaN.

    Unless `wants_missing`, HAS_MISSING may be left out.
    """
    scratch, values = np.empty(SCRATCH_BYTES, np.uint8), np.empty(CHUNK_ROWS)
    for number, column in enumerate(columns):
        missing = infinite = 0
        is_integer = INT32 <= column.storage <= BITS and not column.changes
        if is_integer and not wants_missing:
            found[number] = 0
            continue
        for done in range(0, count, CHUNK_ROWS):
            rows = min(CHUNK_ROWS, count - done)
            read_doubles(column, done, rows, np.int64(scratch.ctypes.data), values)
            for r in range(rows):
                missing += values[r] != values[r]
                infinite += abs(values[r]) == np.inf
        found[number] = (HAS_MISSING * (missing > 0)) | (HAS_INFINITE * (infinite > 0))
