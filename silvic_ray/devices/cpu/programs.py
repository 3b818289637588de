"""Lay a forest out as the arrays that the two CPU kernels run."""

from typing import Any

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

# A bundle has about this many leaves, so that its `R` masks stay in the L1 cache.
_BUNDLE_LEAVES = 128


def scan_program(forest: Forest, codebook: Codebook) -> ScanProgram:
    leaf_counts = np.diff(forest.leaf_starts)
    first_bit = scan.FIRST_REACH + _BUNDLE_LEAVES + int(leaf_counts.max()) + 8
    slot_count = first_bit + 8 * int(codebook.plane_starts[-1])
    first_test = np.zeros(len(codebook.channels), np.int64)
    test_steps = [np.zeros((0, 4), np.int64)]
    for index, channel in enumerate(codebook.channels):
        if channel.goes_right is None:
            bits, first_test[index] = first_bit + 8 * codebook.plane_starts[index], slot_count
            test_steps.append(_threshold_steps(channel.code_count, bits, slot_count))
            slot_count += channel.code_count

    # A numeric channel's slot j holds `code > j`, so its slot 0 marks the rows whose value is not
    # missing. A split that sends missing values right needs another slot: `slot[j] | ~slot[0]`.
    test_slot = first_test[codebook.channel] + codebook.rank
    adds_missing = np.flatnonzero(~forest.missing_left & (forest.category_set < 0))
    bases, first_use, which = np.unique(test_slot[adds_missing], True, True)
    present = first_test[codebook.channel[adds_missing[first_use]]]
    test_slot[adds_missing] = slot_count + which
    missing_tests = np.column_stack([slot_count + np.arange(len(bases)), bases, present])
    sets = plan_sets(forest, codebook, slot_count + len(bases))
    test_slot[forest.category_set >= 0] = sets.slots

    trees = np.zeros(forest.tree_count, scan.TREE)
    room = -(-leaf_counts // 16) * 16
    trees["first_value"], trees["output"] = np.cumsum(room) - room, forest.tree_output
    trees["end_group"], trees["leaf_count"] = sets.end_groups, leaf_counts
    assert sets.end_slot <= scan.MAX_SLOTS and leaf_counts.max() <= scan.MAX_LEAVES
    steps, place = _tree_steps(forest, trees, test_slot)
    return ScanProgram(
        slot_count=sets.end_slot,
        first_bit=first_bit,
        test_steps=np.concatenate(test_steps).astype(np.uint32),
        missing_tests=(MASK_BYTES * missing_tests).astype(np.uint32),
        set_groups=sets.groups,
        set_answers=sets.answers,
        trees=trees,
        tree_steps=steps,
        leaf_values=_leaf_tables(forest, trees, room, place),
    )


def _tree_steps(
    forest: Forest, trees: NDArray[Any], test_slot: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Sort the trees into bundles, and set their `first_reach`, `index_bits` and `end_step`.

    Returns the packed steps, and each leaf's number within its tree, counting from the left.
    """
    reach = starts_of(-(-trees["leaf_count"] // 8) * 8)[:-1]
    # A new bundle starts wherever this sum grows. That is when the last bundle is full, or when
    # new category sets are tested, because their masks overwrite those of the earlier sets.
    bundle = reach // _BUNDLE_LEAVES + trees["end_group"]
    trees["first_reach"] = scan.FIRST_REACH + reach - reach[np.searchsorted(bundle, bundle)]
    steps = np.zeros((4, len(test_slot)), np.int64)
    place = np.empty(len(forest.leaf_values), np.int64)
    scan.order_trees(forest.split_starts, forest.left, forest.right, trees, steps, place)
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
    depth_tests, cells = np.full((len(trees), 9), -1), (owner, np.minimum(split_depth, 8))
    depth_tests[owner[leftmost], cells[1][leftmost]] = test_slot[leftmost]
    strays = np.bincount(owner[depth_tests[cells] != test_slot], minlength=len(trees))
    is_full = (depths <= 8) & (trees["leaf_count"] == 2.0 ** np.minimum(depths, 9))
    return np.where(is_full & (strays == 0), depths, 0)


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
    return np.column_stack(
        [slot, within, beyond, first_bit + np.bitwise_count(stride - 1).astype(np.int64)]
    )


def _leaf_tables(
    forest: Forest, trees: NDArray[Any], room: NDArray[np.int64], place: NDArray[np.int64]
) -> NDArray[np.uint32]:
    """Each tree's leaf values from left to right. Small trees get `add_shuffled`'s layout."""
    values = np.zeros((forest.leaf_width, room.sum()), np.uint32)
    place += np.repeat(trees["first_value"], trees["leaf_count"])
    values[:, place] = forest.leaf_values.view(np.uint32).T
    tables = values.reshape(forest.leaf_width, -1, 16)
    shuffled = np.repeat(trees["leaf_count"] <= scan.MAX_SHUFFLED_LEAVES, room // 16)
    chained = shuffled.copy()
    chained[trees["first_value"] // 16] = False
    later = np.flatnonzero(chained)
    tables[:, later] ^= tables[:, later - 1]
    as_bytes = tables.view(np.uint8)
    by_value = as_bytes[:, shuffled].reshape(forest.leaf_width, -1, 16, 4)
    as_bytes[:, shuffled] = by_value.swapaxes(2, 3).reshape(forest.leaf_width, -1, 64)
    return np.pad(values, ((0, 0), (0, TABLE_SIZE)))


def leaves_from_left(forest: Forest) -> NDArray[np.int32]:
    """Each tree's leaf numbers, in the order in which the scan kernel counts its leaves."""
    trees = np.zeros(forest.tree_count, scan.TREE)
    trees["leaf_count"] = np.diff(forest.leaf_starts)
    steps = np.zeros((4, len(forest.feature)), np.int64)
    place = np.empty(len(forest.leaf_values), np.int64)
    scan.order_trees(forest.split_starts, forest.left, forest.right, trees, steps, place)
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
    nodes[:, 0], nodes[:, 1] = 2 * codebook.channel + missing_right, codebook.rank - missing_right
    for column, child in ((2, forest.left), (3, forest.right)):
        nodes[:, column] = np.where(child >= 0, first_split + child, child - first_leaf)

    none = np.zeros(0, np.bool_)
    tables = [none if c.goes_right is None else c.goes_right.ravel() for c in codebook.channels]
    table_starts = starts_of([len(table) for table in tables])
    channel, rank = codebook.channel[categorical], codebook.rank[categorical]
    nodes[categorical, 1] = ~(table_starts[channel] + rank * codebook.code_counts[channel])
    goes_right = np.concatenate([none, *tables])
    return WalkProgram(
        plane_starts=codebook.plane_starts,
        split_starts=forest.split_starts,
        tree_output=forest.tree_output,
        nodes=padded,
        goes_right=goes_right,
        leaf_values=forest.leaf_values,
    )
