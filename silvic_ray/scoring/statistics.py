"""Count where sampled rows fall, in bins that depend on the model alone, so that counts add up."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.columns.binding import Binding
from silvic_ray.columns.decoding import take_rows
from silvic_ray.columns.values import Features, unseen_levels
from silvic_ray.model.forest import Forest

_NUMERIC_BINS = 16
_CATEGORY_BINS = 64
_MOST_OUTPUTS = 64
# For inputs that are compared with no thresholds of their own: hashes, and other numbers.
_HASH_EDGES = np.linspace(-(2.0**31), 2.0**31, _NUMERIC_BINS + 1)[1:-1]
_POWERS_OF_TWO = np.concatenate([-(2.0 ** np.arange(20, -9, -2)), [0], 2.0 ** np.arange(-8, 41)])
_MOST_WAITING_VALUES = 1 << 20
_WANTED_ROWS = 16_000
_WANTED_ROWS_IF_WIDE = 4_000
_WANTED_VALUES = 1 << 19
_LEAST_RATE = 1 / 256
# A score's bin is its float32 sign, exponent and first 8 mantissa bits: 0.4% of its size or less.
SCORE_SHIFT = 15
SCORE_BINS = 1 << 32 - SCORE_SHIFT


def score_bin_bounds(bins: Sequence[float]) -> NDArray[np.float64]:
    """Shape (bins, 2): the least and the greatest score of the bins that start at these values."""
    near = np.array(bins, np.float32)
    far = (near.view(np.uint32) | (1 << SCORE_SHIFT) - 1).view(np.float32)
    return np.sort(np.stack([near, far], axis=1).astype(np.float64))


def profile_share(expected_rows: float, features: int = 1) -> float:
    """The share of rows to sample. The cost is by the value, so wide rows are sampled less."""
    rows = min(max(_WANTED_VALUES / max(features, 1), _WANTED_ROWS_IF_WIDE), _WANTED_ROWS)
    return min(max(rows / max(expected_rows, 1), _LEAST_RATE), 1.0)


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


def _spread(cuts: NDArray[np.float64], bins: int) -> NDArray[np.float64]:
    """Trainers put thresholds at quantiles, so evenly spaced ones give bins of like weight."""
    return cuts if len(cuts) < bins else cuts[np.arange(1, bins) * len(cuts) // bins]


@dataclass(frozen=True)
class Profile:
    """Counts are estimates of rows, scaled up from the sample. `summary` is exact."""

    rows_sampled: int
    features: NDArray[Any]
    score_bins: NDArray[Any]
    """`output * SCORE_BINS + bin`, for the bins that are not empty."""
    score_counts: NDArray[Any]
    summary: NDArray[np.float64]
    """Shape (3, outputs): the least, the greatest and the sum of the scores."""

    def encode(self) -> bytes:
        arrays = (self.features, np.diff(self.score_bins, prepend=0), self.score_counts)
        packed = [array.astype(kind).tobytes() for array, kind in zip(arrays, _STORED_AS)]
        return zlib.compress(
            msgspec.msgpack.encode([self.rows_sampled, self.summary.tolist(), *packed]), 1
        )

    @classmethod
    def decode(cls, data: bytes) -> "Profile":
        rows_sampled, summary, *packed = msgspec.msgpack.decode(zlib.decompress(data))
        features, steps, counts = (np.frombuffer(b, kind) for b, kind in zip(packed, _STORED_AS))
        return cls(
            rows_sampled, features, np.cumsum(steps, dtype=np.int64), counts, np.array(summary)
        )


_STORED_AS = ("<f4", "<u4", "<f4")


def add_up(encoded: Iterable[bytes]) -> Profile:
    """The profile of many shards. At least one must have rows."""
    profiles = (profile for profile in map(Profile.decode, encoded) if profile.summary.size)
    first = next(profiles)
    sampled, features, summary = (
        first.rows_sampled,
        first.features.astype(np.float64),
        first.summary,
    )
    counts = np.zeros(summary.shape[1] * SCORE_BINS)
    counts[first.score_bins] = first.score_counts
    for profile in profiles:
        sampled += profile.rows_sampled
        features += profile.features
        counts[profile.score_bins] += profile.score_counts
        summary = _merge(summary, profile.summary)
    return Profile(sampled, features, np.flatnonzero(counts), counts[counts > 0], summary)


def _merge(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.array(
        [np.fmin(first[0], second[0]), np.fmax(first[1], second[1]), first[2] + second[2]]
    )


class Profiler:
    """Gathers one shard's sample batch by batch, and bins it in bulk."""

    def __init__(self, bins: Bins, rate: float, rng: np.random.Generator) -> None:
        self._bins, self._rate, self._rng = bins, rate, rng
        self._counts = np.zeros(bins.starts[-1])
        self._waiting: list[NDArray[Any]] = []
        self._waiting_bins: list[NDArray[np.int64]] = []
        self._score_bins = np.zeros(0, np.int64)
        self._score_counts: NDArray[Any] = np.zeros(0)
        self._summary = np.zeros((3, 0))
        self._rows = self._sampled = 0

    def add(self, features: Features, scores: NDArray[np.float32], good: NDArray[np.int64]) -> None:
        """`good` are the rows that were not rejected."""
        if not len(good):
            return
        binding, count = self._bins.binding, int(np.ceil(self._rate * len(good)))
        # One row at random from each of `count` equal stretches.
        rows = (
            good
            if count == len(good)
            else good[
                ((np.arange(count) + self._rng.random(count)) * (len(good) / count))
                .astype(int)
                .clip(max=len(good) - 1)
            ]
        )
        gathered = features.values.gather(list(binding.used), rows)
        has_nan = np.flatnonzero(np.isnan(gathered).any(axis=1)).tolist()
        if suspects := [at for at in has_nan if binding.features[binding.used[at]].levels]:
            own = [features.columns[binding.used[at]] for at in suspects]
            columns = pa.Table.from_arrays(own, list(map(str, suspects)))
            for at, cells in zip(suspects, take_rows(columns, rows).columns):
                gathered[at, unseen_levels(cells, gathered[at])] = -np.inf
        self._waiting.append(gathered)
        if sum(some.size for some in self._waiting) > _MOST_WAITING_VALUES:
            self._bin_waiting()

        scores = scores[:, :_MOST_OUTPUTS]
        offsets = np.arange(scores.shape[1]) * SCORE_BINS
        bins = (scores[rows].view(np.uint32) >> SCORE_SHIFT) + offsets
        self._waiting_bins.append(bins.ravel())
        if sum(map(len, self._waiting_bins)) > _MOST_WAITING_VALUES:
            self._count_waiting_bins()
        by_output = np.ascontiguousarray((scores if len(good) == len(scores) else scores[good]).T)
        summary = np.array([by_output.min(1), by_output.max(1), by_output.sum(1, dtype=np.float64)])
        self._summary = _merge(self._summary, summary) if self._rows else summary
        self._rows, self._sampled = self._rows + len(good), self._sampled + count

    def _bin_waiting(self) -> None:
        bins = self._bins
        gathered = (
            np.concatenate(self._waiting, axis=1) if len(self._waiting) > 1 else self._waiting[0]
        )
        self._waiting, below = [], np.zeros(len(self._counts), np.int64)
        for index, values, edges, start in zip(
            bins.binding.used, gathered, bins.edges, bins.starts
        ):
            feature = bins.binding.features[index]
            if feature.categorical:
                values = np.trunc(values)
            if feature.levels:
                values = values[values != -np.inf]
                values[values == feature.null_code] = np.nan
            elif feature.known_codes:
                values = values[np.isin(values, feature.known_codes) | np.isnan(values)]
            # Sorting is vectorised, and beats a search per value. NaN sorts last.
            values.sort()
            end = start + len(edges)
            below[start:end] = values.searchsorted(edges, "right")
            below[end : end + 3] = values.searchsorted(np.nan), len(values), gathered.shape[1]
        counts = np.diff(below, prepend=0)
        counts[bins.starts[:-1]] = below[bins.starts[:-1]]
        self._counts += counts

    def _count_waiting_bins(self) -> None:
        new, counts = np.unique(np.concatenate(self._waiting_bins), return_counts=True)
        both = np.concatenate([self._score_bins, new])
        self._score_bins, places = np.unique(both, return_inverse=True)
        self._score_counts = np.bincount(places, np.concatenate([self._score_counts, counts]))
        self._waiting_bins = []

    def finish(self) -> Profile:
        if self._waiting:
            self._bin_waiting()
        if self._waiting_bins:
            self._count_waiting_bins()
        weight = self._rows / max(self._sampled, 1)
        features, scores = self._counts * weight, self._score_counts * weight
        return Profile(self._sampled, features, self._score_bins, scores, self._summary)
