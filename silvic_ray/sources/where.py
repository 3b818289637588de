"""`--where`: a condition on columns, in SQL's syntax. It is parsed, and never run as code."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from silvic_ray.errors import InputError

Value = str | int | Decimal | bool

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
