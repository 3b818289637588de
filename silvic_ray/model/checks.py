"""Refuse models that are too large or damaged. Kernels check no bounds, so all are checked here."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.errors import ModelError

if TYPE_CHECKING:
    from silvic_ray.model.forest import Forest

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


def refuse_any(faulty: Any, starts: NDArray[np.int64], fault: str) -> None:
    """Name the tree of the first faulty item, where tree `t` has the items from `starts[t]` on."""
    if faulty.any():
        tree = np.searchsorted(starts, faulty.argmax(), side="right") - 1
        raise ModelError(f"tree {tree} has {fault}, so the model is damaged; save it again")


def _partitions(starts: NDArray[np.int64], total: int) -> bool:
    ordered = bool((np.diff(starts) >= 0).all())
    return len(starts) > 0 and starts[0] == 0 and starts[-1] == total and ordered


def check_shapes(forest: "Forest", per_split: Iterable[str]) -> None:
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
        all(getattr(forest, name).shape == (splits,) for name in per_split)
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


def check_ranges(forest: "Forest") -> None:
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
    if not np.isfinite(forest.link.scale):
        raise ModelError("the scale of its link is not finite; train it again")


def checked_depths(forest: "Forest") -> NDArray[np.int32]:
    """Each leaf's depth, by pointer doubling: it takes log(depth) passes and ends on cycles too."""
    starts, top = forest.split_starts, len(forest.feature)
    sizes, own = np.diff(starts), np.arange(top, dtype=np.int32)
    first_split = np.repeat(starts[:-1].astype(np.int32), sizes)
    first_leaf = np.repeat((top + 1 + forest.leaf_starts[:-1]).astype(np.int32), sizes)
    # Nodes are all splits, then one slot above every root, then all leaves.
    parent = np.full(top + 1 + len(forest.leaf_values), top, np.int32)
    for child in (forest.left, forest.right):
        parent[np.where(child >= 0, first_split + child, first_leaf + ~child)] = own
    above, above_leaf = parent[: top + 1], parent[top + 1 :]
    # With as many links as non-root nodes, a shared child leaves another node without a parent.
    refuse_any((above[:top] == top) != (own == first_split), starts, "a cycle or a shared node")
    orphan = (above_leaf == top) & np.repeat(sizes > 0, sizes + 1)
    refuse_any(orphan, forest.leaf_starts, "a cycle or a shared node")

    depth = np.ones(top + 1, np.int32)
    depth[top] = 0
    for _ in range(int(sizes.max()).bit_length()):
        if (above == top).all():
            break
        depth += depth[above]
        above = above[above]
    refuse_any(above != top, starts, "a cycle")
    return depth[above_leaf]
