"""Render a report as one self-contained page, whose size does not grow with the model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import jinja2

from silvic_ray.report import charts, words
from silvic_ray.report.drift import shift_threshold, shifted
from silvic_ray.report.explanation import beside_baseline
from silvic_ray.report.schema import Feature, Report, Scores

_MOST_FEATURE_CHARTS = 9
_MOST_EMPTY_CHARTS = 3
_MOST_SCORE_CHARTS = 6
_MOST_TABLE_ROWS = 100
_MOST_FACTOR_BARS = 10
_STEPS = {
    "read": "Reading",
    "score": "Scoring",
    "verify": "Verifying",
    "write": "Writing",
    "profile": "Statistics",
}


@dataclass(frozen=True)
class _Entry[T: (Feature, Scores)]:
    """A distribution in this run. With a baseline, also its earlier one and the stability index."""

    now: T
    before: T | None
    index: float | None


def _entries[T: (Feature, Scores)](
    now: Sequence[T], before: Sequence[T], drift: Mapping[str, float]
) -> list[_Entry[T]]:
    return [
        _Entry(item, before[number] if before else None, drift.get(item.name))
        for number, item in enumerate(now)
    ]


def _features(report: Report, baseline: Report | None) -> list[_Entry[Feature]]:
    """Those that moved most come first; with no baseline, those that lack the most values."""
    drift = report.drift.features if report.drift else {}
    return sorted(
        _entries(report.features, baseline.features if baseline else [], drift),
        key=lambda entry: (-(entry.index or 0), -entry.now.absent_rate),
    )


def _worth_charting(features: list[_Entry[Feature]]) -> list[_Entry[Feature]]:
    """The first features, with only a few of those that have no usable value.

    Their charts all look alike and each has a warning, so they must not crowd the others out.
    """
    empty = [entry.now.name for entry in features if entry.now.is_empty]
    surplus = set(empty[_MOST_EMPTY_CHARTS:])
    return [entry for entry in features if entry.now.name not in surplus][:_MOST_FEATURE_CHARTS]


def _scores(report: Report, baseline: Report | None) -> list[_Entry[Scores]]:
    """In the model's order, unless there are too many to chart."""
    drift = report.drift.scores if report.drift else {}
    entries = _entries(report.scores, baseline.scores if baseline else [], drift)
    if len(entries) > _MOST_SCORE_CHARTS:
        entries.sort(key=lambda entry: (-(entry.index or 0), -abs(entry.now.mean or 0)))
    return entries


@cache
def _text(name: str) -> str:
    return (files("silvic_ray.report") / name).read_text(encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # A job renders once, so compiling is most of the cost.
    )
    filters = (words.count, words.percent, words.number, words.duration, words.short)
    environment.filters |= {function.__name__: function for function in filters}
    return environment.from_string(_text("page.html"))


def render_page(report: Report, baseline: Report | None) -> str:
    drift, scores = report.drift, _scores(report, baseline)
    features = _features(report, baseline)
    steps = [(label, getattr(report.seconds, name)) for name, label in _STEPS.items()]
    return _template().render(
        style=_text("page.css"),
        charts=charts,
        report=report,
        held=report.status == "held",
        threshold=shift_threshold(drift) if drift else None,
        moved=shifted(drift) if drift else [],
        empty_count=sum(feature.is_empty for feature in report.features),
        scores=scores,
        charted_scores=scores[:_MOST_SCORE_CHARTS],
        features=features[:_MOST_TABLE_ROWS],
        charted_features=_worth_charting(features),
        factors=beside_baseline(report, baseline)[:_MOST_TABLE_ROWS],
        most_factor_bars=_MOST_FACTOR_BARS,
        steps=steps,
        longest_step=max(steps, key=lambda step: step[1]),
        work_s=sum(seconds for _, seconds in steps) or 1e-3,
        startup_share=min(report.seconds.startup / (report.seconds.total or 1e-3), 1),
    )
