"""The bins in which sampled rows are counted. They depend on the model alone, so counts add up."""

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
# Bin edges for inputs that have no thresholds of their own: one set for hashed categories, and one
# for numbers that reach the trees only through derived features.
_HASH_EDGES = np.linspace(-(2.0**31), 2.0**31, _NUMERIC_BINS + 1)[1:-1]
_POWERS_OF_TWO = np.concatenate([-(2.0 ** np.arange(20, -9, -2)), [0], 2.0 ** np.arange(-8, 41)])
# A score's bin is its float32 sign, exponent and first 8 mantissa bits. So a bin's width is at most
# 0.4% of the score's magnitude.
SCORE_SHIFT = 15
SCORE_BINS = 1 << 32 - SCORE_SHIFT


def score_bin_bounds(bins: Sequence[float]) -> NDArray[np.float64]:
    """Shape (bins, 2): the least and the greatest score of the bins that start at these values."""
    near = np.array(bins, np.float32)
    far = (near.view(np.uint32) | (1 << SCORE_SHIFT) - 1).view(np.float32)
    return np.sort(np.stack([near, far], axis=1).astype(np.float64))


@dataclass(frozen=True)
class Bins:
    """For each used feature, a bin per `(edges[i - 1], edges[i]]`, then missing, then unseen."""

    binding: Binding
    edges: list[NDArray[np.float64]]
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, forest: Forest, binding: Binding) -> "Bins":
        edges = []
        for index in binding.used:
            feature = binding.features[index]
            codes = range(len(feature.levels)) if feature.levels else feature.known_codes
            if codes is None and feature.categorical and not feature.takes:
                sets = forest.category_set[(forest.feature == index) & (forest.category_set >= 0)]
                codes = range(32 * np.diff(forest.set_starts)[sets].max(initial=0))
            if codes is not None:
                edges.append(_spread(np.array(codes, np.float64)[:-1], _CATEGORY_BINS))
            elif feature.categorical:
                edges.append(_HASH_EDGES)
            elif len(cuts := forest.input_thresholds[index]) or not binding.is_derived:
                edges.append(_spread(cuts, _NUMERIC_BINS))
            else:
                edges.append(_POWERS_OF_TWO)
        return cls(binding, edges, np.cumsum([0, *(len(some) + 3 for some in edges)]))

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
        own = ((at, self.features[at]) for at in self.categorical)
        return {
            at: np.array(f.known_codes, float) for at, f in own if f.known_codes and not f.levels
        }

    @cached_property
    def _all_edges(self) -> NDArray[np.float64]:
        """Every feature's edges end to end, padded so that they share indexes with the counts."""
        return np.concatenate([np.zeros(0), *(np.append(own, [0, 0, 0]) for own in self.edges)])

    def count(self, rows: NDArray[np.float64], counts: NDArray[np.float64]) -> NDArray[np.int64]:
        """Count values into `counts`. `rows[i]` holds the values of feature `i`, sorted.

        An unseen category is minus infinity, and a missing value is NaN. Gives, for each feature,
        the start and end index of the values that are neither.
        """
        bounds, can_be_unseen = np.empty((len(rows), 2), np.int64), np.zeros(len(rows), np.bool_)
        can_be_unseen[self.categorical] = True
        _count(rows, self._all_edges, self.starts, can_be_unseen, counts, bounds)
        return bounds


@cached_njit()
def _count(
    rows: Any, edges: Any, starts: Any, can_be_unseen: Any, counts: Any, bounds: Any
) -> None:
    for feature in range(len(rows)):
        values, last_bin = rows[feature], starts[feature + 1] - 3
        first = end = 0
        for value in values:
            first += can_be_unseen[feature] and value == -np.inf
            end += value == value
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
