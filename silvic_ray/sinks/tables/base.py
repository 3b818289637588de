"""What publishing needs of a table, whatever its format."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa

from silvic_ray.errors import RunError
from silvic_ray.sources.tables.snapshot import Snapshot
from silvic_ray.state.records import Part
from silvic_ray.storage import Location


class ConflictError(RunError):
    """Another writer committed first."""


class State(NamedTuple):
    """A table as it was last read."""

    snapshot: Snapshot
    partition_by: tuple[str, ...]


class Table(Protocol):
    uri: str
    location: Location
    data_folder: str
    """Where data files go below `location`: empty, or a name and a slash."""
    omits_partition_columns: bool
    """Whether its data files leave out the partition columns."""

    def read(self) -> State | None:
        """The latest version. None if the table does not exist, or has no columns yet."""

    def stored_type(self, field: pa.Field) -> pa.DataType:
        """The type that the table would give such a column. Raises InputError if it has none."""

    def write_files(
        self,
        schema: pa.Schema,
        partition_by: Sequence[str],
        added: Mapping[str, Part],
        folder: Location,
    ) -> None:
        """Write the data files for `commit`, from the parts in `folder`.

        It is called before every try, as a vacuum may delete a file that is not yet in the table.
        """

    def commit(
        self,
        schema: pa.Schema,
        partition_by: Sequence[str],
        added: Mapping[str, Part],
        removed: Collection[str],
        notes: Mapping[str, str],
    ) -> None:
        """Commit one transaction on the version that `read` last saw, or raise ConflictError.

        The keys of `added` are the new files' paths below `location`. `removed` holds the URIs of
        the files to take out of the table.
        """
