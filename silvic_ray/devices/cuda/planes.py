"""The tables by which `encode.cu` turns feature values into codes.

Here a *plane* holds one whole code for each row, of 1, 2 or 4 bytes.

The kernels that read trees have no test for missing values, so codes here differ from the
codebook's. A numeric code is the number of the plane's cuts below the value, and a missing value
gets one of those codes too.

A numeric channel takes one plane if every split that sends missing values right has a lower cut
than every split that sends them left. A missing value then gets a code between those two groups.
Otherwise each group gets a plane. A plane with more cuts than a code can count becomes several.

In a categorical channel, categories that every split sends the same way form one *class*, and a
value's code is the number of its class.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.codebook import Channel, Codebook, bit_lengths, distinct_rows, round_down
from silvic_ray.devices.cuda.runtime import WARP, Constants
from silvic_ray.model.forest import ZERO_BAND, Forest

GROUP = 4
"""Planes that the kernel searches at once. Their codes must fill whole words."""

_FIELDS = "zero_band missing_code first_cut first_class search_depth feature column padding"
PLANE = np.dtype([(name, "i4") for name in _FIELDS.split()])


@dataclass(frozen=True, eq=False)
class Planes:
    """The kernel's tables, and for each split of the forest its `plane` and `index`.

    A numeric split sends a code right if `code > index`. A categorical split does so if bit `code`
    of `sets[plane][index]` is 1.
    """

    features: NDArray[np.int64]
    """The features that the kernel reads, in order. A plane's `column` is a position here."""
    table: NDArray[Any]
    cuts32: NDArray[np.int32]
    cuts64: NDArray[np.int64]
    classes: NDArray[np.uint32]
    sets: dict[int, NDArray[np.uint8]]
    code_bytes: int
    largest_code: int
    plane: NDArray[np.int64]
    index: NDArray[np.int64]

    @property
    def row_bytes(self) -> int:
        return len(self.table) * self.code_bytes

    @property
    def places(self) -> NDArray[np.int64]:
        """For each split, the byte offset in a strip of the first row's code for that split."""
        line, byte = np.divmod(self.plane * self.code_bytes, 4)
        return np.asarray(4 * WARP * line + byte)

    @property
    def constants(self) -> Constants:
        return {"CODE_TYPE": f"u{8 * self.code_bytes}"}


@dataclass(frozen=True, eq=False)
class _Plane:
    channel: Channel
    cuts: NDArray[np.float64]
    missing_code: int
    classes: NDArray[np.intp] | None = None
    sets: NDArray[np.uint8] | None = None
    """This and `classes` are None for a numeric channel."""

    @property
    def largest_code(self) -> int:
        if self.classes is None:
            return len(self.cuts)
        return max(self.missing_code, int(self.classes.max()))


def build_planes(forest: Forest, codebook: Codebook) -> Planes:
    index = codebook.rank.astype(np.int64)
    undivided = list(_undivided_planes(forest, codebook, index))
    code_bytes = _code_bytes([plane for plane, _ in undivided])
    most_cuts = 256**code_bytes - 1
    planes: list[_Plane] = []
    plane_of, sets = np.empty_like(index), {}
    for plane, splits in undivided:
        if plane.sets is not None:
            plane_of[splits] = len(planes)
            sets[len(planes)] = plane.sets
            planes.append(plane)
            continue
        division, index[splits] = np.divmod(index[splits], most_cuts)
        plane_of[splits] = len(planes) + division
        for first in range(0, len(plane.cuts), most_cuts):
            cuts = plane.cuts[first : first + most_cuts]
            missing_code = min(max(plane.missing_code - first, 0), len(cuts))
            planes.append(_Plane(plane.channel, cuts, missing_code))

    # A forest with no split gets a plane too, so that no table or row is empty.
    planes = planes or [_Plane(Channel(0, False, np.zeros(0), None), np.zeros(0), 0)]
    # Planes with no cuts fill up the last group.
    planes += [_Plane(planes[-1].channel, np.zeros(0), 0)] * (-len(planes) % GROUP)
    largest_code = max(plane.largest_code for plane in planes)
    table = np.zeros(len(planes), PLANE)
    features = _describe_inputs(planes, table)
    cuts = _lay_out_cuts(planes, table)
    classes = _lay_out_classes(planes, table)
    return Planes(
        features=features,
        table=table,
        cuts32=_keys(round_down(cuts)),
        cuts64=_keys(cuts),
        classes=classes,
        sets=sets,
        code_bytes=code_bytes,
        largest_code=largest_code,
        plane=plane_of,
        index=index,
    )


def _undivided_planes(
    forest: Forest, codebook: Codebook, index: NDArray[np.int64]
) -> Iterator[tuple[_Plane, NDArray[np.intp]]]:
    """Yield each plane, however many cuts it has, with the splits that test it.

    This also sets the `index` of each numeric split to the position of its cut in its plane.
    """
    order = np.argsort(codebook.channel, kind="stable")
    ends = np.cumsum(np.bincount(codebook.channel))
    for channel, splits in zip(codebook.channels, np.split(order, ends[:-1])):
        if channel.goes_right is not None:
            classes, sets = _classes(channel.goes_right)
            yield _Plane(channel, channel.cuts, int(classes[0]), classes[1:], sets), splits
            continue
        rank, missing_left = codebook.rank[splits], forest.missing_left[splits]
        if rank[~missing_left].max(initial=0) < rank[missing_left].min(initial=channel.code_count):
            groups = [splits]
        else:
            groups = [splits[missing_left], splits[~missing_left]]
        for group in groups:
            ranks, index[group] = np.unique(codebook.rank[group], return_inverse=True)
            missing_code = int(index[group][~forest.missing_left[group]].max(initial=-1)) + 1
            yield _Plane(channel, channel.cuts[ranks - 1], missing_code), group


def _classes(goes_right: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.uint8]]:
    """The class of each codebook code, and each set's packed bits: 1 if that class goes right."""
    examples, classes = distinct_rows(np.ascontiguousarray(goes_right.T))
    return classes, np.packbits(goes_right[:, examples], axis=1, bitorder="little")


def _code_bytes(planes: list[_Plane]) -> int:
    """The width that holds every class and gives a row the fewest bytes of codes."""
    largest_class = max((p.largest_code for p in planes if p.classes is not None), default=0)

    def row_bytes(width: int) -> int:
        most_cuts = 256**width - 1
        return width * sum(max(-(-plane.largest_code // most_cuts), 1) for plane in planes)

    return min((width for width in (1, 2, 4) if largest_class < 256**width), key=row_bytes)


def _describe_inputs(planes: list[_Plane], table: NDArray[Any]) -> NDArray[np.int64]:
    """Say in `table` what each plane reads and takes as missing. Gives the distinct features."""
    table["feature"] = [plane.channel.feature for plane in planes]
    features, table["column"] = np.unique(table["feature"], return_inverse=True)
    table["missing_code"] = [plane.missing_code for plane in planes]
    banded = [plane.channel.zero_is_missing for plane in planes]
    table["zero_band"] = np.where(banded, ZERO_BAND, -1).astype(np.float32).view(np.int32)
    return features.astype(np.int64)


def _lay_out_classes(planes: list[_Plane], table: NDArray[Any]) -> NDArray[np.uint32]:
    """All the planes' classes, end to end. Notes in `table` where they start."""
    classes = [np.zeros(0, np.intp) if p.classes is None else p.classes for p in planes]
    sizes = np.array([len(plane_classes) for plane_classes in classes])
    table["first_class"] = np.where(sizes > 0, np.cumsum(sizes) - sizes, -1)
    return np.concatenate(classes).astype(np.uint32)


def _lay_out_cuts(planes: list[_Plane], table: NDArray[Any]) -> NDArray[np.float64]:
    """All the planes' search trees, end to end. Notes in `table` their starts and depths."""
    counts = np.array([len(plane.cuts) for plane in planes])
    table["search_depth"] = bit_lengths(counts.reshape(-1, GROUP).max(axis=1)).repeat(GROUP)
    sizes = 1 << table["search_depth"].astype(np.int64)
    table["first_cut"] = np.cumsum(sizes) - sizes
    # Place the sorted cuts in a full search tree, breadth first. Counting from 1, cut k's height
    # above the bottom of the tree is the number of trailing zero bits in k.
    k = np.arange(1, counts.sum() + 1) - np.repeat(np.cumsum(counts) - counts, counts)
    places = table["first_cut"].repeat(counts) + (sizes.repeat(counts) + k) // (2 * (k & -k))
    cuts = np.full(sizes.sum(), np.inf)
    cuts[places] = np.concatenate([plane.cuts for plane in planes])
    return cuts


def _keys(floats: NDArray[Any]) -> NDArray[Any]:
    """Integers in the same order as the floats, with both zeros as 0."""
    magnitudes = np.abs(floats).view(f"i{floats.itemsize}")
    keys: NDArray[Any] = np.where(floats < 0, -magnitudes, magnitudes)
    return keys
