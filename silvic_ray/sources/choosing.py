"""Leave out the files and the rows that `--where`, or a table's deletes, rule out."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow
from silvic_ray.sources.base import Batch, Request
from silvic_ray.sources.decoding import takeable
from silvic_ray.sources.meeting import Bounds, Text, may_meet, meets
from silvic_ray.sources.names import find_column, name_key
from silvic_ray.sources.partitions import partition_keys
from silvic_ray.sources.pieces import InputFile
from silvic_ray.sources.where import Condition, columns_of
from silvic_ray.storage import Location

# A prefix for the columns that `--where` tests. No column that a job names can start with it.
_TESTED = "\0where "


def files_that_may_meet(
    where: Condition, files: Sequence[InputFile], location: Location
) -> list[InputFile]:
    """The files whose partition keys, such as `day=2027-01-04`, do not rule out `where`."""
    all_keys = []
    for file in files:
        keys = partition_keys(location.of_uri(file.uri).path)
        all_keys.append({name_key(key): value for key, value in keys.items()})
    bounds = {}
    for name in columns_of(where):
        if all(name_key(name) in keys for keys in all_keys):
            values = pa.array([keys[name_key(name)] for keys in all_keys], pa.string())
            bounds[name] = Bounds(values, values, is_exact=True, text=Text())
    return [file for file, may in zip(files, may_meet(where, bounds, len(files))) if may]


def with_tested_columns(request: Request, where: Condition | None) -> Request:
    """The request, and also the columns that `where` tests. `chosen_rows` drops those again."""
    if not (names := columns_of(where)):
        return request
    return replace(request, locate=partial(_locate, request, names))


def _locate(request: Request, names: Sequence[str], schema: pa.Schema) -> dict[str, str]:
    tested = {_TESTED + name: find_column(name, schema.names, "--where") for name in names}
    return request.locate(schema) | tested


def chosen_rows(
    batch: Batch, where: Condition | None, deleted: NDArray[np.int64], numbers: Collection[str]
) -> Batch:
    """The rows that meet `where` and are not deleted. `batch` must have exactly one span.

    `deleted` holds row numbers in that span's file, in ascending order. `numbers` has the
    `name_key`s of the file's columns that a model reads as numbers.
    """
    (span,) = batch.spans
    if not where and not len(deleted):
        return batch
    table, untyped = batch.columns, batch.untyped
    is_chosen = np.ones(span.rows, np.bool_)
    if where:
        aliases = {name: _TESTED + name for name in columns_of(where)}
        columns = {name: table[alias] for name, alias in aliases.items()}
        texts = {
            name: Text(untyped[alias], name_key(name) in numbers)
            for name, alias in aliases.items()
            if alias in untyped
        }
        is_chosen &= meets(where, columns, texts).to_numpy(zero_copy_only=False)
        table = table.drop_columns(list(aliases.values()))
        untyped = {name: mark for name, mark in untyped.items() if name not in aliases.values()}
    start, end = np.searchsorted(deleted, [span.first_row, span.first_row + span.rows])
    is_chosen[deleted[start:end] - span.first_row] = False
    if is_chosen.all():
        return Batch(table, [span], untyped)
    rows = np.flatnonzero(is_chosen)
    taken = [takeable(column).take(as_arrow(rows)) for column in table.columns]
    chosen = span._replace(rows=len(rows), chosen_rows=span.first_row + rows)
    return Batch(pa.Table.from_arrays(taken, table.column_names), [chosen], untyped)
