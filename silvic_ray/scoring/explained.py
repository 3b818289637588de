"""Some rows' contributions, computed only when an output asks for them.

They take about a hundred times as long to compute as a score, and hold one float per feature for
each row. So an output chooses which rows get them, and how many rows it holds at once.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.base import Values

Rows = slice | NDArray[np.int64]

_LEAST_ROWS_CHECKED = 4


class Influence(NamedTuple):
    """Totals of contributions, for the report.

    If the job writes reasons, each array has an item for each possible reason (a column or a
    group). Otherwise `magnitudes` has an item for each feature.
    """

    rows: int
    magnitudes: NDArray[np.float64]
    """The sums of the absolute contributions."""
    firsts: NDArray[Any]
    """How often each was the first reason. Empty without reasons."""

    def plus(self, other: "Influence | None") -> "Influence":
        if other is None:
            return self
        magnitudes, firsts = self.magnitudes + other.magnitudes, self.firsts + other.firsts
        return Influence(self.rows + other.rows, magnitudes, firsts)

    def encode(self) -> bytes:
        arrays = (array.astype("<f8").tobytes() for array in (self.magnitudes, self.firsts))
        return zlib.compress(msgspec.msgpack.encode([self.rows, *arrays]), 1)

    @classmethod
    def decode(cls, data: bytes) -> "Influence":
        rows, magnitudes, firsts = msgspec.msgpack.decode(zlib.decompress(data))
        return cls(rows, np.frombuffer(magnitudes, "<f8"), np.frombuffer(firsts, "<f8"))


@dataclass
class Explained:
    """What an output is given if it needs contributions."""

    values: Values
    raw_scores: Any
    compute: Callable[[Values, Rows], Any]
    """Gives the contributions of some rows. Takes their feature values, and their positions in the
    batch (or, for the verifier, in the sample)."""
    good: NDArray[np.int64]
    """The rows that will be written."""
    checked_share: float = 1.0
    """For the verifier: the share of the sampled rows whose contributions it checks."""
    offsets: NDArray[np.float64] | None = None
    """For the verifier: each row's offsets. Larger offsets widen its tolerance."""
    influence: Influence | None = field(default=None, init=False)
    """Totals for the report. The `reasons` output sets this, because it discards the contributions
    that they come from. If it is left None, the scorer sums the `contributions` output instead."""
    _of_all: Any = field(default=None, init=False)

    def of_all(self) -> Any:
        """All rows' contributions, of shape (rows, outputs, features + 1). They are cached."""
        if self._of_all is None:
            self._of_all = self.compute(self.values, slice(None))
        return self._of_all

    def of(self, chosen: NDArray[np.int64]) -> Any:
        """The contributions of the `chosen` rows, which must be in ascending order."""
        rows: Rows = chosen
        if len(chosen) and chosen[-1] - chosen[0] == len(chosen) - 1:
            rows = slice(int(chosen[0]), int(chosen[-1]) + 1)
        if self._of_all is not None:
            return self._of_all[rows]
        values: Any = self.values
        if hasattr(values, "ndim"):
            return self.compute(values[:, rows], rows)
        return self.compute([column[rows] for column in values], rows)

    def rows_to_check(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Pick evenly spaced rows from `rows`: the fraction `checked_share`, but at least a few."""
        count = max(math.ceil(self.checked_share * len(rows)), _LEAST_ROWS_CHECKED)
        return rows[np.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=np.int64)]
