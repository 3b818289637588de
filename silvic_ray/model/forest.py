"""The one immutable form that every model format is lowered to."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from silvic_ray.errors import InputError, ModelError
from silvic_ray.model.links import Link

Level = str | int | float | bool

# LightGBM takes every value of this magnitude or less for zero.
ZERO_BAND = float(np.float32(1e-35))

LIMITS = {
    "features": 1_000_000,
    "outputs": 10_000,
    "trees": 10_000_000,
    "splits": 200_000_000,
    "leaf values": 1_000_000_000,
    "category bits": 16_000_000_000,
}


def check_limits(**counts: int) -> None:
    """Refuse a model past a limit. Readers call this before they allocate by a stated count."""
    for key, count in counts.items():
        name = key.replace("_", " ")
        if count > LIMITS[name]:
            raise ModelError(f"it has {count:,} {name}, and the limit is {LIMITS[name]:,}")
    if counts.get("trees") == 0:
        raise ModelError("it has no trees; train it before saving it")


def starts_of(counts: ArrayLike) -> NDArray[np.int64]:
    """Where runs of these lengths start when laid end to end, and where the last one stops."""
    return np.append(0, np.cumsum(counts, dtype=np.int64))


def plain_levels(values: Iterable[Any], what: str) -> tuple[Level, ...]:
    """A trained object's labels or categories as Python's own types."""
    levels = []
    for value in values:
        if not isinstance(value, Level | np.bool_ | np.integer | np.floating):
            raise ModelError(
                f"{what} include {value!r}; train with text, numbers or booleans, "
                "and with NaN for missing values"
            )
        levels.append(value.item() if isinstance(value, np.generic) else value)
    return tuple(levels)


@dataclass(frozen=True)
class Feature:
    """One input of the model."""

    name: str
    categorical: bool = False
    levels: tuple[Level, ...] | None = None
    """If given, a column's value stands for its position in this tuple."""
    known_codes: tuple[int, ...] | None = None
    """The category codes met in training, where the model records them."""
    trained_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class InputRules:
    """How the training library turns a column into the numbers that its splits compare."""

    precision: Literal["float32", "float64"] = "float64"
    missing_value: float | None = None
    """A number that stands for a missing value, besides NaN and null."""
    lowest_category: float = 0.0
    """The smallest value that still truncates to category 0."""
    refuses_unseen: bool = False
    """Whether a level not met in training is a bad row, rather than a missing value."""
    names_lose_spaces: bool = False
    """Whether the library saves a space in a feature's name as an underscore."""
    refuses_missing: bool = False
    refuses_infinite: bool = False
    arrays_hold_codes: bool = True
    """Whether a plain matrix holds positions in `levels`, rather than the levels themselves."""


@dataclass(frozen=True, eq=False)
class Forest:
    """Binary trees in flat arrays, validated once, because kernels check no bounds.

    Tree `t` owns splits `split_starts[t]:split_starts[t + 1]`, root first, and one leaf more than
    it has splits, from `leaf_starts[t]` on. A child `c >= 0` is the tree's split `c`; a child
    `c < 0` is its leaf `~c`. A value `x` goes left at a split as follows:

    - NaN, or `|x| <= ZERO_BAND` where `zero_is_missing`: if `missing_left`.
    - `category_set` is -1: if `x <= threshold`, in float64.
    - Otherwise: if `x >= rules.lowest_category` and bit `trunc(x)` of that set is 1. Set `s` is
      the words `set_words[set_starts[s]:set_starts[s + 1]]`, low bit first.

    Raw scores start from `base`. Tree by tree, the reached leaf's row of `leaf_values` is added
    in float32 to the outputs from `tree_output[t]` on.
    """

    format: str
    objective: str
    features: tuple[Feature, ...]
    base: NDArray[np.float32]
    split_starts: NDArray[np.int64]
    tree_output: NDArray[np.int32]
    round_starts: NDArray[np.int64]
    """Boosting round `r` is trees `round_starts[r]:round_starts[r + 1]`."""
    feature: NDArray[np.int32]
    threshold: NDArray[np.float64]
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    missing_left: NDArray[np.bool_]
    zero_is_missing: NDArray[np.bool_]
    category_set: NDArray[np.int32]
    leaf_values: NDArray[np.float32]
    """Shape (leaves, leaf_width); the width is 1 unless leaves are vectors."""
    set_starts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(1, np.int64))
    set_words: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, np.uint32))
    link: Link = field(default_factory=Link)
    averaged: bool = False
    """Whether the link's divisor is the number of rounds."""
    rules: InputRules = field(default_factory=InputRules)
    classes: tuple[Level, ...] | None = None
    """A classifier's labels: two for a single output, otherwise one per output."""
    named: bool = True
    """False if the library made the feature names up."""
    unpaired_levels: tuple[tuple[Level, ...], ...] = ()
    """Level lists that the model stores without saying which features they belong to."""
    best_rounds: int | None = None
    """Where early stopping ended. `load_forest` cuts the forest there, unless told otherwise."""

    def __post_init__(self) -> None:
        for name, dtype in _DTYPES.items():
            given = getattr(self, name)
            with np.errstate(over="ignore"):
                array = np.ascontiguousarray(given, dtype).view()
            # An index must not wrap around into range.
            if array.dtype.kind == "i" and not np.array_equal(array, given):
                raise ModelError(f"a {name} index is out of range; save the model again")
            array.flags.writeable = False
            object.__setattr__(self, name, array)
        _check_shapes(self)
        _check_ranges(self)
        self.leaf_depths  # noqa: B018 - finding the depths proves that the nodes form trees.

    @property
    def tree_count(self) -> int:
        return len(self.tree_output)

    @property
    def round_count(self) -> int:
        return len(self.round_starts) - 1

    @property
    def output_count(self) -> int:
        return len(self.base)

    @property
    def leaf_width(self) -> int:
        return int(self.leaf_values.shape[1])

    @cached_property
    def leaf_starts(self) -> NDArray[np.int64]:
        return self.split_starts + np.arange(len(self.split_starts))

    @cached_property
    def leaf_depths(self) -> NDArray[np.int32]:
        """How many splits lie above each leaf."""
        return _leaf_depths(self)

    @cached_property
    def used_features(self) -> NDArray[np.int64]:
        """The features that some split reads, in order."""
        return np.flatnonzero(np.bincount(self.feature))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything in the model, whatever file or object it came from."""
        digest = hashlib.sha256()
        for item in fields(self):
            value = getattr(self, item.name)
            digest.update(value if item.name in _DTYPES else repr(value).encode())
        return digest.hexdigest()

    def categories(self, index: int) -> NDArray[np.int64]:
        """The codes in category set `index`, in order."""
        words = self.set_words[self.set_starts[index] : self.set_starts[index + 1]]
        return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))

    def first_rounds(self, count: int) -> "Forest":
        """This forest cut to its first `count` boosting rounds."""
        if not 1 <= count <= self.round_count:
            raise InputError(
                f"iterations is {count}, but the model has {self.round_count} rounds; "
                f"give a number from 1 to {self.round_count}"
            )
        trees = self.round_starts[count]
        splits = self.split_starts[trees]
        per_split: dict[str, Any] = {name: getattr(self, name)[:splits] for name in _PER_SPLIT}
        return replace(
            self,
            split_starts=self.split_starts[: trees + 1],
            tree_output=self.tree_output[:trees],
            round_starts=self.round_starts[: count + 1],
            leaf_values=self.leaf_values[: splits + trees],
            link=replace(self.link, divisor=count) if self.averaged else self.link,
            best_rounds=None,
            **per_split,
        )

    def with_missing(self, value: float | None) -> "Forest":
        """This forest with a number that stands for a missing value. None changes nothing."""
        if value is None:
            return self
        number = None if math.isnan(value) else float(value)
        if number == self.rules.missing_value:
            return self
        return replace(self, rules=replace(self.rules, missing_value=number))


_PER_SPLIT: dict[str, type] = {
    "feature": np.int32,
    "threshold": np.float64,
    "left": np.int32,
    "right": np.int32,
    "missing_left": np.bool_,
    "zero_is_missing": np.bool_,
    "category_set": np.int32,
}
_DTYPES = _PER_SPLIT | {
    "base": np.float32,
    "split_starts": np.int64,
    "tree_output": np.int32,
    "round_starts": np.int64,
    "leaf_values": np.float32,
    "set_starts": np.int64,
    "set_words": np.uint32,
}


def _partitions(starts: NDArray[np.int64], total: int) -> bool:
    ordered = bool((np.diff(starts) >= 0).all())
    return len(starts) > 0 and starts[0] == 0 and starts[-1] == total and ordered


def _check_shapes(forest: Forest) -> None:
    splits, trees = len(forest.feature), forest.tree_count
    check_limits(
        features=len(forest.features),
        outputs=forest.output_count,
        trees=trees,
        splits=splits,
        leaf_values=forest.leaf_values.size,
    )
    if not forest.features:
        raise ModelError("it has no features; train it before saving it")
    if not (
        all(getattr(forest, name).shape == (splits,) for name in _PER_SPLIT)
        and len(forest.split_starts) == trees + 1
        and _partitions(forest.split_starts, splits)
        and _partitions(forest.round_starts, trees)
        and _partitions(forest.set_starts, len(forest.set_words))
        and forest.leaf_values.ndim == 2
        and forest.leaf_width > 0
        and len(forest.leaf_values) == splits + trees
        and (forest.classes is None or len(forest.classes) == max(forest.output_count, 2))
    ):
        raise ModelError("its arrays disagree in length, so it is damaged; save it again")


def refuse_any(faulty: Any, starts: NDArray[np.int64], fault: str) -> None:
    """Name the tree of the first faulty item, where tree `t` has the items from `starts[t]` on."""
    if faulty.any():
        tree = np.searchsorted(starts, faulty.argmax(), side="right") - 1
        raise ModelError(f"tree {tree} has {fault}, so the model is damaged; save it again")


def _check_ranges(forest: Forest) -> None:
    starts, sizes = forest.split_starts, np.diff(forest.split_starts)
    size = np.repeat(sizes, sizes)
    last_output = forest.output_count - forest.leaf_width
    ranges: list[tuple[Any, Any, Any, Any, str]] = [
        (forest.feature, 0, len(forest.features) - 1, starts, "a feature"),
        (forest.category_set, -1, len(forest.set_starts) - 2, starts, "a category set"),
        (forest.left, ~size, size - 1, starts, "a child"),
        (forest.right, ~size, size - 1, starts, "a child"),
        (forest.tree_output, 0, last_output, np.arange(len(starts)), "an output"),
    ]
    for values, low, high, owners, what in ranges:
        refuse_any((values < low) | (values > high), owners, f"{what} index out of range")
    refuse_any(np.isnan(forest.threshold) & (forest.category_set < 0), starts, "a NaN threshold")
    finite = np.isfinite(forest.leaf_values).all(axis=1)
    refuse_any(~finite, forest.leaf_starts, "a leaf value that is not finite in float32")
    if not np.isfinite(forest.base).all():
        raise ModelError("its base score is not finite in float32; train it again")


def _leaf_depths(forest: Forest) -> NDArray[np.int32]:
    """Find depths by pointer doubling, which takes log(depth) passes and ends on cycles too."""
    splits, sizes = len(forest.feature), np.diff(forest.split_starts)
    first_split = np.repeat(forest.split_starts[:-1].astype(np.int32), sizes)
    first_leaf = np.repeat((splits + forest.leaf_starts[:-1]).astype(np.int32), sizes)
    # Nodes are all splits, then all leaves, then one slot above every root.
    top = splits + len(forest.leaf_values)
    above = np.full(top + 1, top, np.int32)
    for child in (forest.left, forest.right):
        above[np.where(child >= 0, first_split + child, first_leaf + ~child)] = np.arange(splits)
    depth: NDArray[np.int32] = (above != top).astype(np.int32)
    # With as many links as non-root nodes, a shared child leaves another node without a parent.
    is_root = np.arange(splits) == first_split
    refuse_any((depth[:splits] == 0) != is_root, forest.split_starts, "a cycle or a shared node")
    orphan = (depth[splits:top] == 0) & np.repeat(sizes > 0, sizes + 1)
    refuse_any(orphan, forest.leaf_starts, "a cycle or a shared node")
    for _ in range(int(sizes.max()).bit_length()):
        if (above == top).all():
            break
        depth += depth[above]
        above = above[above]
    refuse_any(above[:splits] != top, forest.split_starts, "a cycle")
    return depth[splits:top]
