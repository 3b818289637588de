"""Encode output files in memory and stage them whole, under names made from their content."""

import hashlib

import pyarrow as pa
import pyarrow.parquet as pq

from silvic_ray.pipeline.kept import refusing_rare_types
from silvic_ray.pipeline.records import Part
from silvic_ray.storage import Location


def stage(staging: Location, name: str, data: bytes, rows: int, schema: bytes = b"") -> Part:
    """`name` has `{}` where the digest goes."""
    sha256 = hashlib.sha256(data).hexdigest()
    part = Part(name.format(sha256[:16]), rows, len(data), sha256, schema)
    (staging / part.staged_name).write(data)
    return part


def _to_parquet(table: pa.Table) -> bytes:
    sink, types = pa.BufferOutputStream(), dict(zip(table.column_names, table.schema.types))
    # Dictionaries and compression cost much and gain little on scores.
    others = {name: t for name, t in types.items() if name not in ("score", "raw_score")}
    # A nested column's codec cannot be set by its name.
    nested = any(map(pa.types.is_nested, others.values()))
    with refusing_rare_types():
        pq.write_table(
            table,
            sink,
            use_dictionary=[name for name, t in others.items() if "string" in str(t)],
            compression="snappy" if nested else dict.fromkeys(others, "snappy"),
            # Only `source_file` is ever a dictionary. With no stored schema it reads back as text.
            store_schema=not any(map(pa.types.is_dictionary, types.values())),
            write_page_checksum=True,
        )
    return bytes(sink.getvalue())


def stage_table(staging: Location, stem: str, table: pa.Table) -> Part:
    schema = bytes(table.schema.serialize())
    return stage(staging, stem + "-{}.parquet", _to_parquet(table), len(table), schema)
