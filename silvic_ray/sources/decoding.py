"""Decode Arrow's dictionaries, views and run-end encodings, and take rows from a table.

Two files may encode the same values differently. Once decoded, their columns can be combined.
"""

from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow
from silvic_ray.sources.formats.nested import (
    any_type,
    as_integers,
    child_arrays,
    child_fields,
    with_child_arrays,
    with_child_fields,
)

_WITHOUT_VIEW = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_UNTAKEABLE = {*_WITHOUT_VIEW, pa.run_end_encoded(pa.int32(), pa.null()).id}
_ENCODED = {
    *_UNTAKEABLE,
    pa.dictionary(pa.int32(), pa.string()).id,
    pa.list_view(pa.null()).id,
    pa.large_list_view(pa.null()).id,
}
# Copying this many rows of a batch costs less than one `take` from it.
_MOST_COPIED_ROWS = 256


def _may_be_encoded(data_type: pa.DataType) -> bool:
    return bool(
        data_type.id in _ENCODED
        or data_type.num_fields
        or isinstance(data_type, pa.BaseExtensionType)
    )


def is_encoded(data_type: pa.DataType) -> bool:
    return _may_be_encoded(data_type) and any_type(data_type, lambda inner: inner.id in _ENCODED)


def decoded(array: pa.Array) -> pa.Array:
    """The array without dictionaries, views or runs. Child values outside its slice are dropped."""
    data_type = array.type
    if isinstance(data_type, pa.BaseExtensionType):
        storage = decoded(array.storage)
        return data_type.wrap_array(storage) if storage.type == data_type.storage_type else storage
    if pa.types.is_dictionary(data_type):
        return decoded(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(data_type):
        runs = array.find_physical_offset(), array.find_physical_length()
        rows = np.arange(array.offset, array.offset + len(array))
        run_of_row = np.searchsorted(as_integers(array.run_ends.slice(*runs)), rows, side="right")
        return decoded(array.values.slice(*runs)).take(as_arrow(run_of_row))
    if data_type.id in _WITHOUT_VIEW:
        return array.cast(_WITHOUT_VIEW[data_type.id])
    if children := child_arrays(array):
        return with_child_arrays(array, list(map(decoded, children)))
    return array


def decoded_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    data_type = column.type
    if pa.types.is_dictionary(data_type) and not _may_be_encoded(data_type.value_type):
        return column.cast(data_type.value_type)
    return pa.chunked_array(list(map(decoded, column.chunks)), _decoded_type(data_type))


def _decoded_type(data_type: pa.DataType) -> pa.DataType:
    if isinstance(data_type, pa.BaseExtensionType):
        storage = _decoded_type(data_type.storage_type)
        return data_type if storage == data_type.storage_type else storage
    if pa.types.is_dictionary(data_type) or pa.types.is_run_end_encoded(data_type):
        return _decoded_type(data_type.value_type)
    if fields := child_fields(data_type):
        return with_child_fields(data_type, [f.with_type(_decoded_type(f.type)) for f in fields])
    return _WITHOUT_VIEW.get(data_type.id, data_type)


def takeable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column, decoded only if Arrow's `take` does not support its type."""
    return column if _can_take(column.type) else decoded_column(column)


def _can_take(data_type: pa.DataType) -> bool:
    return not any_type(data_type, lambda inner: inner.id in _UNTAKEABLE)


def take_rows(table: pa.Table, rows: NDArray[np.int64]) -> pa.Table:
    """These rows, in this order, with no dictionaries, views, runs or schema metadata.

    `Table.take` is avoided on the whole table: it would first join each column's chunks, which
    copies the column and merges its dictionaries.
    """
    if table.schema.metadata:
        table = table.replace_schema_metadata()
    if not table.num_columns:
        return table.slice(0, len(rows))
    if len(rows) and not 0 <= rows.min() <= rows.max() < len(table):
        raise IndexError(f"rows {rows.min()} to {rows.max()} are not all among {len(table)}")
    encoded, can_take = _encodings(table.schema.serialize().to_pybytes())
    excerpts, positions = _excerpts(table.to_batches(), rows, can_take)
    taken = pa.Table.from_batches(excerpts, table.schema)
    if encoded:
        columns, fields = taken.columns, list(taken.schema)
        for index in encoded:
            columns[index] = decoded_column(columns[index])
            fields[index] = fields[index].with_type(columns[index].type)
        taken = pa.Table.from_arrays(columns, schema=pa.schema(fields))
    if not np.array_equal(positions, np.arange(len(taken))):
        return taken.take(as_arrow(positions))
    return taken.combine_chunks() if len(excerpts) > 1 else taken


@lru_cache(64)
def _encodings(serialized_schema: bytes) -> tuple[list[int], bool]:
    """The positions of the encoded columns, and whether Arrow's `take` supports all of them.

    The schema comes serialized because the cache hashes bytes faster than a schema.
    """
    types = pa.ipc.read_schema(pa.py_buffer(serialized_schema)).types
    encoded = [index for index, data_type in enumerate(types) if is_encoded(data_type)]
    return encoded, all(_can_take(types[index]) for index in encoded)


def _excerpts(
    chunks: list[pa.RecordBatch], rows: NDArray[np.int64], can_take: bool
) -> tuple[list[pa.RecordBatch], NDArray[np.int64]]:
    """Small batches that include `rows`, and where each row is once those batches are joined."""
    order = np.argsort(rows, kind="stable")
    ascending = rows[order]
    starts = np.cumsum([0, *map(len, chunks)])
    # Chunk n holds the rows `ascending[bounds[n] : bounds[n + 1]]`.
    bounds = np.searchsorted(ascending, starts)
    excerpts = []
    positions = np.empty(len(rows), np.int64)
    rows_before = 0
    for number in np.flatnonzero(np.diff(bounds)):
        group = slice(bounds[number], bounds[number + 1])
        excerpt, inside = _excerpt(chunks[number], ascending[group] - starts[number], can_take)
        excerpts.append(excerpt)
        positions[order[group]] = rows_before + inside
        rows_before += len(excerpt)
    return excerpts, positions


def _excerpt(
    chunk: pa.RecordBatch, ascending: NDArray[np.int64], can_take: bool
) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
    """A small batch that includes the chunk's rows `ascending`, and where they are in it."""
    first = ascending[0]
    length = ascending[-1] - first + 1
    if length <= max(_MOST_COPIED_ROWS, len(ascending)):
        return chunk.slice(first, length), ascending - first
    if can_take:
        return chunk.take(as_arrow(ascending)), np.arange(len(ascending))
    return pa.concat_batches([chunk.slice(row, 1) for row in ascending]), np.arange(len(ascending))
