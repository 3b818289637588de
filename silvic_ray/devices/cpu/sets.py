"""Plan the scan kernel's tests of category sets.

Consecutive trees form a *phase*, small enough that the masks of its sets fit in the processor's
cache. A phase's sets are tested just before its trees, in *groups* of 8 or 64 sets of one channel.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.codebook import Codebook
from silvic_ray.kernels.cpu.permutes import TABLE_SIZE
from silvic_ray.kernels.cpu.scan import MAX_PERMUTED_CODES, SET_GROUP
from silvic_ray.model.forest import Forest, starts_of

_LEAST_PHASE_SPLITS = 1024


@dataclass(frozen=True)
class SetPlan:
    groups: NDArray[Any]
    answers: NDArray[np.uint8]
    """The groups' tables, end to end. For each code, a table has one bit for each set in its
    group, which is 1 if that set's split sends the code right."""
    end_groups: NDArray[np.intp]
    """For each tree, how many groups are tested before it."""
    slots: NDArray[np.int64]
    """For each categorical split, the slot of its mask."""
    end_slot: int


def plan_sets(forest: Forest, codebook: Codebook, first_slot: int) -> SetPlan:
    splits = np.flatnonzero(forest.category_set >= 0)
    widths = np.where(codebook.code_counts <= MAX_PERMUTED_CODES, 8, 64)
    channel_of = codebook.channel[splits]
    indexes = np.unique(channel_of)
    # In each phase, a channel's last group may be partly empty, which wastes work. So a phase is
    # made long enough to fill several groups for each channel.
    phase_splits = max(_LEAST_PHASE_SPLITS, 4 * widths[indexes].sum())
    tree_phase = np.searchsorted(splits, forest.split_starts[:-1]) // phase_splits
    phase_of = np.repeat(tree_phase, np.diff(forest.split_starts))[splits]

    owners: list[int] = []
    phases, tables = [], []
    group_of, bit_of = np.empty((2, len(splits)), np.int64)
    for index in indexes:
        goes_right, mine = codebook.channels[index].goes_right, channel_of == index
        assert goes_right is not None
        phase, place, table = _group(
            goes_right, phase_of[mine], codebook.rank[splits[mine]], widths[index]
        )
        group_of[mine], bit_of[mine] = np.divmod(place, widths[index])
        group_of[mine] += len(owners)
        owners += [index] * len(phase)
        phases += list(phase)
        tables += list(table)

    groups, owner = np.zeros(len(owners), SET_GROUP), np.array(owners, np.intp)
    groups["first_plane"] = codebook.plane_starts[owner]
    groups["plane_count"] = np.diff(codebook.plane_starts)[owner]
    groups["code_count"] = codebook.code_counts[owner]
    groups["table"] = starts_of([len(table) for table in tables])[:-1]
    order = np.argsort(phases, kind="stable")
    in_order, starts = np.array(phases, np.int64)[order], starts_of(widths[owner][order])
    groups["first_slot"][order] = (
        first_slot + starts[:-1] - starts[np.searchsorted(in_order, in_order)]
    )
    return SetPlan(
        groups[order],
        np.concatenate([*tables, np.zeros(TABLE_SIZE, np.uint8)]),
        np.searchsorted(in_order, tree_phase, side="right"),
        groups["first_slot"][group_of] + bit_of,
        int((groups["first_slot"] + widths[owner]).max(initial=first_slot)),
    )


def _group(
    goes_right: NDArray[np.bool_], phases: NDArray[np.intp], ranks: NDArray[np.int32], width: int
) -> tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.uint8]]:
    """Put one channel's sets into groups of `width`.

    Returns each group's phase, each split's place (`group * width + bit`), and each group's table.
    """
    distinct, which = np.unique(phases * len(goes_right) + ranks, return_inverse=True)
    phase, rank = np.divmod(distinct, len(goes_right))
    used, first, counts = np.unique(phase, return_index=True, return_counts=True)
    group_counts = -(-counts // width)
    place = np.arange(len(rank)) + np.repeat(width * starts_of(group_counts)[:-1] - first, counts)
    answers = np.zeros((width * group_counts.sum(), goes_right.shape[1]), np.bool_)
    answers[place] = goes_right[rank]
    by_code = answers.reshape(-1, width, answers.shape[1]).swapaxes(1, 2)
    tables = np.packbits(by_code, axis=2, bitorder="little").reshape(len(by_code), -1)
    return np.repeat(used, group_counts), place[which], tables
