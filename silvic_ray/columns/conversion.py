"""Decide how an Arrow column becomes floats, exactly as the training library would make them."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow, decimals_as_floats
from silvic_ray.columns import buffers
from silvic_ray.columns.in_place import Column, InPlaceValues
from silvic_ray.columns.kinds import kind_of
from silvic_ray.columns.levels import LevelIndex
from silvic_ray.floats import cast
from silvic_ray.kernels.cpu.columns import BITS, FLOAT32, FLOAT64, INDEX, INT32, INT64, INT128
from silvic_ray.model.forest import InputRules

# float64 holds powers of ten up to 10**22 exactly, and every integer of up to 15 digits.
_MOST_EXACT_POWER_OF_TEN = 22
_MOST_EXACT_DIGITS = 15
# Maps Arrow's type id to `Column.storage`, the bytes per cell, and whether float32 holds every
# value of the type.
_READ_IN_PLACE = {
    pa.float32().id: (FLOAT32, 4, True),
    pa.float64().id: (FLOAT64, 8, False),
    pa.int32().id: (INT32, 4, False),
    pa.int64().id: (INT64, 8, False),
    pa.bool_().id: (BITS, 0, True),
}
# Maps a decimal's width in bytes to its storage.
_DECIMALS_IN_PLACE = {8: INT64, 16: INT128}
_NAN = np.full(1, np.nan, np.float32)
ALL_MISSING = Column(FLOAT32, _NAN.ctypes.data, 0)


class _Table(NamedTuple):
    """A dictionary's entries as feature values. `size` is 4 if they are float32, otherwise 8."""

    entries: pa.Array
    levels: LevelIndex | None
    values: NDArray[np.float64]
    size: int


def _memory_key(array: pa.Array) -> tuple[object, ...]:
    """Equal for arrays that view the same memory in the same way."""
    addresses = [buffer.address if buffer else 0 for buffer in array.buffers()]
    return array.type, array.offset, len(array), addresses


class Converter:
    """Makes the `Column` records that the kernels read, and keeps their memory alive."""

    def __init__(self, rules: InputRules) -> None:
        self._rules = rules
        self._is_narrow = rules.precision == "float32"
        self._missing = missing_value(rules)
        self._owners: list[object] = []
        self._latest_table: _Table | None = None

    def values(self, columns: list[Column], rows: int) -> InPlaceValues:
        return InPlaceValues.of_columns(columns, rows, self._owners)

    def describe(self, chunks: list[pa.Array], levels: LevelIndex | None) -> Column:
        if len(chunks) == 1:
            return self._array(chunks[0], levels)
        # Copy the chunks into one array. A temporary converter reads them, so that `self` keeps
        # only the copy alive.
        reader = Converter(self._rules)
        return self._floats(np.concatenate([reader._copy(chunk, levels) for chunk in chunks]))

    def keep_alive(self, other: "Converter") -> None:
        if other is not self:
            self._owners.append(other)

    def exactly(self, floats: NDArray[Any]) -> Column:
        """Describe these floats as they are, without applying the library's rules."""
        return self._floats(floats)

    def _copy(self, array: pa.Array, levels: LevelIndex | None) -> NDArray[Any]:
        floats: NDArray[Any] = self.values([self._array(array, levels)], len(array))[0]
        self._owners.clear()
        return floats

    def _array(self, array: pa.Array, levels: LevelIndex | None) -> Column:
        data_type = array.type
        if array.null_count == len(array):
            return ALL_MISSING
        if levels is None and (stored := _READ_IN_PLACE.get(data_type.id)):
            storage, stride, fits_float32 = stored
            return self._in_place(array, storage, stride, fits_float32, missing=self._missing)
        if pa.types.is_dictionary(data_type):
            return self._dictionary(array, levels)
        if levels is not None and kind_of(data_type) == "text":
            return self._floats(levels.of_texts(array), array)
        if pa.types.is_decimal(data_type):
            return self._decimals(array, levels)
        numbers = buffers.numbers(array)
        floats = apply_rules(numbers, self._rules) if levels is None else levels.of_numbers(numbers)
        return self._floats(floats, array)

    def _in_place(
        self, array: pa.Array, storage: int, stride: int, fits_float32: bool, **fields: Any
    ) -> Column:
        self._owners.append(array)
        validity, cells = array.buffers()
        bitmap = validity.address if array.null_count else 0
        size = 4 if fits_float32 or self._is_narrow else 8
        return Column(storage, cells.address, stride, array.offset, bitmap, size, **fields)

    def _floats(self, floats: NDArray[Any], nulls_of: pa.Array | None = None) -> Column:
        self._owners += floats, nulls_of
        column = Column.of_floats(floats)
        if nulls_of is None or not nulls_of.null_count:
            return column
        # One row number indexes both the bitmap and the floats. A sliced array starts `offset` rows
        # into its bitmap, so the floats' address is moved back by as many rows.
        skipped, bitmap = nulls_of.offset, nulls_of.buffers()[0].address
        address = column.address - skipped * column.stride
        return column._replace(address=address, first_row=skipped, validity=bitmap)

    def _dictionary(self, array: pa.DictionaryArray, levels: LevelIndex | None) -> Column:
        entries, indexes = array.dictionary, array.indices
        if not len(entries):
            return ALL_MISSING
        # The chunks of a column often share one dictionary.
        table = self._latest_table
        if (
            table is None
            or table.levels is not levels
            or _memory_key(table.entries) != _memory_key(entries)
        ):
            floats = Converter(self._rules)._copy(entries, levels)
            table = _Table(entries, levels, floats.astype(np.float64), floats.itemsize)
        self._latest_table = table
        self._owners.append(table)
        if indexes.type.bit_width != 32:
            indexes = indexes.cast(pa.int32())
        look_up = {"table": table.values.ctypes.data, "last_index": len(entries) - 1}
        column = self._in_place(indexes, INDEX, stride=4, fits_float32=True, **look_up)
        return column._replace(size=table.size)

    def _decimals(self, array: pa.Array, levels: LevelIndex | None) -> Column:
        if levels and levels.has_huge_integers:
            for integer_type in (pa.int64(), pa.uint64()):
                with suppress(pa.ArrowInvalid):
                    return self._array(array.cast(integer_type), levels)
        # A decimal is an integer divided by a power of ten. If float64 holds both exactly, dividing
        # them gives the correctly rounded value.
        data_type = array.type
        if 0 <= data_type.scale <= _MOST_EXACT_POWER_OF_TEN:
            width, divisor = data_type.byte_width, 10.0**data_type.scale
            is_short = data_type.precision <= _MOST_EXACT_DIGITS
            if levels is None and is_short and (storage := _DECIMALS_IN_PLACE.get(width)):
                options = {"divisor": divisor, "missing": self._missing}
                return self._in_place(array, storage, width, fits_float32=False, **options)
            if (unscaled := buffers.unscaled(array)) is not None:
                quotients = buffers.nulls_as_nan(array, unscaled / divisor)
                return self._array(as_arrow(quotients), levels)
        return self._array(decimals_as_floats(array), levels)


def missing_value(rules: InputRules) -> float:
    """The number that stands for a missing value, as the library rounds it. NaN if none does."""
    if rules.missing_value is None:
        return np.nan
    return float(np.array(rules.missing_value, rules.precision))


def apply_rules(numbers: Any, rules: InputRules) -> Any:
    """Convert a NumPy or CuPy array to floats, with NaN for the library's missing value.

    They become float32 if the library compares in float32, or if float32 holds their type exactly.
    Otherwise they become float64. Either way they are rounded at most once.
    """
    narrow = rules.precision == "float32" or np.can_cast(numbers.dtype, np.float32)
    dtype = np.float32 if narrow else np.float64
    if numbers.dtype != dtype:
        numbers = cast(numbers, dtype)
    if rules.missing_value is not None:
        numbers = np.where(cast(numbers, np.float64) == missing_value(rules), np.nan, numbers)
    return numbers
