"""Apply a short list of operations to a chunk of one column's values."""

from typing import Any

import numpy as np
from numba import njit

from .vectors import pointer

(
    END,
    FILL,  # NaN becomes `value`.
    IS_MISSING,  # NaN becomes 1, and anything else 0.
    MISSING_IF,  # `value` becomes NaN.
    ADD,
    MULTIPLY,
    DIVIDE,
    AT_LEAST,
    AT_MOST,
    TO_FLOAT32,
) = range(10)

CHANGE = np.dtype([("kind", np.int64), ("value", np.float64)])


@njit(error_model="numpy")
def apply_changes(address: int, values: Any, rows: int) -> None:
    """`address` is that of an array of CHANGE, whose last item is END."""
    while True:
        kind, value = pointer(address, np.int64)[0], pointer(address, np.float64)[1]
        if kind == END:
            return
        address += 16  # The size of a CHANGE.
        if kind == FILL:
            for r in range(rows):
                x = values[r]
                values[r] = value if x != x else x
        elif kind == IS_MISSING:
            for r in range(rows):
                values[r] = 1.0 if values[r] != values[r] else 0.0
        elif kind == MISSING_IF:
            for r in range(rows):
                x = values[r]
                values[r] = np.nan if x == value else x
        elif kind == ADD:
            for r in range(rows):
                values[r] += value
        elif kind == MULTIPLY:
            for r in range(rows):
                values[r] *= value
        elif kind == DIVIDE:
            for r in range(rows):
                values[r] /= value
        elif kind == AT_LEAST:
            for r in range(rows):
                x = values[r]
                values[r] = value if x < value else x
        elif kind == AT_MOST:
            for r in range(rows):
                x = values[r]
                values[r] = value if x > value else x
        else:  # TO_FLOAT32
            for r in range(rows):
                values[r] = np.float32(values[r])
