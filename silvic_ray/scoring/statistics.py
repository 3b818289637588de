"""Profile a sample of each shard's rows, in forms that add up over shards."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.columns.hashing import hashes
from silvic_ray.columns.values import Features, unseen_levels
from silvic_ray.scoring.bins import SCORE_BINS, SCORE_SHIFT, Bins
from silvic_ray.scoring.sketches import CATEGORY_POINTS, PointAdder, Points, Sketch, sketch_of
from silvic_ray.sources.decoding import decoded_column, take_rows

_MOST_OUTPUTS = 64
_MOST_WAITING_VALUES = 1 << 20
_WANTED_ROWS = 16_000
_WANTED_ROWS_IF_WIDE = 4_000
_WANTED_VALUES = 1 << 19
_LEAST_RATE = 1 / 1024
# About how many sketch points a feature gets, summed over a job's shards. A shard gets at least 8.
_WANTED_POINTS = 2048
_FIRST_ROWS = 256
# A new category is named only if this many rows have it, so that the name identifies nobody.
_LEAST_ROWS_TO_NAME = 10
_ROWS_SEARCHED_FOR_NAMES = 8192
_MOST_NAMES = 5


def profile_share(expected_rows: float, features: int = 1) -> float:
    """The share of rows to sample. More features mean fewer rows, as each cell adds to the cost."""
    rows = min(max(_WANTED_VALUES / max(features, 1), _WANTED_ROWS_IF_WIDE), _WANTED_ROWS)
    return min(max(rows / max(expected_rows, 1), _LEAST_RATE), 1.0)


def spread_rows(
    good: NDArray[np.int64], share: float, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Sample `share` of the `good` rows: cut them into equal runs, and draw one row from each."""
    if (count := int(np.ceil(share * len(good)))) >= len(good):
        return good
    places = (np.arange(count) + rng.random(count)) * (len(good) / count)
    return good.take(places.astype(np.int64), mode="clip")


class Details(NamedTuple):
    """Statistics that depend on no fixed bins. Those of features can be compared across models.

    There is one entry per used feature in `new_values`, in `first_rows`, and in each of `sketches`.
    """

    sketches: list[Sketch]
    new_values: list[list[str]]
    first_rows: list[int]
    """A checksum of each feature's values in the first rows. Only the job's first shard has any."""
    score_sketches: list[Sketch]
    """Each has an entry for each of the model's outputs."""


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
    details: Details | None = None
    """Release 0.1.0 stored none."""
    points: Sequence[Points] = field(default=())
    """Set only by `add_up`: each feature's points, merged from all the shards' sketches."""
    score_points: Sequence[Points] = field(default=())
    """Set only by `add_up`: the same for each output's scores."""

    def encode(self) -> bytes:
        arrays = (self.features, np.diff(self.score_bins, prepend=0), self.score_counts)
        packed: list[Any] = [
            array.astype(kind).tobytes() for array, kind in zip(arrays, _STORED_AS)
        ]
        if details := self.details:
            sketches, of_scores = _packed(details.sketches), _packed(details.score_sketches)
            packed.append([sketches, details.new_values, details.first_rows, of_scores])
        data = msgspec.msgpack.encode([self.rows_sampled, self.summary.tolist(), *packed])
        return bytes(pa.compress(data, "zstd", asbytes=True))

    @classmethod
    def decode(cls, data: bytes) -> "Profile":
        if data.startswith(_ZLIB_MARK):  # Written by release 0.1.0.
            data = zlib.decompress(data)
        else:
            data = pa.input_stream(pa.py_buffer(data), "zstd").read()
        rows_sampled, summary, *packed = msgspec.msgpack.decode(data)
        features, steps, counts = (np.frombuffer(b, kind) for b, kind in zip(packed, _STORED_AS))
        details = None
        if len(packed) > len(_STORED_AS):
            sketches, new_values, first_rows, of_scores = packed[-1]
            details = Details(_unpacked(sketches), new_values, first_rows, _unpacked(of_scores))
        score_bins = np.cumsum(steps, dtype=np.int64)
        return cls(rows_sampled, features, score_bins, counts, np.array(summary), details)


_STORED_AS = ("<f4", "<u4", "<f4")
_SKETCH_STORED_AS = ("<i4", "<f4", "<f4")
_ZLIB_MARK = b"x"


def _packed(sketches: Iterable[Sketch]) -> list[list[bytes]]:
    return [[array.tobytes() for array in sketch] for sketch in sketches]


def _unpacked(sketches: Iterable[list[bytes]]) -> list[Sketch]:
    return [Sketch(*map(np.frombuffer, sketch, _SKETCH_STORED_AS)) for sketch in sketches]


def add_up(encoded: Iterable[bytes], feature_count: int) -> Profile:
    """Add up shards' profiles, which must be in input order. At least one must have rows.

    The result has `details` only if every shard's profile has them.
    """
    sampled = 0
    features, counts = np.zeros(1), np.zeros(0)
    summary = np.zeros((3, 0))
    adder, score_adder = PointAdder(feature_count), PointAdder(0)
    total = Details([], [[] for _ in range(feature_count)], [], [])
    has_details = True
    for profile in map(Profile.decode, encoded):
        if not profile.summary.size:
            continue  # The shard has no rows.
        if sampled:
            summary = _merge(summary, profile.summary)
        else:
            summary = profile.summary
            counts = np.zeros(summary.shape[1] * SCORE_BINS)
            score_adder = PointAdder(summary.shape[1])
        sampled += profile.rows_sampled
        features = features + profile.features
        counts[profile.score_bins] += profile.score_counts
        if profile.details:
            adder.add(profile.details.sketches)
            score_adder.add(profile.details.score_sketches)
            total = _with_names_of(profile.details, total)
        else:
            has_details = False
    result = Profile(sampled, features, np.flatnonzero(counts), counts[counts > 0], summary)
    if not has_details:
        return result
    return replace(result, details=total, points=adder.total(), score_points=score_adder.total())


def _with_names_of(shard: Details, total: Details) -> Details:
    """Add a shard's new categories to `total`, and its checksums if `total` has none yet."""
    new_values = [
        list(dict.fromkeys(known + new))[:_MOST_NAMES] if new else known
        for known, new in zip(total.new_values, shard.new_values)
    ]
    return Details([], new_values, total.first_rows or shard.first_rows, [])


def _merge(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.array(
        [np.fmin(first[0], second[0]), np.fmax(first[1], second[1]), first[2] + second[2]]
    )


class Profiler:
    """Gathers one shard's sample batch by batch, and bins it in bulk."""

    def __init__(
        self, bins: Bins, rate: float, job_rows: float, rng: np.random.Generator, is_first: bool
    ) -> None:
        self._bins, self._rate, self._job_rows, self._rng = bins, rate, job_rows, rng
        self._counts = np.zeros(bins.starts[-1])
        self._waiting: list[NDArray[Any]] = []
        self._waiting_scores: list[NDArray[np.float32]] = []
        self._score_bins = np.zeros(0, np.int64)
        self._score_counts: NDArray[Any] = np.zeros(0)
        self._summary = np.zeros((3, 0))
        self._rows = self._sampled = 0
        self._is_first = is_first
        self._details = Details([], [[] for _ in bins.features], [], [])
        self._searched: set[int] = set()

    def add(self, features: Features, scores: NDArray[np.float32], good: NDArray[np.int64]) -> None:
        """`good` are the rows that were not rejected."""
        if not len(good):
            return
        used, rows = list(self._bins.binding.used), spread_rows(good, self._rate, self._rng)
        if self._is_first and not self._rows:
            with np.errstate(over="ignore"):
                first = features.values.gather(used, good[:_FIRST_ROWS]).astype("<f4")
            self._details.first_rows.extend(map(zlib.crc32, np.nan_to_num(first)))
        gathered = features.values.gather(used, rows)
        self._mark_categories(gathered, features, rows)
        self._waiting.append(gathered)
        if sum(waiting.size for waiting in self._waiting) > _MOST_WAITING_VALUES:
            self._bin_waiting()

        scores = scores[:, :_MOST_OUTPUTS]
        self._waiting_scores.append(scores[rows])
        if sum(waiting.size for waiting in self._waiting_scores) > _MOST_WAITING_VALUES:
            self._bin_waiting_scores()
        by_output = np.ascontiguousarray((scores if len(good) == len(scores) else scores[good]).T)
        summary = np.array([by_output.min(1), by_output.max(1), by_output.sum(1, dtype=np.float64)])
        self._summary = _merge(self._summary, summary) if self._rows else summary
        self._rows, self._sampled = self._rows + len(good), self._sampled + len(rows)

    def _mark_categories(self, gathered: Any, features: Features, rows: NDArray[np.int64]) -> None:
        """Make each unseen category minus infinity, and each missing one NaN."""
        bins, used = self._bins, self._bins.binding.used
        has_nan = np.isnan(gathered).any(axis=1)
        if suspects := [at for at in bins.categorical if bins.features[at].levels and has_nan[at]]:
            as_read = [features.columns[used[at]] for at in suspects]
            columns = pa.Table.from_arrays(as_read, list(map(str, suspects)))
            for at, cells in zip(suspects, take_rows(columns, rows).columns):
                gathered[at, unseen_levels(cells, gathered[at])] = -np.inf
        for at in bins.categorical:
            values = np.trunc(gathered[at], out=gathered[at])
            if bins.features[at].null_is_level:
                values[values == bins.features[at].null_code] = np.nan
            elif (known := bins.known_codes.get(at)) is not None:
                found = known[np.searchsorted(known, values).clip(max=len(known) - 1)]
                values[(found != values) & ~np.isnan(values)] = -np.inf
            if at not in self._searched and len(unseen := np.flatnonzero(values == -np.inf)):
                self._searched.add(at)
                self._details.new_values[at] += self._new_values(at, features, rows[unseen[0]])

    def _new_values(self, at: int, features: Features, row: int) -> list[str]:
        """The common unseen categories in the rows near `row`, which itself has an unseen one."""
        feature, column = self._bins.features[at], features.columns.get(self._bins.binding.used[at])
        if column is None or not (feature.levels or feature.known_codes):
            return []
        start = max(row - _ROWS_SEARCHED_FOR_NAMES // 2, 0)
        counted = pc.value_counts(decoded_column(column.slice(start, _ROWS_SEARCHED_FOR_NAMES)))
        counts = np.asarray(counted.field("counts").to_tensor())
        order = np.argsort(-counts, kind="stable")[: (counts >= _LEAST_ROWS_TO_NAME).sum()]
        common = counted.field("values")
        cells, known = common.to_pylist(), set(feature.levels or feature.known_codes or ())
        cells = [c.decode(errors="replace") if isinstance(c, bytes) else c for c in cells]
        keys = hashes(common).tolist() if feature.takes else cells
        # Only NaN differs from itself.
        present = [i for i in order if keys[i] is not None and keys[i] == keys[i]]
        return [str(cells[i])[:80] for i in present if keys[i] not in known][:_MOST_NAMES]

    def _bin_waiting(self) -> None:
        gathered = np.concatenate(self._waiting, axis=1, dtype=np.float64)
        # Sorting is vectorised, and beats a search for each value. NaN sorts last.
        gathered.sort(axis=1)
        self._waiting = []
        bounds = self._bins.count(gathered, self._counts)
        sizes = self._point_counts(gathered)
        sizes[self._bins.categorical] = CATEGORY_POINTS
        self._details.sketches.append(sketch_of(gathered, bounds, sizes, self._rng.random()))

    def _point_counts(self, sampled: NDArray[np.float64]) -> NDArray[np.int64]:
        """For each series in `sampled`, how many points its sketch gets."""
        share = sampled.shape[1] / self._rate / self._job_rows
        return np.full(len(sampled), int(np.clip(_WANTED_POINTS * share, 8, 512)))

    def _bin_waiting_scores(self) -> None:
        scores = np.concatenate(self._waiting_scores)
        ascending = np.sort(np.ascontiguousarray(scores.T, np.float64))
        bounds = np.tile([0, len(scores)], (len(ascending), 1))
        sketch = sketch_of(ascending, bounds, self._point_counts(ascending), self._rng.random())
        self._details.score_sketches.append(sketch)

        bins = (scores.view(np.uint32) >> SCORE_SHIFT) + np.arange(scores.shape[1]) * SCORE_BINS
        new, counts = np.unique(bins, return_counts=True)
        both = np.concatenate([self._score_bins, new])
        self._score_bins, places = np.unique(both, return_inverse=True)
        self._score_counts = np.bincount(places, np.concatenate([self._score_counts, counts]))
        self._waiting_scores = []

    def finish(self) -> Profile:
        if self._waiting:
            self._bin_waiting()
        if self._waiting_scores:
            self._bin_waiting_scores()
        weight = self._rows / max(self._sampled, 1)
        features, scores = self._counts * weight, self._score_counts * weight
        for sketch in (*self._details.sketches, *self._details.score_sketches):
            sketch.weights[:] *= weight
        return Profile(
            self._sampled, features, self._score_bins, scores, self._summary, self._details
        )
