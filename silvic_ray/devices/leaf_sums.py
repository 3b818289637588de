"""Add scores up on the host, from the leaves that a device finds."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.devices.base import Starts, Values
from silvic_ray.kernels.cpu.total import add_leaves, add_linear_leaves
from silvic_ray.kernels.cpu.vectors import TILE_ROWS
from silvic_ray.model.forest import ZERO_BAND, Forest
from silvic_ray.model.precision import Float64Sum, float64_sum

_LEAVES_AT_ONCE = 1 << 23
_MOST_ROWS_AT_ONCE = 4 * TILE_ROWS


class LeafSums:
    """Safe to share between threads."""

    def __init__(self, forest: Forest, find_leaves: Callable[[Values], NDArray[np.int32]]) -> None:
        self._forest, self._find_leaves = forest, find_leaves

    @cached_property
    def _terms(self) -> Float64Sum:
        return float64_sum(self._forest)

    def raw_scores(self, values: Values, starts: Starts = None) -> NDArray[np.float32]:
        forest = self._forest
        starts = forest.base if starts is None else starts
        return np.asarray(self._sums(values, starts, forest.leaf_values))

    def float64_scores(self, values: Values) -> NDArray[np.float64]:
        terms = self._terms
        sums: NDArray[np.float64] = self._sums(values, terms.start, terms.leaf_values)
        with np.errstate(all="ignore"):
            return sums * terms.scale + terms.shift

    def _sums(self, values: Values, starts: NDArray[Any], leaf_values: NDArray[Any]) -> Any:
        forest, columns = self._forest, InPlaceValues.of(values)
        sums = np.empty((columns.row_count, forest.output_count), leaf_values.dtype)
        sums[:] = starts
        width = forest.tree_count + (len(columns) if forest.linear else 0)
        size = min(max(_LEAVES_AT_ONCE // width, 1), _MOST_ROWS_AT_ONCE)
        size -= size % TILE_ROWS if size > TILE_ROWS else 0
        for start in range(0, len(sums), size):
            some, target = columns[:, start : start + size], sums[start : start + size]
            trees = self._find_leaves(some), forest.leaf_starts, forest.tree_output, leaf_values
            if forest.linear:
                rows = some.gather(slice(None), np.arange(len(target))).T.astype(np.float64, "C")
                rows[np.abs(rows) <= ZERO_BAND] = 0
                add_linear_leaves(*trees, tuple(forest.linear), rows, target)
            else:
                add_leaves(*trees, target)
        return sums
