"""Read a column of lists, or of Spark's dense and sparse vectors, as a matrix."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow, decimals_as_floats
from silvic_ray.columns import buffers
from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.columns.kinds import kind_of

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_SPARK_FIELDS = ["type", "size", "indices", "values"]
_SPARSE, _DENSE = 0, 1  # The values of Spark's field "type".


def is_vector(data_type: pa.DataType) -> bool:
    data_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_struct(data_type):
        return data_type.names == _SPARK_FIELDS and is_vector(data_type["values"].type)
    return isinstance(data_type, _LISTS) and kind_of(data_type.value_type) in ("number", "unknown")


def vector_matrix(
    column: pa.ChunkedArray, name: str, width: int
) -> tuple[NDArray[Any], list[BadCells]]:
    """A matrix of shape (rows, width), and the bad cells.

    A null item becomes NaN. An item that a sparse vector leaves out becomes 0.
    """
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    array = getattr(array, "storage", array)
    if array.null_count == len(array):
        matrix, is_bad = np.zeros((len(array), width)), np.ones(len(array), np.bool_)
    elif pa.types.is_struct(array.type):
        matrix, is_bad = _from_spark(array, width)
    else:
        matrix, is_bad = _from_lists(array, width)
    if not is_bad.any():
        return matrix, []
    return matrix, [BadCells(name, np.flatnonzero(is_bad), f"does not hold {width:,} numbers")]


def _whole_numbers(array: pa.Array) -> NDArray[np.int64]:
    """A null becomes -1."""
    return np.where(buffers.nulls(array), -1, buffers.numbers(array.cast(pa.int64())))


def _items(lists: pa.Array) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """All the items end to end, and each list's length."""
    items = lists.flatten()
    lengths = _whole_numbers(pc.list_value_length(lists)).clip(min=0)
    if pa.types.is_decimal(items.type):
        items = decimals_as_floats(items)
    elif not pa.types.is_floating(items.type) and items.null_count:
        items = items.cast(pa.float64(), safe=False)
    return buffers.nulls_as_nan(items, buffers.numbers(items)), lengths


def _from_lists(lists: pa.Array, width: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    items, lengths = _items(lists)
    is_bad = lengths != width
    if not is_bad.any():
        return items.reshape(-1, width), is_bad
    matrix = np.zeros((len(lists), width), items.dtype)
    matrix[~is_bad] = items[np.repeat(~is_bad, lengths)].reshape(-1, width)
    return matrix, is_bad


def _from_spark(vectors: pa.StructArray, width: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    kinds, sizes, indexes, values = vectors.flatten()
    kinds = _whole_numbers(kinds)
    sparse = np.flatnonzero(kinds == _SPARSE)
    if not len(sparse):
        matrix, is_bad = _from_lists(values, width)
        return matrix, is_bad | (kinds != _DENSE)
    matrix, is_bad = np.zeros((len(vectors), width)), np.ones(len(vectors), np.bool_)
    dense = np.flatnonzero(kinds == _DENSE)
    matrix[dense], is_bad[dense] = _from_lists(values.take(as_arrow(dense)), width)

    # A sparse vector is sound if it has the right size, and an index in range for each item.
    items, item_counts = _items(values.take(as_arrow(sparse)))
    places, place_counts = _items(indexes.take(as_arrow(sparse)))
    is_sound = (_whole_numbers(sizes)[sparse] == width) & (place_counts == item_counts)
    vector_of_place = np.repeat(np.arange(len(sparse)), place_counts)
    is_in_range = (places >= 0) & (places < width)
    is_sound[vector_of_place[~is_in_range]] = False
    is_bad[sparse] = ~is_sound

    rows = np.repeat(sparse[is_sound], place_counts[is_sound])
    places = places[np.repeat(is_sound, place_counts)].astype(np.int64)
    matrix[rows, places] = items[np.repeat(is_sound, item_counts)]
    return matrix, is_bad
