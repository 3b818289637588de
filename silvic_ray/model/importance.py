"""How much of a model's work each input does."""

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.depths import from_leaves_up
from silvic_ray.model.forest import Forest


def gain_shares(forest: Forest) -> NDArray[np.float64]:
    """Each input's share of the variance that the splits explain.

    A split's gain is `gap**2 * l * r / (l + r)`. `l` and `r` are the covers of its two sides, and
    `gap` is the difference between their mean leaf values, each weighted by the leaves' covers.
    If the model has no covers, each leaf's cover is 1.
    """
    split_count = len(forest.feature)
    covers = np.ones(len(forest.leaf_values)) if forest.leaf_covers is None else forest.leaf_covers
    # These two arrays have every split and then every leaf.
    weights = np.append(np.zeros(split_count), covers)
    means = np.vstack([np.zeros((split_count, forest.leaf_width), np.float32), forest.leaf_values])

    gains = np.zeros(split_count)
    for splits, left, right in from_leaves_up(forest.split_starts, forest.left, forest.right):
        weights[splits] = weights[left] + weights[right]
        right_share = weights[right] / np.where(weights[splits] > 0, weights[splits], 1)
        gap = means[right].astype(np.float64) - means[left]
        means[splits] = means[left] + right_share[:, None] * gap
        gains[splits] = weights[left] * right_share * (gap**2).sum(axis=1)
    # `shares` expects one more item at the end, for SHAP's bias.
    totals = np.bincount(forest.split_players, weights=gains, minlength=len(forest.features) + 1)
    if forest.shares:
        totals = forest.shares(totals)
    return np.asarray(totals[:-1] / (totals.sum() or 1))
