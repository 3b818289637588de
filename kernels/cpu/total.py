"""Add up the leaves that rows have reached, in float64."""

from typing import Any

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
