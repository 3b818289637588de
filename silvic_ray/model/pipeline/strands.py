"""A strand is one column on its way through a pipeline's steps."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

StrandState = Literal["raw", "scaled", "flag", "encoded", "opaque"]


class Change(NamedTuple):
    """One operation on a number. "fill" replaces NaN, and "is_missing" gives 1 or 0."""

    kind: Literal["fill", "is_missing", "add", "multiply", "divide", "at_least", "at_most"]
    value: float = 0.0


class Strand(NamedTuple):
    sources: tuple[int, ...]
    """The inputs that it is computed from. There is exactly one, unless the strand is opaque."""
    state: StrandState = "raw"
    """What it has been through. "raw": imputers at most. "scaled": a scaler. "flag": it says
    whether its input is missing. "encoded": an encoder. "opaque": a step that we do not know."""
    changes: tuple[tuple[Change, ...], ...] = ()
    """For each step, its operations on the strand. They apply only if the input is a number."""

    def undo(self, values: NDArray[np.float64]) -> NDArray[np.float64] | None:
        """Roughly what the values were before scaling. None unless the strand is raw or scaled."""
        if self.state not in ("raw", "scaled"):
            return None
        for kind, value in reversed([change for step in self.changes for change in step]):
            with np.errstate(all="ignore"):
                if kind == "add":
                    values = values - value
                elif kind == "multiply":
                    values = values / value
                elif kind == "divide":
                    values = values * value
        return values


def opaque(strands: Iterable[Strand]) -> Strand:
    """A strand that some unknown step computes from these."""
    return Strand(
        tuple(sorted({source for strand in strands for source in strand.sources})), "opaque"
    )
