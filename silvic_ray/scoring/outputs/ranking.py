"""Rank each row's contributions, after adding them up by group."""

from typing import Any

import numpy as np

from silvic_ray.jit import cached_njit

RANKED = np.dtype([("group", np.int32), ("value", np.float32)])
NO_GROUP = -1


@cached_njit(error_model="numpy")
def rank_groups(
    contributions: Any,
    outputs: Any,
    group_of: Any,
    divisor: int,
    sign: int,
    floors: Any,
    ranked: Any,
    magnitudes: Any,
) -> None:
    """Fill `ranked`, of shape (rows, reasons). `outputs[row]` is the model's output to explain.

    A group is ranked only if `sign` times its value is above `floors[output, group]`. Values are
    compared after rounding to float32, and a tie goes to the earlier group. Each group's absolute
    value in each row is added to `magnitudes[group]`.
    """
    count = len(magnitudes)
    sums, values, keys = np.empty(count), np.empty(count, np.float32), np.empty(count, np.int64)
    bits = values.view(np.int32)
    for row in range(len(contributions)):
        by_feature, floor = contributions[row, outputs[row]], floors[outputs[row]]
        sums[:] = 0
        for feature in range(len(group_of)):
            sums[np.uint64(group_of[feature])] += by_feature[feature]
        for group in range(count):
            values[group] = sign * sums[group] / divisor
            magnitudes[group] += abs(values[group])
        # Pack each value and its group into one integer, so that the largest is found with no
        # branch. The bits of positive floats sort as the floats do, so they go in the high half.
        for group in range(count):
            key = (np.int64(bits[group]) << 32) | (count - group)
            keys[group] = key if values[group] > floor[group] else 0
        for place in range(ranked.shape[1]):
            best, largest = ranked[row, place], 0
            for group in range(count):
                largest = max(largest, keys[group])
            best.group, best.value = NO_GROUP, 0
            if largest:
                group = count - (largest & 0xFFFFFFFF)
                best.group, best.value, keys[group] = group, sign * values[group], 0
