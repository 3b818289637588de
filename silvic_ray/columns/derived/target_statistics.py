"""Compute CatBoost's one-hot features and target statistics from hashed categories."""

from typing import Any

import numpy as np

from silvic_ray.columns.derived.tables import Tabled, TabledColumns
from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.kernels.cpu import hashes
from silvic_ray.model.target_statistics import KEY_FACTOR, Projection, TargetStatistics

_KINDS = {
    "hash": hashes.HASH,
    "above": hashes.ABOVE,
    "above_or_missing": hashes.ABOVE_OR_MISSING,
    "equal": hashes.EQUAL,
}
# Empty slots spare mispredicted branches, and take no room in the cache.
_MOST_SPARSE_SLOTS = 1 << 10


class StatisticsDeriver:
    """A statistic is a column of its projection's key numbers, which index its table of values."""

    def __init__(self, derivation: TargetStatistics) -> None:
        projections, statistics = derivation.projections, derivation.statistics
        self._read = sorted({part.input for one in projections for part in one.parts})
        self._tables = _key_tables(projections, self._read)
        self._hashed = sorted({part.input for part in derivation.one_hots})
        one_hots = [
            Tabled(len(projections) + self._hashed.index(p.input), np.arange(2.0), int(p.value))
            for p in derivation.one_hots
        ]
        self._columns = TabledColumns(
            one_hots + [Tabled(number, values.astype(np.float64)) for number, values in statistics]
        )

    def __call__(self, inputs: InPlaceValues) -> InPlaceValues:
        count, rows = len(self._tables.projections), inputs.row_count
        numbers = np.empty((count + len(self._hashed), rows), np.int32)
        hashes.find_keys(inputs.columns[self._read], self._tables, numbers[:count])
        with np.errstate(invalid="ignore"):  # A missing hash is in a bad row.
            for target, index in zip(numbers[count:], self._hashed):
                target[:] = inputs[index]
        columns = np.concatenate([inputs.columns, self._columns.of(numbers)])
        return InPlaceValues(columns, rows, (self, inputs, numbers))


def _key_tables(projections: tuple[Projection, ...], read: list[int]) -> hashes.KeyTables:
    parts: list[tuple[Any, ...]] = []
    places, first_slot = [], 0
    all_keys, all_numbers = [np.zeros(0, np.uint64)], [np.zeros(0, np.int32)]
    for own_parts, keys in projections:
        for place, part in enumerate(own_parts):
            weight = pow(KEY_FACTOR, len(own_parts) - place + 1, 2**64)
            parts.append((read.index(part.input), _KINDS[part.kind], part.value, weight))
        bits = max(min(16 * len(keys), _MOST_SPARSE_SLOTS), 2 * len(keys), 1).bit_length()
        # Each key takes its first slot, or else the one after the key before it.
        order = np.arange(len(keys))
        slots = np.maximum.accumulate((keys >> 64 - bits).astype(np.int64) - order) + order
        size = max(1 << bits, int(slots.max(initial=0)) + 1) + 1
        all_keys.append(np.full(size, 2**64 - 1, np.uint64))
        all_numbers.append(np.full(size, len(keys), np.int32))
        all_keys[-1][slots], all_numbers[-1][slots] = keys, order
        places.append((len(parts), first_slot, 64 - bits, len(keys)))
        first_slot += size
    return hashes.KeyTables(
        np.array(parts, hashes.PART),
        np.array(places, hashes.PROJECTION),
        np.concatenate(all_keys),
        np.concatenate(all_numbers),
    )
