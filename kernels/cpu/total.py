"""Add up the leaves that rows have reached, in the type of the sums."""

from typing import Any

import numpy as np
from numba import njit, uint64

from silvic_ray.jit import cached_njit

from .vectors import TILE_ROWS, pointer

# One row's additions must wait for each other, so several rows are interleaved.
_ROWS_AT_ONCE = 16
_LINEAR_ROWS_AT_ONCE = 128


@cached_njit()
def add_leaves(leaves: Any, leaf_starts: Any, tree_output: Any, values: Any, sums: Any) -> None:
    """`leaves` has shape (rows, trees), and `sums` (rows, outputs)."""
    for first in range(0, len(leaves), _ROWS_AT_ONCE):
        end = min(first + _ROWS_AT_ONCE, len(leaves))
        for tree in range(leaves.shape[1]):
            for k in range(values.shape[1]):
                first_leaf, output = leaf_starts[tree], uint64(tree_output[tree] + k)
                for row in range(uint64(first), uint64(end)):
                    sums[row, output] += values[uint64(first_leaf + leaves[row, tree]), k]


@njit
def add_float64(leaves: int, values: int, leaf_starts: int, trees: int, sums: int) -> None:
    """Add some trees to a tile of sums. `trees` is a count; the rest are addresses.

    For each tree, `leaves` has each row's leaf number in one byte. Eight rows' numbers are loaded
    as one word, because loads limit the speed.
    """
    for row in range(0, TILE_ROWS, 8):
        cell = pointer(sums + 8 * row, np.float64)
        # Eight variables, so that the sums stay in registers.
        a, b, c, d, e, f, g, h = (
            cell[0],
            cell[1],
            cell[2],
            cell[3],
            cell[4],
            cell[5],
            cell[6],
            cell[7],
        )
        for tree in range(trees):
            word = pointer(leaves + tree * TILE_ROWS + row, np.int64)[0]
            value = pointer(values + 8 * pointer(leaf_starts, np.int64)[tree], np.float64)
            a, b = a + value[word & 255], b + value[(word >> 8) & 255]
            c, d = c + value[(word >> 16) & 255], d + value[(word >> 24) & 255]
            e, f = e + value[(word >> 32) & 255], f + value[(word >> 40) & 255]
            g, h = g + value[(word >> 48) & 255], h + value[(word >> 56) & 255]
        cell[0], cell[1], cell[2], cell[3], cell[4], cell[5], cell[6], cell[7] = (
            a,
            b,
            c,
            d,
            e,
            f,
            g,
            h,
        )


@cached_njit()
def add_linear_leaves(
    leaves: Any, leaf_starts: Any, tree_output: Any, plain: Any, linear: Any, rows: Any, sums: Any
) -> None:
    """As `add_leaves`, for `LinearLeaves` that are padded. `rows` has shape (rows, features).

    All the leaves of a tree have the same number of terms, so that no branch is mispredicted.
    """
    constants, term_starts, features, coefficients = linear
    value = np.zeros(1, sums.dtype)
    for first in range(0, len(leaves), _LINEAR_ROWS_AT_ONCE):
        end = min(first + _LINEAR_ROWS_AT_ONCE, len(leaves))
        for tree in range(leaves.shape[1]):
            output, first_leaf = uint64(tree_output[tree]), leaf_starts[tree]
            count = uint64(term_starts[first_leaf + 1] - term_starts[first_leaf])
            for row in range(uint64(first), uint64(end)):
                leaf = uint64(first_leaf + leaves[row, tree])
                total, is_missing, start = constants[leaf], False, uint64(term_starts[leaf])
                for term in range(count):
                    x = rows[row, uint64(features[start + term])]
                    total += coefficients[start + term] * x
                    is_missing |= x != x
                plain_value = plain[leaf, 0]
                value[0] = plain_value if is_missing else total  # Rounds it to the sums' type.
                sums[row, output] += value[0]
