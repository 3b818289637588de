"""Ask a source for one model's columns, and turn the batches that it gives into feature values.

A batch holds the features that some split reads, in model order, and then the other kept columns.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.columns.binding import Binding
from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.columns.values import table_values
from silvic_ray.sources.base import Batch, Request
from silvic_ray.sources.names import find_kept


class Features(NamedTuple):
    values: InPlaceValues
    columns: pa.Table
    """The batch's columns. Features that came as text, from CSV or a folder's name, are parsed."""
    bad: list[BadCells]


def request_for(binding: Binding, keep: tuple[str, ...], values_out: int = 1) -> Request:
    names = tuple(feature.name for feature in binding.features)
    numbers = frozenset(n for n, parser in zip(names, binding.cell_parsers) if parser.wants_floats)
    return Request(names, numbers, keep, partial(_locate, binding, keep), values_out)


def _locate(binding: Binding, keep: tuple[str, ...], schema: pa.Schema) -> dict[str, str]:
    positions, names = binding.locate(schema), schema.names
    features = {binding.features[index].name: names[positions[index]] for index in binding.used}
    return features | {name: find_kept(name, names) for name in keep if name not in features}


def find_wanted(binding: Binding, keep: Sequence[str], names: Sequence[str]) -> list[int]:
    """The positions of the features and of the kept columns, from names alone."""
    return [*binding.find(names), *(names.index(find_kept(name, names)) for name in keep)]


def batch_features(binding: Binding, batch: Batch) -> Features:
    table, bad = batch.columns, []
    if batch.untyped:
        columns = table.columns
        for position, index in enumerate(binding.used):
            if (name := binding.features[index].name) in batch.untyped:
                parse = binding.cell_parsers[index]
                columns[position], cells = parse(columns[position], batch.untyped[name])
                bad += cells
        table = pa.Table.from_arrays(columns, table.column_names)
    positions = {index: position for position, index in enumerate(binding.used)}
    values, refused = table_values(binding, table, positions, batch.rows)
    return Features(values, table, bad + refused)
