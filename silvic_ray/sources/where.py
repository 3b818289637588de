"""`--where`: a condition on columns, in SQL's syntax. It is parsed, and never run as code.

A null or NaN meets no comparison, as in SQL.
"""

import datetime as dt
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from functools import reduce
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from silvic_ray.errors import InputError
from silvic_ray.sources.cells import BOOLEANS, EITHER_WAY, MISSING, DecimalMark
from silvic_ray.sources.decoding import decoded_column

Value = str | int | Decimal | bool

_MOMENT = re.compile(r"\d{4}-\d\d-\d\d(?P<time>[T ]\d\d.*)?")
_OPPOSITES = {
    "equal": "not_equal",
    "less": "greater_equal",
    "greater": "less_equal",
    "is_null": "is_valid",
    "in": "not_in",
}
_OPPOSITES |= {opposite: test for test, opposite in _OPPOSITES.items()}
_COMPARISONS = {
    "EQ": ("equal", "equal"),
    "NEQ": ("not_equal", "not_equal"),
    "LT": ("less", "greater"),
    "LTE": ("less_equal", "greater_equal"),
    "GT": ("greater", "less"),
    "GTE": ("greater_equal", "less_equal"),
}
"""For each sqlglot operator: the `Test.kind` of `column OP value`, and of `value OP column`."""


class Test(NamedTuple):
    column: str
    kind: str
    """A key of `_OPPOSITES`."""
    values: tuple[Value, ...] = ()


class Joined(NamedTuple):
    """Conditions joined by AND or OR. Parsing removes each NOT by negating the tests under it."""

    kind: Literal["and", "or"]
    parts: tuple["Condition", ...]


Condition = Test | Joined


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


def parse(text: str) -> Condition:
    import sqlglot

    try:
        return _condition(sqlglot.condition(text, dialect="duckdb"), is_negated=False)
    except (sqlglot.errors.SqlglotError, RecursionError, ArithmeticError):
        raise InputError(f"--where: cannot parse {text!r} as a condition in SQL") from None


def _condition(node: Any, is_negated: bool) -> Condition:
    kind = type(node).__name__
    if kind == "Paren":
        return _condition(node.this, is_negated)
    if kind == "Not":
        return _condition(node.this, not is_negated)
    if kind in ("And", "Or"):
        parts = tuple(_condition(part, is_negated) for part in node.flatten())
        # NOT (a OR b) is NOT a AND NOT b.
        needs_all = kind == "Or" if is_negated else kind == "And"
        return Joined("and" if needs_all else "or", parts)
    if kind == "Between" and not node.args.get("symmetric"):
        comparisons = (node.this >= node.args["low"]) & (node.this <= node.args["high"])
        return _condition(comparisons, is_negated)
    test = _test(node, kind)
    if node.args.get("negate"):
        is_negated = not is_negated
    return test._replace(kind=_OPPOSITES[test.kind]) if is_negated else test


def _test(node: Any, kind: str) -> Test:
    if kind == "Column":
        return Test(_column(node), "equal", (True,))
    if kind == "Is" and type(node.expression).__name__ == "Null":
        return Test(_column(node.this), "is_null")
    if kind == "In" and node.expressions:
        return Test(_column(node.this), "in", tuple(map(_value, node.expressions)))
    if kind not in _COMPARISONS:
        raise _not_supported(node)
    if_on_left, if_on_right = _COMPARISONS[kind]
    if type(node.this).__name__ == "Column":
        return Test(_column(node.this), if_on_left, (_value(node.expression),))
    return Test(_column(node.expression), if_on_right, (_value(node.this),))


def _column(node: Any) -> str:
    if type(node).__name__ != "Column" or node.table:
        raise _not_supported(node)
    return str(node.name)


def _value(node: Any) -> Value:
    kind = type(node).__name__
    if (
        kind == "Cast"
        and node.this.is_string
        and node.to.is_type("date", "timestamp", "timestampntz")
    ):
        return str(node.this.name)
    if kind == "Boolean" or node.is_string:
        return node.this  # type: ignore[no-any-return]
    if not node.is_number:
        raise _not_supported(node)
    number = Decimal(node.to_py())
    return int(number) if number == int(number) else number


def _not_supported(node: Any) -> InputError:
    return InputError(
        f"--where: {node.sql()} is not supported; compare columns with numbers or with 'text' in "
        "single quotes, by = != < <= > >= IN BETWEEN or IS NULL, and join those by AND, OR and NOT"
    )


def tests_of(condition: Condition) -> Iterator[Test]:
    if isinstance(condition, Test):
        yield condition
    else:
        for part in condition.parts:
            yield from tests_of(part)


def columns_of(condition: Condition | None) -> list[str]:
    return list(dict.fromkeys(test.column for test in tests_of(condition))) if condition else []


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
        if pa.types.is_null(column.type):
            return has_value
        kind = {"in": "equal", "not_in": "not_equal"}.get(test.kind, test.kind)
        answers = (getattr(pc, kind)(column, _scalar(value, column.type)) for value in test.values)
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
        return _as_moments_or_text(column, value)
    if str(value).lower() in BOOLEANS:
        return column.cast(pa.bool_())
    return _as_numbers(column, text)


def _as_moments_or_text(column: Any, value: str) -> Any:
    """Parse the column as timestamps if `value` is a date or a timestamp."""
    if not (moment := _MOMENT.fullmatch(value)):
        return column
    try:
        return column.cast(pa.timestamp("us"))
    except pa.ArrowInvalid:
        if moment["time"]:
            raise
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


def _scalar(value: Value, data_type: pa.DataType) -> pa.Scalar:
    if not isinstance(value, str):
        if pa.types.is_floating(data_type):
            return pa.scalar(float(value), data_type)  # A float32 column's 0.1 is not float64's.
        return pa.scalar(value)
    if pa.types.is_timestamp(data_type):
        moment = dt.datetime.fromisoformat(value)
        return pa.scalar(moment, pa.timestamp("us", data_type.tz))
    return pa.scalar(value).cast(data_type)
