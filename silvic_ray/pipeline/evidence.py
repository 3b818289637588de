"""Choose the rows to verify, and hold what the verifier needs to know of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.pipeline.outputs import as_arrow
from silvic_ray.pipeline.records import digest

LEAST_ROWS_A_SHARD = 32
_SECTIONS = ("features", "kept", "origin", "staged")


def generator(*key: object) -> np.random.Generator:
    """A counter-based generator, so that a retry draws the same rows on any machine."""
    return np.random.Generator(np.random.Philox(key=int(digest(key)[:32], 16)))


def draw_rows(rng: np.random.Generator, rows: int, count: int) -> NDArray[np.int64]:
    return np.arange(rows) if count >= rows else np.sort(rng.choice(rows, count, replace=False))


def rows_to_verify(
    rng: np.random.Generator, rows: int, rate: float, so_far: int
) -> tuple[NDArray[np.int64], float]:
    """Rows of one batch, with its first and last, and the share of it that was drawn at random."""
    count = min(rows, max(math.ceil(rate * rows), LEAST_ROWS_A_SHARD - so_far))
    return np.union1d(draw_rows(rng, rows, count), [0, rows - 1]), count / rows


def _simpler(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(data_type):
        return _simpler(data_type.value_type)
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(data_type) else data_type


@lru_cache(64)
def _plain_schema(serialized: bytes) -> tuple[pa.Schema, bool]:
    """Also whether the schema has views. The key is bytes, because a schema is slow to hash."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    has_views = any(pa.types.is_string_view(t) or pa.types.is_binary_view(t) for t in schema.types)
    return pa.schema([(field.name, _simpler(field.type)) for field in schema]), has_views


def _cast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return table.replace_schema_metadata() if schema == table.schema else table.cast(schema)


def plain(table: pa.Table) -> pa.Table:
    """Without dictionaries, views and metadata, which differ between files that mean the same."""
    return _cast(table, _plain_schema(table.schema.serialize().to_pybytes())[0])


def take(table: pa.Table, rows: NDArray[np.int64]) -> pa.Table:
    schema, has_views = _plain_schema(table.schema.serialize().to_pybytes())
    # Arrow cannot take from views.
    return _cast((_cast(table, schema) if has_views else table).take(as_arrow(rows)), schema)


@dataclass(frozen=True)
class Evidence:
    """Four tables about the same sampled rows."""

    features: pa.Table
    """As they were read."""
    kept: pa.Table
    """As they were read."""
    origin: pa.Table
    """`source_file`, `source_row`, `device` and the device's `raw` scores."""
    staged: pa.Table
    """What stands in the output at the places where these rows should be."""

    def table(self) -> pa.Table:
        """All in one table. Numbers keep the names apart, as a column may feed two features."""
        columns = {
            f"{section}/{number}/{name}": column
            for section in _SECTIONS
            for table in [getattr(self, section)]
            for number, (name, column) in enumerate(zip(table.column_names, table.columns))
        }
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    @classmethod
    def join(cls, parts: Sequence["Evidence"]) -> "Evidence":
        return cls(*(pa.concat_tables(getattr(p, name) for p in parts) for name in _SECTIONS))

    @classmethod
    def of_table(cls, table: pa.Table) -> "Evidence":
        def section(prefix: str) -> pa.Table:
            names = [name for name in table.column_names if name.startswith(prefix)]
            return table.select(names).rename_columns([name.split("/", 2)[2] for name in names])

        return cls(*(section(f"{name}/") for name in _SECTIONS))


def to_stream(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return bytes(sink.getvalue())
