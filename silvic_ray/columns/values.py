"""Convert columns to floats exactly as the training library does. Missing values become NaN."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow
from silvic_ray.columns import buffers
from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.columns.binding import Binding
from silvic_ray.columns.kinds import kind_of
from silvic_ray.columns.levels import LevelIndex
from silvic_ray.errors import InputError
from silvic_ray.floats import cast
from silvic_ray.model.forest import Forest, InputRules

_MOST_EXACT_POWER_OF_TEN = 22


def table_values(
    binding: Binding,
    table: pa.Table,
    positions: Sequence[int] | Mapping[int, int],
    rows: int | None = None,
) -> tuple[list[NDArray[Any]], list[BadCells]]:
    """One array per feature, and the bad cells. A column that needs no conversion is not copied.

    `positions` gives the column of each used feature. A table of no columns needs `rows`.
    """
    rules, bad = binding.rules, []
    unread = np.broadcast_to(np.float32(np.nan), table.num_rows if rows is None else rows)
    values = [unread] * len(binding.features)
    for index in binding.used:
        feature, column = binding.features[index], table.column(positions[index])
        levels = binding.level_indexes[index]
        parts = [_floats(chunk, levels, rules) for chunk in _arrays(column)]
        values[index] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if levels is not None and rules.refuses_unseen and np.isnan(values[index]).any():
            unseen = np.flatnonzero(unseen_levels(column, values[index]))
            if len(unseen):
                bad.append(BadCells(feature.name, unseen, "holds a category not seen in training"))
        for refused, reason in _refused(values[index], rules):
            bad.append(BadCells(feature.name, np.flatnonzero(refused), reason))
    return values, bad


def matrix_values(forest: Forest, matrix: Any) -> tuple[Any, list[BadCells]]:
    """As `table_values`, for a NumPy or CuPy matrix of (rows, features). Gives (features, rows)."""
    rules = forest.rules
    values = _apply_rules(matrix, rules).T
    if not rules.arrays_hold_codes:
        values = values.copy()
        for index, feature in enumerate(forest.features):
            if feature.levels is None:
                continue
            if any(isinstance(level, str) for level in feature.levels):
                raise InputError(f"feature {feature.name!r} needs text; pass a table, not a matrix")
            values[index] = LevelIndex(feature.levels).of_numbers(matrix[:, index])
    bad = []
    for refused, reason in _refused(values, rules):
        index = int(refused.any(axis=1).argmax())
        rows = np.array(np.flatnonzero(refused[index]).tolist())
        bad.append(BadCells(forest.features[index].name, rows, reason))
    return values, bad


def unseen_levels(column: pa.Array | pa.ChunkedArray, positions: NDArray[Any]) -> NDArray[np.bool_]:
    """Where a column holds a value, yet that value has no position among the levels."""
    absent = np.concatenate([_absent(chunk) for chunk in _arrays(column)])
    unseen: NDArray[np.bool_] = np.isnan(positions) & ~absent
    return unseen


def _arrays(column: pa.Array | pa.ChunkedArray) -> list[pa.Array]:
    """The column as one or more arrays. Only chunks of a primitive type are joined.

    Joining chunks of text or of dictionaries could overflow their offsets or indexes.
    """
    if isinstance(column, pa.Array):
        return [column]
    chunks = list(column.chunks) or [pa.nulls(0)]
    apart = len(chunks) == 1 or not pa.types.is_primitive(column.type)
    return chunks if apart else [pa.concat_arrays(chunks)]


def _absent(column: pa.Array) -> NDArray[np.bool_]:
    if pa.types.is_dictionary(column.type):
        return buffers.per_row(column, _absent(column.dictionary), True)
    if pa.types.is_floating(column.type):
        return np.asarray(np.isnan(buffers.nulls_as_nan(column, buffers.numbers(column))))
    return buffers.nulls(column)


def _refused(values: Any, rules: InputRules) -> Iterator[tuple[Any, str]]:
    if rules.refuses_missing and (missing := np.isnan(values)).any():
        yield missing, "is missing, which this kind of model does not allow"
    if rules.refuses_infinite and (infinite := np.isinf(values)).any():
        yield infinite, "is infinite or too large for float32, which this model does not allow"


def _floats(column: pa.Array, levels: LevelIndex | None, rules: InputRules) -> NDArray[Any]:
    data_type = column.type
    if column.null_count == len(column):
        return np.full(len(column), np.nan, np.float32)
    if levels is not None and kind_of(data_type) == "text":
        return levels.of_texts(column)
    if pa.types.is_dictionary(data_type):
        return buffers.per_row(column, _floats(column.dictionary, levels, rules), np.nan)
    if pa.types.is_decimal(data_type):
        column = _from_decimals(column, as_integers=bool(levels and levels.has_huge_integers))
    numbers = buffers.numbers(column)
    values = _apply_rules(numbers, rules) if levels is None else levels.of_numbers(numbers)
    return buffers.nulls_as_nan(column, values)


def _from_decimals(column: pa.Array, as_integers: bool) -> pa.Array:
    for whole in (pa.int64(), pa.uint64()) if as_integers else ():
        with suppress(pa.ArrowInvalid):
            return column.cast(whole)
    unscaled, scale = buffers.unscaled(column), column.type.scale
    if unscaled is not None and 0 <= scale <= _MOST_EXACT_POWER_OF_TEN:
        # Both numbers are exact in float64, so their quotient is the nearest float64.
        return as_arrow(buffers.nulls_as_nan(column, unscaled / 10.0**scale))
    # Arrow's direct cast often misses the nearest float64.
    return column.cast(pa.string()).cast(pa.float64())


def _apply_rules(numbers: Any, rules: InputRules) -> Any:
    """Convert numbers to floats as the library does, with NaN for its missing value.

    They become float32 if the library compares in float32, or if float32 holds their type exactly.
    Otherwise they become float64. Either way they are rounded at most once.
    """
    narrow = rules.precision == "float32" or np.can_cast(numbers.dtype, np.float32)
    dtype = np.float32 if narrow else np.float64
    if numbers.dtype != dtype:
        numbers = cast(numbers, dtype)
    if rules.missing_value is not None:
        missing = float(np.array(rules.missing_value, rules.precision))
        numbers = np.where(cast(numbers, np.float64) == missing, np.nan, numbers)
    return numbers
