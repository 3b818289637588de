"""Read dates and timestamps as the counts of time since 1970 that a model was trained on."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.model.features import TimeUnit

_TICKS_A_SECOND: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# The years 1995 and 2100, in seconds since 1970. The units are a thousand times apart, so at most
# one unit can put a given count between these years.
_EARLIEST, _LATEST = 7.9e8, 4.1e9
# Seconds in this range could also be hours written as YYYYMMDDHH.
_LOOKS_LIKE_HOURS = 1.99e9, 2.1e9


def is_moment(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


def unit_shown_by(thresholds: NDArray[np.float64]) -> TimeUnit | None:
    """The unit that puts the median threshold between 1995 and 2100, if there is one.

    Days are not considered: a count of days since 1970 is small enough to pass for any quantity.
    """
    middle = np.sort(thresholds)[len(thresholds) // 2] if len(thresholds) else 0
    if _LOOKS_LIKE_HOURS[0] < middle < _LOOKS_LIKE_HOURS[1]:
        return None
    for unit, rate in _TICKS_A_SECOND.items():
        if _EARLIEST < middle / rate < _LATEST:
            return unit
    return None


def ticks(array: pa.Array, unit: TimeUnit) -> pa.Array:
    """Each value as a count of `unit` since 1970, in UTC. Any fraction of a unit is dropped."""
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    counts = array.cast(pa.int64())
    old_rate, new_rate = _TICKS_A_SECOND[array.type.unit], _TICKS_A_SECOND[unit]
    if old_rate == new_rate:
        return counts
    if old_rate > new_rate:
        return pc.divide(counts, old_rate // new_rate)
    # In floats, as a far date overflows 64 bits of nanoseconds.
    return pc.multiply(counts.cast(pa.float64(), safe=False), float(new_rate // old_rate))
