"""The keys of hive-partitioned folders, such as `day=2025-01-31/`, as columns."""

from itertools import takewhile
from urllib.parse import unquote

import pyarrow as pa

from silvic_ray.arrays import as_strings

NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


def partition_keys(path: str) -> dict[str, str | None]:
    """The `key=value` folders in a file's path.

    Those above the input folder count too, so that one partition gets the same scores alone as in
    the whole table.
    """
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(key): None if value == NULL_KEY else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def trailing_keys(folder: str) -> dict[str, str | None]:
    """The keys of a folder and of the partition folders right above it."""
    names = takewhile(lambda name: "=" in name, reversed(folder.split("/")))
    return partition_keys("/".join(names) + "/")


def key_column(value: str | None, rows: int) -> pa.Array:
    return pa.nulls(rows, pa.string()) if value is None else pa.repeat(as_strings([value])[0], rows)
