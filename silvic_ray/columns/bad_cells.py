"""The cells that keep their rows from being scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class BadCells:
    """Rows of one column that cannot be scored, for one reason."""

    column: str
    rows: NDArray[np.int64]
    reason: str
    """Completes "column 'x' ...", such as "is infinite"."""
    model: str = ""
    """In a job with several models, the one that refuses them."""


def good_rows(row_count: int, bad: Sequence[BadCells]) -> NDArray[np.int64]:
    """The rows that have no bad cell."""
    rows = np.arange(row_count)
    return np.delete(rows, np.concatenate([cells.rows for cells in bad])) if bad else rows
