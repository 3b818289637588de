"""Walk many (tree, row) pairs together, one node at a time, so that their cache misses overlap.

The work grows with depth rather than with leaves, which suits very large trees and batches of a
few rows. Leaves are found for a group of trees, then added in float32 in model order.

A node is four int32:

- Twice the channel's index, plus 1 if a numeric split sends missing values right. The kernel then
  subtracts 1 from the unsigned code, which wraps the missing code, 0, round to the largest one.
- For a numeric split, the rank above which a code goes right, minus 1 if missing values go right.
  For a categorical split, `~offset`, where its table starts at `goes_right[offset]`.
- The left child and the right child, each a split's index or `~leaf`.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit

from .vectors import LINE_BYTES, pointer, prefetch

PAIRS_AT_ONCE = 256
_DESCENTS_AT_ONCE = 4
_NODE_BYTES = 16
# When trees are walked one at a time, a tree is prefetched if it has at most this many splits per
# row. The prefetch then costs less than the cache misses that it saves.
_SPLITS_A_ROW_TO_PREFETCH = 32


class WalkProgram(NamedTuple):
    """A forest in the form that `walk` reads."""

    plane_starts: NDArray[np.int64]
    split_starts: NDArray[np.int64]
    tree_output: NDArray[np.int32]
    nodes: NDArray[np.int32]
    """Shape (1 + splits, 4). The first row is node -1, which is all zeros."""
    goes_right: NDArray[np.bool_]
    leaf_values: NDArray[np.float32]


@njit
def _descend(count: int, at: Any, row_start: Any, codes: Any, nodes: Any, goes_right: Any) -> None:
    """Move each pair to a child. To avoid a branch, a pair at a leaf reads node -1 and stays."""
    for i in range(count):
        old = at[i]
        arrived = old >> 31  # All ones at a leaf, and otherwise 0.
        node = 4 * (old | arrived)
        column, rank = nodes[node], nodes[node + 1]
        code = np.uint32(codes[row_start[i] + (column >> 1)] - (column & 1))
        side = np.int64(code > rank) if rank >= 0 else np.int64(goes_right[~rank + code])
        at[i] = nodes[node + 2 + side] | (old & arrived)


@njit
def _drop_arrived(count: int, at: Any, row_start: Any, pair: Any, reached: Any) -> int:
    """Note each pair's node in `reached`, keep only those not yet at a leaf, and count them."""
    kept = 0
    for i in range(count):
        node, start, place = at[i], row_start[i], pair[i]
        reached[place], at[kept], row_start[kept], pair[kept] = node, node, start, place
        kept += node >= 0
    return kept


@cached_njit()
def walk(planes: Any, program: WalkProgram, scratch: Any, scores: Any, leaves: Any) -> None:
    """Add the trees to `scores`, for the first `len(scores)` rows of the encoder's byte planes.

    `scratch` has an int32 for each row and channel, and 4 * PAIRS_AT_ONCE more. `leaves` is
    None, or gets each row's leaf in each tree. Numba compiles the two cases separately.
    """
    plane_starts, split_starts = program.plane_starts, program.split_starts
    tree_output, leaf_values = program.tree_output, program.leaf_values
    channels, outputs, leaf_width = len(plane_starts) - 1, scores.shape[1], leaf_values.shape[1]
    # Pointers avoid Numba's check for negative indexes.
    first_node = np.int64(program.nodes.ctypes.data) + _NODE_BYTES
    nodes, sums = pointer(first_node, np.int32), pointer(scores.ctypes.data, np.float32)
    values = pointer(leaf_values.ctypes.data, np.float32)
    goes_right = pointer(program.goes_right.ctypes.data, np.uint8)
    start = np.int64(scratch.ctypes.data)
    # For each pair still walking: its node, its row's first code, and its place in `reached`.
    at, row_start = pointer(start, np.int32), pointer(start + 4 * PAIRS_AT_ONCE, np.int32)
    pair = pointer(start + 8 * PAIRS_AT_ONCE, np.int32)
    reached = pointer(start + 12 * PAIRS_AT_ONCE, np.int32)
    codes = pointer(start + 16 * PAIRS_AT_ONCE, np.uint32)
    for row in range(len(scores)):
        for channel in range(channels):
            code = 0
            for plane in range(plane_starts[channel + 1] - 1, plane_starts[channel] - 1, -1):
                code = (code << 8) | planes[plane, row]
            codes[row * channels + channel] = code

    group_size = max(1, PAIRS_AT_ONCE // len(scores))
    for first in range(0, len(tree_output), group_size):
        trees = min(group_size, len(tree_output) - first)
        first_split, end_split = split_starts[first], split_starts[first + trees]
        if end_split - first_split <= _SPLITS_A_ROW_TO_PREFETCH * len(scores) and group_size == 1:
            for offset in range(_NODE_BYTES * first_split, _NODE_BYTES * end_split, LINE_BYTES):
                prefetch(first_node + offset)
        for first_row in range(0, len(scores), PAIRS_AT_ONCE):
            rows, count = min(PAIRS_AT_ONCE, len(scores) - first_row), 0
            for tree in range(first, first + trees):
                # A tree with no split starts at its leaf. A tree has one more leaf than splits,
                # so its first leaf's number is `split_starts[tree] + tree`.
                root = split_starts[tree]
                root = root if split_starts[tree + 1] > root else ~(root + tree)
                for row in range(first_row, first_row + rows):
                    at[count], row_start[count], pair[count] = root, row * channels, count
                    count += 1
            # `_drop_arrived` stores to addresses that depend on loads, and that delays later
            # loads. So it runs only once for several descents.
            count = _drop_arrived(count, at, row_start, pair, reached)
            while count:
                for _descent in range(_DESCENTS_AT_ONCE):
                    _descend(count, at, row_start, codes, nodes, goes_right)
                count = _drop_arrived(count, at, row_start, pair, reached)
            if leaves is not None:
                for t in range(trees):
                    first_leaf = split_starts[first + t] + first + t
                    for row in range(rows):
                        leaf = ~reached[t * rows + row]
                        leaves[first_row + row, first + t] = leaf - first_leaf
            for t in range(trees):
                for k in range(leaf_width):
                    output = first_row * outputs + tree_output[first + t] + k
                    for row in range(rows):
                        leaf = ~reached[t * rows + row]
                        sums[output + row * outputs] += values[leaf * leaf_width + k]
