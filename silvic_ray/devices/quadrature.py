"""Restate a forest as the tables from which any device's kernel finds SHAP values by quadrature.

An *edge* leads from a split to a child. Within a tree, split `s` has the edges `2 * s` (left) and
`2 * s + 1` (right). An edge's *share* is its child's cover over its split's cover.

A path may test one feature twice. To find a split's *earlier edge*, go up to its nearest ancestor
that tests the same feature, and take that ancestor's edge toward the split. If there is no such
ancestor, there is no earlier edge. Both edges of a split have that split's earlier edge.

Take the path from the root to one leaf. Each feature on it has its own `z`, `o` and `f`: `z` is the
product of the shares of the path's edges that test the feature, `o` is 1 if the row takes all of
those edges and 0 if not, and `f(t) = z + t * (o - z)`. With `value` for the leaf's value, the leaf
adds this to a feature's contribution:

    value * (o - z) * (the integral from 0 to 1 of the product of every other feature's f(t))

The integrand is a polynomial, so Gauss-Legendre quadrature is exact with half as many *points* as
a path has distinct features (Quadrature-TreeSHAP, arXiv 2605.04497).

A row *follows* an edge if it would take that edge and every edge above it that tests the same
feature. So each edge has three cases: the row follows it; the row follows its earlier edge (or
there is none) but *strays* here; or the row has *strayed* already, and follows neither. For each
point, a kernel computes:

    product[root] = 1
    going down:  product[child] = product[split] * (FOLLOWS_FACTOR if the row follows the edge,
                                                    STRAYS_FACTOR if it strays here,
                                                    STRAYED_FACTOR if it has strayed already)
    going up:    total[leaf] = product[leaf] * leaf_values[leaf]
                 total[split] = total[left child] + total[right child]
    each edge:   contribution[feature] += total[child] * (FOLLOWS_WEIGHT if the row follows it,
                                                          STRAYS_WEIGHT if it strays here,
                                                          0 if it has strayed already)

Only `leaf_values` depends on the output, so all of a tree's outputs use the same tables.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.nodes import child_nodes
from silvic_ray.jit import cached_njit
from silvic_ray.model.extras import Covers
from silvic_ray.model.forest import Forest, starts_of

FOLLOWS_FACTOR, STRAYS_FACTOR, STRAYED_FACTOR, FOLLOWS_WEIGHT, STRAYS_WEIGHT = range(5)
CELL_SHAPE = (2, 5)
"""A *cell* is for one split and one point: the five numbers above, for each of the two edges."""
CELL_BYTES = 40
NO_EDGE = -1


@dataclass(frozen=True, eq=False)
class Quadrature:
    """Arrays are in the forest's order. They number splits and edges within each tree."""

    split_starts: NDArray[np.int64]
    point_counts: NDArray[np.int64]
    """For each tree; 0 if it has no splits."""
    cell_starts: NDArray[np.int64]
    """Tree `t` has the cells `cell_starts[t]:cell_starts[t + 1]`, split by split."""
    preorder: NDArray[np.int32]
    """Each tree's splits, depth first: a split, those to its left, then those to its right."""
    earlier_edge: NDArray[np.int32]
    """For each split, the number of its earlier edge, or NO_EDGE if it has none."""
    shares: NDArray[np.float64]
    """Shape (splits, 2)."""
    leaf_values: NDArray[np.float32]
    """The forest's leaf values, usually less their tree's mean: see `_centred`."""
    bias: NDArray[np.float32]
    """For each output, the raw score that is expected when no feature is known."""

    def tree_ranges(self, max_bytes: int) -> Iterator[range]:
        """All trees, in ranges whose tables fit `max_bytes`. A larger tree has its own range."""
        first, max_cells = 0, max_bytes // CELL_BYTES
        while first < len(self.point_counts):
            cell_limit = self.cell_starts[first] + max_cells
            last_fitting_end = int(np.searchsorted(self.cell_starts, cell_limit, "right")) - 1
            end = max(last_fitting_end, first + 1)
            yield range(first, end)
            first = end

    def tables(self, trees: range) -> NDArray[np.float32]:
        """The cells of consecutive trees, in shape (cells, 2, 5).

        Point `p` of split `s` of tree `t` is cell
        `cell_starts[t] - cell_starts[trees.start] + s * point_counts[t] + p`.
        """
        counts = self.point_counts[trees.start : trees.stop]
        distinct, which = np.unique(counts, return_inverse=True)
        rules = np.concatenate([_gauss_legendre(count) for count in distinct.tolist()])
        cell_count = self.cell_starts[trees.stop] - self.cell_starts[trees.start]
        cells = np.empty((cell_count, *CELL_SHAPE), np.float32)
        _fill_cells(
            self.split_starts[trees.start : trees.stop + 1],
            self.preorder,
            self.earlier_edge,
            self.shares,
            counts,
            starts_of(distinct)[which],
            rules,
            cells,
        )
        return cells


def build_quadrature(forest: Forest) -> Quadrature:
    """Everything but the tables, which are far larger. Raises ModelError if there are no covers."""
    covers, sizes = forest.required_covers(), np.diff(forest.split_starts)
    children = np.column_stack([forest.left, forest.right])
    shares = _shares(forest, covers)
    preorder, earlier_edge = np.empty((2, len(children)), np.int32)
    feature_counts = np.zeros(forest.tree_count, np.int64)
    reach = np.ones(len(forest.leaf_values))
    _trace_paths(
        forest.split_starts,
        forest.split_players,
        children,
        shares,
        preorder,
        earlier_edge,
        feature_counts,
        reach,
    )
    values = forest.exact_leaf_values
    means = np.add.reduceat(reach[:, None] * values, forest.leaf_starts[:-1])
    bias = forest.exact_base.copy()
    np.add.at(bias, forest.tree_output[:, None] + np.arange(forest.leaf_width), means)
    point_counts = (feature_counts + 1) // 2
    with np.errstate(over="ignore"):
        return Quadrature(
            split_starts=forest.split_starts,
            point_counts=point_counts,
            cell_starts=starts_of(sizes * point_counts),
            preorder=preorder,
            earlier_edge=earlier_edge,
            shares=shares,
            leaf_values=_centred(forest, values, means, shares).astype(np.float32),
            bias=bias.astype(np.float32),
        )


def _shares(forest: Forest, covers: Covers) -> NDArray[np.float64]:
    """Each edge's share. If a split's cover is 0, both edges get 0.5, as in XGBoost."""
    below, above = np.concatenate(covers)[child_nodes(forest)], covers.splits[:, None]
    shares = np.full(below.shape, 0.5)
    np.divide(below, above, out=shares, where=above > 0)
    return shares


def _centred(
    forest: Forest,
    values: NDArray[np.float64],
    means: NDArray[np.float64],
    shares: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Each tree's leaf values less their mean, so that a large mean costs no float32 precision.

    That changes no contribution if each split's shares add up to 1. A tree with a split whose
    shares do not add up to 1 keeps its values.
    """
    uneven_before = starts_of(np.abs(shares.sum(axis=1) - 1) > 1e-12)
    is_even = np.diff(uneven_before[forest.split_starts]) == 0
    centres = np.repeat(means * is_even[:, None], np.diff(forest.leaf_starts), axis=0)
    return np.asarray(values - centres)


@cache
def _gauss_legendre(count: int) -> NDArray[np.float64]:
    """Shape (count, 2): each point from 0 to 1, and its weight."""
    if not count:
        return np.zeros((0, 2))
    points, weights = np.polynomial.legendre.leggauss(count)
    return np.column_stack([(points + 1) / 2, weights / 2])


@cached_njit()
def _trace_paths(
    split_starts: Any,
    feature: Any,
    children: Any,
    shares: Any,
    preorder: Any,
    earlier_edge: Any,
    feature_counts: Any,
    reach: Any,
) -> None:
    """Fill the last four arrays.

    For each tree, `feature_counts` gets the largest number of distinct features on any path from
    the root to a leaf. `reach` gets the product of the shares above each leaf.
    """
    largest = np.diff(split_starts).max() + 1
    pending, edge_above, features_seen = np.empty((3, largest), np.int64)
    split_reach = np.empty(largest)
    for tree in range(len(feature_counts)):
        first = split_starts[tree]
        pending[0], pending_count = 0, 1  # A stack of splits, which starts with the root.
        edge_above[0] = NO_EDGE
        features_seen[0] = 0
        split_reach[0] = 1.0
        for place in range(first, split_starts[tree + 1]):
            pending_count -= 1
            split = preorder[place] = pending[pending_count]
            edge = edge_above[split]
            while edge != NO_EDGE and feature[first + edge // 2] != feature[first + split]:
                edge = edge_above[edge // 2]
            earlier_edge[first + split] = edge
            features_seen[split] += edge == NO_EDGE
            feature_counts[tree] = max(feature_counts[tree], features_seen[split])
            for side in (1, 0):
                child = children[first + split, side]
                child_reach = split_reach[split] * shares[first + split, side]
                if child < 0:
                    reach[first + tree + ~child] = child_reach
                else:
                    edge_above[child], features_seen[child] = 2 * split + side, features_seen[split]
                    split_reach[child] = child_reach
                    pending[pending_count] = child
                    pending_count += 1


@cached_njit(error_model="numpy")
def _fill_cells(
    split_starts: Any,
    preorder: Any,
    earlier_edge: Any,
    shares: Any,
    point_counts: Any,
    rule_starts: Any,
    rules: Any,
    cells: Any,
) -> None:
    """Fill `cells` with the factors and weights that the module's docstring describes.

    A path's product must hold one `f(t)` for each feature, however often the path tests it. So an
    edge's factor divides out its earlier edge's `f(t)`, and its weight subtracts that edge's
    weight term. With `old_` for the earlier edge's values (all 1 if there is no earlier edge), and
    `w` for the point's Gauss-Legendre weight:

        factor = f(t) / old_f(t)
        weight = w * ((o - z) / f(t) - (old_o - old_z) / old_f(t))

    Points lie strictly between 0 and 1, so no divisor is 0, even if a share is 0.
    """
    edge_z = np.empty(2 * np.diff(split_starts).max())
    first_cell = 0
    for tree in range(len(point_counts)):
        first, end = split_starts[tree], split_starts[tree + 1]
        point_count = point_counts[tree]
        for split in preorder[first:end]:
            earlier = earlier_edge[first + split]
            old_z = 1.0 if earlier == NO_EDGE else edge_z[earlier]
            for side in range(2):
                share = shares[first + split, side]
                z = edge_z[2 * split + side] = old_z * share
                for point in range(point_count):
                    t, weight = rules[rule_starts[tree] + point]
                    old_f, f = old_z + t * (1 - old_z), z + t * (1 - z)
                    old_slope = (1 - old_z) / old_f
                    cell = first_cell + split * point_count + point
                    cells[cell, side, FOLLOWS_FACTOR] = f / old_f
                    cells[cell, side, STRAYS_FACTOR] = z * (1 - t) / old_f
                    cells[cell, side, STRAYED_FACTOR] = share
                    cells[cell, side, FOLLOWS_WEIGHT] = weight * ((1 - z) / f - old_slope)
                    cells[cell, side, STRAYS_WEIGHT] = weight * (-1 / (1 - t) - old_slope)
        first_cell += (end - first) * point_count
