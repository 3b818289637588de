"""Lay a forest out as the arrays that the two CPU kernels run."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.codebook import Codebook
from silvic_ray.devices.cpu.sets import plan_sets
from silvic_ray.kernels.cpu import scan
from silvic_ray.kernels.cpu.permutes import TABLE_SIZE
from silvic_ray.kernels.cpu.scan import ALL, NONE, ScanProgram
from silvic_ray.kernels.cpu.vectors import MASK_BYTES
from silvic_ray.kernels.cpu.walk import WalkProgram
from silvic_ray.model.forest import Forest, starts_of

# A bundle is a few trees that the scan runs together. It has about this many leaves, so that its
# `R` masks (one for each leaf; see `kernels/cpu/scan.py`) stay in the L1 cache.
_BUNDLE_LEAVES = 128
# The values in one of `add_shuffled`'s tables. Each tree's values are padded to whole tables.
_TABLE_VALUES = 16
# The kernel reads the leaf of a symmetric tree as one byte, with a bit for each depth.
_MOST_SYMMETRIC_DEPTH = 8


def scan_program(forest: Forest, codebook: Codebook) -> ScanProgram:
    leaf_counts = np.diff(forest.leaf_starts)
    first_bit = scan.FIRST_REACH + _BUNDLE_LEAVES + int(leaf_counts.max()) + 8
    tests = _plan_numeric_tests(forest, codebook, first_bit)
    sets = plan_sets(forest, codebook, tests.end_slot)
    test_slot = tests.slots
    test_slot[forest.category_set >= 0] = sets.slots

    trees = np.zeros(forest.tree_count, scan.TREE)
    room = -(-leaf_counts // _TABLE_VALUES) * _TABLE_VALUES
    trees["first_value"] = np.cumsum(room) - room
    trees["output"] = forest.tree_output
    trees["end_group"] = sets.end_groups
    trees["leaf_count"] = leaf_counts
    assert sets.end_slot <= scan.MAX_SLOTS and leaf_counts.max() <= scan.MAX_LEAVES
    steps, place = _tree_steps(forest, trees, test_slot)
    return ScanProgram(
        slot_count=sets.end_slot,
        first_bit=first_bit,
        test_steps=tests.steps.astype(np.uint32),
        missing_tests=(MASK_BYTES * tests.missing_tests).astype(np.uint32),
        set_groups=sets.groups,
        set_answers=sets.answers,
        trees=trees,
        tree_steps=steps,
        leaf_values=_leaf_tables(forest, trees, room, place),
    )


class _NumericTests(NamedTuple):
    steps: NDArray[np.int64]
    missing_tests: NDArray[np.int64]
    """As in `ScanProgram`, but with slot numbers in place of byte offsets."""
    slots: NDArray[np.int64]
    """For each split, the slot of its mask. Only those of the numeric splits are valid."""
    end_slot: int


def _plan_numeric_tests(forest: Forest, codebook: Codebook, first_bit: int) -> _NumericTests:
    """Plan the masks of the numeric splits.

    The slots from `first_bit` on hold one mask for each bit of the rows' codes. The splits' masks
    go in the slots after those.
    """
    next_slot = first_bit + 8 * int(codebook.plane_starts[-1])
    first_test = np.zeros(len(codebook.channels), np.int64)
    steps = [np.zeros((0, 4), np.int64)]
    for index, channel in enumerate(codebook.channels):
        if channel.goes_right is None:
            lowest_bit = first_bit + 8 * codebook.plane_starts[index]
            steps.append(_threshold_steps(channel.code_count, lowest_bit, next_slot))
            first_test[index] = next_slot
            next_slot += channel.code_count

    # A numeric channel's slot j holds `code > j`, so its slot 0 marks the rows whose value is not
    # missing. A split that sends missing values right needs another slot: `slot[j] | ~slot[0]`.
    slots = first_test[codebook.channel] + codebook.rank
    adds_missing = np.flatnonzero(~forest.missing_left & (forest.category_set < 0))
    above, first_use, which = np.unique(slots[adds_missing], return_index=True, return_inverse=True)
    present = first_test[codebook.channel[adds_missing[first_use]]]
    above_or_missing = next_slot + np.arange(len(above))
    slots[adds_missing] = above_or_missing[which]
    missing_tests = np.column_stack([above_or_missing, above, present])
    return _NumericTests(np.concatenate(steps), missing_tests, slots, next_slot + len(above))


def _order_trees(
    forest: Forest, trees: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The `steps` and `place` that `scan.order_trees` describes."""
    steps = np.zeros((4, len(forest.feature)), np.int64)
    place = np.empty(len(forest.leaf_values), np.int64)
    scan.order_trees(forest.split_starts, forest.left, forest.right, trees, steps, place)
    return steps, place


def _tree_steps(
    forest: Forest, trees: NDArray[Any], test_slot: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Sort the trees into bundles, and set their `first_reach`, `index_bits` and `end_step`.

    Returns the packed steps, and each leaf's number within its tree, counting from the left.
    """
    # The kernel reads a tree's `R` masks eight at a time, so they take a multiple of eight slots.
    reach = starts_of(-(-trees["leaf_count"] // 8) * 8)[:-1]
    # Trees with the same `bundle` value run together. A new bundle starts when one is full. It also
    # starts when new category sets are tested, because their masks overwrite the earlier sets'.
    bundle = reach // _BUNDLE_LEAVES + trees["end_group"]
    first_in_bundle = np.searchsorted(bundle, bundle)
    trees["first_reach"] = scan.FIRST_REACH + reach - reach[first_in_bundle]
    steps, place = _order_trees(forest, trees)
    target, within, beyond, split_depth = steps
    owner = np.repeat(np.arange(len(trees)), np.diff(forest.split_starts))
    leftmost = within == ALL
    trees["index_bits"] = _symmetric_depths(trees, owner, split_depth, test_slot, leftmost)

    # A symmetric tree needs one step for each depth. The step copies that depth's test, which is
    # one bit of the leaf's number. The root's test is the highest bit.
    bits = trees["index_bits"][owner]
    target = np.where(bits, trees["first_reach"][owner] + bits - 1 - split_depth, target)
    words = scan.pack_steps(target, within, np.where(bits, NONE, beyond), test_slot)
    needed = leftmost | (bits == 0)
    step_bundle = bundle[owner[needed]]
    trees["end_step"] = np.searchsorted(step_bundle, bundle, side="right")
    return words[needed][np.lexsort([split_depth[needed], step_bundle])], place


def _symmetric_depths(
    trees: NDArray[Any],
    owner: NDArray[np.int64],
    split_depth: NDArray[np.int64],
    test_slot: NDArray[np.int64],
    leftmost: NDArray[np.bool_],
) -> NDArray[np.int64]:
    """Each tree's depth if it is symmetric and has at most 256 leaves, and otherwise 0.

    A tree is symmetric if it is full, and all its splits at one depth make the same test.
    """
    depths = np.bincount(owner[leftmost], minlength=len(trees))
    # Compare each split with the leftmost one at its depth. Depths are capped, because a tree that
    # is deeper than the cap gets 0 anyway.
    depth = np.minimum(split_depth, _MOST_SYMMETRIC_DEPTH)
    depth_tests = np.full((len(trees), _MOST_SYMMETRIC_DEPTH + 1), -1)
    depth_tests[owner[leftmost], depth[leftmost]] = test_slot[leftmost]
    mismatches = np.bincount(owner[depth_tests[owner, depth] != test_slot], minlength=len(trees))
    is_shallow = depths <= _MOST_SYMMETRIC_DEPTH
    is_full = trees["leaf_count"] == 1 << np.minimum(depths, _MOST_SYMMETRIC_DEPTH)
    return np.where(is_shallow & is_full & (mismatches == 0), depths, 0)


def _threshold_steps(code_count: int, first_bit: int, first_slot: int) -> NDArray[np.int64]:
    """Steps that put the mask of `code >= j` in slot `first_slot + j - 1`, for every `j` from 1.

    The step for `j` reads the masks of `j - stride` and `j + stride`, where `stride` is the lowest
    set bit of `j`. Those have larger strides, so the steps are sorted by stride, largest first.
    """
    j = np.arange(1, code_count)
    j = j[np.argsort(-(j & -j), kind="stable")]
    stride = j & -j
    slot = first_slot + j - 1
    within = np.where(j > stride, slot - stride, ALL)
    beyond = np.where(j + stride < code_count, slot + stride, NONE)
    tested_bit = first_bit + np.bitwise_count(stride - 1).astype(np.int64)
    return np.column_stack([slot, within, beyond, tested_bit])


def _leaf_tables(
    forest: Forest, trees: NDArray[Any], room: NDArray[np.int64], place: NDArray[np.int64]
) -> NDArray[np.uint32]:
    """Each tree's leaf values from left to right. Small trees get `add_shuffled`'s layout."""
    values = np.zeros((forest.leaf_width, room.sum()), np.uint32)
    place += np.repeat(trees["first_value"], trees["leaf_count"])
    values[:, place] = forest.leaf_values.view(np.uint32).T
    tables = values.reshape(forest.leaf_width, -1, _TABLE_VALUES)
    is_shuffled = np.repeat(trees["leaf_count"] <= scan.MAX_SHUFFLED_LEAVES, room // _TABLE_VALUES)

    # XOR each shuffled table, except a tree's first, with the table before it. `add_shuffled`
    # undoes this as it looks a leaf up; see its docstring in `kernels/cpu/vectors.py`.
    is_chained = is_shuffled.copy()
    is_chained[trees["first_value"] // _TABLE_VALUES] = False
    chained = np.flatnonzero(is_chained)
    tables[:, chained] ^= tables[:, chained - 1]

    # A shuffled table has its values' first bytes, then their second bytes, and so on.
    as_bytes = tables.view(np.uint8)
    by_value = as_bytes[:, is_shuffled].reshape(forest.leaf_width, -1, _TABLE_VALUES, 4)
    by_byte = by_value.swapaxes(2, 3)
    as_bytes[:, is_shuffled] = by_byte.reshape(forest.leaf_width, -1, 4 * _TABLE_VALUES)
    return np.pad(values, ((0, 0), (0, TABLE_SIZE)))


def leaves_from_left(forest: Forest) -> NDArray[np.int32]:
    """Each tree's leaf numbers, in the order in which the scan kernel counts its leaves."""
    trees = np.zeros(forest.tree_count, scan.TREE)
    trees["leaf_count"] = np.diff(forest.leaf_starts)
    _, place = _order_trees(forest, trees)
    first_leaf = np.repeat(forest.leaf_starts[:-1], trees["leaf_count"])
    numbers = np.empty(len(place), np.int32)
    numbers[first_leaf + place] = np.arange(len(place)) - first_leaf
    return numbers


def walk_program(forest: Forest, codebook: Codebook) -> WalkProgram:
    sizes = np.diff(forest.split_starts)
    first_split = np.repeat(forest.split_starts[:-1].astype(np.int32), sizes)
    first_leaf = np.repeat(forest.leaf_starts[:-1].astype(np.int32), sizes)
    categorical = forest.category_set >= 0
    missing_right = ~forest.missing_left & ~categorical
    padded = np.zeros((len(missing_right) + 1, 4), np.int32)
    nodes = padded[1:]
    # `kernels/cpu/walk.py` describes a node's four numbers.
    nodes[:, 0] = 2 * codebook.channel + missing_right
    nodes[:, 1] = codebook.rank - missing_right
    for column, child in ((2, forest.left), (3, forest.right)):
        nodes[:, column] = np.where(child >= 0, first_split + child, child - first_leaf)

    empty = np.zeros(0, np.bool_)
    tables = [empty if c.goes_right is None else c.goes_right.ravel() for c in codebook.channels]
    table_starts = starts_of([len(table) for table in tables])
    channel, rank = codebook.channel[categorical], codebook.rank[categorical]
    nodes[categorical, 1] = ~(table_starts[channel] + rank * codebook.code_counts[channel])
    goes_right = np.concatenate([empty, *tables])
    return WalkProgram(
        plane_starts=codebook.plane_starts,
        split_starts=forest.split_starts,
        tree_output=forest.tree_output,
        nodes=padded,
        goes_right=goes_right,
        leaf_values=forest.leaf_values,
    )
