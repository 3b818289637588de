"""Join forests of one kind into a forest that gives all their raw scores, side by side."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from silvic_ray.errors import ModelError
from silvic_ray.model.extras import our_leaf_numbers
from silvic_ray.model.forest import Forest, starts_of
from silvic_ray.model.linear import LinearLeaves

_JOINED_AS_THEY_ARE = (
    "base",
    "threshold",
    "left",
    "right",
    "missing_left",
    "zero_is_missing",
    "leaf_values",
    "set_words",
)


def side_by_side(forests: Sequence[Forest], shares_features: bool) -> Forest:
    """Join the forests into one that has the outputs of each in turn.

    With `shares_features`, all read the same features. Otherwise the result has the features of
    each forest in turn. A single forest is returned unchanged. Joining several gives a forest with
    no classes and with the first forest's link, which the caller must replace.
    """
    first = forests[0]
    if len(forests) == 1:
        return first
    scales = {None if f.float64_scale is None else float(f.float64_scale[0]) for f in forests}
    kinds = {(f.rules, f.output_count, f.linear is None) for f in forests}
    if len(scales) > 1 or len(kinds) > 1:
        raise ModelError("its members are not all of one kind; train them with the same settings")

    def joined(name: str) -> Any:
        return np.concatenate([getattr(forest, name) for forest in forests])

    def joined_starts(name: str) -> Any:
        return starts_of(np.concatenate([np.diff(getattr(forest, name)) for forest in forests]))

    first_features = starts_of([0 if shares_features else len(f.features) for f in forests])
    first_sets = starts_of([len(forest.set_starts) - 1 for forest in forests])
    sets = [
        np.where(forest.category_set < 0, -1, forest.category_set + first_set)
        for forest, first_set in zip(forests, first_sets)
    ]
    has_covers = all(forest.covers() for forest in forests)
    arrays = {name: joined(name) for name in _JOINED_AS_THEY_ARE}
    arrays |= {name: joined_starts(name) for name in ("split_starts", "round_starts", "set_starts")}
    result = replace(
        first,
        features=first.features if shares_features else sum((f.features for f in forests), ()),
        feature=np.concatenate([f.feature + at for f, at in zip(forests, first_features)]),
        category_set=np.concatenate(sets),
        tree_output=np.concatenate(
            [f.tree_output + number * f.output_count for number, f in enumerate(forests)]
        ),
        classes=None,
        linear=_linear_leaves(forests, first_features),
        float64_base=joined("exact_base"),
        float64_leaf_values=joined("unscaled_leaf_values"),
        float64_scale=copy(first.float64_scale),  # Copied, or it would be dropped as stale.
        split_covers=joined("split_covers") if has_covers else None,
        leaf_covers=joined("leaf_covers") if has_covers else None,
        leaf_numbers=np.concatenate(list(map(_leaf_numbers, forests))),
        **arrays,
    )
    if shares_features and first.derived_from:
        used = sorted({index for forest in forests for index in forest.inputs.used})
        return result.with_inputs(used=tuple(used))
    return result


def _leaf_numbers(forest: Forest) -> Any:
    if forest.leaf_numbers is not None:
        return forest.leaf_numbers
    return our_leaf_numbers(forest.split_starts)


def _linear_leaves(forests: Sequence[Forest], first_features: Any) -> LinearLeaves | None:
    if not (parts := [forest.linear for forest in forests if forest.linear]):
        return None
    features = [part.features + first for part, first in zip(parts, first_features)]
    return LinearLeaves(
        constants=np.concatenate([part.constants for part in parts]),
        term_starts=starts_of(np.concatenate([np.diff(part.term_starts) for part in parts])),
        features=np.concatenate(features).astype(np.int32),
        coefficients=np.concatenate([part.coefficients for part in parts]),
    )
