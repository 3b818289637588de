"""Separate a library's list of nodes into splits and leaves, as a `Forest` stores them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from silvic_ray.model.checks import check_limits, refuse_any
from silvic_ray.model.depths import from_leaves_up
from silvic_ray.model.forest import starts_of


@dataclass(frozen=True, eq=False)
class NodeMap:
    """Which of a library's nodes become a `Forest`'s splits, and which become its leaves.

    `splits` and `leaves` are positions in the concatenation of all trees' nodes. `split_starts`,
    `left` and `right` are as in `Forest`.
    """

    split_starts: NDArray[np.int64]
    splits: NDArray[np.int64]
    leaves: NDArray[np.int64]
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    leaf_nodes: NDArray[np.int64]
    """Each leaf's node number within its own tree."""

    def repeat_per_leaf(self, per_tree: ArrayLike) -> NDArray[Any]:
        return np.repeat(per_tree, np.diff(self.split_starts) + 1)

    def sums_below_splits(self, per_leaf: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each split, the sum of `per_leaf` over its leaves. The trees must have no cycle."""
        split_count = len(self.splits)
        sums = np.append(np.zeros(split_count), per_leaf)
        for splits, left, right in from_leaves_up(self.split_starts, self.left, self.right):
            sums[splits] = sums[left] + sums[right]
        return sums[:split_count].copy()

    def forest_arguments(self, **given: Any) -> dict[str, Any]:
        """`Forest` arguments: the trees' shape, plus `given`. Splits are numeric by default."""
        return {
            "split_starts": self.split_starts,
            "left": self.left,
            "right": self.right,
            "zero_is_missing": np.zeros(len(self.splits), np.bool_),
            "category_set": np.full(len(self.splits), -1, np.int32),
        } | given


def map_nodes(node_counts: ArrayLike, left: NDArray[Any], right: NDArray[Any]) -> NodeMap:
    """Map the concatenated nodes of trees that have `node_counts` nodes each.

    `left` and `right` give each node's children by their number within the tree, whose root is
    node 0. A node whose left child is -1 is a leaf.
    """
    counts = np.asarray(node_counts, np.int64)
    check_limits(trees=len(counts))
    refuse_any(counts < 1, np.arange(len(counts)), "no nodes")
    starts = starts_of(counts)
    splits = np.flatnonzero(left != -1)
    check_limits(splits=len(splits))
    split_starts = np.searchsorted(splits, starts)
    sizes = np.diff(split_starts)
    # For each split: where its tree's nodes start, and how many there are.
    root, node_count = np.repeat(starts[:-1], sizes), np.repeat(counts, sizes)

    # A pruned tree still lists nodes that no split points to. They are dropped.
    is_leaf = np.zeros(len(left), np.bool_)
    left_child, right_child = left[splits], right[splits]
    for child in (left_child, right_child):
        refuse_any((child < 0) | (child >= node_count), split_starts, "a child index out of range")
        is_leaf[root + child] = True
    is_leaf[starts[:-1]] = True
    is_leaf[splits] = False
    leaves = np.flatnonzero(is_leaf)
    leaf_starts = np.searchsorted(leaves, starts)
    refuse_any(np.diff(leaf_starts) != sizes + 1, np.arange(len(sizes)), "a cycle or a shared node")

    # Each node as `Forest` writes a child: its split number, or `~` of its leaf number.
    number = np.zeros(len(left), np.int32)
    number[splits] = np.arange(len(splits)) - np.repeat(split_starts[:-1], sizes)
    number[leaves] = ~(np.arange(len(leaves)) - np.repeat(leaf_starts[:-1], sizes + 1))
    return NodeMap(
        split_starts=split_starts,
        splits=splits,
        leaves=leaves,
        left=number[root + left_child],
        right=number[root + right_child],
        leaf_nodes=leaves - np.repeat(starts[:-1], sizes + 1),
    )
