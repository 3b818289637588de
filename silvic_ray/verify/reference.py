"""The reference: a plain walk of a `Forest`. Every device must match it, bit for bit.

It uses neither the devices' feature encoder nor their kernels, so that it cannot share their
faults. Each quantity that a device computes has a function of the same name here.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit
from silvic_ray.model.forest import ZERO_BAND, Forest
from silvic_ray.model.precision import float64_sum
from silvic_ray.verify.shapley import add_tree

# Every tree reads these rows again, so they should stay in the processor's cache.
_ROWS_AT_ONCE = 2000
# For SHAP values, each row takes memory for the square of a path's length.
_SHAP_ROWS_AT_ONCE = 32

Offsets = NDArray[np.float64] | None
"""Shape (rows, outputs), already rounded as the library rounds them."""


class _Trees(NamedTuple):
    """What the walk reads of a `Forest`, in a form that Numba takes."""

    split_starts: NDArray[np.int64]
    tree_output: NDArray[np.int32]
    leaf_values: NDArray[Any]
    feature: NDArray[np.int32]
    threshold: NDArray[np.float64]
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    missing_left: NDArray[np.bool_]
    zero_is_missing: NDArray[np.bool_]
    category_set: NDArray[np.int32]
    set_starts: NDArray[np.int64]
    set_words: NDArray[np.uint32]


def raw_scores(
    forest: Forest, values: Sequence[NDArray[Any]] | NDArray[Any], offsets: Offsets = None
) -> NDArray[np.float32]:
    """Raw scores, of shape (rows, outputs), for one array of values per feature."""
    scores = np.tile(forest.base, (len(values[0]), 1))
    if offsets is not None and forest.offset_replaces_base:
        scores, offsets = offsets.astype(np.float32), None
    _add_trees(forest, forest.leaf_values, values, scores)
    with np.errstate(all="ignore"):
        return scores if offsets is None else (scores + offsets).astype(np.float32)


def float64_scores(
    forest: Forest, values: Sequence[NDArray[Any]] | NDArray[Any], offsets: Offsets = None
) -> NDArray[np.float64]:
    """Raw scores as the training library adds them, in shape (rows, outputs)."""
    terms = float64_sum(forest)
    sums = np.tile(terms.start, (len(values[0]), 1))
    _add_trees(forest, terms.leaf_values, values, sums)
    with np.errstate(all="ignore"):
        sums = sums * terms.scale + terms.shift
        return sums if offsets is None else sums + offsets


def _add_trees(forest: Forest, leaf_values: Any, values: Any, sums: NDArray[Any]) -> None:
    trees = _trees(forest)._replace(leaf_values=leaf_values)
    no_leaves = np.zeros((0, 0), np.int32)
    for rows, columns in _in_slices(values, _ROWS_AT_ONCE):
        if forest.linear:
            reached = leaves(forest, columns) + forest.leaf_starts[:-1]
            by_tree = _linear_values(tuple(forest.linear), leaf_values, ZERO_BAND, columns, reached)
            with np.errstate(all="ignore"):
                for output, of_tree in zip(forest.tree_output, by_tree.astype(sums.dtype)):
                    sums[rows, output] += of_tree
        else:
            _walk(trees, ZERO_BAND, forest.rules.lowest_category, columns, sums[rows], no_leaves)


@cached_njit()
def _linear_values(
    linear: Any, leaf_values: Any, zero_band: float, columns: Any, reached: Any
) -> Any:
    """Each row's value in each tree, in shape (trees, rows)."""
    constants, term_starts, features, coefficients = linear
    result = np.empty(reached.T.shape)
    for (tree, row), leaf in np.ndenumerate(reached.T):
        result[tree, row] = constants[leaf]
        for term in range(term_starts[leaf], term_starts[leaf + 1]):
            x = columns[features[term], row]
            if np.isnan(x):
                result[tree, row] = leaf_values[leaf, 0]
                break
            result[tree, row] += coefficients[term] * (x if abs(x) > zero_band else 0.0)
    return result


def leaves(forest: Forest, values: Sequence[NDArray[Any]] | NDArray[Any]) -> NDArray[np.int32]:
    """Each row's leaf in each tree, as `Forest` numbers a tree's leaves. Shape (rows, trees)."""
    return walk(forest, values, keep_leaves=True)[1]


def contributions(
    forest: Forest, values: Sequence[NDArray[Any]] | NDArray[Any]
) -> NDArray[np.float64]:
    """SHAP values of the raw scores, in shape (rows, outputs, features + 1), with the bias last.

    A device's values may differ from these by `tolerance.contribution_tolerance`.
    """
    covers, leaf_values = forest.required_covers(), forest.exact_leaf_values
    trees = _trees(forest)
    sums = np.zeros((len(values[0]), forest.output_count, len(forest.features) + 1))
    sums[:, :, -1] = forest.exact_base
    for rows, columns in _in_slices(values, _SHAP_ROWS_AT_ONCE):
        for tree, output in enumerate(forest.tree_output):
            splits = slice(*forest.split_starts[tree : tree + 2])
            tree_leaves = slice(*forest.leaf_starts[tree : tree + 2])
            outputs = slice(output, output + forest.leaf_width)
            add_tree(
                forest.split_players[splits],
                forest.left[splits],
                forest.right[splits],
                covers.splits[splits],
                covers.leaves[tree_leaves],
                leaf_values[tree_leaves],
                _goes_left(trees, forest.rules.lowest_category, splits, columns),
                sums[rows, outputs],
            )
    return sums


def walk(
    forest: Forest, values: Sequence[NDArray[Any]] | NDArray[Any], keep_leaves: bool = False
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Raw scores and, if asked for, the leaf that each row reaches in each tree."""
    row_count = len(values[0])
    scores = np.tile(forest.base, (row_count, 1))
    leaves = np.zeros((row_count if keep_leaves else 0, forest.tree_count), np.int32)
    trees = _trees(forest)
    for rows, columns in _in_slices(values, _ROWS_AT_ONCE):
        _walk(trees, ZERO_BAND, forest.rules.lowest_category, columns, scores[rows], leaves[rows])
    return scores, leaves


def _trees(forest: Forest) -> _Trees:
    return _Trees(*(getattr(forest, name) for name in _Trees._fields))


def _in_slices(
    values: Sequence[NDArray[Any]] | NDArray[Any], size: int
) -> Iterator[tuple[slice, NDArray[np.float64]]]:
    for start in range(0, len(values[0]), size):
        rows = slice(start, start + size)
        yield rows, np.array([column[rows] for column in values], np.float64)


def _goes_left(trees: _Trees, lowest_category: float, splits: slice, columns: Any) -> Any:
    """Whether each row would go left at each split, in shape (splits, rows).

    Each split is walked as a tree of its own, so that the rules of a split are written only once.
    """
    count, row_count = splits.stop - splits.start, columns.shape[1]
    per_split = ("feature", "threshold", "missing_left", "zero_is_missing", "category_set")
    stumps = trees._replace(
        split_starts=np.arange(count + 1),
        tree_output=np.zeros(count, np.int32),
        leaf_values=np.zeros((2 * count, 0), np.float32),
        left=np.full(count, ~0, np.int32),
        right=np.full(count, ~1, np.int32),
        **{name: getattr(trees, name)[splits] for name in per_split},
    )
    no_scores = np.zeros((row_count, 0), np.float32)
    sides = np.empty((row_count, count), np.int32)
    _walk(stumps, ZERO_BAND, lowest_category, columns, no_scores, sides)
    return np.ascontiguousarray(sides.T == 0)


@cached_njit()
def _walk(
    trees: _Trees, zero_band: float, lowest_category: float, columns: Any, scores: Any, leaves: Any
) -> None:
    """Take all rows down each tree together, one split at a time.

    One row's steps must wait for each other, but the processor overlaps those of different rows.
    Indexes are unsigned, which avoids Numba's test for negative ones.
    """
    row_count = len(scores)
    node = np.empty(row_count, np.int32)  # Each row's split or, once negative, its `~leaf`.
    walking = np.empty(row_count, np.uint64)  # The rows that have not reached a leaf come first.
    for tree in range(len(trees.tree_output)):
        first = trees.split_starts[tree]
        has_splits = trees.split_starts[tree + 1] > first
        for row in range(row_count):
            node[row] = 0 if has_splits else ~0
            walking[row] = row
        walking_count = row_count if has_splits else 0
        while walking_count:
            still_walking = 0
            for i in range(walking_count):
                row = walking[i]
                split = uint64(first + node[row])
                x = columns[uint64(trees.feature[split]), row]
                if np.isnan(x) or (trees.zero_is_missing[split] and abs(x) <= zero_band):
                    goes_left = trees.missing_left[split]
                elif trees.category_set[split] < 0:
                    goes_left = x <= trees.threshold[split]
                else:
                    start = trees.set_starts[trees.category_set[split]]
                    bit_count = 32 * (trees.set_starts[trees.category_set[split] + 1] - start)
                    goes_left = False
                    if lowest_category <= x < bit_count and bit_count > 0:
                        goes_left = (
                            trees.set_words[start + int(x) // 32] >> (int(x) % 32)
                        ) & 1 == 1
                left, right = trees.left[split], trees.right[split]
                node[row] = left if goes_left else right
                # Keep the row if it is still at a split, with no branch to mispredict.
                walking[uint64(still_walking)] = row
                still_walking += node[row] >= 0
            walking_count = still_walking
        for k in range(trees.leaf_values.shape[1]):
            output = uint64(trees.tree_output[tree] + k)
            for row in range(row_count):
                scores[row, output] += trees.leaf_values[uint64(first + tree + ~node[row]), k]
        for row in range(len(leaves)):
            leaves[row, tree] = ~node[row]
