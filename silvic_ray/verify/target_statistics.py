"""Work out the features that CatBoost derives from categories, one step at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.target_statistics import KEY_FACTOR, Part, TargetStatistics


def with_statistics(
    derivation: TargetStatistics, inputs: NDArray[np.float64]
) -> NDArray[np.float64]:
    """`inputs`, then the one-hot features, then the statistics, in shape (features, rows)."""
    numbers = []
    for parts, known in derivation.projections:
        keys = np.zeros(inputs.shape[1], np.uint64)
        for part in parts:
            keys = KEY_FACTOR * (keys + KEY_FACTOR * _part(part, inputs).astype(np.uint64))
        at = np.searchsorted(known, keys)
        is_known = np.searchsorted(known, keys, "right") > at
        numbers.append(np.where(is_known, at, len(known)))
    one_hots = [_part(part, inputs) for part in derivation.one_hots]
    statistics = [values[numbers[projection]] for projection, values in derivation.statistics]
    return np.array([*inputs, *one_hots, *statistics], np.float64)


def _part(part: Part, inputs: NDArray[np.float64]) -> Any:
    values = inputs[part.input]
    if part.kind == "hash":
        return np.nan_to_num(values).astype(np.int64)
    if part.kind == "equal":
        return values == part.value
    return (values > part.value) | (np.isnan(values) & (part.kind == "above_or_missing"))
