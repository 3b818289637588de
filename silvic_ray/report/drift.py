"""Compare a run's distributions with those of an earlier run of the same model."""

import numpy as np
from numpy.typing import NDArray

from silvic_ray.errors import InputError
from silvic_ray.report.schema import Drift, Feature, Report, Scores

# The customary index above which a population has shifted.
NOTABLE_DRIFT = 0.1
_LEAST_SHARE = 1e-4
_LEAST_GROUP_SHARE = 0.02
_LEAST_GROUP_ROWS = 100

Shares = NDArray[np.float64]


def stability_index(before: Shares, now: Shares) -> float:
    before, now = np.maximum(before, _LEAST_SHARE), np.maximum(now, _LEAST_SHARE)
    return round(float(((now - before) * np.log(now / before)).sum()), 6)


def _grouped(shares: Shares, rows: int) -> Shares:
    """Join neighbouring bins that hold few rows, whose sampling noise would look like drift.

    `shares` has one row for the baseline and one for this run.
    """
    least = max(_LEAST_GROUP_SHARE, min(_LEAST_GROUP_ROWS / rows, 0.25))
    starts, joined = [0], 0.0
    for index, share in enumerate(shares.mean(axis=0).tolist()):
        if joined >= least:
            starts.append(index)
            joined = 0.0
        joined += share
    if joined < least / 2 and len(starts) > 1:
        starts.pop()
    return np.add.reduceat(shares, starts, axis=1)


def _score_drift(before: Scores, now: Scores, rows: int) -> float:
    bins = np.union1d(before.bins, now.bins)
    shares = np.zeros((2, len(bins)))
    for row, scores in zip(shares, (before, now)):
        np.add.at(row, np.searchsorted(bins, scores.bins), scores.shares)
    return stability_index(*_grouped(shares, rows)) if len(bins) else 0.0


def _feature_drift(before: Feature, now: Feature, rows: int) -> float:
    absent = [[feature.missing_rate, feature.unseen_rate or 0] for feature in (before, now)]
    return stability_index(
        *np.hstack([_grouped(np.array([before.shares, now.shares]), rows), absent])
    )


def compare(baseline: Report, report: Report, limit: float | None) -> Drift:
    """Both must be of one model, so that their features line up."""
    same_bins = all(old.edges == new.edges for old, new in zip(baseline.features, report.features))
    if baseline.transform != report.transform or not same_bins:
        raise InputError(
            f"{baseline.output}: this baseline was scored with "
            f"{'another --transform' if same_bins else 'other --categories'}; "
            "score it with this job's options, or drop --baseline"
        )
    rows = min(baseline.rows_profiled, report.rows_profiled)
    return Drift(
        baseline.output,
        limit,
        {
            now.name: _score_drift(before, now, rows)
            for before, now in zip(baseline.scores, report.scores)
        },
        {
            now.name: _feature_drift(before, now, rows)
            for before, now in zip(baseline.features, report.features)
        },
    )


def moved_most(drift: Drift, above: float) -> list[tuple[str, float]]:
    """The scores and features whose index is over `above`, the largest first."""
    indexes = [*drift.scores.items(), *drift.features.items()]
    return sorted((item for item in indexes if item[1] > above), key=lambda item: -item[1])


def shift_threshold(drift: Drift) -> float:
    """The index above which a shift is shown: 0.1, or `--max-drift` if that is lower."""
    return NOTABLE_DRIFT if drift.limit is None else min(drift.limit, NOTABLE_DRIFT)


def shifted(drift: Drift) -> list[tuple[str, float]]:
    return moved_most(drift, shift_threshold(drift))
