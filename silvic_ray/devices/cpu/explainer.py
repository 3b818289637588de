"""Compute contributions on the CPU, a range of trees and a tile of rows at a time."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.devices.base import Values
from silvic_ray.devices.cpu.aligned import aligned_zeros
from silvic_ray.devices.cpu.patterns import pattern_tables
from silvic_ray.devices.encoder import Encoder
from silvic_ray.devices.quadrature import CELL_BYTES, build_quadrature
from silvic_ray.kernels.cpu.explain import (
    EXPLAIN_ROWS,
    WORD_ROWS,
    ExplainProgram,
    explain,
    order_visits,
)
from silvic_ray.kernels.cpu.patterns import look_up
from silvic_ray.kernels.cpu.walk import WalkProgram
from silvic_ray.model.forest import Forest

# Larger tables than this are not kept. Each call then makes them again, a range at a time.
_KEPT_TABLE_BYTES = 256 << 20
_RANGE_TABLE_BYTES = 32 << 20

_BoundKernel = Callable[..., None]
"""A kernel, with its tables for some of the trees."""


class Explainer:
    """Holds the kernel's program and tables. Safe to share between threads."""

    def __init__(self, forest: Forest, encoder: Encoder, walk_program: WalkProgram) -> None:
        self._quadrature = quadrature = build_quadrature(forest)
        self._encoder = encoder
        self._row_shape = (forest.output_count, len(forest.features) + 1)
        split_count = len(forest.feature)
        visits, frame = np.empty(2 * split_count, np.int32), np.empty(split_count, np.int32)
        order_visits(forest.split_starts, forest.left, forest.right, visits, frame)
        self._program = ExplainProgram(
            plane_starts=walk_program.plane_starts,
            split_starts=forest.split_starts,
            tree_output=forest.tree_output,
            point_counts=quadrature.point_counts,
            tests=walk_program.nodes[1:],
            goes_right=walk_program.goes_right,
            feature=forest.split_players,
            left=forest.left,
            right=forest.right,
            earlier_edge=quadrature.earlier_edge,
            visits=visits,
            frame=frame,
            leaf_values=quadrature.leaf_values,
        )
        self._kept: list[_BoundKernel] = []
        if (patterns := pattern_tables(self._program, quadrature)) is not None:
            self._kept = [partial(look_up, program=self._program, tables=patterns)]
        elif CELL_BYTES * quadrature.cell_starts[-1] <= _KEPT_TABLE_BYTES:
            self._kept = [self._kernel_for(range(forest.tree_count))]

    def _kernel_for(self, trees: range) -> _BoundKernel:
        bounds, tables = (trees.start, trees.stop), self._quadrature.tables(trees)
        return partial(explain, program=self._program, trees=bounds, tables=tables)

    def contributions(self, values: Values) -> NDArray[np.float32]:
        columns = InPlaceValues.of(values)
        result = np.empty((columns.row_count, *self._row_shape), np.float32)
        if not len(result):
            return result
        tile_rows = min(EXPLAIN_ROWS, -(-len(result) // WORD_ROWS) * WORD_ROWS)
        planes = aligned_zeros((self._encoder.plane_count, tile_rows), np.uint8)
        sums = aligned_zeros((*self._row_shape, tile_rows), np.float32)
        tree_ranges = self._quadrature.tree_ranges(_RANGE_TABLE_BYTES)
        kernels = self._kept or map(self._kernel_for, tree_ranges)
        for number, kernel in enumerate(kernels):
            for start in range(0, len(result), tile_rows):
                target = result[start : start + tile_rows].transpose(1, 2, 0)
                rows = target.shape[2]
                self._encoder.encode(columns, start, rows, planes)
                # The kernel adds to the sums so far, so dividing the trees into ranges does not
                # change the result's bits.
                sums[:, :, :rows] = 0 if number == 0 else target
                kernel(planes, rows, sums=sums)
                target[...] = sums[:, :, :rows]
        result[:, :, -1] = self._quadrature.bias
        return result
