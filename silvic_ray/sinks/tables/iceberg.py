"""Commit files to an Iceberg table."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from silvic_ray.errors import InputError
from silvic_ray.sinks.staging import read_table
from silvic_ray.sinks.tables.base import ConflictError, State
from silvic_ray.sinks.tables.types import table_type
from silvic_ray.sources.tables import iceberg
from silvic_ray.sources.tables.libraries import library_errors
from silvic_ray.state.records import Part
from silvic_ray.storage import Location
from silvic_ray.storage.cutoff import at_once

# Kept low, because each part is held in memory while it is written.
_PARTS_WRITTEN_AT_ONCE = 8


class IcebergTable:
    data_folder = "data/"
    omits_partition_columns = False

    def __init__(self, uri: str, storage: Mapping[str, Any], create: bool) -> None:
        """With `create`, an absent table is made with no columns, so that it has a location.

        Without `create`, an absent table raises FileNotFoundError.
        """
        self.uri, self._storage = uri, storage
        with library_errors("iceberg", uri):
            catalog, name = iceberg.open_catalog(uri, storage)
            if create and not catalog.table_exists(name):
                catalog.create_namespace_if_not_exists(name.rpartition(".")[0])
                catalog.create_table_if_not_exists(name, pa.schema([]))
            self._table: Any = catalog.load_table(name) if catalog.table_exists(name) else None
        if self._table is None:
            raise FileNotFoundError(uri)
        self.location = Location.parse(self._table.location(), storage)

    def read(self) -> State | None:
        with library_errors("iceberg", self.uri):
            table = self._table
            if not table.refresh().schema().fields:
                return None
            for field in table.spec().fields:
                if str(field.transform) != "identity":
                    raise InputError(
                        f"{self.uri}: writing to partitions by {field.transform} is not supported"
                    )
            names = (table.schema().find_column_name(f.source_id) for f in table.spec().fields)
            return State(
                iceberg.snapshot_of(table, self.uri, self._storage, None, None), tuple(names)
            )

    def stored_type(self, field: pa.Field) -> pa.DataType:
        return table_type(field, lambda t: pa.int32() if t in (pa.int8(), pa.int16()) else t)

    def write_files(
        self,
        schema: pa.Schema,
        partition_by: Sequence[str],
        added: Mapping[str, Part],
        folder: Location,
    ) -> None:
        """The files get the table's field ids, by which a reader finds a column after a rename."""
        with library_errors("iceberg", self.uri):
            from pyiceberg.io.pyarrow import schema_to_pyarrow

            transaction = self._transaction(schema, partition_by)
            with_ids = schema_to_pyarrow(transaction.table_metadata.schema())

        def write(path: str) -> None:
            rows, data = read_table(folder, added[path]), pa.BufferOutputStream()
            rows = rows.cast(pa.schema(map(with_ids.field, rows.column_names)))
            options = {"use_dictionary": False, "store_decimal_as_integer": True}
            pq.write_table(rows, data, write_page_checksum=True, **options)
            (self.location / path).write(data.getvalue().to_pybytes())

        at_once(write, added, _PARTS_WRITTEN_AT_ONCE)

    def commit(
        self,
        schema: pa.Schema,
        partition_by: Sequence[str],
        added: Mapping[str, Part],
        removed: Collection[str],
        notes: Mapping[str, str],
    ) -> None:
        with library_errors("iceberg", self.uri):
            from pyiceberg.exceptions import CommitFailedException, ValidationException

            old_files = [task.file for task in self._table.scan().plan_files()] if removed else []
            transaction = self._transaction(schema, partition_by)
            update = transaction.update_snapshot(dict(notes))
            with update.overwrite() if removed else update.fast_append() as change:
                for file in old_files:
                    if str(self.location.of_uri(file.file_path)) in removed:
                        change.delete_data_file(file)
                for path in added:
                    change.append_data_file(self._data_file(transaction, path))
            # pyiceberg would try again by itself, on a version that we have not checked.
            transaction._snapshot_producers = []
            with suppress(CommitFailedException, ValidationException):
                transaction.commit_transaction()
                return
        raise ConflictError(self.uri)

    def _transaction(self, schema: pa.Schema, partition_by: Sequence[str]) -> Any:
        """Begin a transaction. If the table is new, it gets these columns and partitions."""
        transaction = self._table.transaction()
        if not transaction.table_metadata.schema().fields:
            with transaction.update_schema() as update:
                update.union_by_name(schema)
            with transaction.update_spec() as update:
                for name in partition_by:
                    update.add_identity(name)
        return transaction

    def _data_file(self, transaction: Any, path: str) -> Any:
        from pyiceberg.io.pyarrow import parquet_file_to_data_file

        uri = f"{self._table.location().rstrip('/')}/{path}"
        return parquet_file_to_data_file(self._table.io, transaction.table_metadata, uri)
