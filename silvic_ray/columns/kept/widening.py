"""Find the narrowest Arrow type that holds several others."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from silvic_ray.columns.kept.portability import MOST_DIGITS, MOST_PORTABLE_DIGITS
from silvic_ray.sources.formats.nested import child_fields

_UNITS = ("s", "ms", "us", "ns")
_ANY_LENGTH = -1  # As a list's size, it makes `pa.list_` give an ordinary list.
_types = pa.types


class ClashError(Exception):
    """No one type holds them all."""


def widest_field(fields: Sequence[pa.Field]) -> pa.Field:
    """A field that holds the values of all `fields`. Raises ClashError if there is none.

    `fields` must have been through `with_extension_tag`. The result may still not hold every value
    if it turns int64 into a float, or gives a time a finer unit, so the caller must check the cast.
    """
    typed = [field for field in fields if not _types.is_null(field.type)] or fields
    first = typed[0]
    if all(field.equals(first, check_metadata=True) for field in typed):
        return first
    # Different extension types cannot merge: the same integer may mean months or days.
    if any(field.metadata != first.metadata for field in typed):
        raise ClashError
    widest = _widest_type([_without_dictionary(field.type) for field in typed])
    return first.with_type(widest) if widest == first.type else pa.field(first.name, widest)


def _without_dictionary(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if _types.is_dictionary(data_type) else data_type


def _widest_type(types: Sequence[pa.DataType]) -> pa.DataType:
    def all_are(*tests: Callable[[pa.DataType], bool]) -> bool:
        return all(any(test(t) for test in tests) for t in types)

    first = types[0]
    if not first.num_fields and all(t == first for t in types):
        return first
    if all_are(_types.is_integer, _types.is_floating):
        number = pa.from_numpy_dtype(np.result_type(*map(_numpy_name, types)))
        # For uint64 with a signed integer, NumPy picks a float. They get a decimal below instead.
        if _types.is_integer(number) or not all_are(_types.is_integer):
            return number
    if all_are(_types.is_integer, _types.is_decimal):
        return _widest_decimal(types)
    if all_are(_types.is_string, _types.is_large_string):
        return pa.large_string()
    if all_are(_is_large_bytes, _types.is_string, _types.is_binary, _types.is_fixed_size_binary):
        return pa.large_binary() if any(map(_is_large_bytes, types)) else pa.binary()
    if all_are(_types.is_timestamp, _types.is_date32):
        return _widest_timestamp(types)
    if all_are(_types.is_time) or all_are(_types.is_duration):
        return max(types, key=lambda t: _UNITS.index(t.unit))
    if all_are(_types.is_struct):
        return _widest_struct(types)
    if all_are(_types.is_map):
        key = widest_field([t.key_field for t in types])
        return pa.map_(key.with_nullable(False), widest_field([t.item_field for t in types]))
    if all_are(_types.is_list, _types.is_large_list, _types.is_fixed_size_list):
        item = widest_field([t.value_field for t in types])
        if any(map(_types.is_large_list, types)):
            return pa.large_list(item)
        sizes = {getattr(t, "list_size", _ANY_LENGTH) for t in types}
        return pa.list_(item, sizes.pop() if len(sizes) == 1 else _ANY_LENGTH)
    raise ClashError


def _is_large_bytes(data_type: pa.DataType) -> bool:
    return bool(_types.is_large_string(data_type) or _types.is_large_binary(data_type))


def _numpy_name(number: pa.DataType) -> str:
    if _types.is_floating(number):
        return f"f{number.byte_width}"
    return f"i{number.byte_width}" if _types.is_signed_integer(number) else f"u{number.byte_width}"


def _digits_before_point(number: pa.DataType) -> int:
    if _types.is_decimal(number):
        return int(number.precision - number.scale)
    return len(str(np.iinfo(_numpy_name(number)).max))


def _widest_decimal(types: Sequence[pa.DataType]) -> pa.DataType:
    scale = max(getattr(t, "scale", 0) for t in types)
    digits = scale + max(map(_digits_before_point, types))
    if digits > MOST_DIGITS:
        raise ClashError
    if digits > MOST_PORTABLE_DIGITS:
        return pa.decimal256(digits, scale)
    return pa.decimal128(digits, scale)


def _widest_timestamp(types: Sequence[pa.DataType]) -> pa.DataType:
    zones = {getattr(t, "tz", None) for t in types}
    if len(zones) > 1 and None in zones:
        raise ClashError
    unit = max((t.unit for t in types if _types.is_timestamp(t)), key=_UNITS.index)
    return pa.timestamp(unit, zones.pop() if len(zones) == 1 else "UTC")


def _widest_struct(types: Sequence[pa.DataType]) -> pa.DataType:
    """A struct with the fields of all `types`. A field is null in the files that lack it."""
    by_name: dict[str, list[pa.Field]] = {}
    for fields in map(child_fields, types):
        if len({field.name for field in fields}) < len(fields):
            raise ClashError
        for field in fields:
            by_name.setdefault(field.name, []).append(field)
    return pa.struct(map(widest_field, by_name.values()))
