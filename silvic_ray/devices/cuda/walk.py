"""The routes of `walk.cu` and `spread.cu`, which can score any forest."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from silvic_ray.devices.cuda.planes import Planes
from silvic_ray.devices.cuda.route import Route
from silvic_ray.devices.cuda.runtime import WARP, Gpu
from silvic_ray.devices.cuda.trees import MAX_CHUNK_BYTES, pack_trees
from silvic_ray.model.forest import Forest, starts_of
from silvic_ray.model.precision import float64_sum

ROWS = 2
"""Rows for each thread. While one row waits for a load, the other can proceed."""

_MOST_WARPS = 32
# Each pair is the thread blocks on a multiprocessor, and the KiB of trees in each one's shared
# memory. With 0 KiB, the trees stay in global memory.
_WALK_SHAPES = ((1, 32), (2, 16), (4, 8), (2, 0))
# Trees below this size are always best in shared memory.
_SMALL_TREE_BYTES = 4 << 10
_TOTAL_THREADS = 128


class Walker:
    """Holds a forest's packed trees on the GPU.

    With `numbered`, every leaf holds its number, which `leaves_route` and `float64_route` need.
    """

    def __init__(self, gpu: Gpu, forest: Forest, planes: Planes, numbered: bool = False) -> None:
        self._gpu, self._forest = gpu, forest
        self._row_bytes = planes.row_bytes
        self._trees = trees = pack_trees(forest, planes, numbered)
        self._constants = {"ROWS": ROWS, **planes.constants, **trees.constants}
        leaf_values = forest.leaf_values[:0] if trees.leaves_inline else forest.leaf_values
        self._records, self._record_starts, self._leaf_values, self._base = gpu.upload(
            trees.records, trees.record_starts, leaf_values, forest.base
        )
        self._warp_bytes = ROWS * WARP * planes.row_bytes

    def score_routes(self) -> Iterator[Route]:
        yield from self._walk_routes()
        for codes_shared in self._places_for_codes():
            yield self._spread_route(codes_shared, "total", self._leaf_values, self._base)

    def float64_route(self) -> Route:
        terms = float64_sum(self._forest)
        start, values, shift = self._gpu.upload(terms.start, terms.leaf_values, terms.shift)
        codes_shared = self._places_for_codes()[0]
        return self._spread_route(codes_shared, "total_float64", start, values, terms.scale, shift)

    def leaves_route(self) -> Route:
        cupy, codes_shared = self._gpu.cupy, self._places_for_codes()[0]
        reach, wave_rows = self._reach(codes_shared)
        (first_leaves,) = self._gpu.upload(self._forest.leaf_starts[:-1].astype(np.int32))

        def queue(strips: Any, leaves: Any) -> None:
            cupy.subtract(reach(strips, len(leaves)).T, first_leaves.view(np.int32), out=leaves)

        return Route("leaves", queue, wave_rows, self._spread_row_bytes)

    def _walk_routes(self) -> Iterator[Route]:
        largest, shapes = self._trees.largest_bytes, set()
        for blocks, kib in _WALK_SHAPES:
            if kib:
                # A chunk must hold the largest tree, and need not hold more than the forest.
                chunk_bytes = max(min(kib << 10, len(self._trees.records)), largest)
            elif largest > _SMALL_TREE_BYTES:
                chunk_bytes = 0
            else:
                continue
            warps = (self._gpu.shared_bytes(blocks) - chunk_bytes) // self._warp_bytes
            if warps >= 2:
                shapes.add((min(warps, _MOST_WARPS), chunk_bytes))
        return (self._walk_route(*shape) for shape in sorted(shapes))

    def _walk_route(self, warps: int, chunk_bytes: int) -> Route:
        gpu, trees, forest = self._gpu, self._trees, self._forest
        constants = {
            **self._constants,
            "OUTPUT_VARIES": int(forest.tree_output.any()),
            "TREES_SHARED": int(chunk_bytes > 0),
        }
        kernel = gpu.compile("walk", ["trees.cuh", "walk.cu"], constants)
        chunk_starts = trees.chunk_starts(chunk_bytes or MAX_CHUNK_BYTES)
        tables = self._records, *gpu.upload(chunk_starts), self._leaf_values, self._base
        sizes = self._row_bytes, len(chunk_starts) - 1, chunk_bytes, trees.set_unit
        fixed_arguments = *tables, *np.array([*sizes, forest.output_count], np.uint32)
        threads, shared_bytes = warps * WARP, chunk_bytes + warps * self._warp_bytes

        def queue(strips: Any, scores: Any) -> None:
            blocks = -(-len(scores) // (threads * ROWS))
            arguments = strips, len(scores), scores, *fixed_arguments
            kernel((blocks,), (threads,), arguments, shared_mem=shared_bytes)

        wave_rows = gpu.resident_blocks(kernel, threads, shared_bytes) * threads * ROWS
        name = f"walk, {warps} warps, {chunk_bytes} bytes of trees"
        return Route(name, queue, wave_rows, self._row_bytes)

    def _places_for_codes(self) -> list[bool]:
        """The values of `codes_shared` to try: True for shared memory, and False for global."""
        if self._warp_bytes > self._gpu.shared_bytes():
            return [False]
        if self._warp_bytes <= self._gpu.shared_bytes(blocks=8):
            return [True]
        return [True, False]

    @property
    def _spread_row_bytes(self) -> int:
        return self._row_bytes + 4 * self._forest.tree_count

    def _compile_spread(self, name: str, codes_shared: bool) -> Any:
        constants = {**self._constants, "CODES_SHARED": int(codes_shared)}
        return self._gpu.compile(name, ["trees.cuh", "spread.cu"], constants)

    def _reach(self, codes_shared: bool) -> tuple[Any, int]:
        """Gives `reach(strips, rows)`, which returns `spread.cu`'s `reached`, and a wave's rows."""
        gpu, tree_count = self._gpu, self._forest.tree_count
        kernel = self._compile_spread("reach", codes_shared)
        shared_bytes = self._warp_bytes if codes_shared else 0
        # Wide rows leave room for few thread blocks, so each then needs more warps.
        warps = min(8 if shared_bytes <= gpu.shared_bytes(blocks=8) else _MOST_WARPS, tree_count)
        resident = gpu.resident_blocks(kernel, warps * WARP, shared_bytes)
        sizes = np.array([self._row_bytes, tree_count, self._trees.set_unit], np.uint32)
        fixed_arguments = self._records, self._record_starts, *sizes

        def reach(strips: Any, rows: int) -> Any:
            reached = gpu.cupy.empty((tree_count, rows), np.int32)
            row_blocks = -(-len(strips) // ROWS)
            # If the rows do not fill the GPU, more thread blocks share out the trees.
            tree_blocks = min(max(resident // row_blocks, 1), -(-tree_count // warps))
            arguments = strips, rows, reached, *fixed_arguments
            kernel((row_blocks, tree_blocks), (warps * WARP,), arguments, shared_mem=shared_bytes)
            return reached

        return reach, resident * WARP * ROWS

    @cached_property
    def _terms(self) -> list[Any]:
        """Each output's `Term`s in model order, and the index of each output's first."""
        forest = self._forest
        outputs = (forest.tree_output[:, None] + np.arange(forest.leaf_width)).ravel()
        terms = np.column_stack(np.divmod(np.argsort(outputs, kind="stable"), forest.leaf_width))
        starts = starts_of(np.bincount(outputs, minlength=forest.output_count))
        return self._gpu.upload(terms.astype(np.uint32), starts)

    def _spread_route(self, codes_shared: bool, kernel: str, *last_arguments: Any) -> Route:
        reach, wave_rows = self._reach(codes_shared)
        total = self._compile_spread(kernel, codes_shared)
        fixed_arguments = *self._terms, np.uint32(self._forest.output_count), *last_arguments

        def queue(strips: Any, scores: Any) -> None:
            arguments = reach(strips, len(scores)), len(scores), scores, *fixed_arguments
            total((-(-scores.size // _TOTAL_THREADS),), (_TOTAL_THREADS,), arguments)

        name = f"spread, codes in {'shared' if codes_shared else 'global'} memory"
        return Route(name, queue, wave_rows, self._spread_row_bytes)
