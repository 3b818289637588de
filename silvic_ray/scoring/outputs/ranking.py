"""Rank each row's contributions, after adding them up by group."""

from typing import Any

import numpy as np

from silvic_ray.jit import cached_njit

RANKED = np.dtype([("group", np.int32), ("value", np.float32)])
NO_GROUP = -1


@cached_njit()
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
    """Fill `ranked`, of shape (rows, reasons), from each row's own one of `outputs`.

    A group counts if `sign` times its value is above `floors[output, group]`. Values are compared
    as they are written, in float32, and a tie goes to the earlier group. `magnitudes` gains each
    group's absolute values.
    """
    sums, most = np.empty(len(magnitudes)), ranked.shape[1]
    for row in range(len(contributions)):
        output, best, count = outputs[row], ranked[row], 0
        sums[:] = 0
        for feature in range(len(group_of)):
            sums[group_of[feature]] += contributions[row, output, feature]
        for group in range(len(sums)):
            value = np.float32(sums[group] / divisor)
            magnitudes[group] += abs(value)
            least = sign * best[most - 1].value if count == most else 0.0
            if sign * value <= max(least, floors[output, group]):
                continue
            place = min(count, most - 1)
            while place and sign * value > sign * best[place - 1].value:
                best[place] = best[place - 1]
                place -= 1
            best[place].group, best[place].value = group, value
            count = min(count + 1, most)
        for place in range(count, most):
            best[place].group, best[place].value = NO_GROUP, 0
