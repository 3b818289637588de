"""Find each value's code: 0 if missing, otherwise 1 + the number of a channel's cuts below it.

There are three searches, which give the same codes:

- By buckets. The *map*, a function that never decreases, gives the value's bucket, and a table
  gives the bucket's first cut. The value is then compared with four cuts. If a bucket has more than
  four, a binary search narrows them to four first. The map rounds its input to float32. That can
  slow the search but cannot change a code, because cuts and values go through the same map.
- In registers. If the processor can hold all of a channel's cuts in registers, a binary search
  runs there. Its cuts are stored as a *heap*: a search tree in breadth-first order.
- By counting. With a few cuts, it is fastest to compare each value with all of them.

A float32 value is compared with cuts that were rounded down to float32, which gives the same code.

For a column of indexes into a small table, only the table's entries are searched. Each row then
looks up its entry's code.

The input is a `COLUMN` for each feature. The output is a uint8 array of shape (planes, rows). A
channel's first plane holds its codes' low bytes.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit

from .columns import (
    CHOICE,
    CHUNK_ROWS,
    FLOAT64,
    INDEX,
    SCRATCH_BYTES,
    least_size,
    look_up,
    read_chunk,
    spread_bits,
)
from .permutes import PERMUTES, SEARCH_ROWS, search_doubles, search_singles
from .vectors import count_four_below, float_bits, pointer

_ROW_MAJOR_ROWS = 128
_MOST_BYTES_COUNTED = 160

CHANNEL = np.dtype(
    [
        ("feature", np.int64),
        ("zero_band", np.float64),  # Values up to this magnitude are missing; -1 for none.
        ("first_plane", np.int64),
        ("plane_count", np.int64),
        ("first_cut", np.int64),  # Index of an unused entry. The cuts follow it, and then +inf.
        ("cut_count", np.int64),
        ("first_bucket", np.int64),
        ("half", np.int32),  # Half the number of buckets. Bucket 0 is for missing values.
        ("shift", np.int32),  # This and the next two are parameters of `_bucket`.
        ("center", np.float32),
        ("knee", np.float32),
        ("window", np.int64),  # Cuts to search: a power of two, at least 4, that covers any bucket.
        ("first_heap", np.int64),
        ("heap_depth", np.int64),  # 0 if the codes need over one byte; there is then no heap.
    ],
    align=True,
)


class SearchTables(NamedTuple):
    """A codebook in the form that `encode` reads."""

    channels: NDArray[Any]
    single_cuts: NDArray[np.float32]
    double_cuts: NDArray[np.float64]
    """The cuts of all channels: `single_cuts` for float32 values, and this for float64."""
    buckets: NDArray[np.int32]
    """The lowest code in each bucket."""
    single_heaps: NDArray[np.float32]
    double_heaps: NDArray[np.float64]


@njit(inline="always")
def _bucket(value: float, center: Any, knee: Any, shift: Any, half: Any) -> Any:
    """The value's bucket. The map is linear within `knee` of `center`, and logarithmic beyond."""
    offset = np.float32(value) - center
    steps = np.int32(np.int32(float_bits(abs(offset) + knee) - float_bits(knee)) >> shift)
    steps = min(steps, np.int32(half - 1))
    bucket = np.int32(half - steps) if offset < 0 else np.int32(half + steps)
    return bucket if offset == offset else np.int32(0)


@njit(inline="always")
def _count(channel: Any, cuts: Any, counts: Any) -> int:
    """Count the cuts in each bucket, and return the largest count."""
    counts[:] = 0
    fullest = 0
    for cut in cuts:
        bucket = _bucket(cut, channel.center, channel.knee, channel.shift, channel.half)
        counts[bucket] += 1
        fullest = max(fullest, counts[bucket])
    return fullest


@njit(inline="always")
def _set_map(channel: Any, center: float, reach: float, knee_share: float) -> None:
    """Set the channel's map so that its buckets cover `reach` on both sides of `center`."""
    channel.center, channel.knee = center, max(reach * knee_share, 1e-30)
    span = float_bits(np.float32(reach) + channel.knee) - float_bits(channel.knee)
    channel.shift = 0
    while span >> channel.shift >= channel.half:
        channel.shift += 1


@njit
def _count_cuts(cuts: Any, cut_count: int, values: Any, found: Any, rows: int) -> None:
    for r in range(rows):
        found[r] = values[r] == values[r]  # 0 for NaN, and otherwise 1.
    for first in range(1, cut_count + 1, 4):
        a, b, c, d = cuts[first], cuts[first + 1], cuts[first + 2], cuts[first + 3]
        for r in range(rows):
            value = values[r]
            found[r] += (a < value) + (b < value) + (c < value) + (d < value)


@njit
def _search(
    channel: Any,
    all_cuts: Any,
    buckets: Any,
    values: Any,
    scratch: int,
    rows: int,
    target: int,
    plane_stride: int,
) -> None:
    """Write the codes of `values` to the planes at `target`, searching by counting or by buckets.

    `values` points to floats of the type of `all_cuts`.
    """
    size, found = all_cuts.itemsize, pointer(scratch + SCRATCH_BYTES, np.int32)
    first_cut = np.int64(all_cuts.ctypes.data) + size * channel.first_cut
    cuts, zero_band = pointer(first_cut, all_cuts.dtype.type), channel.zero_band
    if zero_band >= 0:
        source, values = values, pointer(scratch, all_cuts.dtype.type)
        for r in range(rows):
            values[r] = np.nan if abs(source[r]) <= zero_band else source[r]
    if channel.cut_count * size <= _MOST_BYTES_COUNTED:
        _count_cuts(cuts, channel.cut_count, values, found, rows)
    else:
        center, knee, half = channel.center, channel.knee, channel.half
        shift = np.int32(channel.shift & 31)
        table = pointer(buckets.ctypes.data + 4 * channel.first_bucket, np.int32)
        for r in range(rows):
            found[r] = _bucket(values[r], center, knee, shift, half)
        if channel.window == 4 and channel.plane_count == 1:
            plane = pointer(target, np.uint8)
            for r in range(rows):
                code = table[found[r]]
                plane[r] = code + count_four_below(first_cut + size * code, values[r])
            return
        for r in range(rows):
            found[r] = table[found[r]]
        step = channel.window // 2
        while step >= 4:
            for r in range(rows):
                found[r] += step * (cuts[found[r] + step - 1] < values[r])
            step //= 2
        for r in range(rows):
            found[r] += count_four_below(first_cut + size * found[r], values[r])
    for byte in range(channel.plane_count):
        plane = pointer(target + byte * plane_stride, np.uint8)
        for r in range(rows):
            plane[r] = found[r] >> (8 * byte)


@njit
def _search_table(
    column: Any, channel: Any, tables: SearchTables, scratch: int, count: int, codes: int
) -> None:
    # Write the one-byte code of each of the `count` entries of the column's table to `codes`.
    for done in range(0, count, CHUNK_ROWS):
        rows, entries = min(CHUNK_ROWS, count - done), pointer(column.table + 8 * done, np.float64)
        values = pointer(scratch, np.float64)
        for r in range(rows):
            values[r] = np.float32(entries[r]) if column.size == 4 else entries[r]
        cuts = tables.double_cuts
        _search(channel, cuts, tables.buckets, values, scratch, rows, codes + done, 0)


@njit
def _encode_indexes(
    column: Any, codes: int, start: int, count: int, scratch: int, target: int
) -> None:
    first = column.first_row + start
    table, plane = pointer(codes, np.uint8), pointer(target, np.uint8)
    if column.storage == CHOICE:
        choices, chosen = pointer(column.address + 4 * first, np.int32), np.int32(column.last_index)
        otherwise, if_chosen = table[0], table[1]
        for r in range(count):
            plane[r] = if_chosen if choices[r] == chosen else otherwise
    else:
        look_up(column, first, count, table, plane)
    # If the column has nulls, give them the missing code, 0.
    for done in range(0, count if column.validity else 0, CHUNK_ROWS):
        rows, plane = min(CHUNK_ROWS, count - done), pointer(target + done, np.uint8)
        is_valid = spread_bits(column.validity, first + done, rows, scratch)
        for r in range(rows):
            plane[r] *= is_valid[r]


@cached_njit()
def index_cuts(channels: Any, all_cuts: Any, buckets: Any) -> None:
    """Choose for each channel the map that spreads its cuts best, and fill in its table."""
    for channel in channels:
        cuts = all_cuts[channel.first_cut + 1 : channel.first_cut + 1 + channel.cut_count]
        table = buckets[channel.first_bucket : channel.first_bucket + 2 * channel.half]
        low, high = 1e30, -1e30  # The range of the cuts, without huge or infinite ones.
        for cut in cuts:
            if abs(cut) < 1e30:
                low, high = min(low, cut), max(high, cut)
        low, high = (low, high) if low <= high else (0.0, 0.0)
        median = min(max(cuts[len(cuts) // 2], low), high) if len(cuts) else 0.0
        # `best` describes the best map so far: the number of cuts in its fullest bucket, and its
        # center, reach and knee share. Four is good enough, as four cuts are compared at once.
        best = (len(cuts) + 1, 0.0, 0.0, 0.0)
        for center in (median, low, high):
            reach = max(high - center, center - low)
            for knee_share in (1.0, 1 / 16, 1 / 512, 1 / 65536):
                if best[0] > 4:
                    _set_map(channel, center, reach, knee_share)
                    fullest = _count(channel, cuts, table)
                    if fullest < best[0]:
                        best = (fullest, center, reach, knee_share)
        _set_map(channel, best[1], best[2], best[3])
        _count(channel, cuts, table)
        channel.window = 4
        while channel.window < best[0]:
            channel.window *= 2
        # Replace each bucket's count by its lowest code.
        code = 1
        for bucket in range(1, len(table)):
            code, table[bucket] = code + table[bucket], code


@cached_njit()
def encode(columns: Any, start: int, count: int, tables: SearchTables, planes: Any) -> None:
    """Write the codes of rows `start:start + count` to `planes[:, :count]`."""
    buckets, stride = tables.buckets, planes.strides[0]
    memory = np.empty(SCRATCH_BYTES + 4 * CHUNK_ROWS + count, np.uint8)
    scratch = np.int64(memory.ctypes.data)
    table_codes = scratch + SCRATCH_BYTES + 4 * CHUNK_ROWS
    # Read a row-major matrix a few rows at a time, so that they stay cached for all channels.
    rows_at_once = max(count, 1)
    for column in columns:
        if column.storage <= FLOAT64 and abs(column.stride) > 8:
            rows_at_once = _ROW_MAJOR_ROWS
    for first_row in range(0, count, rows_at_once):
        end = min(first_row + rows_at_once, count)
        for channel in tables.channels:
            column, band = columns[channel.feature], channel.zero_band
            depth, heap = channel.heap_depth, channel.first_heap
            first_plane = np.int64(planes.ctypes.data) + channel.first_plane * stride
            entries = 2 if column.storage == CHOICE else column.last_index + 1
            is_indexed = column.storage >= INDEX and not column.changes
            if is_indexed and channel.plane_count == 1 and 2 * entries <= end - first_row:
                _search_table(column, channel, tables, scratch, entries, table_codes)
                rows, target = end - first_row, first_plane + first_row
                _encode_indexes(column, table_codes, start + first_row, rows, scratch, target)
                continue
            for done in range(first_row, end, CHUNK_ROWS):
                rows, target = min(CHUNK_ROWS, end - done), first_plane + done
                size = least_size(column, start + done, rows)
                source = read_chunk(column, start + done, rows, size, scratch)
                in_registers = PERMUTES and depth > 0 and rows % SEARCH_ROWS == 0
                if in_registers and size == 4:
                    heaps = tables.single_heaps.ctypes.data
                    search_singles(source, rows, heaps + 4 * heap, depth, band, target)
                elif in_registers:
                    heaps = tables.double_heaps.ctypes.data
                    search_doubles(source, rows, heaps + 8 * heap, depth, band, target)
                elif size == 4:
                    single_cuts, singles = tables.single_cuts, pointer(source, np.float32)
                    _search(channel, single_cuts, buckets, singles, scratch, rows, target, stride)
                else:
                    double_cuts, doubles = tables.double_cuts, pointer(source, np.float64)
                    _search(channel, double_cuts, buckets, doubles, scratch, rows, target, stride)
    memory[0] = 0  # Keeps `memory` alive: Numba frees an array after its last use by name.
