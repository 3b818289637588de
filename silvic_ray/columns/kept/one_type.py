"""Give each kept column one type for all files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import pyarrow as pa

from silvic_ray.columns.kept.portability import EXTENSION_NAME, with_extension_tag
from silvic_ray.columns.kept.widening import ClashError, widest_field
from silvic_ray.errors import InputError

_REMEDY = "give it one type, or drop it from --keep"


@dataclass(frozen=True, eq=False)
class KeptTypes:
    schema: pa.Schema
    empty: frozenset[str]
    """The columns that hold only nulls, whose types therefore mean nothing."""

    @classmethod
    def of(cls, table: pa.Table) -> "KeptTypes":
        columns = zip(table.column_names, table.columns)
        empty = frozenset(name for name, column in columns if column.null_count == len(column))
        return cls(table.schema.remove_metadata(), empty)

    def __eq__(self, other: object) -> bool:
        # Field metadata is compared too, because it may name an extension type.
        return (
            isinstance(other, KeptTypes)
            and self.empty == other.empty
            and bool(self.schema.equals(other.schema, check_metadata=True))
        )

    def __hash__(self) -> int:
        return hash((tuple(map(str, self.schema.types)), self.empty))


def common_schema(types: Mapping[KeptTypes, str]) -> pa.Schema:
    """For each kept column, the narrowest type that holds its types in all files.

    `types` maps each distinct set of types to one file that has it, which errors can name.
    """
    fields = []
    for index, name in enumerate(next(iter(types)).schema.names):
        filled = [
            (kept.schema.field(index), file)
            for kept, file in types.items()
            if name not in kept.empty
        ]
        if filled:
            fields.append(_common_field(filled))
        else:
            fields.append(_any_field([kept.schema.field(index) for kept in types]))
    return pa.schema(fields)


def _widest_or_none(fields: Sequence[pa.Field]) -> pa.Field | None:
    if all(field.equals(fields[0], check_metadata=True) for field in fields):
        return fields[0]
    try:
        return widest_field(list(map(with_extension_tag, fields)))
    except ClashError:
        return None


def _any_field(fields: Sequence[pa.Field]) -> pa.Field:
    """For a column of only nulls: the widest field or, on a clash, the first not of null type."""
    typed = (field for field in fields if not pa.types.is_null(field.type))
    return _widest_or_none(fields) or next(typed)


def _common_field(found: Sequence[tuple[pa.Field, str]]) -> pa.Field:
    """`found` pairs each field with a file that has it."""
    widest = _widest_or_none([field for field, _ in found])
    if widest is not None:
        return widest
    clashes = (
        pair for pair in combinations(found, 2) if _widest_or_none([f for f, _ in pair]) is None
    )
    (first, first_file), (second, second_file) = next(clashes, (found[0], found[-1]))
    raise InputError(
        f"the kept column {first.name!r} is {_describe(first)} in {first_file} and "
        f"{_describe(second)} in {second_file}, and no one type holds both; {_REMEDY}"
    )


def _describe(field: pa.Field) -> str:
    field = with_extension_tag(field)
    if EXTENSION_NAME not in (field.metadata or {}):
        return str(field.type)
    return b" ".join(field.metadata.values()).decode(errors="replace")


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table in `schema`'s types, with every value as it was."""
    if table.schema.equals(schema, check_metadata=True):
        return table
    columns = [_conform_column(table[i], field) for i, field in enumerate(schema)]
    return pa.Table.from_arrays(columns, schema=schema)


def _bare_field(data_type: pa.DataType) -> pa.Field:
    """A field of this type or, for an extension type, of its storage type."""
    return with_extension_tag(pa.field("", data_type)).remove_metadata()


def _conform_column(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), field.type)])
    old, new = _bare_field(column.type), _bare_field(field.type)
    try:
        # Arrow's cast can silently change values in two ways:
        # - It takes a timestamp with no zone as UTC. So call `widest_field` first, which raises
        #   ClashError if only one of the types has a zone.
        # - It rounds decimals and floats. So unless the new type is wider, cast back and compare.
        widens = widest_field([new, old]).type == new.type
        cast = column.cast(field.type)
        if widens or cast.cast(column.type).equals(column):
            return cast
        detail = "a value would be rounded"
    except ClashError:
        detail = "their values differ in kind"
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        detail = str(error)
    raise InputError(
        f"the kept column {field.name!r} is {column.type} in some files and needs {field.type} "
        f"for others, and no one type holds all its values ({detail}); {_REMEDY}"
    )
