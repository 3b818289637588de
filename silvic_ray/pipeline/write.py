"""Encode output files in memory and stage them whole, under names made from their content."""

import hashlib
from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from silvic_ray.errors import InputError
from silvic_ray.pipeline.records import Part
from silvic_ray.storage import Location


def stage(staging: Location, name: str, data: bytes, rows: int, schema: bytes = b"") -> Part:
    """`name` has `{}` where the digest goes."""
    sha256 = hashlib.sha256(data).hexdigest()
    part = Part(name.format(sha256[:16]), rows, len(data), sha256, schema)
    (staging / part.staged_name).write(data)
    return part


def stage_table(staging: Location, stem: str, table: pa.Table) -> Part:
    sink = pa.BufferOutputStream()
    # Only `source_file` is ever a dictionary here. Without a stored schema it reads back as text.
    has_dictionary = any(map(pa.types.is_dictionary, table.schema.types))
    texts = [
        f.name for f in table.schema if pa.types.is_dictionary(f.type) or "string" in str(f.type)
    ]
    # Dictionaries and compression cost much and gain little on scores.
    pq.write_table(
        table,
        sink,
        use_dictionary=texts,
        compression={
            name: "snappy" for name in table.column_names if name not in ("score", "raw_score")
        },
        store_schema=not has_dictionary,
        write_page_checksum=True,
    )
    data = bytes(sink.getvalue())
    return stage(staging, stem + "-{}.parquet", data, len(table), bytes(table.schema.serialize()))


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """The narrowest types that hold every shard's kept columns."""
    return _or_refuse(lambda: pa.unify_schemas(list(schemas), promote_options="permissive"))


def widen(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return table if table.schema == schema else _or_refuse(lambda: table.cast(schema))


def _or_refuse(action: Callable[[], pa.Table | pa.Schema]) -> pa.Table | pa.Schema:
    try:
        return action()
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"a kept column has types in different files that no one type holds ({error}); "
            "give it one type, or drop it from --keep"
        ) from None
