"""The report's account of which columns move the scores, and which are given as reasons."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from silvic_ray.columns.binding import Binding
from silvic_ray.report.schema import Explanation, Factor, Report
from silvic_ray.scoring.explained import Influence
from silvic_ray.scoring.outputs import Output, reasons_among
from silvic_ray.sources.names import name_key


class Compared(NamedTuple):
    now: Factor
    before: Factor | None


def build_explanation(
    binding: Binding, outputs: Sequence[Output], influences: Sequence[bytes]
) -> Explanation | None:
    """None unless an output needs contributions."""
    if not (shards := [Influence.decode(data) for data in influences if data]):
        return None
    total, reasons = reduce(Influence.plus, shards), reasons_among(outputs)

    def mean(amount: float) -> float:
        return float(f"{amount / total.rows:.5g}")

    names = reasons.names if reasons else binding.spellings
    factors = [
        Factor(name, mean(total.magnitudes[index]), mean(total.firsts[index]) if reasons else None)
        for index, name in enumerate(names if total.rows else ())
    ]
    if reasons:
        return Explanation(total.rows, reasons.toward, reasons.beyond, factors)
    return Explanation(total.rows, None, None, factors)


def beside_baseline(report: Report, baseline: Report | None) -> list[Compared]:
    """Each factor paired with the baseline's, the largest mean contribution first.

    The baseline is used only if it has the same names, `toward` and `beyond`.
    """
    if not (now := report.explanation):
        return []
    then = baseline.explanation if baseline else None
    before = then.factors if then and _rules(then) == _rules(now) else [None] * len(now.factors)
    return sorted(map(Compared, now.factors, before), key=lambda pair: -pair.now.mean_absolute)


def _rules(explanation: Explanation) -> tuple[object, ...]:
    return explanation.toward, explanation.beyond, [name_key(f.name) for f in explanation.factors]
