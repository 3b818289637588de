"""Add up the leaves that rows have reached, in the type of the sums."""

from typing import Any

import numpy as np
from numba import uint64

from silvic_ray.jit import cached_njit

# One row's additions must wait for each other, so several rows are interleaved.
_ROWS_AT_ONCE = 16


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


@cached_njit()
def add_linear_leaves(
    leaves: Any, leaf_starts: Any, tree_output: Any, plain: Any, linear: Any, rows: Any, sums: Any
) -> None:
    """As `add_leaves`, for `LinearLeaves`. `rows` has shape (rows, features)."""
    constants, term_starts, features, coefficients = linear
    value = np.zeros(1, sums.dtype)
    for tree in range(leaves.shape[1]):
        output = uint64(tree_output[tree])
        for row in range(uint64(len(leaves))):
            leaf = uint64(leaf_starts[tree] + leaves[row, tree])
            total, is_missing = constants[leaf], False
            for term in range(uint64(term_starts[leaf]), uint64(term_starts[leaf + uint64(1)])):
                x = rows[row, uint64(features[term])]
                total += coefficients[term] * x
                is_missing |= x != x
            value[0] = plain[leaf, 0] if is_missing else total  # Rounds it to the sums' type.
            sums[row, output] += value[0]
