"""Build the lists of operations that the kernels apply to a column as they read it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.kernels.cpu.changes import CHANGE, END


class Operation(NamedTuple):
    """`kernels.cpu.changes` describes the kinds."""

    kind: int
    value: float = 0.0


class Changed(NamedTuple):
    source: int
    operations: Sequence[Operation]
    size: int
    """4 if the values are rounded to float32, otherwise 8."""


class ChangedColumns:
    """Makes columns that read other columns through some operations. Nothing is copied."""

    def __init__(self, columns: Sequence[Changed]) -> None:
        # The columns' lists are stored end to end, each closed by END. An empty one gets address 0.
        operations = [op for column in columns for op in (*column.operations, Operation(END))]
        self._stored = np.array(operations, CHANGE)
        counts = np.array([len(column.operations) + 1 for column in columns], np.int64)
        starts = np.cumsum(counts) - counts
        addresses = self._stored.ctypes.data + CHANGE.itemsize * starts
        self._addresses = np.where(counts > 1, addresses, 0)
        self._sources = np.array([column.source for column in columns], np.int64)
        self._sizes = np.array([column.size for column in columns], np.int64)

    def of(self, values: InPlaceValues) -> NDArray[Any]:
        """An array of COLUMN, which is valid while `values` and this object are alive."""
        columns = values.columns[self._sources]
        columns["changes"] = self._addresses
        # A float32 column with no operations stays float32.
        unchanged_sizes = np.minimum(columns["size"], self._sizes)
        columns["size"] = np.where(self._addresses, self._sizes, unchanged_sizes)
        return columns
