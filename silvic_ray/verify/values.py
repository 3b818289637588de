"""Turn sampled cells into feature values one Python value at a time.

This module imports nothing from `silvic_ray.columns`, so that the two cannot share a bug. It need
not find bad cells, because only rows that were scored are sampled.
"""

import math
import unicodedata
from collections.abc import Collection, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.model.forest import Feature, Forest, InputRules


def feature_values(
    forest: Forest,
    features: Sequence[Feature],
    columns: pa.Table,
    untyped: Collection[str],
    rows: int,
) -> NDArray[np.float64]:
    """Shape (features, rows). `features` come from the binding, with column names and levels."""
    values = np.full((len(features), rows), np.nan)
    by_name = dict(zip(columns.column_names, columns.columns))
    with np.errstate(over="ignore"):
        for index in forest.used_features.tolist():
            feature = features[index]
            column = by_name[feature.name]
            cells, data_type = column.to_pylist(), column.type
            if feature.name in untyped and not pa.types.is_floating(data_type):
                cells = _parsed(cells, feature)
            if feature.levels is None:
                values[index] = _numbers(cells, data_type, forest.rules)
            else:
                values[index] = _positions(cells, feature)
    return values


def _numbers(cells: list[Any], data_type: pa.DataType, rules: InputRules) -> NDArray[Any]:
    if pa.types.is_integer(data_type):
        # Cast straight to the precision: going through float64 would round a large integer twice.
        whole = np.uint64 if pa.types.is_unsigned_integer(data_type) else np.int64
        numbers = np.array([cell or 0 for cell in cells], whole).astype(rules.precision)
        numbers[[cell is None for cell in cells]] = np.nan
    else:
        numbers = np.array(cells, rules.precision)
    if rules.missing_value is not None:
        numbers[numbers == np.array(rules.missing_value, rules.precision)] = np.nan
    return numbers


def _positions(cells: list[Any], feature: Feature) -> list[float]:
    known = {level: position for position, level in enumerate(feature.levels or ())}
    # Several huge integer levels may round to the same float. A float cell matches the smallest.
    numbers = sorted((v for v in known if not isinstance(v, str) and v == v), reverse=True)
    rounded = {float(number): known[number] for number in numbers}

    def position(cell: Any) -> float:
        if isinstance(cell, bytes):
            cell = cell.decode(errors="surrogateescape")
        elif isinstance(cell, Decimal):
            cell = int(cell) if cell == int(cell) else float(cell)
        return rounded.get(cell, math.nan) if isinstance(cell, float) else known.get(cell, math.nan)

    return list(map(position, cells))


def _parsed(cells: list[str | None], feature: Feature) -> list[Any]:
    """Parse each cell as one of the feature's levels or as a number. None if it is neither."""
    levels = feature.levels or ()
    if texts := {level for level in levels if isinstance(level, str)}:
        by_unpadded = {_unpadded(text): text for text in texts}
        return [c if c is None or c in texts else by_unpadded.get(_unpadded(c)) for c in cells]
    is_exact = any(isinstance(level, int) and abs(level) > 2**53 for level in levels)
    return [None if cell is None else _number(cell, is_exact) for cell in cells]


def _unpadded(text: str) -> str:
    return unicodedata.normalize("NFC", text.rstrip("\0").strip().strip('"'))


def _number(cell: str, is_exact: bool) -> float | int | None:
    text = _unpadded(cell).lower().replace("\N{MINUS SIGN}", "-").replace(",", ".")
    text = {"true": "1", "false": "0"}.get(text, text)
    try:
        if not is_exact:
            return float(text)
        number = Decimal(text)
        return int(number) if number.is_finite() and number == int(number) else None
    except (ValueError, InvalidOperation):
        return None
