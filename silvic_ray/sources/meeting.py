"""Tell which rows meet a `--where` condition, and which files may hold such rows.

A null or NaN meets no comparison, as in SQL.
"""

import datetime as dt
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from silvic_ray.errors import InputError
from silvic_ray.sources.cells import BOOLEANS, EITHER_WAY, MISSING, DecimalMark
from silvic_ray.sources.decoding import decoded_column
from silvic_ray.sources.where import Condition, Test, Value

_MOMENT = re.compile(r"\d{4}-\d\d-\d\d(?P<time>[T ]\d\d.*)?")
_TIMESTAMP_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_WIDEST_DECIMAL = pa.decimal256(76, 38)


class Text(NamedTuple):
    """How to read an untyped column: a CSV column, or a partition key from folder names."""

    decimal_mark: DecimalMark = "."
    holds_numbers: bool = False
    """Whether it is a CSV column that a model reads as numbers. If so, `--where` does the same."""


class Bounds(NamedTuple):
    """One column's least and greatest possible value in each file. Null where that is not known."""

    least: pa.Array
    greatest: pa.Array
    is_exact: bool = False
    """Whether each file has only one value, as for a partition key. A null bound then means that
    the value is null, not that it is unknown."""
    text: Text | None = None


def _evaluate(condition: Condition, answer: Callable[[Test], Any]) -> Any:
    if isinstance(condition, Test):
        return answer(condition)
    join = pc.and_ if condition.kind == "and" else pc.or_
    return reduce(join, (_evaluate(part, answer) for part in condition.parts))


def meets(condition: Condition, columns: Mapping[str, Any], texts: Mapping[str, Text]) -> Any:
    """For each row, whether it meets the condition. `texts` has the columns that have no type."""
    return _evaluate(condition, lambda t: _answer(t, columns[t.column], texts.get(t.column)))


def may_meet(condition: Condition, bounds: Mapping[str, Bounds], files: int) -> list[bool]:
    """For each file, False if its bounds show that none of its rows meets the condition."""

    def answer(test: Test) -> Any:
        known = bounds.get(test.column)
        if known and known.is_exact:
            return _answer(test, known.least, known.text)
        if not known or test.kind in ("not_equal", "not_in", "is_null", "is_valid"):
            return pa.repeat(True, files)
        # For each of the test's values, a mask of the files that lie wholly above or below it.
        above = [_answer(Test(test.column, "greater", (v,)), known.least) for v in test.values]
        below = [_answer(Test(test.column, "less", (v,)), known.greatest) for v in test.values]
        if test.kind in ("equal", "in"):
            ruled_out = list(map(pc.or_, above, below))
        elif test.kind in ("less", "less_equal"):
            ruled_out = above
        else:
            ruled_out = below
        return pc.invert(reduce(pc.and_, ruled_out))

    return list(_evaluate(condition, answer).to_pylist())


def _answer(test: Test, column: Any, text: Text | None = None) -> Any:
    column = decoded_column(pa.chunked_array(column))
    try:
        if text and not pa.types.is_floating(column.type):
            column = _parsed(column, test.values, text)
        has_value = pc.invert(pc.is_null(column, nan_is_null=True))
        if not test.values:
            return has_value if test.kind == "is_valid" else pc.invert(has_value)
        if not pc.any(has_value).as_py():
            return has_value  # A writer may have given an empty column any type.
        wide = _wide_enough(column, test.values)
        kind = {"in": "equal", "not_in": "not_equal"}.get(test.kind, test.kind)
        answers = (getattr(pc, kind)(wide, _scalar(value, wide.type)) for value in test.values)
        return pc.and_kleene(has_value, reduce(pc.or_ if test.kind == "in" else pc.and_, answers))
    except (pa.ArrowException, ValueError, OverflowError) as error:
        shown = (repr(value) if isinstance(value, str) else str(value) for value in test.values)
        raise InputError(
            f"--where: column {test.column!r} is {'text' if text else column.type}, and "
            f"cannot be compared with {', '.join(shown)} ({error})"
        ) from None


def _parsed(column: Any, values: tuple[Value, ...], text: Text) -> Any:
    """Parse an untyped column as the type of the `values` that it is compared with."""
    column = pc.utf8_trim_whitespace(column)
    expects_numbers = text.holds_numbers or (bool(values) and not isinstance(values[0], str))
    nulls = pa.array([word.lower() for word in MISSING] if expects_numbers else [""], column.type)
    column = pc.if_else(pc.is_in(pc.ascii_lower(column), nulls), None, column)
    if not values:
        return column
    value = values[0]
    if isinstance(value, str) and not text.holds_numbers:
        return _as_moments_or_text(_with_booleans_spelled_as(column, values), value)
    if str(value).lower() in BOOLEANS:
        return column.cast(pa.bool_())
    return _as_numbers(column, text)


def _with_booleans_spelled_as(column: Any, values: tuple[Value, ...]) -> Any:
    """Writers spell booleans in different cases, so let the value 'true' match the cell `True`."""
    for value in values:
        if isinstance(value, str) and value.lower() in BOOLEANS:
            column = pc.if_else(pc.equal(pc.ascii_lower(column), value.lower()), value, column)
    return column


def _as_moments_or_text(column: Any, value: str) -> Any:
    """Parse the column as timestamps if `value` is a date or a timestamp."""
    if not (moment := _MOMENT.fullmatch(value)):
        return column
    for data_type in _TIMESTAMP_TYPES:
        with suppress(pa.ArrowInvalid):
            return column.cast(data_type)
    if moment["time"]:
        raise ValueError("its cells are not all timestamps, or only some have a time zone")
    return column  # Some cell is not a date, as in `day=latest`. Dates sort correctly as text.


def _as_numbers(column: Any, text: Text) -> Any:
    if text.holds_numbers:
        for word, digit in BOOLEANS.items():
            column = pc.if_else(pc.equal(pc.ascii_lower(column), word), digit, column)
    if text.decimal_mark != ".":
        ambiguous = EITHER_WAY.pattern
        if text.decimal_mark == ",":  # Then 1,234 is clear, but 1.234 is not.
            ambiguous = ambiguous.replace("[.,]", r"\.")
        cells = column.filter(pc.match_substring_regex(column, f"^{ambiguous}$"))
        if len(cells):
            raise ValueError(f"the mark in {cells[0]} could stand for decimals or thousands")
        column = pc.replace_substring(column, ",", ".")
    try:
        return column.cast(pa.decimal128(38, 12))  # Large ids would collide as floats.
    except pa.ArrowInvalid:
        return column.cast(pa.float64())


def _wide_enough(column: Any, values: tuple[Value, ...]) -> Any:
    """The column in a type that can hold `values` too, where Arrow would not find one itself."""
    if column.type == pa.uint64() or pa.types.is_decimal128(column.type):
        return column.cast(_WIDEST_DECIMAL)
    moments = (_MOMENT.fullmatch(str(value)) for value in values)
    if pa.types.is_date(column.type) and any(moment and moment["time"] for moment in moments):
        return column.cast(pa.timestamp("us"))
    return column


def _scalar(value: Value, data_type: pa.DataType) -> pa.Scalar:
    if not isinstance(value, str):
        if pa.types.is_floating(data_type):
            return pa.scalar(float(value), data_type)  # A float32 column's 0.1 is not float64's.
        return pa.scalar(value, data_type if data_type == _WIDEST_DECIMAL else None)
    if pa.types.is_time(data_type):
        return pa.scalar(dt.time.fromisoformat(value)).cast(data_type)
    if pa.types.is_timestamp(data_type):
        moment = dt.datetime.fromisoformat(value)
        return pa.scalar(moment, pa.timestamp("us", data_type.tz))
    return pa.scalar(value).cast(data_type)
