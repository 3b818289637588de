"""Make columns whose values are looked up in small tables, using an integer for each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.columns.in_place import Column
from silvic_ray.kernels.cpu.columns import CHOICE, COLUMN, INDEX


class Tabled(NamedTuple):
    source: int
    """Which row of `numbers` (see `TabledColumns.of`) holds this column's integers."""
    table: NDArray[np.float64]
    chosen: int | None = None
    """If set, a row whose number equals `chosen` gets `table[1]`, and others get `table[0]`."""


class TabledColumns:
    def __init__(self, columns: Sequence[Tabled]) -> None:
        self._tables = [np.ascontiguousarray(column.table, np.float64) for column in columns]
        self._sources = np.array([column.source for column in columns], np.int64)
        self._columns = np.array(list(map(_described, columns, self._tables)), COLUMN)

    def of(self, numbers: NDArray[np.int32]) -> NDArray[Any]:
        """An array of COLUMN that reads `numbers`, which has shape (sources, rows).

        `numbers` and `self` must outlive the result.
        """
        columns = self._columns.copy()
        columns["address"] = numbers.ctypes.data + numbers.strides[0] * self._sources
        return columns


def _described(column: Tabled, table: NDArray[np.float64]) -> Column:
    with np.errstate(over="ignore"):
        size = 4 if np.array_equal(table.astype(np.float32), table, equal_nan=True) else 8
    if column.chosen is None:
        storage, last_index = INDEX, len(table) - 1
    else:
        storage, last_index = CHOICE, column.chosen
    return Column(
        storage, address=0, stride=4, size=size, table=table.ctypes.data, last_index=last_index
    )
