"""Number a forest's nodes in one sequence: all of its splits, and then all of its leaves."""

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.forest import Forest


def child_nodes(forest: Forest) -> NDArray[np.int64]:
    """Shape (splits, 2): the numbers of each split's left and right child."""
    sizes = np.diff(forest.split_starts)
    first_split = np.repeat(forest.split_starts[:-1], sizes)[:, None]
    first_leaf = len(forest.feature) + np.repeat(forest.leaf_starts[:-1], sizes)[:, None]
    children = np.column_stack([forest.left, forest.right])
    return np.where(children >= 0, first_split + children, first_leaf + ~children)
