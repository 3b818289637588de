"""From trees that number splits and leaves together, as most libraries do, to a `Forest`'s."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from silvic_ray.model.checks import check_limits, refuse_any
from silvic_ray.model.forest import starts_of


@dataclass(frozen=True, eq=False)
class Layout:
    """Where a forest's splits and leaves are among the nodes of all trees, laid end to end."""

    split_starts: NDArray[np.int64]
    splits: NDArray[np.int64]
    leaves: NDArray[np.int64]
    left: NDArray[np.int32]
    right: NDArray[np.int32]

    def per_leaf(self, per_tree: ArrayLike) -> NDArray[Any]:
        return np.repeat(per_tree, np.diff(self.split_starts) + 1)

    def fields(self, **given: Any) -> dict[str, Any]:
        """`Forest` arguments for the trees' shape, with plain numeric splits unless `given`."""
        return {
            "split_starts": self.split_starts,
            "left": self.left,
            "right": self.right,
            "zero_is_missing": np.zeros(len(self.splits), np.bool_),
            "category_set": np.full(len(self.splits), -1, np.int32),
        } | given


def lay_out(node_counts: ArrayLike, left: NDArray[Any], right: NDArray[Any]) -> Layout:
    """Children count from their tree's root, node 0. A node whose left child is -1 is a leaf."""
    counts = np.asarray(node_counts, np.int64)
    check_limits(trees=len(counts))
    refuse_any(counts < 1, np.arange(len(counts)), "no nodes")
    starts = starts_of(counts)
    splits = np.flatnonzero(left != -1)
    check_limits(splits=len(splits))
    split_starts = np.searchsorted(splits, starts)
    sizes = np.diff(split_starts)
    root, count = np.repeat(starts[:-1], sizes), np.repeat(counts, sizes)

    # Pruning leaves nodes behind that no split points to; they are dropped.
    is_leaf = np.zeros(len(left), np.bool_)
    children = left[splits], right[splits]
    for child in children:
        refuse_any((child < 0) | (child >= count), split_starts, "a child index out of range")
        is_leaf[root + child] = True
    is_leaf[starts[:-1]] = True
    is_leaf[splits] = False
    leaves = np.flatnonzero(is_leaf)
    leaf_starts = np.searchsorted(leaves, starts)
    refuse_any(np.diff(leaf_starts) != sizes + 1, np.arange(len(sizes)), "a cycle or a shared node")

    number = np.zeros(len(left), np.int32)
    number[splits] = np.arange(len(splits)) - np.repeat(split_starts[:-1], sizes)
    number[leaves] = ~(np.arange(len(leaves)) - np.repeat(leaf_starts[:-1], sizes + 1))
    return Layout(split_starts, splits, leaves, *(number[root + child] for child in children))
