"""How much of a model's work each input does."""

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.depths import from_leaves_up
from silvic_ray.model.forest import Forest


def gain_shares(forest: Forest) -> NDArray[np.float64]:
    """Each input's share of the variance that the splits explain.

    A split's gain is the squared gap between the mean leaf values of its two sides, weighted by
    their covers. A model with no covers weights all leaves equally.
    """
    count = len(forest.feature)
    covers = np.ones(len(forest.leaf_values)) if forest.leaf_covers is None else forest.leaf_covers
    # These two arrays have every split and then every leaf.
    weights = np.append(np.zeros(count), covers)
    means = np.vstack([np.zeros((count, forest.leaf_width), np.float32), forest.leaf_values])

    gains = np.zeros(count)
    for splits, low, high in from_leaves_up(forest.split_starts, forest.left, forest.right):
        weights[splits] = weights[low] + weights[high]
        share = weights[high] / np.where(weights[splits] > 0, weights[splits], 1)
        gap = means[high].astype(np.float64) - means[low]
        means[splits] = means[low] + share[:, None] * gap
        gains[splits] = weights[low] * share * (gap**2).sum(axis=1)
    totals = np.bincount(forest.player, gains, len(forest.features) + 1)
    totals = forest.shares(totals) if forest.shares else totals
    return np.asarray(totals[:-1] / (totals.sum() or 1))
