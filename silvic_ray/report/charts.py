"""Lay distributions out as charts. Places and sizes are percentages, so a chart fits any width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from silvic_ray.report import words
from silvic_ray.report.drift import shares_between
from silvic_ray.report.schema import Feature, Scores
from silvic_ray.scoring.bins import score_bin_bounds

_SCORE_COLUMNS = 50
# The axis leaves out this share at each end. Otherwise a few extreme scores would squeeze all the
# others into one column.
_TAIL_SHARE = 0.001
_MOST_CATEGORIES = 6
_LONGEST_LABEL = 32


@dataclass(frozen=True)
class Histogram:
    """SVG paths in a box 100 wide and 100 high. A column of full height means the share `top`."""

    columns: str
    outline: str | None
    """The baseline's histogram, if there is a baseline."""
    top: float
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Line:
    path: str
    low: float
    high: float


@dataclass(frozen=True)
class Bar:
    label: str
    share: float
    before: float | None


def _histogram(shares: NDArray[np.float64], ticks: list[tuple[float, str]]) -> Histogram:
    """`shares` has a row for this run, and then one for the baseline if there is one."""
    top = float(shares.max()) or 1.0
    tops = np.round(100 - 100 * shares / top, 1).tolist()
    ends = np.round(np.linspace(0, 100, shares.shape[1] + 1), 2).tolist()
    gap = min(8 / shares.shape[1], 0.4)
    columns = "".join(
        f"M{left + gap:.2f} 100V{min(y, 99.5):g}H{right - gap:.2f}V100z"
        for left, right, y, share in zip(ends, ends[1:], tops[0], shares[0])
        if share > 0
    )
    outline = None
    if len(tops) > 1:
        outline = "M0 100" + "".join(f"V{y:g}H{x:g}" for y, x in zip(tops[1], ends[1:])) + "V100"
    return Histogram(columns, outline, top, ticks)


def _tick_labels(values: Sequence[float]) -> list[str]:
    """Format ticks with enough digits that none is off by over 5% of the least gap between two."""
    slack = float(np.diff(values).min()) / 20 if len(values) > 1 else math.inf

    def is_enough(digits: int) -> bool:
        return all(abs(float(f"{value:.{digits}g}") - value) <= slack for value in values)

    digits = next(filter(is_enough, range(3, 9)), 9)
    # LightGBM writes a threshold of zero as 1e-35.
    return [words.number(value if abs(value) > 1e-30 else 0, digits) for value in values]


def _round_step(span: float, most_steps: int) -> float:
    """The smallest round step, such as 0.25 or 50, that covers `span` in `most_steps` steps."""
    unit = 10.0 ** math.floor(math.log10(span / most_steps))
    return next(unit * size for size in (1, 2, 2.5, 5, 10) if unit * size * most_steps >= span)


def _cumulative(scores: Scores) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The ends of the bins in order, and the share of rows below each end.

    Interpolating between these treats a bin's rows as spread evenly across it.
    """
    bounds = score_bin_bounds(scores.bins)
    if scores.min is not None and scores.max is not None:
        bounds = bounds.clip(scores.min, scores.max)
    totals = np.cumsum([0, *scores.shares])
    return bounds.ravel(), np.repeat(totals, 2)[1:-1]


def score_histogram(now: Scores, before: Scores | None, most_ticks: int) -> Histogram | None:
    """Columns of equal width, the outer two holding the tails. None if no score is finite."""
    if not now.bins:
        return None
    curves = [_cumulative(scores) for scores in (now, before) if scores and scores.bins]
    spans = [np.interp([_TAIL_SHARE, 1 - _TAIL_SHARE], below, ends) for ends, below in curves]
    low, high = float(np.min(spans)), float(np.max(spans))
    if high - low <= 1e-6 * abs(high):  # Nearly all scores are equal, so make room around them.
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    width = _round_step(high - low, _SCORE_COLUMNS)
    edges = np.arange(math.floor(low / width), math.ceil(high / width) + 1) * width
    # Measure just below each edge, so that a score exactly on it counts in the column to its right.
    inner = edges[1:-1] - width * 1e-6
    shares = [np.diff([0, *np.interp(inner, ends, below), below[-1]]) for ends, below in curves]

    low, high = edges[0], edges[-1]
    step = _round_step(high - low, most_ticks)
    marks = np.arange(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1) * step
    places = np.round(100 * (marks - low) / (high - low), 2).tolist()
    return _histogram(np.array(shares), list(zip(places, _tick_labels(marks.tolist()))))


def in_bins_of(now: Feature, before: Feature) -> Feature | None:
    """The baseline's feature, recounted in this run's bins. None if that is not possible.

    The baseline's model may have had other bins.
    """
    if (before.edges, before.labels) == (now.edges, now.labels):
        return before
    if before.points is not None and not now.categorical:
        shares = shares_between(before, now.edges).tolist()
    elif before.categories and now.labels and now.labels[0] in (now.categories or ()):
        shares = [before.categories.get(label, 0.0) for label in now.labels]
    else:
        return None
    return msgspec.structs.replace(before, edges=now.edges, shares=shares)


def night_line(values: Sequence[float | None]) -> Line | None:
    """None unless two nights have a value. The axis starts at 0 unless some value is below it."""
    known = [(index, value) for index, value in enumerate(values) if value is not None]
    if len(known) < 2:
        return None
    low, high = min(0, *(v for _, v in known)), max(0, *(v for _, v in known))
    places = [
        (100 * i / (len(values) - 1), 100 - 100 * (v - low) / (high - low or 1)) for i, v in known
    ]
    return Line("M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in places), low, high)


def feature_histogram(now: Feature, before: Feature | None) -> Histogram:
    """A column for each bin. The axis is uneven, as the bins end at the model's thresholds."""
    bins = len(now.shares)
    # Mark three edges: one near each end, and the middle one.
    inset = max(round(bins / 7), 1)
    marked = sorted({inset, bins // 2, bins - inset} - {0, bins})
    labels = _tick_labels([now.edges[index - 1] for index in marked])
    ticks = [(round(100 * index / bins, 2), label) for index, label in zip(marked, labels)]
    return _histogram(np.array([f.shares for f in (now, before) if f]), ticks)


def category_bars(now: Feature, before: Feature | None) -> list[Bar]:
    """The categories whose shares changed most or, with no baseline, the commonest."""
    labels = now.labels or [
        *(f"codes to {edge:.0f}" for edge in now.edges),
        f"codes over {now.edges[-1]:.0f}" if now.edges else "any code",
    ]
    bars = [
        Bar(words.short(label, _LONGEST_LABEL), now.shares[i], before.shares[i] if before else None)
        for i, label in enumerate(labels)
    ]
    return sorted(bars, key=lambda bar: -abs(bar.share - (bar.before or 0)))[:_MOST_CATEGORIES]


def absent_bars(now: Feature, before: Feature | None) -> list[Bar]:
    """Missing values and unseen categories, where either run has some."""
    bars = [
        Bar("missing", now.missing_rate, before.missing_rate if before else None),
        Bar("unseen", now.unseen_rate or 0, (before.unseen_rate or 0) if before else None),
    ]
    return [bar for bar in bars if bar.share or bar.before]


def longest(bars: Sequence[Bar]) -> float:
    return max(max(bar.share, bar.before or 0) for bar in bars) or 1.0
