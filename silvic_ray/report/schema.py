"""The contents of `_report.json`. docs/report.md describes each field."""

import datetime as dt
from typing import Any

import msgspec
from msgspec import Struct

from silvic_ray.errors import InputError

REPORT_VERSION = 1


class Model(Struct):
    fingerprint: str
    format: str
    objective: str
    trees: int
    features: int
    outputs: int


class Inputs(Struct):
    uri: str
    files: int
    bytes: int
    shards: int
    shards_reused: int


class Verification(Struct):
    rows: int
    rate: float
    wrong_rate_bound: float | None
    """With 95% confidence, no larger share of rows is wrong. None if no row was drawn at random."""


class Seconds(Struct):
    """`total` and `startup` are this run's wall time; the rest add up every shard's thread time."""

    total: float
    startup: float
    read: float
    score: float
    verify: float
    write: float
    profile: float


class Scores(Struct):
    """One output's distribution. Bin `i` is the scores from `bins[i]` to 0.4% further from zero."""

    name: str
    min: float | None
    max: float | None
    mean: float | None
    bins: list[float]
    shares: list[float]


class Feature(Struct):
    """One feature's distribution.

    `shares[i]` is the share of rows in `(edges[i - 1], edges[i]]`. The outer bins are unbounded.
    """

    name: str
    categorical: bool
    missing_rate: float
    unseen_rate: float | None
    """None unless the model records the categories that it met in training."""
    edges: list[float]
    shares: list[float]
    labels: list[str] | None
    """For categories, what each bin holds."""

    @property
    def absent_rate(self) -> float:
        return self.missing_rate + (self.unseen_rate or 0)

    @property
    def is_empty(self) -> bool:
        return not any(self.shares)


class Drift(Struct):
    """Population stability indexes against the baseline, by name."""

    baseline: str
    limit: float | None
    scores: dict[str, float]
    features: dict[str, float]


class Factor(Struct):
    """A column, or a group of them."""

    name: str
    mean_absolute: float
    first_share: float | None
    """How often it is the first reason. None in a job without reasons."""


class Explanation(Struct):
    """Means and shares are of the `rows` whose contributions were computed."""

    rows: int
    toward: str | None
    beyond: float | None
    factors: list[Factor]


class Report(Struct, kw_only=True, omit_defaults=True):
    format_version: int
    status: str
    """`committed`, or `held` if drift stopped the commit."""
    finished_at: dt.datetime
    date: dt.date | None
    output: str
    rows: int
    rows_rejected: int
    rows_profiled: int
    retries: int
    engine: str
    devices: dict[str, int]
    """The number of rows scored, by device."""
    model: Model
    transform: list[str]
    inputs: Inputs
    verification: Verification
    seconds: Seconds
    warnings: list[str]
    drift: Drift | None
    scores: list[Scores]
    features: list[Feature]
    explanation: Explanation | None = None


def decode_report(data: bytes, place: str) -> Report:
    try:
        fields: dict[str, Any] = msgspec.json.decode(data, type=dict)
        if fields.get("format_version") != REPORT_VERSION:
            raise InputError(
                f"{place} is not a report of format version {REPORT_VERSION}; upgrade silvic-ray"
            )
        return msgspec.convert(fields, Report)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(
            f"{place} is damaged, or is not a report ({error}); run its job again"
        ) from None
