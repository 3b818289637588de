"""Correct or mark the Parquet columns that pyarrow does not read as their writer meant them."""

import base64
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import pyarrow as pa
import pyarrow.parquet as pq

from silvic_ray.sources.formats.nested import leaves, with_leaves
from silvic_ray.sources.formats.parquet.footer import STORED_SCHEMA, Footer, column_descriptions
from silvic_ray.sources.formats.parquet.times import (
    SPARK_SCHEMA,
    Int96Origin,
    SparkMarks,
    exact_int96,
    in_gregorian_calendar,
)
from silvic_ray.sources.formats.refusals import with_unkeepable, with_unreadable

# These match the schema as pyarrow prints it. Searching that is quicker than visiting each column.
_ANY_SPECIAL = re.compile(r"\((?:Enum|JSON|Interval|Variant|Geo|Time\()")
_INT96 = " int96 field_id="
_CORRECTED = re.compile(rf"{_INT96}| \((?:Enum|JSON)\);")
_GREGORIAN_OR_JULIAN = re.compile(r" \((?:Date\)|Timestamp\(isAdjustedToUTC=true)")
_READ_AS_BARE_BYTES = {
    re.compile(r"fixed_len_byte_array\(12\) .* \(Interval\);"): "Parquet intervals",
    re.compile(r" \(Variant\(\d+\)\) \{"): "variants",
    re.compile(r"binary .* \(Geo(?:metry|graphy)\(crs="): "geometries",
}


class ColumnTypes:
    """The schema that the file's writer meant, and the corrections that make its values fit it."""

    def __init__(self, footer: Footer) -> None:
        self._reader = reader = footer.reader
        metadata = reader.metadata.metadata or {}
        self._spark = SparkMarks.of(metadata)
        self._unkeepable = _spark_intervals(metadata)
        self.corrected: set[str] = set()
        self._int96: set[str] = set()
        self.unreadable = dict(footer.unreadable)
        text = repr(reader.metadata.schema)
        is_julian = self._spark is not None and self._spark.julian_others
        if is_julian or _INT96 in text or _ANY_SPECIAL.search(text):
            for name, description in column_descriptions(reader).items():
                self._classify(name, description, is_julian)
        schema = self._with_corrected_types(reader.schema_arrow)
        self.schema = with_unreadable(with_unkeepable(schema, self._unkeepable), self.unreadable)

    def _with_corrected_types(self, schema: pa.Schema) -> pa.Schema:
        if not self.corrected:
            return schema
        for index, name in enumerate(schema.names):
            if name in self.corrected and schema.names.count(name) == 1:
                field = schema.field(index)
                example = self._correct(name, pa.nulls(0, field.type), None)
                schema = schema.set(index, field.with_type(example.type))
        return schema

    def _classify(self, name: str, description: str, is_julian: bool) -> None:
        for pattern, content in _READ_AS_BARE_BYTES.items():
            if pattern.search(description):
                self.unreadable[name] = content
        has_julian_dates = is_julian and _GREGORIAN_OR_JULIAN.search(description)
        if has_julian_dates or _CORRECTED.search(description):
            self.corrected.add(name)
        if _INT96 in description:
            self._int96.add(name)
        # Only DuckDB uses this flag to mean a time with a zone (TIMETZ). Other writers set it on
        # every time of day.
        if " (Time(isAdjustedToUTC=true" in description and self._is_by("DuckDB"):
            self._unkeepable[name] = "times of day with a time zone"

    def _is_by(self, writer: str) -> bool:
        return bool(self._reader.metadata.created_by.startswith(writer))

    @cached_property
    def _stored_units(self) -> dict[int, str | None]:
        """The unit of each Parquet column, in the Arrow schema that its writer stored."""
        with suppress(pa.ArrowException, OSError, LookupError, ValueError, TypeError):
            stored = base64.b64decode(self._reader.metadata.metadata[STORED_SCHEMA])
            types = pa.ipc.read_schema(pa.py_buffer(stored)).types
            found = [leaf.type for t in types for leaf in leaves(pa.nulls(0, t))]
            if len(found) == self._reader.metadata.num_columns:
                return {number: getattr(t, "unit", None) for number, t in enumerate(found)}
        return {}

    def may_hold_nanoseconds(self, names: Sequence[str]) -> list[str]:
        """The INT96 columns that must be read a second time, in nanoseconds, for `correct`."""
        # Spark writes no nanoseconds. But Arrow keeps Spark's metadata when it rewrites a file, so
        # that metadata does not prove that Spark wrote this one.
        if not self._int96 or (self._spark is not None and not self._is_by("parquet-cpp")):
            return []
        return [name for name in names if name in self._int96]

    def correct(self, batch: pa.RecordBatch, nanos: pa.RecordBatch | None) -> pa.RecordBatch:
        if not self.corrected and not self._unkeepable:
            return batch
        for index, name in enumerate(batch.schema.names):
            if name in self.corrected:
                in_nanos = None
                if nanos is not None and name in self._int96:
                    in_nanos = nanos[name]
                array = self._correct(name, batch.column(index), in_nanos)
                batch = batch.set_column(index, batch.field(index).with_type(array.type), array)
        schema = with_unkeepable(batch.schema, self._unkeepable)
        return pa.RecordBatch.from_arrays(batch.columns, schema=schema) if schema else batch

    def _correct(self, name: str, array: pa.Array, nanos: pa.Array | None) -> pa.Array:
        return with_leaves(array, self._correct_leaves(name, array, nanos))

    def _correct_leaves(
        self, name: str, array: pa.Array, nanos: pa.Array | None
    ) -> Iterator[pa.Array]:
        spark, schema = self._spark, self._reader.metadata.schema
        nano_leaves = None if nanos is None else leaves(nanos)
        for number, leaf in zip(leaf_numbers(self._reader, [name]), leaves(array)):
            column = schema.column(number)
            in_nanos = None if nano_leaves is None else next(nano_leaves)
            if column.physical_type == "INT96":
                if in_nanos is not None:
                    origin = Int96Origin(self._is_by("parquet-cpp"), self._stored_units.get(number))
                    leaf = exact_int96(leaf, in_nanos, origin, name)
                # Only Spark's timestamps are labelled UTC. Hive and Impala may store local times.
                if spark is not None:
                    leaf = leaf.cast(pa.timestamp(leaf.type.unit, "UTC"))
                    if spark.julian_int96:
                        leaf = in_gregorian_calendar(leaf, spark.zone, name)
            elif column.logical_type.type in ("ENUM", "JSON"):
                leaf = leaf.cast(pa.string())
            elif spark is not None and spark.julian_others and _is_date_or_instant(leaf.type):
                leaf = in_gregorian_calendar(leaf, spark.zone, name)
            yield leaf


def leaf_numbers(reader: pq.ParquetReader, names: Sequence[str]) -> list[int]:
    """The Parquet columns that hold these Arrow columns."""
    wanted = set(names)
    return [number for number, path in enumerate(reader.column_paths) if path[0] in wanted]


def _is_date_or_instant(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_date32(data_type) or getattr(data_type, "tz", None))


def _spark_intervals(metadata: Mapping[bytes, bytes]) -> dict[str, str]:
    """Map each column that holds Spark intervals to a description for messages.

    They are stored as bare counts of months or microseconds, so only Spark's metadata shows them.
    """
    stored = metadata.get(SPARK_SCHEMA, b"")
    found = {}
    if b'"interval ' in stored:
        with suppress(ValueError, LookupError, TypeError):
            for field in json.loads(stored)["fields"]:
                if re.search(r'[tT]ype": "interval ', json.dumps({"type": field["type"]})):
                    found[field["name"]] = "Spark intervals"
    return found
