"""Make Arrow arrays without `pa.array`, whose first call imports pandas.

Also move arrays between the host and a GPU.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def as_arrow(numbers: NDArray[Any]) -> pa.Array:
    flat = np.ascontiguousarray(numbers).ravel()
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)]
    )


def as_nullable(numbers: NDArray[Any], is_there: NDArray[np.bool_]) -> pa.Array:
    values = as_arrow(numbers)
    validity = pa.py_buffer(np.packbits(is_there, bitorder="little"))
    return pa.Array.from_buffers(values.type, len(values), [validity, values.buffers()[1]])


def as_strings(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(
        len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))
    )


def as_column(matrix: NDArray[Any]) -> pa.Array:
    """A column of numbers if the matrix has one column, and otherwise a column of lists."""
    return as_arrow(matrix) if matrix.shape[1] == 1 else as_lists(matrix)


def as_lists(numbers: NDArray[Any]) -> pa.Array:
    """A column with a level of lists for each axis after the first."""
    column = as_arrow(numbers)
    for width in reversed(numbers.shape[1:]):
        offsets = np.arange(len(column) // width + 1, dtype=np.int32) * width
        column = pa.ListArray.from_arrays(as_arrow(offsets), column)
    return column


def decimals_as_floats(decimals: Any) -> Any:
    """Cast to float64 through text, as Arrow's direct cast often misses the nearest float64."""
    return decimals.cast(pa.string()).cast(pa.float64())


def text_offsets(texts: pa.Array) -> NDArray[Any]:
    """Where each cell starts in the array's bytes, and then where the last one ends.

    The array's type must be one of `TEXT_TYPES`.
    """
    width = 8 if texts.type in (pa.large_string(), pa.large_binary()) else 4
    stored = memoryview(texts.buffers()[1]).toreadonly()
    return np.frombuffer(stored, f"i{width}", len(texts) + 1, width * texts.offset)


def on_host(array: Any) -> Any:
    return array.get() if is_cupy(array) else array


def on_device_of(other: Any, array: NDArray[Any]) -> Any:
    """`array` copied to the GPU of `other` if that is a CuPy array, and otherwise unchanged."""
    if not is_cupy(other):
        return array
    with other.device:
        return sys.modules["cupy"].asarray(array)


def is_cupy(array: Any) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


def to_stream(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def as_blob(data: bytes | pa.Buffer) -> pa.Array:
    """An array of one item, without a copy."""
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def cell_bits(data_type: pa.DataType) -> float:
    """The bits in a cell, or infinity if that varies. A dictionary's cells are its indexes."""
    try:
        return int(data_type.bit_width)
    except ValueError:
        return math.inf
