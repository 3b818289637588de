"""Give a table's or a matrix's feature values, and find the cells that the library would refuse."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.columns import buffers
from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.columns.binding import Binding
from silvic_ray.columns.conversion import ALL_MISSING, Converter, apply_rules
from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.columns.levels import LevelIndex
from silvic_ray.errors import InputError
from silvic_ray.kernels.cpu.columns import HAS_INFINITE, HAS_MISSING
from silvic_ray.model.forest import Forest, InputRules


def table_values(
    binding: Binding,
    table: pa.Table,
    positions: Sequence[int] | Mapping[int, int],
    rows: int | None = None,
) -> tuple[InPlaceValues, list[BadCells]]:
    """The values, with NaN for a missing one, and the bad cells.

    `positions` gives the column of each used feature. A table of no columns needs `rows`.
    """
    converter, described = Converter(binding.rules), [ALL_MISSING] * len(binding.features)
    columns = {index: table.column(positions[index]) for index in binding.used}
    for index, column in columns.items():
        described[index] = converter.describe(_arrays(column), binding.level_indexes[index])
    values = converter.values(described, table.num_rows if rows is None else rows)
    return values, list(_bad_cells(binding, columns, values))


def _bad_cells(
    binding: Binding, columns: Mapping[int, pa.ChunkedArray], values: InPlaceValues
) -> Iterator[BadCells]:
    rules = binding.rules
    refused = HAS_MISSING * rules.refuses_missing | HAS_INFINITE * rules.refuses_infinite
    with_levels = {
        i for i in columns if rules.refuses_unseen and binding.features[i].levels is not None
    }
    if not (suspects := list(columns) if refused else sorted(with_levels)):
        return
    for index, found in zip(suspects, values.find_special(suspects).tolist()):
        name = binding.features[index].name
        if index in with_levels and found & HAS_MISSING:
            unseen = np.flatnonzero(unseen_levels(columns[index], values[index]))
            if len(unseen):
                yield BadCells(name, unseen, "holds a category not seen in training")
        if found & refused:
            for cells, reason in _refused(values[index], rules):
                yield BadCells(name, np.flatnonzero(cells), reason)


def matrix_values(forest: Forest, matrix: Any) -> tuple[Any, list[BadCells]]:
    """As `table_values`, for a NumPy or CuPy matrix of (rows, features). Gives (features, rows)."""
    rules = forest.rules
    values = apply_rules(matrix, rules).T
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
