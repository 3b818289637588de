"""Check the metadata that pandas stores in a file, and restore a named RangeIndex as a column.

pandas writes no column for a RangeIndex. It records only its start, stop and step in the metadata.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from silvic_ray.arrays import as_arrow


class _Column(msgspec.Struct):
    name: Any
    pandas_type: Any


class _Metadata(msgspec.Struct):
    columns: list[_Column] = []
    index_columns: Any = None


class RangeIndex(NamedTuple):
    name: str
    values: range


_DECODER = msgspec.json.Decoder(_Metadata)


def with_range_index(
    schema: pa.Schema, count_rows: Callable[[], int]
) -> tuple[pa.Schema, RangeIndex | None]:
    """The schema with a column added for a named RangeIndex, and that index (None if not added).

    Broken pandas metadata is dropped from the schema.
    """
    metadata = schema.metadata or {}
    if b"pandas" not in metadata:
        return schema, None
    try:
        index = _range_index(_decode(metadata[b"pandas"]).index_columns)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return schema.with_metadata({k: v for k, v in metadata.items() if k != b"pandas"}), None
    # A tool that filters rows leaves the metadata unchanged, so the range may not fit the rows.
    if index is None or index.name in schema.names or len(index.values) != count_rows():
        return schema, None
    return schema.append(pa.field(index.name, pa.int64())), index


def _decode(text: bytes) -> _Metadata:
    try:
        return _DECODER.decode(text)
    except msgspec.DecodeError:
        # Python's slower parser also takes the NaN that pandas may have written.
        return msgspec.convert(json.loads(text.decode()), _Metadata)


def _range_index(index_columns: Any) -> RangeIndex | None:
    match index_columns:
        case [
            {
                "kind": "range",
                "name": str(name) | int(name),
                "start": int(start),
                "stop": int(stop),
                "step": int(step),
            }
        ] if step and max(map(abs, (start, stop, step, stop - start))) < 2**63:
            return RangeIndex(str(name), range(start, stop, step))
    return None


def named_columns(
    batch: pa.RecordBatch, names: Sequence[str], index: RangeIndex | None, first_row: int
) -> pa.Table:
    """Exactly the columns `names`, of a batch that starts at `first_row` of its file."""
    if index is not None and index.name in names:
        rows = np.arange(first_row, first_row + len(batch))
        values = as_arrow(index.values.start + index.values.step * rows)
        batch = batch.append_column(index.name, values)
    present = batch.schema.names
    if present != names:
        positions = {name: position for position, name in enumerate(present)}
        batch = batch.select([positions[name] for name in names])
    return pa.Table.from_batches([batch])
