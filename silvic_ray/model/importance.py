"""How much of a model's work each input does."""

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.forest import Forest


def gain_shares(forest: Forest) -> NDArray[np.float64]:
    """Each input's share of the variance that the splits explain.

    A split's gain is the squared gap between the mean leaf values of its two sides, weighted by
    their covers. A model with no covers weights all leaves equally.
    """
    sizes, count = np.diff(forest.split_starts), len(forest.feature)
    first_split = np.repeat(forest.split_starts[:-1], sizes)
    first_leaf = count + np.repeat(forest.leaf_starts[:-1], sizes)
    # These arrays have every split and then every leaf.
    left, right = (
        np.where(c >= 0, first_split + c, first_leaf + ~c) for c in (forest.left, forest.right)
    )
    covers = np.ones(len(forest.leaf_values)) if forest.leaf_covers is None else forest.leaf_covers
    weights = np.append(np.zeros(count), covers)
    means = np.vstack([np.zeros((count, forest.leaf_width), np.float32), forest.leaf_values])

    by_depth, gains = [forest.split_starts[:-1][sizes > 0]], np.zeros(count)
    while len(splits := by_depth[-1]):
        children = np.append(left[splits], right[splits])
        by_depth.append(children[children < count])
    for splits in reversed(by_depth):
        low, high = left[splits], right[splits]
        weights[splits] = weights[low] + weights[high]
        share = weights[high] / np.where(weights[splits] > 0, weights[splits], 1)
        gap = means[high].astype(np.float64) - means[low]
        means[splits] = means[low] + share[:, None] * gap
        gains[splits] = weights[low] * share * (gap**2).sum(axis=1)
    totals = np.bincount(forest.player, gains, len(forest.features) + 1)
    totals = forest.shares(totals) if forest.shares else totals
    return np.asarray(totals[:-1] / (totals.sum() or 1))
