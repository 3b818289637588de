"""Commit files to a Delta table."""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from silvic_ray.errors import InputError, RunError
from silvic_ray.sinks.tables.base import ConflictError, State
from silvic_ray.sinks.tables.types import table_type
from silvic_ray.sources.tables import delta
from silvic_ray.sources.tables.libraries import library_errors
from silvic_ray.sources.tables.snapshot import TableFile
from silvic_ray.state.records import Part
from silvic_ray.storage import Location

# The Delta writer features that we allow. We only add and remove whole files, so these need no
# work from us, unless the table also has one of the `_UNSUPPORTED_SETTINGS`.
_WRITER_FEATURES = {
    "appendOnly",
    "invariants",
    "checkConstraints",
    "generatedColumns",
    "changeDataFeed",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
_UNSUPPORTED_SETTINGS = {
    "delta.constraints.": "CHECK constraints",
    "delta.invariants": "invariants",
    "delta.generationExpression": "generated columns",
    "delta.identity.": "identity columns",
    "delta.columnMapping.physicalName": "column mapping",
}


class DeltaTable:
    data_folder = ""
    omits_partition_columns = True

    def __init__(self, uri: str, storage: Mapping[str, Any]) -> None:
        self.location, self._storage = Location.parse(uri, storage), storage
        self.uri = str(self.location)
        self._table: Any = None
        self._files: Mapping[str, TableFile] = {}

    def read(self) -> State | None:
        with library_errors("delta", self.uri):
            from deltalake.exceptions import TableNotFoundError

            try:
                self._table = table = delta.open_table(self.location, self._storage)
            except TableNotFoundError:
                return None
            delta.refuse_features(self.uri, table.protocol().writer_features, _WRITER_FEATURES)
            settings = table.schema().to_json() + json.dumps(table.metadata().configuration)
            for key, name in _UNSUPPORTED_SETTINGS.items():
                if f'"{key}' in settings:
                    raise InputError(f"{self.uri}: writing to a table with {name} is not supported")
            snapshot = delta.snapshot_of(table, self.location, None)
            self._files = snapshot.files
            return State(snapshot, tuple(table.metadata().partition_columns))

    def stored_type(self, field: pa.Field) -> pa.DataType:
        return table_type(field)

    def write_files(
        self,
        schema: pa.Schema,
        partition_by: Sequence[str],
        added: Mapping[str, Part],
        folder: Location,
    ) -> None:
        def copy(path: str) -> None:
            source, target = folder / added[path].name, self.location / path
            for _ in range(2):  # The second pass checks the copy that the first made.
                if (info := target.info()) and info["size"] == added[path].size:
                    return
                try:
                    source.copy_to(target)
                except FileNotFoundError:
                    break
            raise RunError(f"{source} was not copied to {target}; run the same command again")

        folder.map(copy, added)

    def commit(
        self,
        schema: pa.Schema,
        partition_by: Sequence[str],
        added: Mapping[str, Part],
        removed: Collection[str],
        notes: Mapping[str, str],
    ) -> None:
        with library_errors("delta", self.uri):
            import deltalake
            from deltalake import transaction

            now_ms = int(1000 * time.time())
            actions: list[Any] = [
                transaction.AddAction(
                    path=path,
                    size=part.size,
                    partition_values=dict(part.partition),
                    modification_time=now_ms,
                    data_change=True,
                    stats=f'{{"numRecords":{part.rows}}}',
                )
                for path, part in added.items()
            ]
            # Turn off retries, so that the commit fails if the table has changed since `read`.
            properties = transaction.CommitProperties(dict(notes), max_commit_retries=0)
            try:
                if self._table is None:
                    transaction.create_table_with_add_actions(
                        self.uri,
                        deltalake.Schema.from_arrow(schema),
                        actions,
                        partition_by=list(partition_by),
                        storage_options=delta.delta_options(self._storage),
                        commit_properties=properties,
                    )
                    return
                self._table.create_write_transaction(
                    actions + self._removals(removed, now_ms),
                    "append",
                    self._table.schema(),
                    list(partition_by),
                    commit_properties=properties,
                )
            except deltalake.exceptions.DeltaError:
                seen = None if self._table is None else self._table.version()
                if (state := self.read()) and state.snapshot.id != seen:
                    raise ConflictError(self.uri) from None
                raise

    def _removals(self, uris: Collection[str], now_ms: int) -> list[Any]:
        from deltalake.transaction import RemoveAction

        for uri in uris:
            # A remove action must name the file's deletion vector, or the file stays in the table.
            # deltalake cannot write such an action.
            if self._files[uri].deleted:
                raise InputError(
                    f"{uri} has a deletion vector, so it cannot be replaced; "
                    "compact the table first"
                )
        return [
            RemoveAction(unquote(path), data_change=True, deletion_timestamp=now_ms)
            for path in pa.table(self._table.get_add_actions())["path"].to_pylist()
            if delta.file_uri(self.location, path) in uris
        ]
