"""The reference's contributions are Shapley values, by the definition."""

from dataclasses import replace
from itertools import combinations
from math import comb

import numpy as np
import pytest

from silvic_ray.errors import ModelError
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from silvic_ray.verify.tolerance import contribution_tolerance, sum_tolerance
from tests.forests import COVER_SHAPES, random_forest


def goes_left(forest, values):
    """Whether each row goes left at each split, found by making each split a tree of its own."""
    count = len(forest.feature)
    stumps = replace(
        forest,
        split_starts=np.arange(count + 1),
        tree_output=np.zeros(count, int),
        round_starts=np.arange(count + 1),
        left=np.full(count, ~0),
        right=np.full(count, ~1),
        leaf_values=np.zeros((2 * count, 1)),
    )
    return reference.leaves(stumps, values) == 0


def expected_scores(forest, lefts, known):
    covers, scores = forest.covers(), np.tile(forest.exact_base, (len(lefts), 1))

    def below(tree, node):
        """The node's cover, and the mean of the leaves that each row reaches from it."""
        if node < 0:
            leaf = forest.leaf_starts[tree] + ~node
            return covers.leaves[leaf], forest.exact_leaf_values[leaf]
        split = forest.split_starts[tree] + node
        cover = covers.splits[split]
        left_cover, left = below(tree, forest.left[split])
        right_cover, right = below(tree, forest.right[split])
        if forest.feature[split] in known:
            return cover, np.where(lefts[:, split, None], left, right)
        if cover == 0:
            return cover, (left + right) / 2
        return cover, (left_cover * left + right_cover * right) / cover

    for tree, output in enumerate(forest.tree_output):
        root = 0 if forest.split_starts[tree + 1] > forest.split_starts[tree] else ~0
        scores[:, output : output + forest.leaf_width] += below(tree, root)[1]
    return scores


def brute_force(forest, values):
    count, lefts = len(forest.features), goes_left(forest, values)
    subsets = [frozenset(s) for size in range(count + 1) for s in combinations(range(count), size)]
    worth = {known: expected_scores(forest, lefts, known) for known in subsets}
    shapley = [
        sum(
            (worth[known | {feature}] - worth[known]) / (count * comb(count - 1, len(known)))
            for known in subsets
            if feature not in known
        )
        for feature in range(count)
    ]
    return np.stack([*shapley, worth[frozenset()]], axis=2)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"categorical": 2, "zero_missing": 0.5},
        {"uncovered": 0.6},
        {"outputs": 2},
        {"outputs": 4, "leaf_width": 2},
        {"chain": True, "leaves": 25},
    ],
    ids=str,
)
def test_contributions_are_shapley_values(shape):
    forest = random_forest(3, **{"trees": 6, "leaves": (1, 14), "features": 5} | shape)
    values = probe_values(forest, 40)
    got = reference.contributions(forest, values)
    np.testing.assert_allclose(got, brute_force(forest, values), rtol=0, atol=1e-11, strict=True)


@pytest.mark.parametrize("shape", COVER_SHAPES)
def test_they_add_up_to_the_leaves_reached_even_on_long_paths(shape):
    forest = random_forest(**COVER_SHAPES[shape])
    values = probe_values(forest, 5)
    reached = forest.leaf_starts[:-1] + reference.leaves(forest, values)
    want = forest.exact_base + forest.exact_leaf_values[reached].sum(axis=1)
    got = reference.contributions(forest, values).sum(axis=2)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-10)


def test_a_model_with_no_covers_is_refused():
    forest = random_forest().without_extras()
    with pytest.raises(ModelError, match="this test model stores no usable covers"):
        reference.contributions(forest, probe_values(forest, 1))


def test_the_tolerance_is_small_and_is_zero_for_a_feature_that_is_not_read():
    forest = random_forest(features=200, outputs=2)
    allowed = contribution_tolerance(forest)
    np.testing.assert_array_equal(np.flatnonzero(allowed[:, :-1].any(axis=0)), forest.used_features)
    largest = np.abs(reference.contributions(forest, probe_values(forest, 50))).max()
    assert max(allowed.max(), sum_tolerance(forest).max()) < 1e-4 * largest
