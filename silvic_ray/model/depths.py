"""Visit the splits of all trees at once, one depth at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


def from_leaves_up(
    split_starts: NDArray[np.int64], left: NDArray[np.int32], right: NDArray[np.int32]
) -> Iterator[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]]:
    """For each depth, from the deepest: its splits, their left children and their right children.

    The arguments are as in `Forest`, and must have no cycle. The results are positions in a list of
    every split and then every leaf.
    """
    sizes, split_count = np.diff(split_starts), len(left)
    first_split = np.repeat(split_starts[:-1], sizes)
    # Each earlier tree has one more leaf than it has splits.
    first_leaf = split_count + first_split + np.repeat(np.arange(len(sizes)), sizes)
    lefts = np.where(left >= 0, first_split + left, first_leaf + ~left)
    rights = np.where(right >= 0, first_split + right, first_leaf + ~right)
    roots = split_starts[:-1][sizes > 0]
    by_depth = [roots]
    while len(splits := by_depth[-1]):
        children = np.append(lefts[splits], rights[splits])
        by_depth.append(children[children < split_count])
    for splits in reversed(by_depth):
        yield splits, lefts[splits], rights[splits]
