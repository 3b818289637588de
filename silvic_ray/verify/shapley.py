"""Path-dependent TreeSHAP for one tree, plainly and in float64, one leaf at a time.

Suppose that only some features are known. At a split on a known feature, a row goes one way, as
usual. At any other split it goes both ways, each weighted by that child's share of the cover. That
gives a weighted mean of the leaves reached, and a feature's contribution is its Shapley value for
that mean.

So a leaf's part in that mean is its value times one number for each feature on its path: `known`
(1 or 0) if the feature is known, and `unknown` (a product of shares) if not. The weights of the
subsets are built up a feature at a time, as by Lundberg and others (arXiv 1802.03888).
Their method adds every feature and then removes the one being valued, which loses all precision on
long paths. Here the features before that one are combined with those after it, so none is removed.
"""

from typing import Any

import numpy as np

from silvic_ray.jit import cached_njit


@cached_njit()
def add_tree(
    feature: Any,
    left: Any,
    right: Any,
    split_covers: Any,
    leaf_covers: Any,
    leaf_values: Any,
    goes_left: Any,
    sums: Any,
) -> None:
    """Add one tree's contributions and bias to `sums`, of shape (rows, leaf width, features + 1).

    The other arrays are the tree's own. `goes_left` has shape (splits, rows).
    """
    split_count, row_count = len(feature), len(sums)
    # Nodes are numbered with the splits first, and then the leaves.
    parent = np.full(2 * split_count + 1, -1)
    is_left = np.zeros(2 * split_count + 1, np.bool_)
    for split in range(split_count):
        for child in (left[split], right[split]):
            node = child if child >= 0 else split_count + ~child
            parent[node], is_left[node] = split, child == left[split]

    for leaf in range(split_count + 1):
        path = [split_count + leaf]
        while parent[path[-1]] >= 0:
            path.append(parent[path[-1]])
        features = np.empty(len(path), np.int64)
        unknown, known = np.ones(len(path)), np.ones((len(path), row_count))
        count = 0
        for node in path[:-1]:
            split = parent[node]
            # Find the feature among those met so far. If it is new, the search ends at `count`.
            features[count] = feature[split]
            i = 0
            while features[i] != feature[split]:
                i += 1
            count = max(count, i + 1)
            cover = split_covers[node] if node < split_count else leaf_covers[leaf]
            unknown[i] *= cover / split_covers[split] if split_covers[split] > 0 else 0.5
            for row in range(row_count):
                known[i, row] *= goes_left[split, row] == is_left[node]

        values = _shapley_values(known[:count], unknown[:count])
        leaf_share = unknown.prod()
        for row in range(row_count):
            for k in range(leaf_values.shape[1]):
                sums[row, k, -1] += leaf_values[leaf, k] * leaf_share
                for i in range(count):
                    sums[row, k, features[i]] += leaf_values[leaf, k] * values[i, row]


@cached_njit()
def _shapley_values(known: Any, unknown: Any) -> Any:
    """Each feature's Shapley value for a leaf of value 1, in shape (features, rows).

    A feature's *number* is its item of `known` if the feature is known, and of `unknown` if not.

    `before[i, size]` is a sum over all ways for `size` of the features before `i` to be known. Each
    term is the product of the numbers of all features before `i`, weighted as in Shapley's formula.
    `after[size]` is the factor by which the features after `i` multiply `before[i, size]`.
    """
    count, row_count = known.shape
    before = np.zeros((count, count, row_count))
    before[:1, :1] = 1.0
    for i in range(count - 1):
        for size in range(i + 1):
            stays, grows = _subset_weights(i, size)
            for row in range(row_count):
                before[i + 1, size, row] += before[i, size, row] * unknown[i] * stays
                before[i + 1, size + 1, row] += before[i, size, row] * known[i, row] * grows

    values, after = np.zeros((count, row_count)), np.ones((count, row_count))
    for i in range(count - 1, -1, -1):
        for size in range(i + 1):
            for row in range(row_count):
                weight = before[i, size, row] * after[size, row]
                values[i, row] += weight * (known[i, row] - unknown[i])
        for size in range(i):
            stays, grows = _subset_weights(i - 1, size)
            for row in range(row_count):
                after[size, row] *= unknown[i] * stays
                after[size, row] += after[size + 1, row] * known[i, row] * grows
    return values


@cached_njit()
def _subset_weights(count: int, size: int) -> tuple[float, float]:
    """Two factors that update Shapley's weight for a subset of `size` out of `count` features.

    With one more feature, the first applies if it stays out of the subset, the second if it joins.
    """
    return (count + 1 - size) / (count + 2), (size + 1) / (count + 2)
