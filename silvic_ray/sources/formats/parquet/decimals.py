"""Read short decimals as their bare digits (12.34 as 1234), which pyarrow decodes faster."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from silvic_ray.sources.formats.parquet.footer import without_decimals

_MOST_DIGITS = 18


class BareDecimals(NamedTuple):
    metadata: pq.FileMetaData | None
    """Metadata in which the columns of `types` are integers or bytes. None if `types` is empty."""
    types: dict[str, pa.DataType]

    def restore(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for name, data_type in self.types.items():
            index = batch.schema.get_field_index(name)
            batch = batch.set_column(index, name, _as_decimals(batch.column(index), data_type))
        return batch


def bare_decimals(reader: pq.ParquetReader, names: Collection[str]) -> BareDecimals:
    """Prepare to read as bare digits those columns in `names` that take at most 8 bytes a cell."""
    if not names:
        return BareDecimals(None, {})
    metadata = reader.metadata
    types = {}
    for number, path in enumerate(reader.column_paths):
        if len(path) == 1 and path[0] in names:
            column = metadata.schema.column(number)
            is_short = column.physical_type in ("INT32", "INT64") or 0 < column.length <= 8
            if is_short and not column.max_repetition_level and column.precision <= _MOST_DIGITS:
                types[path[0]] = pa.decimal64(column.precision, column.scale)
    if types and (bare := without_decimals(metadata, types)):
        return BareDecimals(bare, types)
    return BareDecimals(None, {})


def _as_decimals(bare: pa.Array, data_type: pa.DataType) -> pa.Array:
    if pa.types.is_integer(bare.type):
        return bare.cast(pa.int64()).view(data_type)
    # The cells are big-endian. Read 8 bytes from the start of each, then shift out the bytes that
    # belong to the next cells. The shift keeps the sign.
    validity, cells = bare.buffers()
    width = bare.type.byte_width
    count = bare.offset + len(bare)
    padded = np.empty(count * width + 8, np.uint8)
    padded[:-8] = np.frombuffer(cells, np.uint8, count * width)
    digits = np.ndarray(count, ">i8", padded, strides=(width,)).astype(np.int64)
    digits >>= 64 - 8 * width
    buffers = [validity, pa.py_buffer(digits)]
    return pa.Array.from_buffers(data_type, len(bare), buffers, bare.null_count, bare.offset)
