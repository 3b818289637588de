"""List one version of a Delta table."""

import datetime as dt
import json
import os
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvic_ray.errors import InputError
from silvic_ray.sources.meeting import Bounds, may_meet
from silvic_ray.sources.names import find_column
from silvic_ray.sources.tables.libraries import library_errors, options_for
from silvic_ray.sources.tables.snapshot import Snapshot, TableColumn, TableFile, packed
from silvic_ray.sources.where import Condition, columns_of
from silvic_ray.storage import Location
from silvic_ray.storage.faults import DeniedError

_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_LAST_CHARACTER = "\U0010ffff"


def is_table(place: Location) -> bool:
    try:
        return place.is_folder and (place / "_delta_log").is_folder
    except DeniedError:
        return False


def delta_options(storage: Mapping[str, Any]) -> dict[str, str]:
    options = options_for("delta", storage)
    # deltalake refuses plain HTTP by default. Allow it if the user has named an HTTP endpoint.
    endpoint = options.get("aws_endpoint_url") or os.environ.get("AWS_ENDPOINT_URL", "")
    if endpoint.startswith("http:"):
        return {"aws_allow_http": "true"} | options
    return options


def open_table(place: Location, storage: Mapping[str, Any], version: int | None = None) -> Any:
    import deltalake

    options = None if place.is_local else delta_options(storage)
    return deltalake.DeltaTable(str(place), version, storage_options=options)


def refuse_features(uri: str, features: Collection[str] | None, known: Collection[str]) -> None:
    if unknown := sorted(set(features or ()) - set(known)):
        raise InputError(f"{uri}: the table feature {unknown[0]!r} is not supported")


def read_snapshot(
    uri: str, storage: Mapping[str, Any], id: int | None, where: Condition | None
) -> Snapshot:
    place = Location.parse(uri, storage)
    with library_errors("delta", str(place)):
        return snapshot_of(open_table(place, storage, id), place, where)


def snapshot_of(table: Any, place: Location, where: Condition | None) -> Snapshot:
    features = table.protocol().reader_features
    refuse_features(str(place), features, _READER_FEATURES)
    columns = _columns(table)
    actions = pa.table(table.get_add_actions())  # One row for each file.
    if where and len(actions):
        actions = actions.filter(may_meet(where, _bounds(where, columns, actions), len(actions)))
    deleted = _deleted_rows(table, place) if "deletionVectors" in (features or ()) else {}
    has_keys = bool(table.metadata().partition_columns)
    partitions = actions["partition"].to_pylist() if has_keys else [{}] * len(actions)
    uris = [file_uri(place, path) for path in actions["path"].to_pylist()]
    vectors = actions["deletion_vector"] if "deletion_vector" in actions.column_names else []
    for uri, vector in zip(uris, vectors):
        if vector.is_valid and uri not in deleted:
            raise InputError(
                f"{uri}: deltalake did not give its deletion vector; upgrade deltalake"
            )
    files = {
        uri: TableFile(size, partition, deleted.get(uri, b""))
        for uri, size, partition in zip(uris, actions["size_bytes"].to_pylist(), partitions)
    }
    return Snapshot(str(place), table.version(), place, columns, files)


def file_uri(place: Location, path: str) -> str:
    """A path in the log is a URI, which is relative unless the file is another table's."""
    return str(place.of_uri(unquote(path)) if ":/" in path else place / unquote(path))


def _columns(table: Any) -> tuple[TableColumn, ...]:
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    saved = json.loads(table.schema().to_json())["fields"]
    columns = []
    for field, described in zip(pa.schema(table.schema().to_arrow()), saved):
        notes = described["metadata"] if mode != "none" else {}
        name = notes.get("delta.columnMapping.physicalName", field.name)
        id = notes["delta.columnMapping.id"] if mode == "id" else None
        columns.append(TableColumn(field.remove_metadata(), id, (name,)))
    return tuple(columns)


def _deleted_rows(table: Any, place: Location) -> dict[str, bytes]:
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for path, selection in zip(batch["filepath"], batch["selection_vector"]):
            is_live = selection.values.to_numpy(zero_copy_only=False)
            deleted[file_uri(place, path.as_py())] = packed(np.flatnonzero(~is_live))
    return deleted


def _bounds(
    where: Condition, columns: tuple[TableColumn, ...], actions: pa.Table
) -> dict[str, Bounds]:
    def struct_member(struct: str, name: str) -> Any:
        if struct not in actions.column_names or name not in actions[struct].type.names:
            return None
        return pc.struct_field(actions[struct], [name])

    by_name = {column.field.name: column for column in columns}
    bounds = {}
    for name in columns_of(where):
        column = by_name[find_column(name, list(by_name), "--where")]
        least = struct_member("min", column.stored_names[0])
        greatest = struct_member("max", column.stored_names[0])
        value = struct_member("partition", column.field.name)
        if value is not None:
            bounds[name] = Bounds(value, value, is_exact=True)
        elif least is None or greatest is None:
            continue
        # In these statistics, writers shorten long texts and cut timestamps to milliseconds, so the
        # upper bound is raised. They also round floats and decimals, so those get no bounds.
        elif pa.types.is_timestamp(least.type):
            bounds[name] = Bounds(least, pc.add(greatest, dt.timedelta(milliseconds=1)))
        elif least.type == pa.string():
            bounds[name] = Bounds(least, pc.binary_join_element_wise(greatest, _LAST_CHARACTER, ""))
        elif pa.types.is_integer(least.type) or pa.types.is_date(least.type):
            bounds[name] = Bounds(least, greatest)
    return bounds
