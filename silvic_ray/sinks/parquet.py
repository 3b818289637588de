"""Encode a part as Parquet, and decode it again, in memory."""

import base64
from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from silvic_ray.arrays import TEXT_TYPES

# A column counts as repeating if, in its first rows, distinct values / rows is below this share.
_DISTINCT_SHARE = 0.9
_ROWS_LOOKED_AT = 2048


def encode_part(table: pa.Table, uncompressed: Collection[str]) -> bytes:
    """`uncompressed` names columns, such as scores, on which dictionaries and codecs are wasted."""
    columns = zip(table.column_names, table.columns)
    others = {name: column for name, column in columns if name not in uncompressed}
    # On integer ids, Snappy takes longer than all the rest of the writing and the reading back.
    compressed = [(name, column.type) for name, column in others.items() if not _is_id(column)]
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        use_dictionary=[name for name, column in others.items() if _repeats_text(column)],
        compression=dict.fromkeys(_leaf_paths(pa.schema(compressed)), "snappy"),
        # Only the oldest encodings are used: fastparquet misreads large ids in a delta encoding.
        data_page_version="1.0",
        store_schema=False,
        write_page_checksum=True,
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"ARROW:schema": _stored_schema(table.schema)})
    return bytes(sink.getvalue())


def decode_part(data: bytes) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False, page_checksum_verification=True)
    return file.read(use_threads=False)


def count_rows(file: Any) -> int:
    """How many rows a reader gets from a Parquet file: the sum of its row groups' counts."""
    footer = pq.read_metadata(file)
    return sum(footer.row_group(group).num_rows for group in range(footer.num_row_groups))


def _stored_schema(schema: pa.Schema) -> bytes:
    """The value of `ARROW:schema`, with each dictionary type replaced by its value type."""
    fields = [
        f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f for f in schema
    ]
    return base64.b64encode(pa.schema(fields, schema.metadata).serialize())


def _leaf_paths(schema: pa.Schema) -> list[str]:
    """Parquet sets a codec for each innermost field, by its path."""
    is_nested = any(getattr(t, "storage_type", t).num_fields for t in schema.types)
    if not is_nested:
        return list(schema.names)
    # Write a file with no rows, to see how Parquet spells the paths.
    sink = pa.BufferOutputStream()
    pq.ParquetWriter(sink, schema).close()
    return [column.path for column in pq.read_metadata(pa.BufferReader(sink.getvalue())).schema]


def _is_id(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_integer(column.type)) and not _repeats(column)


def _repeats_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_dictionary(column.type) or (column.type in TEXT_TYPES and _repeats(column))


def _repeats(column: pa.ChunkedArray) -> bool:
    first = column.slice(0, _ROWS_LOOKED_AT)
    return len(first.unique()) < _DISTINCT_SHARE * len(first)
