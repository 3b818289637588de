"""Cast kept columns to widely supported types, and warn of those that some readers cannot read."""

import re
from collections.abc import Callable, Sequence

import pyarrow as pa

from silvic_ray.errors import InputError
from silvic_ray.sources.decoding import decoded_column, is_encoded
from silvic_ray.sources.formats.nested import (
    any_type,
    child_arrays,
    child_fields,
    with_child_fields,
)
from silvic_ray.sources.formats.refusals import UNKEEPABLE

# The digits of decimal128 and of decimal256.
MOST_PORTABLE_DIGITS = 38
MOST_DIGITS = 76
EXTENSION_NAME = b"ARROW:extension:name"
_EXTENSION_METADATA = b"ARROW:extension:metadata"
_UNCHANGED = {
    pa.type_for_alias(name).id
    for name in (
        *("null", "bool", "float32", "float64", "date32"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("string", "large_string", "binary", "large_binary"),
    )
}
_INSTEAD_OF_EXTENSION = {"arrow.json": pa.string(), "arrow.bool8": pa.bool_()}
_types = pa.types


def portable(table: pa.Table) -> pa.Table:
    """Cast kept columns to the types that most readers support, without changing any value.

    A column's new type can depend on its values, and is chosen for the column as a whole.
    """
    fields, columns = [], []
    for field, column in zip(table.schema, table.columns):
        _refuse_unwritable(field)
        if field.type.id not in _UNCHANGED:
            if _types.is_dictionary(field.type):
                # Drop any extension tag: it describes the dictionary's values, not the dictionary.
                field = field.remove_metadata()
            if field.type.num_fields or is_encoded(field.type):
                column = decoded_column(column)
        fields.append(_portable_field(field.with_type(column.type), column.chunks))
        columns.append(_cast(column, fields[-1]))
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def with_extension_tag(field: pa.Field) -> pa.Field:
    """The field made nullable, with an extension type replaced by its storage type and a tag.

    The tag is field metadata with the extension's name and parameters. When pyarrow reads a file,
    it gives an extension type if pandas has registered that type, and a tag if not. This function
    makes the two results equal.
    """
    data_type, metadata = field.type, field.metadata or {}
    if isinstance(data_type, pa.BaseExtensionType) and not isinstance(data_type, pa.UuidType):
        # Only a serialized schema shows the parameters of every extension type. We misspell the
        # key `EXTENSION_NAME` in it, so that pyarrow reads the parameters back as plain metadata.
        stored = pa.schema([("", data_type)]).serialize().to_pybytes()
        hidden = stored.replace(EXTENSION_NAME, EXTENSION_NAME.lower())
        metadata = dict(pa.ipc.read_schema(pa.py_buffer(hidden)).field(0).metadata)
        metadata[EXTENSION_NAME] = data_type.extension_name.encode()
        data_type = data_type.storage_type
    if EXTENSION_NAME in metadata:
        tag = {key: metadata.get(key, b"") for key in (EXTENSION_NAME, _EXTENSION_METADATA)}
        return pa.field(field.name, data_type, metadata=tag)
    if children := child_fields(data_type):
        data_type = with_child_fields(data_type, list(map(with_extension_tag, children)))
    return pa.field(field.name, data_type)


def _refuse_unwritable(field: pa.Field) -> None:
    if content := (field.metadata or {}).get(UNKEEPABLE):
        raise InputError(
            f"the kept column {field.name!r} holds {content.decode()}, which cannot be written "
            "as such; give it another type, or drop it from --keep"
        )
    if field.type.id not in _UNCHANGED and any_type(field.type, _is_absent_from_parquet):
        raise InputError(
            f"the kept column {field.name!r} is {field.type}, which cannot be written as Parquet; "
            "give it another type, or drop it from --keep"
        )


def _is_absent_from_parquet(data_type: pa.DataType) -> bool:
    if _types.is_struct(data_type):
        return not data_type.num_fields
    # Intervals are matched by name, as pyarrow has no class for two of Arrow's three kinds.
    return bool(_types.is_union(data_type) or re.fullmatch(r"\w+_interval", str(data_type)))


def _cast(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    try:
        return column if column.type == field.type else column.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"the kept column {field.name!r} cannot be written as Parquet ({error}); "
            "give it another type, or drop it from --keep"
        ) from None


def _portable_field(field: pa.Field, chunks: Sequence[pa.Array]) -> pa.Field:
    if field.type.id in _UNCHANGED and not field.metadata:
        return pa.field(field.name, field.type)
    name = getattr(field.type, "extension_name", None)
    if name in _INSTEAD_OF_EXTENSION:
        return pa.field(field.name, _INSTEAD_OF_EXTENSION[name])
    # An extension type is valid only with its own storage type, so that type is not changed.
    if name or EXTENSION_NAME in (field.metadata or {}):
        return with_extension_tag(field)
    return pa.field(field.name, _portable_type(field.type, chunks))


def _portable_type(data_type: pa.DataType, chunks: Sequence[pa.Array]) -> pa.DataType:
    def if_exact(narrower: pa.DataType, otherwise: pa.DataType) -> pa.DataType:
        try:
            pa.chunked_array(chunks, data_type).cast(narrower)
        except pa.ArrowInvalid:
            return otherwise
        return narrower

    if fields := child_fields(data_type):
        return _portable_nested_type(data_type, fields, chunks)
    if _types.is_float16(data_type):
        return pa.float32()
    if _types.is_timestamp(data_type) and data_type.unit == "ns":
        return if_exact(pa.timestamp("us", data_type.tz), data_type)
    if _types.is_timestamp(data_type) and data_type.unit == "s":
        return pa.timestamp("ms", data_type.tz)
    if _types.is_time(data_type):
        return if_exact(pa.time64("us"), data_type)
    if _types.is_date64(data_type):
        return if_exact(pa.date32(), pa.timestamp("ms"))
    if _types.is_decimal(data_type):
        # Parquet takes scales from 0 to the precision.
        scale = max(data_type.scale, 0)
        digits = max(data_type.precision - data_type.scale, 0) + scale
        if digits <= MOST_PORTABLE_DIGITS:
            return pa.decimal128(digits, scale)
        widest = pa.decimal256(min(digits, MOST_DIGITS), min(scale, MOST_DIGITS))
        if scale > MOST_PORTABLE_DIGITS:
            return widest
        return if_exact(pa.decimal128(MOST_PORTABLE_DIGITS, scale), widest)
    if _types.is_fixed_size_binary(data_type) and not data_type.byte_width:
        return pa.binary()
    return data_type


def _portable_nested_type(
    data_type: pa.DataType, fields: Sequence[pa.Field], chunks: Sequence[pa.Array]
) -> pa.DataType:
    children = list(map(child_arrays, chunks))
    portable_fields = [
        _portable_field(field, [arrays[index] for arrays in children])
        for index, field in enumerate(fields)
    ]
    # Older pyarrow cannot read back a fixed-size list that is null or has no items.
    if _types.is_fixed_size_list(data_type) and (
        not data_type.list_size or any(chunk.null_count for chunk in chunks)
    ):
        return pa.list_(portable_fields[0])
    return with_child_fields(data_type, portable_fields)


def _has_clashing_names(data_type: pa.DataType) -> bool:
    names = [field.name.lower() for field in child_fields(data_type)]
    return len(set(names)) < len(names)


def _is_uuid(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.UuidType)


_WARNINGS: dict[str, Callable[[pa.DataType], bool]] = {
    "timestamps with nanoseconds, which Spark cannot read": lambda t: (
        _types.is_timestamp(t) and t.unit == "ns"
    ),
    "times of day with nanoseconds, which Spark and pandas cannot read": lambda t: (
        _types.is_time(t) and t.unit == "ns"
    ),
    "times of day, which Spark cannot read by default": _types.is_time,
    "UUIDs, which Spark cannot read, nor pandas inside a list": _is_uuid,
    "decimals of over 38 digits, which Spark cannot read and DuckDB rounds": lambda t: (
        _types.is_decimal(t) and t.precision > MOST_PORTABLE_DIGITS
    ),
    "fields whose names differ at most in case, which Spark cannot read": _has_clashing_names,
    "durations, which Spark and DuckDB read as bare integers": _types.is_duration,
}


def unportable(schema: pa.Schema) -> list[str]:
    """A sentence for each column that Spark, DuckDB or pandas cannot read, or would misread."""
    sentences = []
    for field in map(with_extension_tag, schema):
        faults = [words for words, test in _WARNINGS.items() if any_type(field.type, test)]
        if label := (field.metadata or {}).get(EXTENSION_NAME):
            faults.append(f"{label.decode()} values, which Spark and DuckDB read as {field.type}")
        if faults:
            sentences.append(f"The kept column {field.name!r} holds {faults[0]}.")
    return sentences
