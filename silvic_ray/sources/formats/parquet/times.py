"""Read INT96 timestamps, and Spark's dates in the Julian calendar, as their writers meant them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.errors import InputError
from silvic_ray.sources.formats.nested import as_integers, with_integers

SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_VERSION = b"org.apache.spark.version"
_UTC = re.compile(r"(Etc/)?(UTC|UCT|GMT|Universal|Zulu|Z|[+-]00:00)")
_FIRST_GREGORIAN_DAY = -141_427  # 1582-10-15
_FIRST_DAY_OF_1900 = -25_567
_JULIAN_MARCH_OF_YEAR_0 = -719_470
_DAYS_IN_4_JULIAN_YEARS = 1461
_UNITS_IN_A_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


class Int96Origin(NamedTuple):
    by_arrow: bool
    unit: str | None
    """The unit that the values had when they were written, if the file says."""


class SparkMarks(NamedTuple):
    """What Spark says in a footer about its dates and timestamps."""

    julian_int96: bool
    julian_others: bool
    zone: str

    @classmethod
    def of(cls, metadata: Mapping[bytes, bytes]) -> "SparkMarks | None":
        if SPARK_SCHEMA not in metadata and _SPARK_VERSION not in metadata:
            return None
        # Like Spark, assume the Gregorian calendar if the file states no Spark version.
        numbers = re.match(rb"(\d+)\.(\d+)", metadata.get(_SPARK_VERSION, b""))
        version = tuple(map(int, numbers.groups())) if numbers else (3, 1)
        return cls(
            version < (3, 1) or b"org.apache.spark.legacyINT96" in metadata,
            version < (3, 0) or b"org.apache.spark.legacyDateTime" in metadata,
            metadata.get(b"org.apache.spark.timeZone", b"UTC").decode(errors="replace"),
        )


def exact_int96(micros: pa.Array, nanos: pa.Array, origin: Int96Origin, column: str) -> pa.Array:
    """Combine two readings of an INT96 column into one exact array of microseconds or nanoseconds.

    Neither reading is always right. `micros` has lost the last three digits, and `nanos` has
    wrapped around 2**64 for times outside the years 1677 to 2262.
    """
    time_us, wrapped_ns = as_integers(micros), as_integers(nanos)
    has_finer_digits = wrapped_ns != time_us * 1000
    fits_ns = wrapped_ns // 1000 == time_us
    if origin.by_arrow and origin.unit == "ns":
        return micros if fits_ns.all() and not has_finer_digits.any() else nanos
    if not has_finer_digits.any():
        return micros
    if origin.by_arrow:
        # For a time before 1970, older Arrow stores a negative time of day. `micros` was read as if
        # that were unsigned, so it is 2**64 nanoseconds late.
        is_late = has_finer_digits if origin.unit else has_finer_digits & ~fits_ns
        finer_digits = wrapped_ns - time_us * 1000 - is_late * (2**64 % 1000)
        time_us = time_us - is_late * (2**64 // 1000) + finer_digits // 1000
        if not finer_digits.any():
            return with_integers(micros, time_us)
    if np.array_equal(wrapped_ns // 1000, time_us):
        return nanos
    raise InputError(
        f"column {column!r} holds both nanoseconds and times outside the years 1677 to 2262, "
        "and no one type holds them; round it to microseconds, or leave it out of the job"
    )


def in_gregorian_calendar(array: pa.Array, zone: str, column: str) -> pa.Array:
    """Julian dates or instants, moved so that they show the date that Spark shows."""
    is_date = pa.types.is_date32(array.type)
    units_a_day = 1 if is_date else _UNITS_IN_A_DAY[array.type.unit]
    stored = as_integers(array)
    days = stored // units_a_day
    # Spark's legacy calendar also uses Java's old time zone offsets, which differ before 1900.
    if not is_date and not _UTC.fullmatch(zone) and (days < _FIRST_DAY_OF_1900).any():
        raise InputError(
            f"column {column!r} holds times before 1900 in Spark's legacy calendar for {zone}, "
            "which only Spark reads exactly; write it again with Spark's rebase modes set to "
            "CORRECTED, or leave it out of the job"
        )
    if not (days < _FIRST_GREGORIAN_DAY).any():
        return array
    return with_integers(array, stored + _days_to_add(days) * units_a_day)


def _days_to_add(days: NDArray[np.int64]) -> NDArray[np.int64]:
    # The years start in March, so that a leap day is the last of its year.
    year = (4 * (days - _JULIAN_MARCH_OF_YEAR_0) + 3) // _DAYS_IN_4_JULIAN_YEARS
    # The calendars are 2 days apart in year 0. In three centuries out of four, the Julian calendar
    # has one more leap day.
    return np.where(days < _FIRST_GREGORIAN_DAY, 2 - year // 100 + year // 400, 0)
