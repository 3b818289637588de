"""Ask a source for one model's columns, and turn the batches that it gives into feature values.

A batch holds the inputs that are used, in model order, then the offset, and then the kept columns.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.columns.binding import Binding
from silvic_ray.columns.cells import CellParser
from silvic_ray.columns.values import Codes, Features, table_features
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Feature
from silvic_ray.sources.base import Batch, Request
from silvic_ray.sources.names import find_column


def request_for(binding: Binding, keep: tuple[str, ...], values_out: int = 1) -> Request:
    vector, offset = binding.others
    names = [vector] if vector else [feature.name for feature in binding.features]
    numbers = {name for name, parser in zip(names, binding.cell_parsers) if parser.wants_floats}
    if offset and offset not in names:
        names.append(offset)
        numbers.add(offset)
    locate = partial(_locate, binding, keep)
    return Request(tuple(names), frozenset(numbers), keep, locate, values_out)


def _locate(binding: Binding, keep: tuple[str, ...], schema: pa.Schema) -> dict[str, str]:
    """Map each requested name to the name of the matching column in `schema`."""
    positions = binding.locate(schema)
    names, vector = schema.names, binding.vector
    located = {vector or binding.features[i].name: names[positions[i]] for i in binding.used}
    if offset := binding.offset:
        located[offset.name] = find_column(offset.name, names, "--offset")
        offset.check(schema.field(located[offset.name]).type)
    return located | {name: find_column(name, names) for name in keep if name not in located}


def find_wanted(binding: Binding, keep: Sequence[str], names: Sequence[str]) -> list[int]:
    """The positions in `names` of the inputs, then the kept columns, then the offset."""
    others = [find_column(name, names) for name in keep]
    if binding.offset:
        others.append(find_column(binding.offset.name, names, "--offset"))
    return [*binding.find(names), *map(names.index, others)]


def batch_features(binding: Binding, batch: Batch, codes: Codes = None) -> Features:
    """The feature values. Inputs that came as text, from CSV or a folder's name, are parsed."""
    table, bad = batch.columns, []
    if binding.vector:
        return table_features(binding, table, dict.fromkeys(binding.used, 0), batch.rows)
    untyped = {}
    if batch.untyped:
        columns = table.columns
        for position, index in enumerate(binding.used):
            if (name := binding.features[index].name) in batch.untyped:
                untyped[index] = columns[position]
                parse = binding.cell_parsers[index]
                columns[position], cells = parse(columns[position], batch.untyped[name])
                bad += cells
        table = pa.Table.from_arrays(columns, table.column_names)
    positions = {index: position for position, index in enumerate(binding.used)}
    features = table_features(binding, table, positions, batch.rows, codes)
    return features._replace(bad=bad + features.bad, untyped=untyped)


def batch_offsets(
    binding: Binding, batch: Batch
) -> tuple[NDArray[np.float64] | None, list[BadCells]]:
    if not (offset := binding.offset):
        return None, []
    column, bad = batch.columns[offset.name], list[BadCells]()
    if offset.name in batch.untyped:
        if offset.width > 1:
            raise InputError(
                f"{batch.spans[0].uri}: an offset of this model is a list of {offset.width} "
                f"numbers, but column {offset.name!r} is text; store it as lists, in Parquet"
            )
        column, bad = CellParser(Feature(offset.name))(column, batch.untyped[offset.name])
    offsets, refused = offset.read(pa.chunked_array(column))
    return offsets, bad + refused
