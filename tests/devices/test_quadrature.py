"""The quadrature's tables, used just as their module says, give the reference's contributions."""

from dataclasses import replace

import numpy as np
import pytest

from silvic_ray.devices.quadrature import NO_EDGE, build_quadrature
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from silvic_ray.verify.tolerance import contribution_tolerance
from tests.forests import COVER_SHAPES, SHAPES, assert_within, random_forest
from tests.verify.test_shapley import goes_left


def by_tables(forest, values):
    quadrature, lefts = build_quadrature(forest), goes_left(forest, values)
    sums = np.zeros((len(lefts), forest.output_count, len(forest.features) + 1), np.float32)
    sums[:, :, -1] = quadrature.bias

    def total(tree, cells, follows, node, product):
        """Shape (rows, points, leaf width)."""
        if node < 0:
            return product[:, :, None] * quadrature.leaf_values[forest.leaf_starts[tree] + ~node]
        split, output, both = forest.split_starts[tree] + node, forest.tree_output[tree], 0
        earlier = follows[quadrature.earlier_edge[split]]
        for side, child in enumerate((forest.left[split], forest.right[split])):
            here = follows[2 * node + side] = earlier & (lefts[:, split, None] != side)
            numbers = cells[node, :, side].T
            factor = np.select([here, earlier], numbers[:2], numbers[2])
            weight = np.select([here, earlier], numbers[3:], np.float32(0))
            below = total(tree, cells, follows, child, product * factor)
            gain = (below * weight[:, :, None]).sum(axis=1)
            sums[:, output : output + forest.leaf_width, forest.feature[split]] += gain
            both = both + below
        return both

    for tree in np.flatnonzero(quadrature.point_counts):
        cells = quadrature.tables(range(tree, tree + 1))
        cells = cells.reshape(-1, quadrature.point_counts[tree], 2, 5)
        total(tree, cells, {NO_EDGE: np.True_}, 0, np.float32(1))
    return sums


@pytest.mark.parametrize("shape", ["numeric", "vector_leaves", *COVER_SHAPES])
def test_the_tables_give_the_contributions(shape):
    forest = random_forest(**(SHAPES | COVER_SHAPES)[shape])
    values = probe_values(forest, 8)
    want = reference.contributions(forest, values)
    assert_within(by_tables(forest, values), want, contribution_tolerance(forest))


def test_covers_need_not_add_up():
    forest = random_forest()
    forest = replace(forest, leaf_covers=forest.leaf_covers * 0.9)
    values = probe_values(forest, 8)
    want = reference.contributions(forest, values)
    assert_within(by_tables(forest, values), want, contribution_tolerance(forest))


def test_a_large_mean_costs_no_precision():
    forest = random_forest()
    raised = forest.exact_leaf_values + 1e7
    values = probe_values(forest, 8)
    got = by_tables(replace(forest, leaf_values=raised, float64_leaf_values=raised), values)
    want = reference.contributions(forest, values)
    assert_within(got[..., :-1], want[..., :-1], contribution_tolerance(forest)[:, :-1])


@pytest.mark.parametrize("max_bytes", [0, 3000, 1 << 30])
def test_ranges_of_trees_make_up_the_whole_table(max_bytes):
    forest = random_forest(trees=30)
    quadrature = build_quadrature(forest)
    ranges = list(quadrature.tree_ranges(max_bytes))
    tables = [quadrature.tables(trees) for trees in ranges]
    assert [tree for trees in ranges for tree in trees] == list(range(30))
    assert all(t.nbytes <= max_bytes or len(trees) == 1 for t, trees in zip(tables, ranges))
    np.testing.assert_array_equal(np.concatenate(tables), quadrature.tables(range(30)))
