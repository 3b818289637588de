"""How far contributions that were computed in float32 may be from the right ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.forest import Forest

# One float32 operation errs by at most this share of its result.
_ROUNDING = 2.0**-24
_LEAST_NORMAL = 2.0**-126


def contribution_tolerance(forest: Forest) -> NDArray[np.float64]:
    """The error allowed in any row's contributions, in shape (outputs, features + 1).

    A tree's *size* is the largest magnitude among its leaves, and a *rounding* is 2**-24 of that.
    Each tree that tests a feature adds `16 + 2 * depth + 4 * sqrt(n)` roundings to that feature's
    tolerance, where `n` counts the splits on the feature in all the output's trees. The depth is
    for the products and sums within the tree. The square root is for adding up `n` terms, whose
    errors mostly cancel; a bound for the worst case would hide real faults. A feature that no split
    reads must get exactly 0.
    """
    feature_count = len(forest.features)
    sizes, outputs = _tree_sizes(forest), _tree_outputs(forest)
    depths = np.maximum.reduceat(forest.leaf_depths, forest.leaf_starts[:-1])
    tree_of_split = np.repeat(np.arange(forest.tree_count), np.diff(forest.split_starts))
    # Each pair of a tree and a feature that it tests, as one number.
    pairs, split_counts = np.unique(
        tree_of_split * feature_count + forest.split_players, return_counts=True
    )
    tree, feature = np.divmod(pairs, feature_count)
    cells = outputs[tree], feature[:, None]

    terms, allowed = np.zeros((2, forest.output_count, feature_count + 1))
    np.add.at(terms, cells, split_counts[:, None])
    roundings = 16 + 2 * depths[tree, None] + 4 * np.sqrt(terms[cells])
    np.add.at(allowed, cells, roundings * (_ROUNDING * sizes[tree] + _LEAST_NORMAL))
    # The bias is found in float64, and rounded once.
    allowed[:, -1] = 2 * _ROUNDING * _largest_raw_scores(forest) + _LEAST_NORMAL
    return allowed


def sum_tolerance(forest: Forest) -> NDArray[np.float64]:
    """For each output, how far the sum of a row's contributions may be from its raw score.

    The raw score has errors of its own: each tree's addition rounds it, and all those roundings
    may go in the same direction.
    """
    additions = np.bincount(_tree_outputs(forest).ravel(), minlength=forest.output_count)
    of_raw_score = (additions + 1) * _ROUNDING * _largest_raw_scores(forest)
    return np.asarray(of_raw_score + np.linalg.norm(contribution_tolerance(forest), axis=1))


def of_inputs(forest: Forest, by_feature: NDArray[np.float64]) -> NDArray[np.float64]:
    """Contributions, or their tolerance, for the model's inputs rather than its trees' features."""
    return forest.shares(by_feature) if forest.shares else by_feature


def offset_tolerance(tree_count: int, offsets: NDArray[np.float64] | None) -> Any:
    """What offsets add to the tolerance of each row's sums and biases: shape (rows, outputs)."""
    return 0.0 if offsets is None else (tree_count + 2) * _ROUNDING * np.abs(offsets)


def _largest_raw_scores(forest: Forest) -> NDArray[np.float64]:
    largest = np.abs(forest.exact_base)
    np.add.at(largest, _tree_outputs(forest), _tree_sizes(forest))
    return largest


def _tree_sizes(forest: Forest) -> NDArray[np.float64]:
    """The largest magnitude among each tree's leaves, in shape (trees, leaf width)."""
    return np.maximum.reduceat(np.abs(forest.exact_leaf_values), forest.leaf_starts[:-1])


def _tree_outputs(forest: Forest) -> NDArray[np.int64]:
    """The outputs that each tree adds to, in shape (trees, leaf width)."""
    return forest.tree_output[:, None] + np.arange(forest.leaf_width)
