"""Fill the Neuron kernel's tensors for a forest whose leaves have been grouped."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from silvic_ray.devices.neuron.grouping import LIMBS, PARTITIONS, Band, Grouping
from silvic_ray.devices.nodes import child_nodes
from silvic_ray.model.forest import Forest

Tensors = dict[str, NDArray[Any]]

# The weight of the "is missing" term at a split that sends missing values right. It is larger than
# any rank. A missing value's other terms are zero, so the sum is still exact.
_MISSING_WEIGHT = 2.0**24


def _bfloat16(values: ArrayLike) -> NDArray[np.uint16]:
    """The bits of each value as bfloat16, rounded toward zero."""
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _limbs(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Three bfloat16 numbers, on a new last axis, whose sum is each value."""
    limbs = []
    for _ in range(LIMBS):
        limbs.append(_bfloat16(values))
        values = values - (limbs[-1].astype(np.uint32) << 16).view(np.float32)
    return np.stack(limbs, axis=-1)


class Packer:
    """Makes one launch's matrices at a time, since a whole forest's can take gigabytes."""

    def __init__(self, forest: Forest, grouping: Grouping) -> None:
        self._forest, self._grouping = forest, grouping
        self._term_starts = np.cumsum([0, *map(len, grouping.term_codes)])
        # A node's *edge* is 2 x its parent's index, plus 1 for a right child. A root's is -1.
        splits = len(forest.feature)
        edges = np.full(splits + len(forest.leaf_values), -1)
        edges[child_nodes(forest).ravel()] = np.arange(2 * splits)
        self._split_edges, self._leaf_edges = edges[:splits], edges[splits:]

    def terms(self) -> Tensors:
        """The tensors that turn byte planes into terms, which every launch shares."""
        shape, plane_starts = self._grouping.shape, self._grouping.codebook.plane_starts
        spread = np.zeros(*shape.tensors()["spread"])
        rules = np.zeros(*shape.tensors()["term_rules"])
        for channel, codes in enumerate(self._grouping.term_codes):
            panel, row = np.divmod(self._term_starts[channel] + np.arange(len(codes)), PARTITIONS)
            is_byte = codes < 0
            rules[row, panel, 0], rules[row, panel, 1] = codes, is_byte
            for byte, plane in enumerate(range(*plane_starts[channel : channel + 2])):
                # A byte term takes one plane as it is. A flag needs the whole code.
                weights = np.where(is_byte, codes == ~byte, 256.0**byte)
                spread[panel, plane % PARTITIONS, plane // PARTITIONS, row] = _bfloat16(weights)
        return {"spread": spread, "term_rules": rules}

    def launches(self, band: Band, values: NDArray[np.float32]) -> Iterator[Tensors]:
        """Yield the tensors of each launch. `values` has a row for each of the band's leaves."""
        shape = self._grouping.shape
        for first in range(0, band.group_count, shape.launch_groups):
            span = slice(*np.searchsorted(band.group, [first, first + shape.launch_groups]))
            tensors = self._launch(
                band.leaf[span], band.group[span] - first, band.seat[span], values[span]
            )
            yield {
                name: np.ascontiguousarray(
                    array.reshape(shape.chunks, shape.groups, PARTITIONS, -1).swapaxes(1, 2)
                )
                for name, array in tensors.items()
            }

    def _launch(
        self,
        leaf: NDArray[np.int32],
        group: NDArray[np.int32],
        seat: NDArray[np.int32],
        values: NDArray[np.float32],
    ) -> Tensors:
        """Arrays indexed by group, then partition. Zeros are padding that adds nothing."""
        shape = self._grouping.shape
        grouped = (shape.launch_groups, PARTITIONS)
        select = np.zeros((*grouped, shape.term_panels, PARTITIONS), np.uint16)
        paths = np.zeros((*grouped, PARTITIONS), np.uint16)
        limits = np.zeros((*grouped, 2), np.float32)
        limbs = np.zeros((*grouped, shape.seats, shape.lanes, LIMBS), np.uint16)

        leaf_row = _rows_within(group)
        limbs[group, leaf_row, seat] = _limbs(values)

        below, edge = self._climb(leaf)
        parent, is_right = np.divmod(edge, 2)
        # Find each group's splits, as the distinct keys `group * stride + split`.
        stride = max(1, len(self._split_edges))
        keys, above = np.unique(
            group[below].astype(np.int64) * stride + parent, return_inverse=True
        )
        split_group, split = np.divmod(keys, stride)
        split_row = _rows_within(split_group)
        # Right turns weigh 1 and left turns -1, so a row's sum equals the leaf's count of right
        # turns only if the row follows the leaf's whole path.
        paths[group[below], split_row[above], leaf_row[below]] = _bfloat16(2 * is_right - 1)
        limits[group, leaf_row, 1] = np.bincount(below, weights=is_right, minlength=len(leaf))

        channels = self._grouping.codebook.channel[split]
        for channel in np.unique(channels):
            chosen = np.flatnonzero(channels == channel)
            weights, thresholds = self._tests(channel, split[chosen])
            panel, row = np.divmod(np.arange(*self._term_starts[channel : channel + 2]), PARTITIONS)
            groups, split_rows = split_group[chosen], split_row[chosen]
            select[groups[:, None], row, panel, split_rows[:, None]] = _bfloat16(weights)
            limits[groups, split_rows, 0] = thresholds
        return {"select": select, "paths": paths, "limits": limits, "limbs": limbs}

    def _climb(self, leaf: NDArray[np.int32]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """List every edge from each leaf up to its root, as (positions in `leaf`, edges)."""
        below, edge = np.arange(len(leaf)), self._leaf_edges[leaf]
        belows, edges = [], []
        while len(below):
            below, edge = below[edge >= 0], edge[edge >= 0]
            belows.append(below)
            edges.append(edge)
            edge = self._split_edges[edge // 2]
        return np.concatenate(belows), np.concatenate(edges)

    def _tests(self, channel: int, splits: NDArray[np.intp]) -> tuple[ArrayLike, ArrayLike]:
        """Weights on the channel's terms, and the thresholds above which these splits go right."""
        codebook, codes = self._grouping.codebook, self._grouping.term_codes[channel]
        rank, goes_right = codebook.rank[splits], codebook.channels[channel].goes_right
        if goes_right is not None:
            # A code that goes left weighs -1, and any other 0.
            return goes_right[rank[:, None], codes] - np.float32(1), -0.5
        missing = _MISSING_WEIGHT * ~self._forest.missing_left[splits]
        return np.where(codes < 0, 256.0**~codes, missing[:, None]), rank


def _rows_within(group: NDArray[Any]) -> NDArray[np.intp]:
    """Number the items of each group from 0: `[4, 4, 7]` gives `[0, 1, 0]`. `group` is sorted."""
    return np.arange(len(group)) - np.searchsorted(group, group)
