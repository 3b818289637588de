"""How numbers and missing values are spelled in text: CSV cells and folder names."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

import pyarrow as pa

DecimalMark = Literal[".", ","] | None
"""None where a file does not show which it uses."""

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")
_MISSING = frozenset(word.casefold() for word in MISSING)
BOOLEANS = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.I | re.A)
_DIGITS_AND_SEPARATORS = re.compile(r"[+-]?[\d.,'\s]+")
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""A number such as 1,234, whose mark could stand for decimals or for thousands."""


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in _MISSING


def apparent_type(cells: Iterable[str]) -> pa.DataType:
    """The string type if most cells are text, or else the null type, which fits any feature.

    Numbers get the null type because they may also be categories.
    """
    is_text = [_is_text(unpadded(cell)) for cell in cells if not is_missing(cell)]
    return pa.string() if 2 * sum(is_text) > len(is_text) else pa.null()


def _is_text(cell: str) -> bool:
    """True for `red`, `10%` or a date. False for `1,234.5`, `true` or a lone `?`."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if is_number(cell) or _DIGITS_AND_SEPARATORS.fullmatch(cell) or cell.lower() in BOOLEANS:
        return False
    return any(map(str.isalnum, cell))


def decimal_mark(cells: Iterable[str], default: DecimalMark) -> DecimalMark:
    """The commoner decimal mark, or `default` in a tie. Ambiguous cells (1,234) do not count."""
    numbers = "".join(c for c in cells if is_number(c) and not EITHER_WAY.fullmatch(c.strip()))
    points, commas = numbers.count("."), numbers.count(",")
    if points == commas:
        return default
    return "." if points > commas else ","


def unpadded(cell: str) -> str:
    """The cell in NFC form, without spaces or quotes around it, or NULs after it.

    Arrow leaves the quotes on a cell with a space before them, and some exports pad with NULs.
    """
    return unicodedata.normalize("NFC", cell.rstrip("\0").strip().strip('"'))
