"""Copy a small table of floats into one matrix, which is faster than converting each column."""

import sys
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.columns.binding import Binding
from silvic_ray.columns.frames import is_a
from silvic_ray.model.forest import Forest

# With more rows than this, the copy costs more than converting the columns one by one.
_MOST_ROWS = 2048


def can_stack(forest: Forest) -> bool:
    """Whether a table of floats can be scored as a matrix with the same result.

    The model must have no categories or derived features, and must accept missing and infinite
    values.
    """
    categorical = any(f.categorical or f.levels is not None for f in forest.features)
    refuses = forest.rules.refuses_missing or forest.rules.refuses_infinite
    return not (categorical or forest.unpaired_levels or forest.derived_from or refuses)


class Stacker:
    def __init__(self, names: Binding) -> None:
        self._find = lru_cache(1)(names.find)

    def __call__(self, rows: Any) -> NDArray[Any] | None:
        """The features in model order, or None unless `rows` is a small table of floats."""
        if isinstance(rows, pa.Table):
            stack = self._from_arrow
        elif is_a(rows, "pandas", "DataFrame"):
            stack = self._from_pandas
        elif is_a(rows, "polars", "DataFrame"):
            stack = self._from_polars
        else:
            return None
        return stack(rows) if 0 < len(rows) <= _MOST_ROWS else None

    def _from_arrow(self, rows: pa.Table) -> NDArray[Any] | None:
        table = rows.select(self._find(tuple(rows.column_names)))
        if not {t.id for t in table.schema.types} <= {pa.float32().id, pa.float64().id}:
            return None
        batch = table.combine_chunks().to_batches()[0]
        return np.asarray(batch.to_tensor(null_to_nan=True, row_major=False).to_numpy())

    def _from_pandas(self, rows: Any) -> NDArray[Any] | None:
        if any(name is not None for name in rows.index.names):
            return None  # The index may hold a feature.
        frame = rows.take(self._find(tuple(map(str, rows.columns.tolist()))), axis=1)
        is_floats = set(frame.dtypes.tolist()) <= {np.dtype("f4"), np.dtype("f8")}
        return np.asarray(frame.to_numpy()) if is_floats else None

    def _from_polars(self, rows: Any) -> NDArray[Any] | None:
        names, polars = tuple(rows.columns), sys.modules["polars"]
        frame = rows[[names[position] for position in self._find(names)]]
        is_floats = set(map(type, frame.dtypes)) <= {polars.Float32, polars.Float64}
        return np.asarray(frame.to_numpy()) if is_floats else None
