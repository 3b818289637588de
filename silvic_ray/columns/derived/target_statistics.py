"""Compute CatBoost's one-hot features and target statistics from hashed categories."""

import numpy as np

from silvic_ray.columns.derived.key_tables import key_tables
from silvic_ray.columns.derived.tables import Tabled, TabledColumns
from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.kernels.cpu import hashes
from silvic_ray.model.target_statistics import TargetStatistics


class StatisticsDeriver:
    """Computes the one-hot features and the statistics, and appends them to the inputs.

    For each row and projection, it finds the position of the row's key among the projection's keys.
    Each statistic uses that position as an index into its table of values.
    """

    def __init__(self, derivation: TargetStatistics) -> None:
        projections, statistics = derivation.projections, derivation.statistics
        self._read = sorted({part.input for projection in projections for part in projection.parts})
        self._tables = key_tables(projections, self._read)
        self._hashed = sorted({part.input for part in derivation.one_hots})
        # `numbers`, in `__call__`, has a row for each projection, then one for each hashed input.
        row_of = {index: row for row, index in enumerate(self._hashed, len(projections))}
        one_hots = [
            Tabled(row_of[part.input], np.array([0.0, 1.0]), chosen=int(part.value))
            for part in derivation.one_hots
        ]
        self._columns = TabledColumns(
            one_hots + [Tabled(number, values.astype(np.float64)) for number, values in statistics]
        )

    def __call__(self, inputs: InPlaceValues) -> InPlaceValues:
        count, rows = len(self._tables.projections), inputs.row_count
        numbers = np.empty((count + len(self._hashed), rows), np.int32)
        hashes.find_keys(inputs.columns[self._read], self._tables, numbers[:count])
        with np.errstate(invalid="ignore"):  # Only bad rows have a NaN hash, so any cast will do.
            for target, index in zip(numbers[count:], self._hashed):
                target[:] = inputs[index]
        columns = np.concatenate([inputs.columns, self._columns.of(numbers)])
        return InPlaceValues(columns, rows, (self, inputs, numbers))
