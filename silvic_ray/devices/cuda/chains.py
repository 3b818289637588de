"""Cut trees into the chains of steps that `scan.cu` follows. That file describes the format."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.cuda.planes import Planes
from silvic_ray.jit import cached_njit
from silvic_ray.model.forest import Forest, starts_of

PLANE_MASKS = 32
STEP = np.dtype([("masks", "u2", 3), ("pop", "u1"), ("push", "u1")])

_STEPS_AT_ONCE = 8
_NO_ROWS_MASK = 16  # The mask of `high >= 16`.
_LOW_MASKS_AFTER = 16
_SLOT_UNIT = 4  # A step stores a slot's number times this.
_EXIT_IS_LEFT = 0x80


@dataclass(frozen=True, eq=False)
class Chains:
    """Each array has a row for each tree, and then one for a tree that changes no sum."""

    steps: NDArray[Any]
    """Shape (trees + 1, step count). No row takes the exit of a step that only pads."""
    values: NDArray[np.float32]
    """Shape (trees + 1, exits). Item `n` is the leaf value of a row whose last exit was at step
    `n`. The final item is for a row that takes no exit."""

    def bundles(self, forest: Forest, teams: int) -> tuple[NDArray[Any], ...]:
        """The kernel's `steps`, `values` and `bundle_starts`, with `teams` trees in a bundle."""
        counts = np.bincount(forest.tree_output, minlength=forest.output_count)
        bundle_starts = starts_of(-(-counts // teams))
        # Each output's last bundle is filled up with the tree that changes no sum.
        gaps = np.repeat(teams * bundle_starts[:-1] - starts_of(counts)[:-1], counts)
        trees = np.full(teams * bundle_starts[-1], forest.tree_count)
        trees[np.arange(forest.tree_count) + gaps] = np.argsort(forest.tree_output, kind="stable")
        steps = self.steps[trees]
        # Two teams may load in the same cycle, which is quicker if one reads an even-numbered mask
        # and the other an odd-numbered one. The order of a step's masks does not change its test.
        high = steps["masks"][:, :, :2]
        swapped = high[:, :, 0] % 2 != np.arange(len(trees))[:, None] % 2
        high[swapped] = high[swapped][:, ::-1]
        pairs = steps.reshape(len(trees) // teams, teams, -1, 2).swapaxes(1, 2)
        return np.ascontiguousarray(pairs), self.values[trees], bundle_starts


def build_chains(forest: Forest, planes: Planes, exit_bits: int) -> Chains:
    """For numeric splits on codes of one byte, and at most `2**exit_bits` leaves a tree."""
    sizes = np.diff(forest.split_starts)
    step_count = -(-int(sizes.max()) // _STEPS_AT_ONCE) * _STEPS_AT_ONCE
    step, pop, push = np.zeros((3, len(forest.feature)), np.int64)
    leaves = np.zeros((forest.tree_count, 1 << exit_bits), np.int64)
    children = np.column_stack([forest.left, forest.right]).astype(np.int64)
    _cut_trees(forest.split_starts, children, step, pop, push, leaves)

    steps = np.zeros((forest.tree_count + 1, step_count), STEP)
    steps["masks"] = _NO_ROWS_MASK
    high, low = np.divmod(planes.index + 1, 16)
    # `low >= 0` is true of every row, so it uses mask 0, which is `high >= 0`.
    masks = np.column_stack([high, high + 1, np.where(low > 0, _LOW_MASKS_AFTER + low, 0)])
    at = np.repeat(np.arange(forest.tree_count), sizes), step
    steps["masks"][at] = PLANE_MASKS * planes.plane[:, None] + masks
    steps["pop"][at], steps["push"][at] = pop, push

    values = np.full((forest.tree_count + 1, leaves.shape[1]), -0.0, np.float32)
    values[:-1] = forest.leaf_values[forest.leaf_starts[:-1, None] + leaves, 0]
    return Chains(steps, values)


@cached_njit()
def _cut_trees(
    split_starts: Any, children: Any, step: Any, pop: Any, push: Any, leaves: Any
) -> None:
    """Fill in each split's step number and control bytes, and the leaf of each tree's exits.

    A chain exits to a leaf if it can, and otherwise to the larger child. So after a push, it goes
    on into at most half of the subtree, and a tree of up to 256 leaves needs at most seven slots.
    """
    waiting = np.empty((leaves.shape[1], 2), np.int64)  # A split, and the exit that leads to it.
    for tree in range(len(leaves)):
        first, end = split_starts[tree], split_starts[tree + 1]
        sizes = _subtree_sizes(children[first:end])
        node = height = next_pop = 0
        last_exit = -1  # The rows that take no exit have the last item of `leaves`.
        for number in range(end - first):
            split = first + node
            left, right = children[split]
            exit_is_left = right >= 0 and (left < 0 or sizes[left] > sizes[right])
            exit_child, node = (left, right) if exit_is_left else (right, left)
            step[split] = number
            pop[split] = next_pop
            push[split] = _EXIT_IS_LEFT if exit_is_left else 0
            next_pop = 0
            if exit_child < 0:
                leaves[tree, number] = ~exit_child
            else:
                waiting[height] = exit_child, number
                height += 1
                push[split] += _SLOT_UNIT * height
            if node < 0:
                leaves[tree, last_exit] = ~node
                if height:
                    next_pop = _SLOT_UNIT * height
                    height -= 1
                    node, last_exit = waiting[height]


@cached_njit()
def _subtree_sizes(children: Any) -> Any:
    """How many splits each split of one tree has below it."""
    parent, sizes = np.full(len(children), -1), np.zeros(len(children), np.int64)
    for split in range(len(children)):
        for child in children[split]:
            if child >= 0:
                parent[child] = split
    for above in parent:
        while above >= 0:
            sizes[above] += 1
            above = parent[above]
    return sizes
