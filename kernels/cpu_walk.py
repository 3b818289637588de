"""Walk many (tree, row) pairs a level at a time, so that their cache misses overlap.

The work grows with depth rather than with leaves, which suits very large trees and batches of a
few rows. Leaves are found for a group of trees, then added in float32 in model order.

`nodes` is int32 (splits, 4): the code's column, the rank, and the two children, each a split's
index or `~leaf`. A row has two columns per channel: its code, and its code less one, in which the
missing code 0 wraps round to the top. A negative rank is `~offset` of a table in `goes_right`.
"""

from typing import Any

import numpy as np
from numba import njit

PAIRS_AT_ONCE = 2048


@njit(cache=True, nogil=True)
def walk(planes: Any, program: Any, base: Any, scores: Any) -> None:
    """Score the first `len(scores)` rows of the encoder's byte planes."""
    plane_starts, roots, tree_output, nodes, goes_right, leaf_values = program
    u = np.uint64  # Unsigned indexes spare Numba's check for negative ones.
    rows, width = len(scores), 2 * (len(plane_starts) - 1)
    codes = np.empty(rows * width, np.uint32)
    for row in range(rows):
        for channel in range(width // 2):
            code = 0
            for plane in range(plane_starts[channel + 1] - 1, plane_starts[channel] - 1, -1):
                code = code << 8 | planes[plane, row]
            codes[row * width + 2 * channel] = code
            codes[row * width + 2 * channel + 1] = code - 1
        for output in range(len(base)):
            scores[row, output] = base[output]

    group = max(1, PAIRS_AT_ONCE // rows)
    # For each pair still walking: its node, its row's first code, and its place in `reached`.
    walking, reached = np.empty((group * rows, 3), np.int32), np.empty(group * rows, np.int32)
    for first in range(0, len(roots), group):
        trees, count = min(group, len(roots) - first), 0
        for t in range(trees):
            root = roots[first + t]
            for row in range(rows):
                reached[u(t * rows + row)] = walking[u(count), 0] = root
                walking[u(count), 1], walking[u(count), 2] = row * width, t * rows + row
                count += root >= 0
        while count:
            kept = 0
            for i in range(count):
                node, row_start, pair = u(walking[i, 0]), walking[i, 1], walking[i, 2]
                code, rank = codes[u(row_start + nodes[node, 0])], nodes[node, 1]
                side = u(code > rank) if rank >= 0 else u(goes_right[u(~rank + code)])
                child = nodes[node, u(2) + side]
                reached[u(pair)] = walking[u(kept), 0] = child
                walking[u(kept), 1], walking[u(kept), 2] = row_start, pair
                kept += child >= 0
            count = kept
        for t in range(trees):
            output = tree_output[first + t]
            for k in range(leaf_values.shape[1]):
                for row in range(rows):
                    scores[row, u(output + k)] += leaf_values[u(~reached[u(t * rows + row)]), k]
