"""Fit a forest to the Neuron kernel: its terms, its groups and the shape of the program.

`kernels/neuron/add_trees.py` defines the words. Nothing here needs the SDK.
"""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.codebook import Channel, Codebook, build_codebook
from silvic_ray.errors import ModelError
from silvic_ray.jit import cached_njit
from silvic_ray.model.forest import Forest, starts_of

PARTITIONS = 128
LIMBS = 3
MAX_TERMS = 8192
# Half a core's HBM. A forest that fits has under 2**24 splits, so its codes are exact in float32.
MAX_FOREST_BYTES = 8 << 30
# Loops are unrolled, and huge programs take hours to compile.
MAX_INSTRUCTIONS = 20_000
# If no non-zero value is smaller than this, no limb and no sum of values is subnormal.
SMALLEST_VALUE = 2.0**-103

_PASS_ROWS = 512
_MAX_PASSES = 8
_CHUNK_VALUES = PARTITIONS // LIMBS  # A chunk's limbs for one pass fill one PSUM bank.
_MAX_LANES = _CHUNK_VALUES // 3
_CHUNK_MATRICES = 128  # They take 32 KiB of each SBUF partition, leaving room for the next chunk.


@dataclass(frozen=True)
class KernelShape:
    """All that the compiled program depends on."""

    rows: int
    plane_panels: int
    planes: int
    term_panels: int
    chunks: int
    groups: int
    seats: int
    lanes: int

    @property
    def launch_groups(self) -> int:
        return self.chunks * self.groups

    def launches(self, band: "Band") -> int:
        return math.ceil(band.group_count / self.launch_groups)

    def tensors(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each of the kernel's arguments."""
        grouped = (self.chunks, PARTITIONS, self.groups)
        return {
            "planes": ((self.plane_panels, self.planes, self.rows), "uint8"),
            "spread": ((self.term_panels, self.planes, self.plane_panels, PARTITIONS), "uint16"),
            "term_rules": ((PARTITIONS, self.term_panels, 2), "float32"),
            "select": ((*grouped, self.term_panels * PARTITIONS), "uint16"),
            "paths": ((*grouped, PARTITIONS), "uint16"),
            "limits": ((*grouped, 2), "float32"),
            "limbs": ((*grouped, self.seats * self.lanes * LIMBS), "uint16"),
            "totals": ((PARTITIONS, self.rows // PARTITIONS, self.lanes), "float32"),
        }


@dataclass(frozen=True, eq=False)
class Band:
    """Consecutive outputs that are added up at once, each in its own lane.

    `leaf`, `group`, `seat` and `values` have an item for each leaf of the trees that add to these
    outputs, in the order of addition.
    """

    outputs: slice
    base: NDArray[np.float32]
    leaf: NDArray[np.int32]
    group: NDArray[np.int32]
    seat: NDArray[np.int32]
    values: NDArray[np.float32]
    """Shape (leaves, lanes). Where a leaf has no value for a lane, this holds -0.0, because adding
    -0.0 changes no sum."""
    may_be_minus_zero: bool

    @property
    def group_count(self) -> int:
        return int(self.group[-1]) + 1


@dataclass(frozen=True, eq=False)
class Grouping:
    """A forest's terms, its leaves in groups, and the kernel shape that holds them."""

    codebook: Codebook
    term_codes: tuple[NDArray[np.intp], ...]
    """For each channel, one number for each of its terms. A number `c >= 0` is the flag for
    `code == c`, and a negative number `~b` is byte `b` of the code."""
    bands: tuple[Band, ...]
    shape: KernelShape


def is_minus_zero(values: NDArray[np.float32]) -> NDArray[np.bool_]:
    return np.asarray(np.signbit(values) & (values == 0))


def group_forest(forest: Forest) -> Grouping:
    """Raise ModelError if the kernel cannot score the forest exactly."""
    _check_trees(forest)
    codebook = build_codebook(forest)
    sends_missing_right = np.zeros(len(codebook.channels), np.bool_)
    sends_missing_right[codebook.channel[~forest.missing_left]] = True
    term_codes = tuple(
        map(_term_codes, codebook.channels, np.diff(codebook.plane_starts), sends_missing_right)
    )
    planes, terms = int(codebook.plane_starts[-1]), sum(map(len, term_codes))
    if max(planes, terms) > MAX_TERMS:
        _refuse(
            f"its features and categories take {max(planes, terms):,} terms, "
            f"and the limit is {MAX_TERMS:,}"
        )
    bands = _bands(forest)
    shape = _shape(planes, terms, bands)
    size = _matrix_bytes(shape, bands)
    if size > MAX_FOREST_BYTES:
        _refuse(
            f"its matrices take {size >> 20:,} MiB, and the limit is {MAX_FOREST_BYTES >> 20:,}"
        )
    return Grouping(codebook, term_codes, bands, shape)


def _check_trees(forest: Forest) -> None:
    if (depth := forest.leaf_depths.max()) > PARTITIONS:
        _refuse(f"a tree is {depth} splits deep, and the limit is {PARTITIONS}")
    for name, values in [("leaf value", forest.leaf_values), ("base score", forest.base)]:
        tiny = values[(values != 0) & (np.abs(values) < SMALLEST_VALUE)]
        if len(tiny):
            _refuse(
                f"the {name} {tiny[0]!s} is nearer zero than {SMALLEST_VALUE:.1e}, "
                "where the hardware may drop bits"
            )


def _matrix_bytes(shape: KernelShape, bands: tuple[Band, ...]) -> int:
    tensors = shape.tensors()
    launch_bytes = 0
    for name in ("select", "paths", "limits", "limbs"):
        dimensions, dtype = tensors[name]
        launch_bytes += math.prod(dimensions) * np.dtype(dtype).itemsize
    # A band that may give -0.0 has a second sum, for the sign.
    launches = sum(shape.launches(band) * (2 if band.may_be_minus_zero else 1) for band in bands)
    return launch_bytes * launches


def _refuse(reason: str) -> NoReturn:
    raise ModelError(f"device neuron cannot score this model exactly: {reason}; use another device")


def _term_codes(channel: Channel, planes: int, sends_missing_right: np.bool_) -> NDArray[np.intp]:
    if channel.goes_right is None:
        # Each byte of the code, and then the flag for the missing code, 0, if a split needs it.
        return np.arange(-planes, 1 if sends_missing_right else 0)
    # A flag for each code that some split sends left.
    return np.flatnonzero(~channel.goes_right.all(axis=0))


def _even_share(total: int, most: int) -> int:
    """Divide `total` into as few equal shares of at most `most` as possible. Gives their size."""
    return math.ceil(total / math.ceil(total / most))


def _bands(forest: Forest) -> tuple[Band, ...]:
    width, sizes = forest.leaf_width, np.diff(forest.leaf_starts)
    lanes = _even_share(width, _MAX_LANES)
    # Every group gets as many seats as the fullest group needs. This limit keeps a run of tiny
    # trees in one group from raising that number for all.
    max_seats = min(_CHUNK_VALUES // lanes, int(1.5 * PARTITIONS / sizes.mean()) + 2)
    bases = np.pad(forest.base, (0, lanes))
    bands = []
    for first in range(0, forest.output_count, lanes):
        offsets = first - forest.tree_output
        trees = np.flatnonzero((offsets > -lanes) & (offsets < width))
        if not len(trees):
            continue
        counts = sizes[trees]
        leaf, group, seat = places = np.empty((3, counts.sum()), np.int32)
        _group_leaves(trees, forest.split_starts, forest.left, forest.right, max_seats, places)
        column = np.repeat(offsets[trees], counts)[:, None] + np.arange(lanes)
        values = forest.leaf_values[leaf[:, None], column % width]
        values[(column < 0) | (column >= width)] = -0.0
        base = bases[first : first + lanes]
        # A sum can be -0.0 only if the base is, and every tree has a leaf that is.
        tree_has_minus_zero = np.logical_or.reduceat(is_minus_zero(values), starts_of(counts)[:-1])
        may_be_minus_zero = bool((is_minus_zero(base) & tree_has_minus_zero.all(axis=0)).any())
        outputs = slice(first, min(first + lanes, forest.output_count))
        bands.append(Band(outputs, base, leaf, group, seat, values, may_be_minus_zero))
    return tuple(bands)


@cached_njit()
def _group_leaves(
    trees: Any, split_starts: Any, left: Any, right: Any, max_seats: int, places: Any
) -> None:
    """Write each leaf, its group and its seat to `places`.

    Leaves are taken depth first, so that those of a group share most of their splits.
    """
    stack = np.empty((PARTITIONS + 1, 2), np.int64)  # A node, and its depth.
    written = group = 0
    leaves = splits = seats = 0  # What the current group holds.
    for tree in trees:
        first = split_starts[tree]
        tree_leaves = split_starts[tree + 1] - first + 1
        # Dividing a tree between groups takes an extra seat and repeats its upper splits. If this
        # group is nearly full and the tree would fit in a new one, start a new one.
        fits_only_new_group = tree_leaves <= PARTITIONS < leaves + tree_leaves
        is_nearly_full = 4 * leaves >= 3 * PARTITIONS
        if seats == max_seats or (fits_only_new_group and is_nearly_full):
            group += 1
            leaves = splits = seats = 0
        seats += 1
        root = 0 if tree_leaves > 1 else ~0
        stack[0, 0], stack[0, 1] = root, 0
        height = 1
        while height:
            height -= 1
            node, depth = stack[height, 0], stack[height, 1]
            if node >= 0:
                stack[height, 0], stack[height, 1] = right[first + node], depth + 1
                stack[height + 1, 0], stack[height + 1, 1] = left[first + node], depth + 1
                height += 2
                splits += 1
                continue
            if leaves == PARTITIONS or splits > PARTITIONS:
                # The tree goes on in a new group, which repeats the splits above this leaf.
                group += 1
                leaves = 0
                splits = depth
                seats = 1
            places[0, written] = first + tree + ~node
            places[1, written] = group
            places[2, written] = seats - 1
            written += 1
            leaves += 1


def _shape(plane_count: int, term_count: int, bands: tuple[Band, ...]) -> KernelShape:
    plane_panels = max(1, math.ceil(plane_count / PARTITIONS))
    planes = min(PARTITIONS, 32 * max(1, math.ceil(plane_count / 32)))
    term_panels = max(1, math.ceil(term_count / PARTITIONS))
    # A tile's codes and its terms each take at most 64 KiB in each partition.
    passes = min(_MAX_PASSES, MAX_TERMS // PARTITIONS // max(plane_panels, term_panels))
    lanes = len(bands[0].base)
    seats = 1 + max(int(band.seat.max()) for band in bands)
    groups_needed = max(band.group_count for band in bands)
    most_groups = min(_CHUNK_VALUES // (seats * lanes), _CHUNK_MATRICES // (term_panels + 1))
    groups = _even_share(groups_needed, most_groups)
    # These two count the instructions of `add_trees` once its loops are unrolled.
    fixed_instructions = 3 + plane_panels + term_panels * (1 + passes * (plane_panels + 2))
    chunk_instructions = 4 + passes * (groups * (term_panels + 7) + 1) + groups * seats
    most_chunks = (MAX_INSTRUCTIONS - fixed_instructions) // chunk_instructions
    chunks = _even_share(math.ceil(groups_needed / groups), most_chunks)
    rows = passes * _PASS_ROWS
    return KernelShape(rows, plane_panels, planes, term_panels, chunks, groups, seats, lanes)
