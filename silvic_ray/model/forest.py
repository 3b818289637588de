"""`Forest`: the immutable form that a model of any format is converted to."""

import math
from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from silvic_ray.errors import InputError, ModelError
from silvic_ray.model import checks, extras, fingerprint
from silvic_ray.model.features import Feature, InputRules, Level
from silvic_ray.model.inputs import Inputs, Shares
from silvic_ray.model.linear import LinearLeaves
from silvic_ray.model.links import Link, Threshold

__all__ = ["ZERO_BAND", "Feature", "Forest", "InputRules", "Level", "starts_of"]

# LightGBM treats every value of this magnitude or less as zero.
ZERO_BAND = float(np.float32(1e-35))

_MOST_SPLITS_SAMPLED = 200_000
# A threshold this large stands for infinity: its split only sets missing values apart.
_HUGE_THRESHOLD = 1e300


def starts_of(counts: ArrayLike) -> NDArray[np.int64]:
    """0 and then the running totals of `counts`: `[2, 3]` gives `[0, 2, 5]`."""
    return np.append(0, np.cumsum(counts, dtype=np.int64))


@dataclass(frozen=True, eq=False)
class Forest:
    """Binary trees in flat, read-only arrays. Every index is checked here, as kernels check none.

    Tree `t` has the splits `split_starts[t]:split_starts[t + 1]`, and the first is its root. Its
    leaves are `leaf_starts[t]:leaf_starts[t + 1]`, one more than its splits. In `left` and
    `right`, a child `c >= 0` is the tree's split `c`, and a child `c < 0` is the tree's leaf `~c`.

    At a split, the first of these rules that applies decides where the feature's value `x` goes:

    - `x` is missing if it is NaN, or if `zero_is_missing` is set and `|x| <= ZERO_BAND`. It then
      goes left if `missing_left` is set.
    - If `category_set` is -1, the split is numeric. `x` goes left if `x <= threshold` in float64.
    - Otherwise `x` goes left if `x >= rules.lowest_category` and bit `trunc(x)` of the split's
      category set is 1. Set `s` is `set_words[set_starts[s]:set_starts[s + 1]]`, low bit first.

    A row's raw scores start as `base`. Each tree `t` in turn adds, in float32, the `leaf_values`
    of the leaf that the row reaches to the `leaf_width` outputs that start at `tree_output[t]`.

    `features` are what the trees test, and `inputs` what a table must supply. They differ only
    if `derived_from` is set.

    The fields from `float64_base` to `leaf_numbers` are extras: float32 scoring does not read them.
    They are stored compactly or not at all, so read them through `exact_base`, `exact_leaf_values`,
    `covers` and `library_leaves`. When `dataclasses.replace` changes an array, the extras that
    described the old array are dropped.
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
    """Whether trees are averaged, as in a random forest. If so, `link.divisor` is `round_count`,
    unless the forest has several members."""
    rules: InputRules = field(default_factory=InputRules)
    classes: tuple[Level, ...] | None = None
    """A classifier's labels. There are `member_width` of them, or two if that width is 1."""
    named: bool = True
    """False if the model was trained without feature names, and so has generated names."""
    unpaired_levels: tuple[tuple[Level, ...], ...] = ()
    """Lists of categories that the model stores without saying which feature each belongs to."""
    best_rounds: int | None = None
    """The number of rounds that early stopping chose. `load_forest` keeps that many by default."""
    derived_from: Inputs | None = None
    linear: LinearLeaves | None = None
    class_threshold: Threshold | None = None
    """Chooses between two classes. Without it, the likelier one is predicted."""
    offset_column: str | None = None
    """The column of offsets that the model was saved with, which is the default for `--offset`."""
    float64_base: NDArray[np.float64] | None = None
    float64_leaf_values: NDArray[np.float64] | None = None
    float64_scale: NDArray[np.float64] | None = None
    """One number, set if the library computes `sum of leaves * scale + base`.
    `leaf_values` are already multiplied by it, but `float64_leaf_values` are not."""
    split_covers: NDArray[Any] | None = None
    leaf_covers: NDArray[Any] | None = None
    leaf_numbers: NDArray[Any] | None = None
    """The library's number for each leaf within its tree. None if it is the same as ours."""
    _arrays: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """This forest's arrays by name. `dataclasses.replace` passes this on to the new forest, which
    compares it with its own arrays to find those that were replaced."""

    def __post_init__(self) -> None:
        replaced = {name for name, old in self._arrays.items() if getattr(self, name) is not old}
        for name in extras.stale(replaced):
            self._store(name, None)
        for name, dtype in _DTYPES.items():
            given = getattr(self, name)
            with np.errstate(over="ignore"):
                array = np.ascontiguousarray(given, dtype)
            # A cast to a narrower integer can turn an invalid index into a valid one.
            if array.dtype.kind in "iu" and not np.array_equal(array, given):
                raise ModelError(f"a {name} value is out of range; save the model again")
            self._store(name, array)
        self._check_shapes()
        self._check_values()
        self.leaf_depths  # noqa: B018 - computing it refuses cycles and shared nodes.
        kept = extras.compacted(vars(self))
        for name in extras.DEPENDS_ON:
            self._store(name, kept.get(name))
        arrays = {name: getattr(self, name) for name in (*_DTYPES, *extras.DEPENDS_ON)}
        object.__setattr__(self, "_arrays", arrays)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle protocols before 5 return writable arrays.
        for array in state["_arrays"].values():
            if array is not None:
                array.flags.writeable = False
        self.__dict__.update(state)

    def _store(self, name: str, array: NDArray[Any] | None) -> None:
        if array is not None:
            # A view, so that the caller's own array stays writable.
            array = np.ascontiguousarray(array).view()
            array.flags.writeable = False
        object.__setattr__(self, name, array)

    def _check_shapes(self) -> None:
        splits, trees = len(self.feature), self.tree_count
        checks.check_limits(
            features=len(self.features),
            outputs=self.output_count,
            trees=trees,
            splits=splits,
            leaf_values=self.leaf_values.size,
        )
        if not self.features:
            raise ModelError("it has no features; train it before saving it")
        if not (
            all(getattr(self, name).shape == (splits,) for name in _PER_SPLIT)
            and len(self.split_starts) == trees + 1
            and checks.is_partition(self.split_starts, splits)
            and checks.is_partition(self.round_starts, trees)
            and checks.is_partition(self.set_starts, len(self.set_words))
            and self.leaf_values.ndim == 2
            and self.leaf_width > 0
            and len(self.leaf_values) == splits + trees
            and (self.classes is None or len(self.classes) == max(self.member_width, 2))
        ):
            raise ModelError("its arrays disagree in length, so it is damaged; save it again")

    def _check_values(self) -> None:
        starts, sizes = self.split_starts, np.diff(self.split_starts)
        last_feature = len(self.features) - 1
        last_set = len(self.set_starts) - 2
        last_output = self.output_count - self.leaf_width
        checks.check_indexes("a feature", self.feature, 0, last_feature, starts)
        checks.check_indexes("a category set", self.category_set, -1, last_set, starts)
        # A tree of n splits has the splits 0 to n - 1, and the leaves ~0 down to ~n.
        tree_splits = np.repeat(sizes, sizes)
        for children in (self.left, self.right):
            checks.check_indexes("a child", children, ~tree_splits, tree_splits - 1, starts)
        checks.check_indexes("an output", self.tree_output, 0, last_output, np.arange(len(starts)))
        is_numeric = self.category_set < 0
        checks.refuse_any(np.isnan(self.threshold) & is_numeric, starts, "a NaN threshold")
        finite = np.isfinite(self.leaf_values).all(axis=1)
        checks.refuse_any(~finite, self.leaf_starts, "a leaf value that is not finite in float32")
        if not np.isfinite(self.base).all():
            raise ModelError("its base score is not finite in float32; train it again")
        if not np.isfinite(self.link.scale):
            raise ModelError("the scale of its link is not finite; train it again")
        if linear := self.linear:
            tree_starts = linear.term_starts[self.leaf_starts]
            checks.check_indexes("a linear feature", linear.features, 0, last_feature, tree_starts)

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
    def member_width(self) -> int:
        """How many outputs each member has. Only a calibrated classifier has several members."""
        return self.output_count // self.link.member_count

    @property
    def leaf_width(self) -> int:
        return int(self.leaf_values.shape[1])

    @cached_property
    def leaf_starts(self) -> NDArray[np.int64]:
        return self.split_starts + np.arange(len(self.split_starts))

    @cached_property
    def leaf_depths(self) -> NDArray[np.int32]:
        """How many splits lie above each leaf."""
        return checks.checked_depths(self.split_starts, self.left, self.right)

    @cached_property
    def used_features(self) -> NDArray[np.int64]:
        """The indexes of the features that some split or linear leaf reads, in ascending order."""
        read = np.append(self.feature, self.linear.features) if self.linear else self.feature
        return np.flatnonzero(np.bincount(read))

    @cached_property
    def inputs(self) -> Inputs:
        if self.derived_from:
            return self.derived_from
        used = tuple(self.used_features.tolist())
        return Inputs(self.features, used, self.rules, self.named, self.unpaired_levels)

    @cached_property
    def input_thresholds(self) -> list[NDArray[np.float64]]:
        """For each input, the distinct thresholds that it is compared with, in its own units.

        Those of a very large forest come from a sample of its splits.
        """
        stride = len(self.feature) // _MOST_SPLITS_SAMPLED + 1
        features, thresholds = self.feature[::stride], self.threshold[::stride]
        order = np.argsort(features, kind="stable")
        used, starts = np.unique(features[order], return_index=True)
        by_feature = np.split(thresholds[order], starts[1:])

        inputs = self.inputs
        by_input = [np.zeros(0)] * len(inputs.features)
        for feature, tested in zip(used.tolist(), by_feature):
            cuts = inputs.derivation.undo(feature, tested) if inputs.derivation else tested
            if cuts is not None:
                (index,) = inputs.sources[feature]
                by_input[index] = np.union1d(by_input[index], cuts[np.abs(cuts) < _HUGE_THRESHOLD])
        return by_input

    @cached_property
    def split_players(self) -> NDArray[np.int32]:
        """For each split, the feature that SHAP counts it as. See `Derivation.players`."""
        if not (derivation := self.inputs.derivation):
            return self.feature
        players = derivation.players[self.feature]
        players.flags.writeable = False
        return players

    @cached_property
    def shares(self) -> Shares | None:
        """Turns contributions of `features` into those of `inputs`. None without `derived_from`."""
        return Shares(self.inputs, np.unique(self.split_players)) if self.derived_from else None

    @property
    def offset_replaces_base(self) -> bool:
        """Whether an offset takes the place of `base`, rather than being added to the raw score."""
        return self.format == "XGBoost"

    @property
    def offset_precision(self) -> Literal["float32", "float64"]:
        """The type that an offset is rounded to before it is added."""
        return "float32" if self.format in ("XGBoost", "CatBoost") else "float64"

    @property
    def replaced_by_offset(self) -> NDArray[np.float64]:
        """The part of each raw score that an offset takes the place of."""
        return self.exact_base * (1.0 if self.offset_replaces_base else 0.0)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the model, whatever file or object it came from."""
        return fingerprint.FOREST.digest(self)

    @cached_property
    def extras_digest(self) -> str | None:
        """Identifies the extras, which the fingerprint leaves out. None if there are none."""
        has_extras = any(getattr(self, name) is not None for name in extras.DEPENDS_ON)
        return fingerprint.EXTRAS.digest(self) if has_extras else None

    @property
    def exact_base(self) -> NDArray[np.float64]:
        """`base` before it was rounded to float32."""
        return self.base.astype(np.float64) if self.float64_base is None else self.float64_base

    @property
    def exact_leaf_values(self) -> NDArray[np.float64]:
        """`leaf_values` before they were rounded to float32. Each call may make a copy."""
        values, scale = self.unscaled_leaf_values, self.float64_scale
        return values if scale is None else values * scale

    @property
    def unscaled_leaf_values(self) -> NDArray[np.float64]:
        exact = self.float64_leaf_values
        return self.leaf_values.astype(np.float64) if exact is None else exact

    def covers(self) -> extras.Covers | None:
        """The node weights that the library's SHAP uses, or None if it saved no usable ones."""
        if self.split_covers is None or self.leaf_covers is None:
            return None
        return extras.Covers(
            splits=self.split_covers.astype(np.float64), leaves=self.leaf_covers.astype(np.float64)
        )

    def required_covers(self) -> extras.Covers:
        if self.linear:
            raise ModelError("it has linear trees, and contributions need leaves that are constant")
        if (covers := self.covers()) is None:
            raise ModelError(
                f"this {self.format} model stores no usable covers (the training weight that "
                "reached each node), and contributions need them; save it again from its library"
            )
        return covers

    def library_leaves(self, leaves: Any) -> Any:
        return extras.library_leaves(leaves, self.leaf_starts, self.leaf_numbers)

    def without_extras(self, but: Collection[str] = ()) -> "Forest":
        """A smaller forest with the same fingerprint, for workers that need few extras or none."""
        dropped: dict[str, Any] = {name: None for name in extras.DEPENDS_ON if name not in but}
        return replace(self, **dropped)

    def categories(self, index: int) -> NDArray[np.int64]:
        """The category codes in set `index`, in ascending order."""
        words = self.set_words[self.set_starts[index] : self.set_starts[index + 1]]
        return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))

    def first_rounds(self, count: int) -> "Forest":
        """A forest of only the first `count` boosting rounds."""
        if self.link.calibration:
            raise InputError("the model is calibrated for all its rounds; leave --iterations out")
        if not 1 <= count <= self.round_count:
            raise InputError(
                f"iterations is {count}, but the model has {self.round_count} rounds; "
                f"give a number from 1 to {self.round_count}"
            )
        trees = self.round_starts[count]
        splits = self.split_starts[trees]
        leaves = splits + trees
        lengths = {
            **dict.fromkeys([*_PER_SPLIT, "split_covers"], splits),
            **dict.fromkeys(_PER_LEAF, leaves),
        }
        shortened: dict[str, Any] = {
            name: array[:length]
            for name, length in lengths.items()
            if (array := getattr(self, name)) is not None
        }
        return replace(
            self,
            split_starts=self.split_starts[: trees + 1],
            tree_output=self.tree_output[:trees],
            round_starts=self.round_starts[: count + 1],
            link=replace(self.link, divisor=count) if self.averaged else self.link,
            best_rounds=None,
            linear=self.linear.first(leaves) if self.linear else None,
            float64_scale=copy(self.float64_scale),  # Copied, or it would be dropped as stale.
            **shortened,
        )

    def with_missing(self, value: float | None) -> "Forest":
        """This forest, with `value` as its inputs' `missing_value`.

        NaN clears `missing_value`. None returns the forest unchanged.
        """
        if value is None:
            return self
        number = None if math.isnan(value) else float(value)
        if number == self.inputs.rules.missing_value:
            return self
        rules = replace(self.inputs.rules, missing_value=number)
        return self.with_inputs(rules=rules)

    def with_inputs(self, **changes: Any) -> "Forest":
        """This forest, with the given fields of its `inputs` replaced."""
        if self.derived_from:
            return replace(self, derived_from=replace(self.derived_from, **changes))
        return replace(self, **changes)

    def up_to_best_round(self) -> "Forest":
        if not self.best_rounds:
            return self
        return self.first_rounds(min(self.best_rounds, self.round_count))


_PER_SPLIT: dict[str, type] = {
    "feature": np.int32,
    "threshold": np.float64,
    "left": np.int32,
    "right": np.int32,
    "missing_left": np.bool_,
    "zero_is_missing": np.bool_,
    "category_set": np.int32,
}
_PER_LEAF = ("leaf_values", "float64_leaf_values", "leaf_covers", "leaf_numbers")
_DTYPES = _PER_SPLIT | {
    "base": np.float32,
    "split_starts": np.int64,
    "tree_output": np.int32,
    "round_starts": np.int64,
    "leaf_values": np.float32,
    "set_starts": np.int64,
    "set_words": np.uint32,
}
