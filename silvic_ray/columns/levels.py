"""Look values up among a feature's category levels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.columns import buffers
from silvic_ray.floats import cast
from silvic_ray.model.forest import Level

# Texts are compared as bytes, so that invalid UTF-8 is an unseen category and not an error.
_AS_BYTES = {
    pa.string(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.string_view(): pa.binary_view(),
}


class LevelIndex:
    """Gives each value's position among the levels, or NaN. Safe to share between threads."""

    def __init__(self, levels: Sequence[Level]) -> None:
        self._dtype = np.float32 if len(levels) <= 1 << 24 else np.float64
        self._texts = {v.encode(): i for i, v in enumerate(levels) if isinstance(v, str)}
        self._numbers = [(v, i) for i, v in enumerate(levels) if not isinstance(v, str) and v == v]
        self.has_huge_integers = any(isinstance(v, int) and abs(v) > 2**53 for v in levels)
        """Whether a level is too large to be exact in float64, as hashed ids often are."""
        self._sorted: dict[Any, tuple[NDArray[Any], NDArray[Any]]] = {}
        # Consecutive batches and slices mostly share their dictionary.
        self._latest: tuple[pa.Array, NDArray[Any]] | None = None

    def of_texts(self, column: pa.Array) -> NDArray[Any]:
        """For a column of strings or bytes, or a dictionary of them."""
        if not pa.types.is_dictionary(column.type):
            # Arrow encodes a null in a string view as an empty string.
            return buffers.nulls_as_nan(column, self.of_texts(column.dictionary_encode()))
        entries, latest = column.dictionary, self._latest
        if latest is None or not latest[0].equals(entries):
            texts = entries.view(_AS_BYTES.get(entries.type, entries.type)).to_pylist()
            found = np.array([self._texts.get(text, np.nan) for text in texts], self._dtype)
            latest = self._latest = entries, found
        return buffers.per_row(column, latest[1], np.nan)

    def of_numbers(self, numbers: Any) -> Any:
        """For a NumPy or CuPy array."""
        if numbers.dtype == np.float32:
            numbers = cast(numbers, np.float64)
        keys, places = self._keys(numbers.dtype)
        if not len(keys):
            return np.full_like(numbers, np.nan, self._dtype)
        keys, places = np.asarray(keys, like=numbers), np.asarray(places, like=numbers)
        at = np.minimum(np.searchsorted(keys, numbers), len(keys) - 1)
        return np.where(keys[at] == numbers, places[at], np.nan)

    def _keys(self, dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The levels that a column of this type could hold, in order, and their positions."""
        if dtype not in self._sorted:
            known, key_type = sorted(self._numbers), np.dtype(np.float64)
            if dtype.kind in "iu":
                # Large integers, such as hashed ids, would collide in float64.
                key_type, span = dtype, np.iinfo(dtype)
                known = [(int(v), i) for v, i in known if span.min <= v <= span.max and v == int(v)]
            keys = np.array([value for value, _ in known], key_type)
            self._sorted[dtype] = keys, np.array([place for _, place in known], self._dtype)
        return self._sorted[dtype]
