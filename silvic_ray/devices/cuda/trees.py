"""Pack trees into the records that the CUDA kernels walk. `trees.cuh` describes the format."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.cuda.planes import Planes
from silvic_ray.devices.cuda.runtime import WARP, Constants
from silvic_ray.devices.nodes import child_nodes
from silvic_ray.errors import ModelError
from silvic_ray.model.forest import Forest, starts_of

QUAD_BYTES = 16
MAX_CHUNK_BYTES = 1 << 31
"""The kernel's offsets within a chunk have 32 bits."""

# A leaf's value is stored complemented, and the kernel recognises it by a 1 among its top five
# exponent bits, which start at this bit. From 2**121 up the complement has no 1 there, so such a
# value cannot be stored in its node.
_MARK_SHIFT = 26
_LEAST_UNMARKED = 2.0**121


@dataclass(frozen=True, eq=False)
class Trees:
    records: NDArray[np.uint8]
    starts: NDArray[np.int64]
    """Where each record starts, in bytes, and where the last ends."""
    record_starts: NDArray[np.int64]
    """Where each tree's record starts, in model order. `records` may be in another order."""
    set_unit: int
    """The unit, in bytes, of the set offset in a node's rank field; 0 if there are no sets."""
    leaves_inline: bool
    """Whether a leaf's word holds its value, rather than its number."""
    constants: Constants

    @property
    def largest_bytes(self) -> int:
        return int(np.diff(self.starts).max())

    def chunk_starts(self, chunk_bytes: int) -> NDArray[np.int64]:
        """Bounds of runs of whole records that fit in `chunk_bytes`, in units of QUAD_BYTES."""
        bounds = [0]
        while bounds[-1] < self.starts[-1]:
            end = np.searchsorted(self.starts, bounds[-1] + chunk_bytes, side="right") - 1
            bounds.append(int(self.starts[end]))
        return np.array(bounds, np.int64) // QUAD_BYTES


def pack_trees(forest: Forest, planes: Planes, numbered: bool = False) -> Trees:
    """With `numbered`, a leaf's word holds its number even if its value would fit."""
    split_counts = np.diff(forest.split_starts)
    is_one_leaf = split_counts == 0
    # A tree that is one leaf gets an extra node: a root that sends every row left to the leaf.
    node_counts = 2 * split_counts + 1 + is_one_leaf
    tree = np.repeat(np.arange(forest.tree_count), split_counts)
    set_splits = np.flatnonzero(forest.category_set >= 0)
    set_tree = tree[set_splits]

    # The rank and child fields get at least 8 bits. If both have exactly 8 in a 32-bit node, the
    # kernel finds the child with one instruction.
    most_sets = int(np.bincount(set_tree).max(initial=0))
    rank_bits = max(8, planes.largest_code.bit_length(), most_sets.bit_length())
    child_bits = max(8, int(node_counts.max() - 1).bit_length())
    flag_shift = rank_bits + child_bits
    place_shift = flag_shift + bool(most_sets)
    node_bits = place_shift + (planes.row_bytes * WARP - 1).bit_length()
    node_bytes = 4 if node_bits <= 32 else 8

    set_unit, set_offsets, set_bytes = _place_sets(forest, planes, set_splits, set_tree, rank_bits)
    root_offset = 8 + node_bytes  # ROOT_OFFSET in `trees.cuh`.
    sets_offset = root_offset + node_counts * node_bytes
    sizes = sets_offset + set_bytes
    sizes += -sizes % QUAD_BYTES
    if node_bits > 64 or sizes.max() > MAX_CHUNK_BYTES:
        raise ModelError(
            f"a tree of {split_counts.max() + 1:,} leaves over {len(planes.features):,} features "
            "is too large for device 'cuda'; use device 'cpu'"
        )
    order = _record_order(forest)
    starts = starts_of(sizes[order])
    header_at = np.empty_like(sizes)
    header_at[order] = starts[:-1]
    first_node = (header_at + root_offset) // node_bytes

    records = np.zeros(starts[-1], np.uint8)
    words, nodes = records.view(np.uint32), records.view(f"u{node_bytes}")
    header_word = header_at // 4
    words[header_word] = forest.tree_output
    words[header_word + 1] = sets_offset
    words[header_word + 2] = sizes

    left_index, split_index, leaf_index = _node_indexes(forest, tree)
    rank_field = (1 << rank_bits) - 1 - planes.index
    rank_field[set_splits] = (1 << flag_shift) | set_offsets
    split_words = (planes.places << place_shift) | (left_index << rank_bits) | rank_field
    nodes[first_node[tree] + split_index] = split_words

    leaf_tree = np.repeat(np.arange(forest.tree_count), split_counts + 1)
    leaf_rotation = (place_shift + 2 - _MARK_SHIFT) % (8 * node_bytes)
    fits = forest.leaf_width == 1 and bool(np.abs(forest.leaf_values).max() < _LEAST_UNMARKED)
    inline = fits and not numbered
    held = forest.leaf_values[:, 0] if inline else np.arange(len(leaf_tree), dtype=np.uint32)
    complemented = (~held.view(np.uint32)).astype(nodes.dtype)
    leaf_words = _rotated_left(complemented, leaf_rotation)
    nodes[(first_node + is_one_leaf)[leaf_tree] + leaf_index] = leaf_words
    nodes[first_node[is_one_leaf]] = 1 << rank_bits  # The extra root, whose left child is node 1.

    set_at = (header_at + sets_offset)[set_tree] + set_unit * set_offsets
    set_plane, set_index = planes.plane[set_splits], planes.index[set_splits]
    for plane, bits in planes.sets.items():
        in_plane = set_plane == plane
        records[set_at[in_plane, None] + np.arange(bits.shape[1])] = bits[set_index[in_plane]]
    constants: Constants = {
        "NODE_TYPE": f"u{8 * node_bytes}",
        "RANK_BITS": rank_bits,
        "CHILD_BITS": child_bits,
        "SETS": int(set_unit > 0),
        "LEAF_WIDTH": forest.leaf_width,
        "LEAF_ROTATION": leaf_rotation,
        "LEAVES_INLINE": int(inline),
    }
    return Trees(records, starts, header_at, set_unit, inline, constants)


def _rotated_left(words: NDArray[Any], bits: int) -> NDArray[Any]:
    width = 8 * words.itemsize
    return np.asarray((words << bits) | (words >> ((width - bits) % width)))


def _record_order(forest: Forest) -> NDArray[np.intp]:
    """Sort the trees by output, so that the kernel seldom changes which sums it holds.

    The sort is stable, so each output still gets its additions in model order. That would not hold
    if the vector leaves of two trees shared only some outputs, so such a forest is not sorted.
    """
    if (forest.tree_output % forest.leaf_width).any():
        return np.arange(forest.tree_count)
    return np.argsort(forest.tree_output, kind="stable")


def _place_sets(
    forest: Forest, planes: Planes, splits: NDArray[np.intp], tree: NDArray[np.intp], rank_bits: int
) -> tuple[int, NDArray[np.int64], NDArray[np.int64]]:
    """Give the unit of set offsets, each set's offset in its tree, and each tree's bytes of sets.

    An offset counts units. The unit is the smallest power of two, in bytes, with which every
    offset fits in a rank field.
    """
    widths = np.zeros(len(planes.table), np.int64)
    widths[list(planes.sets)] = [bits.shape[1] for bits in planes.sets.values()]
    first_set = np.searchsorted(tree, np.arange(forest.tree_count + 1))
    unit = 1
    while True:
        before = starts_of(-(-widths[planes.plane[splits]] // unit))
        offsets = before[:-1] - before[first_set[tree]]
        if offsets.max(initial=0) < 1 << rank_bits:
            tree_bytes = unit * np.diff(before[first_set])
            return (unit if len(splits) else 0), offsets, tree_bytes
        unit *= 2


def _node_indexes(forest: Forest, tree: NDArray[np.intp]) -> tuple[NDArray[np.int64], ...]:
    """Number each tree's nodes. Gives the index of each left child, each split and each leaf.

    The order is breadth first, so the nodes that a warp reads at once are in different banks.
    """
    children = child_nodes(forest)
    is_split = children < len(tree)
    roots = forest.split_starts[:-1][np.diff(forest.split_starts) > 0]
    by_depth = [roots]
    while len(parents := by_depth[-1]):
        by_depth.append(children[parents][is_split[parents]])
    order = np.concatenate(by_depth)
    order = order[np.argsort(tree[order], kind="stable")]

    # A root is node 0. Counting a tree's splits breadth first from 0, the children of split `n` are
    # the nodes `2n + 1` and `2n + 2`.
    left_index = np.zeros(len(tree), np.int64)
    left_index[order] = 1 + 2 * (np.arange(len(tree)) - forest.split_starts[tree])
    node_index = np.zeros(len(tree) + len(forest.leaf_values), np.int64)
    node_index[children] = left_index[:, None] + np.arange(2)
    return left_index, node_index[: len(tree)], node_index[len(tree) :]
