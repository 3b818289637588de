"""The columns that come before the scores, and say which row each score belongs to."""

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow, as_strings
from silvic_ray.columns.kept import portable
from silvic_ray.errors import InputError
from silvic_ray.sources.base import Batch
from silvic_ray.sources.decoding import take_rows
from silvic_ray.sources.partitions import key_column
from silvic_ray.verify.sample import Sample

ORIGIN = ["source_file", "source_row"]


@dataclass(frozen=True)
class Identity:
    """The kept columns or, if there are none, each row's file and its number there."""

    keep: tuple[str, ...]
    in_path: Mapping[str, str | None] = field(default_factory=dict)
    """Kept columns that the output's path names as `key=value`, each with that value.

    They are not written, because readers refuse a column that is in both the path and the file.
    """
    stamps: Mapping[str, dt.date | str] = field(default_factory=dict)
    """The columns that `--stamp` adds, each with the value that all rows get."""
    partition_by: tuple[str, ...] = ()
    """The columns that the output is partitioned by. Each is among `names`."""

    @property
    def is_origin(self) -> bool:
        return not self.keep

    @property
    def _written_keep(self) -> list[str]:
        return [name for name in self.keep if name not in self.in_path]

    @property
    def names(self) -> list[str]:
        return [*(ORIGIN if self.is_origin else self._written_keep), *self.stamps]

    def _stamped(self, table: pa.Table, rows: int) -> pa.Table:
        for name, value in self.stamps.items():
            cell = as_strings([str(value)]).cast("string" if isinstance(value, str) else "date32")
            columns = [*table.columns, pa.repeat(cell[0], rows)]
            table = pa.Table.from_arrays(
                columns, schema=table.schema.append(pa.field(name, cell.type))
            )
        return table

    def columns(self, batch: Batch, good: NDArray[np.int64]) -> pa.Table:
        """These columns for every row of the batch, in the types to write.

        Only the `good` rows are checked against the partition keys in the output's path.
        """
        return self._stamped(self._unstamped(batch, good), batch.rows)

    def of_sample(self, sample: Sample) -> pa.Table:
        """What these columns should hold in the sampled rows."""
        if self.is_origin:
            origins = [as_strings(sample.files), as_arrow(np.array(sample.rows))]
            as_read = pa.Table.from_arrays(origins, ORIGIN)
        else:
            as_read = sample.columns.select(self._written_keep)
        return self._stamped(as_read, len(sample.rows))

    def _unstamped(self, batch: Batch, good: NDArray[np.int64]) -> pa.Table:
        if self.is_origin:
            spans, numbers = batch.origins(np.arange(batch.rows))
            uris = as_strings([span.uri for span in batch.spans])
            files = pa.DictionaryArray.from_arrays(as_arrow(spans), uris)
            return pa.Table.from_arrays([files, as_arrow(numbers)], ORIGIN)
        try:
            for name, value in self.in_path.items():
                _check_key(name, value, portable(take_rows(batch.columns.select([name]), good))[0])
            return portable(batch.columns.select(self._written_keep))
        except InputError as error:
            others = " or a file after it" if len(batch.spans) > 1 else ""
            raise error.reworded(f"{batch.spans[0].uri}{others}: {error}") from None


def _check_key(name: str, value: str | None, column: pa.ChunkedArray) -> None:
    found = pc.unique(column)
    try:
        fits = found.equals(key_column(value, 1).cast(found.type))
    except pa.ArrowException:
        fits = False
    if not fits:
        shown = ", ".join(map(str, found[:3]))
        raise InputError(
            f"the kept column {name!r} holds {shown}, but the output's path says {name}={value}, "
            "which readers would show in its place; drop it from --keep, or rename that folder"
        )
