"""Sort Arrow's types by what a feature can read from them: numbers, text or neither."""

from typing import Literal

import pyarrow as pa

ValueKind = Literal["number", "text", "unknown", "other"]

_types = pa.types
_NUMBERS = (_types.is_floating, _types.is_integer, _types.is_boolean, _types.is_decimal)
# Impala, Hive and older writers store text as bytes, without marking it as text.
_TEXTS = (
    *(_types.is_string, _types.is_large_string, _types.is_string_view),
    *(_types.is_binary, _types.is_large_binary, _types.is_binary_view, _types.is_fixed_size_binary),
)


def kind_of(data_type: pa.DataType) -> ValueKind:
    """The kind of value that a type holds. Arrow's null type is "unknown", and fits any feature."""
    if any(test(data_type) for test in _NUMBERS):
        return "number"
    if _types.is_dictionary(data_type):
        return kind_of(data_type.value_type)
    if any(test(data_type) for test in _TEXTS):
        return "text"
    return "unknown" if _types.is_null(data_type) else "other"


def pandas_categories(schema: pa.Schema) -> set[str]:
    """The columns that had pandas' category type, according to the schema's pandas metadata.

    Their Arrow types may not show it: Parquet stores integer categories as plain integers.
    """
    try:
        described = (schema.pandas_metadata or {}).get("columns", ())
        return {str(c["name"]) for c in described if c["pandas_type"] == "categorical"}
    except (ValueError, LookupError, TypeError, AttributeError):
        return set()  # The description is damaged, but the columns themselves are sound.
