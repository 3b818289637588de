"""Check and compact a forest's extras: the arrays that float32 scoring does not read.

A forest is copied to every worker, so each extra takes the smallest type that holds it exactly,
and float64 values are not stored if the float32 ones equal them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.arrays import on_device_of
from silvic_ray.errors import ModelError

_STRUCTURE = ("split_starts", "left", "right")
_CONDITIONS = (
    "feature",
    "threshold",
    "missing_left",
    "zero_is_missing",
    "category_set",
    "set_starts",
    "set_words",
)
# Each extra, and the forest's arrays that it describes. A change to any of them makes it stale.
DEPENDS_ON = {
    "float64_base": ("base",),
    "float64_leaf_values": ("leaf_values",),
    "float64_scale": ("leaf_values",),
    "split_covers": _STRUCTURE + _CONDITIONS,
    "leaf_covers": _STRUCTURE + _CONDITIONS,
    "leaf_numbers": _STRUCTURE,
}


class Covers(NamedTuple):
    """How much training data reached each split and each leaf, in the forest's order."""

    splits: NDArray[np.float64]
    leaves: NDArray[np.float64]


def library_leaves(leaves: Any, leaf_starts: NDArray[np.int64], numbers: Any) -> Any:
    """Our int32 leaf numbers, of shape (rows, trees), as the training library numbers them.

    `numbers` is the forest's `leaf_numbers`. A CuPy array gives a CuPy array.
    """
    if numbers is None:
        return leaves
    starts = on_device_of(leaves, leaf_starts[:-1].astype(np.int32))
    return on_device_of(leaves, numbers)[starts + leaves].astype(np.int32)


def our_leaf_numbers(split_starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each leaf's position in its tree: `[0, 1, 2, 0, 1]` for trees of three leaves and two."""
    leaf_counts = np.diff(split_starts) + 1
    first_leaves: NDArray[np.int64] = np.cumsum(leaf_counts) - leaf_counts
    return np.arange(int(leaf_counts.sum())) - np.repeat(first_leaves, leaf_counts)


def stale(replaced: set[str]) -> list[str]:
    """The extras that are no longer true once the arrays of these names have been replaced."""
    return [
        name
        for name, sources in DEPENDS_ON.items()
        if name not in replaced and replaced.intersection(sources)
    ]


def compacted(arrays: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """The extras worth storing among a forest's arrays, by name. A wrong shape is refused."""
    per_leaf = (len(arrays["leaf_values"]),)
    kept = {}
    for name, rounded in (("float64_base", "base"), ("float64_leaf_values", "leaf_values")):
        exact = _with_shape(arrays, name, arrays[rounded].shape)
        if exact is not None and not np.array_equal(exact, arrays[rounded]):
            kept[name] = exact.astype(np.float64, copy=False)

    if (scale := _with_shape(arrays, "float64_scale", (1,))) is not None:
        kept["float64_scale"] = scale.astype(np.float64)

    split_starts = arrays["split_starts"]
    numbers = _with_shape(arrays, "leaf_numbers", per_leaf)
    if numbers is not None and not np.array_equal(numbers, our_leaf_numbers(split_starts)):
        kept["leaf_numbers"] = narrowest(numbers)

    splits = _with_shape(arrays, "split_covers", arrays["feature"].shape)
    leaves = _with_shape(arrays, "leaf_covers", per_leaf)
    if (
        splits is not None
        and leaves is not None
        and _covers_are_usable(splits, leaves, split_starts)
    ):
        kept.update(split_covers=narrowest(splits), leaf_covers=narrowest(leaves))
    return kept


def narrowest(values: NDArray[Any]) -> NDArray[Any]:
    """Finite, non-negative `values` in the smallest type that holds all of them exactly."""
    largest = min(float(values.max(initial=0)), np.iinfo(np.uint32).max)
    for dtype in (np.min_scalar_type(int(largest)), np.float32):
        with np.errstate(all="ignore"):
            narrow = values.astype(dtype, copy=False)
        if np.array_equal(narrow, values):
            return narrow
    return values.astype(np.float64, copy=False)


def _with_shape(
    arrays: Mapping[str, Any], name: str, shape: tuple[int, ...]
) -> NDArray[Any] | None:
    if arrays[name] is None:
        return None
    array = np.asarray(arrays[name])
    if array.shape != shape:
        raise ModelError(f"its {name} has shape {array.shape}, but {shape} is needed")
    return array


def _covers_are_usable(
    splits: NDArray[Any], leaves: NDArray[Any], split_starts: NDArray[np.int64]
) -> bool:
    """Whether all are finite and not negative, and some data reached each tree that has splits.

    Nodes below a root may have no cover: CatBoost's trees often have leaves that no row reached.
    """
    roots = split_starts[:-1][np.diff(split_starts) > 0]
    in_range = all(c.min(initial=0) >= 0 and c.max(initial=0) < np.inf for c in (splits, leaves))
    return in_range and bool(splits[roots].all())
