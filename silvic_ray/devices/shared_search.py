"""Search a column once, for all the forests that read it.

Each value is rounded up to the next cut that any of the forests has for its column. Every split
sends the rounded value the same way as the original. The rounded value is stored as an index into a
small table. A forest's encoder can encode such an index with one look-up, whereas a plain number
would need a search.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.columns.in_place import Column, InPlaceValues
from silvic_ray.devices.codebook import Channel, Codebook, build_codebook
from silvic_ray.devices.encoder import Encoder
from silvic_ray.kernels.cpu.columns import COLUMN, INDEX
from silvic_ray.model.forest import ZERO_BAND, Forest

# With fewer forests or cuts, the look-ups save less than the shared search costs.
_FEWEST_FORESTS, _FEWEST_CUTS = 3, 8
# A column with more cuts than this is not shared. Its table has about one entry per cut, and every
# few thousand rows each forest's encoder must convert the whole table into that forest's codes.
# For a large table, that would cost more than the look-ups save.
_MOST_CUTS = 2000
_ZERO_BAND_CUTS = np.array([np.nextafter(-ZERO_BAND, -np.inf), ZERO_BAND])


class _Reader(NamedTuple):
    forest: int
    feature: int


class _SharedColumn(NamedTuple):
    readers: list[_Reader]
    table: NDArray[np.float64]
    """The value that stands for each code: NaN, then the cuts, then infinity."""


class SharedSearch:
    """Safe to share between threads."""

    def __init__(self, forests: Sequence[Forest], keys: Sequence[Mapping[int, Hashable]]) -> None:
        """`keys[i]` maps forest `i`'s features to keys. Equal keys mean equal feature values."""
        self._columns = _shared_columns(forests, keys) if len(forests) >= _FEWEST_FORESTS else []
        channels = [Channel(n, False, c.table[1:-1], None) for n, c in enumerate(self._columns)]
        no_splits = np.zeros(0, np.int32)
        codebook = Codebook(tuple(channels), no_splits, no_splits)
        self._plane_starts = codebook.plane_starts
        self._encoder = Encoder(codebook) if channels else None

    def rounded(self, values: Sequence[InPlaceValues]) -> Sequence[InPlaceValues]:
        """Takes each forest's values for the same rows, and replaces the shared columns."""
        if not self._encoder:
            return values
        rows = values[0].row_count
        first_readers = (shared.readers[0] for shared in self._columns)
        sources = np.array([values[r.forest].columns[r.feature] for r in first_readers], COLUMN)
        planes = np.empty((self._encoder.plane_count, rows), np.uint8)
        self._encoder.encode(InPlaceValues(sources, rows, values), 0, rows, planes)
        all_codes = np.empty((len(self._columns), rows), np.uint16)
        replaced = [forest_values.columns.copy() for forest_values in values]
        planes_by_column = np.split(planes, self._plane_starts[1:-1])
        for shared, codes, code_bytes in zip(self._columns, all_codes, planes_by_column):
            high_bytes = code_bytes[1] if len(code_bytes) > 1 else 0
            np.left_shift(high_bytes, 8, out=codes, dtype=np.uint16)
            codes |= code_bytes[0]
            look_up = {"table": shared.table.ctypes.data, "last_index": len(shared.table) - 1}
            column = Column(INDEX, codes.ctypes.data, codes.itemsize, size=8, **look_up)
            for forest, feature in shared.readers:
                replaced[forest][feature] = column
        # The columns hold only addresses, so the owners of that memory must be kept alive.
        owners = self, values, all_codes
        return [InPlaceValues(columns, rows, owners) for columns in replaced]


def _shared_columns(
    forests: Sequence[Forest], keys: Sequence[Mapping[int, Hashable]]
) -> list[_SharedColumn]:
    readers: dict[Hashable, set[_Reader]] = defaultdict(set)
    cuts: dict[Hashable, list[NDArray[np.float64]]] = defaultdict(list)
    for number, (forest, feature_keys) in enumerate(zip(forests, keys)):
        # A linear leaf computes with the value itself, so its forest cannot take rounded values.
        if forest.linear or not feature_keys:
            continue
        for channel in build_codebook(forest).channels:
            if (key := feature_keys.get(channel.feature)) is not None:
                readers[key].add(_Reader(number, channel.feature))
                cuts[key].append(channel.cuts)
                if channel.zero_is_missing:
                    cuts[key].append(_ZERO_BAND_CUTS)
    columns = []
    for key, key_readers in readers.items():
        all_cuts = np.unique(np.concatenate(cuts[key]))
        if len(key_readers) >= _FEWEST_FORESTS and _FEWEST_CUTS <= len(all_cuts) <= _MOST_CUTS:
            table = np.concatenate([[np.nan], all_cuts, [np.inf]])
            columns.append(_SharedColumn(sorted(key_readers), table))
    return columns
