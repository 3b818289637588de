"""Numbers and names as people read them."""

import math
from collections.abc import Sequence

_LONGEST_NAME = 80
_MOST_LISTED = 10


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(share: float) -> str:
    """Never round a share above 0 to 0%, or a share below 1 to 100%."""
    if 0.999 < share < 1:
        return ">99.9%"
    if 0 < share < 0.001:
        decimals = 1 - math.floor(math.log10(100 * share))  # For two significant digits.
        return f"{100 * share:.{decimals}f}".rstrip("0") + "%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "not finite"
    if 10**digits - 1 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value + 0.0:.{digits}g}"  # Adding 0.0 turns -0.0 into 0.0.


def duration(seconds: float) -> str:
    # Each limit is where rounding would give "1000 ms" or "60.0 s".
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    if (whole := round(seconds)) < 3600:
        return "{} min {} s".format(*divmod(whole, 60))
    return "{} h {} min".format(*divmod(round(seconds / 60), 60))


def printable(name: str) -> str:
    """Spell out the control characters that could redraw a terminal or reverse a line."""
    return name if name.isprintable() else repr(name)[1:-1]


def short(name: str, longest: int = _LONGEST_NAME) -> str:
    """Cut from the middle, since related names tend to differ at either end."""
    shown, half = printable(name), longest // 2
    return shown if len(shown) <= longest else f"{shown[:half]}…{shown[1 - half :]}"


def listed(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align every column but the last."""
    widths = [max(map(len, column)) for column in zip(*rows)][:-1]
    return "\n".join("  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows)
