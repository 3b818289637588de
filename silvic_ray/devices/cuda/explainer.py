"""The tables and the route of `explain.cu`, which finds contributions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.cuda.planes import Planes
from silvic_ray.devices.cuda.route import Route
from silvic_ray.devices.cuda.runtime import Gpu
from silvic_ray.devices.quadrature import CELL_SHAPE, NO_EDGE, Quadrature, build_quadrature
from silvic_ray.jit import cached_njit
from silvic_ray.model.forest import Forest, starts_of

_THREADS = 256
_ENTER, _TURN, _LEAVE = range(3)
_FRAME_BYTES = 40  # The size of a `Frame` in `explain.cu`.
# NVIDIA's driver sets local memory aside for every thread that the GPU can hold. So if any tree is
# deeper than this, the frames go in global memory instead.
_LOCAL_DEPTH = 32
_UPLOAD_BYTES = 64 << 20


def contributions_route(gpu: Gpu, forest: Forest, planes: Planes) -> Route:
    cupy, quadrature = gpu.cupy, build_quadrature(forest)
    depth, columns = int(forest.leaf_depths.max()), len(forest.features) + 1
    local_depth = _LOCAL_DEPTH if depth <= _LOCAL_DEPTH else 0
    constants = {"LEAF_WIDTH": forest.leaf_width, "LOCAL_DEPTH": local_depth, **planes.constants}
    kernel = gpu.compile("explain", ["explain.cu"], constants)
    cells = _upload_cells(gpu, quadrature)
    *tables, bias = gpu.upload(
        *_tables(forest, planes, quadrature), quadrature.leaf_values, quadrature.bias
    )
    sizes = np.array([planes.row_bytes, forest.tree_count, columns, depth], np.uint32)
    frame_bytes = 0 if local_depth else depth * _FRAME_BYTES

    def queue(strips: Any, contributions: Any) -> None:
        rows = len(contributions)
        # With rows last, a warp adds to neighbouring addresses.
        sums = cupy.zeros((forest.output_count, columns, rows), np.float32)
        frames = cupy.empty(rows * frame_bytes, np.uint8)
        arguments = strips, rows, sums, frames, cells, *tables, *sizes
        kernel((-(-rows // _THREADS),), (_THREADS,), arguments)
        contributions[:] = sums.transpose(2, 0, 1)
        contributions[:, :, -1] = bias.view(np.float32)

    row_bytes = planes.row_bytes + 4 * forest.output_count * columns + frame_bytes
    wave_rows = gpu.resident_blocks(kernel, _THREADS, 0) * _THREADS
    return Route("contributions", queue, wave_rows, row_bytes)


def _upload_cells(gpu: Gpu, quadrature: Quadrature) -> Any:
    """A range of trees at a time, so that the host never holds them all."""
    starts = quadrature.cell_starts
    cells = gpu.cupy.empty((int(starts[-1]), *CELL_SHAPE), np.float32)
    for trees in quadrature.tree_ranges(_UPLOAD_BYTES):
        cells[starts[trees.start] : starts[trees.stop]].set(quadrature.tables(trees))
    return cells


def _tables(forest: Forest, planes: Planes, quadrature: Quadrature) -> tuple[NDArray[Any], ...]:
    """The kernel's `trees`, `moves`, `entries` and `sets`."""
    children = np.column_stack([forest.left, forest.right])
    leaves = np.where(children < 0, ~children, -1)
    # Each split has an ENTER move. Each but the root also needs a TURN or LEAVE in its parent.
    sizes = np.diff(forest.split_starts)
    move_starts = starts_of(np.maximum(2 * sizes - 1, 0))
    kinds, splits = np.empty((2, move_starts[-1]), np.int64)
    depths = np.empty(len(children), np.int64)
    _list_moves(forest.split_starts, children, kinds, splits, depths)

    first_split = np.repeat(forest.split_starts[:-1], sizes)
    earlier = quadrature.earlier_edge
    earlier_depths = np.where(earlier == NO_EDGE, -1, depths[first_split + earlier // 2])
    tests, sets = _tests(planes)
    trees = _structs(
        np.int64,
        first_move=move_starts[:-1],
        end_move=move_starts[1:],
        first_cell=quadrature.cell_starts[:-1],
        point_count=quadrature.point_counts,
        first_leaf=forest.leaf_starts[:-1],
        output=forest.tree_output,
    )
    moves = _structs(
        np.int32,
        depth_and_kind=4 * depths[splits] + kinds,
        split=splits - first_split[splits],
        feature=forest.split_players[splits],
        right_leaf=leaves[splits, 1],
    )
    entries = _structs(
        np.int32,
        place=planes.places,
        test=tests,
        earlier_depth=earlier_depths,
        left_leaf=leaves[:, 0],
    )
    return trees, moves, entries, sets


def _structs(dtype: type, **fields: NDArray[Any]) -> NDArray[Any]:
    """An array of one of the kernel's structs. The fields must be in the struct's order."""
    return np.column_stack(list(fields.values())).astype(dtype)


def _tests(planes: Planes) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Each split's `test`, and the bit sets that the negative ones locate."""
    tests = planes.index.copy()
    sets, start = [np.zeros(0, np.uint8)], 0
    for plane, bits in planes.sets.items():
        in_plane = planes.plane == plane
        tests[in_plane] = ~(start + planes.index[in_plane] * bits.shape[1])
        sets.append(bits.ravel())
        start += bits.size
    return tests, np.concatenate(sets)


@cached_njit()
def _list_moves(split_starts: Any, children: Any, kinds: Any, splits: Any, depths: Any) -> None:
    """Fill in each move's kind and split, in the order of a visit, and each split's depth."""
    # For each depth above the current one, the kind and split of the move that resumes there.
    waiting = np.empty((np.diff(split_starts).max() + 1, 2), np.int64)
    count = 0
    for tree in range(len(split_starts) - 1):
        first = split_starts[tree]
        if first == split_starts[tree + 1]:
            continue
        kind, split = _ENTER, first
        depth = 0
        while depth >= 0:
            kinds[count], splits[count] = kind, split
            depths[split] = depth
            count += 1
            # _ENTER is 0 and _TURN is 1, which is also the side of the child that each goes to.
            while kind != _LEAVE and children[split, kind] < 0:
                kind += 1
            if kind == _LEAVE:
                depth -= 1
                kind, split = waiting[depth]
            else:
                waiting[depth] = kind + 1, split
                kind, split = _ENTER, first + children[split, kind]
                depth += 1
