"""Look values up among a feature's category levels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import text_offsets
from silvic_ray.floats import cast
from silvic_ray.kernels.cpu.texts import (
    SLOT,
    TextTable,
    fill_table,
    find_by_offsets,
    find_by_views,
)
from silvic_ray.model.forest import Level, starts_of

_VIEWS = (pa.string_view().id, pa.binary_view().id)
_VIEW_BYTES = 16
# A hash table of up to about this many slots is left mostly empty. This avoids collisions, which
# cause mispredicted branches. It costs little, as unread slots stay out of the processor's cache.
_MOST_SPARSE_SLOTS = 1 << 13


class LevelIndex:
    """Gives each value's position among the levels, or NaN. Safe to share between threads."""

    def __init__(self, levels: Sequence[Level]) -> None:
        # float32 holds every position up to 2**24 exactly.
        self._dtype = np.float32 if len(levels) <= 1 << 24 else np.float64
        self._texts = {v.encode(): i for i, v in enumerate(levels) if isinstance(v, str)}
        # `v == v` leaves NaN out.
        self._numbers = [(v, i) for i, v in enumerate(levels) if not isinstance(v, str) and v == v]
        self.has_huge_integers = any(isinstance(v, int) and abs(v) > 2**53 for v in levels)
        """Whether a level is too large to be exact in float64, as hashed ids often are."""
        self._sorted: dict[Any, tuple[NDArray[Any], NDArray[Any]]] = {}

    @cached_property
    def _table(self) -> TextTable:
        # A null row usually holds the empty text. That text always has a slot, so that the look-up
        # takes the same branch as for a known level.
        positions = {b"": np.nan} | self._texts
        size = max(min(16 * len(positions), _MOST_SPARSE_SLOTS), 2 * len(positions))
        slots = np.zeros(1 << size.bit_length(), SLOT)
        slots["length"], slots["position"] = -1, np.nan
        # The kernels read 8 bytes at a time, so the last text is padded.
        texts = bytearray().join([*positions, bytes(8)])
        table = TextTable(slots, np.frombuffer(texts, np.uint8))
        starts = starts_of([len(text) for text in positions])
        fill_table(table, starts, np.array(list(positions.values()), np.float64))
        return table

    def of_texts(self, column: pa.Array) -> NDArray[Any]:
        """Each string's or byte string's position among the levels, or NaN. A null may get either.

        Texts are compared as bytes, so invalid UTF-8 is an unseen category and not an error.
        """
        if pa.types.is_fixed_size_binary(column.type):
            column = column.cast(pa.large_binary())
        found = np.empty(len(column), self._dtype)
        _validity, cells, *texts = column.buffers()
        spans = np.array([(t.address, t.size) if t else (0, 0) for t in texts], np.int64)
        if column.type.id in _VIEWS:
            views = cells.address + _VIEW_BYTES * column.offset
            find_by_views(self._table, views, spans.reshape(-1, 2), found)
        else:
            offsets = text_offsets(column)
            find_by_offsets(self._table, offsets, spans[0, 0], np.zeros(8, np.uint8), found)
        return found

    def of_numbers(self, numbers: Any) -> Any:
        """Each number's position among the levels, or NaN. Takes a NumPy or CuPy array."""
        if numbers.dtype == np.float32:
            numbers = cast(numbers, np.float64)
        keys, positions = self._keys(numbers.dtype)
        if not len(keys):
            return np.full_like(numbers, np.nan, self._dtype)
        keys, positions = np.asarray(keys, like=numbers), np.asarray(positions, like=numbers)
        at = np.minimum(np.searchsorted(keys, numbers), len(keys) - 1)
        return np.where(keys[at] == numbers, positions[at], np.nan)

    def _keys(self, dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The levels that a column of this type could hold, in order, and their positions."""
        if dtype not in self._sorted:
            known = sorted(self._numbers)
            key_type = np.dtype(np.float64)
            if dtype.kind in "iu":
                # Large integers, such as hashed ids, would collide in float64.
                key_type, span = dtype, np.iinfo(dtype)
                known = [(int(v), i) for v, i in known if span.min <= v <= span.max and v == int(v)]
            keys = np.array([value for value, _ in known], key_type)
            positions = np.array([position for _, position in known], self._dtype)
            self._sorted[dtype] = keys, positions
        return self._sorted[dtype]
