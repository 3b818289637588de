"""Take nested Arrow types and arrays apart, and put them together with other children."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow

_NESTED_TYPES = (
    pa.StructType,
    pa.MapType,
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def child_fields(data_type: pa.DataType) -> list[pa.Field]:
    """A struct's fields, a list's item or a map's entry. Other types have none."""
    if isinstance(data_type, _NESTED_TYPES):
        return [data_type.field(index) for index in range(data_type.num_fields)]
    return []


def with_child_fields(data_type: pa.DataType, fields: Sequence[pa.Field]) -> pa.DataType:
    """The same struct, map or list type, with other children. A list view becomes a large list."""
    if pa.types.is_struct(data_type):
        return pa.struct(fields)
    if pa.types.is_map(data_type):
        key, item = fields[0].type
        return pa.map_(key.with_nullable(False), item, data_type.keys_sorted)
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(fields[0], data_type.list_size)
    return pa.list_(fields[0]) if pa.types.is_list(data_type) else pa.large_list(fields[0])


def child_arrays(array: pa.Array) -> list[pa.Array]:
    """One array for each of `child_fields`, without the values that lie outside a slice."""
    if pa.types.is_struct(array.type):
        return [array.field(index) for index in range(array.type.num_fields)]
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return [array.values.slice(array.offset * size, len(array) * size)]
    return [_as_list(array).flatten()] if child_fields(array.type) else []


def with_child_arrays(array: pa.Array, children: Sequence[pa.Array]) -> pa.Array:
    """The inverse of `child_arrays`."""
    fields = [old.with_type(new.type) for old, new in zip(child_fields(array.type), children)]
    data_type = with_child_fields(array.type, fields)
    validity = pc.invert(array.is_null()).buffers()[1] if array.null_count else None
    buffers = [validity]
    if not (pa.types.is_struct(data_type) or pa.types.is_fixed_size_list(data_type)):
        ends = np.cumsum(list_lengths(array))
        width = np.int64 if pa.types.is_large_list(data_type) else np.int32
        buffers.append(pa.py_buffer(np.append(0, ends).astype(width)))
    return pa.Array.from_buffers(data_type, len(array), buffers, children=children)


def list_lengths(array: pa.Array) -> NDArray[Any]:
    """How many of the values in `child_arrays` belong to each list or map."""
    if pa.types.is_fixed_size_list(array.type):
        return np.full(len(array), array.type.list_size)
    return as_integers(pc.list_value_length(_as_list(array)))


def _as_list(array: pa.Array) -> pa.Array:
    """The array, with a map viewed as a list of entries, as Arrow's list functions take no maps."""
    if not pa.types.is_map(array.type):
        return array
    entries = pa.list_(array.type.field(0))
    return pa.Array.from_buffers(
        entries, len(array), array.buffers()[:2], offset=array.offset, children=[array.values]
    )


def leaves(array: pa.Array) -> Iterator[pa.Array]:
    """The innermost arrays, in the order of Parquet's columns."""
    if isinstance(array, pa.ExtensionArray) and child_fields(array.type.storage_type):
        array = array.storage
    if not (children := child_arrays(array)):
        yield array
    for child in children:
        yield from leaves(child)


def with_leaves(array: pa.Array, new_leaves: Iterator[pa.Array]) -> pa.Array:
    """The inverse of `leaves`."""
    if isinstance(array, pa.ExtensionArray) and child_fields(array.type.storage_type):
        array = array.storage
    if not (children := child_arrays(array)):
        return next(new_leaves)
    return with_child_arrays(array, [with_leaves(child, new_leaves) for child in children])


def as_integers(array: pa.Array) -> NDArray[np.int64]:
    """The stored numbers of an array of signed integers, dates or times, with 0 for null."""
    if not len(array):
        return np.zeros(0, np.int64)
    width = array.type.byte_width
    stored = np.frombuffer(array.buffers()[1], f"i{width}", len(array), array.offset * width)
    numbers = stored.astype(np.int64)
    if array.null_count:
        numbers[np.from_dlpack(array.is_null().cast(pa.uint8())).view(bool)] = 0
    return numbers


def with_integers(array: pa.Array, numbers: NDArray[Any]) -> pa.Array:
    """The inverse of `as_integers`."""
    values = as_arrow(numbers.astype(f"i{array.type.byte_width}")).view(array.type)
    return pc.if_else(array.is_null(), array, values)


def any_type(data_type: pa.DataType, test: Callable[[pa.DataType], bool]) -> bool:
    """Whether the type, or any type inside it, passes the test."""
    if test(data_type):
        return True
    if isinstance(data_type, pa.BaseExtensionType):
        return any_type(data_type.storage_type, test)
    if pa.types.is_dictionary(data_type):
        return any_type(data_type.value_type, test)
    return any(any_type(data_type.field(i).type, test) for i in range(data_type.num_fields))
