"""The bins in which sampled rows are counted.

They depend on the model alone, so the counts of different shards can be added.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.columns.binding import Binding
from silvic_ray.jit import cached_njit
from silvic_ray.model.forest import Feature, Forest

_NUMERIC_BINS = 16
_CATEGORY_BINS = 64
_BINS_AFTER_EDGES = 3
# Bin edges for inputs that have no thresholds of their own: one set for hashed categories, and one
# for numbers that reach the trees only through derived features.
_HASH_EDGES = np.linspace(-(2.0**31), 2.0**31, _NUMERIC_BINS + 1)[1:-1]
_POWERS_OF_TWO = np.concatenate([-(2.0 ** np.arange(20, -9, -2)), [0], 2.0 ** np.arange(-8, 41)])
# A score's bin is its float32 sign, exponent and first 8 mantissa bits. So a bin's width is at most
# 0.4% of the score's magnitude.
SCORE_SHIFT = 15
SCORE_BINS = 1 << (32 - SCORE_SHIFT)


def score_bin_bounds(bins: Sequence[float]) -> NDArray[np.float64]:
    """Shape (bins, 2): each bin's least and greatest score.

    `bins` holds, for each bin, the end that is nearer to 0.
    """
    near = np.array(bins, np.float32)
    far = (near.view(np.uint32) | ((1 << SCORE_SHIFT) - 1)).view(np.float32)
    return np.sort(np.stack([near, far], axis=1).astype(np.float64))


@dataclass(frozen=True)
class Bins:
    """The bins of every used feature, end to end. Feature `f` has those from `starts[f]` on.

    With edges 2 and 5, a feature's bins are: up to 2, up to 5, above 5, missing, and unseen.
    """

    binding: Binding
    edges: list[NDArray[np.float64]]
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, forest: Forest, binding: Binding) -> "Bins":
        edges = [_edges_of(index, forest, binding) for index in binding.used]
        bin_counts = [len(feature_edges) + _BINS_AFTER_EDGES for feature_edges in edges]
        return cls(binding, edges, np.cumsum([0, *bin_counts]))

    @cached_property
    def features(self) -> list[Feature]:
        return [self.binding.features[index] for index in self.binding.used]

    @cached_property
    def categorical(self) -> list[int]:
        """Positions in `features`."""
        return [at for at, one in enumerate(self.features) if one.categorical or one.levels]

    @cached_property
    def known_codes(self) -> dict[int, NDArray[np.float64]]:
        """The codes seen in training, by position in `features`, for features with no levels."""
        return {
            at: np.array(feature.known_codes, float)
            for at in self.categorical
            if (feature := self.features[at]).known_codes and not feature.levels
        }

    @cached_property
    def _all_edges(self) -> NDArray[np.float64]:
        """Every feature's edges end to end, padded so that they share indexes with the counts."""
        padded = (np.pad(edges, (0, _BINS_AFTER_EDGES)) for edges in self.edges)
        return np.concatenate([np.zeros(0), *padded])

    def count(self, rows: NDArray[np.float64], counts: NDArray[np.float64]) -> NDArray[np.int64]:
        """Count values into `counts`. `rows[i]` holds the values of feature `i`, sorted.

        An unseen category is minus infinity, and a missing value is NaN. Gives, for each feature,
        the start and end index of the values that are neither.
        """
        bounds, can_be_unseen = np.empty((len(rows), 2), np.int64), np.zeros(len(rows), np.bool_)
        can_be_unseen[self.categorical] = True
        _count(rows, self._all_edges, self.starts, can_be_unseen, counts, bounds)
        return bounds


def _edges_of(index: int, forest: Forest, binding: Binding) -> NDArray[np.float64]:
    feature = binding.features[index]
    codes = range(len(feature.levels)) if feature.levels else feature.known_codes
    if codes is None and feature.categorical and not feature.takes:
        # The model lists no categories, so take as many as the feature's longest set can hold.
        sets = forest.category_set[(forest.feature == index) & (forest.category_set >= 0)]
        codes = range(32 * np.diff(forest.set_starts)[sets].max(initial=0))
    if codes is not None:
        return _spread(np.array(codes, np.float64)[:-1], _CATEGORY_BINS)
    if feature.categorical:
        return _HASH_EDGES
    thresholds = forest.input_thresholds[index]
    if binding.is_derived and not len(thresholds):
        return _POWERS_OF_TWO
    return _spread(thresholds, _NUMERIC_BINS)


@cached_njit()
def _count(
    rows: Any, edges: Any, starts: Any, can_be_unseen: Any, counts: Any, bounds: Any
) -> None:
    for feature in range(len(rows)):
        values, last_bin = rows[feature], starts[feature + 1] - _BINS_AFTER_EDGES
        first = end = 0
        for value in values:
            first += can_be_unseen[feature] and value == -np.inf
            end += not np.isnan(value)
        at = first
        for number in range(starts[feature], last_bin):
            before = at
            while at < end and values[at] <= edges[number]:
                at += 1
            counts[number] += at - before
        counts[last_bin] += end - at
        counts[last_bin + 1] += len(values) - end
        counts[last_bin + 2] += first
        bounds[feature, 0], bounds[feature, 1] = first, end


def _spread(cuts: NDArray[np.float64], bins: int) -> NDArray[np.float64]:
    """Keep every n-th cut, to make at most `bins` bins.

    Trainers put thresholds at quantiles, so these bins hold about equal numbers of rows.
    """
    return cuts if len(cuts) < bins else cuts[np.arange(1, bins) * len(cuts) // bins]
