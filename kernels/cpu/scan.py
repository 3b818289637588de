"""Score a tile with one bit per row: every split is visited once, with no branch and no gather.

A *mask* holds one bit for each row of the tile. Number a tree's leaves from left to right, and
let `R[j]` be the rows whose leaf is `j` or later. A split over leaves `a..b-1`, whose right side
starts at `j`, gives

    R[j] = R[b] | (R[a] & goes_right)            R[0] = all rows, R[leaves] = none

This is one *step*, `target = beyond | (within & test)`, and it takes two logic instructions per
vector register. docs/kernels.md works through an example. For each tile, the kernel:

1. Makes a mask for each bit of the rows' codes, and from those the `goes_right` masks. Steps do
   this too. Picture a tree that tests one bit of the code at each depth, highest bit first. A
   row's leaf in that tree is its code, so the tree's `R[j]` is the mask of `code >= j`.
2. Runs each tree's steps, which give its `R` masks.
3. Turns `R` into each row's leaf number. Bit `k` of that number's Gray code is the XOR of the
   `R[j]` whose `j` has `k` trailing zeros, and a transposition gathers each row's bits.
4. Adds the leaf values in float32, tree by tree in model order.

A split's step must wait for its parent's step. To keep the processor busy meanwhile, small trees
form a *bundle*: the steps of all their roots run first, then those at the next depth, and so on.
Memory loads limit the kernel's speed, so a step's four slot numbers are packed into one word.

Masks live in numbered *slots*, in this order: NONE, ALL, scratch space, `R`, the codes' bits, and
the splits' tests. Few splits share a category set, so the masks of sets are not kept for the whole
tile. A set is tested shortly before its tree, and later sets reuse its slot.

Bit `i` of a mask's byte `j` is row `i * MASK_BYTES + j`. Trees have at most MAX_LEAVES leaves.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit

from .bits import transpose_bytes, transpose_words
from .permutes import PERMUTES, TABLE_SIZE, add_permuted, map_bytes
from .total import add_float64
from .vectors import (
    LINE_BYTES,
    MASK_BYTES,
    TILE_ROWS,
    add_shuffled,
    load_line,
    load_mask,
    pointer,
    store,
)

MAX_LEAVES = 1 << 13
# Leaf values are looked up by permutes where the processor has them. Otherwise small trees use a
# shuffle for each 16 leaves, and trees of over 128 leaves are faster with a load for each row.
MAX_SHUFFLED_LEAVES = 0 if PERMUTES else 128
MAX_PERMUTED_CODES = 4 * TABLE_SIZE if PERMUTES else 0
# Fixed slots: no rows, all rows, 16 for the leaf numbers' bits, and 16 for their bytes. Tests of
# category sets reuse those 32 slots for codes of several bytes, and have 32 more as scratch space
# for `transpose_words`. Then comes `R`.
NONE, ALL, LEAF_BITS, LEAF_INDEX, WORDS, FIRST_REACH = 0, 1, 2, 18, 34, 66
WIDE_CODES = LEAF_BITS
_SLOT_BITS = 14
MAX_SLOTS = 1 << (64 - 3 * _SLOT_BITS)
# Leaves are written for this many trees at once, which fills a cache line of each row.
RECENT_TREES = LINE_BYTES // 4
# In float64, a row's sum stays in a register while this many trees are added to it.
TREES_ADDED_AT_ONCE = 16

# Before the kernel finds a tree's leaves, it tests the set groups up to `end_group` and runs the
# steps up to `end_step`. `first_reach` is the slot of the tree's `R[0]`. `index_bits` is the depth
# of a symmetric tree, which has one test for each depth; it is 0 for any other tree.
TREE = np.dtype(
    [(name, "i8") for name in ("end_group", "end_step", "first_reach", "index_bits")]
    + [(name, "i8") for name in ("leaf_count", "first_value", "output")]
)
SET_GROUP = np.dtype(
    [(name, "i8") for name in ("first_plane", "plane_count", "code_count", "table", "first_slot")]
)


class ScanProgram(NamedTuple):
    """A forest in the form that `scan` reads."""

    slot_count: int
    first_bit: int
    """The slot of the lowest bit of the first plane of codes."""
    test_steps: NDArray[np.uint32]
    """The steps that make the threshold tests: rows of target, within, beyond and test slots."""
    missing_tests: NDArray[np.uint32]
    """For the splits that also send missing values right. Each row has the byte offsets of three
    masks: the one to make, the threshold test, and the mask of rows whose value is not missing."""
    set_groups: NDArray[Any]
    set_answers: NDArray[np.uint8]
    trees: NDArray[Any]
    tree_steps: NDArray[np.int64]
    leaf_values: NDArray[np.uint32]
    """The bits of float32 values, in shape (leaf width, padded leaves)."""


class ScanLeaves(NamedTuple):
    """What `scan` needs to give the leaves that the rows reach."""

    leaf_starts: NDArray[np.int64]
    numbers: NDArray[np.int32]
    """Each tree's own numbers for its leaves, from left to right."""
    recent: NDArray[np.int32]
    """Scratch space, in shape (TILE_ROWS, RECENT_TREES)."""
    reached: NDArray[np.int32]
    """The result, in shape (rows, trees)."""


class ScanSums(NamedTuple):
    """What `scan` needs to add leaf values in float64 instead of float32."""

    leaf_starts: NDArray[np.int64]
    leaf_values: NDArray[np.float64]
    """Shape (leaf width, leaves). Each tree has at most 256 leaves, listed from left to right."""
    recent: NDArray[np.uint8]
    """Scratch space, in shape (TREES_ADDED_AT_ONCE, TILE_ROWS)."""
    sums: NDArray[np.float64]
    """The totals that `scan` adds to, in shape (outputs, rows). The rows fill whole tiles."""
    first_row: int
    """The position in `sums` of this call's first row."""


@cached_njit()
def order_trees(
    split_starts: Any, left: Any, right: Any, trees: Any, steps: Any, place: Any
) -> None:
    """Fill each split's column of `steps`: the slots of `R[j]`, `R[a]` and `R[b]`, then its depth.

    `place` gets each leaf's number within its tree, counting from the left.
    """
    largest = trees["leaf_count"].max()
    queue, first, size = np.empty((3, largest), np.int64)
    for tree in range(len(trees)):
        base, leaf_count = split_starts[tree], trees[tree].leaf_count
        place[base + tree] = queue[0] = first[0] = 0
        reach = trees[tree].first_reach
        # List the splits breadth first.
        queued = 1
        for i in range(leaf_count - 1):
            for child in (left[base + queue[i]], right[base + queue[i]]):
                if child >= 0:
                    queue[queued] = child
                    queued += 1
        # From the bottom up, count the leaves below each split.
        for i in range(leaf_count - 2, -1, -1):
            low, high = left[base + queue[i]], right[base + queue[i]]
            size[queue[i]] = (size[low] if low >= 0 else 1) + (size[high] if high >= 0 else 1)
        # From the top down, find each split's first leaf, and so its slots.
        for i in range(leaf_count - 1):
            node = queue[i]
            low, high = left[base + node], right[base + node]
            start, end = first[node], first[node] + size[node]
            middle = start + (size[low] if low >= 0 else 1)
            for child, child_first in ((low, start), (high, middle)):
                if child >= 0:
                    first[child], steps[3, base + child] = child_first, steps[3, base + node] + 1
                else:
                    place[base + tree + ~child] = child_first
            steps[0, base + node] = reach + middle
            steps[1, base + node] = reach + start if start else ALL
            steps[2, base + node] = reach + end if end < leaf_count else NONE


def pack_steps(target: Any, within: Any, beyond: Any, test: Any) -> Any:
    return (
        target | (within << _SLOT_BITS) | (beyond << (2 * _SLOT_BITS)) | (test << (3 * _SLOT_BITS))
    )


@njit(inline="always")
def _step(slots: int, target: int, within: int, beyond: int, test: int) -> None:
    right = load_mask(slots + MASK_BYTES * within) & load_mask(slots + MASK_BYTES * test)
    store(slots + MASK_BYTES * target, load_mask(slots + MASK_BYTES * beyond) | right)


@njit(inline="always")
def _run_steps(steps: Any, first: int, end: int, slots: int) -> None:
    words, bits, field = pointer(steps.ctypes.data, np.int64), _SLOT_BITS, (1 << _SLOT_BITS) - 1
    for i in range(first, end):
        word = words[i]
        test = (word >> (3 * bits)) & (MAX_SLOTS - 1)
        _step(slots, word & field, (word >> bits) & field, (word >> (2 * bits)) & field, test)


@njit(inline="always")
def _test_sets(group: Any, tables: int, codes: int, plane_stride: int, slots: int) -> None:
    """Test 8 or 64 category sets at once: fetch each row's answers, then transpose."""
    codes += group.first_plane * plane_stride
    masks = slots + MASK_BYTES * group.first_slot
    if group.code_count <= MAX_PERMUTED_CODES:
        map_bytes(codes, tables + group.table, group.code_count, masks)
        # Two-byte codes have one table for each value of the high byte.
        spare = slots + LEAF_INDEX * MASK_BYTES
        for first in range(TABLE_SIZE, group.code_count, TABLE_SIZE):
            map_bytes(codes, tables + group.table + first, group.code_count - first, spare)
            _keep_where(codes + plane_stride, first // TABLE_SIZE, spare, masks)
        transpose_bytes(masks, masks)
    else:
        _test_64_sets(tables + group.table, codes, group.plane_count, plane_stride, slots, masks)


@njit
def _keep_where(keys: int, key: int, source: int, target: int) -> None:
    # For each row whose byte in `keys` equals `key`, copy its byte from `source` to `target`.
    found, new, old = pointer(keys, np.uint8), pointer(source, np.uint8), pointer(target, np.uint8)
    for row in range(TILE_ROWS):
        yes, no = new[row], old[row]
        old[row] = yes if found[row] == np.uint8(key) else no


@njit
def _test_64_sets(
    table: int, codes: int, plane_count: int, plane_stride: int, slots: int, masks: int
) -> None:
    wide, scratch = pointer(slots + WIDE_CODES * MASK_BYTES, np.uint32), slots + WORDS * MASK_BYTES
    if plane_count == 1:
        transpose_words(table, pointer(codes, np.uint8), scratch, masks)
        return
    for row in range(TILE_ROWS):
        wide[row] = 0
    for byte in range(plane_count):
        plane = pointer(codes + byte * plane_stride, np.uint8)
        for row in range(TILE_ROWS):
            wide[row] |= np.uint32(plane[row]) << (8 * byte)
    transpose_words(table, wide, scratch, masks)


@njit(inline="always")
def _find_leaves(leaf_count: int, first_reach: int, slots: int) -> None:
    """From `R`, write each row's leaf to LEAF_INDEX: a tile of low bytes, then high bytes."""
    m = MASK_BYTES
    reach, bits = slots + first_reach * m, slots + LEAF_BITS * m
    no_rows = load_mask(slots)
    # `R` is read eight masks at a time, so pad it with empty ones.
    for j in range(leaf_count, (leaf_count + 7) & ~7):
        store(reach + j * m, no_rows)
    bit_count = 16 if leaf_count > 256 else 8
    for line in range(0, MASK_BYTES, LINE_BYTES):
        # Bit `k` of a number is the XOR of its Gray code's bits from `k` up. First come bits 3
        # and above, and then the lowest three in one pass. The first slot, NONE, gives zeros.
        binary = load_line(slots)
        for k in range(bit_count - 1, 2, -1):
            for at in range(reach + line + (m << k), reach + leaf_count * m, (2 * m) << k):
                binary = binary ^ load_line(at)
            store(bits + line + k * m, binary)
        gray0 = gray1 = gray2 = load_line(slots)
        for at in range(reach + line, reach + leaf_count * m, 8 * m):
            gray0 = gray0 ^ (load_line(at + m) ^ load_line(at + 3 * m))
            gray0 = gray0 ^ (load_line(at + 5 * m) ^ load_line(at + 7 * m))
            gray1 = gray1 ^ (load_line(at + 2 * m) ^ load_line(at + 6 * m))
            gray2 = gray2 ^ load_line(at + 4 * m)
        store(bits + line + 2 * m, binary ^ gray2)
        store(bits + line + m, binary ^ gray2 ^ gray1)
        store(bits + line, binary ^ gray2 ^ gray1 ^ gray0)
    for k in range(0, bit_count, 8):
        transpose_bytes(bits + k * m, slots + (LEAF_INDEX + k) * m)


@njit(inline="always")
def _read_leaves(bit_count: int, first_bit: int, slots: int) -> None:
    """As `_find_leaves`, for a symmetric tree: each depth's test is a bit of the leaf's number."""
    bits = slots + first_bit * MASK_BYTES
    for k in range(bit_count, 8):
        store(bits + k * MASK_BYTES, load_mask(slots + NONE * MASK_BYTES))
    transpose_bytes(bits, slots + LEAF_INDEX * MASK_BYTES)


@njit(inline="always")
def _add_leaves(leaf_count: int, values: int, leaves: int, sums: int) -> None:
    leaf_bytes, value, total = (
        pointer(leaves, np.uint8),
        pointer(values, np.float32),
        pointer(sums, np.float32),
    )
    if PERMUTES and leaf_count <= TABLE_SIZE:
        add_permuted(leaves, values, leaf_count, sums)
    elif leaf_count <= MAX_SHUFFLED_LEAVES:
        add_shuffled(leaves, values, (leaf_count + 15) >> 4, sums)
    elif leaf_count <= 256:
        for row in range(TILE_ROWS):
            total[row] += value[leaf_bytes[row]]
    else:
        for row in range(TILE_ROWS):
            total[row] += value[leaf_bytes[row] + 256 * leaf_bytes[TILE_ROWS + row]]


@njit
def _note_leaves(leaves: ScanLeaves, tree: int, found: int, first_row: int) -> None:
    """Save each row's leaf in one tree. Write them out after RECENT_TREES trees, or the last."""
    first_leaf, low = leaves.leaf_starts[tree], pointer(found, np.uint8)
    numbers = pointer(leaves.numbers.ctypes.data + 4 * first_leaf, np.int32)
    recent, place = pointer(leaves.recent.ctypes.data, np.int32), tree % RECENT_TREES
    high_unit = 256 if leaves.leaf_starts[tree + 1] - first_leaf > 256 else 0
    for row in range(TILE_ROWS):
        recent[row * RECENT_TREES + place] = numbers[low[row] + high_unit * low[TILE_ROWS + row]]
    row_count, tree_count = leaves.reached.shape
    if place == RECENT_TREES - 1 or tree == tree_count - 1:
        reached = pointer(leaves.reached.ctypes.data + 4 * (tree - place), np.int32)
        for row in range(min(TILE_ROWS, row_count - first_row)):
            for k in range(place + 1):
                reached[(first_row + row) * tree_count + k] = recent[row * RECENT_TREES + k]


@njit
def _add_recent(exact: ScanSums, trees: Any, tree: int, found: int, first_row: int) -> None:
    """Save the leaf that each row of a tile reaches in `tree`.

    After TREES_ADDED_AT_ONCE trees, or the last tree, add the saved leaves' values in float64.
    """
    recent, place = np.int64(exact.recent.ctypes.data), tree % TREES_ADDED_AT_ONCE
    for at in range(0, TILE_ROWS, MASK_BYTES):
        store(recent + place * TILE_ROWS + at, load_mask(found + at))
    if place < TREES_ADDED_AT_ONCE - 1 and tree < len(trees) - 1:
        return
    # Add the trees in runs that have the same output.
    first = tree - place
    for end in range(first + 1, tree + 2):
        if end <= tree and trees[end].output == trees[first].output:
            continue
        leaves = recent + first % TREES_ADDED_AT_ONCE * TILE_ROWS
        for k in range(len(exact.leaf_values)):
            values = np.int64(exact.leaf_values.ctypes.data) + k * exact.leaf_values.strides[0]
            sums = exact.sums.ctypes.data + (trees[first].output + k) * exact.sums.strides[0]
            starts = np.int64(exact.leaf_starts.ctypes.data) + 8 * first
            target = np.int64(sums) + 8 * (exact.first_row + first_row)
            add_float64(leaves, values, starts, end - first, target)
        first = end


@cached_njit()
def scan(
    planes: Any,
    program: ScanProgram,
    scratch: Any,
    sums: Any,
    scores: Any,
    leaves: ScanLeaves | None,
    exact: ScanSums | None,
) -> None:
    """Add the trees to `scores`. Each plane's length must be a multiple of TILE_ROWS.

    `scratch` holds the slots. `sums` holds one tile's totals, in shape (outputs, TILE_ROWS).
    With `exact`, the trees are added to `exact.sums` instead. `leaves` and `exact` may each be
    None. Numba compiles each combination separately, so plain scoring pays for neither.
    """
    test_steps, missing_tests = program.test_steps, program.missing_tests
    answers, values = np.int64(program.set_answers.ctypes.data), program.leaf_values
    slots, stride = np.int64(scratch.ctypes.data), planes.strides[0]
    store(slots + NONE * MASK_BYTES, load_mask(slots) & 0)
    store(slots + ALL * MASK_BYTES, load_mask(slots) | -1)
    for start in range(0, len(scores), TILE_ROWS):
        codes = np.int64(planes.ctypes.data) + start
        for plane in range(len(planes)):
            transpose_bytes(
                codes + plane * stride, slots + (program.first_bit + 8 * plane) * MASK_BYTES
            )
        for i in range(len(test_steps)):
            test = test_steps[i]
            _step(
                slots,
                np.int64(test[0]),
                np.int64(test[1]),
                np.int64(test[2]),
                np.int64(test[3]),
            )
        for i in range(len(missing_tests)):
            missing = load_mask(slots + missing_tests[i, 2]) ^ -1
            store(slots + missing_tests[i, 0], load_mask(slots + missing_tests[i, 1]) | missing)
        for output in range(len(sums)):
            for row in range(min(TILE_ROWS, len(scores) - start)):
                sums[output, row] = scores[start + row, output]
        group = step = 0
        for index, tree in enumerate(program.trees):
            while group < tree.end_group:
                _test_sets(program.set_groups[group], answers, codes, stride, slots)
                group += 1
            _run_steps(program.tree_steps, step, tree.end_step, slots)
            step, leaf_count = tree.end_step, tree.leaf_count
            if tree.index_bits:
                _read_leaves(tree.index_bits, tree.first_reach, slots)
            else:
                _find_leaves(leaf_count, tree.first_reach, slots)
            if leaves is not None:
                _note_leaves(leaves, index, slots + LEAF_INDEX * MASK_BYTES, start)
            if exact is not None:
                _add_recent(exact, program.trees, index, slots + LEAF_INDEX * MASK_BYTES, start)
                continue
            for k in range(len(values)):
                _add_leaves(
                    leaf_count,
                    np.int64(values.ctypes.data) + k * values.strides[0] + 4 * tree.first_value,
                    slots + LEAF_INDEX * MASK_BYTES,
                    np.int64(sums.ctypes.data) + 4 * TILE_ROWS * (tree.output + k),
                )
        for output in range(len(sums)):
            for row in range(min(TILE_ROWS, len(scores) - start)):
                scores[start + row, output] = sums[output, row]
