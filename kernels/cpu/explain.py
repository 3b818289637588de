"""Find SHAP values by quadrature, with a row in each lane and no branch that depends on a row.

`devices/quadrature.py` gives the arithmetic and its terms. For each tile, the loops are:

    for each tree:
        for each split: make the masks of the rows that follow its two edges
        for each value in a leaf:
            for each pass of PASS_ROWS rows:
                for each visit to a split, depth first:
                    for each vector of LANES rows: for each point: go down, or come up

A tree's tables are thus read from memory once for each tile. A split's products, and then its
totals, lie in a *frame* that depends only on its depth and side, so they stay in the cache.

A row's contribution takes one float32 addition for each split, in the order of coming up and
tree by tree. Nothing about a row depends on its lane, pass or tile.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit

from .lanes import (
    LANES,
    add,
    bytes_above,
    choose,
    load_flags,
    load_floats,
    multiply,
    multiply_add,
    opaque,
    spread,
    store_floats,
)
from .vectors import LINE_BYTES, pointer

EXPLAIN_ROWS = 512
"""The rows in a tile of this kernel, whose masks each take one cache line."""
PASS_ROWS = 256
WORD_ROWS = 64
ANSWER_BYTES = 5 * EXPLAIN_ROWS
_MASK_BYTES = EXPLAIN_ROWS // 8
_VECTOR_BYTES = 4 * LANES
# A cell has three factors and then two weights, for the left edge and then for the right.
_WEIGHTS, _EDGE_NUMBERS, _CELL_NUMBERS = 3, 5, 10
# Added to each product to keep it from becoming subnormal, which is very slow on some processors.
_FLOOR = 2.0**-64


class ExplainProgram(NamedTuple):
    """A forest in the form that `explain` reads. Splits and leaves are numbered within a tree."""

    plane_starts: NDArray[np.int64]
    split_starts: NDArray[np.int64]
    tree_output: NDArray[np.int32]
    point_counts: NDArray[np.int64]
    tests: NDArray[np.int32]
    """For each split, the first two numbers of its node in the walk kernel."""
    goes_right: NDArray[np.bool_]
    feature: NDArray[np.int32]
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    earlier_edge: NDArray[np.int32]
    visits: NDArray[np.int32]
    """Two for each split, depth first: `split` on the way down, and `~split` on the way up."""
    frame: NDArray[np.int32]
    """For each split, twice its depth, plus 1 if it is a right child."""
    leaf_values: NDArray[np.float32]


@cached_njit()
def order_visits(split_starts: Any, left: Any, right: Any, visits: Any, frame: Any) -> None:
    """Fill the last two arrays, as `ExplainProgram` describes them."""
    pending = np.empty(2 * np.diff(split_starts).max() + 1, np.int32)
    for tree in range(len(split_starts) - 1):
        first, pending[0], pending_count = split_starts[tree], 0, 1
        for place in range(2 * first, 2 * split_starts[tree + 1]):
            pending_count -= 1
            split = visits[place] = pending[pending_count]
            if split < 0:
                continue
            if split == 0:
                frame[first] = 0
            pending[pending_count] = ~split
            pending_count += 1
            for side, child in ((1, right[first + split]), (0, left[first + split])):
                if child >= 0:
                    # `(frame | 1) + 1` is the frame of a left child, one depth further down.
                    frame[first + child] = (frame[first + split] | 1) + 1 + side
                    pending[pending_count] = child
                    pending_count += 1


class Test(NamedTuple):
    """A split's test, and the address of the codes that it reads."""

    codes: int
    plane_count: int
    stride: int
    wraps: int  # 1 if missing values go right: subtracting it wraps code 0 round to the largest.
    rank: int  # Negative for a categorical split, whose table starts at `goes_right[~rank]`.


@njit(forceinline=True)
def locate_test(program: ExplainProgram, split: int, planes: Any) -> Test:
    column, rank = program.tests[split, 0], program.tests[split, 1]
    channel, starts, stride = column >> 1, program.plane_starts, planes.strides[0]
    codes = np.int64(planes.ctypes.data) + starts[channel] * stride
    plane_count = starts[channel + 1] - starts[channel]
    return Test(codes, plane_count, stride, column & 1, rank)


@njit
def answer_test(test: Test, table: int, rows: int, to: int) -> None:
    """Write a byte for each row, which is 1 if it goes right. This takes any kind of split.

    `table` is the address of the program's `goes_right`, and `to` that of a buffer of ANSWER_BYTES
    bytes, which gets the result at its start.
    """
    codes, plane_count, stride, wraps, rank = test
    planes, answers = pointer(codes, np.uint8), pointer(to, np.uint8)
    goes_right = pointer(table + ~rank, np.uint8)
    if rank < 0 and plane_count == 1:
        for row in range(rows):
            answers[row] = goes_right[planes[row]]
        return
    whole_codes = pointer(to + EXPLAIN_ROWS, np.uint32)
    for row in range(rows):
        whole_codes[row] = planes[row]
    for byte in range(1, plane_count):
        for row in range(rows):
            whole_codes[row] |= np.uint32(planes[byte * stride + row]) << np.uint32(8 * byte)
    if rank < 0:
        for row in range(rows):
            answers[row] = goes_right[whole_codes[row]]
    else:
        for row in range(rows):
            answers[row] = np.uint32(whole_codes[row] - wraps) > np.uint32(rank)


@njit(forceinline=True)
def _mask_of(masks: int, edge: int) -> int:
    """The address of the mask of the rows that follow an edge. Edge -1 has all rows."""
    return masks + (edge + 1) * _MASK_BYTES


@njit(forceinline=True)
def _mark_edges(source: int, wraps: int, rank: int, rows: int, earlier: int, left: int) -> None:
    """From a byte for each row, write the left edge's mask at `left`, and the right's after it."""
    follows_earlier, follows = pointer(earlier, np.uint64), pointer(left, np.uint64)
    for word in range(rows // WORD_ROWS):
        goes_right = bytes_above(source + word * WORD_ROWS, np.uint8(wraps), np.uint8(rank))
        follows[word] = follows_earlier[word] & ~goes_right
        follows[word + _MASK_BYTES // 8] = follows_earlier[word] & goes_right


@njit(forceinline=True)
def _factor(numbers: Any, at: int, follows: Any, follows_earlier: Any, has_earlier: bool) -> Any:
    otherwise = spread(numbers[at + 1])
    if has_earlier:
        otherwise = choose(follows_earlier, otherwise, spread(numbers[at + 2]))
    return choose(follows, spread(numbers[at]), otherwise)


@njit(forceinline=True)
def _weight(numbers: Any, at: int, follows: Any) -> Any:
    return choose(follows, spread(numbers[at + _WEIGHTS]), spread(numbers[at + _WEIGHTS + 1]))


class _Split(NamedTuple):
    """Addresses for one split in one pass."""

    numbers: int
    earlier_mask: int
    left_mask: int
    """The right edge's mask is the next one."""
    frame: int
    child_frames: tuple[int, int]
    point_count: int
    vector_count: int


@njit(forceinline=True)
def _go_down(split: _Split, has_earlier: bool, side: int) -> None:
    numbers = pointer(split.numbers + 4 * _EDGE_NUMBERS * side, np.float32)
    target, floor = split.child_frames[side], spread(np.float32(_FLOOR))
    offset = 0
    for vector in range(split.vector_count):
        follows_earlier = load_flags(split.earlier_mask + vector * (LANES // 8))
        follows = load_flags(split.left_mask + side * _MASK_BYTES + vector * (LANES // 8))
        at = 0
        while at < split.point_count * _CELL_NUMBERS:
            factor = _factor(numbers, at, follows, follows_earlier, has_earlier)
            product = multiply_add(load_floats(split.frame + offset), factor, floor)
            store_floats(target + offset, product)
            # There are few points, so an unrolled loop would spend its time getting started.
            offset, at = offset + _VECTOR_BYTES, opaque(at + _CELL_NUMBERS)


@njit(forceinline=True)
def _come_up(split: _Split, has_earlier: bool, is_leaf: Any, values: Any, sums: int) -> None:
    """Replace the split's products by its totals, and add to its feature's contributions."""
    numbers, zero = pointer(split.numbers, np.float32), spread(np.float32(0))
    offset = 0
    for vector in range(split.vector_count):
        follows_earlier = load_flags(split.earlier_mask + vector * (LANES // 8))
        follows_left = load_flags(split.left_mask + vector * (LANES // 8))
        follows_right = load_flags(split.left_mask + _MASK_BYTES + vector * (LANES // 8))
        left_gain = right_gain = zero
        left_at = 0
        while left_at < split.point_count * _CELL_NUMBERS:
            right_at = left_at + _EDGE_NUMBERS
            product = load_floats(split.frame + offset)
            if is_leaf[0]:
                factor = _factor(numbers, left_at, follows_left, follows_earlier, has_earlier)
                left = multiply(multiply(product, factor), spread(values[0]))
            else:
                left = load_floats(split.child_frames[0] + offset)
            if is_leaf[1]:
                factor = _factor(numbers, right_at, follows_right, follows_earlier, has_earlier)
                right = multiply(multiply(product, factor), spread(values[1]))
            else:
                right = load_floats(split.child_frames[1] + offset)
            store_floats(split.frame + offset, add(left, right))
            left_gain = multiply_add(left, _weight(numbers, left_at, follows_left), left_gain)
            right_gain = multiply_add(right, _weight(numbers, right_at, follows_right), right_gain)
            offset, left_at = offset + _VECTOR_BYTES, opaque(left_at + _CELL_NUMBERS)
        gain = choose(follows_earlier, add(left_gain, right_gain), zero)
        cell = sums + vector * _VECTOR_BYTES
        store_floats(cell, add(load_floats(cell), gain))


@njit(forceinline=True)
def _visit(
    split: _Split, has_earlier: bool, is_going_down: bool, is_leaf: Any, values: Any, sums: int
) -> None:
    """Each call is inlined with constant flags, so the loop over points need not test them."""
    if is_going_down:
        if not is_leaf[0]:
            _go_down(split, has_earlier, 0)
        if not is_leaf[1]:
            _go_down(split, has_earlier, 1)
    elif is_leaf[0] and is_leaf[1]:
        _come_up(split, has_earlier, (True, True), values, sums)
    elif is_leaf[0]:
        _come_up(split, has_earlier, (True, False), values, sums)
    elif is_leaf[1]:
        _come_up(split, has_earlier, (False, True), values, sums)
    else:
        _come_up(split, has_earlier, (False, False), values, sums)


@njit(forceinline=True)
def _mark_tree(
    program: ExplainProgram, tree: int, planes: Any, rows: int, answers: int, masks: int
) -> None:
    first, table = program.split_starts[tree], np.int64(program.goes_right.ctypes.data)
    for split in program.visits[2 * first : 2 * program.split_starts[tree + 1]]:
        if split >= 0:
            test = locate_test(program, first + split, planes)
            source, wraps, rank = test.codes, test.wraps, test.rank
            if rank < 0 or test.plane_count > 1:
                answer_test(test, table, rows, answers)
                source, wraps, rank = answers, 0, 0
            earlier = _mask_of(masks, program.earlier_edge[first + split])
            _mark_edges(source, wraps, rank, rows, earlier, _mask_of(masks, 2 * split))


@njit(forceinline=True)
def _visit_splits(
    program: ExplainProgram,
    tree: int,
    column: int,
    numbers: int,
    masks: int,
    frames: int,
    rows: int,
    sums: int,
    sums_stride: int,
) -> None:
    """One pass over a tree, for one column of its leaf values."""
    first, point_count = program.split_starts[tree], program.point_counts[tree]
    frame_bytes, leaf_values = 4 * PASS_ROWS * point_count, program.leaf_values
    for offset in range(0, frame_bytes, _VECTOR_BYTES):
        store_floats(frames + offset, spread(np.float32(1)))
    for place in range(2 * first, 2 * program.split_starts[tree + 1]):
        visit = program.visits[place]
        number = visit if visit >= 0 else ~visit
        index = np.uint64(first + number)
        left, right, frame = program.left[index], program.right[index], program.frame[index]
        left_frame = frames + ((frame | 1) + 1) * frame_bytes
        split = _Split(
            numbers + 4 * _CELL_NUMBERS * point_count * number,
            _mask_of(masks, program.earlier_edge[index]),
            _mask_of(masks, 2 * number),
            frames + frame * frame_bytes,
            (left_frame, left_frame + frame_bytes),
            point_count,
            (rows + LANES - 1) // LANES,
        )
        # A child that is a split gets the value of leaf 0, which is not used.
        values = (
            leaf_values[np.uint64(first + tree + max(~left, 0)), column],
            leaf_values[np.uint64(first + tree + max(~right, 0)), column],
        )
        target = sums + program.feature[index] * sums_stride
        if program.earlier_edge[index] >= 0:
            _visit(split, True, visit >= 0, (left < 0, right < 0), values, target)
        else:
            _visit(split, False, visit >= 0, (left < 0, right < 0), values, target)


@cached_njit()
def explain(
    planes: Any, rows: int, program: ExplainProgram, trees: Any, tables: Any, sums: Any
) -> None:
    """Add to `sums` what the trees `trees[0]:trees[1]` contribute to the first `rows` rows.

    `tables` has those trees' cells. `sums` has shape (outputs, features or more, tile rows), and
    `planes` has shape (planes, tile rows). Tile rows is a multiple of WORD_ROWS, and at most
    EXPLAIN_ROWS. `planes` must hold valid codes even after the first `rows` rows.
    """
    starts, point_counts = program.split_starts, program.point_counts
    most_splits = most_frame_points = 0
    for tree in range(trees[0], trees[1]):
        most_splits = max(most_splits, starts[tree + 1] - starts[tree])
        for frame in program.frame[starts[tree] : starts[tree + 1]]:
            most_frame_points = max(most_frame_points, (frame + 1) * point_counts[tree])
    mask_bytes = (2 * most_splits + 1) * _MASK_BYTES
    frame_bytes = 4 * PASS_ROWS * most_frame_points
    scratch = np.empty(LINE_BYTES + ANSWER_BYTES + mask_bytes + frame_bytes, np.uint8)
    # `x + n - 1 & -n` rounds `x` up to a multiple of `n`, here and for `padded_rows`.
    answers = (np.int64(scratch.ctypes.data) + LINE_BYTES - 1) & -LINE_BYTES
    masks, frames = answers + ANSWER_BYTES, answers + ANSWER_BYTES + mask_bytes
    for word in range(_MASK_BYTES // 8):
        pointer(_mask_of(masks, -1), np.int64)[word] = -1

    numbers, padded_rows = np.int64(tables.ctypes.data), (rows + WORD_ROWS - 1) & -WORD_ROWS
    for tree in range(trees[0], trees[1]):
        _mark_tree(program, tree, planes, padded_rows, answers, masks)
        for column in range(program.leaf_values.shape[1]):
            output = program.tree_output[tree] + column
            for row in range(0, rows, PASS_ROWS):
                _visit_splits(
                    program,
                    tree,
                    column,
                    numbers,
                    masks + row // 8,
                    frames,
                    min(PASS_ROWS, rows - row),
                    np.int64(sums.ctypes.data) + output * sums.strides[0] + 4 * row,
                    sums.strides[1],
                )
        numbers += 4 * _CELL_NUMBERS * point_counts[tree] * (starts[tree + 1] - starts[tree])
    scratch[0] = 0  # Keeps `scratch` alive: Numba frees an array after its last use by name.
