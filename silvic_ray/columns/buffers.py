"""Read Arrow arrays as NumPy arrays, straight from their buffers.

pyarrow's own `to_numpy`, `fill_null` and `array` import pandas, which takes longer than loading
a model, and `to_numpy` rounds integers to float64 when there are nulls.
"""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_VALIDITY, _DATA = 0, 1  # Positions among an array's buffers.
# For each of the 256 bytes, its 8 bits, lowest first.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") == 1
_CLEAR_BITS = ~_BITS
# For each float size, `_BITS` as integers of that size: -1 for a clear bit, and 0 for a set one.
# ORing -1 into a float makes it NaN.
_NAN_MASKS = {size: -_CLEAR_BITS.astype(f"i{size}") for size in (2, 4, 8)}


def _expand(column: pa.Array, buffer: int, per_byte: NDArray[Any]) -> NDArray[Any]:
    """Expand a bitmap to one item per row. `per_byte[b]` holds the 8 items for the byte `b`."""
    first_byte, skip = divmod(column.offset, 8)
    stop = skip + len(column)
    bitmap = np.frombuffer(column.buffers()[buffer], np.uint8, (stop + 7) // 8, first_byte)
    return per_byte.take(bitmap, axis=0).ravel()[skip:stop]


@cache
def _dtype(data_type: pa.DataType) -> np.dtype[Any]:
    if pa.types.is_floating(data_type):
        return np.dtype(f"f{data_type.byte_width}")
    letter = "i" if pa.types.is_signed_integer(data_type) else "u"
    return np.dtype(f"{letter}{data_type.byte_width}")


def numbers(column: pa.Array) -> NDArray[Any]:
    """A view of integers or floats, or a copy of booleans. A null row may have any value."""
    if not len(column):
        return np.zeros(0, np.int8)
    if pa.types.is_boolean(column.type):
        return _expand(column, _DATA, _BITS)
    dtype = _dtype(column.type)
    data = memoryview(column.buffers()[_DATA]).toreadonly()
    return np.frombuffer(data, dtype, len(column), column.offset * dtype.itemsize)


def unscaled(column: pa.Array) -> NDArray[Any] | None:
    """The digits of decimals, as integers. None unless float64 holds every one of them exactly."""
    width = column.type.byte_width
    dtype = np.dtype(f"i{min(width, 8)}")
    data = memoryview(column.buffers()[_DATA]).toreadonly()
    words = np.frombuffer(data, dtype, len(column) * width // dtype.itemsize, column.offset * width)
    lowest, *higher = words.reshape(len(column), -1).T
    lowest = np.ascontiguousarray(lowest)
    if int(lowest.min()) < -(2**53) or int(lowest.max()) > 2**53:
        return None
    # A number fits in its lowest word if the higher words only repeat that word's sign.
    return lowest if all(np.array_equal(word, lowest >> 63) for word in higher) else None


def nulls(column: pa.Array) -> NDArray[np.bool_]:
    # A column with no nulls, or only nulls, may have no validity bitmap.
    if column.null_count in (0, len(column)):
        return np.full(len(column), column.null_count > 0)
    return _expand(column, _VALIDITY, _CLEAR_BITS)


def nulls_as_nan(column: pa.Array, values: NDArray[Any]) -> NDArray[Any]:
    """`values` with NaN where `column` is null, in one pass with no branch to mispredict."""
    if not column.null_count:
        return values
    filled = _expand(column, _VALIDITY, _NAN_MASKS[values.itemsize])
    filled |= values.view(filled.dtype)
    return filled.view(values.dtype)


def per_row(column: pa.DictionaryArray, per_entry: NDArray[Any], for_null: Any) -> NDArray[Any]:
    """For each row, the item of `per_entry` at its dictionary index, or `for_null` if null."""
    if not len(per_entry):
        return np.full(len(column), for_null)
    # A null row's index may be out of range.
    rows: NDArray[Any] = per_entry.take(numbers(column.indices), mode="clip")
    if column.null_count:
        np.putmask(rows, nulls(column), for_null)
    return rows
