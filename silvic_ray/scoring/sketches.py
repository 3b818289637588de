"""Summarise each feature's values as a few weighted points, independent of any model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit

# A sketch keeps all of a feature's distinct values if their count is at most this, or at most the
# number of points that were asked for.
_FEW_VALUES = 32
CATEGORY_POINTS = 256
_SKETCHES_AT_ONCE = 256
_POINTS_BETWEEN_STEPS = 4096


class Points(NamedTuple):
    """Distinct values in ascending order, and how many rows each stands for."""

    values: NDArray[Any]
    weights: NDArray[Any]

    def thinned(self, count: int) -> "Points":
        """At most `count` points, evenly spaced by weight."""
        if len(self.values) <= count:
            return self
        ends = np.cumsum(self.weights, dtype=np.float64)
        places = np.searchsorted(ends, (np.arange(count) + 0.5) * (ends[-1] / count))
        chosen, hits = np.unique(places, return_counts=True)
        return Points(self.values[chosen], hits * (ends[-1] / count))

    def pooled(self, least: float) -> "Points":
        """Pool the points that weigh less than `least`, into pools of about that weight or more.

        Each pool becomes one point, at its weighted mean. If the light points together weigh less
        than `least`, they are dropped.
        """
        is_rare = self.weights < least
        values, weights = self.values[is_rare].astype(np.float64), self.weights[is_rare]
        common = Points(self.values[~is_rare], self.weights[~is_rare])
        if not (count := int(weights.sum() // least)):
            return common
        pools = ((np.cumsum(weights) - weights) // least).astype(np.int64).clip(max=count - 1)
        totals = np.bincount(pools, weights)
        means = np.bincount(pools, weights * values) / totals
        return _merged(common, means.astype(np.float32), totals)


class Sketch(NamedTuple):
    """The points of every feature, end to end."""

    counts: NDArray[np.int32]
    values: NDArray[np.float32]
    weights: NDArray[np.float32]


def sketch_of(
    rows: NDArray[Any], bounds: NDArray[Any], sizes: NDArray[Any], shift: float
) -> Sketch:
    """Feature `i` has the sorted values `rows[i, bounds[i, 0]:bounds[i, 1]]`.

    Its points are taken at `sizes[i]` evenly spaced ranks. The ranks are moved by `shift`, a random
    fraction of their spacing, so that many small sketches add up to the true distribution.
    """
    room = int(np.maximum(sizes, _FEW_VALUES).sum())
    counts, (values, weights) = np.zeros(len(rows), np.int32), np.empty((2, room), np.float32)
    _fill(rows, bounds, sizes, shift, counts, values, weights)
    return Sketch(counts, values[: counts.sum()], weights[: counts.sum()])


@cached_njit()
def _fill(
    rows: Any, bounds: Any, sizes: Any, shift: float, counts: Any, values: Any, weights: Any
) -> None:
    end = 0
    for feature in range(len(rows)):
        sample, first = rows[feature, bounds[feature, 0] : bounds[feature, 1]], end
        distinct = 1
        for i in range(1, len(sample)):
            distinct += sample[i] != sample[i - 1]
        count = len(sample) if distinct <= max(sizes[feature], _FEW_VALUES) else sizes[feature]
        for i in range(count):
            value = np.float32(
                sample[min(int((i + shift) * (len(sample) / count)), len(sample) - 1)]
            )
            if end == first or values[end - 1] != value:
                values[end], weights[end] = value, 0
                end += 1
            weights[end - 1] += len(sample) / count
        counts[feature] = end - first


class PointAdder:
    """Adds sketches up, in memory that does not grow with their number."""

    def __init__(self, features: int) -> None:
        self._points = [Points(np.zeros(0, np.float32), np.zeros(0))] * features
        self._waiting: list[Sketch] = []

    def add(self, sketches: Iterable[Sketch]) -> None:
        self._waiting += sketches
        if len(self._waiting) >= _SKETCHES_AT_ONCE:
            self.total()

    def total(self) -> list[Points]:
        if self._waiting:
            numbers = np.arange(len(self._points), dtype=np.min_scalar_type(len(self._points)))
            owners = np.concatenate([np.repeat(numbers, one.counts) for one in self._waiting])
            order = np.argsort(owners, kind="stable")
            ends = np.cumsum(np.bincount(owners, minlength=len(numbers)))[:-1]
            values = np.split(np.concatenate([one.values for one in self._waiting])[order], ends)
            weights = np.split(np.concatenate([one.weights for one in self._waiting])[order], ends)
            self._points = list(map(_merged, self._points, values, weights))
            self._waiting = []
        return self._points


def _merged(points: Points, values: NDArray[Any], weights: NDArray[Any]) -> Points:
    distinct, places = np.unique(np.append(points.values, values), return_inverse=True)
    totals = np.bincount(places, np.append(points.weights, weights))
    return Points(distinct, totals).thinned(_POINTS_BETWEEN_STEPS)
