"""Find the features that LightGBM's unnamed `pandas_categorical` level lists belong to.

The lists are in column order, but counting the categorical features is not enough to pair them.
A categorical feature may have no list, and a numeric feature may have one if it was an ordered
category. So we rule pairings out by the columns' types and by the ranges of values in training.
The job is refused unless exactly one pairing is left.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from silvic_ray.columns.kinds import ValueKind
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Feature, Forest, Level


def level_kinds(levels: Sequence[Level]) -> set[ValueKind]:
    return {"text" if isinstance(level, str) else "number" for level in levels}


def _could_index(feature: Feature, count: int) -> bool:
    """Whether the values met in training could be positions in a list of `count` levels."""
    seen = feature.known_codes or feature.trained_range or ()
    return all(0 <= value < count and value == int(value) for value in seen)


def _reachable(fits: NDArray[np.bool_], optional: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Item `[i, j]` says whether the first `i` features can take exactly the first `j` lists.

    `fits[i, j]` says that feature `i` can take list `j`, and `optional[i]` that it may take none.
    """
    reach = np.zeros(np.add(fits.shape, 1), np.bool_)
    reach[0, 0] = True
    for i in range(len(fits)):
        reach[i + 1] = reach[i] & optional[i]
        reach[i + 1, 1:] |= reach[i, :-1] & fits[i]
    return reach


def pair_levels(
    forest: Forest, value_kinds: Sequence[ValueKind], declared: Sequence[int]
) -> dict[int, tuple[Level, ...]]:
    """The level list of each used feature that has one.

    `declared` are the features whose columns have pandas' category type. If they fit the lists
    one for one, that is the pairing that LightGBM itself would make.
    """
    lists = forest.unpaired_levels
    accepted = [{"unknown", *(level_kinds(levels) or ("text", "number"))} for levels in lists]
    fits = np.array(
        [
            [
                value_kind in kinds and _could_index(feature, len(levels))
                for levels, kinds in zip(lists, accepted)
            ]
            for feature, value_kind in zip(forest.features, value_kinds)
        ]
    )
    if len(declared) == len(lists) and fits[declared, range(len(lists))].all():
        return dict(zip(declared, lists))

    optional = np.array([value_kind != "text" for value_kind in value_kinds])
    # Feature i may take list j if the earlier features can take the earlier lists, and the later
    # features the later ones. `after[i, j]` is for the features from i on, and the lists from j on.
    before = _reachable(fits, optional)
    after = _reachable(fits[::-1, ::-1], optional[::-1])[::-1, ::-1]
    stored = "; ".join(", ".join(map(repr, levels[:3])) + ", ..." for levels in lists[:5])
    problem = f"the model stores {len(lists)} category lists without column names ({stored}), and"
    remedy = "name the columns that were pandas categories in training with --categories"
    if not before[-1, -1]:
        texts = [
            f.name for f, value_kind in zip(forest.features, value_kinds) if value_kind == "text"
        ]
        raise InputError(
            f"{problem} they do not fit the input, whose text features are {texts}; "
            f"give each column the type that it had in training, or {remedy}"
        )
    pairing, unclear = {}, []
    for i in forest.used_features.tolist():
        options = {lists[j] for j in np.flatnonzero(before[i, :-1] & fits[i] & after[i + 1, 1:])}
        can_go_without = bool(optional[i] and (before[i] & after[i + 1]).any())
        if len(options) + can_go_without > 1:
            unclear.append(forest.features[i].name)
        elif options:
            pairing[i] = options.pop()
    if unclear:
        raise InputError(f"{problem} they fit the columns {unclear} in more than one way; {remedy}")
    return pairing
