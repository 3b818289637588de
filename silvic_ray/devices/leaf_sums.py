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
from silvic_ray.model.forest import ZERO_BAND, Forest, starts_of
from silvic_ray.model.linear import LinearLeaves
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

    @cached_property
    def _padded(self) -> LinearLeaves:
        """The linear leaves, padded so that every leaf of a tree has the same number of terms.

        A padding term is -0 times an extra feature that is always 1, so it changes no sum.
        """
        forest, starts = self._forest, self._forest.leaf_starts
        linear: Any = forest.linear
        counts = np.diff(linear.term_starts)
        most_in_tree = np.maximum.reduceat(counts, starts[:-1])
        term_starts = starts_of(np.repeat(most_in_tree, np.diff(starts)))
        shifts = np.repeat((term_starts - linear.term_starts)[:-1], counts)
        places = np.arange(len(shifts)) + shifts
        features = np.full(term_starts[-1], len(forest.features), np.int32)
        coefficients = np.full(term_starts[-1], -0.0)
        features[places], coefficients[places] = linear.features, linear.coefficients
        return LinearLeaves(linear.constants, term_starts, features, coefficients)

    def raw_scores(self, values: Values, starts: Starts = None) -> NDArray[np.float32]:
        forest = self._forest
        starts = forest.base if starts is None else starts
        return np.asarray(self._sums(values, starts, forest.leaf_values))

    def float64_scores(self, values: Values) -> NDArray[np.float64]:
        terms = self._terms
        return terms.finished(self._sums(values, terms.start, terms.leaf_values))

    def _sums(self, values: Values, starts: NDArray[Any], leaf_values: NDArray[Any]) -> Any:
        forest, columns = self._forest, InPlaceValues.of(values)
        sums = np.empty((columns.row_count, forest.output_count), leaf_values.dtype)
        sums[:] = starts
        rows_at_once = self._rows_at_once(len(columns))
        for start in range(0, len(sums), rows_at_once):
            span = slice(start, start + rows_at_once)
            inputs, target = columns[:, span], sums[span]
            trees = self._find_leaves(inputs), forest.leaf_starts, forest.tree_output, leaf_values
            if forest.linear:
                # The last column stays 1, for the padding terms.
                rows = np.ones((len(target), len(columns) + 1))
                rows[:, :-1] = inputs.gather(slice(None), np.arange(len(target))).T
                rows[np.abs(rows) <= ZERO_BAND] = 0
                add_linear_leaves(*trees, self._padded, rows, target)
            else:
                add_leaves(*trees, target)
        return sums

    def _rows_at_once(self, feature_count: int) -> int:
        """As many rows as the limits allow, rounded down to whole tiles if a tile fits."""
        items_per_row = self._forest.tree_count + (feature_count if self._forest.linear else 0)
        rows = min(max(_LEAVES_AT_ONCE // items_per_row, 1), _MOST_ROWS_AT_ONCE)
        return rows - rows % TILE_ROWS if rows > TILE_ROWS else rows
