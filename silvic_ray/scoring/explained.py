"""Some rows' contributions, computed only when an output asks for them.

They cost about a hundred times what a score does, and take a number for each feature. So an output
chooses the rows, and how many of them it holds at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.base import Values

Rows = slice | NDArray[np.int64]

_LEAST_ROWS_CHECKED = 4


@dataclass
class Explained:
    """What an output is given if it needs contributions."""

    values: Values
    raw_scores: Any
    compute: Callable[[Values, Rows], Any]
    """The contributions of these values, which are those of these rows."""
    checked_share: float = 1.0
    """For the verifier: the share of its rows whose contributions it can afford."""
    _of_all: Any = field(default=None, init=False)

    def of_all(self) -> Any:
        """Shape (rows, outputs, features + 1). It is kept for later calls of `of`."""
        if self._of_all is None:
            self._of_all = self.compute(self.values, slice(None))
        return self._of_all

    def of(self, rows: Rows) -> Any:
        if self._of_all is not None:
            return self._of_all[rows]
        values: Any = self.values
        if hasattr(values, "ndim"):
            return self.compute(values[:, rows], rows)
        return self.compute([column[rows] for column in values], rows)

    def rows_to_check(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """`checked_share` of these sampled rows, evenly spaced from the first to the last."""
        count = max(math.ceil(self.checked_share * len(rows)), _LEAST_ROWS_CHECKED)
        return rows[np.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=np.int64)]
