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
    factors = []
    if total.rows:
        for index, name in enumerate(names):
            first_share = mean(total.firsts[index]) if reasons else None
            factors.append(Factor(name, mean(total.magnitudes[index]), first_share))
    if reasons:
        return Explanation(total.rows, reasons.toward, reasons.beyond, factors)
    return Explanation(total.rows, None, None, factors)


def beside_baseline(report: Report, baseline: Report | None) -> list[Compared]:
    """Each factor paired with the baseline's, the largest mean contribution first.

    The baseline is used only if both have the same `toward`, `beyond` and factor names.
    """
    if not (now := report.explanation):
        return []
    before = baseline.explanation if baseline else None
    if before and _rules(before) == _rules(now):
        pairs = list(map(Compared, now.factors, before.factors))
    else:
        pairs = [Compared(factor, None) for factor in now.factors]
    return sorted(pairs, key=lambda pair: -pair.now.mean_absolute)


def _rules(explanation: Explanation) -> tuple[object, ...]:
    return explanation.toward, explanation.beyond, [name_key(f.name) for f in explanation.factors]
