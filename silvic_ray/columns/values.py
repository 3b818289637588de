"""Convert columns to floats exactly as the training library does. Missing values become NaN."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.columns.binding import Binding
from silvic_ray.columns.kinds import kind_of
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Forest, InputRules, Level


@dataclass(frozen=True, eq=False)
class BadCells:
    """Rows of one column that cannot be scored, for one reason."""

    column: str
    rows: NDArray[np.int64]
    reason: str
    """Completes "column 'x' ...", such as "is infinite"."""


def table_values(
    binding: Binding, table: pa.Table, positions: Sequence[int]
) -> tuple[list[NDArray[Any]], list[BadCells]]:
    """One array per feature, not copied where the column is already fit, and the bad cells."""
    rules, bad = binding.rules, []
    values = [np.broadcast_to(np.float32(np.nan), table.num_rows)] * len(binding.features)
    for index in binding.used:
        feature, column = binding.features[index], table.column(positions[index])
        parts = [_floats(chunk, feature.levels, rules) for chunk in _arrays(column)]
        values[index] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if feature.levels is not None and rules.refuses_unseen:
            rows = np.flatnonzero(unseen_levels(column, values[index]))
            if len(rows):
                bad.append(BadCells(feature.name, rows, "holds a category not seen in training"))
        for refused, reason in _refused(values[index], rules):
            bad.append(BadCells(feature.name, np.flatnonzero(refused), reason))
    return values, bad


def matrix_values(forest: Forest, matrix: Any) -> tuple[Any, list[BadCells]]:
    """The same for a NumPy or CuPy matrix of shape (rows, features); gives (features, rows)."""
    rules = forest.rules
    values = _apply_rules(matrix, rules).T
    if not rules.arrays_hold_codes:
        values = values.copy()
        for index, feature in enumerate(forest.features):
            if feature.levels is None:
                continue
            if any(isinstance(level, str) for level in feature.levels):
                raise InputError(f"feature {feature.name!r} needs text; pass a table, not a matrix")
            values[index] = _positions(matrix[:, index], feature.levels)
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
    """One array or more. Dictionaries stay apart: together they may overflow their index type."""
    if isinstance(column, pa.Array):
        return [column]
    apart = column.num_chunks == 1 or (column.num_chunks and pa.types.is_dictionary(column.type))
    return list(column.chunks) if apart else [column.combine_chunks()]


def _per_row(column: pa.DictionaryArray, per_entry: NDArray[Any], for_null: Any) -> NDArray[Any]:
    """Spread what is known of each dictionary entry over the rows."""
    indices = column.indices
    if indices.null_count:
        indices = indices.cast(pa.int64()).fill_null(len(per_entry))
    rows: NDArray[Any] = np.append(per_entry, for_null)[indices.to_numpy()]
    return rows


def _absent(column: pa.Array) -> NDArray[np.bool_]:
    if pa.types.is_dictionary(column.type):
        return _per_row(column, _absent(column.dictionary), True)
    absent: NDArray[np.bool_] = column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    return absent


def _refused(values: Any, rules: InputRules) -> Iterator[tuple[Any, str]]:
    if rules.refuses_missing and (missing := np.isnan(values)).any():
        yield missing, "is missing, which this kind of model does not allow"
    if rules.refuses_infinite and (infinite := np.isinf(values)).any():
        yield infinite, "is infinite or too large for float32, which this model does not allow"


def _floats(column: pa.Array, levels: Sequence[Level] | None, rules: InputRules) -> NDArray[Any]:
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        return _per_row(column, _floats(column.dictionary, levels, rules), np.float32(np.nan))
    if column.null_count == len(column):
        return np.full(len(column), np.nan, np.float32)
    if levels is not None and kind_of(data_type) == "text":
        return _text_positions(column, levels)
    if pa.types.is_decimal(data_type):
        # Arrow's direct cast often misses the nearest float64.
        column = column.cast(pa.string()).cast(pa.float64())
    if column.null_count and not pa.types.is_floating(column.type):
        # Left to Arrow, integers with nulls would be rounded to float64 on the way.
        values = _floats(column.fill_null(pa.scalar(0).cast(data_type)), levels, rules)
        return np.where(column.is_null().to_numpy(zero_copy_only=False), np.nan, values)
    numbers = column.to_numpy(zero_copy_only=False)
    converted: NDArray[Any] = (
        _apply_rules(numbers, rules) if levels is None else _positions(numbers, levels)
    )
    return converted


def _apply_rules(numbers: Any, rules: InputRules) -> Any:
    """Round once to the trainer's precision, or widen to the narrowest float that is exact."""
    narrow = rules.precision == "float32" or np.can_cast(numbers.dtype, np.float32)
    dtype = np.float32 if narrow else np.float64
    if numbers.dtype != dtype:
        with np.errstate(over="ignore"):
            numbers = numbers.astype(dtype)
    if rules.missing_value is not None:
        numbers = np.where(
            numbers == np.array(rules.missing_value, rules.precision)[()], np.nan, numbers
        )
    return numbers


def _text_positions(column: pa.Array, levels: Sequence[Level]) -> NDArray[np.float64]:
    import pyarrow.compute as pc

    texts = pa.array([v if isinstance(v, str) else None for v in levels], pa.large_string())
    found = pc.index_in(column.cast(pa.large_string()), texts, skip_nulls=True)
    positions: NDArray[np.float64] = found.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return positions


def _positions(numbers: Any, levels: Sequence[Level]) -> Any:
    """Each number's position in `levels`, or NaN."""
    known = [(v, i) for i, v in enumerate(levels) if not isinstance(v, str) and v == v]
    dtype = np.dtype(np.float64)
    if numbers.dtype.kind in "iu":
        # Large integers, such as hashed ids, would collide in float64.
        dtype, bounds = numbers.dtype, np.iinfo(numbers.dtype)
        known = [(int(v), i) for v, i in known if bounds.min <= v <= bounds.max and v == int(v)]
    if not known:
        return np.full_like(numbers, np.nan, np.float64)
    keys, places = zip(*sorted(known))
    sorted_keys = np.asarray(keys, dtype, like=numbers)
    at = np.minimum(np.searchsorted(sorted_keys, numbers), len(keys) - 1)
    return np.where(
        sorted_keys[at] == numbers, np.asarray(places, np.float64, like=numbers)[at], np.nan
    )
