"""The types that both table formats have."""

from collections.abc import Callable

import pyarrow as pa

from silvic_ray.errors import InputError
from silvic_ray.sources.formats.nested import child_fields, with_child_fields

_WIDER = {
    pa.large_string(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
}
_TYPE_TESTS = (
    pa.types.is_signed_integer,
    pa.types.is_floating,
    pa.types.is_boolean,
    pa.types.is_date32,
    pa.types.is_string,
    pa.types.is_binary,
    pa.types.is_decimal128,
)


def table_type(
    field: pa.Field, adjust: Callable[[pa.DataType], pa.DataType] = lambda same: same
) -> pa.DataType:
    """The field's type in a table. `adjust` makes one format's changes to each innermost type."""

    def convert(data_type: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(data_type):
            return convert(data_type.value_type)
        if inner := child_fields(data_type):
            if pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type):
                data_type = pa.list_(data_type.value_type)
            children = [pa.field(f.name, convert(f.type), f.nullable) for f in inner]
            return with_child_fields(data_type, children)
        if pa.types.is_timestamp(data_type):
            return pa.timestamp("us", "UTC" if data_type.tz else None)
        data_type = _WIDER.get(data_type, data_type)
        if not any(is_allowed(data_type) for is_allowed in _TYPE_TESTS):
            raise InputError(
                f"a table cannot hold column {field.name!r}, which is {field.type}; "
                "drop it from --keep"
            )
        return adjust(data_type)

    return convert(field.type)
