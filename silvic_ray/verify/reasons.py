"""Say what is wrong with one row's written reasons, in words that follow "<the reasons>, but".

`sign` is 1 for reasons that raise the score, and -1 for those that lower it. `tolerance` maps the
name of each possible reason to the error allowed in its value.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple


class Reason(NamedTuple):
    """A reason as read back from the output. Either field may be None."""

    name: Any
    value: Any


def fault_in_form(
    reasons: Sequence[Reason], sign: int, tolerance: Mapping[str, float]
) -> str | None:
    """A fault that can be found without the reference's contributions, if there is one."""
    given = [reason for reason in reasons if reason != (None, None)]
    if given != reasons[: len(given)] or any(None in reason for reason in given):
        return "only whole reasons at the end may be null"
    if len({name for name, _ in given} & tolerance.keys()) < len(given):
        return "each must name another column or group"
    if not all(sign * value > tolerance[name] for name, value in given):
        return f"each must {'raise' if sign > 0 else 'lower'} the score"
    if any(sign * first.value < sign * second.value for first, second in pairwise(given)):
        return "the largest must come first"
    return None


def fault_in_ranking(
    reasons: Sequence[Reason], sign: int, right: Mapping[str, float], tolerance: Mapping[str, float]
) -> str | None:
    """After `fault_in_form` passes, find a wrong value, or a larger reason that was left out."""
    given = dict(reasons)
    smallest_given = sign * (reasons[-1].value or 0)  # 0 if there was room for another reason.
    for name, value in right.items():
        allowed = tolerance[name]
        if name in given:
            if not abs(given[name] - value) <= allowed:
                return f"{name!r} should be {value:.9g} to within {allowed:.2g}"
        elif sign * value - allowed > max(allowed, smallest_given):
            return f"{name!r}, at {value:.9g}, should be among them"
    return None
