"""For a few rows of floats, one copy into a matrix beats a visit to each column."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.columns.binding import Binding
from silvic_ray.model.forest import Forest

_MOST_ROWS = 256


def is_a(value: Any, package: str, name: str) -> bool:
    """`isinstance` without importing a package that the caller has not."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def polars_features(frame: Any, find: Callable[[tuple[str, ...]], list[int]]) -> Any:
    """The model's columns, by name, which Polars selects faster than by position."""
    names = tuple(frame.columns)
    return frame[[names[position] for position in find(names)]]


def means_the_same_in_a_matrix(forest: Forest) -> bool:
    """Whether no column holds categories, or may have to be named in a refusal."""
    categorical = any(f.categorical or f.levels is not None for f in forest.features)
    refuses = forest.rules.refuses_missing or forest.rules.refuses_infinite
    return not (categorical or forest.unpaired_levels or refuses)


class Stacker:
    def __init__(self, names: Binding) -> None:
        self._find = lru_cache(1)(names.find)

    def __call__(self, rows: Any) -> NDArray[Any] | None:
        """The features in model order, if `rows` is a small table that holds them as floats."""
        if isinstance(rows, pa.Table) and 0 < len(rows) <= _MOST_ROWS:
            table = rows.select(self._find(tuple(rows.column_names)))
            if {t.id for t in table.schema.types} <= {pa.float32().id, pa.float64().id}:
                batch = table.combine_chunks().to_batches()[0]
                return np.asarray(batch.to_tensor(null_to_nan=True, row_major=False).to_numpy())
        elif is_a(rows, "pandas", "DataFrame") and 0 < len(rows) <= _MOST_ROWS:
            frame = rows.take(self._find(tuple(map(str, rows.columns.tolist()))), axis=1)
            if set(frame.dtypes.tolist()) <= {np.dtype("f4"), np.dtype("f8")}:
                return np.asarray(frame.to_numpy())
        elif is_a(rows, "polars", "DataFrame") and 0 < len(rows) <= _MOST_ROWS:
            frame, polars = polars_features(rows, self._find), sys.modules["polars"]
            if set(map(type, frame.dtypes)) <= {polars.Float32, polars.Float64}:
                return np.asarray(frame.to_numpy())
        return None
