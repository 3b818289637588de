"""Feature values that stay in their columns' own memory, and become floats as they are read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from silvic_ray.kernels.cpu.columns import (
    COLUMN,
    FLOAT32,
    FLOAT64,
    copy_columns,
    find_special,
    gather_rows,
)


class Column(NamedTuple):
    """Where a column is, and how to read it. For the fields, see `kernels.cpu.columns.COLUMN`."""

    storage: int
    address: int
    stride: int
    first_row: int = 0
    validity: int = 0
    size: int = 4
    divisor: float = 1.0
    missing: float = np.nan
    table: int = 0
    last_index: int = 0
    changes: int = 0

    @classmethod
    def of_floats(cls, floats: NDArray[Any]) -> Self:
        size = floats.itemsize
        storage = FLOAT32 if size == 4 else FLOAT64
        return cls(storage, floats.ctypes.data, floats.strides[0], size=size)


class InPlaceValues:
    """Stands for a matrix of (features, rows): `values[feature]` and `values[:, rows]` work."""

    ndim = 2

    def __init__(self, columns: NDArray[Any], row_count: int, owners: object) -> None:
        """`owners` keeps alive the memory that `columns` point to."""
        self.columns, self.row_count = columns, row_count
        self._owners = owners
        self.shape = len(columns), row_count

    @classmethod
    def of_columns(cls, columns: Sequence[Column], row_count: int, owners: object) -> Self:
        return cls(np.array(columns, COLUMN), row_count, owners)

    @classmethod
    def of(cls, values: Any) -> "InPlaceValues":
        """From a matrix of floats, or from an array of floats for each feature."""
        if isinstance(values, InPlaceValues):
            return values
        if not isinstance(values, np.ndarray):
            return cls.of_columns(list(map(Column.of_floats, values)), len(values[0]), values)
        columns = np.array([Column.of_floats(values[0])], COLUMN).repeat(len(values))
        columns["address"] += np.arange(len(values)) * values.strides[0]
        return cls(columns, values.shape[1], values)

    def __len__(self) -> int:
        return len(self.columns)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self[feature] for feature in range(len(self)))

    def __getitem__(self, key: int | tuple[slice, slice | NDArray[np.int64]]) -> Any:
        if not isinstance(key, tuple):
            floats = np.empty(self.row_count, f"f{self.columns['size'][key]}")
            self.copy([key], 0, len(floats), np.array([floats.ctypes.data]))
            return floats
        features, rows = key
        if not isinstance(rows, slice):
            return self.gather(features, rows)
        start, stop, _ = rows.indices(self.row_count)
        columns = self.columns[features].copy()
        columns["first_row"] += start
        return InPlaceValues(columns, stop - start, self._owners)

    def gather(self, features: Any, rows: NDArray[np.int64]) -> NDArray[Any]:
        """A matrix of these features and rows. It is float32 if all their values are."""
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.row_count:
            raise IndexError(f"rows {rows.min()} to {rows.max()} are not all in the batch")
        columns = self.columns[features]
        matrix = np.empty((len(columns), len(rows)))
        gather_rows(columns, rows, matrix)
        return matrix if (columns["size"] == 8).any() else matrix.astype(np.float32)

    def copy(self, features: Any, start: int, count: int, targets: NDArray[np.int64]) -> None:
        """Write `count` rows of each of these features to its address in `targets`."""
        copy_columns(self.columns[features], start, count, targets)

    def find_special(self, features: Any, wants_missing: bool = True) -> NDArray[np.int64]:
        """Flags for each of these features: HAS_INFINITE and, with `wants_missing`, HAS_MISSING."""
        found = np.empty(len(features), np.int64)
        find_special(self.columns[features], self.row_count, wants_missing, found)
        return found
