"""Give a table's or a matrix's feature values, and find the cells that the library would refuse."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow
from silvic_ray.columns import buffers
from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.columns.binding import Binding
from silvic_ray.columns.conversion import ALL_MISSING, Converter, apply_rules
from silvic_ray.columns.hashing import hashes
from silvic_ray.columns.in_place import Column, InPlaceValues
from silvic_ray.columns.kinds import kind_of
from silvic_ray.columns.levels import LevelIndex
from silvic_ray.columns.times import is_moment, ticks
from silvic_ray.columns.vectors import vector_matrix
from silvic_ray.errors import InputError
from silvic_ray.kernels.cpu.columns import HAS_INFINITE, HAS_MISSING
from silvic_ray.model.forest import Feature, Forest, InputRules

UNSEEN = "holds a category not seen in training"

Codes = dict[object, Any] | None
"""A cache of one batch's columns as category codes, which the models of a job share."""


class Features(NamedTuple):
    """A model's inputs, for some rows."""

    values: InPlaceValues
    columns: Mapping[int, pa.ChunkedArray]
    """Each used input's column. No entries if the inputs came as one matrix of plain numbers."""
    bad: list[BadCells]
    untyped: Mapping[int, pa.ChunkedArray] = MappingProxyType({})
    """For each input that was parsed from text, its cells before parsing."""


def table_features(
    binding: Binding,
    table: pa.Table,
    positions: Sequence[int] | Mapping[int, int],
    rows: int,
    codes: Codes = None,
) -> Features:
    """The inputs' values, columns and bad cells. The arguments are as in `table_values`.

    If all inputs are in one column of vectors, `positions` maps each input to that column.
    """
    bad: list[BadCells] = []
    if binding.vector and binding.used:
        features = binding.features
        column = table.column(positions[binding.used[0]])
        matrix, bad = vector_matrix(column, binding.vector, len(features))
        names = {index: features[index].name for index in binding.used}
        if not binding.is_derived and all(features[index].is_number for index in names):
            values = InPlaceValues.of(apply_rules(matrix, binding.rules).T)
            return Features(values, {}, [*bad, *refused_cells(values, names, binding.rules)])
        table = pa.Table.from_arrays([as_arrow(matrix[:, i]) for i in names], [*names.values()])
        positions = {index: position for position, index in enumerate(names)}
    values, refused = table_values(binding, table, positions, rows, codes)
    columns = {index: table.column(positions[index]) for index in binding.used}
    return Features(values, columns, bad + refused)


def table_values(
    binding: Binding,
    table: pa.Table,
    positions: Sequence[int] | Mapping[int, int],
    rows: int | None = None,
    codes: Codes = None,
) -> tuple[InPlaceValues, list[BadCells]]:
    """The values, with NaN for a missing one, and the bad cells.

    `positions` gives the column of each used feature. `rows` is the row count, which must be
    given if the table has no columns.
    """
    converter = Converter(binding.rules)
    described = [ALL_MISSING] * len(binding.features)
    columns = {index: table.column(positions[index]) for index in binding.used}
    for index, column in columns.items():
        feature, levels = binding.features[index], binding.level_indexes[index]
        if codes is None or levels is None:
            described[index] = _describe(converter, feature, levels, _arrays(column))
            continue
        key = binding.level_keys[index]
        if key not in codes:
            codes[key] = _describe(converter, feature, levels, _arrays(column)), converter
        described[index], owner = codes[key]
        converter.keep_alive(owner)
    values = converter.values(described, table.num_rows if rows is None else rows)
    return values, list(_bad_cells(binding, columns, values))


def _describe(
    converter: Converter, feature: Feature, levels: LevelIndex | None, chunks: list[pa.Array]
) -> Column:
    if feature.takes:
        kind = kind_of(chunks[0].type)
        if feature.takes == "hashed" or kind == "text":
            return converter.exactly(np.concatenate(list(map(hashes, chunks))))
        if kind == "other":  # Only the report's statistics read these values.
            return converter.exactly(np.where(_absent_in(chunks), np.nan, 0))
    if feature.time_unit and is_moment(chunks[0].type):
        chunks = [ticks(chunk, feature.time_unit) for chunk in chunks]
    column = converter.describe(chunks, levels)
    if not feature.null_is_level:
        return column
    codes = converter.values([column], sum(map(len, chunks)))[0]
    if any(map(_may_have_absent, chunks)):
        np.putmask(codes, _absent_in(chunks), feature.null_code)
    return converter.exactly(codes)


def _may_have_absent(array: pa.Array) -> bool:
    """Whether a cell could be null or NaN.

    Even if `null_count` is 0, a number may be NaN and a dictionary may have a null entry.
    """
    if array.null_count or kind_of(array.type) != "text":
        return True
    return bool(pa.types.is_dictionary(array.type) and array.dictionary.null_count)


def _bad_cells(
    binding: Binding, columns: Mapping[int, pa.ChunkedArray], values: InPlaceValues
) -> Iterator[BadCells]:
    rules, features = binding.rules, binding.features
    for index in binding.strict_features:
        if not values.find_special([index])[0] & HAS_MISSING:
            continue
        name = features[index].name
        if features[index].levels is None:
            missing = np.flatnonzero(np.isnan(values[index]))
            yield BadCells(name, missing, "is missing, which is not allowed")
        else:
            unseen = np.flatnonzero(unseen_levels(columns[index], values[index]))
            if len(unseen):
                yield BadCells(name, unseen, UNSEEN)
    if rules.refuses_missing or rules.refuses_infinite:
        yield from refused_cells(values, {index: features[index].name for index in columns}, rules)


def refused_cells(
    values: InPlaceValues, names: Mapping[int, str], rules: InputRules
) -> Iterator[BadCells]:
    """The missing and the infinite values of the features in `names`, if the rules refuse them."""
    refused = HAS_MISSING if rules.refuses_missing else 0
    if rules.refuses_infinite:
        refused |= HAS_INFINITE
    if not (refused and names):
        return
    flags = values.find_special(list(names), rules.refuses_missing)
    for (index, name), found in zip(names.items(), flags.tolist()):
        if found & refused:
            for cells, reason in _refused(values[index], rules):
                yield BadCells(name, np.flatnonzero(cells), reason)


def infinite_rows(column: pa.ChunkedArray) -> NDArray[np.int64]:
    if not pa.types.is_floating(column.type):
        return np.zeros(0, np.int64)
    floats = [buffers.nulls_as_nan(chunk, buffers.numbers(chunk)) for chunk in _arrays(column)]
    return np.flatnonzero(np.isinf(np.concatenate(floats)))


def matrix_values(forest: Forest, matrix: Any) -> tuple[Any, list[BadCells]]:
    """The values, in shape (features, rows), of a NumPy or CuPy matrix of (rows, features).

    Also returns bad cells: for each reason, those of the first feature that has any.
    """
    rules = forest.rules
    values = apply_rules(matrix, rules).T
    if not rules.arrays_hold_codes:
        values = values.copy()
        for index, feature in enumerate(forest.features):
            if feature.levels is None:
                continue
            if any(isinstance(level, str) for level in feature.levels):
                raise InputError(f"feature {feature.name!r} needs text; pass a table, not a matrix")
            column = matrix[:, index]
            values[index] = LevelIndex(feature.levels).of_numbers(column)
            is_nan = column != column
            values[index][is_nan] = feature.null_code
    bad = []
    for refused, reason in _refused(values, rules):
        index = int(refused.any(axis=1).argmax())  # The first feature with such a cell.
        rows = np.array(np.flatnonzero(refused[index]).tolist())  # `tolist` copies from a GPU.
        bad.append(BadCells(forest.features[index].name, rows, reason))
    return values, bad


def unseen_levels(column: pa.Array | pa.ChunkedArray, positions: NDArray[Any]) -> NDArray[np.bool_]:
    """Where a column holds a value, yet that value has no position among the levels."""
    unseen: NDArray[np.bool_] = np.isnan(positions) & ~_absent_in(_arrays(column))
    return unseen


def _arrays(column: pa.Array | pa.ChunkedArray) -> list[pa.Array]:
    """The column as one or more arrays. Only chunks of a primitive type are joined.

    Joining chunks of text or of dictionaries could overflow their offsets or indexes.
    """
    if isinstance(column, pa.Array):
        return [column]
    chunks = list(column.chunks) or [pa.nulls(0)]
    if len(chunks) > 1 and pa.types.is_primitive(column.type):
        return [pa.concat_arrays(chunks)]
    return chunks


def _absent_in(chunks: list[pa.Array]) -> NDArray[np.bool_]:
    return np.concatenate([_absent(chunk) for chunk in chunks])


def _absent(column: pa.Array) -> NDArray[np.bool_]:
    """Where a cell is null or NaN."""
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
